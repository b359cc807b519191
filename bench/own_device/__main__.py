"""Chat, training and eager ops on the slang device, beside llama.cpp and Inductor on CUDA.

Each trial has a process of its own, since the device breaks CUDA's backward in its process. Times
are medians of wall time.
"""

import sys
from functools import partial

from bench.harness import trials
from bench.own_device import chat, eager, llama_cpp, training

TRIALS = {
    "token, slang": partial(chat.token, "slang"),
    "token, Inductor": partial(chat.token, "cuda"),
    "token, llama.cpp": partial(llama_cpp.speed, "token", 16),
    "generate with a static cache, slang": partial(chat.generate_static, "slang"),
    "generate with a static cache, Inductor": partial(chat.generate_static, "cuda"),
    "generate with a growing cache, slang": partial(chat.generate_growing, "slang"),
    "generate with a growing cache, Inductor": partial(chat.generate_growing, "cuda"),
    "new lengths of a growing cache, slang": partial(chat.new_lengths, "slang"),
    "training step, slang": partial(training.step, "slang"),
    "training step, Inductor": partial(training.step, "cuda"),
    "host time of eager ops, slang": partial(eager.host_time, "slang"),
    "uncompiled GPT-2, slang": partial(eager.gpt2, "slang"),
    "uncompiled ResNet-50, slang": partial(eager.resnet50, "slang"),
    "memory over a long chat, slang": partial(chat.endurance, "slang"),
    "memory over a long training, slang": partial(training.endurance, "slang"),
}

if __name__ == "__main__":
    sys.exit(trials.main("bench.own_device", __doc__, TRIALS))
