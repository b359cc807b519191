"""The `vulkan` package's structs and raw functions, with failures as our errors.

The package's own function wrappers cost 20 µs a call, and one of them drops its result.
"""

import functools
import sys
from typing import Any

import cffi
import torch

from slang_inductor.errors import DeviceError, TargetError

HOW_TO_INSTALL = {
    "win32": "Install your GPU's driver from its maker. It brings Vulkan and the loader.",
    "darwin": "Install LunarG's Vulkan SDK, which has MoltenVK and the loader.",
}.get(
    sys.platform,
    "Install your GPU's Vulkan driver and the loader (on Debian: libvulkan1). Without a GPU, "
    "install conda-forge's mesa-lavapipe and set VK_ICD_FILENAMES to its lvp_icd file.",
)

try:
    import vulkan as vk
except OSError as error:
    raise TargetError(f"The Vulkan loader was not found. {HOW_TO_INSTALL}") from error

ffi, lib, NULL = vk.ffi, vk.lib, vk.ffi.NULL


# These are newer than the package's headers. Each has its structure type, and its features.
_NEWER_FEATURES = {
    "VkPhysicalDeviceShaderBfloat16FeaturesKHR": (
        1000141000,
        "shaderBFloat16Type, shaderBFloat16DotProduct, shaderBFloat16CooperativeMatrix",
    ),
    "VkPhysicalDeviceCooperativeMatrix2FeaturesNV": (
        1000593000,
        """cooperativeMatrixWorkgroupScope, cooperativeMatrixFlexibleDimensions,
        cooperativeMatrixReductions, cooperativeMatrixConversions,
        cooperativeMatrixPerElementOperations, cooperativeMatrixTensorAddressing,
        cooperativeMatrixBlockLoads""",
    ),
}


@functools.cache
def _newer_type(kind: str) -> Any:
    declarations = cffi.FFI()
    fields = f"uint32_t sType; void* pNext; uint32_t {_NEWER_FEATURES[kind][1]};"
    declarations.cdef(f"typedef struct {{ {fields} }} {kind};")
    return declarations.typeof(f"{kind}*")


def new_struct(kind: str) -> Any:
    if kind in _NEWER_FEATURES:
        return ffi.new(_newer_type(kind), [_NEWER_FEATURES[kind][0]])[0]
    return getattr(vk, kind)()


class DeviceLost(DeviceError):
    """The device is unusable from here on."""


def check(result: int) -> None:
    if result >= 0:
        return
    name = ffi.string(ffi.cast("VkResult", result))
    if result in (lib.VK_ERROR_OUT_OF_DEVICE_MEMORY, lib.VK_ERROR_OUT_OF_HOST_MEMORY):
        raise torch.OutOfMemoryError(f"Vulkan is out of memory ({name}).")
    if result == lib.VK_ERROR_DEVICE_LOST:
        raise DeviceLost(
            "The Vulkan device was lost, and results since then are invalid. Restart the process."
        )
    raise DeviceError(f"A Vulkan call failed with {name}.")


def create(function: Any, device: Any, description: Any) -> Any:
    """Calls a function that takes a device, a description, an allocator and a result."""
    result = ffi.new(ffi.typeof(function).args[-1])
    check(function(device, ffi.addressof(description), NULL, result))
    return result[0]


def listed(function: Any, *arguments: Any, typed: bool = False) -> Any:
    """Calls a function that counts its results first, and then fills an array.

    They are `typed` if they are structs whose sType must be set beforehand.
    """
    count = ffi.new("uint32_t*")
    check(function(*arguments, count, NULL) or 0)
    kind = ffi.typeof(function).args[-1].item.cname
    empty = [new_struct(kind.removeprefix("struct "))] * count[0] if typed else count[0]
    items = ffi.new(f"{kind}[]", empty)
    check(function(*arguments, count, items) or 0)
    return items


def chain(*structs: Any) -> Any:
    """Links structs through pNext, and returns the first's address. The caller keeps them alive.

    One that is None is left out.
    """
    following = NULL
    for struct in (each for each in reversed(structs) if each is not None):
        struct.pNext, following = following, ffi.addressof(struct)
    return following


def extension_function(device: Any, name: str) -> Any:
    return ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(device, name.encode()))


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))
