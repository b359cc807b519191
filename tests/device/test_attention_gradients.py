"""The gradients of `flex_attention`, which torch refuses for CPU tensors."""

import pytest
import torch
from flex_cases import assert_close, check_with_gradients
from on_device import SLANG, compiled
from torch.nn.attention.flex_attention import flex_attention


@pytest.mark.parametrize(
    ("name", "dtype", "head"),
    [
        pytest.param("ALiBi in a window", torch.float32, 16, marks=pytest.mark.swept),
        pytest.param("a table over documents", torch.float16, 16, marks=pytest.mark.swept),
        ("capped, in odd blocks", torch.float16, 136),
    ],
)
def test_flex_attention(name, dtype, head):
    check_with_gradients(SLANG, compiled, name, dtype, head)


def test_flex_attention_under_autocast():
    x = torch.randn(1, 1, 16, 16)
    with torch.autocast("slang", torch.float16):
        found = SLANG.run(lambda x: flex_attention(x, x, x), x.to("slang"))
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x).half()
    assert_close([found], [expected], torch.float16)
