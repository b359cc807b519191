"""What crosses between torch's tensors and a graphics device, and what stays."""

import copy
import gc

import pytest
import torch
from support import assert_same, counting, whole
from torch import nn

FLOAT = 4


def moved(report):
    return [(each.bytes_to_device, each.bytes_from_device) for each in report.regions]


def chain(x, length=100):
    for _ in range(length):
        x = (x - x.mean(1, keepdim=True)).t().tanh() * 1.1
    return x


@pytest.mark.quick
def test_many_kernels_are_one_submit_that_copies_only_the_ends(graphics):
    x, compiled = torch.randn(16, 16, device=graphics.device), graphics.compile(chain)
    report = graphics.check(chain, x, compiled=compiled)
    assert report.regions[0].kernels >= 50 and moved(report) == [(x.nbytes, x.nbytes)]
    assert report.graphs[0].heap_bytes <= 4 * x.nbytes
    with counting() as counted:
        compiled(x)
    assert (counted["submits"], counted["bytes_to_device"], counted["bytes_from_device"]) == (
        1,
        x.nbytes,
        x.nbytes,
    )


def test_independent_branches_share_their_regions(graphics):
    def fn(x, w):
        return [((x + n).sin() @ w).cumsum(1) for n in range(3)]

    report = graphics.check(fn, torch.randn(9, 20), torch.randn(20, 20), fallbacks=["mm"])
    assert len(report.regions) <= 2


def test_only_the_part_that_is_read_is_copied(graphics):
    report = graphics.check(lambda x: x[500:502] * 2, torch.randn(1000, 64))
    assert moved(report) == [(128 * FLOAT, 128 * FLOAT)]


def test_a_broadcast_input_is_copied_once(graphics):
    report = graphics.check(lambda x: x.sum(0), whole(64).expand(500, 64))
    assert moved(report) == [(64 * FLOAT, 64 * FLOAT)]


def test_an_input_that_is_overwritten_is_not_copied_in(graphics):
    report = graphics.check(
        lambda out, x: out.copy_(x[:, None] + x), torch.randn(64, 64), torch.randn(64)
    )
    assert moved(report) == [(64 * FLOAT, 64 * 64 * FLOAT)]


def test_aten_works_in_the_devices_memory_where_it_can(graphics):
    def fn(x):
        return torch.linalg.matrix_exp(x.sin() / 9).cos()

    x = torch.randn(16, 16)
    report = graphics.check(fn, x, fallbacks=["matrix_exp"])
    assert moved(report) == [
        (x.nbytes, 0 if graphics.runtime.description.shares_memory else x.nbytes),
        (x.nbytes, x.nbytes),
    ]


def test_results_outlive_later_calls(graphics):
    fn = graphics.compile(lambda x: (x.cumsum(0) * 2).t() + 1)
    inputs = [whole(20, 30).to(graphics.device) for _ in range(4)]
    assert_same([fn(x) for x in inputs], [(x.cumsum(0) * 2).t() + 1 for x in inputs])


class Scaled(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64, device=device))
        self.norm = nn.BatchNorm1d(64, affine=False, device=device).eval()

    def forward(self, x):
        return self.norm(x * self.weight).sum(0)


def calls_eagerly_alike(model, compiled, x):
    """Returns the bytes that the call copied to the device."""
    with torch.no_grad(), counting() as counted:
        assert_same(compiled(x), model(x))
    assert counted["launches"]
    return counted["bytes_to_device"]


def test_by_default_no_change_is_missed(graphics):
    model, x = Scaled(graphics.device), torch.randn(64, device=graphics.device)
    compiled = graphics.compile(model)
    for _ in range(2):
        assert calls_eagerly_alike(model, compiled, x) > model.weight.nbytes
        model.weight.data.mul_(2)


def step_fused(model):
    model.weight.grad = torch.ones_like(model.weight)
    torch.optim.AdamW(model.parameters(), lr=0.5, fused=True).step()


def replace_data_twice(model):
    for _ in range(2):
        model.weight.data = torch.randn_like(model.weight)


def write_and_tell(model):
    model.weight.data.mul_(2)
    torch.autograd.graph.increment_version(model.weight)


