"""Opens a device once, since what one graph leaves there, another finds by its address."""

import functools
import threading
from collections.abc import Callable, Hashable

from slang_inductor.runtime.planned import trust
from slang_inductor.runtime.planned.device import PlannedDevice

Kind = Callable[..., PlannedDevice]

lock = threading.RLock()
"""To be held from the listing of the hardware until it is open."""


@functools.cache
def unprobed(kind: Kind, hardware: Hashable, cuda_index: int | None) -> PlannedDevice:
    """For kernels that are compiled already, whatever the probes would find."""
    return kind(hardware, cuda_index)


@functools.cache
def probed(kind: Kind, hardware: Hashable, cuda_index: int | None) -> PlannedDevice:
    device = unprobed(kind, hardware, cuda_index)
    trust.establish(device)
    return device
