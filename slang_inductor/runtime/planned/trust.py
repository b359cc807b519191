"""What follows from a failed probe: a safer description of the device, or its refusal."""

import dataclasses
from collections.abc import Callable

import torch

from slang_inductor.description import THREADS_WITHOUT_SUBGROUPS, Description, DriverFault
from slang_inductor.errors import TargetError
from slang_inductor.ir import DType
from slang_inductor.program import saving
from slang_inductor.runtime.planned import probes
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.toolchain import cache

Probe = Callable[[PlannedDevice], list[str]]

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
    if failed == "doubles":
        return dataclasses.replace(device, has_float64=False)
    if (fault := _FAULTS.get(failed)) and fault not in device.faults:
        return dataclasses.replace(device, faults=(*device.faults, fault))
    others = tuple(each for each in device.fragments if failed != f"{each.dtype} matrices")
    return dataclasses.replace(device, fragments=others)


def workarounds(device: Description) -> tuple[str, ...]:
    multiplied = {fragment.dtype for fragment in device.fragments}
    had = {
        "float64 ops go to ATen": device.has_float64,
        "float64 sums into scattered places go to ATen": device.adds_doubles,
        "8- and 16-bit stores are emulated": device.has_small_storage,
        "float atomics are emulated": device.has_float_atomics,
        "reductions use no subgroups": device.subgroup_size > 1,
        **{
            f"{dtype} products use no cooperative matrices": dtype in multiplied
            for dtype in (DType.FLOAT16, DType.BFLOAT16)
        },
        "NaN and infinities may be lost": 32 in device.preserves_specials,
        "sines reduce their arguments in integers": "reorders_floats" not in device.faults,
        "float16 is widened in integers": "loose_half_widening" not in device.faults,
        "float16 is rounded in integers": "loose_half_rounding" not in device.faults,
    }
    return tuple(workaround for workaround, has_feature in had.items() if not has_feature)


def probes_for(device: PlannedDevice) -> tuple[Probe, ...]:
    return (*probes.ALL, probes.doubles) if device.may_reorder_doubles else probes.ALL


def failures(device: PlannedDevice, probe: Probe) -> list[str]:
    """Nothing relies on a fused multiply-add once it is known not to be."""
    is_known = "unfused_fma" in device.description.faults
    return [name for name in probe(device) if not (is_known and name == "fused multiply-add")]


def establish(device: PlannedDevice) -> None:
    """Redescribes the device until it passes every probe. That is remembered for its driver."""
    key = device.toolchain.key(cache.package_digest(), device.name, device.description)
    if remembered := cache.load(key):
        device.redescribe(saving.loads(remembered.decode(), Description))
    else:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            _probe(device)
        cache.store(key, saving.dumps(device.description).encode())
    device.cache_keys[None] = {key}
    device.trim()
    device.workarounds = workarounds(device.description) + device.side.workarounds


def _probe(device: PlannedDevice) -> None:
    for probe in probes_for(device):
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
