"""Weights and state in buffers of their own, and the safetensors files that fill them."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from slang_inductor.exported import files
from slang_inductor.exporting import launches
from slang_inductor.exporting.launches import Address, KernelLaunch, Storage
from slang_inductor.runtime.planned.memory import ALIGNMENT, aligned

# Every Vulkan device allocates this much at once.
_LARGEST_BUFFER = 1 << 30


def shards(tensors: Mapping[Storage, Tensor]) -> Iterator[tuple[dict[Storage, int], int]]:
    """For each buffer: its tensors' offsets, and its bytes."""
    offsets, end = dict[Storage, int](), 0
    for name, tensor in tensors.items():
        if offsets and end + tensor.nbytes > _LARGEST_BUFFER:
            yield offsets, end
            offsets, end = {}, 0
        offsets[name], end = end, end + (aligned(tensor.nbytes) or ALIGNMENT)
    if offsets:
        yield offsets, end


def _in_memory_order(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def is_zero(tensor: Tensor) -> bool:
    return not _in_memory_order(tensor).reshape(-1).view(torch.uint8).any()


def reset(state: Storage, initial: Storage | None, size: int) -> KernelLaunch:
    """In whole words, for which every tensor has room. With no `initial`, it writes zeros."""
    source = (Address(initial), [1]) if initial else None
    return launches.copy(4, [-(-size // 4)], (Address(state), [1]), source)


def write(
    folder: Path, title: str, offsets: Mapping[Storage, int], tensors: Mapping[Storage, Tensor]
) -> dict[str, Any]:
    """Returns the fields with which the plan says how that file fills its buffer."""
    path = f"{title}.safetensors"
    places = {str(each.name): offset for each, offset in offsets.items()}
    content = {str(each.name): _in_memory_order(tensors[each]) for each in offsets}
    safetensors.torch.save_file(content, folder / path)
    (folder / path).chmod(folder.stat().st_mode & 0o666)  # It would be its owner's alone.
    saved = files.mapped(folder / path)
    start = 8 + int.from_bytes(saved[:8].tobytes(), "little")
    header: dict[str, Any] = json.loads(saved[8:start].tobytes())
    ends = {name: header[name]["data_offsets"] for name in places}
    pieces = ([start + first, places[name], last - first] for name, (first, last) in ends.items())
    return {"file": path, "pieces": sorted(pieces)}
