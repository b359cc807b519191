"""What a model does in one run, with no host in between: launches on places in memories."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import sympy

from slang_inductor.codegen.shader import Shader
from slang_inductor.description import Description
from slang_inductor.ir import Axis, Constant, DType, Index, Kernel, Load, Store
from slang_inductor.ir.index import total

_INTEGERS = {1: DType.UINT8, 2: DType.INT16, 4: DType.INT32, 8: DType.INT64}


class Storage(NamedTuple):
    """A weight that a launch writes is state, and `initial` is then its first content.

    A private one has a value on its way between launches, and scratch one within a launch.
    """

    kind: Literal["input", "output", "weight", "initial", "private", "scratch"]
    name: int | str


class Address(NamedTuple):
    storage: Storage
    offset: Any = sympy.Integer(0)
    """In bytes. Like every number here, it is an expression of the sizes."""


@dataclass(frozen=True)
class KernelLaunch:
    """Of a generated kernel, whose schedule each family chooses."""

    kernel: Kernel
    operands: tuple[Address, ...]
    sizes: tuple[Any, ...] = ()
    scalars: tuple[Any, ...] = ()

    @property
    def written(self) -> set[Storage]:
        pairs = zip(self.kernel.buffers, self.operands, strict=True)
        return {operand.storage for name, operand in pairs if name in self.kernel.writes}


@dataclass(frozen=True)
class UsersLaunch:
    """Of a user's Slang, as a kernel of its own."""

    shader: Callable[[Description], Shader]
    operands: tuple[Address, ...]
    written: set[Storage]
    numbers: tuple[Any, ...]
    groups: Any
    work: Any


AnyLaunch = KernelLaunch | UsersLaunch


def copy(
    itemsize: int,
    shape: Sequence[Any],
    target: tuple[Address, Sequence[Any]],
    source: tuple[Address, Sequence[Any]] | None,
) -> KernelLaunch:
    """Each end comes with its strides. With no source, it writes zeros."""
    sizes: dict[Any, str] = {}

    def index(number: Any) -> Index:
        if sympy.sympify(number).is_Integer:
            return Index.of(int(number))
        return Index.of(sizes.setdefault(number, f"size{len(sizes)}"))

    axes = tuple(Axis(f"axis{at}", index(size)) for at, size in enumerate(shape))

    def address(strides: Sequence[Any]) -> Index:
        return total(index(step) * axis.name for step, axis in zip(strides, axes, strict=True))

    dtype = _INTEGERS[itemsize]
    value = Load(dtype, "in0", address(source[1])) if source else Constant(dtype, 0)
    store = Store(dtype, "out0", address(target[1]), 0)
    kernel = Kernel("slang_copy" if source else "slang_zeros", axes, (), (value,), (store,))
    by_name = {name: number for number, name in sizes.items()}
    operands = (source[0], target[0]) if source else (target[0],)
    return KernelLaunch(kernel, operands, tuple(by_name[name] for name in kernel.sizes))
