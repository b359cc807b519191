"""Gives a device to one thread at a time, and repairs it after a use that did not finish.

Ctrl-C can raise between any two instructions, such as a submit and the line that counts it, and
in a `finally` too. So no use cleans up after itself. It is marked as unfinished before it starts,
and the next holder of the lock who finds the mark rebuilds the state from what is certain.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from slang_inductor.errors import UnsupportedError

_Result = TypeVar("_Result")


class DeviceLock:
    def __init__(self, recover: Callable[[], None]) -> None:
        """`recover` may be interrupted too, and then runs again."""
        self._recover = recover
        self._unfinished = False
        # Uses do not nest, but only this kind of lock knows which thread holds it.
        self._lock = threading.RLock()
        self._is_mine: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]

    def take(self, action: Callable[..., _Result], *arguments: Any) -> _Result:
        """Not a context manager: an interrupt at the start of `__exit__` would keep the lock."""
        if self._is_mine():
            raise UnsupportedError(
                "A signal handler or a finalizer called Slang kernels in the middle of another "
                "call on the same thread. Call them after it has returned."
            )
        try:
            with self._lock:
                return self._run(action, arguments)
        except BaseException:
            self._let_go()  # A debugger can raise as `with` ends, before the release.
            raise

    def take_if_free(self, action: Callable[[], None]) -> None:
        """For finalizers, which may run during a use, or on a thread that a use waits for."""
        if self._is_mine():
            return
        try:
            if self._lock.acquire(blocking=False):
                self._run(action, ())
                self._lock.release()
        except BaseException:
            self._let_go()
            raise

    def _run(self, action: Callable[..., _Result], arguments: Sequence[Any]) -> _Result:
        if self._unfinished:
            self._recover()
        self._unfinished = True
        result = action(*arguments)
        self._unfinished = False
        return result

    def _let_go(self) -> None:
        if self._is_mine():
            self._lock.release()
