"""How workers share one GPU while they prepare.

Compilers pick some kernels by timing them at their first call, and would pick badly on a busy GPU.
So each of those timings, and each check against a reference, holds a lock across processes. Outside
the lock there is only the making of inputs and the single pass of a first call, which Inductor's
minimum over many timings ignores. The lock also lets only one large reference exist at a time.
"""

import contextlib
import fcntl
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch

from slang_inductor.tuning import variants


class _Lock:
    """Re-entrant for the whole process, as a backward runs on autograd's thread."""

    def __init__(self) -> None:
        self.file: IO[str] | None = None
        self.waited_seconds = 0.0
        self._held = False

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        if self.file is None or self._held:
            yield
            return
        # The timeout pauses, so that a worker that hangs with the lock takes no other with it.
        time_left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        start = time.perf_counter()
        fcntl.flock(self.file, fcntl.LOCK_EX)
        self.waited_seconds += time.perf_counter() - start
        signal.setitimer(signal.ITIMER_REAL, time_left)
        self._held = True
        try:
            yield
        finally:
            self._held = False
            fcntl.flock(self.file, fcntl.LOCK_UN)


lock = _Lock()


def share_gpu(lock_path: Path) -> None:
    from torch._inductor.runtime.benchmarking import benchmarker

    lock.file = lock_path.open("w")
    benchmarker.benchmark_gpu = lock.hold()(benchmarker.benchmark_gpu)
    variants.search = lock.hold()(variants.search)


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def release_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def is_usable() -> bool:
    """False after a fault such as an illegal address, which spoils a CUDA context for good."""
    try:
        synchronize()
    except RuntimeError:
        return False
    return True
