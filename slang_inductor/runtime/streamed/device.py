"""A graphics device whose memory holds torch's tensors, so that kernels launch straight on them."""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from slang_inductor.codegen.generate import Dispatch
from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import TargetError
from slang_inductor.runtime.direct.device import DirectDevice, Run
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.table import folded_grid
from slang_inductor.runtime.streamed.stream import GRID, Command, LaunchStream
from slang_inductor.runtime.streamed.tensors import TensorMemory

DEVICE_TYPE = "slang"
# Torch's own name for `slang:0`, which it knows before the device is registered too.
DEVICE = torch.device("privateuseone", 0)


@functools.cache
def stream_on(planned: PlannedDevice) -> tuple[LaunchStream, TensorMemory]:
    """Exported models use these too, and need not wait until the device is torch's."""
    stream = LaunchStream(planned)
    return stream, TensorMemory(planned, stream, DEVICE)


class StreamedDevice(DirectDevice):
    def __init__(self, planned: PlannedDevice) -> None:
        traits = dataclasses.replace(planned.description, owns_memory=False, shares_memory=True)
        super().__init__(traits, DEVICE)
        self.planned, self.name, self.workarounds = planned, planned.name, planned.workarounds
        self.stream, self.memory = stream_on(planned)
        self._commands: dict[object, tuple[Command, struct.Struct]] = {}

    def start_loading(self, shaders: Iterable[Shader]) -> list[Future]:
        return self.planned.start_loading(shaders)

    @property
    def reports_spills(self) -> bool:
        return self.planned.reports_spills

    def spills(self, function: Any) -> int:
        return self.planned.spills(function)

    def _load(self, shader: Shader, binary: bytes) -> Any:
        return self.planned._load(shader, binary)

    def bind(self, function: Any, dispatch: Dispatch, groups: int, elements: int) -> Run:
        # A grid that follows the sizes goes into the table, so that one recording serves them all.
        is_fixed = dispatch.groups.constant is not None and not dispatch.shader.arguments.batch
        grid = folded_grid(groups)
        key = function, is_fixed and grid, dispatch.kernel.checks
        command, packing = self._commands.get(key) or self._commands.setdefault(
            key, _command(function, dispatch, grid if is_fixed else None)
        )
        launch, pack = self.stream.launch, packing.pack
        status, tail = (0,) if command.checked else (), () if is_fixed else grid

        def run(addresses: Sequence[int], values: Sequence[Any]) -> None:
            launch(command, pack(*addresses, *status, *values, *tail), elements)

        return run

    def bind_packed(
        self, function: Any, grid: Sequence[int], block: Sequence[int], elements: int
    ) -> Callable[[bytes], None]:
        tail, commands = GRID.pack(*folded_grid(math.prod(grid))), dict[int, Command]()

        def run(arguments: bytes) -> None:
            size = len(arguments) + len(tail)
            if size not in commands:
                commands[size] = Command.single(function, size, None)
            self.stream.launch(commands[size], arguments + tail, elements)

        return run

    def scratch(self, size: int) -> torch.UntypedStorage:
        return self.memory.storage(size)

    def seconds(
        self, run: Callable[[], None], prepare: Callable[[], None], repeats: int
    ) -> list[float]:
        found = []
        for _ in range(repeats):
            prepare()
            found.append(self.stream.seconds(run))
        return found


def _command(
    pipeline: Any, dispatch: Dispatch, grid: tuple[int, int, int] | None
) -> tuple[Command, struct.Struct]:
    arguments = dispatch.shader.arguments
    packing = struct.Struct(arguments.packing.format + ("" if grid else GRID.format))
    status = dispatch.kernel, 8 * len(arguments.names("address"))
    checked = (status,) if dispatch.kernel.checks else ()
    return Command.single(pipeline, packing.size, grid, checked), packing


opened: list[StreamedDevice] = []
"""The one that `device()` has made torch's, if any."""


def current() -> StreamedDevice:
    if not opened:
        raise TargetError("There is no slang device yet. Call slang_inductor.device() first.")
    return opened[0]
