"""Sizes that change between calls, or that depend on data."""

import pytest
import torch
import torch.nn.functional as F
from support import counting, whole


@pytest.mark.quick
def test_one_graph_trains_at_many_sizes(target):
    def fn(x, weight):
        return F.layer_norm(x, weight.shape, weight).softmax(1) * x.shape[1]

    compiled = target.compile(fn, dynamic=True)
    for at, (rows, width) in enumerate([(5, 24), (3, 1001), (130, 7)]):
        args = torch.randn(rows, width, requires_grad=True), torch.randn(width, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            target.check(fn, *args, compiled=compiled)


def test_near_sizes_share_a_kernel(target):
    def fn(x):
        return x.cumsum(1), torch.var_mean(x + 50, 1)

    compiled = target.compile(fn, dynamic=True)
    target.check(fn, whole(7, 1501), compiled=compiled)
    with counting() as counted:
        for width in (1025, 1777, 2047):
            target.check(fn, whole(6, width), compiled=compiled)
    assert counted["kernels_compiled"] == 0


def test_arithmetic_on_sizes_is_pythons(target):
    def fn(x):
        rows, columns = x.shape
        position = torch.arange(columns, device=x.device) - 2 * rows
        scaled = x.roll(2, 1) * (columns / rows) - rows**-0.5
        return scaled, position // 3, position % rows, x[::3, 1::2] * (rows - columns)

    compiled = target.compile(fn, dynamic=True)
    for shape in [(13, 31), (22, 9)]:
        target.check(fn, torch.randn(shape), compiled=compiled)


def test_a_growing_concatenation(target):
    def fn(past, new):
        keys = torch.cat([past, new * 2], 1)
        return keys, keys.amax(1)

    compiled = target.compile(fn, dynamic=True)
    for length in (3, 4, 9):
        target.check(fn, torch.randn(2, length, 6), torch.randn(2, 1, 6), compiled=compiled)


def test_a_float_that_changes_between_calls(target):
    def fn(x, rate):
        return x - rate * x.sin()

    compiled = target.compile(fn, dynamic=None)
    for rate in (0.5, 0.25, 1e-3, 7.0):
        target.check(fn, torch.randn(30), rate, compiled=compiled)


@pytest.mark.quick
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_sizes_and_numbers_from_data(target):
    def fn(x, limit):
        doubled = x * 2
        kept = doubled[x > limit]
        return kept.exp(), kept.sum() + doubled * (x > 0).sum().item()

    compiled = target.compile(fn)
    for limit in (0.0, 1.0, 99.0):
        target.check(
            fn, torch.randn(77), torch.tensor(limit), compiled=compiled, fallbacks=["aten."]
        )


@pytest.mark.quick
def test_cond_takes_both_branches(target):
    def fn(x):
        y = x + 1
        return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cumsum(0), (y,)) * y

    compiled = target.compile(fn)
    for shift in (5, -5):
        target.check(fn, torch.randn(21) + shift, compiled=compiled)


def test_sizes_that_are_sums(target):
    def fn(x):
        longer = torch.nn.functional.pad(x.repeat_interleave(3, 1), (0, 0, 0, 6))
        return (longer * 2).sum((1, 2)), longer.transpose(0, 1).sum(2)

    target.check(fn, torch.randn(5, 7, 12), dynamic=True)


@pytest.mark.dealt
@pytest.mark.parametrize("shape", [(2, 3, 7, 5, 6), (3, 7, 5)], ids=["volumes", "no batch"])
def test_a_convolution_whose_strides_are_products_of_differences(target, shape):
    convolve, rank = (F.conv3d, 3) if len(shape) == 5 else (F.conv2d, 2)

    def fn(x, weight, bias):
        return convolve(x * 2, weight, bias)

    args = whole(*shape), whole(4, 3, *[3] * rank), whole(4)
    args = [each.requires_grad_() for each in args]
    target.check(fn, *args, dynamic=True, fallbacks=["convolution"] * (not target.copies))


def test_one_graph_trains_convolutions_that_change_the_layout(graphics):
    def fn(x, first, second):
        return F.conv2d(F.conv2d(x, first).relu(), second)

    compiled = graphics.compile(fn, dynamic=True)
    weights = [whole(8, 3, 2, 2).requires_grad_(), whole(4, 8, 1, 1).requires_grad_()]
    for at, shape in enumerate([(5, 3, 6, 7), (9, 3, 11, 10)]):
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            graphics.check(fn, whole(*shape), *weights, compiled=compiled)


def test_adaptive_pooling_to_a_size_that_changes(cpu):
    def fn(x, size):
        return F.interpolate(x, size, mode="area")

    compiled = cpu.compile(fn, dynamic=True)
    for size in (5, 6), (4, 5):
        cpu.check(fn, torch.randn(2, 3, 9, 11), size, compiled=compiled)


def expanded_then_written(x):
    view = x.expand(4, *x.shape)
    x.select(1, 0).add_(1)
    return view


def narrowed_then_copied(x):
    view = x.narrow(0, 1, x.size(0) - 1)
    x.copy_(x.clone())
    return view, x * 2


def transposed_then_written(x):
    x.mT.mul_(2)
    return x.mT[x.size(0) // 2 :, 1::2], x


@pytest.mark.parametrize(
    "fn", [expanded_then_written, narrowed_then_copied, transposed_then_written]
)
def test_a_returned_view_of_a_written_argument(target, fn):
    compiled = target.compile(fn, dynamic=True)
    for offset, shape in [(7, (3, 4, 5)), (9, (6, 8, 2))]:
        x = torch.randn(200)[offset:][: shape[0] * shape[1] * shape[2]].view(shape)
        target.check(fn, x.permute(2, 1, 0), compiled=compiled)


def test_a_constant_index_whose_sign_depends_on_a_size(target):
    def fn(x):
        return x[torch.full((5,), 2, device=x.device) % x.size(0) - x.size(0)]

    compiled = target.compile(fn, dynamic=True)
    for rows in (7, 2):
        target.check(fn, torch.randn(rows, 8), compiled=compiled, exact=True)
