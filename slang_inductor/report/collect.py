"""Builds a report by watching one call."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from slang_inductor import calling
from slang_inductor.codegen.generate import ScheduledKernel
from slang_inductor.planning import heap
from slang_inductor.report import skips, timing
from slang_inductor.report.model import (
    BufferReport,
    FallbackReport,
    GraphReport,
    KernelReport,
    RegionReport,
)
from slang_inductor.report.summary import Report
from slang_inductor.runtime.device import DeviceKernel
from slang_inductor.runtime.observer import Observer, OpenProgram, observing
from slang_inductor.runtime.planned.layout import Layout
from slang_inductor.tuning.site import Site
from slang_inductor.tuning.variants import Variant


class Collector(Observer):
    def __init__(self) -> None:
        self.report = Report()
        self._graphs: dict[OpenProgram, GraphReport] = {}
        self._kernels: dict[tuple[DeviceKernel, object], KernelReport] = {}
        self._current = GraphReport("")
        self._first_step = 0

    def graph(self, graph: OpenProgram) -> None:
        if graph not in self._graphs:
            fallbacks = [
                FallbackReport(f.op, f.reason, f.origin.lines) for f in graph.program.fallbacks
            ]
            self._graphs[graph] = GraphReport(graph.program.kind, fallbacks=fallbacks)
            self.report.graphs.append(self._graphs[graph])

    def call(self, arguments: Sequence[Any], graph_break: str | None) -> None:
        self.report.graph_breaks += [graph_break] if graph_break else []

    def launch(self, kernel: DeviceKernel, scheduled: ScheduledKernel) -> None:
        graph = next((each for each in self._graphs if kernel in each.kernels), None)
        if graph is None:  # Another thread's call began before ours.
            return
        self._current = self._graphs[graph]
        self.report.devices[kernel.device.name] = kernel.device.workarounds
        if (key := (kernel, scheduled.schedule)) not in self._kernels:
            origins = kernel.entry.origins
            self._kernels[key] = KernelReport(
                kernel.kernel.name,
                kernel.description.target,
                ops=tuple(dict.fromkeys(op for origin in origins for op in origin.ops)),
                lines=tuple(dict.fromkeys(line for origin in origins for line in origin.lines)),
                schedule=str(scheduled.schedule),
                source="\n".join(dispatch.shader.source for dispatch in scheduled.dispatches),
                _lineage=tuple(dict.fromkeys(op for origin in origins for op in origin.lineage)),
            )
            self._current.kernels.append(self._kernels[key])
        self._kernels[key].calls += 1

    def region(self, layout: Layout, index: int, bytes_in: int, bytes_out: int) -> None:
        graph, ops = self._current, layout.segment.plan.regions[index].ops
        # A later segment's steps follow those of the one before.
        if index == 0:
            self._first_step = max((each.steps.stop for each in graph.regions), default=0)
            buffers = _buffers(layout, self._first_step)
            graph.buffers += buffers
            planned = [each for each in buffers if each.name in layout.segment.plan.lifetimes]
            peak = heap.peak([each.bytes for each in planned], [each.steps for each in planned])
            graph.planned_bytes = max(graph.planned_bytes, peak)
        steps = range(self._first_step + ops.start, self._first_step + ops.stop)
        graph.regions.append(RegionReport(len(ops), bytes_in, bytes_out, steps))
        graph.heap_bytes = max(graph.heap_bytes, sum(layout.heap.chunks))
        graph.live_bytes = max(graph.live_bytes, layout.heap.peak)


def _buffers(layout: Layout, first_step: int) -> list[BufferReport]:
    regions, chunks = layout.segment.plan.regions, layout.heap.chunks
    copied_in = {name for region in regions for name in region.copy_in}
    copied_back = {name for region in regions for name in region.copy_out}
    return [
        BufferReport(
            name,
            len(window),
            sum(chunks[:base]) + origin + window.start,
            range(
                first_step + layout.lifetimes[name].start, first_step + layout.lifetimes[name].stop
            ),
            name in copied_in,
            name in copied_back,
        )
        for name, (base, origin, window) in layout.places.items()
        if base < len(chunks)
    ]


class _Timer(Collector):
    inspects = True
    splits_batches = False

    def __init__(self) -> None:
        super().__init__()
        self._figures: dict[tuple[DeviceKernel, object], tuple[float, int]] = {}

    @contextlib.contextmanager
    def inspect(self, kernel: DeviceKernel, variant: Variant, site: Site) -> Iterator[None]:
        if kernel.policy.tunes and variant.untuned:
            variant.tune(site)
        if (key := (kernel, variant.scheduled.schedule)) not in self._figures:
            self._figures[key] = timing.seconds(site, variant.scheduled), timing.bytes_moved(site)
        yield

    def launch(self, kernel: DeviceKernel, scheduled: ScheduledKernel) -> None:
        super().launch(kernel, scheduled)
        if (key := (kernel, scheduled.schedule)) in self._figures and key in self._kernels:
            self._kernels[key].seconds, self._kernels[key].bytes = self._figures[key]


def explain(
    fn: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Compiles `fn`, calls it once, and reports its kernels, fallbacks and copies.

    If a result requires gradients the backward runs too, and leaves every `.grad` as it was.
    """
    compiled = calling.compiled(fn, options)
    with observing(_Timer()) as collector, skips.explained(calling.original(fn), collector.report):
        calling.backward(compiled(*args, **kwargs))
    return collector.report
