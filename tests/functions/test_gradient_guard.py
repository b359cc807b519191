"""Slang's `bwd_diff` has faults. Some are steered around, and a check catches their kind."""

import importlib
import itertools

import pytest
import torch
from support import ROOT, assert_same, counting, outcome

import slang_inductor as si
from slang_inductor.functions import comparison, eager, loops, ops
from slang_inductor.functions.comparison import Finding

LOOPS = """
#define ROUNDS 5
#define BOUNDED [MaxIters(3)]
[Differentiable] void grow(inout float total, float x) { total += x * x; }

[Differentiable] float2 broadcast(float x)
{
    float total = 1;
    [MaxIters(3)] for (int i = 0; i < 3; i++) total += x * x;
    return float2(x, 1) * total;
}
[Differentiable] float window(float x, no_diff int reach)
{
    float total = 0;
    [MaxIters(9)] for (int t = -reach; t <= reach; t++) total += x * x * (t + 3);
    return total;
}
[Differentiable] float2 others(float x, no_diff int reach)
{
    float a = 1, b = 1, c = 1;
    var v = float2(x, 1);
    int k = reach - 2;
    [MaxIters(2)] while (k < reach) { if (x < 9) a += x * (k - reach); k++; }
    [MaxIters(3)] do grow(b, x); while (++k < reach + 2);
    if (reach >= 0) BOUNDED for (int i = 0; i < 2; i++)
    {
        [MaxIters(3)] for (int j = i + 1; j < 3; j++) c += x * x * j;
        v += x * c;
    }
    else v = 0;
    v *= a;
    return v / b + (float2x2(v, v) * c)[1];
}
[Differentiable] float2 scaled(float2 v, float x, int n) { if (n > 0) v *= x; return v; }
[Differentiable] float2 nest(float x)
{
    var v = float2(x, 1);
    [MaxIters(ROUNDS)] for (int i = 0; i < ROUNDS; i++)
        for (int j = 0; j < 2; j++)
            [MaxIters(1)] for (int k = j; k <= j; k++) v = scaled(v, x, k) + v * v / 8;
    return v;
}
[Differentiable] float2 everything(float x, int reach, out float a, out float2 b, out float2 c)
{
    a = window(x, reach);
    b = others(x, reach);
    c = nest(x / 2);
    return broadcast(x);
}
[Differentiable] float2 guarded(float x) { return x > 100 ? broadcast(x / 100) : float2(x * x); }

[AutoPyBindCUDA] [CUDAKernel] [Differentiable]
void kernel(DiffTensorView x, DiffTensorView y)
{
    let i = cudaThreadIdx().x;
    let both = broadcast(x[i]);
    y[i] = both.x + both.y;
}
[Differentiable] float2 viewed(DiffTensorView x, int i, float gain)
{
    return broadcast(x[i] * gain);
}
"""


def broadcast(x):
    return torch.stack([x, x * 0 + 1], -1) * (1 + 3 * x * x)[..., None]


def window(x, reach):
    return x * x * 3 * (2 * reach + 1)


def others(x, _):
    a, b, c = ((1 + each)[..., None] for each in (-3 * x, 2 * x * x, 5 * x * x))
    v = (torch.stack([x, x * 0 + 1], -1) + x[..., None] * (2 * c - 2 * (x * x)[..., None])) * a
    return v / b + v * c


def nest(x):
    v = torch.stack([x, x * 0 + 1], -1)
    for _ in range(5):
        v = v + v * v / 8
        v = v * x[..., None] + v * v / 8
    return v


def points(target):
    return torch.linspace(-1, 1, 40, device=target.device).requires_grad_()


def launch_backward(kernel, x):
    gradient = torch.zeros_like(x)
    launch = kernel.bwd((x.detach(), gradient), (gradient * 0, gradient + 1))
    launch.launchRaw((len(x), 1, 1), (1, 1, 1))
    return gradient


