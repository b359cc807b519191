"""Kernels keep within a device's shared memory and registers."""

import dataclasses
import types

import pytest
import torch
from described import h100
from support import present, whole
from torch._inductor.utils import fresh_cache

import slang_inductor as si
from bench import tile_costs
from slang_inductor import ahead_of_time
from slang_inductor.codegen.generate import generate
from slang_inductor.codegen.tiles import choice
from slang_inductor.toolchain.choice import toolchain_for
from slang_inductor.toolchain.shared_memory import shared_bytes


def many_kinds(x):
    wide = x.long()
    extremes = x.amax(0), x.amin(0), x.argmax(0), x.argmin(0), wide.amax(0), wide.amin(0)
    return *extremes, x.sum(0), wide.sum(0), x.var(0), (x > 0).any(0)


def kernel_of(fn, *args):
    [program] = ahead_of_time.programs(fn, args, h100("vulkan"))
    [entry] = program.kernels
    return entry.kernel


def test_many_kinds_of_reduction_share_the_memory():
    kernel, found = kernel_of(many_kinds, torch.empty(256, 32768)), []
    for limit in (2**20, 16384, 4096):
        device = dataclasses.replace(h100("vulkan"), shared_bytes=limit)
        scheduled = generate(kernel, {}, device)
        shader = scheduled.shaders[0]
        declared = shared_bytes(toolchain_for(device).build(shader))
        assert declared <= shader.shared_bytes <= limit
        found.append((declared, scheduled.schedule.threads))
    (unlimited, threads), (_, threads_within_16k), (_, threads_within_4k) = found
    assert unlimited > 16384 and threads == threads_within_16k > threads_within_4k


def test_fewer_threads_give_the_same_results(vulkan, monkeypatch):
    small = dataclasses.replace(vulkan.runtime.description, shared_bytes=2048)
    monkeypatch.setattr(vulkan.runtime, "description", small)
    with fresh_cache():
        report = vulkan.check(lambda x: (x.argmax(0), x.sum(0), x.var(0)), torch.randn(300, 16))
    assert "reduceAcross" in report.kernels[0].source


def test_a_users_kernel_with_too_much_shared_memory_is_refused(vulkan):
    module = vulkan.load("""
        groupshared float room[20000];
        [AutoPyBindCUDA] [CUDAKernel] void fill(TensorView<float> x)
        {
            let at = cudaThreadIdx().x;
            room[at] = x[at];
            GroupMemoryBarrierWithGroupSync();
            x[at] = room[7 - at];
        }
    """)
    launch = module.fill(x=torch.zeros(8, device=vulkan.device))
    with pytest.raises(si.SlangError, match="needs 80,000 bytes of shared memory"):
        launch.launchRaw(blockSize=(8, 1, 1), gridSize=(1, 1, 1))


@pytest.mark.parametrize(
    ("spills", "kept"),
    [([0], 0), ([90, 0], 1), ([90, 50, 70, 60, 80], 1)],
    ids=["none", "cured", "never cured"],
)
@pytest.mark.parametrize("name", ["softmax", "product"])
def test_a_schedule_that_spills_gives_way(monkeypatch, name, spills, kept):
    """The shims' drivers report real spills, but only this one runs what follows."""
    target, asked = present("vulkan"), []

    def pretended(device, pipeline):
        asked.append(pipeline)
        return spills[len(asked) - 1]

    monkeypatch.setattr(type(target.runtime), "reports_spills", True)
    monkeypatch.setattr(type(target.runtime), "spills", pretended)
    fn, *args = {
        "softmax": (lambda x: x.softmax(1), whole(40, 4096)),
        "product": (torch.mm, whole(256, 32), whole(32, 256)),
    }[name]
    with fresh_cache():
        [kernel] = target.check(fn, *args).kernels
    loading = target.runtime._loading
    ran = [loading[each].result() for each in loading if each.source == kernel.source]
    assert len({*asked}) == len(asked) >= min(len(spills), 3) and ran == [asked[kept]]


def test_a_timer_that_wraps_around(monkeypatch):
    device = present("vulkan").runtime
    from slang_inductor.runtime.vulkan import commands

    def results(device, pool, first, count, size, ticks, stride, flags):
        ticks[0:2] = 2**36 - 3, 4
        return 0

    stopwatch = commands.Timestamps(device.handle, 0.5, valid_bits=36)
    flags = {"VK_QUERY_RESULT_64_BIT": 1, "VK_QUERY_RESULT_WAIT_BIT": 2}
    monkeypatch.setattr(
        commands, "lib", types.SimpleNamespace(vkGetQueryPoolResults=results, **flags)
    )
    assert stopwatch.seconds() == 3.5


def test_the_fit_finds_the_costs_that_made_the_times():
    device = h100("vulkan")
    costs = dataclasses.replace(device.heuristics.tiles, cooperative_rate=300, staging=1.5)
    slower, timings = tile_costs._with_costs(device, costs), []
    for rows, depth in ((2048, 2048), (256, 8192)):
        kernel = kernel_of(
            lambda a, b: a @ b, *(torch.empty(n).half() for n in ((rows, depth), (depth, rows)))
        )
        torch.compiler.reset()
        sample = dict.fromkeys(choice.ranked(kernel, {}, device)[:200:5], 0)
        cycles = tile_costs._estimates(tile_costs.Timed(kernel, sample), slower)
        timings.append(tile_costs.Timed(kernel, dict(zip(sample, cycles, strict=True))))
    fitted = tile_costs._with_costs(device, tile_costs.fit(timings, device))
    assert max(tile_costs.losses(timings, fitted)) < 0.01 < max(tile_costs.losses(timings, device))
