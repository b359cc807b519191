"""Sampling, resizing, bags, depthwise windows and running products, with their gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, counting, whole

import slang_inductor as si

OFFSETS = torch.tensor([0, 3, 3, 20, 21])


def trained(*shape):
    return torch.randn(shape).requires_grad_()


def places(*shape):
    """Some lie outside, and runs of three share a cell."""
    coarse = torch.rand(shape) * 2.6 - 1.3
    runs = coarse.index_select(-2, torch.arange(shape[-2]) // 3)
    return (runs + torch.rand(shape) / 100).requires_grad_()


@pytest.mark.parametrize(
    ("image", "grid", "mode", "padding", "aligned"),
    [
        ((2, 8, 1, 5), (2, 2, 37, 2), "bilinear", "zeros", False),
        ((1, 2, 4, 5), (1, 2, 7, 2), "bicubic", "zeros", True),
        ((2, 1, 3, 4, 5), (2, 2, 2, 4, 3), "bilinear", "reflection", False),
    ],
)
def test_grid_sample(gpu, image, grid, mode, padding, aligned):
    sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=aligned)
    gpu.check(lambda x, grid: sample(x + 1, grid), trained(*image), places(*grid))


def test_samples_far_outside_are_zero(gpu):
    grid = torch.tensor([0, 1e20, -INF, NAN], device=gpu.device).view(1, 1, 4, 1).repeat(1, 1, 1, 2)
    x = torch.ones(1, 1, 2, 2, device=gpu.device)
    sampled = gpu.run(lambda x, grid: F.grid_sample(x, grid, align_corners=True), x, grid)
    assert sampled.flatten().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("shape", "how"),
    [
        ((2, 3, 6, 8), {"scale_factor": 2, "mode": "bilinear"}),
        ((2, 3, 7), {"scale_factor": 1.7, "mode": "nearest-exact"}),
        ((1, 2, 19, 8), {"size": (4, 11), "mode": "bicubic", "antialias": True}),
    ],
)
def test_the_gradient_of_resizing_is_a_gather(gpu, shape, how):
    report = gpu.check(lambda x: F.interpolate(x, **how), trained(*shape), check_kernels=True)
    assert not any("atomicAdd" in kernel.source for kernel in report.kernels)


def test_resizing_to_any_size_compiles_once(gpu):
    def resize(x, like):
        return F.interpolate(x, like.shape, mode="linear", align_corners=True)

    compiled = gpu.compile(resize, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for inputs, outputs in (5, 23), (17, 4):
            gpu.check(resize, trained(2, 3, inputs), torch.zeros(outputs), compiled=compiled)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_ragged_bags(gpu, mode):
    def bags(table, indices, offsets, weights):
        return F.embedding_bag(
            indices, table, offsets, mode=mode, per_sample_weights=weights, padding_idx=2
        )

    indices = torch.randint(11, (70,)).index_fill(0, torch.tensor([4, 20]), 2)
    gpu.check(bags, trained(11, 8), indices, OFFSETS, trained(70) if mode == "sum" else None)


def test_a_bag_ends_early_and_checks_its_operands(graphics):
    def bags(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets, mode="sum")

    table, indices, offsets = graphics.copy((whole(11, 4), torch.randint(11, (70,)), OFFSETS))
    compiled = graphics.compile(bags)
    [kernel] = graphics.check(bags, table, indices, offsets, compiled=compiled, exact=True).kernels
    assert "< int(row_length" in kernel.source
    for error, words, bad in (
        (si.SlangError, "offsets must start at 0, never fall", (indices, offsets.roll(1))),
        (IndexError, "size 11", (indices + 5, offsets)),
    ):
        with pytest.raises(error, match=words):
            compiled(table, *bad).cpu()
            assert graphics.device == "cuda"  # There the next call raises it.
            compiled(table, indices, offsets)


def test_atomic_gradients_give_way_to_deterministic_algorithms(graphics):
    def bags(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets).sin()

    torch.use_deterministic_algorithms(True)
    try:
        arguments = trained(11, 4), torch.randint(11, (30,)), OFFSETS
        report = graphics.check(bags, *arguments, fallbacks=["embedding_bag"])
    finally:
        torch.use_deterministic_algorithms(False)
    assert any("backward" in each.op for each in report.fallbacks)


@pytest.mark.parametrize(
    ("space", "taps", "stride", "dilation"),
    [((5, 9), (3, 3), 1, 1), ((7, 9), (3, 5), 2, 1), ((29,), (11,), 1, 2), ((8,), (4,), 2, 1)],
)
def test_depthwise_convolutions(gpu, space, taps, stride, dilation):
    def convolve(x, weight, bias):
        convolution = F.conv2d if len(space) == 2 else F.conv1d
        return convolution(x.movedim(-1, 1), weight, bias, stride, 2, dilation, 8).relu()

    operands = whole(2, *space, 8), whole(8, 1, *taps), whole(8)
    report = gpu.check(convolve, *(each.requires_grad_() for each in operands))
    assert not any("import matmul" in kernel.source for kernel in report.kernels)


def test_the_gradient_of_cumprod_with_zeros_takes_few_launches(target):
    x = torch.rand(5, 128) / 5 + 0.9
    x[0, 0] = x[1, 50] = x[2, 7] = x[2, 90] = x[3, -1] = 0
    with counting() as counted:
        target.check(lambda x: x.cumprod(1), x.requires_grad_())
    assert counted["launches"] <= 3
