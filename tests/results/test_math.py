"""The maths library: eager's special values, and the error bounds that shaders/math/ states."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import mpmath
import numpy
import pytest
import torch

both_widths = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
both_halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "f16"])

# Points in each part of a sweep. The reference for float64 is mpmath, which is slow.
POINTS = {torch.float32: 20_000, torch.float64: 200}


@dataclass(frozen=True)
class Function:
    eager: Callable[..., torch.Tensor]
    precise: Callable[..., mpmath.mpf]
    ulp: int


def precise_erfcx(x):
    if x > 1e10:
        return 1 / (x * mpmath.sqrt(mpmath.pi))
    return mpmath.exp(x * x) * mpmath.erfc(x)


def precise_bessel_i(order, scaled=False):
    return lambda x: mpmath.besseli(order, x) * mpmath.exp(-abs(x) * scaled)


def precise_ndtri(p):
    with mpmath.workprec(1200):
        return mpmath.sqrt(2) * mpmath.erfinv(2 * p - 1)


UNARY = {
    "exponential": {
        "exp": Function(torch.exp, mpmath.exp, 2),
        "exp2": Function(torch.exp2, lambda x: 2**x, 2),
        "expm1": Function(torch.expm1, mpmath.expm1, 3),
        "sigmoid": Function(torch.sigmoid, mpmath.sigmoid, 4),
        "sinh": Function(torch.sinh, mpmath.sinh, 3),
        "cosh": Function(torch.cosh, mpmath.cosh, 3),
        "tanh": Function(torch.tanh, mpmath.tanh, 3),
    },
    "logarithm": {
        "log": Function(torch.log, mpmath.log, 2),
        "log2": Function(torch.log2, lambda x: mpmath.log(x, 2), 3),
        "log10": Function(torch.log10, mpmath.log10, 3),
        "log1p": Function(torch.log1p, mpmath.log1p, 2),
        "asinh": Function(torch.asinh, mpmath.asinh, 3),
        "acosh": Function(torch.acosh, mpmath.acosh, 4),
        "atanh": Function(torch.atanh, mpmath.atanh, 3),
        "sqrt": Function(torch.sqrt, mpmath.sqrt, 0),
        "rsqrt": Function(torch.rsqrt, lambda x: 1 / mpmath.sqrt(x), 2),
    },
    "trigonometry": {
        "sin": Function(torch.sin, mpmath.sin, 2),
        "cos": Function(torch.cos, mpmath.cos, 2),
        "tan": Function(torch.tan, mpmath.tan, 4),
        "asin": Function(torch.asin, mpmath.asin, 3),
        "acos": Function(torch.acos, mpmath.acos, 3),
        "atan": Function(torch.atan, mpmath.atan, 2),
    },
    "special": {
        "erf": Function(torch.erf, mpmath.erf, 3),
        "erfc": Function(torch.erfc, lambda x: mpmath.erfc(max(x, -10)), 5),
        "erfcx": Function(torch.special.erfcx, precise_erfcx, 4),
        "erfinv": Function(torch.erfinv, mpmath.erfinv, 5),
        "lgamma": Function(lambda x: x.abs().lgamma(), lambda x: mpmath.loggamma(abs(x)), 6),
        "ndtri": Function(torch.special.ndtri, precise_ndtri, 8),
    },
    "bessel": {
        "i0": Function(torch.i0, precise_bessel_i(0), 16),
        "i1": Function(torch.special.i1, precise_bessel_i(1), 16),
        "i0e": Function(torch.special.i0e, precise_bessel_i(0, scaled=True), 16),
        "i1e": Function(torch.special.i1e, precise_bessel_i(1, scaled=True), 16),
        "modified_i0": Function(torch.special.modified_bessel_i0, precise_bessel_i(0), 16),
        "modified_i1": Function(torch.special.modified_bessel_i1, precise_bessel_i(1), 16),
        "spherical_j0": Function(torch.special.spherical_bessel_j0, mpmath.sinc, 4),
    },
}

BINARY = {
    "pow": Function(torch.pow, mpmath.power, 4),
    "atan2": Function(torch.atan2, lambda y, x: mpmath.atan2(y, x), 3),
    "hypot": Function(torch.hypot, mpmath.hypot, 3),
}


def special_values(dtype):
    limits = torch.finfo(dtype)
    values = [0, 0.5, 1 - limits.eps / 2, 1, 1 + limits.eps, 1.5, 2, 2.5, 3, 6, 1000, 1e-20, 1e20]
    values += [1 / limits.eps - 0.5, 1 / limits.eps + 1, limits.tiny, limits.max, math.inf]
    # Where float32's exp, then sinh and cosh, are about to overflow.
    values += [88.72, 89.41]
    # The float32 and the float64 that lie closest to a multiple of pi / 2.
    values += [math.ldexp(16367173, 72), math.ldexp(6381956970095103, 797)]
    magnitudes = torch.tensor([*values, math.nan], dtype=torch.float64).to(dtype)
    return torch.cat([magnitudes, -magnitudes])


def sweep(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    limits = torch.finfo(dtype)

    def uniform(low, high):
        points = torch.empty(POINTS[dtype], dtype=torch.float64)
        return points.uniform_(low, high, generator=generator)

    def signs():
        return uniform(-1, 1).sign()

    parts = [
        uniform(0, 1),
        uniform(0, 4),
        uniform(0, 30),
        uniform(0, math.log(limits.max)),
        uniform(-30, 30).exp2(),
        uniform(math.log(limits.tiny), math.log(limits.max)).exp(),
        1 + signs() * uniform(math.log(limits.eps), 0).exp(),
        uniform(0, 30).exp2().round() * (math.pi / 2),
        uniform(0, 40).round() / 2,
    ]
    points = torch.cat([signs() * part for part in parts]).to(dtype)
    return points[torch.randperm(len(points), generator=generator)]


@functools.cache
def singles(dtype):
    return torch.cat([special_values(dtype), sweep(dtype, 0)])


@functools.cache
def pairs(dtype):
    special = torch.cartesian_prod(special_values(dtype), special_values(dtype))
    x, y = sweep(dtype, 1), sweep(dtype, 2)
    # Exponents that spread x ** y over the whole range, where errors in log(x) weigh most.
    spread = torch.linspace(-1, 1, len(x), dtype=dtype) * math.log(torch.finfo(dtype).max)
    exponents = (spread / x.abs().log()).nan_to_num(1, 1, 1)
    return torch.cat([special[:, 0], x, x.abs()]), torch.cat([special[:, 1], y, exponents])


@functools.cache
def correctly_rounded(function, *args):
    """Eager decides the special cases. Tensors hash by identity, so pass the cached ones."""
    result = function.eager(*(arg.double() for arg in args))
    if args[0].dtype == torch.float64:
        ordinary = torch.stack([each.isfinite() & (each != 0) for each in (result, *args)]).all(0)
        rows = torch.stack(args, dim=1)[ordinary].tolist()
        with mpmath.workprec(200):
            values = [float(function.precise(*map(mpmath.mpf, row))) for row in rows]
        result[ordinary] = torch.tensor(values, dtype=torch.float64)
    return result.to(args[0].dtype)


def evaluate(target, functions, *args):
    """Runs all the named functions as one graph."""

    def together(*args):
        return [function(*args) for function in functions.values()]

    results = target.run(together, *(arg.to(target.device) for arg in args))
    return {name: result.cpu() for name, result in zip(functions, results, strict=True)}


def is_subnormal(x, dtype=None):
    return (x != 0) & (x.abs() < torch.finfo(dtype or x.dtype).tiny)


def any_subnormal(*tensors):
    """Vulkan may flush these, so no bound covers them."""
    return torch.stack([is_subnormal(each) for each in tensors]).any(0)


def ulp_distance(actual, expected):
    """Infinite unless NaN, infinities and zeros, with their signs, are reproduced exactly."""
    integer = torch.int32 if actual.dtype == torch.float32 else torch.int64
    distance = (actual.abs().view(integer) - expected.abs().view(integer)).abs().double()
    special = (expected == 0) | ~expected.isfinite() | ~actual.isfinite()
    distance[(special & (actual != expected)) | (actual.signbit() != expected.signbit())] = math.inf
    distance[actual.isnan() & expected.isnan()] = 0
    return distance


def assert_none(wrong, name, actual, expected, *args):
    rows = torch.stack([each.double() for each in (*args, actual, expected)], dim=1)[wrong]
    assert not len(rows), f"{name}: {len(rows)} wrong; (*args, got, expected): {rows[:5].tolist()}"


def assert_within(ulp, name, actual, expected, *args):
    assert actual.dtype == expected.dtype
    if expected.is_floating_point():
        wrong = (ulp_distance(actual, expected) > ulp) & ~any_subnormal(expected, *args)
    else:
        wrong = (actual != expected) & ~any_subnormal(*args)
    assert_none(wrong, name, actual, expected, *args)


def assert_bounds_hold(target, functions, *args):
    results = evaluate(target, {name: each.eager for name, each in functions.items()}, *args)
    for name, function in functions.items():
        assert_within(function.ulp, name, results[name], correctly_rounded(function, *args), *args)


def assert_same_as_eager(target, functions, *args):
    for name, actual in evaluate(target, functions, *args).items():
        assert_within(0, name, actual, functions[name](*args), *args)


@both_widths
@pytest.mark.parametrize("family", UNARY)
def test_unary_bounds(target, dtype, family):
    assert_bounds_hold(target, UNARY[family], singles(dtype))


@both_widths
def test_binary_bounds(target, dtype):
    assert_bounds_hold(target, BINARY, *pairs(dtype))


@both_widths
def test_lgamma_of_negative_numbers(target, dtype):
    x = singles(dtype)
    actual = evaluate(target, {"lgamma": torch.lgamma}, x)["lgamma"]
    expected = correctly_rounded(Function(torch.lgamma, lambda x: mpmath.loggamma(x).real, 16), x)
    near_a_zero = (actual - expected).abs() <= 16 * torch.finfo(dtype).eps
    assert_within(16, "lgamma", torch.where(near_a_zero, expected, actual), expected, x)


@both_widths
def test_digamma(target, dtype):
    x = singles(dtype)
    actual = evaluate(target, {"digamma": torch.digamma}, x)["digamma"]
    expected = correctly_rounded(Function(torch.digamma, mpmath.digamma, 16), x)
    near_a_zero = (actual - expected).abs() <= 8 * torch.finfo(dtype).eps * (2 + x.abs()).log()
    assert_within(16, "digamma", torch.where(near_a_zero, expected, actual), expected, x)


@both_widths
def test_exact_unary(target, dtype):
    names = ["abs", "sign", "signbit", "isnan", "isinf", "floor", "ceil", "trunc", "round"]
    functions = {name: getattr(torch, name) for name in names}
    functions["mantissa"] = lambda x: torch.frexp(x)[0]
    functions["exponent"] = lambda x: torch.frexp(x)[1]
    assert_same_as_eager(target, functions, singles(dtype))


@both_widths
def test_exact_binary(target, dtype):
    functions = {name: getattr(torch, name) for name in ["div", "copysign", "nextafter"]}
    x, y = pairs(dtype)
    assert_same_as_eager(target, functions, x, y)


@both_widths
def test_minimum_and_maximum_propagate_nan(target, dtype):
    x, y = pairs(dtype)
    # Which of two zeros wins differs between eager's own kernels.
    keep = (x != 0) | (y != 0)
    assert_same_as_eager(target, {"min": torch.minimum, "max": torch.maximum}, x[keep], y[keep])


@both_widths
def test_remainders_are_exact_for_any_quotient(target, dtype):
    x, y = pairs(dtype)
    # A remainder by a tiny divisor may be subnormal on the way.
    keep = (y == 0) | ~(y.abs() < torch.finfo(dtype).tiny / torch.finfo(dtype).eps)
    x, y = x[keep], y[keep]
    functions = {"fmod": torch.fmod, "remainder": torch.remainder, "floor": torch.floor_divide}
    # Eager's vectorised fmod gives NaN where x / y overflows. Strided tensors take the scalar code.
    strided = torch.stack([x, y], dim=1).unbind(1)
    for name, actual in evaluate(target, functions, x, y).items():
        assert_within(0, name, actual, functions[name](*strided), x, y)


@both_widths
def test_ldexp(target, dtype):
    x = singles(dtype)
    span = 3 * math.frexp(torch.finfo(dtype).max)[1]
    n = torch.linspace(-span, span, len(x)).int()
    actual = evaluate(target, {"ldexp": torch.ldexp}, x, n)["ldexp"]
    with numpy.errstate(over="ignore"):
        expected = torch.from_numpy(numpy.ldexp(x.numpy(), n.numpy()))
    wrong = (ulp_distance(actual, expected) > 0) & ~any_subnormal(x, expected)
    assert_none(wrong, "ldexp", actual, expected, x, n)


@both_widths
def test_whole_powers_and_their_logarithms_are_exact(target, dtype):
    limits = torch.finfo(dtype)
    exponents = range(math.frexp(limits.tiny)[1] - 1, math.frexp(limits.max)[1])
    n = torch.tensor(exponents, dtype=dtype)
    powers = torch.tensor([math.ldexp(1, each) for each in exponents], dtype=dtype)
    functions = {"exp2": lambda n, _: n.exp2(), "log2": lambda _, powers: powers.log2()}
    results = evaluate(target, functions, n, powers)
    assert_within(0, "exp2", results["exp2"], powers, n)
    assert_within(0, "log2", results["log2"], n, powers)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def assert_rounds_from_nearby(name, actual, exact, slack, *args):
    """`actual` must be what some number within `slack` of `exact` rounds to."""
    slack = slack.nan_to_num(0, 0, 0)
    low, high = (exact - slack).to(actual.dtype), (exact + slack).to(actual.dtype)
    right = ((low <= actual) & (actual <= high)) | (actual.isnan() & exact.isnan())
    right &= (exact != 0) | (slack != 0) | (actual.signbit() == exact.signbit())
    for each in (exact, *args):
        right |= is_subnormal(each.double(), torch.float32)
    assert_none(~right, name, actual, exact, *args)


@both_halves
def test_quick_functions_for_every_16_bit_value(target, dtype):
    names = ["exp", "exp2", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "erf"]
    functions = {name: getattr(torch, name) for name in names}
    x = every_value(dtype)
    for name, actual in evaluate(target, functions, x).items():
        exact = functions[name](x.double())
        assert_rounds_from_nearby(name, actual, exact, 1e-5 * exact.abs(), x)


def test_quick_division(target):
    x, y = (each.bfloat16() for each in pairs(torch.float32))
    actual = evaluate(target, {"div": torch.div}, x, y)["div"]
    exact = x.double() / y.double()
    assert_rounds_from_nearby("div", actual, exact, 1e-5 * exact.abs(), x, y)


def test_quick_functions_saturate_accurately(target):
    """GELU's tail is 1 + erf(x) or 1 + tanh(x), in which all the leading digits cancel."""
    x = -torch.linspace(3, 10, 10_000)
    functions = {
        "erf": lambda x: (1 + x.erf()).bfloat16(),
        "tanh": lambda x: (1 + x.tanh()).bfloat16(),
    }
    for name, actual in evaluate(target, functions, x).items():
        exact = 1 + getattr(torch, name)(x.double())
        assert_rounds_from_nearby(name, actual, exact, torch.full_like(exact, 2e-7), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_orthogonal_polynomials(target, dtype):
    functions = [
        getattr(torch.special, name) for name in dir(torch.special) if "_polynomial_" in name
    ]
    points = torch.tensor([-3, -1, -0.7, 0, 0.3, 0.5, 1, 1.5], dtype=dtype)
    degrees = torch.tensor([-2, -0.5, 0, 1, 2.9, 5, 8, 9, 14], dtype=dtype)
    assert len(functions) == 12
    target.check(lambda x, n: [each(x[:, None], n) for each in functions], points, degrees)


@both_widths
def test_the_safe_paths_keep_the_bounds(altered, dtype):
    target = altered(failing=["fused multiply-add", "division and square roots", "trigonometry"])
    assert {"unfused_fma", "loose_division"} < {*target.runtime.description.faults}
    names = {"trigonometry": "sin", "logarithm": "sqrt", "exponential": "exp"}
    assert_bounds_hold(target, {n: UNARY[family][n] for family, n in names.items()}, singles(dtype))
    # Without exact residuals, 287 / 41 would be 6.9999995.
    divisors, quotients = torch.cartesian_prod(*[torch.arange(1, 99, dtype=dtype)] * 2).unbind(1)
    x, y = map(torch.cat, zip(pairs(dtype), (divisors * quotients, divisors), strict=True))
    assert_same_as_eager(target, {"div": torch.div}, x, y)


@pytest.mark.parametrize("failing", [[], ["widening of float16", "rounding to float16"]], ids=len)
def test_every_float16_is_widened_and_rounded_exactly(altered, failing):
    target, halves = altered(failing=failing), every_value(torch.float16)
    assert not failing or "float16 is rounded in integers" in target.runtime.workarounds
    ties = (halves.float() + halves.roll(1).float()) / 2
    floats = torch.stack([ties, *(ties.nextafter(ties * each) for each in (0, 2))])
    target.check(lambda x, y: (x.float(), y.half()), halves, floats, exact=True)
