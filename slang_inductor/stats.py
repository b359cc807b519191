"""The running totals behind `counters()`."""

import contextlib
import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass(slots=True)
class Totals:
    launches: int = 0
    submits: int = 0
    bytes_to_device: int = 0
    bytes_from_device: int = 0
    kernels_compiled: int = 0
    tuning_trials: int = 0
    cpu_fallbacks: int = 0


totals = Totals()
_OF_THE_PROGRAM = ("launches", "submits", "bytes_to_device", "bytes_from_device", "cpu_fallbacks")


def counters() -> dict[str, int]:
    """Returns this process's running totals. Subtract two results to measure a call."""
    return dataclasses.asdict(totals)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For launches and copies that are the compiler's own, not the user's program."""
    before = counters()
    try:
        yield
    finally:
        for name in _OF_THE_PROGRAM:
            setattr(totals, name, before[name])
