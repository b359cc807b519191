"""Sampling, resizing, bags and depthwise windows, with their gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, whole


@pytest.fixture
def gpu(target):
    if target.name == "cpu":
        pytest.skip("on the CPU these ops are ATen's")
    return target


def trained(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()
