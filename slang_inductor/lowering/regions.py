"""Writes a planned graph into the wrapper module. Each region becomes one call."""

import weakref
from collections.abc import Iterable

import sympy
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler
from torch._inductor.virtualized import V

from slang_inductor.ir import Builder, Index
from slang_inductor.lowering import context, storage
from slang_inductor.lowering.kernels import Launch
from slang_inductor.lowering.segments import GraphPlan, PlannedSegment
from slang_inductor.lowering.symbolic import Symbols
from slang_inductor.lowering.wrapper import Module, as_tuple, python
from slang_inductor.runtime.vulkan.segment import Extent, View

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

    Module.current()
    tensors = [
        name for name in graph_plan.host_inputs if hasattr(V.graph.graph_inputs[name], "data")
    ]
    if graph_plan.is_backward and tensors:
        wrapper.writeline(f"slang.fetch({as_tuple(tensors)})")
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
        device = context.current().vulkan_for
        assert device is not None
        self._device = device
        self._symbols = Symbols(Builder(), {})
        self._launches: dict[int, Launch] = {
            at: launch
            for at, node in enumerate(segment.op_nodes)
            if (launch := graph_plan.launches.get(node))
        }
        regions = segment.plan.regions
        self._starts = {segment.op_nodes[region.ops.start] for region in regions}
        self._ends = {segment.op_nodes[region.ops[-1]]: at for at, region in enumerate(regions)}
        self._within_region = False
        self._spent: list[str] = []
        self._frame = ""

    def _indices(self, expressions: Iterable[sympy.Expr]) -> tuple[Index, ...]:
        return tuple(map(self._symbols.index, expressions))

    def _step(self, launch: Launch) -> str:
        kernel = Module.current().kernel([launch], self._device)
        places = map(storage.locate, launch.buffers)
        buffers = tuple((root, self._symbols.index(offset)) for root, offset in places)
        return f"Step({kernel}, {buffers!a}, {self._indices(launch.sizes)!a})"

    def begin(self) -> None:
        segment, module, line = self._segment, Module.current(), V.graph.wrapper_code.writeline
        if not self._launches:
            return
        steps = "".join(f"\n    {at}: {self._step(each)}," for at, each in self._launches.items())
        layouts = {name: storage.layout_of(name) for name in segment.shared}
        fields = {
            "plan": segment.plan,
            "extents": {
                name: Extent(*self._indices(storage.extent(name)), storage.is_dense(name))  # type: ignore[call-arg, arg-type]
                for name in segment.plan.lifetimes
            },
            "shared": {
                name: View(each.dtype, self._indices(each.size), self._indices(each.stride))
                for name, each in layouts.items()
            },
            "sizes": tuple(self._symbols.sizes),
            "saved": tuple(segment.saved),
            "borrowed": tuple(segment.borrowed),
            "keeps_weights": self._graph_plan.keeps_weights,
        }
        listed = "".join(f"\n  {name}={value!a}," for name, value in fields.items())
        place = module.device(self._device)
        runner = module.define(
            "segment", f"slang_graph.segment({place}, Segment(steps={{{steps}}},{listed}))"
        )
        self._frame = f"frame_of_{runner}"
        sizes = as_tuple(map(python, self._symbols.sizes.values()))
        line(f"{self._frame} = {runner}.begin({sizes}, {as_tuple(segment.borrowed)})")
        if segment.shared:
            line(f"{as_tuple(segment.shared)} = {self._frame}.shared()")

    def write(self, scheduler: Scheduler, node: BaseSchedulerNode) -> None:
        for member in node.get_nodes():
            member.mark_run()
        self._within_region |= node in self._starts
        if (index := self._ends.get(node)) is not None:
            region = self._segment.plan.regions[index]
            scalars = (python(each) for at in region.ops for each in self._launches[at].scalars)
            arguments = ", ".join(map(as_tuple, (region.copy_in, region.copy_out, scalars)))
            V.graph.wrapper_code.writeline(f"{self._frame}.run({index}, {arguments})")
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
            V.graph.wrapper_code.writeline(f"{self._frame}.end()")
