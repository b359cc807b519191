"""One line that says what a long compile is doing. Only a terminal or a notebook shows it."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console

_QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.25
# Compiles that follow each other this closely count as one, as those of eager ops do.
_PAUSE_SECONDS = 1.0

Label = str | Callable[[], str]


def is_watched() -> bool:
    console = Console(stderr=True)
    return console.is_jupyter or (console.is_interactive and console.file.isatty())


class _Line:
    """It rewrites itself with a carriage return, which notebooks follow with no widget."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._labels: dict[object, Label] = {}
        self._started = self._ended = -_PAUSE_SECONDS
        self._width = 0
        self._is_ticking = False

    def begin(self, task: object, label: Label) -> None:
        with self._lock:
            if not self._labels and time.monotonic() - self._ended > _PAUSE_SECONDS:
                self._started = time.monotonic()
            self._labels[task] = label
            if not self._is_ticking:
                self._is_ticking = True
                threading.Thread(target=self._tick, name="slang-progress", daemon=True).start()

    def end(self, task: object) -> None:
        with self._lock:
            self._labels.pop(task, None)
            self._ended = time.monotonic()
            if self._width and not self._labels:
                self._show("")

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if not self._labels:
                    self._is_ticking = False
                    return
                *_, label = self._labels.values()
                if (seconds := time.monotonic() - self._started) > _QUIET_SECONDS:
                    self._show(f"slang: {label() if callable(label) else label} ({seconds:.0f} s)")

    def _show(self, text: str) -> None:
        print(f"\r{text:{self._width}}", end="" if text else "\r", file=sys.stderr, flush=True)
        self._width = len(text)


# A thread does not survive a fork, so each process has its own line.
_lines: dict[int, _Line] = {}


@contextlib.contextmanager
def shown(label: Label) -> Iterator[None]:
    """Of several, the line names the one that began last."""
    if not is_watched():
        yield
        return
    line, task = _lines.setdefault(os.getpid(), _Line()), object()
    try:
        line.begin(task, label)
        yield
    finally:
        line.end(task)
