"""Puts Inductor's own passes and lowerings back, with their faults, for the rest of the process."""

import functools
from unittest import mock

import torch
from torch._inductor import config

from slang_inductor import patches
from slang_inductor.lowering.inductor import decompositions, dropout
from slang_inductor.lowering.memory import writes
from slang_inductor.lowering.ops import overrides


@functools.cache
def switch_off() -> None:
    """Must come before the first compile."""
    config.force_disable_caches = True
    patches.CORRECTIONS.clear()
    mock.patch.object(writes, "race", return_value=None).start()
    mock.patch.object(dropout, "_shows", return_value=False).start()
    decompositions._REPLACED.clear()
    del overrides._OVERRIDES[torch.ops.aten.avg_pool2d_backward]
