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


def test_even_orders_halfway_between_poles_where_those_cancel(graphics):
    def orders(x):
        return torch.stack([torch.polygamma(order, x) for order in (2, 4)])

    x = -0.5 - torch.arange(12.0)
    actual = graphics.run(orders, x.to(graphics.device)).cpu()
    torch.testing.assert_close(actual, orders(x.double()).float(), rtol=1e-5, atol=0)
