"""The types of a user's parameters, and the tensors that they come apart into."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch

# For each scalar type: the dtype of a view's tensor, and the type that carries a value.
SCALARS = {
    "bool": ("bool", "bool"),
    "int8_t": ("int8", "int"),
    "uint8_t": ("uint8", "int"),
    "int16_t": ("int16", "int"),
    "uint16_t": ("uint16", "int"),
    "int": ("int32", "int"),
    "uint": ("uint32", "int64_t"),
    "int64_t": ("int64", "int64_t"),
    "uint64_t": ("uint64", "int64_t"),
    "half": ("float16", "float"),
    "float": ("float32", "float"),
    "double": ("float64", "double"),
}
_BITS = {"int8_t": 8, "int16_t": 16, "int": 32}


def dtype_of(scalar: str) -> "torch.dtype":
    import torch  # Not above, because reflection builds these types in a process without it.

    return getattr(torch, SCALARS[scalar][0])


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
    def limits(self) -> tuple[int, int]:
        """The least and the greatest of an integer type."""
        bits = _BITS.get(self.scalar.removeprefix("u"), 64)
        least = 0 if self.scalar.startswith("u") else -(2 ** (bits - 1))
        return least, least + 2**bits - 1

    @property
    def is_real(self) -> bool:
        return self.scalar in ("half", "float", "double")

    @property
    def dtype(self) -> "torch.dtype":
        return dtype_of(self.carrier)


@dataclass(frozen=True)
class TensorView:
    name: str
    element: Numbers

    def __repr__(self) -> str:
        """As it was released. Names of kernels come from it, and tuning records hold those."""
        return f"View(name={self.name!r}, element={self.element!r})"

    @property
    def dtype(self) -> "torch.dtype":
        return dtype_of(self.element.scalar)


@dataclass(frozen=True)
class DiffView:
    """With the default wrapper. One with the user's own is a struct like any other."""

    name: str
    primal: TensorView


@dataclass(frozen=True)
class Resource:
    """One of SlangPy's tensors, a texture, a buffer or a pointer. A struct is a row of scalars."""

    name: str
    family: Literal["tensor", "texture", "buffer", "bytes", "pointer"]
    element: Numbers
    rank: int
    reads: bool
    writes: bool
    derivatives: Literal["none", "absent", "kept"] = "none"
    """With any but the first, it is made from two views."""

    @property
    def dtype(self) -> "torch.dtype":
        return dtype_of(self.element.scalar)


@dataclass(frozen=True)
class AnyOf:
    """An interface. The argument says which struct it is."""

    name: str


@dataclass(frozen=True)
class Member:
    name: str
    type: "Type"
    differentiable: bool

    def __repr__(self) -> str:
        """As it was released, like a TensorView's."""
        own = f"name={self.name!r}, type={self.type!r}, differentiable={self.differentiable}"
        return f"Field({own})"


@dataclass(frozen=True)
class Struct:
    name: str
    short_name: str
    fields: tuple[Member, ...]
    mirrored: bool = True
    """False if its derivative has fields of other names, which we cannot match to its own."""


@dataclass(frozen=True)
class Array:
    """Of structs or views."""

    name: str
    element: "Type"
    count: int


View = TensorView | DiffView | Resource
Type = Numbers | View | AnyOf | Struct | Array


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Type
    differentiable: bool
    direction: Literal["in", "out", "inout"] = "in"
    default: int | float | None = None
    # Names of kernels come from the repr, and tuning records know kernels by name.
    has_default: bool = field(default=False, repr=False)
    """Even one that reflection cannot read."""
    role: Literal["argument", "global", "thread"] = field(default="argument", repr=False)
    """A global is assigned before the call. The last kind only says how many calls there are."""


@dataclass(frozen=True)
class Usage:
    """How a function is called, where that is more than its declaration says."""

    wrapped: Literal["", "function", "method", "constructor"] = ""
    """Slang differentiates only a plain function with all of its arguments, so we write one."""
    constants: tuple[tuple[str, str], ...] = ()
    written: tuple[str, ...] = ()
    """The labels of the views that it writes."""
    rewritten: tuple[str, ...] = ()
    """Those of them that it may read too."""


@dataclass(frozen=True)
class Signature:
    name: str
    call: str
    """The name in Slang, with any type arguments."""
    parameters: tuple[Parameter, ...]
    result: Parameter | None
    differentiable: bool
    is_kernel: bool
    usage: Usage = field(default=Usage(), repr=False)

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        return tuple(each for each in self.parameters if each.direction != "out")

    @property
    def outputs(self) -> tuple[Parameter, ...]:
        given_back = (each for each in self.parameters if each.direction != "in")
        return (*filter(None, [self.result]), *given_back)


@dataclass(frozen=True)
class Clue:
    """Where in an argument the value of a generic's variable shows."""

    variable: str
    parameter: str
    kind: Literal["scalar", "size", "rank", "argument"]
    number: int = 0
    """The axis of a size, the dimensions that a rank leaves out, or a struct's nth argument."""


@dataclass(frozen=True)
class GenericFunction:
    name: str
    call: str
    variables: tuple[str, ...]
    parameters: tuple[str, ...]
    inputs: tuple[str, ...]
    clues: tuple[Clue, ...]


@dataclass(frozen=True)
class Leaf:
    """One tensor of a parameter. `path` leads to it from the parameter: `.lights[1].colour`."""

    parameter: Parameter
    path: str
    type: Numbers | View
    differentiable: bool

    @property
    def label(self) -> str:
        return self.parameter.name + self.path


def leaves(parameters: tuple[Parameter, ...]) -> tuple[Leaf, ...]:
    def walk(owner: Parameter, path: str, kind: Type, differentiable: bool) -> Iterator[Leaf]:
        match kind:
            case Struct(fields=fields):
                for each in fields:
                    inner = differentiable and each.differentiable
                    yield from walk(owner, f"{path}.{each.name}", each.type, inner)
            case Array(_, element, count):
                for at in range(count):
                    yield from walk(owner, f"{path}[{at}]", element, differentiable)
            case Resource(derivatives=derivatives):
                yield Leaf(owner, path, kind, derivatives == "kept")
            case Numbers() | TensorView() | DiffView():
                yield Leaf(owner, path, kind, differentiable or isinstance(kind, DiffView))

    return tuple(leaf for p in parameters for leaf in walk(p, "", p.type, p.differentiable))


def structs(kind: Type) -> Iterator[Struct]:
    if isinstance(kind, Array):
        yield from structs(kind.element)
    elif isinstance(kind, Struct):
        yield kind
        yield from (inner for each in kind.fields for inner in structs(each.type))