@pytest.fixture
def faulty(target, monkeypatch):
    """Loops reach Slang as they were written. The text is new, so no cache has it repaired."""
    monkeypatch.setattr(loops, "repaired", lambda text: text)
    return target.load(f"{LOOPS}// Not repaired, {target}")


def test_loops_get_the_right_gradient_from_bwd_diff(target, caplog):
    module, x = target.load(LOOPS), points(target)
    expected = outcome(
        lambda x: (broadcast(x), window(x, 2), others(x, 2), nest(x / 2)), target.copy([x])
    )
    with target.launching():
        assert_same(outcome(lambda x: module.everything(x, 2), target.copy([x])), expected)
        gradient = launch_backward(module.kernel, x)
    assert_same(gradient, *torch.autograd.grad(broadcast(x).sum(), x))
    with target.proving():
        compiled = target.compile(lambda x: module.everything(x, 2))
        assert_same(outcome(compiled, target.copy([x])), expected)
    assert "forward mode" not in caplog.text


def test_a_wrong_derivative_is_replaced_and_costs_no_launch(target, faulty, caplog):
    x = points(target)
    for twin, more, fault in [(broadcast, [], "is faulty"), (window, [2], "does not compile")]:
        y = getattr(faulty, twin.__name__)(x, *more)
        with counting() as counted:
            gradient = torch.autograd.grad(y, x, torch.ones_like(y))
        assert_same(gradient, torch.autograd.grad(twin(x, *more).sum(), x))
        assert counted["launches"] == 1 and f"bwd_diff of {twin.__name__} {fault}" in caplog.text


def test_a_graph_is_checked_at_its_real_points_and_left_as_it_was(target, faulty):
    def fn(guarded, x, steps):
        steps += 1
        return guarded(x * 20 + 200 + 0 * torch.rand_like(x))

    x, steps = points(target), torch.zeros(1, device=target.device)
    with target.proving(fallbacks=["rand", "seed"]) as report:
        y = target.compile(fn)(faulty.guarded, x, steps)
        gradient = torch.autograd.grad(y.sum(), x)
    assert_same(gradient, torch.autograd.grad(broadcast(x / 5 + 2).sum(), x))
    assert steps == 1 and any("guarded_backward" in each.source for each in report.kernels)


def test_a_call_within_a_checkpoint_is_checked_at_drawn_points(cpu, monkeypatch):
    monkeypatch.setattr(loops, "repaired", lambda text: text)
    module, x = cpu.load(f"{LOOPS}// In a checkpoint"), points(cpu)
    checkpoint = torch.utils.checkpoint.checkpoint
    y = cpu.run(lambda x: checkpoint(lambda x: module.broadcast(x), x, use_reentrant=False), x)
    assert_same(torch.autograd.grad(y.sum(), x), torch.autograd.grad(broadcast(x).sum(), x))


def test_a_wrong_derivative_through_views_is_refused_by_name(target, faulty):
    x = points(target)
    for _ in range(2):
        with (
            counting() as counted,
            pytest.raises(si.SlangError, match="bwd_diff of kernel is wrong"),
        ):
            launch_backward(faulty.kernel, x)
        assert not counted["launches"]
    at = torch.arange(6, device=target.device)
    with pytest.raises(si.SlangError, match="bwd_diff of viewed is wrong"):
        faulty.viewed(x.repeat(7), at, 1.0).sum().backward()
    # A small view is swept in forward mode.
    inputs = [x[:6].detach().requires_grad_(), at.flip(0), x[6:12].detach().requires_grad_()]
    expected = outcome(lambda x, at, gain: broadcast(x[at] * gain), target.copy(inputs))
    assert_same(outcome(faulty.viewed, target.copy(inputs)), expected)


