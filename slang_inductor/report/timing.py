"""Times a launch where it happens, on its own tensors, and leaves them as they were."""

import statistics

from slang_inductor.codegen.generate import ScheduledKernel
from slang_inductor.stats import uncounted
from slang_inductor.tuning.site import Site

_REPEATS = 3


def seconds(site: Site, scheduled: ScheduledKernel) -> float:
    updated = site.kernel.reads & site.kernel.writes
    with uncounted(), site.preserving(updated) as restore:
        return statistics.median(site.seconds(scheduled, lambda: restore(updated), _REPEATS))


def bytes_moved(site: Site) -> int:
    """Counts each buffer's span once if it is read, and once if it is written."""
    kernel = site.kernel
    names = (*kernel.reads, *kernel.writes)
    return sum(site.size(name) * kernel.buffers[name].itemsize for name in names)
