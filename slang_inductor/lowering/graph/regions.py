"""Adds a planned graph to its program: a segment for each plan, and a step for each region."""

import weakref
from collections.abc import Iterable
from types import MappingProxyType

import sympy
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler
from torch._inductor.virtualized import V

from slang_inductor.dtypes import name_of
from slang_inductor.ir import Builder, Index
from slang_inductor.lowering import context
from slang_inductor.lowering.graph import storage
from slang_inductor.lowering.graph.builder import ProgramBuilder, numbers
from slang_inductor.lowering.graph.segments import GraphPlan, PlannedSegment
from slang_inductor.lowering.tracing.kernels import BoundKernel
from slang_inductor.lowering.tracing.symbolic import Symbols
from slang_inductor.program import steps
from slang_inductor.program.segments import Extent, PlannedLaunch, Segment, SharedBuffer

_writers: weakref.WeakKeyDictionary[Scheduler, "RegionWriter"] = weakref.WeakKeyDictionary()


def write_graph(scheduler: Scheduler) -> None:
    """Takes the place of `Scheduler.codegen`."""
    graph_plan, wrapper = GraphPlan(scheduler), V.graph.wrapper_code
    device_only = set().union(*(segment.device_only for segment in graph_plan.segments))
    V.graph.removed_buffers.update(
        n for n in scheduler.name_to_buf if storage.locate(n)[0] in device_only
    )
    for launch in filter(None, graph_plan.launches.values()):
        V.graph.removed_buffers.update(launch.internal)
    for segment in graph_plan.segments:
        wrapper.allocated.update(segment.shared)
        V.graph.never_reuse_buffers.update(segment.shared)

    builder = ProgramBuilder.current()
    tensors = [
        name for name in graph_plan.host_inputs if hasattr(V.graph.graph_inputs[name], "data")
    ]
    if graph_plan.is_backward and tensors:
        builder.write(steps.Fetch(tuple(tensors)))
    for segment in graph_plan.segments:
        _writers[scheduler] = writer = RegionWriter(graph_plan, segment)
        writer.begin()
        scheduler._codegen(segment.nodes)
        writer.end()
    _writers.pop(scheduler, None)


def write_node(scheduler: Scheduler, node: BaseSchedulerNode) -> None:
    _writers[scheduler].write(scheduler, node)


class RegionWriter:
    def __init__(self, graph_plan: GraphPlan, segment: PlannedSegment) -> None:
        self._graph_plan, self._segment = graph_plan, segment
        self._builder, self._device = ProgramBuilder.current(), context.current().request.main
        self._symbols = Symbols(Builder(), {})
        self._launches: dict[int, BoundKernel] = {
            at: launch
            for at, node in enumerate(segment.op_nodes)
            if (launch := graph_plan.launches.get(node))
        }
        regions = segment.plan.regions
        self._starts = {segment.op_nodes[region.ops.start] for region in regions}
        self._ends = {segment.op_nodes[region.ops[-1]]: at for at, region in enumerate(regions)}
        self._within_region = False
        self._spent: list[str] = []
        self._name = ""

    def _indices(self, expressions: Iterable[sympy.Expr]) -> tuple[Index, ...]:
        return tuple(map(self._symbols.index, expressions))

    def _planned(self, launch: BoundKernel) -> PlannedLaunch:
        places = map(storage.locate, launch.buffers)
        buffers = tuple((root, self._symbols.index(offset)) for root, offset in places)
        kernel = self._builder.kernel([launch], self._device)
        return PlannedLaunch(kernel, buffers, self._indices(launch.sizes))

    def _extent(self, name: str) -> Extent:
        start, stop = self._indices(storage.extent(name))
        return Extent(start, stop, storage.is_dense(name))

    def _shared(self, name: str) -> SharedBuffer:
        layout = storage.layout_of(name)
        shape, strides = self._indices(layout.size), self._indices(layout.stride)
        return SharedBuffer(name_of(layout.dtype), shape, strides)

    def begin(self) -> None:
        planned, builder = self._segment, self._builder
        if not self._launches:
            return
        segment = Segment(
            name="",
            target=builder.target(self._device),
            plan=planned.plan,
            launches=MappingProxyType(
                {at: self._planned(each) for at, each in self._launches.items()}
            ),
            extents=MappingProxyType({name: self._extent(name) for name in planned.plan.lifetimes}),
            shared=MappingProxyType({name: self._shared(name) for name in planned.shared}),
            sizes=tuple(self._symbols.sizes),  # The indices above have added theirs.
            saved=tuple(planned.saved),
            borrowed=tuple(planned.borrowed),
            keeps_weights=self._graph_plan.keeps_weights,
        )
        self._name, sizes = builder.segment(segment), numbers(self._symbols.sizes.values())
        builder.write(
            steps.BeginSegment(self._name, sizes, segment.borrowed, tuple(segment.shared))
        )

    def write(self, scheduler: Scheduler, node: BaseSchedulerNode) -> None:
        for member in node.get_nodes():
            member.mark_run()
        self._within_region |= node in self._starts
        if (index := self._ends.get(node)) is not None:
            region = self._segment.plan.regions[index]
            scalars = numbers(each for at in region.ops for each in self._launches[at].scalars)
            copies = region.copy_in, region.copy_out
            self._builder.write(steps.RunRegion(self._name, index, *copies, scalars))
            self._within_region = False
        # Until its region has run, nothing that a kernel uses may be freed or reused.
        self._spent += scheduler.buffer_names_to_free
        scheduler.buffer_names_to_free.clear()
        if not self._within_region:
            scheduler.buffer_names_to_free.update(self._spent)
            self._spent = []
            scheduler.free_buffers()

    def end(self) -> None:
        if self._launches:
            self._builder.write(steps.EndSegment(self._name))
