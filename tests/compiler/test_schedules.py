"""Every legal schedule gives eager's answer: kernels, sizes and schedules are drawn."""

import contextlib
import dataclasses
import functools
import os
from random import Random

import pytest
import torch
import torch.nn.functional as F
from support import present, run_python, whole
from torch._inductor.utils import fresh_cache
from torch.utils._pytree import tree_map

from slang_inductor import ir
from slang_inductor.codegen.schedules import heuristics
from slang_inductor.codegen.schedules.schedule import IllegalSchedule, Schedule, can_split
from slang_inductor.ir import Range
from slang_inductor.runtime.observer import Observer, observing
from slang_inductor.tuning.search import Outcome

EXAMPLES = int(os.environ.get("SCHEDULE_EXAMPLES", "1"))


def norm_backward(x, y):
    scaled = x * y[0]
    return scaled - x * scaled.sum(1, keepdim=True), (x * y).sum(0), y.sum(0)


def update(x, y):
    x.sub_(x.amax(1, keepdim=True) * y)


FUNCTIONS = {
    "broadcast": lambda x, y: (x * y[0] + y[:, :1]).half(),
    "transpose": lambda x, y: x + y.reshape(y.shape[::-1]).t(),
    "pad": lambda x, y: F.pad(x, (3, 2), value=7).relu(),
    "gather": lambda x, y: x.gather(1, y.abs().long() % x.shape[1]) + 1,
    "softmax": lambda x, y: (x + y).softmax(1),
    "variance": lambda x, y: torch.var_mean(x + 20, 1, correction=0),
    "column variance": lambda x, y: torch.var_mean(x + 20, 0, correction=0),
    "extremes": lambda x, y: (x.argmax(1), y.double().argmin(1), (x > y).any(1)),
    "column sum": lambda x, y: (x * y).sum(0),
    "total": lambda x, y: (x.sum(), y.t().argmax()),
    "scan": lambda x, y: (x - y).cumsum(1),
    "column scan": lambda x, y: x.cummax(0),
    "norm backward": norm_backward,
    "update": update,
}


def draw_schedule(random, kernel, device):
    def one_of(*choices):
        return random.choice(choices)

    parallel, reduced = ([axis.name for axis in axes] for axes in (kernel.parallel, kernel.reduced))
    parallel = random.sample(parallel, len(parallel))
    if not reduced:
        cut = random.randint(0, len(parallel))
        parallel, reduced = parallel[:cut], parallel[cut:]
    elif not kernel.scans:
        reduced = random.sample(reduced, len(reduced))
    sizes = [
        n for n in (1, 4, 8, 16, 32, 64, 128) if device.subgroup_size <= n <= device.max_threads
    ]
    threads = one_of(*sizes)
    r_threads = min(threads, one_of(1, 2, 8, 32, 128))
    lanes = one_of(1, 3, 8, 32) if device.serial else one_of(1, 2, 4, 8)
    schedule = Schedule(
        (*parallel,), (*reduced,), "r", lanes, one_of(1, 2, 3, 4), threads // r_threads, r_threads
    )
    if r_threads == threads and not (kernel.scans or device.serial) and one_of(False, True):
        schedule = dataclasses.replace(schedule, r_threads=one_of(3, 6) * device.subgroup_size)
    if kernel.column_sums or (kernel.reduced and one_of(False, False, False, True)):
        return dataclasses.replace(schedule, resident=one_of(1, 2), prefetches=one_of(False, True))
    part = one_of(None, 2 * schedule.r_per_iteration, 37) if can_split(kernel) else None
    one_row = {"x_threads": 1, "r_threads": max(threads, 2), "part": None}
    wishes = [
        {"part": part},
        {"part": part, "lanes_along": "x"},
        {"part": part, "lanes_along": "x", "staged": True},
        {"part": part, "peeled": True},
        {**one_row, "chained": True},
        {**one_row, "r_threads": 2 * threads, "cluster": 2, "peeled": one_of(False, True)},
        {**one_row, "r_threads": 8 * threads, "cluster": 8},
    ]
    legal = []
    for wish in wishes:
        with contextlib.suppress(IllegalSchedule):
            dataclasses.replace(schedule, **wish).check(kernel, device)
            legal.append(dataclasses.replace(schedule, **wish))
    return one_of(*legal)


