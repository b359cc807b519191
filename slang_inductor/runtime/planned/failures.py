"""Takes the failed checks of kernels, such as a bad index, to the caller that launched them.

With CPU tensors a call waits for its kernels, and raises its own failures. With CUDA tensors it
does not wait, so they are kept for the same thread's next call.
"""

import logging
import threading
import weakref

from slang_inductor.errors import KernelAssertionError

_log = logging.getLogger(__name__)


class Failures:
    """Those of one caller on one device. A submit's are added once it has run."""

    def __init__(self) -> None:
        self.found: list[KernelAssertionError] = []
        self.awaited = 0
        """The last submit that has checks, or 0 if the caller has seen the outcome of all."""

    def raise_first(self) -> None:
        for first in self.found[:1]:
            self.found.clear()
            raise first


class Caller:
    """A thread of the user's. The threads on which autograd runs its backwards act for it."""

    def __init__(self) -> None:
        self._deferred: dict[object, Failures] = {}

    def failures_on(self, device: object) -> Failures:
        if (failures := self._deferred.get(device)) is None:
            self._deferred[device] = failures = Failures()
            weakref.finalize(failures, _log_unraised, failures.found)
        return failures


def _log_unraised(found: list[KernelAssertionError]) -> None:
    for failure in found:
        _log.error("A thread ended before this error of its last call was known: %s", failure)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.caller = Caller()


this_thread = _ThisThread()
