"""The families of devices that an export has kernels for. A runner takes the first that fits.

A runner cannot probe its device. So a family has the safe path for every fault that probes look
for, unless they have run on its driver, and uses matrix units only under a driver that we know.
"""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from slang_inductor.codegen.sorting.schedule import is_sort
from slang_inductor.codegen.tiles.choice import algorithm_of
from slang_inductor.description import Description, DriverFault, Fragment, nominal_heuristics
from slang_inductor.errors import OptionError
from slang_inductor.ir import DType, Kernel

_UNPROBED: tuple[DriverFault, ...] = (
    "loose_division",
    "unfused_fma",
    "reorders_floats",
    "loose_half_widening",
    "loose_half_rounding",
)
# PCI's numbers for the makers, and Vulkan's for the drivers.
_NVIDIA, _AMD, _INTEL = 0x10DE, 0x1002, 0x8086
_MESA_RADV, _NVIDIA_PROPRIETARY, _MESA_INTEL = 3, 4, 6
_MAKERS_NAMES = {_NVIDIA: "NVIDIA|Tesla|Quadro", _AMD: "AMD|Radeon", _INTEL: "Intel"}


@dataclass(frozen=True)
class Family:
    description: Description
    vendor: int = 0
    driver: int = 0
    """Both are 0 for any."""
    devices: tuple[int, int] = (0, 2**32 - 1)
    """The first and the last PCI id."""

    @property
    def name(self) -> str:
        return self.description.name

    def has(self, device: str) -> bool:
        """By the device's name, which is all that a tuning record knows of it."""
        makers = (vendor for vendor, names in _MAKERS_NAMES.items() if re.search(names, device))
        return device.startswith(self.description.target) and next(makers, 0) == self.vendor

    def is_of_use(self, kernels: Iterable[Kernel]) -> bool:
        """One with matrix units is not, unless they run a product."""
        tiled = (each for each in kernels if each.algorithm and not is_sort(each))
        device = self.description
        return not device.fragments or any(algorithm_of(x, device).cooperative for x in tiled)


def _like(other: Description, name: str, **changes: Any) -> Description:
    return dataclasses.replace(other, name=name, **changes)


# Direct3D 12 guarantees these limits too. Drivers for Windows allow no more shared memory.
_PORTABLE = Description(
    "vulkan",
    "portable",
    subgroup_size=1,
    max_threads=256,
    processors=16,
    shared_bytes=32768,
    thread_registers=128,
    has_vendor_library=False,
    fixes_group_size=True,
    has_small_storage=False,
    has_float_atomics=False,
    preserves_specials=(32, 64),
    faults=(*_UNPROBED, "misuses_long_quotients", "folds_zero_quotients"),
    heuristics=nominal_heuristics(128, 65536),
)
_GEFORCE = Description(
    "vulkan",
    "nvidia",
    subgroup_size=32,
    max_threads=1024,
    processors=132,
    has_vendor_library=False,
    fixes_group_size=True,
    preserves_specials=(32, 64),
    faults=("loose_division", "misuses_long_quotients"),
)
_RADEON = _like(
    _PORTABLE,
    "amd",
    subgroup_size=64,
    max_threads=1024,
    processors=60,
    thread_registers=256,
    has_small_storage=True,
    faults=_UNPROBED,
    heuristics=nominal_heuristics(256, 65536),
)
_XE = _like(
    _PORTABLE,
    "intel",
    subgroup_size=8,
    max_threads=512,
    processors=12,
    processor_registers=114688,
    has_small_storage=True,
    faults=(*_UNPROBED, "no_matrices_in_structs"),
    heuristics=nominal_heuristics(128, 114688),
)
_HALVES, _BFLOATS = (Fragment(each, 16, 16, 16) for each in (DType.FLOAT16, DType.BFLOAT16))
_RDNA3 = _like(
    _RADEON,
    "amd-matrices",
    processors=96,
    shared_bytes=65536,
    processor_registers=98304,
    fragments=(_HALVES,),
    heuristics=nominal_heuristics(256, 98304),
)
_ARC = _like(
    _XE,
    "intel-matrices",
    processors=48,
    shared_bytes=65536,
    fragments=(Fragment(DType.FLOAT16, 8, 8, 16),),
)
_TENSOR_CORES = _like(
    _GEFORCE, "nvidia-matrices", fragments=(_HALVES, _BFLOATS), converts_sums=True
)


ALL = (
    Family(_TENSOR_CORES, _NVIDIA, _NVIDIA_PROPRIETARY),
    Family(_GEFORCE, _NVIDIA, _NVIDIA_PROPRIETARY),
    Family(_RDNA3, _AMD, _MESA_RADV),
    Family(_RADEON, _AMD),
    Family(_ARC, _INTEL, _MESA_INTEL, devices=(0x5690, 0x56FF)),
    Family(_XE, _INTEL),
    Family(_PORTABLE),
)
# Only on request, since a runner for Vulkan has no use for it.
DIRECT3D = Family(
    _like(
        _PORTABLE,
        "d3d12",
        target="d3d12",
        adds_doubles=False,
        faults=(*_UNPROBED, "folds_zero_quotients"),
    )
)


def chosen(names: object, target: object = "vulkan") -> list[Family]:
    """A maker's name also stands for its family with matrix units. With no names, it is all
    those of the target.
    """
    known = {family: family.name.partition("-")[0] for family in (*ALL, DIRECT3D)}
    if names is None:
        return [DIRECT3D] if target == "d3d12" else [*ALL]
    if not (isinstance(names, list | tuple) and names and all(x in known.values() for x in names)):
        listed = ", ".join(map(repr, dict.fromkeys(known.values())))
        raise OptionError(f"families is a list of some of {listed}, and not {names!r}.")
    return [family for family, name in known.items() if name in names]


def common_ground(families: Sequence[Family]) -> Description:
    """What the one lowering for all of them is for. It splits work enough for the largest."""
    devices = [family.description for family in families]
    largest = max(devices, key=lambda each: each.processors)
    return dataclasses.replace(
        largest,
        shared_bytes=min(each.shared_bytes for each in devices),
        adds_doubles=all(each.adds_doubles for each in devices),
    )
