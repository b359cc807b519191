"""Builds a report by watching one call."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from slang_inductor import calling
from slang_inductor.codegen.program import Program
from slang_inductor.report.model import (
    FallbackReport,
    GraphReport,
    KernelReport,
    RegionReport,
    Report,
)
from slang_inductor.runtime.graph import Graph
from slang_inductor.runtime.observer import Observer, observing
from slang_inductor.runtime.variants import Variants

if TYPE_CHECKING:
    from slang_inductor.runtime.vulkan.layout import Layout


class Collector(Observer):
    def __init__(self) -> None:
        self.report = Report()
        self._graphs: dict[Graph, GraphReport] = {}
        self._kernels: dict[tuple[Variants, object], KernelReport] = {}
        self._current = GraphReport("")

    def graph(self, graph: Graph) -> None:
        if graph not in self._graphs:
            fallbacks = [FallbackReport(f.op, f.reason, f.origin.lines) for f in graph.fallbacks]
            self._graphs[graph] = GraphReport(graph.kind, fallbacks=fallbacks)
            self.report.graphs.append(self._graphs[graph])

    def call(self, arguments: Sequence[Any], graph_break: str | None) -> None:
        self.report.graph_breaks += [graph_break] if graph_break else []

    def launch(self, kernel: Variants, program: Program) -> None:
        graph = next((each for each in self._graphs if kernel in each.kernels), None)
        if graph is None:  # Another thread's call began before ours.
            return
        self._current = self._graphs[graph]
        self.report.devices[kernel.device.name] = kernel.device.workarounds
        if (key := (kernel, program.schedule)) not in self._kernels:
            origins = graph.kernels[kernel]
            self._kernels[key] = KernelReport(
                kernel.kernel.name,
                kernel.device.target,
                ops=tuple(dict.fromkeys(op for origin in origins for op in origin.ops)),
                lines=tuple(dict.fromkeys(line for origin in origins for line in origin.lines)),
                schedule=str(program.schedule),
                source="\n".join(dispatch.shader.source for dispatch in program.dispatches),
            )
            self._current.kernels.append(self._kernels[key])
        self._kernels[key].calls += 1

    def region(self, layout: "Layout", index: int, bytes_in: int, bytes_out: int) -> None:
        graph, kernels = self._current, len(layout.segment.plan.regions[index].ops)
        graph.regions.append(RegionReport(kernels, bytes_in, bytes_out))
        graph.heap_bytes = max(graph.heap_bytes, sum(layout.heap.chunks))
        graph.live_bytes = max(graph.live_bytes, layout.heap.peak)


def explain(
    fn: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Compiles `fn`, calls it once, and reports its kernels, fallbacks and copies.

    If a result requires gradients the backward runs too, and leaves every `.grad` as it was.
    """
    compiled = calling.compiled(fn, options)
    with observing(Collector()) as collector:
        calling.backward(compiled(*args, **kwargs))
    return collector.report
