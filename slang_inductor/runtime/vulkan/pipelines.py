"""The driver's compiler: pipelines from SPIR-V, their cache on disk, and what they spill."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

from slang_inductor.runtime.vulkan import api
from slang_inductor.runtime.vulkan.api import NULL, ffi, lib, vk
from slang_inductor.runtime.vulkan.physical import PhysicalDevice
from slang_inductor.toolchain import cache

_COMPUTE = lib.VK_SHADER_STAGE_COMPUTE_BIT
# Of a VkPipelineCache's data. It names the driver's build, and any other build ignores the rest.
_HEADER_BYTES = 32


class Pipelines:
    """All share one layout: a push constant with the address of the kernel's arguments.

    Several threads may create them at once.
    """

    def __init__(self, device: Any, hardware: PhysicalDevice) -> None:
        self._device, self._hardware = device, hardware
        constants = [vk.VkPushConstantRange(stageFlags=_COMPUTE, size=8)]
        description = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=constants)
        self.layout = api.create(lib.vkCreatePipelineLayout, device, description)

    def create(self, spirv: bytes, whole_subgroups: bool) -> Any:
        """Each has its own entry in the disk cache, so processes never merge or lock one."""
        hardware = self._hardware
        size = hardware.subgroup_size if whole_subgroups else 1
        key = cache.digest("pipeline", str(hardware), size, hashlib.sha256(spirv).digest())
        saved = cache.load(key) or b""
        with self._driver_cache(saved) as driver_cache:
            pipeline = self.compile(spirv, whole_subgroups, driver_cache)
            content = self._content(driver_cache)
        is_news = len(content) > len(saved) or content[:_HEADER_BYTES] != saved[:_HEADER_BYTES]
        if is_news and len(content) > _HEADER_BYTES:
            cache.store(key, content)
        return pipeline

    def compile(self, spirv: bytes, whole_subgroups: bool, driver_cache: Any = NULL) -> Any:
        hardware = self._hardware
        code = vk.VkShaderModuleCreateInfo(codeSize=len(spirv), pCode=spirv)
        module = api.create(lib.vkCreateShaderModule, self._device, code)
        # The description copies the stage, but only the stage keeps its name alive.
        stage = vk.VkPipelineShaderStageCreateInfo(stage=_COMPUTE, module=module, pName="main")
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
            requiredSubgroupSize=hardware.subgroup_size
        )
        if whole_subgroups and hardware.subgroup_size > 1:
            stage.flags = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            api.chain(stage, size if hardware.sets_subgroup_size else None)
        description = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
        if hardware.reports_spills:
            description.flags |= lib.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
        pipeline = ffi.new("VkPipeline*")
        try:
            create, address = lib.vkCreateComputePipelines, ffi.addressof(description)
            api.check(create(self._device, driver_cache, 1, address, NULL, pipeline))
        finally:
            lib.vkDestroyShaderModule(self._device, module, NULL)
        return pipeline[0]

    @contextlib.contextmanager
    def _driver_cache(self, content: bytes) -> Iterator[Any]:
        held = ffi.from_buffer(content)
        description = vk.VkPipelineCacheCreateInfo(initialDataSize=len(content), pInitialData=held)
        handle = api.create(lib.vkCreatePipelineCache, self._device, description)
        try:
            yield handle
        finally:
            lib.vkDestroyPipelineCache(self._device, handle, NULL)

    def _content(self, driver_cache: Any) -> bytes:
        size = ffi.new("size_t*")
        api.check(lib.vkGetPipelineCacheData(self._device, driver_cache, size, NULL))
        content = ffi.new("char[]", size[0])
        api.check(lib.vkGetPipelineCacheData(self._device, driver_cache, size, content))
        return bytes(ffi.buffer(content, size[0]))

    def statistics(self, pipeline: Any) -> dict[str, int]:
        """Under the driver's own names. Only where the device `reports_spills`."""
        query = api.extension_function(self._device, "vkGetPipelineExecutableStatisticsKHR")
        executable = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline, executableIndex=0)
        found = api.listed(query, self._device, ffi.addressof(executable), typed=True)
        return {api.text(each.name): each.value.u64 for each in found}

    def spills(self, pipeline: Any) -> int:
        """Roughly how many of a thread's values lie in memory for want of registers.

        AMD's scalar registers spill into vector registers, and do not count.
        """
        found = self.statistics(pipeline).get
        # An array that cannot be kept in registers takes scratch memory without being a spill.
        scratch = found("Scratch size", 0) + found("Scratch Memory Size", 0)
        spilled = found("Spilled VGPRs", 0) + found("Spill Count", 0)
        return spilled or -(-scratch // (4 * self._hardware.subgroup_size))
