"""The bounds that shaders/math/higher/ states. Eager, which is less exact, decides the edges."""

import functools
import math

import mpmath
import pytest
import torch
from support import INF, NAN, every_pair
from torch import special

pytestmark = pytest.mark.dealt
both_widths = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
EDGES = [NAN, INF, -INF, 0.0, -0.0, -1.0, -2.5, 0.5, 1.0, 3.0]


def relative(ulp):
    return lambda exact, *_: ulp * abs(exact)


def of_a_wave(exact, x):
    return 8 * max(abs(exact), abs(x) ** -0.5 if abs(x) > 0.5 else 0)


def of_airy(exact, x):
    height = abs(exact) if x > 0 else 0.57 * max(-x, 1) ** -0.25
    return (16 + 2 * abs(x) ** 1.5) * height


def of_a_tail(exact, *_):
    return exact and (32 + 8 * abs(math.log(exact))) * exact


@functools.cache
def bessel_k(order, x):
    return mpmath.besselk(order, x)


# For each function: its exact value, and how many times the machine epsilon its error may be.
OF_ONE = {
    "bessel_j0": (mpmath.j0, of_a_wave),
    "bessel_j1": (mpmath.j1, of_a_wave),
    "bessel_y0": (lambda x: mpmath.bessely(0, x), of_a_wave),
    "bessel_y1": (lambda x: mpmath.bessely(1, x), of_a_wave),
    "modified_bessel_k0": (lambda x: bessel_k(0, x), relative(8)),
    "modified_bessel_k1": (lambda x: bessel_k(1, x), relative(8)),
    "scaled_modified_bessel_k0": (lambda x: bessel_k(0, x) * mpmath.exp(x), relative(8)),
    "scaled_modified_bessel_k1": (lambda x: bessel_k(1, x) * mpmath.exp(x), relative(8)),
    "airy_ai": (mpmath.airyai, of_airy),
}


@pytest.fixture
def spread(request):
    """Draws float32 numbers from ranges, evenly in their logarithm. `--sweep` draws more."""
    count = 100 if request.config.getoption("--sweep") else 4

    def draw(*ranges):
        parts = [torch.empty(count).uniform_(*map(math.log, each)).exp() for each in ranges]
        return torch.cat(parts)

    return draw


def assert_bounded(name, actual, precise, bound, *args):
    limits = torch.finfo(actual.dtype)
    for got, *point in zip(actual.tolist(), *(each.tolist() for each in args), strict=True):
        with mpmath.workprec(64):
            exact = precise(*point)
        if abs(exact) > limits.max:
            assert got == math.copysign(INF, exact), (name, point)
        elif abs(exact) > limits.tiny / limits.eps:  # Vulkan may flush smaller steps to zero.
            share = abs(got - exact) / (limits.eps * bound(float(exact), *point))
            assert share <= 1, (name, point, got, exact)
        else:
            assert abs(got) <= 2 * limits.tiny / limits.eps, (name, point)


def evaluate(target, names, dtype, args, edges):
    """Yields each function's results at `args`, once those at `edges` have matched eager's."""

    def together(*args):
        return [getattr(special, name)(*args) for name in names]

    edges = [each.to(dtype) for each in edges]
    joined = [
        torch.cat([a.to(dtype), b]).to(target.device) for a, b in zip(args, edges, strict=True)
    ]
    results = target.run(together, *joined)
    for name, actual, expected in zip(names, results, together(*edges), strict=True):
        inside, outside = actual.cpu().split([len(args[0]), len(expected)])
        torch.testing.assert_close(outside, expected, rtol=1e-5, atol=1e-6, equal_nan=True)
        yield name, inside


@both_widths
def test_bessel_and_airy(target, dtype, spread):
    seams = torch.tensor([0.9999999, 1, 1.3199999, 1.32, 1.9999999, 2, 2.0999999, 2.1])
    x = torch.cat([seams, spread((1e-30, 0.1), (0.1, 2), (2, 8), (8, 800), (800, 1e30))])
    x = torch.cat([x, -x])
    for name, actual in evaluate(target, OF_ONE, dtype, [x], [torch.tensor(EDGES)]):
        defined = x.abs() < 1e4 if name == "airy_ai" else (x > 0) | ("_j" in name)
        assert name == "airy_ai" or actual[~defined].isnan().all()
        assert_bounded(name, actual[defined], *OF_ONE[name], x[defined])


def hurwitz(s, q):
    """mpmath's error is absolute, and it misses the poles if q is far below zero."""
    negative = sum(mpmath.mpf(q + k) ** -s for k in range(math.ceil(-q)))
    with mpmath.workprec(64 + int(s * math.log2(2 + abs(q)))):
        return negative + mpmath.zeta(s, q if q > 0 else q % 1)


def of_zeta(exact, s, q):
    return (8 + s) * (abs(exact) if q > 0 else float(hurwitz(s, q % 1) + hurwitz(s, -q % 1)))


@both_widths
def test_zeta(target, dtype, spread):
    s = 1 + spread((1e-6, 1), (0.1, 4), (1, 12), (4, 40), (1, 9), (1, 9))
    q = spread((1e-3, 1e3), (1e3, 1e20), (0.1, 10), (1, 100), (1e-3, 3), (3, 300))
    s, q = torch.cat([s, s.ceil()[len(s) * 2 // 3 :]]), torch.cat([q, -q[len(q) * 2 // 3 :]])
    edges = every_pair([NAN, -INF, 0.0, 0.5, 1.0, 2.0, 2.5, 3.0], [NAN, 0.0, -1.0, -2.25, 1.0])
    ((name, actual),) = evaluate(target, ["zeta"], dtype, [s, q], edges)
    assert_bounded(name, actual, hurwitz, of_zeta, s, q)


def incomplete_gamma(a, x, upper):
    if x > a and not upper:
        return 1 - incomplete_gamma(a, x, True)
    with mpmath.workprec(192):
        if x > a:
            return mpmath.gammainc(a, x, regularized=True)
        a, x = mpmath.mpf(a), mpmath.mpf(x)
        lower = x**a / mpmath.exp(x) / mpmath.gamma(a + 1) * mpmath.hyp1f1(1, a + 1, x)
        return 1 - lower if upper else lower


@both_widths
def test_incomplete_gammas(target, dtype, spread):
    small = spread((1e-20, 0.01), (0.01, 1), (0.01, 1), (1, 12), (1, 12), (1, 12))
    by_small = spread((0.01, 3), (1e-20, 1), (0.5, 9), (0.01, 5), (5, 20), (20, 700))
    large = spread((12, 20), (12, 20), (12, 20), (20, 200), (200, 5000))
    ratios = spread((0.1, 0.5), (0.5, 2), (2, 4), (0.25, 3), (0.9, 1.1))
    a, x = torch.cat([small, large]), torch.cat([by_small, large * ratios])
    names = ["gammainc", "gammaincc"]
    for name, actual in evaluate(target, names, dtype, [a, x], every_pair(EDGES)):
        precise = functools.partial(incomplete_gamma, upper=name == "gammaincc")
        assert_bounded(name, actual, precise, of_a_tail, a, x)
