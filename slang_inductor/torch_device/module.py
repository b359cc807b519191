"""`torch.slang`: what users call, and what torch asks of a device's module."""

import contextlib
import os
import secrets
from typing import Any

import torch

from slang_inductor.errors import TargetError
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.torch_device import generator

_process = os.getpid()
_initialized = True  # Without it, checkpointing would not save the random state.


def _only(device: Any) -> streamed.StreamedDevice:
    """Takes a device in any of torch's spellings."""
    if isinstance(device, int):
        is_ours = device <= 0
    else:
        named = torch.device(streamed.DEVICE_TYPE if device is None else device)
        is_ours = named.type == streamed.DEVICE_TYPE and not named.index
    if not is_ours:
        raise TargetError(f"{device!r} is not slang:0, which is this process's one slang device.")
    return streamed.current()


def synchronize(device: Any = None) -> None:
    """Waits for all work on the device, and raises the error of any check that failed."""
    _only(device).stream.synchronize()


def memory_allocated(device: Any = None) -> int:
    """The bytes that tensors hold."""
    return _only(device).memory.allocated


def max_memory_allocated(device: Any = None) -> int:
    return _only(device).memory.peak


def reset_peak_memory_stats(device: Any = None) -> None:
    _only(device).memory.peak = memory_allocated()


def memory_reserved(device: Any = None) -> int:
    """The bytes that tensors hold, and those that are kept for new ones."""
    return _only(device).memory.reserved


def empty_cache() -> None:
    """Gives the memory that no tensor uses back to the driver."""
    streamed.current().planned.trim()


def manual_seed(seed: int) -> None:
    generator.restart(int(seed))


def seed() -> None:
    generator.restart(secrets.randbits(64))


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    return generator.seed()


def get_rng_state(device: Any = None) -> torch.Tensor:
    _only(device)
    return generator.state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    _only(device)
    generator.restore(new_state)


def get_device_name(device: Any = None) -> str:
    return _only(device).name


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_available() -> bool:
    return True


is_initialized = is_available


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    _only(device)


class device(contextlib.nullcontext):
    def __init__(self, device: Any) -> None:
        super().__init__()
        _only(device)


def _is_in_bad_fork() -> bool:
    return os.getpid() != _process
