"""The part of a program that is planned for a device with memory of its own.

A segment is a stretch of the graph whose sizes are all known when it begins. It takes one heap. Its
regions are the runs of kernels between calls of ATen, and each of those is one submit.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from slang_inductor.ir import Index
from slang_inductor.planning.copies import Plan


@dataclass(frozen=True)
class Extent:
    """A buffer's bytes, counted from its tensor's first element."""

    start: Index
    stop: Index
    dense: bool = True
    """False if the gaps between its elements may be another tensor's."""


@dataclass(frozen=True)
class PlannedLaunch:
    kernel: str
    buffers: tuple[tuple[str, Index], ...]
    """For each of the kernel's buffers: the one that it lies in, and at which byte."""
    sizes: tuple[Index, ...]


@dataclass(frozen=True)
class SharedBuffer:
    """One that ATen uses where it lies, in the device's memory."""

    dtype: str
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]


@dataclass(frozen=True)
class Segment:
    name: str
    target: int
    """Its place among the program's targets."""
    plan: Plan
    launches: Mapping[int, PlannedLaunch]
    """By their place among the plan's ops."""
    extents: Mapping[str, Extent]
    shared: Mapping[str, SharedBuffer]
    sizes: tuple[str, ...] = ()
    """The variables of all its indices."""
    saved: tuple[str, ...] = ()
    """Outputs that only the backward reads. They stay on the device."""
    borrowed: tuple[str, ...] = ()
    """Inputs that are only read, and may be on the device already."""
    keeps_weights: bool = False
