"""A segment at concrete sizes: where each buffer lies, what is copied, and what is dispatched."""

import functools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slang_inductor.codegen.lanes import WIDEST_ACCESS
from slang_inductor.codegen.program import Dispatch, Program
from slang_inductor.ir import Kernel
from slang_inductor.planning import heap
from slang_inductor.planning.barriers import place_barriers
from slang_inductor.planning.copies import Region
from slang_inductor.runtime.device import scalar_format
from slang_inductor.runtime.vulkan import memory, recording
from slang_inductor.runtime.vulkan.device import VulkanDevice
from slang_inductor.runtime.vulkan.segment import Segment

# Changing sizes are rounded to this many in an octave, so that most packings are met again.
_SIZES_IN_AN_OCTAVE = 16
_NO_BASE, _STATUS_BASE = -1, -2
# Sets the bases apart in one address space, for the placing of barriers.
_BASE_SPACING = 1 << 48

_pack = functools.lru_cache(maxsize=256)(heap.pack)


class Place(NamedTuple):
    """A buffer's first element is `origin` bytes after a base. Only `window` of it is there."""

    base: int
    origin: int
    window: range


@dataclass(frozen=True)
class Table:
    """A region's dispatches, and their arguments as words that each count from one base."""

    entries: tuple[recording.Entry, ...]
    words: np.ndarray
    bases: np.ndarray
    scalars: tuple[tuple[int, struct.Struct, int], ...]
    """For each scalar argument: its byte, its format, and which of the region's scalars it is."""
    checked: tuple[Kernel, ...]

    def fill(self, addresses: Sequence[int], scalars: Sequence[Any], status: int) -> bytes:
        words = self.words + np.array([*addresses, status, 0], np.uint64)[self.bases]
        for byte, layout, which in self.scalars:
            layout.pack_into(words, byte, scalars[which])
        return words.tobytes()


def _hull(first: range | None, second: range) -> range:
    if not first or not second:
        return first or second
    return range(min(first.start, second.start), max(first.stop, second.stop))


def _within(part: range, bounds: range) -> range:
    return range(max(part.start, bounds.start), min(part.stop, bounds.stop))


