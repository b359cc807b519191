"""`embedding_bag`. A thread walks along its bag, and the gradient is one pass of atomic adds."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.virtualized import OpsValue, V, ops
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._sympy.functions import CeilDiv

from slang_inductor.ir import Scope
from slang_inductor.lowering.ops.gathers import loops
from slang_inductor.lowering.ops.gathers.loops import WrittenKernel, number
from slang_inductor.lowering.ops.matrices.operands import Operand, Position
from slang_inductor.lowering.tracing.elementwise import Ref
from slang_inductor.lowering.tracing.handler import KernelHandler

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)

# Each bag's sum or, with the rows that they come from, its largest elements.
loops.library.define(
    "fold_bags(Tensor table, Tensor indices, Tensor offsets, SymInt bags, Tensor? weights,"
    " bool largest, int padding) -> Tensor[]"
)
# For each of so many entries, the last offset that is not past it.
loops.library.define("find_bags(Tensor offsets, SymInt entries) -> Tensor")
# Adds each value to the row that `rows` has in its place, unless that is out of range.
loops.library.define("sum_into_rows(Tensor values, Tensor rows, SymInt count) -> Tensor")
sum_op = torch.ops.slang_vulkan.sum_into_rows.default
fold_op = torch.ops.slang_vulkan.fold_bags.default
find_op = torch.ops.slang_vulkan.find_bags.default


@torch.library.register_fake(fold_op, lib=loops.library)
def _(
    table: Tensor, indices: Tensor, _: Tensor, bags: int, __: Any, largest: bool, *___: Any
) -> Any:
    values = table.new_empty((bags, table.size(1)), dtype=loops.computed(table.dtype))
    return [values, indices.new_empty(values.shape)] if largest else [values]


@torch.library.register_fake(find_op, lib=loops.library)
def _(offsets: Tensor, entries: int) -> Tensor:
    return offsets.new_empty(entries)


@torch.library.register_fake(sum_op, lib=loops.library)
def _(values: Tensor, _: Tensor, count: int) -> Tensor:
    return values.new_empty((count, values.size(1)))


def sum_into_rows(values: Any, rows: Any, count: Any) -> Any:
    value, row, size = values.make_loader(), rows.make_loader(), values.get_size()

    def adds(index: Position) -> list[tuple[Position, Any]]:
        return [([loops.position(row(index), count), index[1]], value(index))]

    return loops.added_up(values, [count, size[1]], size, adds)


def fold(
    table: Any, indices: Any, offsets: Any, bags: Any, weights: Any, largest: bool, padding: int
) -> list[Any]:
    rows, entries, starts = map(Operand, (table, indices, offsets))
    scales = weights and Operand(weights)
    [total], [boundaries], dtype = entries.size, starts.size, loops.computed(table.get_dtype())

    def body(kernel: WrittenKernel, handler: KernelHandler) -> None:
        (bag, column), [step] = kernel.axes.parallel, kernel.axes.reduced
        start = ops.to_dtype(starts.load([bag]), torch.int64)
        has_next = ops.lt(number(bag + 1), number(boundaries))
        following = loops.masked([has_next], lambda: starts.load([bag + 1]))
        end = ops.where(has_next, ops.to_dtype(following, torch.int64), number(total))
        is_ordered = ops.le(start, end) & ops.le(end, number(total))
        is_ordered &= ops.where(ops.eq(number(bag), 0), ops.eq(start, 0), ops.ge(start, 0))
        rule = "embedding_bag's offsets must start at 0, never fall, and end within its indices"
        handler.run(lambda: ops.device_assert_async(is_ordered, rule), handler.row_scope)
        count, usual = ops.where(is_ordered, end - start, 0), number(CeilDiv(total, bags))
        count = OpsValue(Ref(handler.new.apply("row_length", usual.value.at, count.value.at)))

        def entry(nth: Any) -> sympy.Expr:
            return loops.position(start + nth, total)

        is_used = ops.lt(number(step), count)
        row = loops.masked([is_used], lambda: entries.load([entry(number(step))]))
        is_used = is_used & ops.ne(row, padding) if padding >= 0 else is_used

        def element() -> Any:
            value = rows.load([ops.indirect_indexing(row, rows.size[0], True, False), column])
            return value * scales.load([entry(number(step))]) if scales else value

        handler.scope = Scope.ELEMENT
        value = loops.masked([is_used], element)
        if not largest:
            return kernel.store([bag, column], ops.reduction(dtype, dtype, "sum", value))
        value = ops.where(is_used, value, -torch.inf)
        nth = ops.reduction(torch.int64, dtype, "argmax", value)
        kernel.store([bag, column], ops.reduction(dtype, dtype, "max", value))
        chosen = loops.masked([ops.gt(count, 0)], lambda: entries.load([entry(nth)]))
        return kernel.store([bag, column], chosen, result=1)

    layouts = [*map(ir.FallbackKernel.tensor_to_layout, V.graph.current_node.meta["val"])]
    reads = (each.name for each in (rows, entries, starts, scales) if each)
    axes = {"bag": bags, "column": rows.size[1]}, {"entry": total}
    return WrittenKernel(*axes, reads, layouts, body).tensors()


def find(offsets: Any, entries: Any) -> Any:
    starts = Operand(offsets)
    [count] = starts.size

    def search(index: Position) -> Any:
        found = number(0)
        for bit in reversed(range(int(count - 1).bit_length() if count.is_Integer else 31)):
            tried = found + 2**bit
            start = starts.load([loops.position(tried, count)])
            is_before = ops.lt(tried, number(count)) & ops.le(start, number(index[0]))
            found = ops.where(is_before, tried, found)
        return ops.to_dtype(found, offsets.get_dtype())

    result = loops.pointwise(offsets, [entries], search)
    result.realize()
    return result


def _is_covered(indices: Tensor, by_frequency: bool, sparse: bool, *others: Tensor) -> bool:
    is_empty = any(guard_or_false(each.numel() == 0) for each in (indices, *others))
    return not (by_frequency or sparse or is_empty)


def _sizes(indices: Tensor, offsets: Tensor, bags: int, padding: int) -> Tensor:
    """Padding does not count."""
    following = torch.arange(1, bags + 1, device=offsets.device)
    has_next = following < offsets.size(0)
    ends = aten._unsafe_masked_index(offsets, has_next, [following], 0)
    ends = ends + ~has_next * indices.size(0)
    if padding < 0:
        return (ends - offsets[:bags]).to(offsets.dtype)
    before = aten.constant_pad_nd((indices != padding).cumsum(0), [1, 0])
    counts = aten._unsafe_index(before, [ends]) - aten._unsafe_index(before, [offsets[:bags]])
    return counts.to(offsets.dtype)


def _check(table: Tensor, indices: Tensor, offsets: Tensor, mode: int, weights: Any) -> None:
    def require(condition: Any, rule: str) -> None:
        torch._check(condition, lambda: f"embedding_bag takes {rule}.")

    require(table.dim() == 2 and table.is_floating_point(), "a matrix of floats as its weight")
    for each in indices, offsets:
        is_whole = each.dtype in (torch.int32, torch.int64)
        require(each.dim() == 1 and is_whole, "indices and offsets as vectors of int32 or int64")
    if weights is not None:
        require(mode == _SUM, "per_sample_weights only with mode='sum'")
        require(weights.dtype is table.dtype, "per_sample_weights of its weight's dtype")
        require(weights.shape == indices.shape, "one of per_sample_weights for each index")


def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    _check(table, indices, offsets, mode, per_sample_weights)
    bags = offsets.size(0) - int(include_last_offset)
    if not _is_covered(indices, scale_grad_by_freq, sparse, table, offsets[:bags]):
        return NotImplemented
    common = torch.promote_types(indices.dtype, offsets.dtype)
    indices, offsets = indices.to(common), offsets.to(common)
    settings = bags, per_sample_weights, mode == _MAX, padding_idx
    values, *rows = fold_op(table, indices, offsets, *settings)
    sizes = _sizes(indices, offsets, bags, padding_idx)
    if mode == _MEAN:
        values = values / sizes.clamp(min=1)[:, None]
    if mode == _MAX:
        values = values.where(sizes[:, None] > 0, 0)
    owners = find_op(offsets, indices.size(0))
    return values.to(table.dtype), owners, sizes, rows[0] if rows else torch.zeros_like(sizes)


def _of_entries(values: Tensor, owners: Tensor) -> Tensor:
    """An entry after the last bag's end gets zero."""
    is_owned = (owners < values.size(0))[:, None]
    return aten._unsafe_masked_index(values, is_owned, [owners], 0)