def check_drawn_schedules(target, name, dtype):
    random = Random(f"{name} {dtype}")
    # Other tests must not meet these modules again, with the drawn schedules in them.
    with fresh_cache():
        for _ in range(EXAMPLES):
            torch.compiler.reset()
            shape = random.choice([2, 7, 16, 45, 200]), random.choice([5, 8, 48, 131, 520])
            offset, count = random.choice([0, 0, 1]), shape[0] * shape[1]
            args = [whole(count + offset, dtype=dtype)[offset:].view(shape) for _ in range(2)]
            fn = in_float32(FUNCTIONS[name]) if dtype.itemsize == 2 else FUNCTIONS[name]
            compiled = target.compile(fn, dynamic=random.random() < 0.3)
            redrawing = rescheduled(compiled, functools.partial(draw_schedule, random))
            for _ in range(2):
                target.check(fn, *args, compiled=redrawing)


def in_float32(fn):
    """With 16-bit loads and stores. Eager would round each step, which a fused kernel does not."""

    def widened(x, y):
        wide = x.float()
        results = fn(wide, y.float())
        if results is None:
            return x.copy_(wide)
        return tree_map(lambda z: z.to(x.dtype) if z.dtype is torch.float32 else z, results)

    return widened


def rescheduled(compiled, choose):
    """Has each kernel of the call take a newly chosen schedule."""

    class Redraw(Observer):
        inspects = True

        def inspect(self, kernel, variant, site):
            schedule = choose(kernel.kernel, kernel.device.description)
            variant.outcome = Outcome(schedule, 0, 0)
            return super().inspect(kernel, variant, site)

    def call(*args):
        with observing(Redraw()):
            return compiled(*args)

    return call


@pytest.mark.dealt
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_drawn_schedules(target, name, dtype):
    check_drawn_schedules(target, name, dtype)


@pytest.mark.parametrize(
    ("bits", "subgroup_size", "names"),
    [
        (128, 4, ["softmax", "column variance", "total", "scan", "norm backward"]),
        pytest.param(
            512,
            16,
            ["transpose", "variance", "extremes", "column sum", "column scan", "update"],
            marks=pytest.mark.swept,
        ),
    ],
    ids=["4", "16"],
)
def test_drawn_schedules_at_other_subgroup_sizes(bits, subgroup_size, names):
    if "llvmpipe" not in present("vulkan").runtime.name:
        pytest.skip("only lavapipe can change its subgroup size")
    script = f"""
        import support, test_schedules, torch
        target = support.present("vulkan")
        assert target.runtime.description.subgroup_size == {subgroup_size}
        for name in {names if EXAMPLES == 1 else [*FUNCTIONS]}:
            test_schedules.check_drawn_schedules(target, name, torch.float32)
    """
    run_python("-c", script, LP_NATIVE_VECTOR_WIDTH=str(bits))


def normed_pair(x, first, second):
    x = x * x.abs().amax(-1, keepdim=True)
    return F.linear(x, first) * F.linear(x, second)


