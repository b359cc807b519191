"""A run of kernels as dispatches, with the table that holds their arguments."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slang_inductor.codegen.generate import ScheduledKernel
from slang_inductor.ir import Kernel
from slang_inductor.planning.barriers import place_barriers
from slang_inductor.planning.submits import cut
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.interface import Entry

_NO_BASE, _STATUS_BASE = -1, -2
# Sets the bases apart in one address space, for the placing of barriers.
_BASE_SPACING = 1 << 48
_GRID_WIDTH = 32768  # As in launch.slang.


def folded_grid(groups: int) -> tuple[int, int, int]:
    """Graphics APIs allow only 65,535 groups along an axis.

    >>> folded_grid(100), folded_grid(70_000)
    ((100, 1, 1), (32768, 3, 1))
    """
    return min(groups, _GRID_WIDTH), -(-groups // _GRID_WIDTH), 1


class Placement(NamedTuple):
    """A buffer's first element is `origin` bytes after a base. Only `window` of it is there."""

    base: int
    origin: int
    window: range

    def shifted(self, offset: int) -> "Placement":
        window = range(self.window.start - offset, self.window.stop - offset)
        return Placement(self.base, self.origin + offset, window)

    @property
    def addresses(self) -> range:
        origin = self.base * _BASE_SPACING + self.origin
        return range(origin + self.window.start, origin + self.window.stop)


class Invocation(NamedTuple):
    """`places` has the kernel's buffers and its schedule's scratch."""

    kernel: Kernel
    scheduled: ScheduledKernel
    sizes: dict[str, int]
    places: dict[str, Placement]


@dataclass(frozen=True)
class Table:
    """Each word counts from one base, whose address is known only at the call.

    A kernel that reads 256 bytes into the heap, whose address is base 0, and has a size of 7:

    >>> table = Table((), np.array([256, 7], np.uint64), np.array([0, _NO_BASE]), (), ())
    >>> struct.unpack("2Q", table.fill([4096], (), status=0))
    (4352, 7)
    """

    entries: tuple[Entry, ...]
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


def tabulate(device: PlannedDevice, calls: Iterable[Invocation]) -> Table:
    words: list[tuple[int, int]] = []
    entries, accesses, scalars, checked = [], [], [], list[Kernel]()
    scalars_before, work = 0, []
    for whole, scheduled, sizes, places in calls:
        own_scalars = [scalar.name for scalar in whole.scalars]
        for dispatch, pipeline in zip(
            scheduled.dispatches, device.load(scheduled.shaders), strict=True
        ):
            kernel, start = dispatch.kernel, 8 * len(words)
            for argument in dispatch.shader.arguments.fields:
                match argument.kind:
                    case "address":
                        words.append(places[argument.name][:2])
                    case "status":
                        words.append((_STATUS_BASE, 4 * len(checked)))
                        checked.append(kernel)
                    case "size":
                        words.append((_NO_BASE, sizes[argument.name]))
                    case "scalar":
                        which = scalars_before + own_scalars.index(argument.name)
                        scalars.append((8 * len(words), struct.Struct(argument.format), which))
                        words.append((_NO_BASE, 0))
            grid = folded_grid(dispatch.groups.evaluate(sizes))
            is_fixed = dispatch.groups.constant is not None
            entries.append(
                Entry(pipeline, False, start, grid if is_fixed else None, 8 * len(words))
            )
            if not is_fixed:  # In the table, it lets one recording serve all sizes.
                words += [(_NO_BASE, grid[0] | grid[1] << 32), (_NO_BASE, grid[2])]
            reads, writes = (
                [places[name].addresses for name in each] for each in (kernel.reads, kernel.writes)
            )
            accesses.append((reads, writes))
            work.append([kernel.work.evaluate(sizes)])
        scalars_before += len(whole.scalars)
    starts = {part.start for part in cut(work, [device.most_work])[1:]}
    ordered = tuple(
        entry._replace(after_barrier=barrier, starts_submit=at in starts)
        for at, (entry, barrier) in enumerate(zip(entries, place_barriers(accesses), strict=True))
    )
    bases, offsets = np.array(words, np.int64).T
    return Table(ordered, offsets.astype(np.uint64), bases.copy(), tuple(scalars), tuple(checked))
