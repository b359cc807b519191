"""Which of a plan's families a device can run. `runner/si_device.c` asks the same of Vulkan's."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from slang_inductor.errors import TargetError
from slang_inductor.runtime.planned.device import PlannedDevice

if TYPE_CHECKING:  # A machine with Direct3D need not have Vulkan's loader.
    from slang_inductor.runtime.vulkan.device import VulkanDevice

_OLDEST_LAVAPIPE = 25


def _lacking(family: Mapping[str, Any], device: PlannedDevice) -> list[str]:
    described = device.description
    if family["api"] != described.target:
        return [f"the {family['api']} target"]
    if described.target == "vulkan":
        return _lacking_on_vulkan(family, cast("VulkanDevice", device))
    offered = ["DoublePrecisionFloatShaderOps"] * described.has_float64
    return [name for name in family["needs"] if name not in offered]


def _lacking_on_vulkan(family: Mapping[str, Any], device: "VulkanDevice") -> list[str]:
    hardware, described = device.hardware, device.description
    first, last = family["devices"]
    if (
        family["vendor"] not in (0, hardware.identity.vendor)
        or family["driver"] not in (0, hardware.identity.driver)
        or not first <= hardware.identity.device <= last
    ):
        return ["another device or driver"]
    offered = {*hardware.features, *hardware.subgroup_operations}
    offered |= {f"shaderSignedZeroInfNanPreserveFloat{n}" for n in described.preserves_specials}
    lacking = [name for name in family["needs"] if name not in offered]
    if family["subgroup"] not in (0, described.subgroup_size):
        lacking.append(f"subgroups of {family['subgroup']}")
    if family["threads"] > (
        described.max_threads if family["subgroup"] else hardware.largest_block
    ):
        lacking.append(f"groups of {family['threads']} threads")
    if family["shared_bytes"] > described.shared_bytes:
        lacking.append(f"{family['shared_bytes']} bytes of shared memory")
    shapes = [[str(each.dtype), each.m, each.n, each.k] for each in described.fragments]
    return lacking + [f"{each[0]} matrices" for each in family["matrices"] if each not in shapes]


def _refuse_old_lavapipe(device: "VulkanDevice") -> None:
    old = re.match(r"llvmpipe (Mesa (\d+)\S*)", device.hardware.driver)
    if old and int(old[2]) < _OLDEST_LAVAPIPE:
        raise TargetError(
            f"Lavapipe of {old[1]} may stop loops after 65,535 iterations, and would then give "
            f"wrong results. Install that of Mesa {_OLDEST_LAVAPIPE} or newer."
        )


def family_for(device: PlannedDevice, families: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    if device.description.target == "vulkan":
        _refuse_old_lavapipe(cast("VulkanDevice", device))
    for family in families:
        if not _lacking(family, device):
            return family
    needs = (f"The {x['name']} kernels need {', '.join(_lacking(x, device))}." for x in families)
    raise TargetError(f"{device.name} cannot run this model. {' '.join(needs)}")
