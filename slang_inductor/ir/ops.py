"""Values and effects. A value is named by its position in the kernel, and has no side effect."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from slang_inductor.ir.dtype import DType
from slang_inductor.ir.index import Computed, Index, IndexLike, Var

ReductionKind = Literal[
    "sum", "prod", "max", "min", "xor_sum", "argmax", "argmin", "welford", "softmax"
]
Failure = Literal["index", "division", "assertion"]


class Scope(enum.Enum):
    """How often an effect happens."""

    ELEMENT = "at each point of all axes"
    ROW = "once for each point of the parallel axes"
    COLUMN = "once for each point of the reduced axes"

    def __repr__(self) -> str:
        return f"Scope.{self.name}"


@dataclass(frozen=True)
class Axis:
    name: str
    size: Index


@dataclass(frozen=True)
class Node:
    # The fields that hold a value's position, a tuple of them, or None.
    _references: ClassVar[tuple[str, ...]] = ()

    def inputs(self) -> Iterator[int]:
        """The values that this node uses, in its index too."""
        for name in self._references:
            held = getattr(self, name)
            if held is not None:
                yield from held if isinstance(held, tuple) else (held,)
        if isinstance(self, Indexed):
            yield from self.index.computed()

    def renumbered(self, new: Callable[[int], int]) -> Self:
        def renumber_atom(atom: Var | Computed) -> IndexLike:
            return Computed(new(atom.value), atom.limit) if isinstance(atom, Computed) else atom

        changes: dict = {}
        for name in self._references:
            held = getattr(self, name)
            if held is not None:
                changes[name] = tuple(map(new, held)) if isinstance(held, tuple) else new(held)
        if isinstance(self, Indexed) and self.index.computed():
            changes["index"] = self.index.substitute(renumber_atom)
        return dataclasses.replace(self, **changes) if changes else self


@dataclass(frozen=True, eq=False)
class Constant(Node):
    """Compares by its text, since as numbers 0.0 equals -0.0 and NaN does not equal itself."""

    dtype: DType
    value: bool | int | float

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash((self.dtype, repr(self.value)))


@dataclass(frozen=True)
class Scalar(Node):
    """A parameter that is passed by value."""

    dtype: DType
    name: str


@dataclass(frozen=True)
class IndexValue(Node):
    dtype: DType
    index: Index


@dataclass(frozen=True)
class IsNegative(Node):
    """A comparison of indices. Kept apart so that it can be proved equal across a wide access."""

    index: Index
    dtype: ClassVar[DType] = DType.BOOL


@dataclass(frozen=True)
class Load(Node):
    """Where `mask` is false, no memory is touched and the value is zero."""

    dtype: DType
    buffer: str
    index: Index
    mask: int | None = None
    span: int = 1
    """With more, it is a packet of neighbours, from which the ops `element` and `word` pick."""
    _references = ("mask",)


@dataclass(frozen=True)
class Apply(Node):
    """An elementwise op, under Inductor's name for it. It is defined for all operands.

    A 16-bit float is held in 32 bits. Only loads and casts have such a type; arithmetic does not.
    The op `dot` multiplies the two factors of a term of a matrix product.
    `row_length(usual, length)` is `length`, and promises that the row's later terms change nothing.
    """

    dtype: DType
    op: str
    operands: tuple[int, ...]
    _references = ("operands",)


@dataclass(frozen=True)
class Reduce(Node):
    """Folds the reduced axes into a state, whose parts `Field` picks.

    The operands are one element or, to merge partial results, a whole state:

    | kind           | element      | state                            |
    |----------------|--------------|----------------------------------|
    | argmax, argmin | value, index | value, index                     |
    | welford        | value        | mean, squared deviations, count  |
    | softmax        | value        | max, sum of exp(value - max)     |
    | the others     | value        | value                            |
    """

    dtypes: tuple[DType, ...]
    kind: ReductionKind
    operands: tuple[int, ...]
    _references = ("operands",)


@dataclass(frozen=True)
class ColumnSum(Node):
    """Sums over the parallel axes. Only effects whose scope is a column may depend on it."""

    dtype: DType
    operand: int
    _references = ("operand",)


@dataclass(frozen=True)
class Combiner:
    """An associative function. Its first values are the earlier state, then the later one."""

    values: tuple[Value, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class Scan(Node):
    """An inclusive scan along the reduced axes, whose parts `Field` picks."""

    dtypes: tuple[DType, ...]
    combiner: Combiner
    operands: tuple[int, ...]
    _references = ("operands",)


@dataclass(frozen=True)
class Invoke(Node):
    """Calls the function of a module of the same name. `Field` picks each of its results."""

    function: str
    operands: tuple[int, ...]
    _references = ("operands",)


@dataclass(frozen=True)
class Algorithm(Node):
    """Work that `shaders/` does in tiles: a product, attention or a sort. `Field` picks a result.

    Each operand is the root of a subgraph, which the algorithm evaluates at whichever points it
    needs. It folds the kernel's reduced axes, and walks its own `axes`, along which its results
    and the effects on them may run too. `codegen/tiles/` and `codegen/sorting/` have the names.
    """

    name: str
    roles: tuple[str, ...]
    """What each operand is, such as "query" or "bias"."""
    operands: tuple[int, ...]
    options: tuple[str, ...] = ()
    axes: tuple[Axis, ...] = ()
    _references = ("operands",)

    def __getitem__(self, role: str) -> int:
        return self.operands[self.roles.index(role)]

    def get(self, role: str) -> int | None:
        return self[role] if role in self.roles else None


@dataclass(frozen=True)
class Field(Node):
    dtype: DType
    state: int
    position: int
    _references = ("state",)


@dataclass(frozen=True)
class Store(Node):
    """Converts `value` to `dtype`, then writes it or adds it atomically."""

    dtype: DType
    buffer: str
    index: Index
    value: int
    mask: int | None = None
    scope: Scope = Scope.ELEMENT
    atomic: bool = False
    _references = ("value", "mask")


@dataclass(frozen=True)
class Check(Node):
    """Reports a failure where `condition` is false. The kernel goes on, so accesses are masked."""

    condition: int
    failure: Failure
    message: str
    scope: Scope = Scope.ELEMENT
    _references = ("condition",)


@dataclass(frozen=True)
class Chain(Node):
    """The groups that share a row of a scan pass their totals on through links in this buffer.

    The row's links start at `index`. It has no scope, since the scan decides when it happens.
    """

    buffer: str
    index: Index
    scan: int
    dtype: ClassVar[DType] = DType.UINT64
    scope: ClassVar[None] = None
    _references = ("scan",)


State = Reduce | Scan | Invoke | Algorithm
Value = Constant | Scalar | IndexValue | IsNegative | Load | Apply | ColumnSum | Field | State
Effect = Store | Check | Chain
Indexed = IndexValue | IsNegative | Load | Store | Chain


def dtype_of(value: Value) -> DType:
    assert not isinstance(value, State), "a state has a type for each field"
    return value.dtype
