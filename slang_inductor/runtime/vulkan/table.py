"""A run of programs as dispatches, with the table that holds their arguments."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slang_inductor.codegen.program import Program
from slang_inductor.ir import Kernel
from slang_inductor.planning.barriers import place_barriers
from slang_inductor.runtime.device import Device, scalar_format
from slang_inductor.runtime.vulkan import recording

_NO_BASE, _STATUS_BASE = -1, -2
# Sets the bases apart in one address space, for the placing of barriers.
_BASE_SPACING = 1 << 48


class Place(NamedTuple):
    """A buffer's first element is `origin` bytes after a base. Only `window` of it is there."""

    base: int
    origin: int
    window: range

    def shifted(self, offset: int) -> "Place":
        window = range(self.window.start - offset, self.window.stop - offset)
        return Place(self.base, self.origin + offset, window)

    @property
    def addresses(self) -> range:
        origin = self.base * _BASE_SPACING + self.origin
        return range(origin + self.window.start, origin + self.window.stop)


class Call(NamedTuple):
    """`places` has the kernel's buffers and the program's scratch."""

    kernel: Kernel
    program: Program
    sizes: dict[str, int]
    places: dict[str, Place]


@dataclass(frozen=True)
class Table:
    """Each word counts from one base, whose address is known only at the call."""

    entries: tuple[recording.Entry, ...]
    words: np.ndarray
    bases: np.ndarray
    scalars: tuple[tuple[int, struct.Struct, int], ...]
    """For each scalar argument: its byte, its format, and which of all calls' scalars it is."""
    checked: tuple[Kernel, ...]

    def fill(self, addresses: Sequence[int], scalars: Sequence[Any], status: int) -> bytes:
        words = self.words + np.array([*addresses, status, 0], np.uint64)[self.bases]
        for byte, layout, which in self.scalars:
            layout.pack_into(words, byte, scalars[which])
        return words.tobytes()


def tabulate(device: Device, calls: Iterable[Call]) -> Table:
    words: list[tuple[int, int]] = []
    entries, accesses, scalars, checked = [], [], [], list[Kernel]()
    scalars_before = 0
    for whole, program, sizes, places in calls:
        for dispatch, pipeline in zip(
            program.dispatches, device.load(program.shaders), strict=True
        ):
            kernel, start = dispatch.kernel, 8 * len(words)
            words += [places[name][:2] for name in kernel.buffers]
            if kernel.checks:
                words.append((_STATUS_BASE, 4 * len(checked)))
                checked.append(kernel)
            words += [(_NO_BASE, sizes[name]) for name in kernel.sizes]
            for scalar in kernel.scalars:
                which = scalars_before + whole.scalars.index(scalar)
                scalars.append((8 * len(words), struct.Struct(scalar_format(scalar.dtype)), which))
                words.append((_NO_BASE, 0))
            groups = dispatch.groups.constant
            entries.append(recording.Entry(pipeline, False, start, groups, 8 * len(words)))
            if groups is None:
                width, height, depth = recording.grid(dispatch.groups.evaluate(sizes))
                words += [(_NO_BASE, width | height << 32), (_NO_BASE, depth)]
            reads, writes = (
                [places[name].addresses for name in each] for each in (kernel.reads, kernel.writes)
            )
            accesses.append((reads, writes))
        scalars_before += len(whole.scalars)
    pairs = zip(entries, place_barriers(accesses), strict=True)
    bases, offsets = np.array(words, np.int64).T
    ordered = tuple(entry._replace(after_barrier=barrier) for entry, barrier in pairs)
    return Table(ordered, offsets.astype(np.uint64), bases.copy(), tuple(scalars), tuple(checked))
