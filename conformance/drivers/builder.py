"""Builds programs' kernels with the driver that this process sees, as a first call would.

python -m conformance.drivers.builder FOLDER/GPU.jsonl CASE...
"""

import dataclasses
import sys
import time
from pathlib import Path
from typing import Any

from conformance.drivers import gpus, log
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.tiles.schedule import Tiles
from slang_inductor.program import saving
from slang_inductor.program.model import KernelEntry, Policy, Program
from slang_inductor.runtime.device import DeviceKernel
from slang_inductor.runtime.planned import probes
from slang_inductor.runtime.vulkan import physical
from slang_inductor.runtime.vulkan.device import VulkanDevice
from slang_inductor.toolchain.cache import digest
from slang_inductor.toolchain.choice import toolchain_for


class TimedDevice(VulkanDevice):
    """It takes no pipeline from the disk cache, and no probe's word, since a shim runs nothing."""

    def __init__(self, gpu: gpus.Gpu) -> None:
        [hardware] = physical.listed()
        super().__init__(hardware, None)
        faults = *self.description.faults, *gpu.probed_faults
        self.description = dataclasses.replace(self.description, faults=faults)
        self.toolchain = toolchain_for(self.description)
        self.pipelines.create = self.pipelines.compile
        self.seconds: dict[Shader, float] = {}

    def _load(self, shader: Shader, binary: bytes) -> Any:
        start = time.thread_time()
        pipeline = super()._load(shader, binary)
        self.seconds[shader] = time.thread_time() - start
        return pipeline


def build(device: TimedDevice, entry: KernelEntry) -> list[log.Built]:
    """The shaders that the kernel ends up with. Those that gave way count towards their time."""
    kernel, known = DeviceKernel(entry, device, Policy()), len(device.seconds)
    first, scheduled = kernel.expected_shaders(), kernel.variant(entry.hints).scheduled
    pipelines = device.load(scheduled.shaders)
    dropped = [each for each in [*device.seconds][known:] if each not in scheduled.shaders]
    wasted = sum(map(device.seconds.__getitem__, dropped))
    return [
        log.Built(
            digest(dispatch.shader)[:16],
            dispatch.shader.name,
            str(scheduled.schedule),
            tiled=isinstance(scheduled.schedule, Tiles) and bool(dispatch.kernel.algorithm),
            gave_way=first != scheduled.shaders,
            spills=device.spills(pipeline),
            seconds=round(device.seconds[dispatch.shader] + wasted, 3),
        )
        for dispatch, pipeline in zip(scheduled.dispatches, pipelines, strict=True)
    ]


def main(file: Path, cases: list[str]) -> None:
    device, built = TimedDevice(gpus.GPUS[file.stem]), {}
    file.with_suffix(".json").write_text(saving.dumps(device.hardware.description, indent=2) + "\n")
    for case in cases:
        if case == log.PROBES:
            for probe in probes.ALL:
                probe(device)
            log.append(file, case, [])
            continue
        programs = log.programs_file(file.parent, case).read_text().splitlines()
        entries = [entry for each in programs for entry in saving.loads(each, Program).kernels]
        for entry in entries:
            if (entry.kernel, entry.hints) not in built:
                built[entry.kernel, entry.hints] = build(device, entry)
        shaders = [each for entry in entries for each in built[entry.kernel, entry.hints]]
        log.append(file, case, shaders)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
