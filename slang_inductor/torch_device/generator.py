"""The device's random state: a seed, and how many ops have drawn. Each op gets its own key."""

import hashlib
import struct
import threading

import torch

_STATE = struct.Struct("<QQ")
_lock = threading.Lock()
# It starts where the CPU's did, so a `torch.manual_seed` from before `device()` counts.
_seed, _draws = torch.initial_seed(), 0


def next_seed(given: torch.Generator | None = None) -> int:
    """Torch can make no generator for this device, so a CPU's may be given in its place."""
    global _draws
    if given is not None:
        return int(torch.randint(2**63 - 1, (), generator=given, device=given.device))
    with _lock:
        state, _draws = _STATE.pack(_seed, _draws), _draws + 1
    return int.from_bytes(hashlib.blake2b(state, digest_size=8).digest(), "little") >> 1


def seed() -> int:
    return _seed


def restart(seed: int, draws: int = 0) -> None:
    global _seed, _draws
    with _lock:
        _seed, _draws = seed % 2**64, draws


def state() -> torch.Tensor:
    return torch.tensor([*_STATE.pack(_seed, _draws)], dtype=torch.uint8, device="cpu")


def restore(saved: torch.Tensor) -> None:
    if saved.dtype is not torch.uint8 or saved.numel() != _STATE.size:
        raise ValueError("This is not a state that torch.slang.get_rng_state() returned.")
    restart(*_STATE.unpack(bytes(saved.tolist())))
