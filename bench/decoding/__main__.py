"""A token, a prompt and one product, in 16 and 4 bits, beside Inductor and llama.cpp.

Weights are random. `ms` is the median wall time of a call whose result the host reads. `GPU ms` is
by the GPU's own clock. Bandwidth counts weights and the cache's filled part.
"""

import sys
from functools import partial

from bench.decoding import models, product
from bench.harness import trials
from bench.own_device import llama_cpp

_ON_CUDA = "cuda", "Inductor"
TRIALS = {
    **{
        f"{model}, {bits} bits, batch {batch}, {how}": partial(
            models.token, model, bits, batch, how
        )
        for model, bits, batch, compilers in (
            ("Llama", 16, 1, (*_ON_CUDA, "Inductor max-autotune", "device")),
            ("Llama", 16, 4, _ON_CUDA),
            ("Llama", 16, 16, _ON_CUDA),
            ("Llama", 4, 1, (*_ON_CUDA, "device")),
            ("Qwen", 16, 1, _ON_CUDA),
            ("GPT-2", 16, 1, _ON_CUDA),
        )
        for how in compilers
    },
    **{f"prompt, {bits} bits, device": partial(models.prompt, bits) for bits in (16, 4)},
    **{
        f"{work}, {bits} bits, llama.cpp": partial(llama_cpp.speed, work, bits)
        for work in ("token", "prompt")
        for bits in (16, 4)
    },
    **{f"product, 4 bits, {how}": partial(product.one_row, how) for how in (*_ON_CUDA, "device")},
}

if __name__ == "__main__":
    sys.exit(trials.main("bench.decoding", __doc__, TRIALS))
