"""The derivatives of `digamma`, where ATen does not run."""

import torch
from support import assert_same


def test_six_orders_on_both_sides_of_zero(graphics):
    def orders(x):
        return [torch.polygamma(order, x) for order in range(6)]

    between_poles = -torch.arange(6)[:, None] - torch.tensor([0.01, 0.3, 0.9])
    x = torch.cat([torch.logspace(-4, 6, 40), between_poles.flatten(), torch.zeros(1)])
    expected = [each.float().to(graphics.device) for each in orders(x.double())]
    assert_same(graphics.run(orders, x.to(graphics.device)), expected)
