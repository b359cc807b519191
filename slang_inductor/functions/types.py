"""The types of a user's parameters, and the tensors that they come apart into."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

# For each scalar type: the dtype of a view's tensor, and the type that carries a value.
SCALARS = {
    "bool": (torch.bool, "bool"),
    "int8_t": (torch.int8, "int"),
    "uint8_t": (torch.uint8, "int"),
    "int16_t": (torch.int16, "int"),
    "uint16_t": (torch.uint16, "int"),
    "int": (torch.int32, "int"),
    "uint": (torch.uint32, "int64_t"),
    "int64_t": (torch.int64, "int64_t"),
    "uint64_t": (torch.uint64, "int64_t"),
    "half": (torch.float16, "float"),
    "float": (torch.float32, "float"),
    "double": (torch.float64, "double"),
}


@dataclass(frozen=True)
class Numbers:
    """A scalar, a vector, a matrix or a fixed array of those. Each `name` is Slang's."""

    name: str
    scalar: str
    shape: tuple[int, ...] = ()
    enum: str | None = None

    @property
    def carrier(self) -> str:
        return SCALARS[self.scalar][1]

    @property
    def dtype(self) -> torch.dtype:
        return SCALARS[self.carrier][0]


@dataclass(frozen=True)
class View:
    name: str
    element: Numbers

    @property
    def dtype(self) -> torch.dtype:
        return SCALARS[self.element.scalar][0]


@dataclass(frozen=True)
class DiffView:
    """With the default wrapper. One with the user's own is a struct like any other."""

    name: str
    primal: View


@dataclass(frozen=True)
class Field:
    name: str
    type: "Type"
    differentiable: bool


@dataclass(frozen=True)
class Struct:
    name: str
    short_name: str
    fields: tuple[Field, ...]
    mirrored: bool = True
    """False if its derivative has fields of other names, which we cannot match to its own."""


@dataclass(frozen=True)
class Array:
    """Of structs or views."""

    name: str
    element: "Type"
    count: int


Type = Numbers | View | DiffView | Struct | Array


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Type
    differentiable: bool
    direction: Literal["in", "out", "inout"] = "in"
    default: int | float | None = None


@dataclass(frozen=True)
class Signature:
    name: str
    call: str
    """The name in Slang, with any type arguments."""
    parameters: tuple[Parameter, ...]
    result: Parameter | None
    differentiable: bool
    is_kernel: bool

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        return tuple(each for each in self.parameters if each.direction != "out")

    @property
    def outputs(self) -> tuple[Parameter, ...]:
        given_back = (each for each in self.parameters if each.direction != "in")
        return (*filter(None, [self.result]), *given_back)


@dataclass(frozen=True)
class Leaf:
    """One tensor of a parameter. `path` leads to it from the parameter: `.lights[1].colour`."""

    parameter: Parameter
    path: str
    type: Numbers | View | DiffView
    differentiable: bool

    @property
    def label(self) -> str:
        return self.parameter.name + self.path


def leaves(parameters: tuple[Parameter, ...]) -> tuple[Leaf, ...]:
    def walk(owner: Parameter, path: str, kind: Type, differentiable: bool) -> Iterator[Leaf]:
        match kind:
            case Struct(fields=fields):
                for field in fields:
                    inner = differentiable and field.differentiable
                    yield from walk(owner, f"{path}.{field.name}", field.type, inner)
            case Array(_, element, count):
                for at in range(count):
                    yield from walk(owner, f"{path}[{at}]", element, differentiable)
            case _:
                yield Leaf(owner, path, kind, differentiable or isinstance(kind, DiffView))

    return tuple(leaf for p in parameters for leaf in walk(p, "", p.type, p.differentiable))


def structs(kind: Type) -> Iterator[Struct]:
    if isinstance(kind, Array):
        yield from structs(kind.element)
    elif isinstance(kind, Struct):
        yield kind
        yield from (inner for field in kind.fields for inner in structs(field.type))
