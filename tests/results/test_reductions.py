"""Reductions and scans, at lengths that take each kind of schedule."""

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, whole

# Short rows, rows in registers, odd rows, rows that loop, rows that are split; then columns.
SHAPES = [((33, 3), 1), ((9, 256), 1), ((5, 1999), 1), ((70, 9000), 1), ((1, 150_001), 1)]
SHAPES += [((700, 48), 0), ((20_001, 5), 0), ((6, 50, 7), 1)]
each_shape = pytest.mark.parametrize(("shape", "dim"), SHAPES, ids=str)


@each_shape
def test_simple_reductions(target, shape, dim):
    def fn(x):
        extremes = x.amax(dim), x.amin(dim), x.argmax(dim), x.argmin(dim)
        return *extremes, x.sum(dim), (x > 3).any(dim), (x > -4).all(dim), (x.long() << 34).sum(dim)

    target.check(fn, whole(*shape), exact=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16], ids=str)
def test_an_integer_sum_in_few_lanes(target, dtype):
    x = whole(2, 16, 8).clamp(0, 1).to(dtype).permute(2, 1, 0)
    target.check(lambda x: x.sum(dtype=torch.int64) % 1000, x)


@each_shape
def test_normalisations(target, shape, dim):
    def fn(x):
        return x.softmax(dim) * shape[dim], x.logsumexp(dim), torch.var_mean(x + 100, dim)

    target.check(fn, torch.randn(shape))


@each_shape
def test_scans(target, shape, dim):
    target.check(
        lambda x, bias: ((x + bias).cumsum(dim), (x > 0).cumsum(dim)),
        whole(*shape),
        whole(shape[-1]),
    )


def test_scans_that_do_not_commute_or_carry_several_values(target):
    def fn(x):
        return x.cummax(1), x.logcumsumexp(1), (1 + x / 999).cumprod(0), x.double().cummin(1)

    target.check(fn, torch.randn(7, 700))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64, torch.float64], ids=str)
def test_other_dtypes(target, dtype):
    def fn(x):
        return x.sum(1), x.max(1), x.min(0), x.argmax(), x[:, :9].prod(1), x.cumsum(1)

    target.check(fn, torch.randint(1, 100, (19, 600)).to(dtype))


def test_the_first_nan_or_the_first_of_equals_is_the_extreme(target):
    x = whole(6, 2100)
    x[0, 801] = x[0, 1700] = x[1, -1] = NAN
    x[2], x[3] = -INF, INF
    x[4, 65] = x[4, 1025] = x[4, 2049] = 8
    target.check(lambda x: (x.argmax(1), x.argmin(1), x.amax(1), x.amin(1)), x)


def test_positions_are_logical_for_permuted_inputs(target):
    x = torch.randperm(5 * 12 * 14).float().view(5, 12, 14).permute(2, 0, 1)

    def fn(x):
        return x.argmax(), (x + 1).argmin(), F.adaptive_max_pool2d(x, 2, return_indices=True)

    target.check(fn, x)


@pytest.mark.parametrize("width", [40, 20_000])
def test_softmax_of_infinities(target, width):
    x = torch.randn(5, width)
    x[0], x[1, : width - 3], x[2, 7], x[3, 9] = -INF, -INF, INF, NAN
    target.check(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)), x)


def test_a_split_row_whose_first_parts_are_masked_and_which_is_then_written(target):
    def fn(x, y):
        results = x.softmax(1) * 1e5, y.var(1)
        y.mul_(2)
        return results

    x, y = torch.randn(2, 1, 300_001)
    x[:, :200_000] = -INF
    assert any("part" in each.schedule for each in target.check(fn, x, y.clone()).kernels)


def test_the_cpu_takes_each_columns_root_once_for_many_rows(cpu):
    def fn(x, variance):
        return x * (variance + 1).rsqrt()

    compiled = cpu.compile(fn, dynamic=True)
    for shape in (5000, 300), (33, 37), (2, 513):
        [kernel] = cpu.check(
            fn, torch.randn(shape), torch.rand(shape[1]), compiled=compiled
        ).kernels
        assert "along x" in kernel.schedule


def test_16_bit_floats_accumulate_in_32(target):
    large = torch.randint(3000, 4000, (3, 5001)).half()
    target.check(
        lambda a, b: (a.mean(1), b.sum(1)), large, torch.ones(2, 2**17, dtype=torch.bfloat16)
    )


def test_a_row_is_used_again_after_its_reduction(target):
    x = whole(4, 6007)
    x[:, -1] = 60

    def fn(x):
        below = x - x.amax(1, keepdim=True)
        return 2 * below - below.sum(1, keepdim=True), below.amin(1)

    target.check(fn, x, exact=True)


def test_several_broadcast_axes(target):
    def fn(a, b, c):
        grid = a.view(-1, 1, 1) * b.view(-1, 1) + c
        return grid.sum(), grid.sum((0, 2)), grid.amax((0, 1))

    target.check(fn, whole(29), whole(66), whole(51, dtype=torch.int32), exact=True)


def test_more_groups_than_a_grid_axis_holds(target):
    target.check(lambda x: (x.sum(1), x.argmin(1)), whole(70_003, 520, dtype=torch.int8))


def test_a_very_long_column(target):
    target.check(lambda x: (x.sum(0), x.cumsum(0)[-2]), torch.ones(210_000, 3), exact=True)


def test_a_long_sum_keeps_its_accuracy(target):
    x = torch.rand(2**23, device=target.device)
    torch.testing.assert_close(
        target.run(torch.sum, x).double(), x.double().sum(), rtol=1e-6, atol=0
    )


@pytest.mark.dealt
@pytest.mark.quick
@pytest.mark.parametrize("norm", ["layer", "rms", "group", "batch", "batch channels-last"])
def test_norms_train(target, norm):
    x = torch.randn(6, 8, 5, 8)
    x = x.contiguous(memory_format=torch.channels_last) if "last" in norm else x
    functions = {
        "layer": lambda x, w, b, *_: F.layer_norm(x, [8], w, b),
        "rms": lambda x, w, b, *_: F.rms_norm(x, [8], w) + b,
        "group": lambda x, w, b, *_: F.group_norm(x, 2, w, b),
        "batch": lambda x, w, b, mean, var: F.batch_norm(x, mean, var, w, b, training=True).relu(),
    }
    leaves = (each.requires_grad_() for each in (x, torch.randn(8), torch.randn(8)))
    target.check(functions[norm.split()[0]], *leaves, torch.zeros(8), torch.ones(8))


def test_cross_entropy_trains(target):
    labels = torch.randint(1003, (12,))
    labels[3] = -100
    target.check(F.cross_entropy, torch.randn(12, 1003, requires_grad=True), labels)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_the_mean_beside_a_variance_of_nothing_is_nan(target):
    def fn(x):
        return [each + 1 for each in (*torch.var_mean(x), *torch.std_mean(x, 0))]

    target.check(fn, torch.empty(0, 5), fallbacks=["var_mean"])


def test_sums_on_the_stack_are_aligned(cpu):
    """With AVX-512, GCC 12 put these 80 bytes 8 off, and cleared them with an aligned store."""

    def fn(x):
        sums = torch.zeros_like(x).sum(0)
        return x[0, :2].index_put((torch.arange(20) % 2,), sums, accumulate=True)

    cpu.check(fn, torch.rand(20, 20))