def four_bits(x, first, second):
    codes = first[:, : x.size(1) // 2].to(torch.uint8)
    return F.linear(x, torch.stack([codes & 15, codes >> 4], -1).flatten(1) * second[:, :1])


@pytest.mark.parametrize("fn", [normed_pair, four_bits])
def test_drawn_schedules_of_thin_products(gpu, fn):
    random = Random(fn.__name__)

    def draw(kernel, device):
        schedule = draw_schedule(random, ir.as_reduction(kernel), device)
        outputs = random.choice([1, 2, 4]) if kernel.products else 0
        return dataclasses.replace(schedule, outputs=outputs)

    with fresh_cache():
        for _ in range(EXAMPLES):
            torch.compiler.reset()
            depth, outputs = random.choice([64, 200, 1042]), random.choice([8, 36])
            args = whole(random.choice([1, 3]), depth), whole(outputs, depth), whole(outputs, depth)
            redrawing = rescheduled(gpu.compile(fn), draw)
            for _ in range(2):
                gpu.check(fn, *args, compiled=redrawing)


def test_an_illegal_schedule_names_its_rule():
    with pytest.raises(IllegalSchedule, match="thread counts are powers of two"):
        Schedule((), ("a",), x_threads=48)


def check_with(target, fn, *args, dynamic=False, **changes):
    """Runs the function's one kernel under the heuristic's schedule, changed."""

    def choose(kernel, device):
        sizes = dict.fromkeys(kernel.sizes, Range(0, 2**12))
        return dataclasses.replace(heuristics.choose(kernel, sizes, device), **changes)

    with fresh_cache():
        compiled = rescheduled(target.compile(fn, dynamic=dynamic), choose)
        [kernel] = target.check(fn, *args, compiled=compiled).kernels
    return kernel.source


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((128, 64), torch.bfloat16), ((200, 72), torch.float32), ((200, 72), torch.int8)],
    ids=str,
)
def test_a_transpose_through_shared_memory(gpu, shape, dtype):
    args = whole(*shape, dtype=dtype), *(whole(*shape[::-1], dtype=dtype) for _ in "yz")
    source = check_with(gpu, lambda x, y, z: x + y.t() * z.t(), *args, staged=True)
    assert source.count("turnAcross") == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(1, 40_000), (3, 4099)], ids=str)
@pytest.mark.parametrize("gpu", ["vulkan", "cuda", "vulkan-cuda"], indirect=True)
def test_a_chained_scan(gpu, monkeypatch, shape, dtype):
    # No driver promises it on Vulkan, but those that we test on start their groups in order.
    # Direct3D has no such schedule, for want of 64-bit atomics.
    able = dataclasses.replace(gpu.runtime.description, forward_progress=True)
    monkeypatch.setattr(gpu.runtime, "description", able)
    chain = {"chained": True, "part": None, "x_threads": 1, "r_threads": 64, "steps": 2}
    assert "lookBack" in check_with(gpu, lambda x: x.cumsum(1), whole(*shape, dtype=dtype), **chain)


def test_a_sum_that_also_transposes_follows_its_stores(gpu):
    new, row, column = ir.Builder(), ir.Index.of("row"), ir.Index.of("column")
    dtype = ir.DType.FLOAT32
    value = new.add(ir.Load(dtype, "in0", row * 64 + column))
    [total] = new.fields(ir.Reduce((dtype,), "sum", (value,)))
    new.effects += [
        ir.Store(dtype, "out0", column * 240 + row, value),
        ir.Store(dtype, "out1", row, total, scope=ir.Scope.ROW),
    ]
    axes = [ir.Axis("row", ir.Index.of(240))], [ir.Axis("column", ir.Index.of(64))]
    schedule = heuristics.choose(new.finish("turning", *axes), {}, gpu.runtime.description)
    assert schedule.lanes_along == "x" and schedule.steps >= 4


def test_a_row_of_three_subgroups(gpu):
    shape = {"x_threads": 2, "r_threads": 3 * gpu.runtime.description.subgroup_size, "steps": 2}
    args = whole(70, 768), whole(70, 768)
    check_with(gpu, norm_backward, *args, **shape)
    check_with(gpu, FUNCTIONS["softmax"], *args, **shape)


@pytest.mark.parametrize("width", [40_000, 4099])
def test_a_row_shared_by_a_cluster(cuda, width):
    if cuda.runtime.description.max_cluster < 4:
        pytest.skip("this GPU has no clusters")
    shape = {"x_threads": 1, "r_threads": 4 * 256, "steps": 5, "cluster": 4, "part": None}
    source = check_with(cuda, FUNCTIONS["softmax"], whole(70, width), whole(70, width), **shape)
    assert "reduceAcrossCluster" in source


def test_a_chain_of_long_functions_is_inlined_once(vulkan):
    def chain(x):
        for _ in range(9):
            x = x.sin()
        return x

    [kernel] = vulkan.check(chain, torch.randn(300, 1001)).kernels
    assert "1 lanes along r, 1 steps" in kernel.schedule
