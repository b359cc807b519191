"""Carries out a segment's plan. A program calls `begin`, `run` for each region, and `end`."""

import contextlib
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd import profiler

from slang_inductor.planning.copies import Region
from slang_inductor.program.segments import Segment
from slang_inductor.runtime.device import DeviceKernel
from slang_inductor.runtime.observer import announce, inspecting, observers
from slang_inductor.runtime.planned import residency
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.failures import Failures, this_thread
from slang_inductor.runtime.planned.layout import Layout
from slang_inductor.runtime.planned.memory import Allocation
from slang_inductor.runtime.planned.recording import Recording
from slang_inductor.runtime.planned.site import PlannedSite
from slang_inductor.runtime.planned.transport import Job, Transfer
from slang_inductor.runtime.planned.weights import Weights
from slang_inductor.stats import totals

_REMEMBERED_LAYOUTS = 128
_UNSEEN = contextlib.nullcontext()


class _Instance:
    """A layout, with what the device holds for it."""

    def __init__(self, layout: Layout, recordings: list[Recording]) -> None:
        self.layout, self.recordings = layout, recordings
        self.shared: tuple[list[int], list[torch.Tensor]] = [], []


class Runner:
    def __init__(
        self, device: PlannedDevice, segment: Segment, kernels: Mapping[str, DeviceKernel]
    ) -> None:
        self.device, self.segment = device, segment
        self._kernels = {at: kernels[each.kernel] for at, each in segment.launches.items()}
        self._instance = functools.lru_cache(_REMEMBERED_LAYOUTS)(self._instantiate)
        self._recordings: weakref.WeakValueDictionary[tuple, Recording] = (
            weakref.WeakValueDictionary()
        )
        self._weights = Weights(device)
        self._borrowed_bytes = functools.lru_cache(_REMEMBERED_LAYOUTS)(self._measure_borrowed)

    def release(self) -> None:
        """Frees all that it holds on the device. It can still be called."""
        self.forget_layouts()
        self._weights.release()
        self.device.trim()

    def forget_layouts(self) -> None:
        self._instance.cache_clear()

    def begin(self, sizes: tuple[int, ...], borrowed: tuple[torch.Tensor, ...]) -> "Frame":
        device = self.device
        failures = (
            this_thread.caller.failures_on(device) if device.side.asynchronous else Failures()
        )
        if failures.awaited:
            device.raise_failure(failures, through=0)
        if self.segment.keeps_weights:
            update = self._weights.bring_up_to_date
            resident = device.exclusively(update, self._borrowed_bytes(sizes), borrowed)
        else:
            pairs = zip(self.segment.borrowed, map(residency.saved_place, borrowed), strict=True)
            resident = {name: place for name, place in pairs if place}
        instance = self._instance(sizes, tuple(resident))
        chunks = device.exclusively(self._allocate, instance.layout)
        return Frame(self, instance, chunks, resident, failures)

    def _allocate(self, layout: Layout) -> list[Allocation]:
        return [self.device.heaps.allocate(size) for size in layout.chunks]

    def _measure_borrowed(self, sizes: tuple[int, ...]) -> dict[str, int]:
        """One that is read before its first element cannot stay, and counts as empty."""
        known = dict(zip(self.segment.sizes, sizes, strict=True))
        extents = {name: self.segment.extents[name] for name in self.segment.borrowed}
        return {
            name: 0 if extent.start.terms else extent.stop.evaluate(known)
            for name, extent in extents.items()
        }

    def _instantiate(self, sizes: tuple[int, ...], resident: tuple[str, ...]) -> _Instance:
        device = self.device
        layout = Layout(device, self.segment, self._kernels, sizes, resident)
        recordings = []
        for at, table in enumerate(layout.tables):
            key = at, table.entries
            known = self._recordings.get(key) or device.record(table.entries, table.words.nbytes)
            recordings.append(self._recordings.setdefault(key, known))
        return _Instance(layout, recordings)


