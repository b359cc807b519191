"""Other processes, in which Slang's compiler meets users' code.

Some programs make it crash, and it seldom gives memory back. Neither then harms the user's process.
Nothing that a worker imports may import torch, or each would take seconds to start.
"""

import contextlib
import ctypes
import functools
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import psutil

from slang_inductor.errors import CompileError, TargetError

_Result = TypeVar("_Result")

_MOST_WORKERS = 6
# A worker that has grown this large, or by this much for one large file, makes way for another.
_MOST_KILOBYTES, _MOST_GROWTH = 1_200_000, 450_000
# Not `multiprocessing`, which would run the user's main script again.
_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as own; own.serve()"
_NO_CRASH_DIALOGS = 0x3

# A worker starts apart, so that Ctrl-C reaches the user's process alone.
if sys.platform == "win32":
    _APART: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    _CLOSED_PIPE = OSError
else:
    _APART: dict[str, Any] = {"start_new_session": True}
    _CLOSED_PIPE = BrokenPipeError


def serve() -> None:
    """A worker's life. It ends when its parent's end of the pipe closes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What Slang prints must not get among the replies.
    _crash_quietly()
    with contextlib.suppress(EOFError, _CLOSED_PIPE):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            before = _resident_kilobytes()
            reply: tuple[object, Exception | None]
            try:
                reply = function(*arguments), None
            except Exception as error:
                reply = None, error
                if _is_caught_crash(error):
                    os._exit(1)
            spent = _resident_kilobytes() > min(_MOST_KILOBYTES, before + _MOST_GROWTH)
            pickle.dump((*reply, spent), replies)
            replies.flush()
    os._exit(0)


def _crash_quietly() -> None:
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(_NO_CRASH_DIALOGS)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _is_caught_crash(error: Exception) -> bool:
    """On Windows, ctypes makes an OSError of a crash, and goes on with the library in ruins."""
    if sys.platform != "win32" or not isinstance(error, OSError):
        return False
    return str(error).startswith("exception: ") or (error.winerror or 0) < 0


def _resident_kilobytes() -> int:
    """Not `getrusage`, whose peak starts at the parent's."""
    return int(psutil.Process().memory_info().rss) // 1024


def _stop(process: "subprocess.Popen[bytes]", parent: int) -> None:
    if os.getpid() == parent:
        with contextlib.suppress(_CLOSED_PIPE), process:
            process.kill()


class _Worker:
    def __init__(self) -> None:
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                **_APART,
            )
        except OSError as error:
            raise TargetError(
                f"Your Slang is compiled in another process, and {sys.executable!r} did not "
                f"start: {error}"
            ) from error
        self.stop = weakref.finalize(self, _stop, self.process, os.getpid())

    def ask(self, request: object) -> Any:
        process = self.process
        assert process.stdin and process.stdout
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, _CLOSED_PIPE, pickle.UnpicklingError):
            status = process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise CompileError(
            f"Slang's compiler crashed on this code ({cause}). Recursion, very deep nesting and "
            "bwd_diff of a bwd_diff can cause that."
        )


@functools.cache
def _pool(process: int) -> tuple["queue.LifoQueue[_Worker]", threading.Semaphore]:
    """A forked process must not talk to its parent's workers."""
    return queue.LifoQueue(), threading.Semaphore(_MOST_WORKERS)


def _idle_or_new(idle: "queue.LifoQueue[_Worker]") -> _Worker:
    with contextlib.suppress(queue.Empty):
        while (worker := idle.get_nowait()).process.poll() is not None:
            worker.stop()
        return worker
    return _Worker()


def call(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Returns or raises what the function does in a worker. A crash is a CompileError."""
    idle, permits = _pool(os.getpid())
    with permits:
        worker, spent = _idle_or_new(idle), True  # As it is after a crash or an interrupt.
        try:
            result, error, spent = worker.ask((function, arguments))
        finally:
            if spent:
                worker.stop()
            else:
                idle.put(worker)
    if error:
        raise error
    return result
