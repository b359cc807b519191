"""Sorts and top-k by each method, against the CPU's stable sort."""

import dataclasses
import os
from random import Random

import pytest
import torch
from described import h100, saved, toolchain
from support import INF, NAN, assert_same, counting
from torch._inductor.utils import fresh_cache

import slang_inductor as si
from slang_inductor import ahead_of_time
from slang_inductor.codegen.generate import generate
from slang_inductor.codegen.sorting import schedule as sorting
from slang_inductor.toolchain.shared_memory import shared_bytes
from slang_inductor.tuning import candidates

EXAMPLES = int(os.environ.get("SORT_EXAMPLES", "0"))
FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
DTYPES = *FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


def awkward(*shape, dtype=torch.float32):
    """Any bits at all, with many ties, and with the dtype's extremes."""
    count = torch.Size(shape).numel()
    if dtype is torch.bool:
        return torch.rand(shape) < 0.5
    x = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    if dtype.is_floating_point:
        special = [0.0, -0.0, INF, -INF, NAN, -NAN, torch.finfo(dtype).smallest_normal / 4]
    else:
        special = [0, 1, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    special = torch.tensor(special, dtype=dtype)[torch.randint(len(special), (count,))]
    kinds = torch.rand(count)
    return special.where(kinds < 0.05, x.where(kinds < 0.6, x.roll(1))).view(shape)


def ordered(x, dim=-1, descending=False, k=None):
    return (
        x.sort(dim=dim, descending=descending, stable=True)
        if k is None
        else x.topk(k, dim, descending)
    )


def check(target, x, method, compiled=None, **how):
    """Our top-k is stable too, which eager's need not be."""
    whole = ordered(x, **how | {"k": None})
    expected = [
        each.narrow(how.get("dim", -1), 0, how["k"]) if "k" in how else each for each in whole
    ]
    with target.proving() as report:
        actual = (compiled or target.compile(ordered))(target.copy(x), **how)
    assert_same([each.cpu() for each in actual], expected, exact=True)
    assert [method in kernel.schedule for kernel in report.kernels] == [True]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_short_rows_of_each_dtype(gpu, dtype):
    x = awkward(9, 45, 5, dtype=dtype).permute(2, 1, 0)
    check(gpu, x, "network", dim=1, descending=DTYPES.index(dtype) % 2 == 0)


def test_a_few_of_long_rows_in_any_order(gpu):
    rising = torch.arange(9001.0)
    # In the last, a few threads hold all the best, so the most items pass the bound.
    rows = awkward(9001), rising, -rising, torch.full((9001,), -INF), -(rising % 256)
    check(gpu, torch.stack(rows), "selection", k=50, descending=True)


def test_a_selection_of_several_rounds_with_changing_sizes(gpu):
    compiled = gpu.compile(ordered, dynamic=True)
    for length, k in ((140_001, 127), (260_003, 65)):
        with torch.compiler.set_stance("default" if k == 127 else "fail_on_recompile"):
            check(gpu, awkward(2, length), "selection", compiled, k=k, descending=False)


@pytest.mark.quick
def test_long_rows_with_changing_sizes(gpu):
    compiled = gpu.compile(ordered, dynamic=True)
    for shape in ((3, 20_001), (4, 32_767)):
        check(gpu, awkward(*shape), "radix", compiled, descending=True)


def test_many_of_long_columns_without_subgroups(altered):
    target = altered(subgroup_size=1)
    check(target, awkward(9000, 2, dtype=torch.int8), "scanned", dim=0, k=3000, descending=False)


def test_gradients_and_results_that_go_unused(gpu):
    def fn(x):
        return x.sort(0).values * 2, x.topk(3).values.sum(), x.argsort(descending=True)

    gpu.check(fn, torch.randperm(12 * 20).float().view(12, 20).requires_grad_(), exact=True)


def test_nothing_to_sort_and_bad_arguments(gpu):
    def fn(x):
        return x[0, 0].sort(), x[0, 0].topk(1), x[:0].sort(), x.topk(0), x[:, :1].sort()

    gpu.check(fn, torch.randn(3, 4), exact=True)
    with pytest.raises(RuntimeError, match="k not in range"):
        gpu.compile(torch.topk)(torch.randn(3, device=gpu.device), 4)
    with pytest.raises(RuntimeError, match="Dimension out of range"):
        gpu.compile(torch.sort)(torch.randn(3, device=gpu.device), 1)


def test_the_cpu_keeps_atens_sort(cpu):
    report = cpu.check(lambda x: x.topk(2).values + 1, torch.randn(9), fallbacks=["topk"])
    assert "left to ATen" in report.fallbacks[0].reason


def test_a_sort_is_tuned_and_recorded(graphics, tmp_path, monkeypatch):
    monkeypatch.setenv("SLANG_INDUCTOR_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(candidates, "_MOST_CANDIDATES", 1)
    x = graphics.copy(torch.randn(4, 30))
    for has_trials in (True, False):
        with fresh_cache(), counting() as counted:
            [kernel] = si.autotune(ordered, x, options={"target": "vulkan"}).kernels
        assert "network" in kernel.schedule and bool(counted["tuning_trials"]) == has_trials


def test_each_method_builds_for_other_gpus_within_their_shared_memory():
    def fn(x):
        return x[:, :2000].sort(), x.topk(100), x.char().sort()

    [program] = ahead_of_time.programs(fn, [torch.empty(64, 50_000).double()], h100("vulkan"))
    sorts = [entry.kernel for entry in program.kernels if sorting.is_sort(entry.kernel)]
    for device in (h100("cuda"), dataclasses.replace(saved("navi21"), shared_bytes=32768)):
        scheduled = [generate(kernel, {}, device) for kernel in sorts]
        assert len({str(each.schedule).partition(",")[0] for each in scheduled}) == 3
        for shader in (each.shaders[-1] for each in scheduled):
            binary = toolchain(device).build(shader)
            declared = 0 if binary.startswith(b"\x7fELF") else shared_bytes(binary)
            assert declared <= shader.shared_bytes <= device.shared_bytes


@pytest.mark.parametrize("seed", range(1 + EXAMPLES))
def test_drawn_sorts_and_schedules(gpu, monkeypatch, seed):
    random, ranked = Random(seed), sorting.ranked
    length = random.randint(1, random.choice([40, 600, 5000, 70_000, 300_000]))
    shape = [random.choice([1, 2, 3, 70 if length < 5000 else 5]), random.choice([1, 1, 2])]
    how = {"dim": random.randrange(3), "descending": random.random() < 0.5}
    shape.insert(how["dim"], length)
    dtype = random.choice(DTYPES)
    if dtype is not torch.bool and random.random() < 0.5:
        how["k"] = random.randint(1, min(length, random.choice([3, 60, 500, length])))
    monkeypatch.setattr(sorting, "ranked", lambda *given: [Random(seed).choice(ranked(*given))])
    with fresh_cache():
        compiled = gpu.compile(ordered, dynamic=random.random() < 0.3)
        check(gpu, awkward(*shape, dtype=dtype), "items", compiled, **how)
