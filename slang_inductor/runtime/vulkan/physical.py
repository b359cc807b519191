"""The machine's Vulkan devices, what each can do, and which to use."""

import functools
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from slang_inductor.description import (
    THREADS_WITHOUT_SUBGROUPS,
    Description,
    DriverFault,
    Fragment,
    Heuristics,
    nominal_heuristics,
)
from slang_inductor.errors import DeviceError, TargetError
from slang_inductor.options import named_by
from slang_inductor.runtime.vulkan import api, matrices, vendors
from slang_inductor.runtime.vulkan.api import NULL, ffi, lib, vk
from slang_inductor.toolchain.spirv import FloatControls

_VULKAN_1_2, _VULKAN_1_3 = vk.VK_MAKE_VERSION(1, 2, 0), vk.VK_MAKE_VERSION(1, 3, 0)

# In order of preference: each kind's name, and a guess of its processors.
_KINDS = {
    lib.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: ("discrete", 48),
    lib.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: ("integrated", 12),
    lib.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: ("virtual", 48),
    lib.VK_PHYSICAL_DEVICE_TYPE_OTHER: ("other", 12),
    lib.VK_PHYSICAL_DEVICE_TYPE_CPU: ("software", 2),
}

_STATISTICS = "VK_KHR_pipeline_executable_properties"
# For each struct: the extension that brings it, and the features in it that kernels use.
FEATURES = {
    "VkPhysicalDeviceFeatures2": (None, "shaderInt64 shaderInt16 shaderFloat64"),
    "VkPhysicalDeviceVulkan11Features": (None, "storageBuffer16BitAccess"),
    "VkPhysicalDeviceVulkan12Features": (
        None,
        """bufferDeviceAddress timelineSemaphore storageBuffer8BitAccess shaderInt8
        shaderBufferInt64Atomics shaderFloat16 shaderSubgroupExtendedTypes vulkanMemoryModel
        vulkanMemoryModelDeviceScope""",
    ),
    "VkPhysicalDeviceSubgroupSizeControlFeatures": (
        "VK_EXT_subgroup_size_control",
        "subgroupSizeControl computeFullSubgroups",
    ),
    "VkPhysicalDeviceShaderAtomicFloatFeaturesEXT": (
        "VK_EXT_shader_atomic_float",
        "shaderBufferFloat32AtomicAdd",
    ),
    "VkPhysicalDeviceShaderBfloat16FeaturesKHR": (
        "VK_KHR_shader_bfloat16",
        "shaderBFloat16Type shaderBFloat16CooperativeMatrix",
    ),
    "VkPhysicalDeviceCooperativeMatrixFeaturesKHR": (
        "VK_KHR_cooperative_matrix",
        "cooperativeMatrix",
    ),
    "VkPhysicalDeviceCooperativeMatrix2FeaturesNV": (
        "VK_NV_cooperative_matrix2",
        "cooperativeMatrixConversions",
    ),
    "VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR": (
        _STATISTICS,
        "pipelineExecutableInfo",
    ),
}
_REQUIRED = {"bufferDeviceAddress", "timelineSemaphore", "shaderInt64"}
_SMALL_STORAGE = {
    "storageBuffer8BitAccess",
    "storageBuffer16BitAccess",
    "shaderInt8",
    "shaderInt16",
}
# Adding doubles atomically takes a 64-bit exchange.
_FLOAT64 = {"shaderFloat64", "shaderBufferInt64Atomics"}
_LAVAPIPES_FAULTS: tuple[DriverFault, ...] = ("folds_zero_quotients", "no_subgroup_barrier")
# In the order of their bits in VkSubgroupFeatureFlags.
_SUBGROUP_OPERATIONS = "Basic Vote Arithmetic Ballot Shuffle ShuffleRelative Clustered Quad"


class Identity(NamedTuple):
    """PCI's numbers for the maker and the device, and a VkDriverId."""

    vendor: int = 0
    device: int = 0
    driver: int = 0


