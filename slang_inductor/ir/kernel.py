"""A kernel: a dataflow graph of values and effects over a grid of axes."""

import itertools
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from slang_inductor.ir.dtype import DType
from slang_inductor.ir.index import Index, product
from slang_inductor.ir.ops import (
    Algorithm,
    Apply,
    Axis,
    Chain,
    Check,
    ColumnSum,
    Constant,
    Effect,
    Indexed,
    IndexValue,
    Invoke,
    Load,
    Reduce,
    Scalar,
    Scan,
    Scope,
    Store,
    Value,
)
from slang_inductor.ir.ranges import Facts, Range, range_of

_TERMS_FOR_AN_ELEMENT = 16
_PASSES_OF_A_SORT = 8


class Ragged(NamedTuple):
    """Of rows that end early, each at a place that is read from data."""

    length: int
    """The value that has a row's own."""
    usual: Index


@dataclass(frozen=True)
class Kernel:
    """There is no order among the points of the grid, and every load precedes every store.

    A row is one point of the `parallel` axes with all points of the `reduced` ones. If `length`
    is set, there is one reduced axis, and each row stops at its own length.
    """

    name: str
    parallel: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    values: tuple[Value, ...]
    effects: tuple[Effect, ...]
    length: Index | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.parallel + self.reduced + (self.algorithm.axes if self.algorithm else ())

    @property
    def rows(self) -> Index:
        return product(axis.size for axis in self.parallel)

    @property
    def row_size(self) -> Index:
        return product(axis.size for axis in self.reduced)

    @cached_property
    def work(self) -> Index:
        """Roughly how long it takes, as a count of elements that pass through memory."""
        if self.ragged:
            return self.rows * self.ragged.usual
        if self.algorithm is None:
            return self.rows * self.row_size * max(self.products, 1)
        if self.algorithm.name == "sort":
            return self.rows * self.algorithm.axes[0].size * _PASSES_OF_A_SORT
        if self.algorithm.name == "layers":
            rows, *widths = (axis.size for axis in self.algorithm.axes)
            terms = sum((a * b for a, b in itertools.pairwise(widths)), Index()) * rows
            return terms.ceil_div(_TERMS_FOR_AN_ELEMENT)
        # Attention's last two axes are those of two products, one after the other.
        terms = product(axis.size for axis in self.algorithm.axes[:3]) * self.rows * self.row_size
        return terms.ceil_div(_TERMS_FOR_AN_ELEMENT)

    @cached_property
    def ragged(self) -> Ragged | None:
        for at, value in enumerate(self.values):
            if isinstance(value, Apply) and value.op == "row_length":
                usual = self.values[value.operands[0]]
                if isinstance(usual, IndexValue):
                    return Ragged(at, usual.index)
                assert isinstance(usual, Constant)
                return Ragged(at, Index.of(int(usual.value)))
        return None

    @cached_property
    def products(self) -> int:
        """How many terms of matrix products it has at each point."""
        ops = [value.op for value in self.values if isinstance(value, Apply)]
        return ops.count("dot") and ops.count("dot") + ops.count("fma")

    @cached_property
    def accesses(self) -> tuple[Load | Store, ...]:
        return tuple(n for n in (*self.values, *self.effects) if isinstance(n, Load | Store))

    @property
    def _touching(self) -> tuple[Load | Store | Chain, ...]:
        return (*self.accesses, *self.chains)

    @cached_property
    def buffers(self) -> dict[str, DType]:
        """The buffer parameters, in order."""
        return {each.buffer: each.dtype for each in self._touching}

    @cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(a.buffer for a in self._touching if not isinstance(a, Store) or a.atomic)

    @cached_property
    def writes(self) -> frozenset[str]:
        return frozenset(e.buffer for e in self.effects if isinstance(e, Store | Chain))

    @property
    def overwrites_row_input(self) -> bool:
        """Whether a store for a whole row replaces something that work on its elements needs."""
        by_row = [e for e in self.effects if isinstance(e, Store) and e.scope is Scope.ROW]
        if not (overwritten := self.reads.intersection(store.buffer for store in by_row)):
            return False
        by_element = [e for e in self.effects if e.scope is Scope.ELEMENT]
        roots = [*self.reductions, *(used for effect in by_element for used in effect.inputs())]
        needed = (self.values[at] for at in self.closure(roots))
        return any(isinstance(value, Load) and value.buffer in overwritten for value in needed)

    @cached_property
    def sizes(self) -> tuple[str, ...]:
        """The size parameters, in order."""
        names = {name for index in self.indices() for name in index.names()}
        return tuple(sorted(names - {axis.name for axis in self.axes}))

    @cached_property
    def scalars(self) -> tuple[Scalar, ...]:
        """The scalar parameters, in order."""
        return tuple(value for value in self.values if isinstance(value, Scalar))

    @property
    def parameters(self) -> tuple[str, ...]:
        """All of them, in order. A rewritten kernel may have them in another."""
        return (*self.buffers, *self.sizes, *(scalar.name for scalar in self.scalars))

    @cached_property
    def checks(self) -> tuple[Check, ...]:
        return tuple(effect for effect in self.effects if isinstance(effect, Check))

    @cached_property
    def reductions(self) -> dict[int, Reduce]:
        return {at: value for at, value in enumerate(self.values) if isinstance(value, Reduce)}

    @cached_property
    def column_sums(self) -> dict[int, ColumnSum]:
        return {at: value for at, value in enumerate(self.values) if isinstance(value, ColumnSum)}

    @cached_property
    def scans(self) -> dict[int, Scan]:
        return {at: value for at, value in enumerate(self.values) if isinstance(value, Scan)}

    @cached_property
    def chains(self) -> tuple[Chain, ...]:
        return tuple(effect for effect in self.effects if isinstance(effect, Chain))

    @cached_property
    def algorithm(self) -> Algorithm | None:
        return next((value for value in self.values if isinstance(value, Algorithm)), None)

    @cached_property
    def functions(self) -> tuple[str, ...]:
        """Those of users that it calls."""
        return tuple(dict.fromkeys(v.function for v in self.values if isinstance(v, Invoke)))

    @cached_property
    def stages(self) -> tuple[int, ...]:
        """For each value, how many reductions must finish in turn before it is known."""
        stages: list[int] = []
        for value in self.values:
            latest = max((stages[used] for used in value.inputs()), default=0)
            stages.append(latest + isinstance(value, Reduce))
        return tuple(stages)

    @cached_property
    def dependence(self) -> tuple[frozenset[str], ...]:
        """For each value, the axes along which it may change."""
        axes = frozenset(axis.name for axis in self.axes)
        reduced = frozenset(axis.name for axis in self.reduced)
        found: list[frozenset[str]] = []
        for value in self.values:
            names = axes & value.index.names() if isinstance(value, Indexed) else frozenset()
            names = names.union(*(found[used] for used in value.inputs()))
            if isinstance(value, Reduce | Algorithm | Scan):
                names = axes if isinstance(value, Scan) else axes - reduced
            found.append(reduced if isinstance(value, ColumnSum) else names)
        return tuple(found)

    def indices(self) -> Iterator[Index]:
        yield from (axis.size for axis in self.axes)
        yield from (n.index for n in (*self.values, *self.effects) if isinstance(n, Indexed))
        if self.length is not None:
            yield self.length

    def closure(self, roots: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The values that `roots` need, in order, without those behind `known` ones."""
        needed: set[int] = set()
        pending = list(roots)
        while pending:
            at = pending.pop()
            if at not in needed and at not in known:
                needed.add(at)
                pending.extend(self.values[at].inputs())
        return sorted(needed)

    def with_axes(self, sizes: Facts) -> dict[str, Range]:
        """Adds the range of each axis to what is known of the sizes."""
        highs = {axis.name: range_of(axis.size, sizes).high for axis in self.axes}
        return {**sizes, **{name: Range(0, max(high - 1, 0)) for name, high in highs.items()}}
