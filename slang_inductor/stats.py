"""The running totals behind `counters()`."""

import dataclasses


@dataclasses.dataclass(slots=True)
class Totals:
    launches: int = 0
    submits: int = 0
    bytes_to_device: int = 0
    bytes_from_device: int = 0
    kernels_compiled: int = 0
    tuning_trials: int = 0


totals = Totals()


def counters() -> dict[str, int]:
    """Returns this process's running totals. Subtract two results to measure a call."""
    return dataclasses.asdict(totals)
