"""Notices writes to a weight that torch does not count, by watching 32 of its 4-byte words.

They are the largest and the smallest word, as integers, of each of 16 stretches. Words at fixed
places could all be zeros, which `p.data *= 2` leaves alone, or all lie in one column.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from slang_inductor.codegen.arguments import Argument, Arguments
from slang_inductor.codegen.counts import ceil_div
from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.codegen.shader import Shader
from slang_inductor.runtime import standalone
from slang_inductor.runtime.planned.sides import Side
from slang_inductor.runtime.planned.through_host import bytes_of
from slang_inductor.stats import totals

WORD = 4
_STRETCHES = 16
# As `Weight` in weights.slang.
_FIELDS = 4
HEADER_BYTES = 8 * (_FIELDS + 2 * _STRETCHES)

# CUDA passes at most 4 KiB of arguments, and a batch takes 16 bytes for each item.
_BATCH = 256
_GROUPS_FOR_A_COPY = 16
_THREADS = 256
_ARGUMENTS = Arguments((Argument("address", "weight", "Weight*"),), _BATCH)


def _own_words(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """The tensor's memory as aligned words, with zeros in the gaps between its elements."""
    if tensor.nbytes != len(memory) or tensor.data_ptr() % WORD:
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        axes = [(size, stride * tensor.itemsize) for size, stride in pairs if stride]
        shape, strides = zip(*axes, (tensor.itemsize, 1), strict=True)
        elements, memory = memory.as_strided(shape, strides), torch.zeros_like(memory)
        memory.as_strided(shape, strides).copy_(elements)
    return memory[: len(memory) // WORD * WORD].view(torch.int32)


def _choose_samples(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """Returns the words' positions, on the tensor's device. The host does not wait for them."""
    words = _own_words(tensor, memory)
    length = ceil_div(len(words), _STRETCHES)
    # The last stretch overlaps the one before, if the length does not divide.
    last = len(words) - length
    chosen = []
    for first, stretches in ((0, words[:-1]), (last, words[last:])):
        rows: Any = stretches[: len(stretches) // length * length].view(-1, length)
        starts = first + length * torch.arange(len(rows), device=words.device)
        rows = rows.numpy() if rows.is_cpu else rows  # NumPy's search is many times faster.
        for search in (rows.argmax, rows.argmin):
            chosen.append(starts + torch.as_tensor(search(1), device=words.device))
    # A small tensor has fewer stretches, and its positions repeat.
    return torch.cat(chosen).repeat(_STRETCHES)[: 2 * _STRETCHES]


class HostFingerprint:
    """Of a CPU tensor. It reads the tensor's memory, and does not keep that alive."""

    def __init__(self, side: Side, tensor: torch.Tensor, size: int) -> None:
        memory = side.view(tensor.data_ptr(), size)
        self._positions = _choose_samples(tensor, memory).numpy()
        self._words = memory.numpy()[: size // WORD * WORD].view(np.int32)
        self._content = self._words[self._positions].tobytes()

    def matches(self, tensor: torch.Tensor) -> bool:
        return self._words[self._positions].tobytes() == self._content


class FetchedFingerprint:
    """Of a tensor that only torch can read. The host waits for each comparison."""

    def __init__(self, tensor: torch.Tensor, size: int) -> None:
        self._part = range(size)
        memory = bytes_of(tensor, self._part)
        within = torch.arange(WORD, device=tensor.device)
        self._positions = _choose_samples(tensor, memory)[:, None] * WORD + within
        self._content = memory[self._positions]

    def matches(self, tensor: torch.Tensor) -> bool:
        return torch.equal(bytes_of(tensor, self._part)[self._positions], self._content)


def write_header(side: Side, tensor: torch.Tensor, size: int, copy: int, header: int) -> None:
    """Tells `refresh` about a CUDA tensor. `copy` and `header` are addresses in CUDA."""
    fields = side.view(header, HEADER_BYTES).view(torch.int64)
    known = torch.tensor([tensor.data_ptr(), copy, size, 0], device="cpu")
    fields[:_FIELDS].copy_(known, non_blocking=True)
    fields[_FIELDS:].copy_(_choose_samples(tensor, side.view(tensor.data_ptr(), size)))


def refresh(home: torch.device, headers: Sequence[int]) -> None:
    """Has the GPU compare each weight's samples with its copy, and copy it again if they differ."""
    for first in range(0, len(headers), _BATCH):
        batch = headers[first : first + _BATCH]
        # Groups are dealt out evenly, so the batch's table of first groups is not used.
        arguments = [0] * _BATCH + [*batch] + [0] * (_BATCH - len(batch))
        for launch in _launches(home, len(batch)):
            launch((), arguments)
            totals.launches -= 1  # It is not the user's scheduled.


def shaders(threads: int) -> list[tuple[Shader, int]]:
    """In the order in which they run, each with the number of groups that it takes for a weight."""
    share = _GROUPS_FOR_A_COPY
    thread = f"int(id.x % {share}) * {threads} + threadIndex()"
    steps = [
        ("compare_weights", 1, 1, "compareSamples(weight)"),
        ("copy_weights", threads, share, f"copyIfChanged(weight, {thread}, {share * threads})"),
    ]
    return [(_shader(name, size, groups, call), groups) for name, size, groups, call in steps]


def _shader(name: str, threads: int, groups: int, call: str) -> Shader:
    out = Writer.for_shader("weights")
    _ARGUMENTS.declare(out)
    out.line(f'[shader("compute")] [numthreads({threads}, 1, 1)]')
    with out.block(f"void {name}({_ARGUMENTS.parameter}, uint3 id : SV_GroupID)"):
        out.line(f"let weight = passed.get(int(id.x / {groups})).weight;")
        out.line(f"{call};")
    return Shader(name, out.text(), threads, arguments=_ARGUMENTS)


@functools.cache
def _launches(home: torch.device, weights: int) -> list[standalone.BoundShader]:
    device = standalone.device_for("auto", home)
    return [
        standalone.bind(device, shader, (groups * weights, 1, 1), (shader.threads, 1, 1), weights)
        for shader, groups in shaders(1 if device.description.serial else _THREADS)
    ]