CHANGES = {
    "increment_version": write_and_tell,
    "in place": lambda model: model.weight.detach().mul_(2),
    "load_state_dict": lambda model: model.load_state_dict(Scaled("cpu").state_dict()),
    "new data": replace_data_twice,
    "new parameter": lambda model: setattr(model, "weight", nn.Parameter(-model.weight.detach())),
    "fused optimizer": step_fused,
}


@pytest.mark.parametrize("change", CHANGES)
def test_resident_weights_stay_until_they_change(graphics, change):
    model, x = Scaled(graphics.device), torch.randn(64, device=graphics.device)
    compiled = graphics.compile(model, resident_weights=True)
    for _ in range(2):
        assert calls_eagerly_alike(model, compiled, x) > model.weight.nbytes
        assert calls_eagerly_alike(model, compiled, x) < model.weight.nbytes
        CHANGES[change](model)


def test_resident_weights_see_new_batch_statistics(graphics):
    model, x = Scaled(graphics.device), torch.randn(64, device=graphics.device)
    compiled = graphics.compile(model, resident_weights=True)
    calls_eagerly_alike(model, compiled, x)
    model.norm.train()(torch.randn(9, 64, device=graphics.device) + 5)
    assert calls_eagerly_alike(model.eval(), compiled, x) < model.weight.nbytes


@torch.inference_mode()
def test_inference_tensors_are_never_resident(graphics):
    model, x = Scaled(graphics.device), torch.randn(64, device=graphics.device)
    compiled = graphics.compile(model, resident_weights=True)
    for _ in range(2):
        assert calls_eagerly_alike(model, compiled, x) > model.weight.nbytes
        model.weight.mul_(2)


def saves_its_softmax(x):
    return x.softmax(1).cumsum(1).sin().sum()


def leaf(graphics):
    return torch.randn(64, 64, device=graphics.device, requires_grad=True)


def gradient(x):
    return torch.autograd.grad(saves_its_softmax(x), x)


@pytest.mark.quick
def test_what_only_the_backward_reads_stays_on_the_device(graphics):
    x = leaf(graphics)
    forward, backward = moved(graphics.check(saves_its_softmax, x))
    assert forward == (x.nbytes, FLOAT) and backward[0] <= x.nbytes + FLOAT


def test_two_forwards_before_their_backwards_and_a_retained_graph(graphics):
    fn, first, second = graphics.compile(saves_its_softmax), leaf(graphics), leaf(graphics)
    with torch._functorch.config.patch(donated_buffer=False):
        losses = fn(first), fn(second)
        for loss, x in [*zip(losses, (first, second), strict=True)] * 2:
            assert_same(torch.autograd.grad(loss, x, retain_graph=True), gradient(x))


def test_a_dropped_forward_frees_what_it_saved(graphics):
    fn, x = graphics.compile(saves_its_softmax), leaf(graphics)
    heaps = graphics.runtime.heaps
    gc.collect()
    graphics.runtime.trim()
    before = heaps.reserved
    loss = fn(x)
    graphics.runtime.trim()
    assert heaps.reserved > before
    del loss
    graphics.runtime.trim()
    assert heaps.reserved == before


def test_saved_tensor_hooks_get_real_content(graphics):
    fn, x = graphics.compile(saves_its_softmax), leaf(graphics)
    with torch.autograd.graph.saved_tensors_hooks(copy.deepcopy, lambda saved: saved):
        loss = fn(x)
    assert_same(torch.autograd.grad(loss, x), gradient(x))
    with torch.autograd.graph.save_on_cpu(pin_memory=graphics.device == "cuda"):
        loss = fn(x)
    assert_same(torch.autograd.grad(loss, x), gradient(x))


def test_a_saved_tensor_that_the_backward_gives_to_aten(graphics):
    def fn(x):
        return x.cumsum(1).softmax(0).cumprod(1).cumsum(0)

    graphics.check(fn, torch.randn(6, 6, requires_grad=True), fallbacks=["aten."])
    report = graphics.check(
        lambda x: torch.pdist(x.cumsum(0).exp(), 3),
        torch.rand(3, 3, requires_grad=True),
        fallbacks=["pdist"],
    )
    assert any("pdist_backward" in each.op for each in report.fallbacks)


def test_compiled_autograd_gets_real_content(graphics, monkeypatch):
    from slang_inductor.runtime.planned import residency

    monkeypatch.setattr(residency, "_may_save", True)
    x = leaf(graphics)
    loss = graphics.compile(saves_its_softmax)(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_same((x.grad,), gradient(x))
