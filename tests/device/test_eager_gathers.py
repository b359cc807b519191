"""Sampling, resizing and bags as eager ops."""

import torch
import torch.nn.functional as F
from on_device import check


def test_sampling_and_resizing_with_their_gradients():
    def warp(x, grid):
        larger = F.interpolate(x, scale_factor=2, mode="bilinear")
        return F.grid_sample(larger, grid, "nearest", align_corners=False)

    check(warp, torch.randn(1, 1, 3, 4).requires_grad_(), torch.rand(1, 1, 9, 2) * 2 - 1)


def test_bags_with_their_gradient():
    table, offsets = torch.randn(7, 4).requires_grad_(), torch.tensor([0, 2, 2, 7])
    check(
        lambda *given: F.embedding_bag(*given, mode="sum"), torch.randint(7, (9,)), table, offsets
    )
