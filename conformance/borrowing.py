"""Runs, on the device that is here, the schedules that another GPU would get."""

import contextlib
import dataclasses
from collections.abc import Iterator
from unittest import mock

from slang_inductor.codegen import generate
from slang_inductor.codegen.schedules.schedule import IllegalSchedule
from slang_inductor.description import Description
from slang_inductor.ir import Facts, Kernel
from slang_inductor.runtime.device import Device
from slang_inductor.toolchain.choice import toolchain_for
from slang_inductor.tuning import variants

# The workarounds that change how tiles are held. Probes decide the others, on the device itself.
_BORROWED_FAULTS = {"no_matrices_in_structs"}


@contextlib.contextmanager
def schedules_of(other: Description, device: Device) -> Iterator[None]:
    """Subgroups and matrices keep the sizes that they have here, and must be no larger than the
    other's. Tiles that take more shared memory than there is here give way to its next best.
    """
    own = device.description

    def choose(kernel: Kernel, sizes: Facts, _: Description) -> generate.AnySchedule:
        for shared_bytes in range(other.shared_bytes, 0, -4096):
            schedule = generate.choose(
                kernel, sizes, dataclasses.replace(other, shared_bytes=shared_bytes)
            )
            with contextlib.suppress(IllegalSchedule):
                generate.check(schedule, kernel, own)
                return schedule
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
