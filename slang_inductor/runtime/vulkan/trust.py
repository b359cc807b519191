"""What follows from a failed probe: a safer description of the device, or its refusal."""

import dataclasses
from collections.abc import Callable

from slang_inductor.description import Description, DriverFault
from slang_inductor.errors import TargetError
from slang_inductor.program import saving
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.vulkan import probes
from slang_inductor.runtime.vulkan.physical import THREADS_WITHOUT_SUBGROUPS
from slang_inductor.toolchain import cache

_FAULTS: dict[str, DriverFault] = {
    "fused multiply-add": "unfused_fma",
    "division and square roots": "loose_division",
    "trigonometry": "reorders_floats",
    "widening of float16": "loose_half_widening",
    "rounding to float16": "loose_half_rounding",
}


def safer(device: Description, failed: str) -> Description:
    """It stays as it is if that test has no safe path, or has failed on it."""
    if failed == "subgroups":
        threads = min(device.max_threads, THREADS_WITHOUT_SUBGROUPS)
        return dataclasses.replace(device, subgroup_size=1, max_threads=threads, fragments=())
    if (fault := _FAULTS.get(failed)) and fault not in device.faults:
        return dataclasses.replace(device, faults=(*device.faults, fault))
    others = tuple(each for each in device.fragments if failed != f"{each.dtype} matrices")
    return dataclasses.replace(device, fragments=others)


def failures(device: PlannedDevice, probe: Callable[[PlannedDevice], list[str]]) -> list[str]:
    """Nothing relies on a fused multiply-add once it is known not to be."""
    is_known = "unfused_fma" in device.description.faults
    return [name for name in probe(device) if not (is_known and name == "fused multiply-add")]


def establish(device: PlannedDevice) -> None:
    """Redescribes the device until it passes every probe. That is remembered for its driver."""
    key = device.toolchain.key(cache.package_digest(), device.name, device.description)
    if remembered := cache.load(key):
        device.redescribe(saving.loads(remembered.decode(), Description))
    else:
        _probe(device)
        cache.store(key, saving.dumps(device.description).encode())
    device.cache_keys[None] = {key}


def _probe(device: PlannedDevice) -> None:
    for probe in probes.ALL:
        while failed := failures(device, probe):
            described = device.description
            for name in failed:
                described = safer(described, name)
            if described == device.description:
                raise TargetError(_refusal(device.name, failed))
            device.redescribe(described)


def _refusal(device: str, failed: list[str]) -> str:
    if "long loops" in failed:
        return (
            f"{device} stops loops after 65,535 iterations, and would give wrong results. Install "
            "a newer lavapipe, such as conda-forge's mesa-lavapipe, and set VK_ICD_FILENAMES to "
            "its lvp_icd file."
        )
    return (
        f"{device} fails the test of {' and of '.join(failed)}, and would give wrong results. "
        "Update its driver, or use the cpu target."
    )
