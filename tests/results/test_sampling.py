"""`multinomial` in kernels, and a mixture of experts as one region."""

import pytest
import torch
from support import INF, NAN, assert_same, outcome, run_python, whole

DRAWS = ["seeds", "randint"]
WEIGHTS = torch.tensor([0.0, 1.0, 0.0, 3.0, 4.0, 0.0])


def shares(chosen):
    return chosen.cpu().flatten().bincount(minlength=len(WEIGHTS)) / chosen.numel()


@pytest.mark.quick
def test_samples_follow_their_weights(gpu):
    def fn(rows):
        return rows.multinomial(1), rows.multinomial(3), rows[0].multinomial(20_000, True)

    one, three, many = gpu.run(fn, WEIGHTS.repeat(20_000, 1).to(gpu.device), fallbacks=DRAWS)
    for chosen in (one, three[:, 0], many):
        torch.testing.assert_close(shares(chosen), WEIGHTS / 8, rtol=0.06, atol=0)
    assert three.sort().values.unique(dim=0).tolist() == [[1, 3, 4]]
    after_the_heaviest = shares(three[three[:, 0] == 4, 1])
    torch.testing.assert_close(after_the_heaviest[[1, 3]], WEIGHTS[[1, 3]] / 4, rtol=0.06, atol=0)


def test_samples_of_a_long_row_and_a_scattered_mask(gpu):
    def fn(weights, places):
        allowed = torch.ones_like(weights, dtype=torch.bool).scatter(0, places, places != 700)
        return (weights * allowed).expand(200, -1).multinomial(1)

    # Two share a block, and one lies in the last, which is short.
    places, weights = torch.tensor([3, 200, 700, 20_000]), torch.zeros(20_001)
    weights[places] = torch.tensor([1.0, 3.0, 9.0, 4.0])
    compiled = gpu.compile(fn)
    with gpu.proving(DRAWS):
        chosen = compiled(*gpu.copy([weights, places])).cpu()
    counts = (chosen == places).sum(0).tolist()
    assert (
        counts == pytest.approx([25, 75, 0, 100], abs=20) and sum(counts) == 200 and not counts[2]
    )
    for factor, problem in ((0, "all zero"), (-1, "negative")) if gpu.device == "cpu" else ():
        with pytest.raises(RuntimeError, match=problem):
            compiled(weights * factor, places)


def sample(weights):
    return weights.multinomial(1)


def test_bad_probabilities_are_named(gpu):
    if gpu.name == "cuda":
        script = """
            import torch, test_sampling
            torch.compile(test_sampling.sample, backend="slang")(-torch.ones(9, device="cuda"))
            torch.cuda.synchronize()
        """
        assert "has a negative element" in run_python("-c", script, succeeds=False)
        return
    compiled, good = gpu.compile(sample), torch.eye(2, device=gpu.device)
    for first, problem in ((NAN, "a NaN"), (INF, "an infinity"), (-1, "negative"), (0, "all zero")):
        with pytest.raises(RuntimeError, match=problem):
            compiled(torch.tensor([[1.0, 2.0], [first, 0.0]], device=gpu.device)).cpu()
            compiled(good)  # With CUDA tensors, a failure is reported by the next call.
    assert compiled(good).tolist() == [[0], [1]]
    with pytest.raises(RuntimeError, match="no more samples than categories"):
        gpu.compile(lambda x: x.multinomial(3))(good)


def test_eagers_draws_are_kept_on_request(graphics):
    weights, found = torch.rand(50, 9, device=graphics.device), []
    for fn in (sample, graphics.compile(sample, fallback_random=True)):
        torch.manual_seed(1)
        found.append(fn(weights))
    assert_same(*found)


def test_histograms(graphics):
    def fn(x):
        return x.histc(7, -1, 2), x.nan_to_num(0, 1, 2).histc(300)

    x = torch.cat([torch.randn(5000), torch.tensor([NAN, INF, -1.0, 2.0])])
    expected = fn(x)
    assert_same([each.cpu() for each in graphics.run(fn, x.to(graphics.device))], [*expected])


def mixture(x, scores, weights):
    gates, experts = scores.topk(2)
    ordered, order = experts.flatten().sort(stable=True)
    count = weights.size(0)
    offsets = ordered.float().histc(count, 0, count - 1).cumsum(0, dtype=torch.int32)
    results = torch._grouped_mm(x[order // 2], weights.mT, offsets)
    return (results[order.argsort()].unflatten(0, (-1, 2)) * gates[..., None]).sum(1)


def dense_mixture(x, scores, weights):
    gates, experts = scores.topk(2)
    return torch.einsum("tk,teok,te->to", x, weights[experts], gates)


@pytest.mark.parametrize(("tokens", "trains"), [(40, True), (1, False)])
def test_a_mixture_of_experts_is_one_region(graphics, tokens, trains):
    scores = torch.rand(tokens, 4).argsort().sub(1).bfloat16()
    scores[:, 1] = -2  # An expert with no tokens.
    args = whole(tokens, 8).sign(), scores, whole(4, 16, 8).sign()
    args = [each.bfloat16().requires_grad_(trains) for each in args]
    with graphics.proving() as report:
        actual = outcome(graphics.compile(mixture), graphics.copy(args))
    expected = outcome(dense_mixture, graphics.copy(args))
    assert_same(actual, expected)
    assert [len(graph.regions) for graph in report.graphs] == [1] * (1 + trains)
