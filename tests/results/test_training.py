"""Whole modules, and what users train them with."""

import copy
import threading

import pytest
import torch
from support import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

LIBRARY_OPS = ["mm", "convolution", "attention"]


def mlp():
    return nn.Sequential(
        nn.Linear(12, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 12), nn.Tanh()
    )


def convolutional():
    layers = (
        nn.Conv2d(3, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 4, 1),
        nn.AdaptiveAvgPool2d(1),
    )
    return nn.Sequential(*layers)


def transformer():
    return nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)


def train(model, call, x, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (call(x) - 0.5).square().mean().backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.dealt
@pytest.mark.quick
@pytest.mark.parametrize(
    ("build", "shape"), [(mlp, (9, 12)), (convolutional, (4, 3, 9, 9)), (transformer, (3, 7, 16))]
)
def test_training_follows_eager(target, build, shape):
    model, x = build().to(target.device), torch.randn(shape, device=target.device)
    twin = copy.deepcopy(model)
    with target.proving(LIBRARY_OPS) as report:
        trained = train(model, target.compile(model), x)
    assert [graph.kind for graph in report.graphs if graph.kernels] == ["forward", "backward"]
    assert_same(trained, train(twin, twin, x))


def test_compiled_and_eager_layers_alternate(target):
    model = nn.Sequential(nn.Linear(6, 6), nn.Sigmoid(), nn.SiLU(), nn.Tanh(), nn.Softmax(1)).to(
        target.device
    )
    twin, x = copy.deepcopy(model), torch.randn(5, 6, device=target.device)
    layers = [
        target.compile(lambda x, f=f: f(x)) if n in (2, 4) else f for n, f in enumerate(model)
    ]

    def call(x):
        for layer in layers:
            x = layer(x)
        return x

    with target.proving():
        assert_same(train(model, call, x), train(twin, twin, x))


@pytest.mark.quick
def test_graph_breaks(target):
    def fn(x):
        y = x.sin() * 2
        return y.exp() if y.sum() > 0 else y.cos()

    report = target.check(fn, torch.rand(40, requires_grad=True), fullgraph=False)
    assert len(report.graph_breaks) == 1 and len(report.graphs) == 4


def test_an_unused_result_and_an_unused_input(target):
    x, y = (torch.randn(8, device=target.device, requires_grad=True) for _ in range(2))
    with target.proving():
        first, _ = target.compile(lambda x, y: (x.sin(), x.exp() * y.detach()))(x, y)
        first.sum().backward()
    assert y.grad is None
    assert_same(x.grad, x.detach().cos())


def test_a_backward_is_first_compiled_on_another_thread(target):
    x = torch.randn(31, device=target.device, requires_grad=True)
    with target.proving() as report:
        thread = threading.Thread(target=target.compile(lambda x: x.cos().sum())(x).backward)
        thread.start()
        thread.join()
    assert report.graphs[-1].kind == "backward" and report.graphs[-1].kernels
    assert_same(x.grad, -x.detach().sin())


def test_autocast(target):
    def fn(x, weight):
        with torch.autocast(target.device, torch.bfloat16):
            return (x @ weight).relu().float().sum(1)

    args = (torch.randint(-2, 3, (16, 16)).float().requires_grad_() for _ in range(2))
    target.check(fn, *args, fallbacks=LIBRARY_OPS)


@pytest.mark.dealt
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "around"])
def test_activation_checkpointing(target, inside):
    def block(x):
        return (x.softmax(1) * 3).sin().cumsum(1).tanh()

    def checkpointed(fn):
        return lambda x: checkpoint(fn, x, use_reentrant=False) * 2

    compiled = (
        target.compile(checkpointed(block)) if inside else checkpointed(target.compile(block))
    )
    target.check(checkpointed(block), torch.randn(7, 30, requires_grad=True), compiled=compiled)


def test_inference_mode_and_then_not(target):
    model, x = mlp().to(target.device), torch.randn(4, 12, device=target.device)
    compiled = target.compile(model)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode(), target.proving(LIBRARY_OPS):
            assert_same(compiled(x), model(x))


@pytest.mark.dealt
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_compiled_optimizer(target, kind):
    def trained(wrap):
        torch.manual_seed(0)
        model = mlp().to(target.device)
        optimizer = kind(model.parameters(), lr=0.01, foreach=True)
        step = wrap(lambda: optimizer.step())
        for _ in range(3):
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            step()
        return model.state_dict()

    with target.proving():
        actual = trained(lambda fn: target.compile(fn, fullgraph=False))
    assert_same(actual, trained(lambda fn: fn))


@torch.library.custom_op("slang_tests::triple", mutates_args=["seen"])
def triple(x: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    seen.add_(x)
    return x * 3


triple.register_fake(lambda x, seen: torch.empty_like(x))


def test_a_custom_op_between_kernels(target):
    def fn(x):
        seen = x.cos()
        return triple(x + 1, seen).sin() + seen

    report = target.check(fn, torch.randn(19), fallbacks=["triple"])
    assert [each.reason for each in report.fallbacks] == ["a custom op is opaque"]
