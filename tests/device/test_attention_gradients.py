"""The gradients of `flex_attention`, which torch refuses for CPU tensors."""

import pytest
import torch
from flex_cases import check_with_gradients
from on_device import SLANG, compiled


@pytest.mark.parametrize(
    ("name", "dtype", "head"),
    [
        ("ALiBi in a window", torch.float32, 16),
        ("a table over documents", torch.float16, 16),
        ("capped, in odd blocks", torch.float16, 136),
    ],
)
def test_flex_attention(name, dtype, head):
    check_with_gradients(SLANG, compiled, name, dtype, head)
