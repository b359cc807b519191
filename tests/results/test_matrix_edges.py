"""Products, convolution, attention and pooling at their edges: NaN, huge masks and bad operands."""

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, whole
from torch.nn.attention import SDPBackend, sdpa_kernel

import slang_inductor as si
from slang_inductor.lowering.inductor import decompositions

attend = F.scaled_dot_product_attention


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attentions_gradient_where_a_large_number_masks_whole_rows(graphics, dtype):
    numbers = torch.tensor([-1e9, torch.finfo(dtype).min, 1e12, -1e30, -INF, 0])[:, None, None]
    hidden = torch.ones(20, 20, dtype=torch.bool).triu(1) | (torch.arange(20) < 3)
    mask = torch.where(hidden, numbers, 0).to(dtype)
    # Small, so that the weights' rounding to 16 bits stays within the tolerance.
    args = [(torch.randn(6, 20, 8) / 4).to(dtype).requires_grad_() for _ in "qkv"]
    with sdpa_kernel(SDPBackend.MATH):  # Eager's flash kernel has this fault.
        report = graphics.check(lambda *a: attend(*a) / 8, *args, mask)
    assert sum("tiles" in kernel.schedule for kernel in report.kernels) == 3


def with_specials(*shape):
    """Positive, so that an infinity stays one unless it meets a zero."""
    tensor = whole(*shape).abs() + 1
    tensor.view(-1)[[0, tensor.numel() // 2, -1]] = torch.tensor([INF, NAN, INF])
    return tensor


# The shapes of the input and of the weight, and the settings.
TRANSPOSED = {
    "unrolled": ((1, 2, 6), (2, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    "tiled": ((2, 8, 4, 5), (8, 16, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    "dilated": ((1, 12, 9), (12, 4, 3), {"stride": 3, "dilation": 2, "groups": 2}),
    "depthwise": ((1, 4, 3, 3, 3), (4, 1, 2, 3, 3), {"groups": 4}),
    "in parts": ((1, 2000, 4), (2000, 4, 2), {"stride": 3, "output_padding": 1}),
}


@pytest.mark.parametrize("name", TRANSPOSED)
def test_a_transposed_convolution_keeps_an_infinity_in_its_window(graphics, name):
    x, weight, how = TRANSPOSED[name]
    convolve = getattr(F, f"conv_transpose{len(x) - 2}d")
    compiled = graphics.compile(lambda *a: convolve(*a, **how))
    for args in (
        (with_specials(*x), whole(*weight).abs() + 1),
        (whole(*x).abs() + 1, with_specials(*weight)),
    ):
        with graphics.proving() as report:
            actual = compiled(*graphics.copy(args))
        # In float64 on the CPU, ATen multiplies only what meets.
        expected = convolve(*(each.double() for each in args), **how)
        assert expected.isinf().any() and expected.isfinite().any()
        torch.testing.assert_close(actual.cpu().double(), expected, equal_nan=True)
    schedules = " ".join(kernel.schedule for kernel in report.kernels)
    assert ("tiles" in schedules) == (name not in ("unrolled", "depthwise"))
    assert ("parts" in schedules) == (name == "in parts")


def test_a_strided_convolutions_gradients_keep_an_infinity_in_its_window(graphics):
    dtype = torch.float16  # It takes cooperative matrices.

    def gradients(convolve, x, weight, gradient):
        leaves = x.requires_grad_(), weight.requires_grad_()
        result = convolve(*leaves)
        return [result, *torch.autograd.grad(result, leaves, gradient)]

    def convolve(x, weight):
        return F.conv2d(x, weight, stride=2, padding=1)

    args = whole(1, 3, 6, 6).abs() + 1, with_specials(32, 3, 3, 3), with_specials(1, 32, 3, 3)
    with graphics.proving():
        actual = gradients(graphics.compile(convolve), *graphics.copy([x.to(dtype) for x in args]))
    expected = gradients(convolve, *(each.double() for each in args))
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got.cpu(), wanted.to(dtype), equal_nan=True)


@pytest.mark.dealt
@pytest.mark.parametrize(
    ("dtype", "scales"),
    [
        (torch.float32, {"beta": 0.0}),
        (torch.float32, {"alpha": 0, "beta": 2}),
        (torch.float32, {"alpha": 0.0, "beta": 0}),
        (torch.bfloat16, {"alpha": 0, "beta": 2}),
    ],
    ids=str,
)
def test_a_scale_of_zero_hides_the_nans_that_it_hides_in_eager(target, dtype, scales):
    def fn(cases):
        return [
            [
                torch.addmm(addend, a[0], b[0], **scales),
                torch.baddbmm(addend, a, b, **scales),
                torch.addbmm(addend, a, b, **scales),
                torch.addmv(addend[:, 0], a[0], b[0, :, 0], **scales),
                torch.addr(addend, a[0, :, 0], b[0, 0], **scales),
            ]
            for addend, a, b in cases
        ]

    cases = []
    for rows, depth, columns in [(1, 5, 1), (1, 5, 6), (4, 1, 6), (9, 8, 7)]:
        addend, a, b = whole(rows, columns), whole(2, rows, depth), whole(2, depth, columns)
        addend[0, 0] = 3 if scales["beta"] else NAN
        a[:, 0, 0] = NAN if "alpha" in scales else 3
        cases.append([each.to(dtype) for each in (addend, a, b)])
    target.check(fn, cases, fallbacks=["mm"])


@pytest.mark.parametrize("beta", [0, 1])
def test_a_dropped_product_needs_no_call_and_has_gradients(target, beta):
    def fn(addend, a, b):
        return torch.addmm(addend, a, b, alpha=0, beta=beta)

    args = [whole(9, 9).requires_grad_() for _ in range(3)]
    report = target.check(fn, *args, fallbacks=["mm"])
    assert target.device != "cpu" or not report.graphs[0].fallbacks


def test_a_thin_product_of_integers_truncates_its_scales(cpu):
    args = (whole(*shape, dtype=torch.int64) for shape in [(6,), (1, 5), (5, 6)])
    cpu.check(lambda *a: torch.addmm(*a, beta=2.5, alpha=1.5), *args)


@pytest.mark.parametrize("op", ["mm", "bmm"])
def test_a_thin_product_is_left_whole_if_it_has_a_dtype_of_its_own(op):
    """Only CUDA has these, but a decomposition needs no device."""
    batch = [2] if op == "bmm" else []
    factors = torch.ones(*batch, 3, 1).half(), torch.ones(*batch, 1, 3).half()
    decompose = decompositions.table()[getattr(torch.ops.aten, op).dtype]
    assert decompose(*factors, torch.float32) is NotImplemented


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def halves(*shape):
    return ones(*shape, dtype=torch.float16)


SIGNAL, FILTERS, QUERIES, KEYS = ones(1, 4, 9), ones(4, 4, 3), ones(1, 2, 5, 8), ones(1, 2, 9, 8)
# What the error says, the function and its arguments.
REFUSED = [
    ("same dtype", torch.matmul, halves(20, 20), ones(20, 20)),
    ("same dtype", torch.matmul, ones(20, 20), ones(20, 20).long()),
    ("same dtype", torch.matmul, ones(1, 20), ones(20, 1).double()),
    ("dtype|scalar type", torch.matmul, halves(2, 3, 1), ones(2, 1, 3)),
    ("same dtype", torch.matmul, halves(3, 3), ones(3)),
    ("same dtype", F.linear, ones(20, 20).bfloat16(), ones(20, 20), ones(20)),
    ("same dtype", F.linear, ones(2, 3, 4), ones(5, 4), halves(5)),
    ("same dtype", torch.addbmm, halves(4, 6), ones(2, 4, 5), ones(2, 5, 6)),
    ("no mm for torch.bool", torch.mm, ones(1, 3).bool(), ones(3, 1).bool()),
    ("does not expand|attempting to expand", torch.addmm, ones(4, 6), ones(1, 5), ones(5, 6)),
    ("does not expand", lambda *a: torch.addmm(*a, beta=0), ones(7), ones(4, 5), ones(5, 6)),
    ("does not expand|too few dimensions", torch.addmv, ones(2, 4), ones(4, 5), ones(5)),
    ("same", F.conv1d, SIGNAL.half(), FILTERS),
    ("type", F.conv1d, SIGNAL, FILTERS, halves(4)),
    ("channels", F.conv1d, ones(1, 5, 9), FILTERS),
    ("channels", F.conv_transpose1d, ones(1, 5, 9), FILTERS),
    ("bias", F.conv1d, SIGNAL, FILTERS, ones(1)),
    ("bias", F.conv_transpose1d, SIGNAL, FILTERS, ones(1)),
    ("dilation", lambda *a: F.conv1d(*a, dilation=0), SIGNAL, FILTERS),
    ("output_padding", lambda *a: F.conv_transpose1d(*a, output_padding=1), SIGNAL, FILTERS),
    ("9 keys and 7 values", attend, QUERIES, KEYS, ones(1, 2, 7, 8), ones(5, 9)),
    ("does not expand", attend, QUERIES[0], KEYS[0], KEYS[0], ones(3, 2, 5, 9)),
    ("dropout_p", lambda *a: attend(*a, dropout_p=1.5), QUERIES, KEYS, KEYS),
]


def test_operands_that_eager_refuses_are_refused(target):
    for message, fn, *args in REFUSED:
        torch.compiler.reset()
        with pytest.raises(RuntimeError):
            fn(*args)
        with pytest.raises(RuntimeError, match=message):
            target.compile(lambda *a, fn=fn: fn(*a))(*target.copy(args))


def test_a_graph_for_any_size_refuses_operands_that_stop_fitting(graphics):
    compiled = graphics.compile(lambda *a: attend(*a), dynamic=True)
    with graphics.proving():
        compiled(*graphics.copy([QUERIES, KEYS, KEYS.clone()]))
    with pytest.raises(si.SlangError, match="9 keys and 11 values"):
        compiled(*graphics.copy([QUERIES, KEYS, ones(1, 2, 11, 8)]))


# The input's lengths, and the window with its stride and padding.
OVERHANGING = {
    "1d": ([8], (3, 2, 1), {}),
    "2d": ([8, 5], (3, 2, 0), {}),
    "3d": ([3, 2, 5], (2, 2, (0, 1, 0)), {}),
    "a short input": ([2, 3], ((3, 2), 2, 0), {}),
    "padding not counted": ([4, 3], ((3, 1), (2, 1), (1, 0)), {"count_include_pad": False}),
    "a divisor": ([3, 3], (2, 2, 0), {"divisor_override": 5}),
}


def pooled(name, x):
    lengths, window, how = OVERHANGING[name]
    return getattr(F, f"avg_pool{len(lengths)}d")(x, *window, ceil_mode=True, **how)


def test_the_gradient_of_a_window_that_hangs_over_the_edge(target):
    inputs = [torch.randn(2, *lengths, requires_grad=True) for lengths, *_ in OVERHANGING.values()]
    target.check(lambda *inputs: [*map(pooled, OVERHANGING, inputs)], *inputs)


def test_a_window_that_hangs_over_at_some_sizes(target):
    compiled = target.compile(lambda x: pooled("1d", x), dynamic=True)
    for length in (8, 12, 9):
        x = torch.randn(2, length, requires_grad=True)
        target.check(lambda x: pooled("1d", x), x, compiled=compiled)
