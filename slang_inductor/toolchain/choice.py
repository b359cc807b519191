"""The toolchain that makes binaries for a described device. The device need not be there."""

import functools

from slang_inductor.description import Description
from slang_inductor.toolchain.base import Toolchain
from slang_inductor.toolchain.cpp import CppToolchain
from slang_inductor.toolchain.cuda import CudaToolchain
from slang_inductor.toolchain.dxil import DxilToolchain
from slang_inductor.toolchain.spirv import FloatControls, SpirvToolchain


def _defines(device: Description) -> tuple[str, ...]:
    defines = [f"SUBGROUP_SIZE={device.subgroup_size}", *map(str.upper, device.faults)]
    if not device.has_small_storage:
        defines.append("WORD_STORAGE")
    if device.has_float_atomics:
        defines.append("FLOAT32_ATOMICS")
    return tuple(defines)


def _spirv(device: Description) -> Toolchain:
    controls = FloatControls(device.preserves_specials, device.preserves_denormals)
    return SpirvToolchain(_defines(device), controls)


_BY_TARGET = {
    "cpu": lambda device: CppToolchain(),
    "cuda": lambda device: CudaToolchain(device.architecture, device.subgroup_size),
    "vulkan": _spirv,
    "d3d12": lambda device: DxilToolchain(_defines(device)),
}


@functools.cache
def toolchain_for(device: Description) -> Toolchain:
    return _BY_TARGET[device.target](device)
