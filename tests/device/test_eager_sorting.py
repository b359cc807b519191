"""Sorting, sampling and the routing of experts as eager ops."""

import pytest
import torch
from on_device import check, staying_on_the_device
from support import NAN, whole


def test_sorts_and_their_gradients():
    x = torch.randperm(6 * 70).float().view(6, 70).requires_grad_()
    check(lambda x: (x.sort(0, descending=True), x.topk(5)), x, exact=True)


def test_several_samples(device):
    weights = torch.tensor([[0.0, 1.0, 0.0, 3.0]], device=device)
    with staying_on_the_device():
        many = weights.multinomial(8000, True)
    assert many.cpu()[0].bincount().tolist() == pytest.approx([0, 2000, 0, 6000], rel=0.06)
    with pytest.raises(RuntimeError, match="nan"):
        (weights * NAN).multinomial(1)


def test_grouped_products_and_their_offsets(device):
    offsets = torch.tensor([4, 4, 12], dtype=torch.int32)
    check(torch._grouped_mm, whole(3, 8, 4), whole(4, 12), offsets, exact=True)
    with pytest.raises(RuntimeError, match="offsets must rise"):
        moved = (each.to(device) for each in (whole(3, 8, 4), whole(4, 12), offsets.flip(0)))
        torch._grouped_mm(*moved).cpu()
