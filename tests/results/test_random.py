"""Random numbers: their distributions, their independence, and their seeds."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, present

SEEDS = ["randint", "inductor_seed"]


def draws(x):
    return torch.rand_like(x), torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, -2, 5)


def test_distributions(target):
    first, second, normal, integers = target.run(
        draws, torch.empty(500, 400, device=target.device), fallbacks=SEEDS
    )
    assert first.min() >= 0 and first.max() < 1
    assert (first.histc(10, 0, 1) / first.numel() - 0.1).abs().max() < 0.004
    assert (
        abs(normal.mean()) < 0.01
        and abs(normal.std() - 1) < 0.01
        and abs(normal.pow(4).mean() - 3) < 0.1
    )
    assert integers.unique().tolist() == [-2, -1, 0, 1, 2, 3, 4]
    for a, b in [
        (first, second),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
        (first, normal),
    ]:
        assert abs(torch.stack([a.flatten(), b.flatten()]).corrcoef()[0, 1]) < 0.01


@pytest.mark.quick
def test_manual_seed_decides_the_stream(target):
    fn, x = target.compile(draws), torch.empty(99, device=target.device)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        with target.proving(SEEDS):
            runs.append(torch.stack([*fn(x), *fn(x)]))
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    assert not torch.equal(runs[0][:4], runs[0][4:])


def test_targets_draw_the_same_numbers(graphics):
    results = []
    for each in (graphics, present(graphics.device)):
        torch.manual_seed(5)
        results.append(
            each.run(torch.rand_like, torch.empty(64, 40, device=each.device), fallbacks=SEEDS)
        )
    assert torch.equal(*results)


def test_dropout_masks_its_gradient_alike(target):
    x = torch.ones(200, 104, device=target.device, requires_grad=True)
    with target.proving(SEEDS):
        y = target.compile(lambda x: F.dropout(x, 0.25))(x)
        y.sum().backward()
    assert torch.equal(x.grad, y) and abs((y == 0).float().mean() - 0.25) < 0.015


def test_fallback_random_draws_as_eager_does(target):
    def fn(p):
        return p.bernoulli() + F.dropout(p) + torch.rand_like(p)

    p = torch.rand(1000, device=target.device)
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        expected = fn(p)
    draws = ["bernoulli", "dropout", "rand"]
    assert_same(target.run(fn, p, fallback_random=True, fallbacks=draws), expected)


def test_fallback_random_draws_attentions_dropout_as_eager_does(target):
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5) + 1

    x = torch.randn(2, 2, 8, 8, device=target.device)
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        expected = fn(x)
    assert_same(target.run(fn, x, fallback_random=True, fallbacks=[""]), expected)
