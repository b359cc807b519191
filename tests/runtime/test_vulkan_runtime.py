"""The Vulkan runtime under load, under failure, and on devices that lack features."""

import dataclasses
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from support import absent, assert_same, counting, present, run_python, whole
from torch._inductor.utils import fresh_cache

import slang_inductor as si


def two_kernels(x):
    return (x.cumsum(1) * 2).amax(0) + 1


def usage(target):
    device = target.runtime
    blocks = [id(block) for pool in (device.heaps, device.lasting) for block in pool.blocks]
    return blocks, device.reserved, len(os.listdir("/proc/self/fd"))


@pytest.fixture
def intercept(monkeypatch):
    """Replaces Vulkan functions within one module of the runtime."""

    def install(module, **functions):
        from slang_inductor.runtime.vulkan.api import lib

        class Intercepted:
            def __getattr__(self, name):
                return functions[name] if name in functions else getattr(lib, name)

        replacement = Intercepted()
        monkeypatch.setattr(f"slang_inductor.runtime.vulkan.{module}.lib", replacement)

    return install


def test_the_validation_layer_is_watching(validation_messages):
    device = present("vulkan").runtime
    from slang_inductor.runtime.vulkan import api

    if "khronos_validation" not in Path("/proc/self/maps").read_text():
        absent("validation", "Vulkan's validation layer is not installed, or did not load")

    def write_twice():
        with device.queue.record() as commands:
            buffer = (room := device.lasting.allocate(4)).block.buffer
            for _ in range(2):
                api.lib.vkCmdFillBuffer(commands.handle, buffer, room.part.start, 4, 0)

    device.exclusively(write_twice)
    assert "WRITE_AFTER_WRITE" in validation_messages().replace("-", "_")


def test_the_steady_state_allocates_and_records_nothing(vulkan, intercept):
    fn, x = vulkan.compile(two_kernels), whole(12, 20).to(vulkan.device)
    fn(x)
    before = usage(vulkan)
    intercept("queue", vkBeginCommandBuffer=None)
    for _ in range(10_000):
        result = fn(x)
    assert usage(vulkan) == before
    assert_same(result, two_kernels(x))


def test_staged_copies_are_recorded_once(altered, intercept):
    fn, x = altered(kind="discrete").compile(two_kernels), whole(12, 20)
    fn(x)
    intercept("queue", vkBeginCommandBuffer=None)
    assert_same(fn(x + 1), two_kernels(x + 1))


def test_a_call_that_fails_before_its_submit_leaves_no_stale_arguments(altered, monkeypatch):
    target = altered(kind="discrete")
    fn, x = target.compile(two_kernels), whole(12, 20)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(target.runtime.side), "copy", Mock(side_effect=KeyboardInterrupt))
        fn(x)
    assert_same(fn(x), two_kernels(x))


def test_memory_is_flat_over_changing_shapes(graphics):
    fn = graphics.compile(two_kernels, dynamic=True)
    memory = whole(1024, 512).to(graphics.device)
    shapes = [(rows, width) for rows in range(1024, 524, -20) for width in range(511, 271, -6)]
    for at, (rows, width) in enumerate(shapes):
        x = memory.flatten()[: rows * width].view(rows, width)
        assert_same(fn(x), two_kernels(x))
        if at == 200:
            before = usage(graphics)
    assert len(shapes) == 1000 and usage(graphics) == before


def test_dropping_the_function_frees_its_memory(graphics):
    gc.collect()
    graphics.runtime.trim()
    before = graphics.runtime.reserved
    weight = torch.nn.Parameter(torch.randn(2048, 1024, device=graphics.device))
    fn = graphics.compile(two_kernels, resident_weights=True)
    with torch.no_grad():
        fn(weight)
    assert graphics.runtime.reserved >= before + 2 * weight.nbytes
    del fn
    torch.compiler.reset()
    gc.collect()
    assert graphics.runtime.reserved <= before


def test_threads_call_at_once(target):
    def fn(x, w):
        return (x.cumsum(1) @ w).abs().amax(0)

    # In torch 2.11, overlapping calls with `fullgraph` stop Dynamo resuming after later breaks.
    compiled = target.compile(fn, fullgraph=False)
    inputs = [
        (whole(30, 20).to(target.device), whole(20, 20).to(target.device)) for _ in range(200)
    ]
    compiled(*inputs[0])

    def call(args):
        if target.device == "cpu":
            return compiled(*args)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            return compiled(*args).cpu().cuda()

    with ThreadPoolExecutor(4) as pool, target.proving(["mm"]):
        results = list(pool.map(call, inputs))
    assert_same([each.cpu() for each in results], [fn(*args).cpu() for args in inputs], exact=True)


def test_out_of_memory_leaves_the_device_usable(graphics):
    def fn(x):
        return (x[:, None] * x).cumsum(1).amax(0)

    compiled = graphics.compile(fn, dynamic=True)
    graphics.check(fn, whole(50), compiled=compiled)
    with pytest.raises(torch.OutOfMemoryError, match="Use smaller tensors"):
        compiled(torch.ones(2**19, device=graphics.device))
    graphics.check(fn, whole(40), compiled=compiled)


def test_a_failed_submit_raises_and_the_next_works(vulkan, intercept, monkeypatch):
    fn, x = vulkan.compile(two_kernels), whole(12, 21)
    intercept("queue", vkQueueSubmit=lambda *_: -13)
    with pytest.raises(si.SlangError, match="VK_ERROR_UNKNOWN"):
        fn(x.to(vulkan.device))
    monkeypatch.undo()
    vulkan.check(two_kernels, x, compiled=fn)