class Layout:
    """The bases are the heap's chunks, then those of the saved buffers, then the resident ones."""

    def __init__(
        self, device: VulkanDevice, segment: Segment, sizes: Sequence[int], resident: Sequence[str]
    ) -> None:
        self._device, self.segment = device, segment
        self.known = known = dict(zip(segment.sizes, sizes, strict=True))
        self.extents = {
            name: range(extent.start.evaluate(known), extent.stop.evaluate(known))
            for name, extent in segment.extents.items()
        }
        self.calls: dict[int, tuple[Program, dict[str, int], dict[str, tuple[str, int]]]] = {}
        self.touched: dict[str, range] = {}
        self.written: dict[str, range] = {}
        copied = {name for each in segment.plan.regions for name in each.copy_in + each.copy_out}
        for at in segment.steps:
            self._resolve(at, copied)

        windows = {}
        lifetimes = dict(segment.plan.lifetimes)
        for name in lifetimes:
            extent = self.extents[name]
            if name in self.written and not segment.extents[name].dense:
                self.touched[name] = self.written[name] = extent
            whole = name not in copied or name in segment.saved
            windows[name] = extent if whole else self.touched.get(name, range(0))
        for at, (program, own_sizes, _) in self.calls.items():
            for scratch in program.scratch:
                name = f"{at}.{scratch.name}"
                windows[name] = range(scratch.size.evaluate(own_sizes) * scratch.dtype.itemsize)
                lifetimes[name] = range(at, at + 1)

        self.places: dict[str, Place] = {}
        self.chunks: tuple[int, ...] = ()
        outside = {*resident, *segment.saved}
        self.heap = self._place({n: w for n, w in windows.items() if n not in outside}, lifetimes)
        self._place({n: windows[n] for n in segment.saved}, dict.fromkeys(segment.saved, range(1)))
        for at, name in enumerate(resident):
            self.places[name] = Place(len(self.chunks) + at, 0, windows[name])
        shaders = [
            each.shader for program, *_ in self.calls.values() for each in program.dispatches
        ]
        self._pipelines = dict(zip(shaders, device.load(shaders), strict=True))
        self.tables = [self._table(region) for region in segment.plan.regions]

    def _resolve(self, at: int, copied: set[str]) -> None:
        step = self.segment.steps[at]
        kernel = step.kernel.kernel
        sizes = tuple(size.evaluate(self.known) for size in step.sizes)
        views = {
            own: (name, offset.evaluate(self.known))
            for own, (name, offset) in zip(kernel.buffers, step.buffers, strict=True)
        }
        misaligned = frozenset(own for own, (_, offset) in views.items() if offset % WIDEST_ACCESS)
        program = step.kernel.program(sizes, misaligned)
        self.calls[at] = program, dict(zip(kernel.sizes, sizes, strict=True)), views
        if copied.isdisjoint(name for name, _ in views.values()):
            return
        for own, is_store, span in step.kernel.spans(sizes):
            name, offset = views[own]
            part = _within(range(span.start + offset, span.stop + offset), self.extents[name])
            for hulls in (self.touched, self.written)[: 1 + is_store]:
                hulls[name] = _hull(hulls.get(name), part)

    def _place(self, windows: dict[str, range], lifetimes: dict[str, range]) -> heap.Heap:
        """Keeps each buffer's first element aligned, wherever its window starts."""
        starts = [window.start - window.start % memory.ALIGNMENT for window in windows.values()]
        sizes = [max(w.stop - start, 1) for w, start in zip(windows.values(), starts, strict=True)]
        limit = self._device.allocation_limit
        if self.segment.sizes:
            sizes = [max(min(memory.rounded(n, _SIZES_IN_AN_OCTAVE), limit), n) for n in sizes]
        packed = _pack(tuple(map(memory.aligned, sizes)), tuple(map(lifetimes.get, windows)), limit)
        for name, start, (chunk, offset) in zip(windows, starts, packed.places, strict=True):
            self.places[name] = Place(len(self.chunks) + chunk, offset - start, windows[name])
        self.chunks += packed.chunks
        return packed

    def _dispatches(
        self, region: Region
    ) -> Iterator[tuple[Dispatch, dict[str, int], dict[str, Place], dict[str, int]]]:
        """Each with its sizes, its buffers' places, and where its scalars are in the region's."""
        scalars_before = 0
        for at in region.ops:
            program, sizes, views = self.calls[at]
            places = {
                scratch.name: self.places[f"{at}.{scratch.name}"] for scratch in program.scratch
            }
            for own, (name, offset) in views.items():
                base, origin, window = self.places[name]
                places[own] = Place(
                    base, origin + offset, range(window.start - offset, window.stop - offset)
                )
            scalars = self.segment.steps[at].kernel.kernel.scalars
            positions = {each.name: scalars_before + n for n, each in enumerate(scalars)}
            scalars_before += len(scalars)
            for dispatch in program.dispatches:
                yield dispatch, sizes, places, positions

    def _table(self, region: Region) -> Table:
        words: list[tuple[int, int]] = []
        entries, accesses, scalars, checked = [], [], [], []
        for dispatch, sizes, places, positions in self._dispatches(region):
            kernel, start = dispatch.kernel, 8 * len(words)
            words += [places[name][:2] for name in kernel.buffers]
            if kernel.checks:
                words.append((_STATUS_BASE, 4 * len(checked)))
                checked.append(kernel)
            words += [(_NO_BASE, sizes[name]) for name in kernel.sizes]
            for scalar in kernel.scalars:
                layout = struct.Struct(scalar_format(scalar.dtype))
                scalars.append((8 * len(words), layout, positions[scalar.name]))
                words.append((_NO_BASE, 0))
            pipeline, groups = self._pipelines[dispatch.shader], dispatch.groups.constant
            entries.append(recording.Entry(pipeline, False, start, groups, 8 * len(words)))
            if groups is None:
                width, height, depth = recording.grid(dispatch.groups.evaluate(sizes))
                words += [(_NO_BASE, width | height << 32), (_NO_BASE, depth)]
            used = (kernel.reads, kernel.writes)
            reads, writes = ([_addresses(places[name]) for name in names] for names in used)
            accesses.append((reads, writes))
        pairs = zip(entries, place_barriers(accesses), strict=True)
        bases, offsets = np.array(words, np.int64).T
        return Table(
            tuple(entry._replace(after_barrier=barrier) for entry, barrier in pairs),
            offsets.astype(np.uint64),
            bases.copy(),
            tuple(scalars),
            tuple(checked),
        )


def _addresses(place: Place) -> range:
    origin = place.base * _BASE_SPACING + place.origin
    return range(origin + place.window.start, origin + place.window.stop)
