"""The shapes of a device's cooperative matrices."""

from typing import Any

from slang_inductor.description import Fragment
from slang_inductor.ir import DType
from slang_inductor.runtime.vulkan import api
from slang_inductor.runtime.vulkan.api import NULL, ffi, lib, vk

_QUERY = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
# Each VkComponentTypeKHR that we multiply, and the feature that it needs.
_OPERANDS = {
    0: (DType.FLOAT16, "shaderFloat16"),
    1000141000: (DType.BFLOAT16, "shaderBFloat16CooperativeMatrix"),
}
_FLOAT32, _SUBGROUP_SCOPE = 1, 3
_SIDES = {8, 16, 32}


def fragments(instance: Any, handle: Any, features: frozenset[str]) -> tuple[Fragment, ...]:
    """The largest for each dtype."""
    if not features >= {"cooperativeMatrix", "vulkanMemoryModel"}:
        return ()
    query = ffi.cast(f"PFN_{_QUERY}", lib.vkGetInstanceProcAddr(instance, _QUERY.encode()))
    count = ffi.new("uint32_t*")
    api.check(query(handle, count, NULL))
    empty = [vk.VkCooperativeMatrixPropertiesKHR()] * count[0]
    offered = ffi.new("VkCooperativeMatrixPropertiesKHR[]", empty)
    api.check(query(handle, count, offered))
    best = {}
    for each in sorted(offered, key=lambda each: each.MSize * each.NSize * each.KSize):
        dtype, feature = _OPERANDS.get(each.AType, (None, None))
        shape = each.MSize, each.NSize, each.KSize
        kind = each.BType, each.CType, each.ResultType, each.scope
        usable = kind == (each.AType, _FLOAT32, _FLOAT32, _SUBGROUP_SCOPE) and {*shape} <= _SIDES
        if dtype and feature in features and usable:
            best[dtype] = Fragment(dtype, *shape)
    return tuple(best.values())
