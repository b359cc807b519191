"""AMD's and Intel's own compilers, over shims that stand in for their GPUs. Nothing runs."""

import pytest
from described import saved, saved_file
from support import absent, run_python

from conformance.drivers import command, gpus, log, table
from slang_inductor.description import Heuristics


@pytest.fixture
def shims():
    if problem := gpus.problem():
        absent("shims", problem)


def test_a_slice_of_the_benchmarks_builds_without_spills(shims, tmp_path, request):
    pytest.importorskip("transformers")
    model = ["--filter", "probes|bert inference f16", "--gpus", "navi31", "dg2"]
    for flags in (["--filter", "layernorm_8192_tall f32"], model):
        assert command.main([*flags, "--folder", str(tmp_path)]) == 0

    for gpu in gpus.GPUS:
        described = (tmp_path / f"{gpu}.json").read_text()
        if request.config.getoption("--update-golden"):
            saved_file(gpu).write_text(described)
        assert described == saved_file(gpu).read_text()
    for gpu in ("navi31", "dg2"):
        built = log.read(tmp_path / f"{gpu}.jsonl")["bert inference f16"]
        assert any("attention" in each.name and each.tiled for each in built)
        assert any("cooperative" in each.schedule for each in built)
    # Intel's compiler spills the heuristic's schedule for that backward.
    assert any(
        each.gave_way for each in log.read(tmp_path / "tgl.jsonl")["layernorm_8192_tall f32"]
    )


def test_descriptions_follow_the_hardware():
    devices = {gpu: saved(gpu) for gpu in gpus.GPUS}
    assert [each.subgroup_size for each in devices.values()] == [64, 64, 64, 8, 8, 8]
    assert [each.thread_registers for each in devices.values()] == [256] * 3 + [128] * 3
    assert [gpu for gpu, each in devices.items() if each.fragments] == ["navi31", "dg2"]
    assert all(each.heuristics != Heuristics() for each in devices.values())


def test_each_fault_fails_the_run():
    good = log.Built("", "kernel", "tiles", tiled=True, gave_way=False, spills=0, seconds=0.1)
    many = [good._replace(digest=str(n), tiled=False) for n in range(40)]
    spilling = [each._replace(spills=9) for each in many]
    assert not [*table.faults({"case": [good, *spilling[:2], *many[2:]]})]
    for wrong, message in [
        (None, "crashed"),
        ([good._replace(seconds=5.1)], "took 5.1 s"),
        ([good._replace(spills=1), *many], "spills 1"),
        ([*spilling[:3], *many[3:]], "3 of 40"),
    ]:
        [fault] = table.faults({"case": wrong})
        assert message in fault


CACHED = """
    import functools
    from slang_inductor.codegen.shader import Shader
    from slang_inductor.runtime.vulkan import physical
    from slang_inductor.runtime.vulkan.api import NULL, lib, vk
    from slang_inductor.runtime.vulkan.device import VulkanDevice

    physical.FEATURES["VkPhysicalDevicePipelineCreationCacheControlFeatures"] = (
        "VK_EXT_pipeline_creation_cache_control", "pipelineCreationCacheControl"
    )
    device = VulkanDevice(*physical.listed(), None)
    source = '[shader("compute")] [numthreads(64, 1, 1)] void f(uniform int* p) { *p = 7; }'
    binary, usual = device.toolchain.build(Shader("f", source, 64)), vk.VkComputePipelineCreateInfo
    only_cached = lib.VK_PIPELINE_CREATE_FAIL_ON_PIPELINE_COMPILE_REQUIRED_BIT
    for flags in (only_cached, 0, only_cached):
        vk.VkComputePipelineCreateInfo = functools.partial(usual, flags=flags)
        print("built" if device.pipelines.create(binary, True) != NULL else "refused")
"""


@pytest.mark.parametrize("gpu", ["renoir", "tgl"])
def test_the_driver_finds_a_pipeline_in_the_disk_cache(shims, gpu, tmp_path):
    variables = {**gpus.environment(gpu), "SLANG_INDUCTOR_CACHE_DIR": str(tmp_path)}
    words = run_python("-c", CACHED, **variables).split()
    assert [each for each in words if each in ("built", "refused")] == ["refused", "built", "built"]
