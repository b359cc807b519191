"""A process with its own empty caches, which runs the steps of the tasks that it is sent."""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

from bench.harness.settings import Figures, Settings, Task, Trial

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "SLANG_INDUCTOR_CACHE_DIR")


@dataclass(frozen=True)
class Reply:
    figures: dict[str, Figures]
    # The worker is dead, or its CUDA context is.
    fatal: bool = False
    out_of_memory: bool = False


class Worker:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, settings, scratch))
        self._process.start()
        theirs.close()

    def request(self, step: Literal["prepare", "measure"], task: Task) -> None:
        # A death is reported by `reply`.
        with contextlib.suppress(OSError):
            self.connection.send((step, task))

    def reply(self, task: Task) -> Reply:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
        status = self._process.exitcode
        failure = "timed out" if status == -signal.SIGALRM else f"crashed with status {status}"
        return Reply({case: {"failure": failure} for case in task.cases}, fatal=True)

    def kill(self) -> None:
        """Ends the worker and the compilers that it started."""
        assert self._process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def join(self) -> None:
        self._process.join()
        self.connection.close()


def _isolate(settings: Settings, scratch: Path) -> None:
    os.setpgid(0, 0)
    caches = Path(tempfile.mkdtemp(dir=scratch))
    for variable in _CACHE_VARIABLES:
        os.environ[variable] = str(caches / variable.lower())
    if settings.inductor_compile_threads is not None:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(settings.inductor_compile_threads)
    # The alarm keeps its default action, which ends even a process that is stuck in a driver.
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)


def _serve(connection: Connection, settings: Settings, scratch: Path) -> None:
    _isolate(settings, scratch)
    # torch reads the environment as it is imported.
    from bench.harness import device

    suite = importlib.import_module(f"bench.suites.{settings.suite}")
    if settings.device == "cuda":
        device.share_gpu(scratch / "gpu.lock")

    trials: dict[Task, Trial] = {}
    while True:
        try:
            step, task = connection.recv()
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_REAL, settings.timeout_seconds)
        try:
            if step == "prepare":
                trials[task] = suite.Trial(task, settings)
                reply = Reply(trials[task].prepare())
            else:
                reply = Reply(trials.pop(task).measure())
        except Exception as error:
            trials.pop(task, None)
            reply = _failure(task, error, fatal=not device.is_usable())
        if not reply.fatal:
            # Compilation leaves tensors in reference cycles.
            if step == "prepare":
                gc.collect()
            device.release_memory()
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(reply)


def _failure(task: Task, error: Exception, fatal: bool) -> Reply:
    trace = "".join(traceback.format_exception(error))
    message = " ".join(str(error).split())[:300]
    figures = {"failure": f"{type(error).__name__}: {message}", "traceback": trace}
    # Compilers wrap the allocator's error in their own, and the libraries have theirs.
    out_of_memory = "out of memory" in trace or "ALLOC_FAILED" in trace
    return Reply(dict.fromkeys(task.cases, figures), fatal, out_of_memory)
