"""The chat example's model in 4 bits, on a fixed text: in eager on the CPU, and on the device.

The device reads the first half as a prompt and the rest token by token, so that both kinds of
product count. Needs the model's published weights.
"""

import contextlib
import io
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import slang_inductor as si
from examples import four_bits

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 128


def _text() -> str:
    """The Zen of Python, by Tim Peters, which every Python has."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        import this  # noqa: F401
    return printed.getvalue()


@torch.no_grad()
def _perplexity(model: Any, forward: Callable[..., Any], tokens: torch.Tensor) -> float:
    cache, half = StaticCache(model.config, _TOKENS), _TOKENS // 2
    config, like = model.config, model.model.norm.weight
    cache.early_initialization(
        1, config.num_key_value_heads, config.head_dim, like.dtype, like.device
    )
    pieces = tokens[:, :half], *tokens[:, half:-1].split(1, 1)
    logits = [forward(each.to(like.device), past_key_values=cache).logits.cpu() for each in pieces]
    return F.cross_entropy(torch.cat(logits, 1)[0].float(), tokens[0, 1:]).exp().item()


def main() -> int:
    tokens = AutoTokenizer.from_pretrained(_MODEL)(_text(), return_tensors="pt").input_ids
    tokens = tokens[:, :_TOKENS]
    model = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float16)
    four_bits.quantise(model.model.layers)
    expected = _perplexity(model, model, tokens)
    print(f"4 bits, eager: {expected:.3f}")
    model = model.to(si.device())
    found = _perplexity(model, torch.compile(model, backend="slang", dynamic=False), tokens)
    print(f"4 bits, on {torch.slang.get_device_name()}: {found:.3f}, {found / expected - 1:+.2%}")
    return int(abs(found / expected - 1) > 0.01)


if __name__ == "__main__":
    sys.exit(main())