@dataclass(frozen=True)
class PhysicalDevice:
    handle: Any
    name: str
    driver: str
    kind: str
    uuid: bytes
    extensions: frozenset[str] = frozenset()
    features: frozenset[str] = frozenset()
    """Those of FEATURES that it has. None, if it is older than Vulkan 1.2."""
    subgroup_size: int = 1
    """1 unless subgroups can shuffle and vote, and have one size or one that we can set."""
    sets_subgroup_size: bool = False
    max_threads: int = 0
    largest_block: int = 0
    """The most threads in a group whose subgroups may be of any size."""
    processors: int = 0
    allocation_limit: int = 0
    tick_seconds: float = 0
    float_controls: FloatControls = FloatControls()  # noqa: RUF009
    shared_bytes: int = 0
    fragments: tuple[Fragment, ...] = ()
    design: vendors.Design = vendors.Design()  # noqa: RUF009
    identity: Identity = Identity()  # noqa: RUF009
    subgroup_operations: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}, {self.driver})"

    @property
    def missing(self) -> list[str]:
        return sorted(_REQUIRED - self.features) if self.features else ["Vulkan 1.2"]

    @property
    def unified(self) -> bool:
        """Whether its memory is the host's."""
        return self.kind in ("integrated", "software")

    @property
    def reports_spills(self) -> bool:
        return _STATISTICS in self.extensions

    @property
    def description(self) -> Description:
        design = self.design
        registers = design.thread_registers, design.processor_registers
        is_software = self.kind == "software"
        return Description(
            "vulkan",
            self.name,
            self.subgroup_size,
            self.max_threads,
            self.processors,
            shared_bytes=self.shared_bytes,
            thread_registers=design.thread_registers,
            processor_registers=design.processor_registers,
            owns_memory=True,
            has_vendor_library=False,
            fixes_group_size=True,
            has_float64=self.features >= _FLOAT64,
            has_small_storage=self.features >= _SMALL_STORAGE,
            has_float_atomics="shaderBufferFloat32AtomicAdd" in self.features,
            fragments=self.fragments if self.subgroup_size > 1 and design.has_matrix_units else (),
            converts_sums="cooperativeMatrixConversions" in self.features,
            preserves_specials=self.float_controls.specials,
            preserves_denormals=self.float_controls.denormals,
            faults=_LAVAPIPES_FAULTS if is_software else ("loose_division", *design.faults),
            heuristics=Heuristics() if design.is_fitted else nominal_heuristics(*registers),
        )


def feature_structs(extensions: frozenset[str]) -> list[tuple[Any, Any, list[str]]]:
    """Empty structs to chain, each with the part of it that holds the features, and their names."""
    structs = [
        (api.new_struct(kind), names.split())
        for kind, (extension, names) in FEATURES.items()
        if extension is None or extension in extensions
    ]
    return [(struct, getattr(struct, "features", struct), names) for struct, names in structs]


def denormal_widths(offered: set[int], independence: int, has_halves: bool) -> tuple[int, ...]:
    """Widths whose modes are tied preserve denormals together or not at all.

    >>> denormal_widths({16, 32, 64}, lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY, True)
    (16, 32, 64)
    >>> denormal_widths({32, 64}, lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY, True)
    (32,)
    """
    halves = {16} if has_halves else set()
    tied = {
        lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL: [{32}, {64}],
        lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: [{32}, {64} | halves],
        lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE: [{32, 64} | halves],
    }[independence]
    return tuple(sorted(width for group in tied if group <= offered for width in group))


