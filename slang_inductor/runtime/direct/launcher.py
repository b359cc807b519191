"""Launches kernels straight on torch's memory, as the cuda and cpu targets do."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from slang_inductor.codegen.generate import ScheduledKernel
from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.codegen.shader import Shader
from slang_inductor.program.model import KernelEntry, Policy
from slang_inductor.runtime.device import DeviceKernel
from slang_inductor.runtime.direct.device import DirectDevice, Run
from slang_inductor.runtime.direct.loaded import Loaded
from slang_inductor.runtime.observer import announce, observers, splitting_batches
from slang_inductor.tuning.site import Site
from slang_inductor.tuning.variants import ALIGNED

_Batches = tuple[list[int], list[tuple[Run, list[int], range]]]
"""Which of the kernel's parameters the shader takes; then each launch, its groups and its words."""

_REMEMBERED_SIZES = 1024
_REMEMBERED_SCHEDULES = 64
_NO_GROUP = 2**32 - 1

_address_of, _gcd = torch.Tensor.data_ptr, math.gcd


class Launcher(DeviceKernel):
    device: DirectDevice

    def __init__(self, entry: KernelEntry, device: DirectDevice, policy: Policy) -> None:
        super().__init__(entry, device, policy)
        self._runs: dict[tuple, Run] = {}
        self._loaded: dict[int, Loaded] = {}

    def launch(
        self, tensors: tuple[torch.Tensor, ...], sizes: tuple[int, ...], scalars: tuple[Any, ...]
    ) -> None:
        addresses = [*map(_address_of, tensors)]
        aligned = _gcd(WIDEST_ACCESS, *addresses) == WIDEST_ACCESS
        key = sizes if aligned else (sizes, self._misaligned(addresses))
        run = self._runs.get(key)
        if observers or (run is None and (self.policy.tunes or self.policy.checks)):
            self._launch_slowly(key, _DirectSite(self, tensors, sizes, scalars))
            return
        if run is None:
            variant = self.variant(sizes, ALIGNED if aligned else self._misaligned(addresses))
            self._remember(key, run := self.bind(variant.scheduled, sizes))
        run(addresses, sizes + scalars)

    def _remember(self, key: tuple, run: Run) -> None:
        if len(self._runs) >= _REMEMBERED_SIZES:
            self._runs.clear()
        self._runs[key] = run

    def _misaligned(self, addresses: Sequence[int]) -> frozenset[str]:
        pairs = zip(itertools.cycle(self.kernel.buffers), addresses)
        misaligned = frozenset(name for name, address in pairs if address % WIDEST_ACCESS)
        return ALIGNED if self.device.description.serial else misaligned

    def _launch_slowly(self, key: tuple, site: "_DirectSite") -> None:
        """While someone watches, tunes or checks. It readies the fast path."""
        sizes, misaligned = site.sizes, self._misaligned(site.addresses)
        variant = self.variant(sizes, misaligned)
        before = variant.scheduled
        with announce(self, variant, site if self.device.can_wait else None):
            if variant.scheduled is not before:
                self._runs.clear()
            run = self.bind(variant.scheduled, sizes)
            awaits_tuning = self.policy.tunes and variant.untuned and not self.device.can_wait
            if not (awaits_tuning or self.policy.checks):
                self._remember(key, run)
            run(site.addresses, site.values)

    def bind(self, scheduled: ScheduledKernel, sizes: Sequence[int]) -> Run:
        return self.loaded(scheduled).bind(sizes)

    def loaded(self, scheduled: ScheduledKernel) -> Loaded:
        if (loaded := self._loaded.get(id(scheduled))) is None:
            if len(self._loaded) == _REMEMBERED_SCHEDULES:
                self._loaded.clear()
            loaded = self._loaded[id(scheduled)] = Loaded(self.kernel, scheduled, self.device)
        return loaded


