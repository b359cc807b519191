"""Builds and rewrites kernels, keeping one copy of each value."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from slang_inductor.ir.dtype import DType
from slang_inductor.ir.index import Index
from slang_inductor.ir.kernel import Kernel
from slang_inductor.ir.ops import (
    Apply,
    Axis,
    Combiner,
    Constant,
    Effect,
    Field,
    Indexed,
    Node,
    Reduce,
    Scan,
    Value,
    dtype_of,
)

_Node = TypeVar("_Node", bound=Node)


class Builder:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self.effects: list[Effect] = []
        self._positions: dict[Value, int] = {}

    def add(self, value: Value) -> int:
        position = self._positions.setdefault(value, len(self.values))
        if position == len(self.values):
            self.values.append(value)
        return position

    def dtype(self, value: int) -> DType:
        return dtype_of(self.values[value])

    def constant(self, dtype: DType, number: bool | int | float) -> int:
        if dtype.is_float:
            return self.add(Constant(dtype.computed, float(number)))
        return self.add(
            Constant(dtype, dtype.wrap(int(number)) if dtype.is_integer else bool(number))
        )

    def apply(self, op: str, *operands: int, dtype: DType | None = None) -> int:
        """The result has the last operand's type unless `dtype` is given."""
        return self.add(Apply(dtype or self.dtype(operands[-1]).computed, op, operands))

    def cast(self, value: int, dtype: DType) -> int:
        source = self.values[value]
        if self.dtype(value) is dtype:
            return value
        if isinstance(source, Constant) and not source.dtype.is_float and not dtype.is_half:
            return self.constant(dtype, source.value)
        return self.add(Apply(dtype, "cast", (value,)))

    def both(self, first: int | None, second: int | None) -> int | None:
        """The conjunction of two masks, where None is always true."""
        if first is None or second is None or first == second:
            return second if first is None else first
        return self.apply("bitwise_and", first, second)

    def fields(self, state: Reduce | Scan) -> tuple[int, ...]:
        at = self.add(state)
        return tuple(self.field(at, dtype, n) for n, dtype in enumerate(state.dtypes))

    def field(self, state: int, dtype: DType, position: int = 0) -> int:
        return self.add(Field(dtype, state, position))

    def inline(self, combiner: Combiner, arguments: Sequence[int]) -> tuple[int, ...]:
        new = list(arguments)
        for value in combiner.values[len(arguments) :]:
            new.append(self.add(value.renumbered(new.__getitem__)))
        return tuple(new[result] for result in combiner.results)

    def finish(
        self,
        name: str,
        parallel: Iterable[Axis],
        reduced: Iterable[Axis],
        length: Index | None = None,
    ) -> Kernel:
        """Drops the values that no effect needs."""
        effects = tuple(dict.fromkeys(self.effects))
        whole = Kernel(name, tuple(parallel), tuple(reduced), tuple(self.values), effects, length)
        live = whole.closure(used for effect in effects for used in effect.inputs())
        new = {old: at for at, old in enumerate(live)}.__getitem__
        return dataclasses.replace(
            whole,
            values=tuple(self.values[old].renumbered(new) for old in live),
            effects=tuple(effect.renumbered(new) for effect in effects),
        )


class Rewriter(Builder):
    """Copies parts of a kernel on demand. A value in `replaced` is not copied but stood in for."""

    def __init__(self, source: Kernel, reindex: Callable[[Index], Index] | None = None) -> None:
        super().__init__()
        self.source = source
        self.replaced: dict[int, int] = {}
        self._reindex = reindex

    def copy(self, value: int) -> int:
        for old in self.source.closure([value], known=self.replaced):
            self.replaced[old] = self.add(self.translate(self.source.values[old]))
        return self.replaced[value]

    def translate(self, node: _Node) -> _Node:
        """The node in terms of the new kernel, whose inputs are copied as needed."""
        node = node.renumbered(self.copy)
        if self._reindex and isinstance(node, Indexed):
            return dataclasses.replace(node, index=self._reindex(node.index))
        return node

    def copy_effects(self, effects: Iterable[Effect]) -> None:
        self.effects += [self.translate(effect) for effect in effects]

    def replace_state(self, state: int, fields: Sequence[int]) -> None:
        """Stands `fields` in for the parts of a state."""
        for at, value in enumerate(self.source.values):
            if isinstance(value, Field) and value.state == state:
                self.replaced[at] = fields[value.position]

    def finish_in_place(self) -> Kernel:
        """The source with all of its effects, over the same axes."""
        source = self.source
        self.copy_effects(source.effects)
        return self.finish(source.name, source.parallel, source.reduced, source.length)
