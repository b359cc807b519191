"""A program that is ready to be called. Its devices are opened when they are first needed."""

import weakref
from collections.abc import Callable
from typing import Any

from slang_inductor.program import saving
from slang_inductor.program.model import KernelEntry, Policy, Program
from slang_inductor.runtime import linking
from slang_inductor.runtime.device import Device, DeviceKernel
from slang_inductor.runtime.devices import open_target
from slang_inductor.runtime.direct.device import DirectDevice
from slang_inductor.runtime.direct.launcher import BatchLauncher, Launcher
from slang_inductor.runtime.observer import OpenProgram, observers
from slang_inductor.runtime.planned import residency
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.runner import Runner
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.runtime.streamed import series
from slang_inductor.runtime.streamed.replay import Replay
from slang_inductor.runtime.streamed.stream import LONG_SERIES


class Graph:
    fetch = staticmethod(residency.fetch)

    def __init__(self, program: Program, namespace: dict[str, Any]) -> None:
        """`namespace` has the program's constants, and gets its kernels and segments by name."""
        self.program, self._namespace = program, namespace
        namespace["slang_graph"] = self
        self._opened: OpenProgram | None = None
        self._runners: list[Runner] = []
        self._series: dict[str, series.Series] = {}
        self._compiled = False
        self._owners = 0

    @classmethod
    def embedded(cls, namespace: dict[str, Any], saved: str) -> "Graph":
        """For the module that Inductor caches."""
        return cls(saving.loads(saved, Program), namespace)

    def function(self) -> Callable[[list[Any]], tuple[Any, ...]]:
        gathered, self._series = series.gather(self.program, LONG_SERIES)
        return linking.link(gathered, self._namespace)

    def start_loading(self) -> None:
        """Compiles its kernels in the background, while torch finishes and guards the graph."""
        for kernel in self._open().kernels:
            kernel.device.start_loading(kernel.expected_shaders())

    def enter(self) -> None:
        """Starts a call. The first compiles all kernels together, for the sizes they expect."""
        if not self._compiled:
            self._compile(with_candidates=self.program.policy.tunes)
            self._compiled = True
        for observer in observers:
            observer.graph(self._open())
            if observer.tunes:
                self._compile(with_candidates=True)

    def _compile(self, with_candidates: bool) -> None:
        kernels = self._open().kernels
        for device in {kernel.device for kernel in kernels}:
            own = (kernel for kernel in kernels if kernel.device is device)
            device.precompile([s for each in own for s in each.expected_shaders(with_candidates)])

    def cache_keys(self) -> set[str]:
        """Of what another process needs for the expected sizes, and for those of the calls here."""
        self._compile(with_candidates=False)
        keys = set[str]()
        for kernel in self._open().kernels:
            if not kernel.entry.batched:
                kernel.variant(kernel.entry.hints)  # It may give way to another schedule.
            for shader in (None, *kernel.shaders_so_far()):
                keys |= kernel.device.cache_keys.get(shader, set())
        return keys

    def _open(self) -> OpenProgram:
        if self._opened is None:
            program = self.program
            devices = [*map(open_target, program.targets)]
            kernels = {
                entry.name: _on_device(entry, devices[entry.target], program.policy)
                for entry in program.kernels
            }
            runners = {}
            for segment in program.segments:
                device = devices[segment.target]
                assert isinstance(device, PlannedDevice)
                runners[segment.name] = Runner(device, segment, kernels)
            self._namespace.update(kernels, **runners)
            for name, each in self._series.items():
                self._namespace[name] = Replay(each, self._namespace, streamed.current())
            self._runners = [*runners.values()]
            self._opened = OpenProgram(program, tuple(kernels.values()))
        return self._opened

    def owned_by(self, owner: object) -> None:
        """Inductor keeps a module for ever. Its memory goes when its last owner does."""
        if self.program.segments:
            self._owners += 1
            weakref.finalize(owner, self._disown).atexit = False

    def _disown(self) -> None:
        self._owners -= 1
        for runner in self._runners if not self._owners else ():
            runner.release()


def _on_device(entry: KernelEntry, device: Device, policy: Policy) -> DeviceKernel:
    if isinstance(device, DirectDevice):
        return (BatchLauncher if entry.batched else Launcher)(entry, device, policy)
    return DeviceKernel(entry, device, policy)
