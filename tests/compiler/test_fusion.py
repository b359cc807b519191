"""Fusions beyond Inductor's own, reuse of inputs, and launches that are gathered."""

import pytest
import torch
import torch.nn.functional as F
from described import h100
from support import counting, whole

from slang_inductor import ahead_of_time
from slang_inductor.ir import DType, Scope


def backward_kernels(report):
    return [each for graph in report.graphs if graph.kind == "backward" for each in graph.kernels]


@pytest.mark.dealt
@pytest.mark.quick
@pytest.mark.parametrize("shape", [(300, 64), (64, 64), (3, 50, 1028)], ids=str)
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_a_norms_backward_is_one_pass(target, norm, shape):
    def fn(x, weight, bias):
        if norm == "rms":
            return F.rms_norm(x, weight.shape, weight)
        return F.layer_norm(x, weight.shape, weight, bias)

    args = (
        torch.randn(size, dtype=torch.float64, requires_grad=True)
        for size in (shape, shape[-1], shape[-1])
    )
    [kernel] = backward_kernels(target.check(fn, *args))
    assert "resident" in kernel.schedule


def test_a_bias_gradient_joins_the_kernel_that_makes_its_terms(target):
    args = torch.randn(4, 30, 96, requires_grad=True), torch.randn(96, requires_grad=True)
    assert len(backward_kernels(target.check(lambda x, bias: F.gelu(x + bias), *args))) == 1


def test_an_iteration_that_uses_each_value_thrice_is_one_kernel_each_way(cpu):
    def fn(z):
        for _ in range(16):
            z = z * z + z
        return z

    assert len(cpu.check(fn, (torch.rand(100) / 100).requires_grad_()).kernels) == 2


def test_a_backward_stores_no_float32_for_a_norms_activation(gpu):
    def fn(x, weight, bias):
        return F.silu(F.batch_norm(x, None, None, weight, bias, training=True))

    sizes = (8, 4, 20, 20), 4, 4
    args = [torch.randn(size, dtype=torch.float16, requires_grad=True) for size in sizes]
    gpu.check(fn, *args)
    _, backward = ahead_of_time.programs(fn, args, h100("cuda"))
    sums, rest = (entry.kernel for entry in backward.kernels)
    assert {each.scope for each in sums.effects} == {Scope.ROW}
    assert [each.dtype for each in rest.effects] == [DType.FLOAT16]


def test_rows_and_columns_with_a_changing_number_of_rows(target):
    def fn(x):
        return x - x.amax(1, keepdim=True), (x * x).sum(0).half()

    compiled = target.compile(fn, dynamic=None)
    for rows in (40, 9, 700):
        assert len(target.check(fn, whole(rows, 32), compiled=compiled).kernels) == 1


NOT_ONE_KERNEL = {
    "a row needs a column's sum": lambda x: (x - x.sum(0)).amax(1),
    "a column needs another row": lambda x: (
        (x - x.amax(1, keepdim=True)).cumsum(1).flip(0).t().sum(1)
    ),
    "the square is read transposed": lambda x: (
        (y := x - x.amax(1, keepdim=True)),
        (y.t() * x).sum(0),
    ),
    "an op lies between": lambda x: (x * x.sum(1).cumsum(0)[:, None]).sum(0),
    "the column is no sum": lambda x: (x.sum(1), x.amax(0)),
}


@pytest.mark.dealt
@pytest.mark.parametrize("case", NOT_ONE_KERNEL)
def test_what_cannot_be_fused_stays_right(target, case):
    target.check(NOT_ONE_KERNEL[case], whole(32, 32), exact=True)


def test_a_result_that_is_returned_and_repeated(target, monkeypatch):
    # Inductor tries to invert the index only on a GPU.
    monkeypatch.setattr("torch._inductor.scheduler.BaseSchedulerNode.is_cpu", lambda _: False)
    target.check(lambda x: ((y := x + 1), -torch.cat([y, y])), whole(5, 1), exact=True)


@pytest.fixture(params=["cpu", "cuda"])
def direct(request):
    return request.getfixturevalue(request.param)


def test_a_result_replaces_the_input_that_it_came_from(direct):
    def fn(x, w):
        product = x @ w
        return product.softmax(1) @ w, (x @ x).t() + 1, (kept := w @ w) * 2, kept

    report = direct.check(fn, torch.randn(24, 24), torch.randn(24, 24), fallbacks=["mm"])
    softmax = next(each for each in report.kernels if "softmax" in each.name)
    assert "Input<" not in softmax.source


@pytest.mark.quick
def test_an_optimizer_step_over_many_tensors_takes_few_launches(direct):
    def step(parameters, gradients, momenta, rate):
        torch._foreach_lerp_(momenta, gradients, 0.25)
        torch._foreach_sub_(parameters, torch._foreach_mul(momenta, rate))

    shapes = [(n % 7 + 2, 3 * n + 2) for n in range(70)]
    # Every third tensor starts off a 16-byte boundary.
    args = [
        [whole(a * b + 1)[n % 3 == 0 :][: a * b].view(a, b) for n, (a, b) in enumerate(shapes)]
        for _ in range(3)
    ]
    with counting() as counted:
        direct.check(step, *args, torch.tensor(0.5), exact=True)
    assert counted["launches"] <= 4


def test_gathered_launches_whose_stores_come_in_another_order_than_their_loads(direct):
    def step(firsts, seconds, thirds):
        for first, second, third in zip(firsts, seconds, thirds, strict=True):
            early, late = second * 2, third * 3
            third.copy_(late)
            first.add_(early + late)
            second.copy_(early - first)

    with counting() as counted:
        direct.check(step, *([whole(n + 2) for n in range(6)] for _ in range(3)), exact=True)
    assert counted["launches"] == 1


def test_a_sine_with_many_users_is_computed_once(cpu):
    def layers(x, angles):
        sines = angles.sin()
        for _ in range(8):
            x = (x * sines[None]).cumsum(0)
        return x

    report = cpu.check(layers, torch.randn(3, 16), torch.randn(16))
    assert sum("sin" in kernel.name for kernel in report.kernels) == 1