def test_a_lost_device_raises_and_frees_the_stream(vulkan):
    script = f"""
        import pytest, torch, slang_inductor as si
        from slang_inductor.runtime.vulkan import queue

        class Lost:
            '''Takes one more submit, which never runs.'''
            def __getattr__(self, name, real=queue.lib):
                return getattr(real, name)
            def vkQueueSubmit(self, *_):
                self.vkWaitSemaphores = self.vkGetSemaphoreCounterValue = lambda *_: -4
                return 0

        fn = torch.compile(torch.sin, backend="slang", options={{"target": "vulkan"}})
        x = torch.ones(9, device={vulkan.device!r})
        fn(x).cpu()
        queue.lib = Lost()
        with pytest.raises(si.SlangError, match="device was lost"):
            fn(x).cpu()
            fn(x)
        assert (x + 1).sum() == 18
    """
    run_python("-c", script)


def test_the_process_exits_cleanly_with_work_in_flight(vulkan):
    script = f"""
        import torch
        options = {{"target": "vulkan"}}
        fn = torch.compile(lambda x: x.softmax(0).cumsum(1), backend="slang", options=options)
        x = torch.ones(99, 99, device={vulkan.device!r}, requires_grad=True)
        kept = [fn(x) for _ in range(50)]
    """
    assert "Exception" not in run_python("-c", script)


def mixed_work(x, bytes_, halves, which):
    gathered = torch.zeros(7, device=x.device).index_add(0, which, x[0])
    return (
        x.softmax(1),
        x.cumsum(1),
        x.argmax(0),
        gathered,
        bytes_[1:] * 3,
        (halves + 1).t().contiguous(),
    )


def mixed_inputs():
    return (
        whole(40, 300),
        whole(99, dtype=torch.int8),
        whole(9, 13, dtype=torch.float16),
        torch.randint(7, (300,)),
    )


def test_staging_where_memory_is_not_unified(altered):
    target = altered(kind="discrete")
    assert not target.runtime.description.shares_memory
    target.check(mixed_work, *mixed_inputs())
    target.check(
        lambda x, w: F.gelu(x.sin() @ w).softmax(0),
        *(torch.randn(9, 9, requires_grad=True) for _ in "xw"),
        fallbacks=["mm"],
    )
    x = whole(50, 2)
    target.check(lambda a, b: a.add_(1) - b.mul_(3), x[:, 0], x[:, 1])
    assert not any(block.pointer for block in target.runtime.heaps.blocks)


@pytest.mark.parametrize(
    ("change", "reported"),
    [
        (
            {"without": ["storageBuffer16BitAccess", "shaderInt8", "shaderInt16"]},
            "16-bit stores are emulated",
        ),
        ({"without": ["shaderBufferFloat32AtomicAdd"]}, "float atomics are emulated"),
        ({"subgroup_size": 1, "max_threads": 128}, "no subgroups"),
    ],
    ids=["small storage", "float atomics", "subgroups"],
)
def test_a_missing_feature_is_emulated_and_reported(altered, change, reported):
    assert reported in str(altered(**change).check(mixed_work, *mixed_inputs()))


def test_float64_goes_to_aten_on_a_device_without_it(altered):
    target = altered(without=["shaderFloat64"])
    report = target.check(
        lambda x: (x.sin().double() / 3).sum().float() + x, torch.randn(30), fallbacks=[""]
    )
    assert {each.reason for each in report.fallbacks} == {"the Vulkan device has no float64"}


def test_the_heap_is_split_at_the_allocation_limit(altered):
    target = altered(allocation_limit=2**16)
    target.check(lambda x, y, z: (x * y + z).cumsum(1), *(whole(100, 128) for _ in range(3)))
    assert len(target.runtime.heaps.blocks) == 4


def test_a_long_region_is_cut_into_submits(graphics, monkeypatch):
    def layers(x):
        for _ in range(6):
            x = (x @ x).t().cumsum(1).remainder(3)
        return x

    x = whole(64, 64).to(graphics.device)
    for most, submits in ((2**20, 1), (2 * (64**2 + 64**3 // 16), 3)):
        monkeypatch.setattr(type(graphics.runtime), "most_work", most)
        torch.compiler.reset()
        with fresh_cache(), counting() as counted:
            assert_same(graphics.compile(layers)(x), layers(x))
        assert counted["submits"] == submits


def test_a_real_gpu_goes_before_a_software_one():
    real = present("vulkan").runtime.hardware
    from slang_inductor.runtime.vulkan.physical import choose

    kinds = {"llvmpipe": "software", "Iris": "integrated", "Radeon": "discrete"}
    offered = [
        dataclasses.replace(real, name=name, kind=kind, uuid=name.encode())
        for name, kind in kinds.items()
    ]
    requests = [(None, None), ("0", None), ("iris", None), (None, b"Iris")]
    assert [choose(offered, *each).name for each in requests] == [
        "Radeon",
        "llvmpipe",
        "Iris",
        "Iris",
    ]
    with pytest.raises(si.SlangError, match=r"No Vulkan device matches.*2: Radeon"):
        choose(offered, "GeForce", None)
    with pytest.raises(si.SlangError, match="lacks shaderInt64"):
        choose([dataclasses.replace(real, features=real.features - {"shaderInt64"})], None, None)
