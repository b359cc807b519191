"""Which buffers cross between the host and the device, when, and how long each lives there."""

import itertools
import types
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Op:
    """A kernel, or something that the host runs on torch's tensors."""

    on_device: bool
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    covers: tuple[str, ...] = ()
    """Those of `writes` in which nothing of the old content remains."""


@dataclass(frozen=True)
class Region:
    """A run of kernels that is one submit."""

    ops: range
    copy_in: tuple[str, ...]
    copy_out: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    regions: tuple[Region, ...]
    lifetimes: Mapping[str, range]
    """For each buffer on the device, the ops during which it holds its memory."""


def plan_copies(
    ops: Sequence[Op],
    inputs: Collection[str],
    outputs: Collection[str],
    shared: Collection[str] = (),
) -> Plan:
    """The host has `inputs` at the start and needs `outputs` at the end. Both sides use `shared`
    buffers in the device's memory, so those are never copied.

    Two kernels, and a call of ATen between them that needs only `a`:

    >>> ops = [Op(True, ("x",), ("a", "b")), Op(False, ("a",), ("c",))]
    >>> ops.append(Op(True, ("b", "c"), ("y",)))
    >>> for region in plan_copies(ops, inputs=["x"], outputs=["y"]).regions:
    ...     print(region)
    Region(ops=range(0, 1), copy_in=('x',), copy_out=('a',))
    Region(ops=range(2, 3), copy_in=('c',), copy_out=('y',))
    """
    runs = []
    for on_device, group in itertools.groupby(range(len(ops)), lambda at: ops[at].on_device):
        members = list(group)
        if on_device:
            runs.append(range(members[0], members[-1] + 1))
    run_of = {at: run for run in runs for at in run}
    copy_in: dict[range, list[str]] = {run: [] for run in runs}
    copy_out: dict[range, list[str]] = {run: [] for run in runs}
    lifetimes: dict[str, range] = {}
    # A buffer in neither is the same on both sides, or has no content yet.
    newer_on_host = set(inputs)
    newer_on_device: dict[str, range] = {}

    def hold(name: str, at: int) -> None:
        known = lifetimes.get(name, range(at, at + 1))
        lifetimes[name] = range(min(known.start, at), max(known.stop, at + 1))

    def bring_to_host(name: str) -> None:
        if (run := newer_on_device.pop(name, None)) is not None:
            copy_out[run].append(name)
            hold(name, run[-1])

    for at, op in enumerate(ops):
        for name in dict.fromkeys(op.reads + op.writes):
            needs_content = name in op.reads or name not in op.covers
            if op.on_device or name in shared:
                hold(name, at)
            if name in shared:
                continue
            if op.on_device:
                if needs_content and name in newer_on_host:
                    copy_in[run_of[at]].append(name)
                    hold(name, run_of[at].start)
                newer_on_host.discard(name)
                if name in op.writes:
                    newer_on_device[name] = run_of[at]
            else:
                if needs_content:
                    bring_to_host(name)
                if name in op.writes:
                    newer_on_device.pop(name, None)
                    newer_on_host.add(name)
    for name in sorted(outputs):
        bring_to_host(name)
    regions = (Region(run, tuple(copy_in[run]), tuple(copy_out[run])) for run in runs)
    return Plan(tuple(regions), types.MappingProxyType(lifetimes))
