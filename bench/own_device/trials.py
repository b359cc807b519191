"""The trials, and one's run in its process."""

import sys
import traceback
from typing import Any

from bench.own_device import chat, eager, llama_cpp, training

# A trial is a generator. It yields once when it is warm, and then its figures.
TRIALS = {
    "token, slang": (chat.token, "slang"),
    "token, Inductor": (chat.token, "cuda"),
    "token, llama.cpp": (llama_cpp.token, "vulkan"),
    "generate with a static cache, slang": (chat.generate_static, "slang"),
    "generate with a static cache, Inductor": (chat.generate_static, "cuda"),
    "generate with a growing cache, slang": (chat.generate_growing, "slang"),
    "generate with a growing cache, Inductor": (chat.generate_growing, "cuda"),
    "new lengths of a growing cache, slang": (chat.new_lengths, "slang"),
    "training step, slang": (training.step, "slang"),
    "training step, Inductor": (training.step, "cuda"),
    "host time of eager ops, slang": (eager.host_time, "slang"),
    "uncompiled GPT-2, slang": (eager.gpt2, "slang"),
    "uncompiled ResNet-50, slang": (eager.resnet50, "slang"),
    "memory over a long chat, slang": (chat.endurance, "slang"),
    "memory over a long training, slang": (training.endurance, "slang"),
}


def run(name: str, small: bool, all_warm: Any, turn: Any) -> None:
    make, where = TRIALS[name]
    trial = make(where, small)
    try:
        next(trial)
    except Exception:
        sys.exit(f"{name} failed:\n{traceback.format_exc()}")
    finally:
        all_warm.wait()
    with turn:
        figures = next(trial)
        shown = (
            f"{n}: {v:.4g}" if isinstance(v, float) else f"{n}: {v}" for n, v in figures.items()
        )
        print(name, *shown, sep="\n    ", flush=True)
