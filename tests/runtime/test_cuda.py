"""What is particular to CUDA tensors. Kernels are compiled for CUDA even where none can run."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from described import compile_for_cuda, h100, toolchain
from support import assert_same, counting, present, whole
from torch.profiler import ProfilerActivity, profile

import slang_inductor as si
from slang_inductor import ahead_of_time
from slang_inductor.codegen.generate import generate
from slang_inductor.description import Description
from slang_inductor.runtime.devices import open_device
from slang_inductor.toolchain.choice import toolchain_for

SLOW_CYCLES = 200_000_000


@pytest.fixture(params=["cuda", "vulkan-cuda"])
def gpu(request):
    return present(request.param)


def a_bit_of_everything(x, which, counts):
    normed = F.dropout(F.layer_norm(x, x.shape[1:]), 0.1).softmax(1)
    special = x.erfinv(), x.lgamma(), x.tan() ** x, x.fmod(3), x.atan2(x + 1), torch.randn_like(x)
    special += x.digamma(), x.i0(), torch.special.ndtri(x)
    reduced = x.var(0), x.argmax(1), x.sum(), x.cummax(1), x.t().contiguous()
    return (
        normed,
        special,
        reduced,
        x.index_add(0, which, x[which]),
        counts // (counts - 3),
        counts > 0,
    )


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_nvrtc_compiles_the_gpu_schedules(cpu, dtype):
    oldest = (8, 0) if dtype == torch.bfloat16 else (7, 5)
    args = torch.rand(256, 1024).to(dtype), torch.arange(9), torch.arange(4, 99, dtype=torch.int8)
    device = Description("cuda", "old", 32, 1024, 100, architecture=oldest)
    sources = compile_for_cuda(device, a_bit_of_everything, *args)
    assert len(sources) > 5


@pytest.mark.parametrize(
    ("fn", "changes", "call"),
    [
        (lambda x: x.softmax(1), {"r_threads": 1024, "cluster": 4}, "reduceAcrossCluster"),
        (lambda x: x.flatten().cumsum(0), {}, "lookBack"),
        (lambda x: x.t().contiguous(), {"staged": True}, "turnAcross"),
    ],
    ids=["cluster", "chain", "tile"],
)
def test_nvrtc_compiles_the_schedules_that_share(cpu, fn, changes, call):
    sources = compile_for_cuda(h100("cuda"), fn, torch.rand(256, 2**15), **changes)
    assert call in sources[-1]


def test_a_kernel_that_starts_early_loads_nothing_before_it_waits(cpu):
    """CUDA's assembler moves loads of constant memory above the wait."""

    def decode(x, weight, keys):
        return F.scaled_dot_product_attention(F.linear(x, weight).view(1, 2, 1, 64), keys, keys)

    device = dataclasses.replace(h100("cuda"), architecture=(99, 0))
    args = torch.ones(1, 128), torch.ones(128, 128), torch.ones(1, 2, 600, 64)
    toolchain(device)
    [program] = ahead_of_time.programs(decode, args, device)
    shaders = ahead_of_time.binaries(program)
    assert len(shaders) == 3 and all(shader.overlaps for shader in shaders)
    assert b"prefetch.global" in next(iter(shaders.values()))
    for ptx in shaders.values():
        before, _, after = ptx.partition(b"griddepcontrol.wait")
        assert b"ld.global" in after and b"ld.global" not in before and b".nc" not in ptx


def test_each_gpu_gets_code_that_it_can_run(cpu):
    def binary(*architecture):
        device = Description("cuda", "any", 32, 1024, 100, architecture=architecture)
        [program] = ahead_of_time.programs(torch.sin, [torch.ones(9)], device)
        [shader] = generate(program.kernels[0].kernel, {}, device).shaders
        return toolchain(device).build(shader)

    assert binary(9, 9) == binary(9, 0) and binary(9, 0).startswith(b"\x7fELF")
    assert b".target sm_" in binary(99, 0)  # PTX, for the driver to compile.
    with pytest.raises(si.SlangError, match=r"the GPU has 3\.0"):
        toolchain_for(Description("cuda", "Kepler", 32, 1024, 2, architecture=(3, 0)))


