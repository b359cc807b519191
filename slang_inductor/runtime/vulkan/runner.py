"""Carries out a segment's plan. A wrapper calls `begin`, `run` for each region, and `end`."""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import profiler

from slang_inductor.planning.copies import Region
from slang_inductor.runtime.observer import announce, inspecting, observers
from slang_inductor.runtime.vulkan import residency
from slang_inductor.runtime.vulkan.device import VulkanDevice
from slang_inductor.runtime.vulkan.layout import Layout
from slang_inductor.runtime.vulkan.memory import Allocation
from slang_inductor.runtime.vulkan.recording import Recording
from slang_inductor.runtime.vulkan.segment import Segment
from slang_inductor.runtime.vulkan.site import VulkanSite
from slang_inductor.runtime.vulkan.transport import Transfer, Work
from slang_inductor.stats import totals

_REMEMBERED_LAYOUTS = 128
_UNSEEN = contextlib.nullcontext()


class _Instance:
    """A layout, with what the device holds for it."""

    def __init__(self, layout: Layout, recordings: list[Recording]) -> None:
        self.layout, self.recordings = layout, recordings
        self.shared: tuple[list[int], list[torch.Tensor]] = [], []


class Runner:
    def __init__(self, device: VulkanDevice, segment: Segment) -> None:
        self.device, self.segment = device, segment
        self._instance = functools.lru_cache(_REMEMBERED_LAYOUTS)(self._instantiate)
        self._recordings: weakref.WeakValueDictionary[tuple, Recording] = (
            weakref.WeakValueDictionary()
        )
        self._weights: dict[str, residency.Weight] = {}

    def release(self) -> None:
        """Frees all that it holds on the device. It can still be called."""
        self.forget_layouts()
        self._weights = {}
        self.device.trim()

    def forget_layouts(self) -> None:
        self._instance.cache_clear()

    def begin(self, sizes: tuple[int, ...], borrowed: tuple[torch.Tensor, ...]) -> "Frame":
        device = self.device
        if device.transport.last_checked:
            device.raise_failure()
        if self.segment.keeps_weights:
            weights = self._weights = self._update_weights(sizes, borrowed)
            resident = {name: (weight.allocation, 0) for name, weight in weights.items()}
        else:
            pairs = zip(self.segment.borrowed, map(residency.saved_place, borrowed), strict=True)
            resident = {name: place for name, place in pairs if place}
        instance = self._instance(sizes, tuple(resident))
        with device.turn():
            chunks = [device.heaps.allocate(size) for size in instance.layout.chunks]
        return Frame(self, instance, chunks, resident)

    def _update_weights(
        self, sizes: tuple[int, ...], tensors: tuple[torch.Tensor, ...]
    ) -> dict[str, residency.Weight]:
        segment, device = self.segment, self.device
        known = dict(zip(segment.sizes, sizes, strict=True))
        weights, uploads = {}, list[Transfer]()
        with device.turn():
            for name, tensor in zip(segment.borrowed, tensors, strict=True):
                extent = segment.extents[name]
                if residency.can_stay(tensor) and not extent.start.terms:
                    part = range(extent.stop.evaluate(known))
                    weights[name] = residency.weight(device, tensor, part, uploads)
            # One at a time, since staging memory for all would be a second copy of the model.
            for upload in filter(lambda each: each.part, uploads):
                device.transport.run([upload], None, ())
            for weight in weights.values():
                weight.stale = False
        return weights

    def _instantiate(self, sizes: tuple[int, ...], resident: tuple[str, ...]) -> _Instance:
        device = self.device
        layout = Layout(device, self.segment, sizes, resident)
        recordings = []
        for at, table in enumerate(layout.tables):
            key = at, table.entries
            recordings.append(
                self._recordings.get(key) or self._recordings.setdefault(key, device.record(table))
            )
        return _Instance(layout, recordings)


class Frame:
    """One call. It holds the heap until `end`, or until it is dropped."""

    def __init__(
        self,
        runner: Runner,
        instance: _Instance,
        chunks: list[Allocation],
        resident: dict[str, tuple[Allocation, int]],
    ) -> None:
        self._runner, self._device, self._segment = runner, runner.device, runner.segment
        self._instance, self._layout = instance, instance.layout
        self._chunks, self._resident = chunks, resident
        self._addresses = [chunk.address for chunk in chunks]
        self._addresses += [allocation.address + byte for allocation, byte in resident.values()]
        self._earlier_checks = runner.device.transport.last_checked

    def shared(self) -> list[torch.Tensor]:
        pointers, tensors = self._instance.shared
        if pointers != (pointers := [chunk.pointer for chunk in self._chunks]):
            tensors = [self._view(name) for name in self._segment.shared]
            self._instance.shared = pointers, tensors
        return tensors

    def _view(self, name: str) -> torch.Tensor:
        view, known = self._segment.shared[name], self._layout.known
        base, origin, window = self._layout.places[name]
        size = max(window.stop, view.dtype.itemsize)
        shape, strides = (
            [each.evaluate(known) for each in part] for part in (view.shape, view.strides)
        )
        # The view is cached, and a later call may be outside inference mode.
        with torch.inference_mode(False):
            memory = self._device.side.view(self._chunks[base].pointer + origin, size)
            return memory.view(view.dtype).as_strided(shape, strides)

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
            work = Work(self._instance.recordings[index], fill, table.checked)
            with self._in_profile(region), device.turn():
                device.transport.run([*uploads.values()], work, [*downloads.values()])
            for observer in observers:
                for at in region.ops:
                    observer.launch(segment.steps[at].kernel, layout.calls[at].program)
        totals.launches += len(table.entries)
        for observer in observers:
            moved = (sum(len(each.part) for each in side.values()) for side in (uploads, downloads))
            observer.region(layout, index, *moved)
        if table.checked and not device.side.asynchronous:
            device.raise_failure()

    def _in_profile(self, region: Region) -> contextlib.AbstractContextManager:
        """The profiler cannot see into a submit, so its kernels are marks before it."""
        if not profiler._is_profiler_enabled:
            return _UNSEEN
        for at in region.ops:
            with profiler.record_function(self._segment.steps[at].kernel.kernel.name):
                pass
        return profiler.record_function("vulkan_submit")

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
        with device.turn():
            device.transport.run(uploads, None, ())
        for at in region.ops:
            kernel, variant, call = (
                self._segment.steps[at].kernel,
                layout.variants[at],
                layout.calls[at],
            )
            site = VulkanSite(
                device, kernel, call, bases, [next(remaining) for _ in call.kernel.scalars]
            )
            with announce(kernel, variant, site):
                site.run(variant.program)
            if layout.awaits_tuning or variant.program is not call.program:
                self._runner.forget_layouts()
        with device.turn():
            device.transport.run((), None, downloads)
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
        if self._segment.shared:
            with device.turn():  # ATen's last use of the heap now precedes the next user's first.
                pass
        self._chunks, self._resident = [], {}
        # This call's work is already queued, so the wait for an earlier call's idles nothing.
        if self._earlier_checks and device.side.asynchronous:
            device.raise_failure(through=self._earlier_checks)
