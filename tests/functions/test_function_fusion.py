"""A call of a user's function becomes part of its neighbours' kernel, and is made once."""

import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, counting, outcome
from torch._inductor.utils import fresh_cache

SOURCE = """
[Differentiable] float f(float x) { return x * sin(x); }
[Differentiable] float3 shade(float3 n, float3 l, float r) { return n * dot(n, l) * r; }
[Differentiable] float2x2 outer(float2 v, out float trace)
{
    trace = dot(v, v);
    return float2x2(v * v.x, v * v.y);
}
"""


def shade(n, l, r):  # noqa: E741
    return n * ((n * l).sum(-1) * r)[..., None]


def calls(kernel):
    return sorted(re.findall(r"= (\w+)_[0-9a-f]{12}\(", kernel.source))


def leaves(target, *shapes):
    return [torch.randn(shape).to(target.device).requires_grad_() for shape in shapes]


@pytest.mark.quick
def test_a_scalar_function_is_one_launch_each_way(target):
    module, [x] = target.load(SOURCE), leaves(target, (999,))
    with counting() as forward:
        y = target.run(lambda x: module.f(x * 2 + 1).relu(), x)
    with counting() as backward:
        [gradient] = torch.autograd.grad(y, x, torch.ones_like(y))
    expected = ((x * 2 + 1) * (x * 2 + 1).sin()).relu()
    assert_same([y, gradient], [expected, *torch.autograd.grad(expected.sum(), x)])
    assert forward["launches"] == backward["launches"] == 1


@pytest.mark.dealt
@pytest.mark.quick
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("light", [(40000, 3), (3,)], ids=["each", "shared"])
def test_a_shading_loss_stores_nothing_but_its_sums(target, light, dynamic):
    def loss(shade, n, l, r, wanted):  # noqa: E741
        return (shade(F.normalize(n, dim=-1), l, r.sigmoid()) - wanted).square().mean()

    inputs = [*leaves(target, (40000, 3), light, (40000,)), torch.rand(40000, 3).to(target.device)]
    saved = []
    with (
        target.proving() as report,
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        result = target.compile(loss, dynamic=dynamic)(target.load(SOURCE).shade, *inputs)
        gradients = torch.autograd.grad(result * 40000, inputs[:3])
    expected = loss(shade, *inputs)
    wanted = torch.autograd.grad(expected * 40000, inputs[:3])
    assert_same([result, *gradients], [expected, *wanted])
    assert [*map(calls, report.kernels)] == [["shade"], ["shade", "shade_backward"]]
    assert {each.data_ptr() for each in saved} == {each.data_ptr() for each in inputs}
    assert set(re.findall(r"Output<\w+> (out\d+)", report.kernels[0].source)) == {"out0"}


def test_results_of_different_shapes_share_a_call(target):
    module = target.load(SOURCE)

    def fn(outer, v):
        matrix, trace = outer(v * 2)
        return matrix + trace[..., None, None], trace.sqrt()

    def twin(v):
        return v[..., None] * v[..., None, :], v.square().sum(-1)

    inputs = leaves(target, (5, 7, 2))
    with target.proving() as report:
        actual = outcome(lambda v: target.compile(fn)(module.outer, v), target.copy(inputs))
    assert_same(actual, outcome(lambda v: fn(twin, v), target.copy(inputs)))
    assert calls(report.graphs[0].kernels[0]) == ["outer"] and len(report.graphs[0].kernels) == 1


def test_a_warm_graph_cache_needs_only_the_loaded_module(target):
    module, [x] = target.load(SOURCE), leaves(target, (5, 3))
    with fresh_cache():
        for hits in (0, 1):
            torch.compiler.reset()
            torch._dynamo.utils.counters.clear()
            with torch.no_grad():
                assert_same(target.run(lambda x: module.shade(x, x, 2) + 1, x), shade(x, x, 2) + 1)
            assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == hits


# Each keeps the shape (6, 12, 3).
AROUND = [
    lambda x: x,
    lambda x: x.tanh() * 2,
    lambda x: x.flip(-1),
    lambda x: x.roll(1, 0),
    lambda x: x.softmax(-1),
    lambda x: x.softmax(1),
    lambda x: x - x.mean(),
    lambda x: x - x.mean((0, 1)),
    lambda x: x * x.amax((1, 2), keepdim=True),
    lambda x: F.layer_norm(x, (12, 3)),
    lambda x: x.cumsum(1) / 12,
    lambda x: x.permute(2, 0, 1).reshape(6, 12, 3),
    lambda x: torch.cat([x[..., 1:], x[..., :1].cos()], -1),
    lambda x: x.clone().mul_(x[:, :1].detach()),
]
ENDINGS = [
    lambda x: x,
    lambda x: x.sum(),
    lambda x: (x.sum(0), x.sum((0, 1))),
    lambda x: (x[..., 1], x.flatten(1).argmax(1)),
    lambda x: x.reshape(18, 12).sum(1),
    lambda x: x.var((1, 2)),
]


@pytest.mark.dealt
def test_drawn_neighbours(target, pytestconfig):
    wide = target.load(SOURCE.splitlines()[2].replace("float", "double"))

    @settings(max_examples=8 if pytestconfig.getoption("--sweep") else 5)
    @given(st.lists(st.sampled_from(AROUND), min_size=3, max_size=3), st.sampled_from(ENDINGS))
    def check(around, ending):
        def fn(shade, x, r):
            return ending(around[2](shade(around[1](shade(around[0](x), x[0], r)), x, 0.5)))

        torch.compiler.reset()
        inputs = [
            each.detach().double().mul(0.5).requires_grad_()
            for each in leaves(target, (6, 12, 3), (12,))
        ]
        expected = outcome(lambda *args: fn(shade, *args), target.copy(inputs))
        with target.proving():
            compiled = target.compile(fn)
            assert_same(
                outcome(lambda *args: compiled(wide.shade, *args), target.copy(inputs)), expected
            )

    check()