def test_ptx_with_the_oldest_gpus_code_runs(cuda, monkeypatch, tmp_path):
    from slang_inductor.toolchain import cuda as module

    (old := tmp_path / "old.h").write_text(
        module._PRELUDE.read_text().replace("__CUDA_ARCH__", "500")
    )
    monkeypatch.setattr(module, "_PRELUDE", old)
    monkeypatch.setattr(cuda.runtime.toolchain, "_architecture", "compute_75")
    x, which = whole(500, 9, dtype=torch.float64), torch.randint(3, (500,))
    cuda.check(
        lambda x, at: (x[:3].index_add(0, at, x), (x / 7).half(), (x / 7).bfloat16()), x, which
    )


def test_a_small_gpu_has_small_clusters(cuda, monkeypatch):
    from slang_inductor.runtime.direct import cuda as module

    if cuda.runtime.description.architecture < (9, 0):
        pytest.skip("This GPU has no clusters.")
    assert cuda.runtime.description.max_cluster > 1
    monkeypatch.setattr(module.driver, "cuOccupancyMaxPotentialClusterSize", lambda *_: (0, 3))
    assert module.CudaDevice(0).description.max_cluster == 2


def test_tensors_on_a_gpu_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("It needs a second GPU.")
    x = whole(64, 64).to("cuda:1")
    assert_same(gpu.run(lambda x: x.cumsum(1).amax(0), x), x.cumsum(1).amax(0))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("target", ["cuda", "vulkan"])
def test_rocms_tensors_are_refused_with_a_cure(monkeypatch, target):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(si.SlangError, match=r"ROCm.*slang_inductor\.device\(\)"):
        open_device.__wrapped__(target, 0, None)


def test_work_follows_the_current_stream(gpu):
    def fn(x):
        return (x * 2).cumsum(1).amax(0)

    compiled, x = gpu.compile(fn), torch.zeros(64, 64, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()), gpu.proving():
        torch.cuda._sleep(SLOW_CYCLES)
        late = compiled(x.add_(1))
        assert not side.query(), "the host waited"
    early = compiled(torch.full_like(x, 3))
    side.synchronize()
    assert_same((late, early), (fn(x), fn(x * 3)), exact=True)


def test_a_graph_with_cpu_and_cuda_parts(gpu):
    def fn(on_gpu, on_cpu):
        return (on_gpu.sin() + (on_cpu * 2).cuda()).sum(0).cpu() + on_cpu

    args = torch.randn(5, 30, device="cuda"), torch.randn(30)
    assert_same(gpu.run(fn, *args, fallbacks=[""]), fn(*args))


def test_the_profile_names_our_kernels_and_has_no_triton(cuda):
    fn, x = cuda.compile(lambda x: F.gelu(x).softmax(1)), torch.randn(50, 50, device="cuda")
    fn(x)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(20):
            fn(x)
        torch.cuda.synchronize()
    names = {event.name for event in profiler.events() if event.device_type.name == "CUDA"}
    assert names == {"slang_gelu_softmax"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_reduce_overhead_replays_cuda_graphs(cuda, dynamic):
    def fn(x, w):
        return (x @ w).softmax(1).square().sum()

    compiled = torch.compile(fn, backend="slang", mode="reduce-overhead", dynamic=dynamic)
    w = torch.randn(64, 2048, device="cuda", requires_grad=True)
    for rows in (300, 70) if dynamic else (300,):
        launches = []
        for _ in range(4):
            x = torch.randn(rows, 64, device="cuda") / 8
            with counting() as counted:
                loss = compiled(x, w)
                actual = loss.detach().clone(), torch.autograd.grad(loss, w)[0].clone()
            assert_same(actual, (fn(x, w).detach(), torch.autograd.grad(fn(x, w), w)[0]))
            launches.append(counted["launches"])
        assert launches[0] > 0 and launches[-1] == 0


def test_a_users_own_capture(cuda):
    fn, x = cuda.compile(lambda x: x.sum(0)), torch.zeros(50_000, 8, device="cuda")
    fn(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total = fn(x)
    x.copy_(whole(50_000, 8))
    graph.replay()
    assert_same(total, x.sum(0), exact=True)


def test_more_than_two_billion_elements(cuda):
    x = torch.ones(2**16 + 1, 2**15, dtype=torch.int8, device="cuda")
    x[-1, -5] = 7
    doubled, total, position, rows = cuda.run(lambda x: (x * 2, x.sum(), x.argmax(), x.amax(1)), x)
    assert (total, position, rows[-1]) == (x.numel() + 6, x.numel() - 5, 7)
    assert torch.equal(doubled, x * 2)
