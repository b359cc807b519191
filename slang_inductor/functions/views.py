"""Tensors as the views of `tensor-view.slang`."""

from collections.abc import Sequence

import torch

from slang_inductor.errors import ArgumentError, KernelIndexError
from slang_inductor.functions.adapters import Adapter, Slot
from slang_inductor.functions.types import DiffView, TensorView
from slang_inductor.runtime.buffers import span

WORDS = 7
ABSENT = (0,) * WORDS
_MOST_DIMENSIONS = 5
# The word that reports a fault, and room for what a pointer outside a view may touch.
_SPARE_WORDS = 64


def view_type(slot: Slot) -> TensorView:
    kind = slot.leaf.type
    assert isinstance(kind, TensorView | DiffView)
    return kind.primal if isinstance(kind, DiffView) else kind


def dtypes(slot: Slot) -> tuple[torch.dtype, ...]:
    """The first is the one that we make a gradient in."""
    own = view_type(slot).dtype
    if not slot.derivative:
        return (own,)
    return (own, torch.float32) if own is torch.float64 else (torch.float32,)


def check(adapter: Adapter, slot: Slot, tensor: torch.Tensor) -> None:
    kind, where = view_type(slot), f"{adapter.signature.name}: {slot.label}"
    if tensor.dtype not in dtypes(slot):
        raise ArgumentError(f"{where} must be {dtypes(slot)[0]}, and is {tensor.dtype}.")
    if tensor.dim() > _MOST_DIMENSIONS:
        raise ArgumentError(
            f"{where} is a view, of at most {_MOST_DIMENSIONS} dimensions, and has {tensor.dim()}."
        )
    for width in kind.element.shape:
        if tensor.dim() == 0 or tensor.size(-1) != width or tensor.stride(-1) != 1:
            raise ArgumentError(
                f"{where} holds vectors, so its last dimension must be contiguous and of size "
                f"{width}. Its shape is {tuple(tensor.shape)}, and its strides {tensor.stride()}."
            )


def words(
    adapter: Adapter, at: int, tensor: torch.Tensor, writable: bool, reports: bool = True
) -> tuple[int, ...]:
    """Describes the adapter's view at this position. Dimensions that it lacks have one element."""
    slot, itemsize, lacking = adapter.views[at], tensor.itemsize, _MOST_DIMENSIONS - tensor.dim()
    sizes = [*tensor.shape, *[1] * lacking]
    strides = [*(stride * itemsize for stride in tensor.stride()), *[0] * lacking]
    if max(*sizes, *strides) >= 2**32:
        raise ArgumentError(
            f"{adapter.signature.name}: {slot.label} has a size, or a stride in bytes, that does "
            "not fit a view's 32 bits. Give it more dimensions, or pass it in parts."
        )
    for width in view_type(slot).element.shape:
        # CUDA loads such vectors whole.
        needed = min(width * itemsize, 16) if width % 2 == 0 else itemsize
        if any(each % needed for each in (tensor.data_ptr(), *strides[: tensor.dim() - 1])):
            raise ArgumentError(
                f"{adapter.signature.name}: the vectors of {slot.label} must start at multiples "
                f"of {needed} bytes. Pass a .clone() of it."
            )
    facts = tensor.dim() | itemsize << 8 | writable << 16 | (at + 1) * reports << 32
    pairs = zip(sizes, strides, strict=True)
    return span(tensor), *(size | stride << 32 for size, stride in pairs), facts


def new_spare(device: torch.device, debug: bool) -> torch.Tensor:
    return (torch.zeros if debug else torch.empty)(_SPARE_WORDS, dtype=torch.int32, device=device)


def raise_fault(
    adapter: Adapter, spare: torch.Tensor, given: Sequence[torch.Tensor | None]
) -> None:
    if number := int(spare[0]):
        tensor = given[number - 1]
        assert tensor is not None
        raise KernelIndexError(
            f"{adapter.signature.name} went outside {adapter.views[number - 1].label}, whose shape "
            f"is {tuple(tensor.shape)}. The access touched nothing."
        )
