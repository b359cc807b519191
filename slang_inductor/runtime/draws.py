"""Keeps the compiler's own runs out of the user's random numbers."""

import contextlib
from collections.abc import Iterator

import torch

from slang_inductor.runtime.streamed import device as streamed


@contextlib.contextmanager
def undone() -> Iterator[None]:
    """Puts the generator of every device that is in use back as it was."""
    gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())
    with contextlib.ExitStack() as forks:
        forks.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        if streamed.opened:
            forks.enter_context(torch.random.fork_rng([0], device_type=streamed.DEVICE_TYPE))
        yield
