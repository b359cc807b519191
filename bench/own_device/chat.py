"""A model of Llama 3.2 1B's shape, with random float16 weights, through `LlamaForCausalLM`."""

import functools
from typing import Any

import torch

from bench.harness.trials import Trial
from bench.own_device.common import compiled, growth, measured, opened


def shape(small: bool) -> dict[str, int]:
    layers, width, inner, heads, shared, words = (
        (1, 128, 256, 4, 2, 512) if small else (16, 2048, 8192, 32, 8, 128_256)
    )
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "vocab_size": words,
    }


def depth(small: bool) -> int:
    """How many tokens the cache holds when the timing starts."""
    return 64 if small else 2048


def prompt_length(small: bool) -> int:
    return 32 if small else 512


TOKENS = 128


def _model(device: torch.device, small: bool) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**shape(small), tie_word_embeddings=True, max_position_embeddings=8192)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


def _decoder(where: str, small: bool, room: int) -> tuple[Any, Any]:
    """A function that gives the next token to the host, and one that starts the chat again."""
    from transformers import StaticCache

    model = _model(device := opened(where), small)
    cache = StaticCache(model.config, depth(small) + room)
    prompt = torch.randint(model.config.vocab_size, (1, depth(small))).to(device)
    last = prompt[:, -1:].clone()

    def choose() -> torch.Tensor:
        return model(last, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    choose_compiled = compiled(choose, where, mode="reduce-overhead")

    @torch.no_grad()
    def restart() -> None:
        cache.reset()
        model(prompt, past_key_values=cache, logits_to_keep=1)

    return torch.no_grad()(lambda: last.copy_(choose_compiled()).item()), restart


def token(where: str, small: bool) -> Trial:
    step, restart = _decoder(where, small, 2 * TOKENS)
    restart()
    for _ in range(5):
        step()
    yield None
    yield measured(step, TOKENS, where)


def endurance(where: str, small: bool) -> Trial:
    """Memory does not depend on the model's size, so this one is always small."""
    step, restart = _decoder(where, True, TOKENS)
    restart()
    step()
    yield None
    yield growth(lambda number: step() if number % 100 else restart(), small)


def _generate(cache: str, where: str, small: bool) -> Trial:
    """The prompt has 32 tokens. Its time counts towards that of each new token."""
    model = _model(device := opened(where), small)
    prompt = torch.randint(model.config.vocab_size, (1, 32)).to(device)

    def run(tokens: int = TOKENS) -> list[int]:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "max_cache_len": 256}
        if cache != "static":
            del lengths["max_cache_len"]
        made = model.generate(prompt, do_sample=False, cache_implementation=cache, **lengths, **how)
        return made[0].tolist()

    how = {"disable_compile": True}
    expected = run(16)
    if where == "cuda" and cache == "static":
        how = {}  # Transformers then compiles it with CUDA graphs.
    else:
        model.forward = compiled(model.forward, where)
    agrees = run(16) == expected
    run()
    yield None
    yield measured(run, 3, where, TOKENS) | {"eager's tokens": agrees}


def new_lengths(where: str, small: bool) -> Trial:
    """Tokens at lengths that a growing cache has not had, and then at those same lengths."""
    from transformers import DynamicCache

    model = _model(device := opened(where), small)
    forward, last = compiled(model.forward, where), torch.ones(1, 1, dtype=torch.long).to(device)

    @torch.no_grad()
    def chat(tokens: int) -> dict[str, Any]:
        cache = DynamicCache(config=model.config)
        model(last.expand(1, 260), past_key_values=cache)

        def step() -> None:
            forward(last, past_key_values=cache).logits.argmax().item()

        measured(step, 16, where)
        return measured(step, tokens, where)

    chat(1)
    yield None
    new, old = chat(TOKENS), chat(TOKENS)
    yield new | {f"{name} at old lengths": old[name] for name in old if name.startswith("ms")}


generate_static = functools.partial(_generate, "static")
generate_growing = functools.partial(_generate, "dynamic")
