"""What Vulkan does not say of a GPU, and its maker's manuals or its driver's source do."""

from dataclasses import dataclass
from typing import Any

from slang_inductor.description import DriverFault
from slang_inductor.runtime.vulkan.api import lib

_NVIDIA, _AMD, _INTEL = 0x10DE, 0x1002, 0x8086
_ARC_A_SERIES = range(0x5690, 0x5700)  # PCI ids


@dataclass(frozen=True)
class Design:
    """The defaults are for a GPU that we know nothing of."""

    subgroup_size: int = 0
    """The best of those that it offers, or 0 for the driver's own choice."""
    thread_registers: int = 128
    processor_registers: int = 65536
    is_fitted: bool = False
    """Whether the heuristics' numbers were fitted on a GPU like it."""
    has_matrix_units: bool = True
    """False where cooperative matrices may be emulated, which is slower than our plain tiles."""
    reports_spills: bool = False
    """Whether we know the names in its driver's statistics."""
    faults: tuple[DriverFault, ...] = ()


def design_of(basic: Any, driver: int, smallest_subgroup: int, amd_core: Any) -> Design:
    """Takes a VkPhysicalDeviceProperties, a VkDriverId, and a ...ShaderCorePropertiesAMD."""
    if basic.vendorID == _NVIDIA:
        return Design(thread_registers=255, is_fitted=True, faults=("misuses_long_quotients",))
    if basic.vendorID == _AMD:
        is_mesa = driver == lib.VK_DRIVER_ID_MESA_RADV
        registers = amd_core.simdPerComputeUnit * amd_core.vgprsPerSimd * amd_core.wavefrontSize
        return Design(
            thread_registers=amd_core.maxVgprAllocation or 256,
            processor_registers=registers or 65536,
            # Mesa offers matrices from RDNA3 on, where they are real.
            has_matrix_units=is_mesa,
            reports_spills=is_mesa,
        )
    if basic.vendorID == _INTEL:
        is_mesa = driver == lib.VK_DRIVER_ID_INTEL_OPEN_SOURCE_MESA
        return Design(
            # A subgroup has 128 registers as wide as the smallest one, however many threads share
            # them. A processor runs at least 112 subgroups.
            subgroup_size=smallest_subgroup,
            processor_registers=112 * 128 * smallest_subgroup or 65536,
            # Mesa offers matrices from Skylake on, and emulates them on most integrated GPUs.
            has_matrix_units=is_mesa and basic.deviceID in _ARC_A_SERIES,
            reports_spills=is_mesa,
            faults=("no_matrices_in_structs",),
        )
    if basic.deviceType == lib.VK_PHYSICAL_DEVICE_TYPE_CPU:
        # A spill costs a CPU next to nothing. Lavapipe's matrices are for subgroups of 8, and with
        # wider ones even a probe crashes it.
        return Design(thread_registers=256, has_matrix_units=smallest_subgroup == 8)
    return Design()