AWKWARD = """
[Differentiable] float awkward(float x, float y, int which)
{
    if (which == 0) return abs(x) + max(x, y) + clamp(x, 0, 1) + saturate(y) + int(x) * y;
    if (which == 1) return sqrt(x) / y;
    if (which == 2) return float(half(x) * half(y) * 0.37h - half(y) * 0.37h * half(x) + half(x));
    if (which == 3) return (x * 1.1e7 + y) * (x + 1) / (x + 1) - x * 1.1e7;
    if (which == 4) return 0.1 * x + 0.2 * x - 0.3 * x + y / y;
    return detach(x) * x + no_diff sin(y) * x;
}
[AutoPyBindCUDA] [CUDAKernel] [Differentiable]
void each(DiffTensorView x, DiffTensorView y, int which)
{
    y[cudaThreadIdx().x] = awkward(x[cudaThreadIdx().x], x[63 - cudaThreadIdx().x], which);
}
"""


@pytest.mark.parametrize("halves", ["half", "float"])
def test_kinks_nans_and_rounding_raise_no_alarm(cpu, halves, monkeypatch):
    findings, find = [], comparison.Subject.finding
    monkeypatch.setattr(
        comparison.Subject, "finding", lambda self: findings.append(find(self)) or Finding.UNKNOWN
    )
    monkeypatch.setattr("slang_inductor.functions.guard.TRIES", 1000)
    module = cpu.load(AWKWARD.replace("half", halves))
    special = torch.tensor([0, 1, -1, torch.nan, torch.inf, 1e-30, 1e30, 0]).repeat(8)
    for which, x in itertools.product(range(6), [torch.randn(64), torch.zeros(64), special]):
        module.awkward(x.clone().requires_grad_(), x.flip(0), which).sum().backward()
        pairs = (x, torch.zeros(64)), (torch.zeros(64), torch.ones(64))
        module.each.bwd(*pairs, which).launchRaw((64, 1, 1), (1, 1, 1))
    assert len(findings) == 36 and findings.count(Finding.SOUND) > len(findings) / 2
    assert set(findings) <= {Finding.SOUND, Finding.UNKNOWN}


def test_a_check_is_made_once_and_never_of_the_users_own_derivative(cpu, monkeypatch):
    checked, find = [], comparison.Subject.finding
    monkeypatch.setattr(comparison.Subject, "finding", lambda self: checked.append(1) or find(self))
    module = cpu.load("""
        [Differentiable] float snap(float x) { return x; }
        [BackwardDerivativeOf(snap)]
        void snapBack(inout DifferentialPair<float> x, float d) { x = diffPair(x.p, 7 * d); }
        [Differentiable] float own(float x) { return 2 * snap(x); }
        [Differentiable] float plain(float x) { return x * x; }""")
    x = torch.ones(3, requires_grad=True)
    assert torch.autograd.grad(module.own(x).sum(), x)[0].tolist() == [14] * 3 and not checked
    for _ in range(3):
        module.plain(x).sum().backward()
    assert len(checked) == 1


def test_no_check_runs_while_a_cuda_graph_is_captured(cuda):
    module = cuda.load("[Differentiable] float captured(float x) { return x * x; }")
    x, ones = points(cuda).detach(), torch.ones(40, device="cuda")
    module.captured(x)
    guard, graph = ops.guards[module.captured.op], torch.cuda.CUDAGraph()
    backward = getattr(torch.ops.slang_inductor, guard.backward.name)
    eager.run(guard.backward, x, ones)
    with torch.cuda.graph(graph):
        [gradient] = backward(x, ones)
    graph.replay()
    assert_same(gradient, 2 * x)
    assert not guard.has_settled("auto", x.device)


@pytest.mark.dealt
def test_drawn_functions(target, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    functions = importlib.import_module("conformance.functions")
    settings = functions.Settings("functions", target.name, target.device, 1, 1, 0, 300, ROOT)
    verdicts = [functions.judge(f"function 0.{number}", settings) for number in (21, 53)]
    assert [each.outcome for each in verdicts] == ["kernel"] * 2, verdicts