def _describe(instance: Any, handle: Any) -> PhysicalDevice:
    root = vk.VkPhysicalDeviceProperties2()
    lib.vkGetPhysicalDeviceProperties(handle, ffi.addressof(root.properties))
    basic, limits = root.properties, root.properties.limits
    kind, processors = _KINDS[basic.deviceType]
    if basic.apiVersion < _VULKAN_1_2:
        return PhysicalDevice(handle, api.text(basic.deviceName), "an old driver", kind, b"")

    offered = api.listed(lib.vkEnumerateDeviceExtensionProperties, handle, NULL)
    extensions = frozenset(api.text(each.extensionName) for each in offered)
    structs = feature_structs(extensions)
    lib.vkGetPhysicalDeviceFeatures2(handle, api.chain(*(struct for struct, _, _ in structs)))
    features = frozenset(
        name for _, part, names in structs for name in names if getattr(part, name)
    )

    v11, v12 = vk.VkPhysicalDeviceVulkan11Properties(), vk.VkPhysicalDeviceVulkan12Properties()
    control = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
    buffers = vk.VkPhysicalDeviceMaintenance4Properties()
    nvidia = vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV()
    amd = vk.VkPhysicalDeviceShaderCoreProperties2AMD()
    amd_core = vk.VkPhysicalDeviceShaderCorePropertiesAMD()
    optional = {
        "VK_AMD_shader_core_properties": amd_core,
        "VK_EXT_subgroup_size_control": control,
        "VK_KHR_maintenance4": buffers,
        "VK_NV_shader_sm_builtins": nvidia,
        "VK_AMD_shader_core_properties2": amd,
    }
    present = (struct for extension, struct in optional.items() if extension in extensions)
    lib.vkGetPhysicalDeviceProperties2(handle, api.chain(root, v11, v12, *present))

    compute = lib.VK_SHADER_STAGE_COMPUTE_BIT
    sets_size = "subgroupSizeControl" in features and control.requiredSubgroupSizeStages & compute
    design = vendors.design_of(basic, v12.driverID, control.minSubgroupSize, amd_core)
    subgroup_size = (sets_size and design.subgroup_size) or v11.subgroupSize
    has_subgroups = (
        v11.subgroupSupportedOperations & lib.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        and v11.subgroupSupportedOperations & lib.VK_SUBGROUP_FEATURE_BALLOT_BIT
        and v11.subgroupSupportedStages & compute
        and "computeFullSubgroups" in features
        and (sets_size or control.minSubgroupSize == control.maxSubgroupSize)
    )
    most = (
        min(control.maxComputeWorkgroupSubgroups * subgroup_size, 1024)
        if has_subgroups
        else THREADS_WITHOUT_SUBGROUPS
    )
    largest_block = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    most = min(most, largest_block)

    def widths(mode: str) -> set[int]:
        return {width for width in (16, 32, 64) if getattr(v12, f"shader{mode}Float{width}")}

    return PhysicalDevice(
        handle,
        name=api.text(basic.deviceName),
        driver=f"{api.text(v12.driverName)} {api.text(v12.driverInfo)}",
        kind=kind,
        uuid=bytes(v11.deviceUUID),
        extensions=extensions if design.reports_spills else extensions - {_STATISTICS},
        features=features,
        subgroup_size=subgroup_size if has_subgroups else 1,
        sets_subgroup_size=bool(sets_size),
        design=design,
        identity=Identity(basic.vendorID, basic.deviceID, v12.driverID),
        subgroup_operations=frozenset(
            f"subgroup{name}"
            for bit, name in enumerate(_SUBGROUP_OPERATIONS.split())
            if v11.subgroupSupportedOperations >> bit & 1 and v11.subgroupSupportedStages & compute
        ),
        max_threads=1 << most.bit_length() - 1,
        largest_block=largest_block,
        processors=nvidia.shaderSMCount or amd.activeComputeUnitCount or processors,
        allocation_limit=min(v11.maxMemoryAllocationSize, buffers.maxBufferSize or 2**64),
        tick_seconds=limits.timestampPeriod * 1e-9,
        shared_bytes=limits.maxComputeSharedMemorySize,
        fragments=matrices.fragments(instance, handle, features),
        float_controls=FloatControls(
            specials=tuple(sorted(widths("SignedZeroInfNanPreserve") - {16})),
            denormals=denormal_widths(
                widths("DenormPreserve"),
                v12.denormBehaviorIndependence,
                "shaderFloat16" in features,
            ),
        ),
    )


def _portability() -> dict[str, Any]:
    """MoltenVK does not conform fully, so the loader hides it unless it is asked for."""
    if sys.platform != "darwin":
        return {}
    return {
        "flags": lib.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR,
        "ppEnabledExtensionNames": ["VK_KHR_portability_enumeration"],
    }


@functools.cache
def listed() -> list[PhysicalDevice]:
    """In the loader's order, which is how users number them."""
    application = vk.VkApplicationInfo(pEngineName="slang-inductor", apiVersion=_VULKAN_1_3)
    description = vk.VkInstanceCreateInfo(pApplicationInfo=application, **_portability())
    instance = ffi.new("VkInstance*")
    try:
        api.check(lib.vkCreateInstance(ffi.addressof(description), NULL, instance))
        handles = api.listed(lib.vkEnumeratePhysicalDevices, instance[0])
    except DeviceError as error:
        raise TargetError(f"No Vulkan driver was found. {api.HOW_TO_INSTALL} {error}") from None
    if not len(handles):
        raise TargetError(f"No Vulkan driver found a device. {api.HOW_TO_INSTALL}")
    return [_describe(instance[0], handle) for handle in handles]


def choose(
    candidates: list[PhysicalDevice], choice: str | None, uuid: bytes | None
) -> PhysicalDevice:
    """`choice` is a number or part of a name. `uuid` is that of the tensors' CUDA device."""
    listing = "; ".join(f"{at}: {each}" for at, each in enumerate(candidates))
    if not (candidates := named_by(choice, candidates)):
        raise TargetError(
            f"No Vulkan device matches vulkan_device={choice!r}. Use one of {listing}."
        )
    if uuid is not None:
        candidates = [each for each in candidates if each.uuid == uuid]
        if not candidates:
            cure = "Leave out vulkan_device" if choice else "Install NVIDIA's Vulkan driver"
            raise TargetError(
                f"CUDA tensors need the Vulkan device of their own GPU. {cure}, or move them to "
                f"the CPU. The Vulkan devices are {listing}."
            )
    preference = [name for name, _ in _KINDS.values()]
    best = min(candidates, key=lambda each: (bool(each.missing), preference.index(each.kind)))
    if best.missing:
        raise TargetError(
            f"{best} lacks {', '.join(best.missing)}. Update its driver, or use the cpu target."
        )
    return best
