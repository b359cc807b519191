"""Runs, on the device that is here, the schedules that another GPU would get."""

import contextlib
import dataclasses
from collections.abc import Iterator
from unittest import mock

from slang_inductor.codegen import generate
from slang_inductor.codegen.schedules.schedule import IllegalSchedule
from slang_inductor.codegen.sorting.schedule import SortBounds, Sorting
from slang_inductor.description import Description
from slang_inductor.ir import Facts, Kernel
from slang_inductor.runtime.device import Device
from slang_inductor.toolchain.choice import toolchain_for
from slang_inductor.tuning import variants

# The workarounds that follow from a GPU's maker. Probes decide the others, on the device itself.
_BORROWED_FAULTS = {"misuses_long_quotients", "no_matrices_in_structs"}


@contextlib.contextmanager
def schedules_of(other: Description, device: Device) -> Iterator[None]:
    """Subgroups and matrices keep the sizes that they have here, and must be no larger than the
    other's. A schedule with more threads or shared memory than there are here gives way to the
    one that the other would choose within those limits.
    """
    own = device.description
    limited = [
        dataclasses.replace(
            other, max_threads=min(own.max_threads, other.max_threads), shared_bytes=n
        )
        for n in range(own.shared_bytes, 0, -4096)
    ]

    def choose(kernel: Kernel, sizes: Facts, _: Description) -> generate.AnySchedule:
        for described in (other, *limited):
            schedule = generate.choose(kernel, sizes, described)
            with contextlib.suppress(IllegalSchedule):
                generate.check(schedule, kernel, own)
                if isinstance(schedule, Sorting):
                    schedule.check_sizes(SortBounds.of(kernel, sizes), own)
                return schedule
            if isinstance(schedule, Sorting):  # Its tables grow with the number of subgroups.
                return generate.choose(kernel, sizes, own)
        raise IllegalSchedule(f"{own.name} can run none of {other.name}'s for {kernel.name}")

    faults = *own.faults, *sorted(_BORROWED_FAULTS.intersection(other.faults))
    changed = dataclasses.replace(own, faults=faults)
    with (
        mock.patch.object(variants, "choose", choose),
        mock.patch.multiple(
            device, description=changed, toolchain=toolchain_for(changed), _loading={}
        ),
    ):
        yield
