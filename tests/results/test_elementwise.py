"""Pointwise ops and conversions have eager's semantics in every dtype."""

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, every_pair

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def extremes(dtype):
    limits = torch.iinfo(dtype)
    wanted = [
        limits.min,
        limits.min + 1,
        -100,
        -9,
        -2,
        -1,
        0,
        1,
        2,
        7,
        100,
        limits.max - 1,
        limits.max,
    ]
    return sorted({number for number in wanted if number >= limits.min})


@pytest.mark.quick
def test_a_chain_of_ops_is_one_kernel(target):
    report = target.check(
        lambda x, y: (x * y + 1).tanh().relu(), torch.randn(37, 50), torch.randn(50)
    )
    [kernel] = report.kernels
    assert kernel.name.startswith("slang_mul_add") and kernel.calls == 1


def test_nan_wins_in_comparisons_and_clamps(target):
    def fn(x, y):
        clamped = x.clamp(-1, 1), x.clamp(min=y), x.relu(), F.hardtanh(x)
        return *clamped, x.maximum(y), x.minimum(y), x != y, x <= y, x == x, torch.fmax(x, y)

    target.check(fn, *every_pair([NAN, INF, -INF, -7.0, 0.5, 2.0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_no_identity_of_the_reals_is_assumed(target, dtype):
    def fn(x, y):
        return x - x, x * 0.0, x + 0.0, 0.0 - x, x / x, (x + y) - y, x + (y + 1), x * y - x * y, -x

    target.check(
        fn, *every_pair([NAN, INF, -INF, 0.0, -0.0, 1.0, -3.0, 1e17], dtype=dtype), exact=True
    )


def test_adding_zeros_clears_the_sign_of_a_zero(target):
    def fn(x):
        return x + torch.zeros_like(x), 0 + x, x - torch.full_like(x, -0.0), x.sub(0, alpha=3)

    target.check(fn, torch.tensor([-0.0, 0.0, 1.0]), exact=True)


def test_large_arguments_saturate_or_reduce(target):
    x = torch.tensor([0.3, 8.0, 12.0, 44.0, 89.0, 2e4, 3e6, 1e9])

    def fn(x):
        return x.tanh(), x.sigmoid(), F.gelu(x, approximate="tanh"), F.softplus(x), x.sin(), x.cos()

    target.check(fn, torch.cat([-x, x]))


def test_small_arguments_keep_their_digits(target):
    x = 10 ** torch.linspace(-25, -1, 49)
    target.check(lambda x: (x.expm1() / x, x.log1p() / x, x.sinh() / x), torch.cat([-x, x]))


def test_powers_of_negative_numbers_and_zero(target):
    bases, exponents = every_pair([-2.5, -1.0, 0.0, 0.25, 3.0], [-3.0, -2.0, 0.0, 0.5, 1.0, 4.0])
    target.check(lambda x, y: (x**y, x**3, x**-2, 2**y, x.long() ** 3), bases, exponents)


def test_float_remainders_take_the_right_sign(target):
    def fn(x, y):
        return x.fmod(y), x % y, x // y, torch.div(x, y, rounding_mode="trunc")

    target.check(fn, *every_pair([-5e10, -6.5, -3.0, 0.125, 6.5, 2e9], [-9.0, -1.5, 0.375, 3.0]))


def test_halves_round_to_even(target):
    x = torch.tensor([n + 0.5 for n in range(-5, 5)] + [0.5 - 2**-25, 2.0**23 + 1, -0.3, -0.0])
    target.check(
        lambda x: (x.round(), x.trunc(), x.ceil(), x.round().long(), x.int()), x, exact=True
    )


def test_constants_survive_printing(target):
    def fn(x, n):
        floats = (
            x.clamp_min(1e-37),
            x.masked_fill(x > 1, -INF),
            torch.where(x < 0, NAN, x),
            x * 3.4e38,
        )
        doubles = x.double() * 0.1, x.double() + 1e-300
        return *floats, *doubles, n * (2**40 + 7), n + (2**63 - 3), n.clamp_max(-(2**63))

    target.check(fn, torch.tensor([-1.0, 0.0, 1e-30, 5.0]), torch.arange(-2, 3), exact=True)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_after_every_op(target, dtype):
    def fn(a, b):
        arithmetic = a + b, a - b, a * b, -a, a.abs(), a.sign(), a.maximum(b)
        bits = a & b, a | b, a ^ b, ~a, a << (b & 7), (-a) >> (b & 3)
        return *arithmetic, *bits, (a + b) > 0, (a * 5).double(), (a - 9).long()

    target.check(fn, *every_pair(extremes(dtype), dtype=dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_rounds_as_python_does(target, dtype):
    def fn(a, b):
        return a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc"), a / b

    # Eager itself traps on the lowest number over -1.
    numbers = extremes(dtype)
    target.check(fn, *every_pair(numbers[1:], [n for n in numbers if n], dtype=dtype))


def test_bools_are_single_bytes(target):
    p, q = torch.rand(2, 5, 131) < 0.5
    wide = torch.randint(-2, 3, (5, 131)) * 256

    def fn(p, q, wide):
        return (
            ~p,
            p ^ q,
            p + q,
            p * q,
            p > q,
            wide.bool(),
            wide.float().bool(),
            torch.where(p, q, ~q),
        )

    target.check(fn, p, q, wide)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_stores_round_to_nearest_even(target, dtype):
    below = torch.arange(2**15 - 1, dtype=torch.int16).view(dtype).float()
    below = below[below.isfinite() & ((below == 0) | (below >= torch.finfo().tiny))]
    ties = below[:-1] / 2 + below[1:] / 2
    ties = ties[ties >= 2 * torch.finfo().tiny]
    beyond = torch.tensor([65519.99, 65520.0, 1e30, torch.finfo().max, INF])
    x = torch.cat([below, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), beyond])
    target.check(lambda x: x.to(dtype).view(torch.int16), torch.cat([x, -x]))


@pytest.mark.parametrize("source", [torch.bool, *INTEGERS, *FLOATS], ids=str)
def test_every_conversion(target, source):
    x = (torch.arange(250) / 2).to(source)
    target.check(
        lambda x: [x.to(dtype, copy=True) for dtype in [torch.bool, *INTEGERS, *FLOATS]],
        x,
        exact=True,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_an_explicit_conversion_rounds(target, dtype):
    target.check(
        lambda x: (x.to(dtype).float(), x - x.to(dtype).float()), torch.randn(99), exact=True
    )


@pytest.mark.dealt
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations_and_their_gradients(target, dtype):
    def fn(x, y):
        return F.silu(x), F.gelu(y)

    target.check(fn, *(torch.randn(9, 40, dtype=dtype, requires_grad=True) for _ in range(2)))


def test_what_kernels_lack_goes_to_aten_with_a_reason(target):
    def fn(x, z):
        return torch.nextafter(x + 1, x) * 2, (z * z).abs() + 1

    args = torch.randn(20, dtype=torch.bfloat16), torch.randn(20, dtype=torch.complex64)
    report = target.check(fn, *args, fallbacks=["aten."])
    assert any("nextafter" in each.op and "16-bit" in each.reason for each in report.fallbacks)


def test_a_kernel_with_many_buffers(target):
    inputs = [torch.randint(9, (67,)).float() for _ in range(80)]
    target.check(lambda xs: sum(x * n for n, x in enumerate(xs, 2)), inputs, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_quotients_with_a_constant_zero(target, dtype):
    def fn(x):
        zero = torch.zeros_like(x)
        return x / 0, x / -0.0, zero / x, x // 0, x % 0, zero // x, zero % x

    target.check(fn, torch.tensor([1, 0, -2, NAN, INF, -0.0], dtype=dtype), exact=True)


def test_kernels_that_differ_only_in_the_sign_of_a_zero(target):
    def fn(x, y):
        return x * 0.0, (y * -0.0).sort().values

    target.check(fn, torch.ones(7), torch.ones(7), exact=True, fallbacks=["sort"])
