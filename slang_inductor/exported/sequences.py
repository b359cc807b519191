"""A family's dispatches at one set of sizes, as commands for the stream of the slang device."""

import functools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from slang_inductor.exported import numbers
from slang_inductor.exported.files import Plan
from slang_inductor.ir import Check, Kernel
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.table import Table, folded_grid
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.runtime.streamed.stream import Command
from slang_inductor.toolchain import dxil

_NO_BASE = -1  # The zero that `Table.fill` appends.


class Recorded(NamedTuple):
    """The bases of the table's words are the plan's buffers."""

    commands: list[Command]
    table: Table
    work: int


@functools.cache
def _pipeline(device: PlannedDevice, binary: bytes, whole_subgroups: bool) -> Any:
    """Pipelines last as long as their device, so loading a folder again makes no more."""
    return device.create_pipeline(binary, whole_subgroups)


_from_hlsl = functools.cache(dxil.compiled)


class Sequencer:
    def __init__(self, plan: Plan, binaries: Mapping[str, bytes], device: PlannedDevice) -> None:
        self._plan, self._binaries, self._device = plan, binaries, device
        self._pipelines: dict[int, Any] = {}

    def record(self, stages: Sequence[Sequence[Any]], values: Sequence[int]) -> Recorded:
        value = functools.partial(numbers.value, values=values)
        active = [[each for each in stage if value(each["groups"]) > 0] for stage in stages]
        new = {each["kernel"] for stage in active for each in stage} - self._pipelines.keys()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self._pipelines.update(zip(new, pool.map(self._build, new), strict=True))
        words, commands = list[tuple[int, int]](), []
        for at, each in ((at, each) for stage in active for at, each in enumerate(stage)):
            pairs = (x if isinstance(x, list) else (_NO_BASE, x) for x in each["arguments"])
            words += (own := [(base, value(number)) for base, number in pairs])
            command = Command.single(
                self._pipelines[each["kernel"]],
                8 * len(own),
                folded_grid(value(each["groups"])),
                self._checked(each["kernel"], [base for base, _ in own]),
                after_barrier=not at or each["waits"],
            )
            commands.append((command, value(each["work"])))
        bases, offsets = np.array(words, np.int64).reshape(-1, 2).T
        table = Table((), offsets.astype(np.uint64), bases.copy(), (), ())
        stream, _ = streamed.stream_on(self._device)
        joined = stream.joined(commands) if commands else []
        return Recorded(joined, table, sum(work for _, work in commands))

    def _build(self, at: int) -> Any:
        kernel = self._plan["kernels"][at]
        binary = self._binaries[kernel["file"]]
        if kernel["file"].endswith(".hlsl"):
            binary = _from_hlsl(binary, kernel["name"])
        return _pipeline(self._device, binary, kernel["subgroup"] > 0)

    def _checked(self, at: int, bases: Sequence[int]) -> tuple[tuple[Kernel, int], ...]:
        """The stream has status words of its own, and needs of a kernel only its checks."""
        kernel, buffers = self._plan["kernels"][at], self._plan["buffers"]
        checks = tuple(Check(0, failure, message) for failure, message in kernel["checks"])
        return tuple(
            (Kernel(kernel["name"], (), (), (), checks), 8 * place)
            for place, base in enumerate(bases)
            if base != _NO_BASE and buffers[base]["role"] == "status"
        )
