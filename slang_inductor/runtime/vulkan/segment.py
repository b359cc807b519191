"""A planned stretch of a graph, as the wrapper module declares it. Sizes are still symbolic."""

from dataclasses import dataclass, field

import torch

from slang_inductor.ir import Index
from slang_inductor.planning.copies import Plan
from slang_inductor.runtime.variants import Variants


@dataclass(frozen=True)
class Extent:
    """A buffer's bytes, counted from its tensor's first element."""

    start: Index
    stop: Index
    dense: bool = True
    """False if the gaps between its elements may be another tensor's."""


@dataclass(frozen=True)
class Step:
    kernel: Variants
    buffers: tuple[tuple[str, Index], ...]
    """For each of the kernel's buffers: the one that it lies in, and at which byte."""
    sizes: tuple[Index, ...]


@dataclass(frozen=True)
class View:
    dtype: torch.dtype
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]


@dataclass(frozen=True)
class Segment:
    plan: Plan
    steps: dict[int, Step]
    """By their place among the plan's ops."""
    extents: dict[str, Extent]
    sizes: tuple[str, ...] = ()
    shared: dict[str, View] = field(default_factory=dict)
    """Buffers that ATen uses in the device's memory."""
    saved: tuple[str, ...] = ()
    """Outputs that only the backward reads. They stay on the device."""
    borrowed: tuple[str, ...] = ()
    """Inputs that are only read, and may be on the device already."""
    keeps_weights: bool = False