class BatchLauncher(Launcher):
    """Runs one kernel on many sets of tensors."""

    def __init__(self, entry: KernelEntry, device: DirectDevice, policy: Policy) -> None:
        super().__init__(entry, device, policy)
        self._capacity = self.for_batch(ALIGNED).shaders[0].arguments.batch
        self._batches: dict[frozenset[str], _Batches] = {}

    def launch(
        self, tensors: tuple[torch.Tensor, ...], sizes: tuple[int, ...], scalars: tuple[Any, ...]
    ) -> None:
        """Each argument lists one set after another."""
        kernel, addresses = self.kernel, [*map(_address_of, tensors)]
        widths = len(kernel.buffers), len(kernel.sizes), len(kernel.scalars)
        count = len(tensors) // widths[0]
        if self.policy.checks or (observers and splitting_batches()):
            for at in range(count):
                parts = zip((tensors, sizes, scalars), widths, strict=True)
                super().launch(*(each[at * width : (at + 1) * width] for each, width in parts))
            return
        aligned = _gcd(WIDEST_ACCESS, *addresses) == WIDEST_ACCESS
        misaligned = ALIGNED if aligned else self._misaligned(addresses)
        if misaligned not in self._batches:
            self._batches[misaligned] = self._bind_batches(self.for_batch(misaligned), count)
        columns, launches = self._batches[misaligned]
        given = [
            each[n::width]
            for each, width in zip((addresses, sizes, scalars), widths, strict=True)
            for n in range(width)
        ]
        words: list[Any] = [0] * (len(columns) * (count + self._capacity))
        for position, column in enumerate(columns):
            words[position : count * len(columns) : len(columns)] = given[column]
        for run, starts, part in launches:
            run(starts, tuple(words[part.start : part.stop]))
            for observer in observers:
                observer.launch(self, self.for_batch(misaligned))

    def _bind_batches(self, scheduled: ScheduledKernel, count: int) -> _Batches:
        [dispatch], [function] = scheduled.dispatches, self.device.load(scheduled.shaders)
        columns = [
            self.kernel.parameters.index(each.name) for each in dispatch.shader.arguments.fields
        ]
        batches = []
        for first in range(0, count, self._capacity):
            sizes = (self.entry.hints or (1,) * count)[first : first + self._capacity]
            groups = (
                dispatch.groups.evaluate(dict.fromkeys(self.kernel.sizes, size)) for size in sizes
            )
            *starts, total = itertools.accumulate(groups, initial=0)
            starts += [_NO_GROUP] * (self._capacity - len(starts))
            part = range(first * len(columns), (first + self._capacity) * len(columns))
            batches.append((self.device.bind(function, dispatch, total, sum(sizes)), starts, part))
        return columns, batches


class _DirectSite(Site):
    def __init__(
        self,
        launcher: Launcher,
        tensors: tuple[torch.Tensor, ...],
        sizes: tuple[int, ...],
        scalars: tuple[Any, ...],
    ) -> None:
        self.kernel, self._launcher = launcher.kernel, launcher
        self._tensors = dict(zip(self.kernel.buffers, tensors, strict=True))
        self.addresses = [*map(_address_of, tensors)]
        self.sizes, self.values = sizes, sizes + scalars

    def reach(self, buffer: str) -> range:
        tensor = self._tensors[buffer]
        origin = tensor.storage_offset() * tensor.element_size()
        whole = range(-origin, tensor.untyped_storage().nbytes() - origin)
        return self._launcher.reach(buffer, self.sizes, whole)

    def _elements(self, buffer: str) -> torch.Tensor:
        tensor, part = self._tensors[buffer], self.reach(buffer)
        storage, itemsize = tensor.untyped_storage(), self.kernel.buffers[buffer].itemsize
        origin = tensor.storage_offset() * tensor.element_size()
        # A tensor of its own, so that writing to it leaves the version of the user's as it was.
        alias = torch.empty(0, dtype=self.dtype(buffer), device=tensor.device)
        first = (origin + part.start) // itemsize if part else 0
        return alias.set_(storage, first, [len(part) // itemsize], [1])

    def precompile(self, shaders: Sequence[Shader]) -> None:
        self._launcher.device.precompile(shaders)

    def run(self, scheduled: ScheduledKernel) -> None:
        self._launcher.bind(scheduled, self.sizes)(self.addresses, self.values)

    def seconds(
        self, scheduled: ScheduledKernel, prepare: Callable[[], None], repeats: int
    ) -> list[float]:
        run = self._launcher.bind(scheduled, self.sizes)
        return self._launcher.device.seconds(
            lambda: run(self.addresses, self.values), prepare, repeats
        )

    def read(self, buffer: str, elements: range) -> torch.Tensor:
        return self._elements(buffer)[elements.start : elements.stop]

    def write(self, buffer: str, content: torch.Tensor) -> None:
        self._elements(buffer).copy_(content)

    def copy_of(self, buffer: str) -> torch.Tensor:
        return self._elements(buffer).clone()
