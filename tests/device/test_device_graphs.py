"""Compiled graphs on the slang device, and the tools that watch them."""

import pytest
import torch
import torch.nn.functional as F
from on_device import bus_bytes, check, compiled, staying_on_the_device, to_cpu
from support import DEVICE_TARGET, assert_same, counting, whole

import slang_inductor as si
from slang_inductor.testing import twins


def block(x, weight):
    heads = F.linear(x, weight).unflatten(-1, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).softmax(-1)


@pytest.mark.quick
def test_a_graph_and_its_backward_match_the_cpu():
    arguments = (torch.randn(shape, requires_grad=True) for shape in ((2, 6, 8), (16, 8)))
    check(block, *arguments, ours=compiled(block))


def test_a_chain_of_narrow_layers_is_one_kernel(device):
    def network(x, first, second):
        return (x @ first).relu() @ second

    arguments = whole(4300, 16), whole(16, 16), whole(16, 16)
    check(network, *arguments, ours=compiled(network))
    [kernel] = si.explain(compiled(network), *(x.to(device) for x in arguments)).kernels
    assert "import layers;" in kernel.source


def test_a_call_copies_nothing_and_does_not_wait(device, monkeypatch):
    step = compiled(lambda x, total: total.add_(x.sum(0)).exp())
    x, total = torch.ones(3, 5, device=device), torch.zeros(5, device=device)
    address = total.data_ptr()
    step(x, total).cpu()
    with staying_on_the_device() as counted:
        result = step(x, total)
    assert not bus_bytes(counted) and not counted["submits"]
    assert total.data_ptr() == address and total.tolist() == [6] * 5 and result.device == device


def test_a_cpu_scalar_that_the_graph_computes_is_passed_by_value(cpu, device):
    scaled = compiled(lambda x, number: x * (number + 1))
    with staying_on_the_device():
        assert scaled(torch.ones(2, device=device), torch.tensor(2.0)).tolist() == [3, 3]
    [kernel] = (
        each
        for each in si.explain(scaled, torch.ones(2, device=device), torch.tensor(2.0)).kernels
        if each.target == DEVICE_TARGET
    )
    assert "scalar0" in kernel.source


def test_an_op_that_has_no_kernel_runs_on_the_cpu_within_a_graph(device):
    x = torch.randn(3, 40)
    with counting() as counted:
        actual = compiled(lambda x: x.kthvalue(2)[0] * 2)(x.to(device))
    assert_same(actual.cpu(), x.kthvalue(2)[0] * 2)
    assert counted["cpu_fallbacks"] == counted["launches"] == 1


def test_eager_ops_after_a_graph_break_are_not_compiled(device):
    def broken(x):
        x = x * 2
        return x + x.nonzero().shape[0] + x.item()

    assert torch.compile(broken, backend="slang")(torch.ones(1, device=device)).item() == 5


def test_dropout_follows_the_seed(device):
    drop, x = compiled(lambda x: F.dropout(x, 0.5)), torch.ones(500, device=device)
    with staying_on_the_device():
        torch.manual_seed(1)
        first, second = drop(x), drop(x)
        torch.manual_seed(1)
        assert torch.equal(drop(x), first) and not torch.equal(first, second)


def test_a_compiled_optimizer_gathers_its_kernels(cpu, device):
    def update(parameters, gradients):
        torch._foreach_add_(parameters, gradients, alpha=-0.5)

    tensors = [[torch.randn(size) for size in (3, 700, 64, 9, 2100)] for _ in range(2)]
    check(update, *tensors, ours=compiled(update))


def test_autocast_within_a_graph(device):
    layer, x = torch.nn.Linear(8, 8).to(device), torch.randn(4, 8).to(device)
    with torch.autocast("slang", torch.bfloat16), staying_on_the_device():
        actual, expected = compiled(layer)(x), layer(x)
    assert actual.dtype is torch.bfloat16
    assert_same(to_cpu(actual), to_cpu(expected))


def test_a_growing_length_records_and_compiles_nothing(device, monkeypatch):
    from slang_inductor.runtime.streamed.device import current

    step = compiled(lambda cache, x: (grown := torch.cat([cache, x]), grown.sum(0)), dynamic=True)
    x, cache = torch.ones(1, 4, device=device), torch.ones(33, 4, device=device)
    for _ in range(8):
        cache, total = step(cache, x)
        total.cpu()
    monkeypatch.delattr(type(current().planned.queue), "record_dispatches")
    with staying_on_the_device() as counted:
        for length in range(42, 60):
            cache, total = step(cache, x)
            assert total.tolist() == [length] * 4
    assert not counted["kernels_compiled"]


SOURCE = """
[Differentiable] float cube(float x) { return x * x * x; }

[CUDAKernel] [AutoPyBindCUDA]
void twice(TensorView<float> x, TensorView<float> y)
{
    let at = cudaThreadIdx().x;
    y[at] = 2 * x[at];
}
"""


@pytest.mark.quick
def test_users_slang_runs_fuses_and_differentiates(device):
    module, x = si.load_source(SOURCE), torch.randn(6, requires_grad=True)
    check(lambda x: x**3 + 1, x, ours=lambda x: module.cube(x) + 1)
    check(lambda x: x**3 + 1, x, ours=compiled(lambda x: module.cube(x) + 1))
    ones, result = torch.ones(4, device=device), torch.zeros(4, device=device)
    with staying_on_the_device() as counted:
        module.twice(x=ones, y=result).launchRaw(blockSize=(4, 1, 1), gridSize=(1, 1, 1))
    assert not bus_bytes(counted) and result.tolist() == [2] * 4


def test_explain_autotune_and_snapshots(device, tmp_path, monkeypatch):
    monkeypatch.setenv("SLANG_INDUCTOR_TUNING_FILE", str(tmp_path / "tuning.json"))
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Dropout()).to(device)
    x = torch.randn(64, 32, device=device)
    kernels = si.explain(model, x).kernels
    assert kernels and all(each.target == DEVICE_TARGET and each.seconds > 0 for each in kernels)
    state = torch.slang.get_rng_state()
    with counting() as counted:
        si.autotune(model, x)
    assert counted["tuning_trials"] and torch.equal(torch.slang.get_rng_state(), state)
    report, difference = twins.run(model.eval(), (x,), {}, None, None, None)
    assert report.kernels and difference is None


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"backend": "slang", "options": {"target": "cpu"}}, "cpu target does not fit"),
        ({"backend": "slang", "options": {"target": "cuda"}}, "cuda target does not fit"),
        ({"backend": "inductor"}, 'Pass backend="slang"'),
    ],
)
def test_another_target_or_backend_is_refused(device, how, message):
    x = torch.ones(3, device=device)
    compiled(lambda x: x + 1)(x)
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x * 3, **how)(x)


def test_cpu_tensors_on_vulkan_work_beside_it(device):
    from support import TARGETS

    x = torch.ones(3, device=device) + 1
    TARGETS["vulkan"].check(lambda x: x.sin() * 2, torch.randn(5, requires_grad=True))
    assert x.tolist() == [2] * 3
