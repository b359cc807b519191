"""Tensors as the views of `tensor-view.slang`."""

import math
from collections.abc import Sequence

import torch

from slang_inductor.errors import ArgumentError, KernelIndexError
from slang_inductor.functions.adapters import Adapter, Slot
from slang_inductor.functions.types import DiffView, Resource, TensorView
from slang_inductor.runtime.buffers import span

WORDS = 7
ABSENT = (0,) * WORDS
_MOST_DIMENSIONS = 5
# The word that reports a fault, and room for what a pointer outside a view may touch.
_SPARE_WORDS = 64


def view_type(slot: Slot) -> TensorView | Resource:
    kind = slot.leaf.type
    assert isinstance(kind, TensorView | DiffView | Resource)
    return kind.primal if isinstance(kind, DiffView) else kind


def dtypes(slot: Slot) -> tuple[torch.dtype, ...]:
    """The first is the one that we make a gradient in."""
    own = view_type(slot).dtype
    if not slot.derivative or isinstance(slot.leaf.type, Resource):
        return (own,)
    return (own, torch.float32) if own is torch.float64 else (torch.float32,)


def check(adapter: Adapter, slot: Slot, tensor: torch.Tensor) -> None:
    kind, where = view_type(slot), f"{adapter.signature.name}: {slot.label}"
    if takes_any_dtype(slot):
        return
    if tensor.dtype not in dtypes(slot):
        raise ArgumentError(f"{where} must be {dtypes(slot)[0]}, and is {tensor.dtype}.")
    if isinstance(kind, Resource):
        _check_shape(where, kind, tensor)
        return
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


def takes_any_dtype(slot: Slot) -> bool:
    return isinstance(slot.leaf.type, Resource) and slot.leaf.type.family == "bytes"


def check_not_broadcast(where: str, tensor: torch.Tensor) -> None:
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if size > 1 and stride == 0:
            raise ArgumentError(f"{where} is broadcast. Pass .contiguous() of it.")


def _check_shape(where: str, kind: Resource, tensor: torch.Tensor) -> None:
    own = kind.element.shape
    rank = tensor.dim() - len(own)
    is_flat = kind.family in ("buffer", "pointer")
    fits = rank == kind.rank if kind.family == "texture" else rank >= (0 if is_flat else kind.rank)
    if not fits or tuple(tensor.shape[rank:]) != own:
        wanted = [*["any"] * (0 if is_flat else kind.rank), *[f"{each}" for each in own]]
        raise ArgumentError(
            f"{where} is a {kind.name.replace('si_', '')}, so its shape must "
            f"{'be' if kind.family == 'texture' else 'end in'} ({', '.join(wanted)}), and is "
            f"{tuple(tensor.shape)}."
        )


def alignment(slot: Slot, tensor: torch.Tensor) -> int:
    """What its address must be a multiple of for a kernel to work on it where it lies. With 0, no
    address will do. A dense copy always does.
    """
    kind = view_type(slot)
    if not tensor.numel():
        return 1
    if not isinstance(kind, Resource):
        # CUDA loads such vectors whole. Their strides are checked with the view's words.
        width = math.prod(kind.element.shape)
        return 1 if width % 2 else min(width * tensor.itemsize, 16)
    rank, size = tensor.dim() - len(kind.element.shape), _element_bytes(kind)
    # The pieces in which `elements.slang` loads an element.
    piece = size if size in (8, 16) else math.gcd(size, 4)
    piece = 4 if kind.family == "bytes" else max(piece, tensor.itemsize)
    if kind.family not in ("tensor", "texture"):
        return piece if tensor.is_contiguous() else 0
    layout, dense = [*zip(tensor.shape, tensor.stride(), strict=True)], 1
    for count, stride in reversed(layout[rank:]):
        if count > 1 and stride != dense:
            return 0
        dense *= count
    steps = (stride * tensor.itemsize for count, stride in layout[:rank] if count > 1)
    return 0 if math.gcd(*steps) % piece else piece


def _element_bytes(kind: Resource) -> int:
    return math.prod(kind.element.shape) * kind.dtype.itemsize


def _dimensions(slot: Slot, tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """The sizes that one call sees, and their strides in bytes."""
    kind, strides = slot.leaf.type, [each * tensor.itemsize for each in tensor.stride()]
    if not isinstance(kind, Resource):
        return [*tensor.shape], strides
    if kind.family not in ("tensor", "texture"):
        return [tensor.nbytes // _element_bytes(kind)], [_element_bytes(kind)]
    end = tensor.dim() - len(kind.element.shape)
    return [*tensor.shape[end - kind.rank : end]], strides[end - kind.rank : end]


def words(
    adapter: Adapter, at: int, tensor: torch.Tensor, writable: bool, reports: bool = True
) -> tuple[int, ...]:
    """Describes the adapter's view at this position. Dimensions that it lacks have one element."""
    slot, itemsize = adapter.views[at], tensor.itemsize
    sizes, strides = _dimensions(slot, tensor)
    rank, is_resource = len(sizes), isinstance(slot.leaf.type, Resource)
    sizes += [1] * (_MOST_DIMENSIONS - rank)
    strides += [0] * (_MOST_DIMENSIONS - rank)
    if max(*sizes, *strides) >= 2**32:
        raise ArgumentError(
            f"{adapter.signature.name}: {slot.label} has a size, or a stride in bytes, that does "
            "not fit a view's 32 bits. Give it more dimensions, or pass it in parts."
        )
    for width in () if is_resource else view_type(slot).element.shape:
        # CUDA loads such vectors whole.
        needed = min(width * itemsize, 16) if width % 2 == 0 else itemsize
        if any(each % needed for each in (tensor.data_ptr(), *strides[: tensor.dim() - 1])):
            raise ArgumentError(
                f"{adapter.signature.name}: the vectors of {slot.label} must start at multiples "
                f"of {needed} bytes. Pass a .clone() of it."
            )
    facts = rank | itemsize << 8 | writable << 16 | (at + 1) * reports << 32
    pairs = zip(sizes, strides, strict=True)
    return span(tensor), *(size + stride * 2**32 for size, stride in pairs), facts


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
