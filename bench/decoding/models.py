"""Transformers' models with a static cache, in bfloat16 on CUDA and float16 on the device."""

from typing import Any

import torch

from bench.decoding.common import COMPILERS, bandwidth_figures, device_for, gpu_seconds
from bench.harness.trials import Trial
from bench.own_device import chat
from bench.own_device.common import measured
from examples import four_bits

_ROOM = 256


def config_of(name: str, small: bool) -> Any:
    """Llama 3.2 1B, Qwen2.5 1.5B, and GPT-2 with room for the same cache."""
    import transformers

    tied = {"tie_word_embeddings": True, "max_position_embeddings": 8192}
    if name == "Llama":
        return transformers.LlamaConfig(**chat.shape(small), **tied)
    if name == "Qwen":
        sizes = dict(zip(chat.shape(small), (28, 1536, 8960, 12, 2, 151_936), strict=True))
        return transformers.Qwen2Config(**(chat.shape(small) if small else sizes), **tied)
    tiny = {"n_layer": 1, "n_embd": 128, "n_head": 2, "vocab_size": 99}
    return transformers.GPT2Config(n_positions=4096, **(tiny if small else {}))


def model_of(config: Any, bits: int, device: torch.device) -> Any:
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    return four_bits.quantise(model) if bits == 4 else model


def _model(name: str, bits: int, device: torch.device, small: bool) -> Any:
    model = model_of(config_of(name, small), bits, device)
    torch.get_device_module(device).empty_cache()  # All trials share the GPU's memory.
    return model


def cache_of(model: Any, batch: int, length: int, filled: int) -> Any:
    from transformers import StaticCache

    config, cache = model.config, StaticCache(model.config, length)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    shape = batch, heads, filled, config.hidden_size // config.num_attention_heads
    like = next(each for each in model.parameters() if each.is_floating_point())
    for layer in range(config.num_hidden_layers):
        cache.update(*torch.randn(2, *shape, dtype=like.dtype, device=like.device), layer)
    return cache


def _bytes(model: Any, cache: Any) -> tuple[int, int]:
    """Of the weights, and of the whole cache."""
    weights = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    return weights, sum(2 * layer.keys.nbytes for layer in cache.layers)


@torch.no_grad()
def token(name: str, bits: int, batch: int, how: str, small: bool) -> Trial:
    model, depth = _model(name, bits, device := device_for(how), small), chat.depth(small)
    cache = cache_of(model, batch, depth + _ROOM, depth)
    last = torch.ones(batch, 1, dtype=torch.long, device=device)

    def logits() -> torch.Tensor:
        return model(last, past_key_values=cache, logits_to_keep=1).logits

    def choose() -> tuple[torch.Tensor, torch.Tensor]:
        return (found := logits()).argmax(-1), found

    def rewind() -> None:
        for layer in cache.layers:
            layer.cumulative_length.fill_(depth)

    compiled, expected = torch.compile(choose, **COMPILERS[how]), logits().float()
    for _ in range(4):
        rewind()
        error = (compiled()[1] - expected).norm() / expected.norm()
    memory = torch.get_device_module(device)
    yield None
    memory.reset_peak_memory_stats()
    figures = measured(lambda: last.copy_(compiled()[0]).tolist(), chat.TOKENS, device.type)
    weights, cached = _bytes(model, cache)
    figures["peak over weights and cache"] = memory.max_memory_allocated() / (weights + cached)
    rewind()
    seconds, read = gpu_seconds(compiled, device), weights + cached * depth // (depth + _ROOM)
    figures |= bandwidth_figures(seconds, read, device, small)
    yield figures | {"relative error of the logits": error.item()}


@torch.no_grad()
def prompt(bits: int, small: bool) -> Trial:
    """Into an empty cache. The host reads the first new token."""
    device, length = device_for("device"), chat.prompt_length(small)
    model = _model("Llama", bits, device, small)
    cache = cache_of(model, 1, length + _ROOM, 1)
    tokens = torch.randint(model.config.vocab_size, (1, length)).to(device)

    @torch.compile(backend="slang")
    def choose() -> torch.Tensor:
        for layer in cache.layers:
            layer.cumulative_length.zero_()
        return model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    for _ in range(3):
        choose().item()
    yield None
    torch.slang.reset_peak_memory_stats()
    figures = measured(lambda: choose().item(), 2 if small else 20, "slang")
    peak = torch.slang.max_memory_allocated() / sum(_bytes(model, cache))
    yield figures | {"peak over weights and cache": peak}
