"""The decompositions that AOTAutograd applies while it traces: Inductor's, and ours over them."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table

from slang_inductor.lowering.matrices import decompositions as matrices

aten = torch.ops.aten

# One that returns NotImplemented leaves its op whole.
_REPLACED: dict[Any, Callable[..., Any]] = {**matrices.TABLE}


def table() -> dict[Any, Callable[..., Any]]:
    """For the settings that are in force."""
    chosen = {**select_decomp_table(), **_REPLACED}
    if config.fallback_random:
        # Inductor's is a comparison with `rand`, which is not eager's draw on CUDA.
        chosen.pop(aten.bernoulli.default, None)
    return chosen