def table_gradient(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _owners: Tensor,
    _sizes_of_bags: Tensor,
    largest_rows: Tensor,
    rows: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Any:
    """ATen's forward leaves out the owners and the sizes where its own backward needs none."""
    is_covered = _is_covered(indices, scale_grad_by_freq, sparse, gradient)
    if not is_covered or torch.are_deterministic_algorithms_enabled():
        return NotImplemented
    values = gradient.to(loops.computed(gradient.dtype))
    sizes = _sizes(indices, offsets, values.size(0), padding_idx)[:, None]
    if mode == _MAX:
        places = largest_rows.where(sizes > 0, -1)
    else:
        values = values / sizes.clamp(min=1) if mode == _MEAN else values
        values = _of_entries(values, find_op(offsets, indices.size(0)))
        values = values if per_sample_weights is None else values * per_sample_weights[:, None]
        places = indices[:, None]
    places = places.where(places != padding_idx, -1) if padding_idx >= 0 else places
    return sum_op(values, places.expand(values.shape), rows).to(gradient.dtype)


def weights_gradient(
    gradient: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _owners: Tensor,
    _mode: int,
    padding_idx: int = -1,
) -> Any:
    if not _is_covered(indices, False, False, gradient, table):
        return NotImplemented
    dtype = loops.computed(gradient.dtype)
    given = _of_entries(gradient.to(dtype), find_op(offsets, indices.size(0)))
    sums = (given * aten._unsafe_index(table, [indices]).to(dtype)).sum(1)
    return sums.where(indices != padding_idx, 0).to(gradient.dtype)


LOWERINGS: dict[object, Callable[..., Any]] = {fold_op: fold, find_op: find, sum_op: sum_into_rows}
