"""A segment at concrete sizes: where each buffer lies, what is copied, and what is dispatched."""

import functools
from collections.abc import Mapping, Sequence

from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.planning import heap
from slang_inductor.planning.intervals import hull, within
from slang_inductor.program.segments import Segment
from slang_inductor.runtime.device import DeviceKernel
from slang_inductor.runtime.planned import memory
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.table import Invocation, Placement, tabulate
from slang_inductor.tuning.variants import Variant

# Changing sizes are rounded to this many in an octave, so that most packings are met again.
_SIZES_IN_AN_OCTAVE = 16

_pack = functools.lru_cache(maxsize=256)(heap.pack)


class Layout:
    """Each buffer lies at an offset from a base, whose address is known only at the call.

    The bases are the heap's chunks, then those of the saved buffers, then the resident inputs. For
    `(x[:10] * 2).sum()` the heap holds only a window of `x`, the 40 bytes that the kernel touches,
    and only those are copied in.
    """

    def __init__(
        self,
        device: PlannedDevice,
        segment: Segment,
        kernels: Mapping[int, DeviceKernel],
        sizes: Sequence[int],
        resident: Sequence[str],
    ) -> None:
        """`kernels` are those of the segment's launches. `resident` inputs are there already."""
        self._device, self.segment, self.kernels = device, segment, kernels
        self.known = known = dict(zip(segment.sizes, sizes, strict=True))
        self.extents = {
            name: range(extent.start.evaluate(known), extent.stop.evaluate(known))
            for name, extent in segment.extents.items()
        }
        self.calls: dict[int, Invocation] = {}
        self.variants: dict[int, Variant] = {}
        self.touched: dict[str, range] = {}
        self.written: dict[str, range] = {}
        copied = {name for each in segment.plan.regions for name in each.copy_in + each.copy_out}
        # A variant waits to hear if its kernel spills, so all are started first.
        for at, launch in segment.launches.items() if device.reports_spills else ():
            chosen = kernels[at].as_chosen([size.evaluate(known) for size in launch.sizes])
            device.start_loading(chosen.scheduled.shaders)
        views = {at: self._resolve(at, copied) for at in segment.launches}

        windows = {}
        self.lifetimes = lifetimes = dict(segment.plan.lifetimes)
        for name in lifetimes:
            extent = self.extents[name]
            if name in self.written and not segment.extents[name].dense:
                self.touched[name] = self.written[name] = extent
            whole = name not in copied or name in segment.saved
            windows[name] = extent if whole else self.touched.get(name, range(0))
        for at, call in self.calls.items():
            for scratch in call.scheduled.scratch:
                name = f"{at}.{scratch.name}"
                views[at][scratch.name] = name, 0
                windows[name] = range(scratch.size.evaluate(call.sizes) * scratch.dtype.itemsize)
                lifetimes[name] = range(at, at + 1)

        self.places: dict[str, Placement] = {}
        self.chunks: tuple[int, ...] = ()
        outside = {*resident, *segment.saved}
        self.heap = self._place({n: w for n, w in windows.items() if n not in outside}, lifetimes)
        self._place({n: windows[n] for n in segment.saved}, dict.fromkeys(segment.saved, range(1)))
        for at, name in enumerate(resident):
            self.places[name] = Placement(len(self.chunks) + at, 0, windows[name])
        for at, call in self.calls.items():
            call.places.update(
                {own: self.places[name].shifted(byte) for own, (name, byte) in views[at].items()}
            )
        device.load([shader for call in self.calls.values() for shader in call.scheduled.shaders])
        regions = segment.plan.regions
        self.tables = [tabulate(device, map(self.calls.__getitem__, each.ops)) for each in regions]
        self.checks = any(kernel.policy.checks for kernel in kernels.values())
        self.awaits_tuning = any(
            kernel.policy.tunes and self.variants[at].untuned for at, kernel in kernels.items()
        )

    def _resolve(self, at: int, copied: set[str]) -> dict[str, tuple[str, int]]:
        """Returns, for each of the kernel's buffers, the one that it lies in and at which byte."""
        launch, variants = self.segment.launches[at], self.kernels[at]
        kernel = variants.kernel
        sizes = tuple(size.evaluate(self.known) for size in launch.sizes)
        views = {
            own: (name, offset.evaluate(self.known))
            for own, (name, offset) in zip(kernel.buffers, launch.buffers, strict=True)
        }
        misaligned = frozenset(own for own, (_, offset) in views.items() if offset % WIDEST_ACCESS)
        self.variants[at] = variant = variants.variant(sizes, misaligned)
        self.calls[at] = Invocation(
            kernel, variant.scheduled, dict(zip(kernel.sizes, sizes, strict=True)), {}
        )
        is_copied = not copied.isdisjoint(name for name, _ in views.values())
        for own, is_store, span in variants.spans(sizes) if is_copied else ():
            name, offset = views[own]
            part = within(range(span.start + offset, span.stop + offset), self.extents[name])
            for hulls in (self.touched, self.written)[: 1 + is_store]:
                hulls[name] = hull(hulls.get(name, range(0)), part)
        return views

    def _place(self, windows: dict[str, range], lifetimes: dict[str, range]) -> heap.Heap:
        """Keeps each buffer's first element aligned, wherever its window starts."""
        starts = [window.start - window.start % memory.ALIGNMENT for window in windows.values()]
        sizes = [max(w.stop - start, 1) for w, start in zip(windows.values(), starts, strict=True)]
        limit = self._device.allocation_limit
        if self.segment.sizes:
            sizes = [max(min(memory.rounded(n, _SIZES_IN_AN_OCTAVE), limit), n) for n in sizes]
        packed = _pack(tuple(map(memory.aligned, sizes)), tuple(map(lifetimes.get, windows)), limit)
        for name, start, (chunk, offset) in zip(windows, starts, packed.places, strict=True):
            self.places[name] = Placement(len(self.chunks) + chunk, offset - start, windows[name])
        self.chunks += packed.chunks
        return packed
