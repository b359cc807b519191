"""A step of GPT-2 with 6 layers on 8 rows of 512: autocast, clipping and an uncompiled AdamW."""

from collections.abc import Callable
from typing import Any

import torch

from bench.harness.trials import Trial
from bench.own_device.common import compiled, growth, measured, opened


def stepper(where: str, small: bool, compiles: bool = True) -> Callable[[], float]:
    """The step takes its batch from the host, and gives the host its loss."""
    from transformers import GPT2Config, GPT2LMHeadModel

    device = opened(where)
    sizes: dict[str, Any] = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 99}
    config = GPT2Config(use_cache=False, **(sizes if small else {"n_layer": 6}))
    model = GPT2LMHeadModel(config).to(device).train()
    batch = torch.randint(config.vocab_size, (2, 16) if small else (8, 512))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    forward = compiled(model, where) if compiles else model

    def step() -> float:
        tokens = batch.to(device)
        with torch.autocast(where, torch.bfloat16):
            loss = forward(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def step(where: str, small: bool) -> Trial:
    train, memory = stepper(where, small), torch.get_device_module(where)
    first, *_ = (train() for _ in range(3))
    memory.empty_cache()
    yield None
    memory.reset_peak_memory_stats()
    figures = measured(train, 20, where)
    yield figures | {
        "peak MB allocated": memory.max_memory_allocated() / 1e6,
        "MB reserved": memory.memory_reserved() / 1e6,
        "loss": f"{first:.3f} to {train():.3f}",
    }


def endurance(where: str, small: bool) -> Trial:
    """Memory does not depend on the model's size, so this one is always small."""
    train = stepper(where, True)
    train()
    yield None
    yield growth(lambda _: train(), small)
