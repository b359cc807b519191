"""The parts of a report."""

from dataclasses import dataclass, field


@dataclass
class KernelReport:
    """One kernel of a graph. Like layers share it, and each is one of its `calls`."""

    name: str
    target: str
    ops: tuple[str, ...]
    lines: tuple[str, ...]
    """The user's source lines that it came from."""
    schedule: str
    source: str
    """Its Slang: one shader, or several if a reduction is split."""
    calls: int = 0
    seconds: float | None = None
    """The device's time for one call. There is none for a batch, as in an optimizer."""
    bytes: int | None = None
    """What that call reads and writes."""
    _lineage: tuple[str, ...] = field(default=(), repr=False)


@dataclass
class FallbackReport:
    op: str
    reason: str
    lines: tuple[str, ...]


@dataclass
class RegionReport:
    """One Vulkan submit."""

    kernels: int
    bytes_to_device: int
    bytes_from_device: int
    steps: range = range(0)
    """Which of the graph's kernels and ATen calls it has, in the order in which they run."""


@dataclass
class BufferReport:
    """One buffer in Vulkan's heap."""

    name: str
    bytes: int
    offset: int
    steps: range
    copied_in: bool
    copied_back: bool


@dataclass
class GraphReport:
    kind: str
    """'inference', 'forward' or 'backward'."""
    kernels: list[KernelReport] = field(default_factory=list)
    fallbacks: list[FallbackReport] = field(default_factory=list)
    regions: list[RegionReport] = field(default_factory=list)
    heap_bytes: int = 0
    """The Vulkan memory that a call takes, beside resident weights and saved tensors."""
    live_bytes: int = 0
    """The largest sum of buffers in that heap that are live together."""
    planned_bytes: int = 0
    """The same without padding and without the schedules' scratch memory."""
    buffers: list[BufferReport] = field(default_factory=list)
