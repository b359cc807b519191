"""The model suite's networks, built from configurations with random weights and no dropout."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Example(NamedTuple):
    # Maps `inputs` to logits.
    model: nn.Module
    inputs: Tensor
    labels: Tensor


class _Logits(nn.Module):
    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, tokens: Tensor) -> Tensor:
        return self.transformer(tokens).logits


def _text(transformer: nn.Module, vocabulary: int, batch: int, length: int, small: bool) -> Example:
    shape = (2, 32) if small else (batch, length)
    tokens, labels = torch.randint(vocabulary, shape), torch.randint(vocabulary, shape)
    return Example(_Logits(transformer), tokens, labels)


def _images(model: nn.Module, batch: int, small: bool) -> Example:
    batch, side = (4, 64) if small else (batch, 224)
    return Example(model, torch.randn(batch, 3, side, side), torch.randint(1000, (batch,)))


def gpt2(small: bool) -> Example:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_embd": 128, "n_head": 4} if small else {}
    config = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False, **sizes)
    return _text(GPT2LMHeadModel(config), config.vocab_size, 8, 1024, small)


def bert(small: bool) -> Example:
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"num_hidden_layers": 2, "hidden_size": 192, "intermediate_size": 512} if small else {}
    config = BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
    return _text(BertForMaskedLM(config), config.vocab_size, 16, 512, small)


def llama(small: bool) -> Example:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=2 if small else 8,
        hidden_size=128 if small else 1024,
        intermediate_size=352 if small else 2816,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    return _text(LlamaForCausalLM(config), config.vocab_size, 8, 1024, small)


def resnet50(small: bool) -> Example:
    import timm

    model = timm.create_model("resnet50", **({"layers": (1, 1, 1, 1)} if small else {}))
    # timm starts each branch's last scale at 0, which would leave most gradients 0 and unchecked.
    # At 1 they are chaotic, and bfloat16 keeps no digit of them.
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(parameter, 0.1)
    model, images, labels = _images(model, 64, small)
    layout = torch.channels_last
    return Example(model.to(memory_format=layout), images.to(memory_format=layout), labels)


def vit(small: bool) -> Example:
    import timm

    sizes = {"depth": 2, "embed_dim": 192, "img_size": 64} if small else {}
    return _images(timm.create_model("vit_base_patch16_224", **sizes), 32, small)


# The slowest to compile come first.
MODELS: dict[str, Callable[[bool], Example]] = {
    build.__name__: build for build in (resnet50, bert, gpt2, vit, llama)
}
