"""`flex_attention`. Torch refuses its backward for CPU tensors, so tests/device/ has more."""

import pytest
import torch
from flex_cases import CASES, assert_close, check_with_gradients, flexible, operands, written_out
from support import NAN
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import slang_inductor as si
from slang_inductor.codegen.tiles import choice


@pytest.mark.dealt
@pytest.mark.parametrize("name", CASES)
def test_a_forward(target, name):
    args = operands(name, torch.float16)
    found = target.run(flexible(name, target.device), *target.copy(args))
    assert_close(found[:2], written_out(name, *args)[:2], torch.float16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_gradients_on_cuda(cuda, name, dtype):
    check_with_gradients(cuda, cuda.compile, name, dtype, head=64)


def test_blocks_that_are_not_listed_are_not_read(gpu):
    q, k, v = torch.randn(3, 1, 2, 1024, 16)
    listed = torch.ones(1, 1, 4, dtype=torch.int32), torch.full((1, 1, 4, 4), 2, dtype=torch.int32)
    blocks = BlockMask.from_kv_blocks(*gpu.copy(listed), BLOCK_SIZE=256, compute_q_blocks=False)
    seen = [each[:, :, 512:768].clone() for each in (k, v)]
    for each in (k, v):
        each[:, :, :512] = each[:, :, 768:] = NAN
    found = gpu.run(lambda *args: flex_attention(*args, block_mask=blocks), *gpu.copy((q, k, v)))
    assert_close([found], [torch.nn.functional.scaled_dot_product_attention(q, *seen)], q.dtype)


def test_a_hidden_block_beside_an_open_one_stays_hidden(gpu, monkeypatch):
    ranked = choice.ranked
    monkeypatch.setattr(choice, "ranked", lambda *a: [t for t in ranked(*a) if t.columns == 64])
    q, k, v = torch.randn(3, 1, 1, 128, 16).half()
    blocks = create_block_mask(
        lambda b, h, q, k: q // 32 == k // 32, 1, 1, 128, 128, gpu.device, 32
    )
    found = gpu.run(lambda *args: flex_attention(*args, block_mask=blocks), *gpu.copy((q, k, v)))
    apart = (each.view(4, 32, 16).float() for each in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*apart)
    assert_close([found], [expected.view(q.shape).half()], q.dtype)


def test_a_function_that_cannot_be_fused_is_refused_by_name(cpu):
    x = torch.randn(1, 1, 16, 16)

    def attend(x):
        return flex_attention(
            x, x, x, lambda score, b, h, q, k: score + x[0, 0].sort().values[q, k]
        )

    with pytest.raises(si.SlangError, match="flex_attention's score_mod may only compute"):
        cpu.compile(attend)(x)
