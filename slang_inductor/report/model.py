"""The report that `explain` returns."""

import collections
import os
from dataclasses import dataclass, field
from pathlib import Path

from slang_inductor.report import page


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


@dataclass(repr=False)
class Report:
    graphs: list[GraphReport] = field(default_factory=list)
    graph_breaks: list[str] = field(default_factory=list)
    devices: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Each device's name, and what was done differently for lack of a feature."""

    @property
    def kernels(self) -> list[KernelReport]:
        return [kernel for graph in self.graphs for kernel in graph.kernels]

    @property
    def fallbacks(self) -> list[FallbackReport]:
        return [fallback for graph in self.graphs for fallback in graph.fallbacks]

    @property
    def regions(self) -> list[RegionReport]:
        return [region for graph in self.graphs for region in graph.regions]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page, which needs no other file."""
        Path(path).write_text(page.document(self), "utf-8", "backslashreplace")

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def __repr__(self) -> str:
        lines = [f"On {'; '.join([name, *notes])}" for name, notes in self.devices.items()]
        lines += [f"Graph break: {reason}" for reason in self.graph_breaks]
        for number, graph in enumerate(self.graphs, 1):
            lines += [f"Graph {number}, {graph.kind}:", *(f"  {line}" for line in _summary(graph))]
        return "\n".join(lines if self.graphs else [*lines, "Nothing was compiled."])


def _summary(graph: GraphReport) -> list[str]:
    lines = [f"{each.calls} x kernel {each.name}: {', '.join(each.ops)}" for each in graph.kernels]
    fallbacks = collections.Counter((each.op, each.reason) for each in graph.fallbacks)
    lines += [f"{count} x fallback {op}: {reason}" for (op, reason), count in fallbacks.items()]
    lines += [
        f"region {number}: {each.kernels} kernels, {each.bytes_to_device:,} bytes copied in, "
        f"{each.bytes_from_device:,} copied back"
        for number, each in enumerate(graph.regions, 1)
    ]
    if graph.regions:
        lines.append(f"heap: {graph.heap_bytes:,} bytes, for {graph.live_bytes:,} live at once")
    return lines
