"""`_grouped_mm` as a batch of equal products, for a device on which ATen does not run.

Offsets cut one dimension into groups, whose lengths only the device knows. Each group is padded to
whole blocks, and each block is multiplied by its group's matrix, which is read where it lies.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

_FLOATS = torch.float32, torch.float16, torch.bfloat16
_BLOCK_ROWS = 16, 64, 128
_DEPTH_STEP = 32

_library = torch.library.Library("slang_vulkan", "FRAGMENT")
# Number n of its products is first[n] @ second[picks[n]].
_library.define("picked_bmm(Tensor first, Tensor second, Tensor? picks, ScalarType type) -> Tensor")
# ATen's own op cannot be traced in any dtype but bfloat16.
_library.define("grouped_mm(Tensor first, Tensor second, Tensor? offsets) -> Tensor")
picked_op = torch.ops.slang_vulkan.picked_bmm.default
grouped_op = torch.ops.slang_vulkan.grouped_mm.default


@torch.library.register_fake(picked_op, lib=_library)
def _(first: Tensor, second: Tensor, picks: Tensor | None, dtype: torch.dtype) -> Tensor:
    return first.new_empty((*first.shape[:2], second.size(2)), dtype=dtype)


def is_covered(first: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None) -> bool:
    return first.dtype in _FLOATS and bias is None and out_dtype in (None, first.dtype)


def check_operands(first: Tensor, second: Tensor, offsets: Tensor | None) -> None:
    def require(condition: Any, rule: str) -> None:
        torch._check(
            condition,
            lambda: f"_grouped_mm takes {rule}. It got {[*first.shape]} and {[*second.shape]}.",
        )

    require({first.dim(), second.dim()} <= {2, 3}, "operands of 2 or 3 dimensions")
    require(first.dtype is second.dtype, "operands of one dtype")
    require(first.size(-1) == second.size(-2), "operands whose inner sizes match")
    is_batch = first.dim() == second.dim() == 3
    require((offsets is None) == is_batch, "offsets if, and only if, an operand has 2 dimensions")
    if offsets is not None:
        require(offsets.dim() == 1 and offsets.dtype is torch.int32, "a vector of int32 offsets")
    for each in (each for each in (first, second) if each.dim() == 3):
        count = first.size(0) if offsets is None else offsets.size(0)
        require(each.size(0) == count, "one matrix for each group")


class _Blocks:
    """Over a dimension of `length`. There are `count` blocks, of which the last may be empty."""

    def __init__(self, offsets: Tensor, length: int, block: int, count: int) -> None:
        self._length, self._block = length, block
        self._ends, self._starts = _bounds(offsets, length)
        own = (self._ends - self._starts + block - 1) // block
        after = own.cumsum(0)
        # How far padding has moved each group.
        self._shifts = (after - own) * block - self._starts
        self._count = count
        self.groups = _groups_of(after, count)

    def gathered(self, rows: Tensor) -> Tensor:
        slots = torch.arange(self._count * self._block, device=rows.device).view(-1, self._block)
        sources = slots - self._shifts[self.groups, None]
        is_used = sources < self._ends[self.groups, None]
        return rows[sources.clamp(0, self._length - 1)].where(is_used[..., None], 0)

    def restored(self, blocks: Tensor) -> Tensor:
        rows = torch.arange(self._length, device=blocks.device)
        slots = rows + self._shifts[_groups_of(self._ends, self._length)]
        found = blocks.flatten(0, 1)[slots.clamp(0, self._count * self._block - 1)]
        return found.where(rows[:, None] < self._ends[-1], 0)


def _bounds(offsets: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Where each group ends, and where it starts."""
    ends = offsets.long()
    starts = torch.nn.functional.pad(ends[:-1], (1, 0))
    message = "_grouped_mm's offsets must rise, from 0 to at most the size that they divide"
    torch.ops.aten._assert_async.msg((starts <= ends) & (ends <= length), message)
    return ends, starts


def _groups_of(ends: Tensor, count: int) -> Tensor:
    """For each number below `count`. Those past all groups go with the last."""
    passed = ends <= torch.arange(count, device=ends.device)[:, None]
    return passed.sum(1).clamp(max=ends.size(0) - 1)


def _by_rows(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    """Rows past the last offset, which eager leaves unwritten, are zero."""
    length, groups = rows.size(0), offsets.size(0)
    if guard_or_false(length <= groups):  # As in decoding, few rows share a matrix.
        ends, _ = _bounds(offsets, length)
        products = picked_op(rows[:, None], matrices, _groups_of(ends, length), rows.dtype)[:, 0]
        return products.where(torch.arange(length, device=rows.device)[:, None] < ends[-1], 0)
    fitting = (n for n in _BLOCK_ROWS[:-1] if guard_or_false(length <= 2 * n * groups))
    block = next(fitting, _BLOCK_ROWS[-1])
    blocks = _Blocks(offsets, length, block, length // block + groups)
    return blocks.restored(picked_op(blocks.gathered(rows), matrices, blocks.groups, rows.dtype))


def _by_depth(first: Tensor, second: Tensor, offsets: Tensor) -> Tensor:
    """As in a weight's gradient. A block is as long as an average group, so there are few."""
    length, groups = second.size(0), offsets.size(0)
    block = (length // (groups * _DEPTH_STEP) + 1) * _DEPTH_STEP
    blocks = _Blocks(offsets, length, block, torch.sym_min(length // _DEPTH_STEP, groups) + groups)
    parts = picked_op(blocks.gathered(first.mT).mT, blocks.gathered(second), None, torch.float32)
    sums = parts.new_zeros(groups, *parts.shape[1:])
    return sums.index_put([blocks.groups], parts, accumulate=True).to(first.dtype)


def _shape(first: Tensor, second: Tensor, offsets: Tensor | None) -> tuple[int, ...]:
    groups = (first if offsets is None else offsets).shape[: first.dim() == second.dim()]
    return *groups, first.size(-2), second.size(-1)


@torch.library.register_fake(grouped_op, lib=_library)
def _(first: Tensor, second: Tensor, offsets: Tensor | None) -> Tensor:
    return first.new_empty(_shape(first, second, offsets))


def grouped_mm(
    first: Tensor,
    second: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """The decomposition."""
    if not is_covered(first, bias, out_dtype):
        return NotImplemented
    check_operands(first, second, offs)
    if offs is None:
        return torch.bmm(first, second)
    if any(guard_or_false(each.numel() == 0) for each in (first, second, offs)):
        return first.new_zeros(_shape(first, second, offs))
    if first.dim() == second.dim():
        return _by_depth(first, second, offs)
    if first.dim() == 2:
        return _by_rows(first, second, offs)
    return _by_rows(second.mT, first.mT, offs).mT.contiguous()
