"""What the lowerings in this folder build their loops from."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import ir_dataclass, sympy_dot
from torch._inductor.virtualized import V, ops

from slang_inductor.ir import Scope
from slang_inductor.lowering.ops.algorithm_node import AlgorithmNode
from slang_inductor.lowering.ops.matrices.operands import Position
from slang_inductor.lowering.tracing.axes import NamedAxes
from slang_inductor.lowering.tracing.handler import KernelHandler

library = torch.library.Library("slang_vulkan", "FRAGMENT")


def computed(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def number(expression: Any, dtype: torch.dtype = torch.int64) -> Any:
    expression = sympy.sympify(expression)
    if expression.is_number:
        return ops.constant((float if dtype.is_floating_point else int)(expression), dtype)
    return ops.index_expr(expression, dtype)


def masked(tests: Iterable[Any], load: Callable[[], Any]) -> Any:
    """Zero unless all tests hold."""

    def unwrapped() -> Any:
        value = load()
        return getattr(value, "value", value)

    every = [*tests]
    return ops.masked(functools.reduce(operator.and_, every), unwrapped, 0.0) if every else load()


def position(value: Any, size: sympy.Expr) -> sympy.Expr:
    """An access whose index has it is left out where it is out of range."""
    # A sum with a plain number stays a value. Inductor would make a formula an index, with no mask.
    return ops.indirect_indexing(ops.add(value, 0), size, check=False, wrap_neg=False)


def weighted_sum(pairs: Iterable[tuple[Any, Any]]) -> Any:
    """A weight of None is one."""
    total = None
    for value, weight in pairs:
        if total is None:
            total = value if weight is None else value * weight
        else:
            total = total + value if weight is None else ops.fma(value, weight, total)
    return total


def cubic_within_one(distance: Any, a: float) -> Any:
    """Keys' cubic filter, whose slope at a distance of one is `a`."""
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1.0


def cubic_beyond_one(distance: Any, a: float) -> Any:
    return ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a


def cubic_weights(fraction: Any) -> list[Any]:
    """Of four elements in a row, for a point so far past the second."""
    rest, a = ops.sub(1.0, fraction), -0.75
    near = [cubic_within_one(each, a) for each in (fraction, rest)]
    return [cubic_beyond_one(fraction + 1.0, a), *near, cubic_beyond_one(rest + 1.0, a)]


def with_channels_last(tensor: Any) -> Any:
    """In memory. One that is still to be computed needs no copy."""
    rank = len(tensor.get_size())
    return ir.ExternKernel.require_stride_order(tensor, [rank - 1, 0, *range(rank - 2, 0, -1)])


def has_channels_last(tensor: Any, example: torch.Tensor) -> bool:
    """A tensor that is not in memory counts as laid out like eager's."""
    is_stored = ir.is_storage_and_layout(tensor)
    stride = ir.as_storage_and_layout(tensor)[1].stride[1] if is_stored else example.stride(1)
    return isinstance(stride, int | sympy.Integer) and stride == 1 and tensor.get_size()[1] != 1


def pointwise(like: Any, ranges: Position, body: Callable[..., Any], dtype: Any = None) -> Any:
    kind = {"device": like.get_device(), "dtype": dtype or like.get_dtype()}
    return ir.Pointwise.create(**kind, inner_fn=body, ranges=[*map(sympy.sympify, ranges)])


def sum_over(
    like: Any, ranges: Position, depth: Position, term: Callable[..., Any], dtype: torch.dtype
) -> Any:
    result = ir.Reduction.create(
        device=like.get_device(),
        dst_dtype=dtype,
        src_dtype=dtype,
        inner_fn=term,
        ranges=[*map(sympy.sympify, ranges)],
        reduction_ranges=[*map(sympy.sympify, depth)],
        reduction_type="sum",
    )
    if isinstance(result.data.data, ir.Reduction):  # A short sum is unrolled.
        result.realize()
    return result


@ir_dataclass
class _Adds(ir.Scatter):
    def store_output(self, name: str | None, indexer: Any, index: Position) -> None:
        for place, value in self.output_indexer(index):
            ops.store(name or "unnamed", place, value, mode="atomic_add")


def added_up(like: Any, size: Position, ranges: Position, adds: Callable[..., Any]) -> Any:
    """A contiguous tensor. At each point, `adds` gives places in it, each with a value to add."""
    dtype = computed(like.get_dtype())
    total = ir.ExternKernel.require_contiguous(zeros(like, size, dtype))
    strides = ir.FlexibleLayout.contiguous_strides([*map(sympy.sympify, size)])

    def by_address(index: Position) -> list[tuple[sympy.Expr, Any]]:
        """Inductor's indexer would drop a dimension of one element, and with it its mask."""
        return [(sympy_dot(place, strides), value) for place, value in adds(index)]

    scatter = _Adds(
        device=like.get_device(),
        dtype=dtype,
        inner_fn=lambda index: weighted_sum((value, None) for _, value in adds(index)),
        ranges=[*map(sympy.sympify, ranges)],
        output_indexer=by_address,
        scatter_mode="atomic_add",
    )
    buffer = ir.ComputedBuffer(name=None, layout=ir.MutationLayoutSHOULDREMOVE(total), data=scatter)
    buffer.name = V.graph.register_buffer(buffer)
    V.graph.register_operation(buffer)
    return total


def zeros(like: Any, size: Position, dtype: torch.dtype | None = None) -> Any:
    return lowering.full([*size], 0, dtype=dtype or like.get_dtype(), device=like.get_device())


def is_empty(*tensors: Any) -> bool:
    return any(V.graph.sizevars.statically_known_equals(t.get_numel(), 0) for t in tensors)


class _RowAxes(NamedAxes):
    def __init__(self, parallel: Mapping[str, Any], reduced: Mapping[str, Any]) -> None:
        sides = ({n: sympy.sympify(size) for n, size in s.items()} for s in (parallel, reduced))
        super().__init__(*sides)
        self.reduced, self.own = self.own, []

    def position_in_row(self) -> sympy.Expr:
        [only] = self.reduced
        return only


class WrittenKernel(AlgorithmNode):
    """For loops that Inductor cannot express, such as those with several results at each point.

    It gets an ordinary schedule, and fuses with nothing.
    """

    def __init__(
        self,
        parallel: Mapping[str, Any],
        reduced: Mapping[str, Any],
        reads: Iterable[str],
        layouts: Sequence[ir.FixedLayout],
        body: Callable[["WrittenKernel", KernelHandler], None],
    ) -> None:
        super().__init__(_RowAxes(parallel, reduced), reads, dict(enumerate(layouts)))
        self._body = body

    def trace(self, handler: KernelHandler) -> None:
        self._body(self, handler)

    def store(self, at: Position, value: Any, tests: Iterable[Any] = (), result: int = 0) -> None:
        """Once for the row, if the tests hold."""
        handler, every = V.get_ops_handler(), [*tests]
        if (buffer := dict(self.used_results()).get(result)) is None:
            return

        def store() -> None:
            ops.store(buffer.get_name(), buffer.get_layout().make_indexer()(at), value)

        def guarded() -> None:
            ops.masked(functools.reduce(operator.and_, every), store, None)

        handler.run(guarded if every else store, Scope.ROW if self.axes.reduced else Scope.ELEMENT)

    def tensors(self) -> list[Any]:
        return [*map(ir.TensorBox.create, self.get_outputs())]