class Frame:
    """One call. It holds the heap until `end`, or until it is dropped."""

    def __init__(
        self,
        runner: Runner,
        instance: _Instance,
        chunks: list[Allocation],
        resident: dict[str, tuple[Allocation, int]],
        failures: Failures,
    ) -> None:
        self._runner, self._device, self._segment = runner, runner.device, runner.segment
        self._instance, self._layout = instance, instance.layout
        self._chunks, self._resident = chunks, resident
        self._addresses = [chunk.address for chunk in chunks]
        self._addresses += [allocation.address + byte for allocation, byte in resident.values()]
        self._failures, self._earlier_checks = failures, failures.awaited
        self._abandoned: weakref.finalize | None = None

    def shared(self) -> list[torch.Tensor]:
        if self._device.side.asynchronous:
            # If the call fails, ATen may still be working in the heap when the frame is dropped.
            self._abandoned = weakref.finalize(self, _outlast_aten, self._device, self._chunks)
            self._abandoned.atexit = False
        pointers, tensors = self._instance.shared
        if pointers != (pointers := [chunk.pointer for chunk in self._chunks]):
            tensors = [self._view(name) for name in self._segment.shared]
            self._instance.shared = pointers, tensors
        return tensors

    def _view(self, name: str) -> torch.Tensor:
        view, known = self._segment.shared[name], self._layout.known
        base, origin, window = self._layout.places[name]
        dtype = getattr(torch, view.dtype)
        size = max(window.stop, dtype.itemsize)
        shape, strides = (
            [each.evaluate(known) for each in part] for part in (view.shape, view.strides)
        )
        # The view is cached, and a later call may be outside inference mode.
        with torch.inference_mode(False):
            memory = self._device.side.view(self._chunks[base].pointer + origin, size)
            return memory.view(dtype).as_strided(shape, strides)

    def run(
        self,
        index: int,
        inputs: tuple[torch.Tensor, ...],
        outputs: tuple[torch.Tensor, ...],
        scalars: tuple[Any, ...],
    ) -> None:
        """Takes a tensor for each buffer that the region copies in, and out."""
        device, segment, layout = self._device, self._segment, self._layout
        region, table = segment.plan.regions[index], layout.tables[index]
        uploads = self._transfers(region.copy_in, inputs, layout.touched)
        downloads = self._transfers(region.copy_out, outputs, layout.written)
        if segment.saved and residency.may_save():
            for name in segment.saved:
                if transfer := downloads.pop(name, None):
                    residency.save(device, transfer)
        if layout.awaits_tuning or layout.checks or (observers and inspecting()):
            self._run_singly(region, [*uploads.values()], [*downloads.values()], scalars)
        else:
            fill = functools.partial(table.fill, self._addresses, scalars)
            job = Job(self._instance.recordings[index], fill, table.checked, self._failures)
            with self._in_profile(region):
                device.run([*uploads.values()], job, [*downloads.values()])
            for observer in observers:
                for at in region.ops:
                    observer.launch(layout.kernels[at], layout.calls[at].scheduled)
        totals.launches += len(table.entries)
        for observer in observers:
            moved = (sum(len(each.part) for each in side.values()) for side in (uploads, downloads))
            observer.region(layout, index, *moved)
        if table.checked and not device.side.asynchronous:
            device.raise_failure(self._failures, through=self._failures.awaited)

    def _in_profile(self, region: Region) -> contextlib.AbstractContextManager:
        """The profiler cannot see into a submit, so its kernels are marks before it."""
        if not profiler._is_profiler_enabled:
            return _UNSEEN
        for at in region.ops:
            with profiler.record_function(self._layout.kernels[at].kernel.name):
                pass
        return profiler.record_function(f"{self._device.description.target}_submit")

    def _run_singly(
        self,
        region: Region,
        uploads: list[Transfer],
        downloads: list[Transfer],
        scalars: tuple[Any, ...],
    ) -> None:
        """Stops at each kernel. It counts as the one submit that it stands for."""
        device, layout, remaining = self._device, self._layout, iter(scalars)
        bases = [*((chunk, 0) for chunk in self._chunks), *self._resident.values()]
        submits = totals.submits
        device.run(uploads, None, ())
        for at in region.ops:
            kernel, variant, call = (
                layout.kernels[at],
                layout.variants[at],
                layout.calls[at],
            )
            site = PlannedSite(
                device, kernel, call, bases, [next(remaining) for _ in call.kernel.scalars]
            )
            with announce(kernel, variant, site):
                site.run(variant.scheduled)
            if layout.awaits_tuning or variant.scheduled is not call.scheduled:
                self._runner.forget_layouts()
        device.run((), None, downloads)
        totals.submits = submits + 1

    def _transfers(
        self, names: Sequence[str], tensors: Sequence[torch.Tensor], parts: dict[str, range]
    ) -> dict[str, Transfer]:
        transfers = {}
        for name, tensor in zip(names, tensors, strict=True):
            if (part := parts.get(name)) and name not in self._resident:
                base, origin, _ = self._layout.places[name]
                strided = not self._segment.extents[name].dense
                transfers[name] = Transfer(tensor, part, self._chunks[base], origin, strided)
        return transfers

    def end(self) -> None:
        device = self._device
        if self._abandoned:
            # ATen's last use of the heap now precedes the next user's first.
            device.exclusively(self._abandoned.detach)
        self._chunks, self._resident = [], {}
        # This call's work is already queued, so the wait for an earlier call's idles nothing.
        if self._earlier_checks:
            device.raise_failure(self._failures, through=self._earlier_checks)


def _outlast_aten(device: PlannedDevice, held: list[Allocation]) -> None:
    device.side.finish()
