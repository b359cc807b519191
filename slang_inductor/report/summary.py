"""The report that `explain` returns."""

import collections
import os
from dataclasses import dataclass, field
from pathlib import Path

from slang_inductor.report import page
from slang_inductor.report.model import FallbackReport, GraphReport, KernelReport, RegionReport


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
        Path(path).write_text(page.document(self._repr_html_()), "utf-8", "backslashreplace")

    def _repr_html_(self) -> str:
        idle = [] if self.devices else ["No kernel ran."]
        return page.fragment([*self._notes(), *idle], self.graphs)

    def _notes(self) -> list[str]:
        devices = [f"On {'; '.join([name, *notes])}" for name, notes in self.devices.items()]
        return devices + [f"Graph break: {reason}" for reason in self.graph_breaks]

    def __repr__(self) -> str:
        lines = self._notes()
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
