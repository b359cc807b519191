"""`si.autotune` calls the user's model, and leaves no trace in it or in its inputs."""

import copy
import threading
from dataclasses import dataclass, field

import pytest
import torch
from support import NAN, assert_same, counting
from torch import nn
from wrapped import Doubled

import slang_inductor as si
from slang_inductor.tuning import variants


@pytest.fixture(autouse=True)
def _tunes_quickly(monkeypatch, tmp_path):
    monkeypatch.setenv("SLANG_INDUCTOR_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(variants, "candidates", lambda *_: [])


def tune(target, model, inputs, **options):
    with counting() as counted:
        si.autotune(model, inputs, options={"target": target.name, **options})
    assert counted["launches"]


class Running(nn.Module):
    """Changes its state in each way that a module can."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("last", torch.tensor([0.0, NAN, 0.0, 0.0]))
        self.register_buffer("first", None)
        self.history, self.steps = [], 0

    def forward(self, x):
        self.mean = self.mean * 0.9 + x * 0.1
        self.first = self.plain = x + 1
        self.last.copy_(x * self.weight)
        self.history.append(x * 2)
        self.steps += 1
        return (x - self.mean) * self.weight


@pytest.mark.parametrize("given", ["module", "method", "closure"])
def test_a_module_keeps_its_attributes(graphics, given):
    model = nn.Sequential(Running()).to(graphics.device)
    layer, before = model[0], copy.deepcopy(model.state_dict())
    tensors = dict(model.state_dict(keep_vars=True))
    fn = {"module": model, "method": layer.forward, "closure": lambda x: model(x)}[given]
    tune(graphics, fn, [torch.ones(4, device=graphics.device)])
    assert_same(dict(model.state_dict()), dict(before), exact=True)
    assert all(tensors[name] is each for name, each in model.state_dict(keep_vars=True).items())
    assert (layer.history, layer.steps, layer.first, layer.weight.grad) == ([], 0, None, None)
    assert not hasattr(layer, "plain") and not layer.last.requires_grad


def test_an_input_with_a_history_keeps_its_content_and_its_history(target):
    leaf = torch.ones(2, 4, device=target.device, requires_grad=True)
    given = leaf.exp()  # Its backward reads `given`, and checks its version.
    node = given.grad_fn
    cache = Cache(given)
    tune(target, lambda cache, row: cache.total.mul_(2).sin() + row, (cache, given[1]))
    assert cache.total is given and given.grad_fn is node and leaf.grad is None
    assert_same(given, leaf.exp(), exact=True)
    assert_same(torch.autograd.grad(given.sum(), leaf), (leaf.exp(),))


@dataclass
class Cache:
    total: torch.Tensor
    rows: list = field(default_factory=list)
    length: int = 0


def test_inputs_keep_their_shapes_their_signs_and_their_fields(graphics):
    def fn(turned, zeros, broadcast, wrapped, cache):
        zeros.neg_()
        wrapped.half_of.add_(1)
        cache.total = cache.total + broadcast.sum(0)
        cache.rows.append(turned * 2)
        cache.length += 1
        torch._dynamo.graph_break()
        turned.t_()

    def inputs():
        with torch.device(graphics.device):
            ones = torch.ones(3)
            turned = torch.arange(6.0).view(2, 3)
            return [turned, ones * 0, ones.expand(2, 3), Doubled(ones + 1), Cache(ones + 2)]

    def plain(turned, zeros, broadcast, wrapped, cache):
        return turned, zeros, broadcast, wrapped.half_of, vars(cache)

    tune(graphics, fn, given := inputs())
    assert_same(plain(*given), plain(*inputs()), exact=True)


def test_a_resident_weight_follows_the_restored_parameter(graphics):
    weight = nn.Parameter(torch.arange(4096.0, device=graphics.device))

    def read(x):
        return x * weight

    @torch.compiler.disable
    def write(amount):
        weight[1000] += amount  # One element, which only the version gives away.

    def write_and_read(x):
        write(1)
        return read(x)

    x, compiled = torch.ones_like(weight), graphics.compile(read, resident_weights=True)
    with torch.no_grad():
        compiled(x)
        tune(graphics, write_and_read, [x], resident_weights=True)
        assert weight[1000] == 1000
        write(-1)  # It now has the version that it had while it was tuned.
        assert_same(compiled(x), read(x), exact=True)


def test_a_lazy_module_is_left_ready(cpu):
    model = nn.Sequential(nn.LazyBatchNorm1d(), nn.Tanh())
    tune(cpu, model, [torch.randn(5, 3)])
    assert model(torch.randn(5, 3)).shape == (5, 3) and model[0].num_features == 3


def test_what_another_thread_writes_meanwhile_stays(cpu):
    theirs = {"count": torch.zeros(4)}
    increment = cpu.compile(lambda x: x.add_(1))
    other = threading.Thread(target=increment, args=[theirs["count"]])

    @torch.compiler.disable
    def let_it_run():
        other.start()
        other.join()

    def fn(x):
        let_it_run()
        return x + 1

    tune(cpu, fn, [torch.ones(4)])
    assert theirs["count"].tolist() == [1] * 4
