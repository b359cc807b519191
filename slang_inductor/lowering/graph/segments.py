"""Plans a graph for a device with its own memory: the nodes' order, and where each buffer lives.

A plan needs all of its sizes when it begins. So a graph is cut into segments wherever the host
learns a new size, and what a later segment needs goes through torch's tensors.
"""

from dataclasses import dataclass, field

import torch
from torch._inductor import config, ir
from torch._inductor.scheduler import BaseSchedulerNode, NopKernelSchedulerNode, Scheduler
from torch._inductor.virtualized import V

from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.errors import UnsupportedError
from slang_inductor.lowering import context
from slang_inductor.lowering.fusion import order
from slang_inductor.lowering.graph import storage
from slang_inductor.lowering.inductor.compat import stream_of
from slang_inductor.lowering.tracing import kernels
from slang_inductor.lowering.tracing.kernels import BoundKernel
from slang_inductor.planning.copies import Op, Plan, plan_copies
from slang_inductor.planning.order import group_by_side


@dataclass
class PlannedSegment:
    nodes: list[BaseSchedulerNode] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    op_nodes: list[BaseSchedulerNode] = field(default_factory=list)
    plan: Plan = field(init=False)
    device_only: set[str] = field(default_factory=set)
    shared: list[str] = field(default_factory=list)
    saved: list[str] = field(default_factory=list)
    borrowed: list[str] = field(default_factory=list)

    def touched(self, on_device: bool | None = None) -> set[str]:
        ops = (op for op in self.ops if on_device in (None, op.on_device))
        return {name for op in ops for name in op.reads + op.writes}


class GraphPlan:
    def __init__(self, scheduler: Scheduler) -> None:
        self._compilation = compilation = context.current()
        self._scheduler = scheduler
        self._aliases = storage.Aliases()
        self.launches: dict[BaseSchedulerNode, BoundKernel | None] = {
            node: kernels.lower(node)
            for node in scheduler.nodes
            if compilation.describe(node.get_device()).owns_memory
            and not (node.is_extern() or isinstance(node, NopKernelSchedulerNode))
        }
        if any(map(stream_of, scheduler.nodes)):
            raise UnsupportedError(
                f"On the {compilation.request.description.target} target a graph cannot switch "
                "CUDA streams. Switch outside it."
            )
        scheduler.nodes = self._ordered(scheduler.nodes)
        scheduler.compute_last_usage()
        self.segments = self._cut(scheduler.nodes)

        graph = V.graph
        self._given = {*graph.graph_inputs, *graph.constants}
        self._returned = set(storage.roots(graph.get_output_names()))
        is_root = getattr(graph, "parent", None) is None
        self.keeps_weights = (
            is_root
            and compilation.kind == "inference"
            and compilation.request.options.resident_weights
        )
        self.is_backward = is_root and compilation.kind == "backward"
        self._for_backward = self._saved_for_backward() if is_root else set()
        # The inputs whose torch tensors must hold their content.
        on_host = self._returned.union(
            graph.mutated_inputs, *(s.touched(False) for s in self.segments)
        )
        self.host_inputs = [name for name in graph.graph_inputs if name in on_host]
        for at in range(len(self.segments)):
            self._plan(at)

    def _on_device(self, node: BaseSchedulerNode) -> bool | None:
        if node in self.launches:
            return True if self.launches[node] else None
        return None if isinstance(node, NopKernelSchedulerNode) else False

    def _ordered(self, nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
        position = {node: at for at, node in enumerate(nodes)}
        needs, last_effect = [], list[int]()
        for at, node in enumerate(nodes):
            used = {position[each] for each in order.needs(node)}
            if node.is_extern() and _has_hidden_state(node):
                used, last_effect = used.union(last_effect), [at]
            needs.append(used)
        return [nodes[at] for at in group_by_side([*map(self._on_device, nodes)], needs)]

    def _cut(self, nodes: list[BaseSchedulerNode]) -> list[PlannedSegment]:
        segments = [PlannedSegment()]
        for node in nodes:
            segment = segments[-1]
            segment.nodes.append(node)
            if self._on_device(node) is None:
                continue
            if launch := self.launches.get(node):
                op = storage.device_op(node, launch)
                # If ATen has made views of what it writes, only a copy back to the host updates
                # them, and the end of a segment forces one.
                ends_segment = not self._aliases.groups.keys().isdisjoint(op.writes)
            else:
                op = storage.host_op(node, self._aliases)
                self._aliases.note(node)
                ends_segment = node.is_extern() and bool(node.node.get_unbacked_symbol_defs())
            segment.ops.append(op)
            segment.op_nodes.append(node)
            if ends_segment:
                segments.append(PlannedSegment())
        return [segment for segment in segments if segment.nodes]

    def _saved_for_backward(self) -> set[str]:
        """Outputs that no user sees. One that Inductor would copy to align it is left out."""
        first = self._compilation.first_saved_output
        if first is None or config.nan_asserts:  # Those assertions read a backward's inputs.
            return set()
        saved, seen = set[str](), set[str]()
        for at, output in enumerate(V.graph.graph_outputs):
            if output.has_tensor_output():
                root, offset = storage.locate(output.get_name())
                offset += output.get_layout().offset * output.get_dtype().itemsize
                aligned = V.graph.sizevars.statically_known_multiple_of(offset, WIDEST_ACCESS)
                (saved if at >= first and aligned else seen).add(root)
        return saved - seen

    def _plan(self, at: int) -> None:
        segment, aliased = self.segments[at], self._aliases.groups.keys()
        inputs = self._given.union(*(each.touched() for each in self.segments[:at]))
        needed_later = set(aliased).union(*(each.touched() for each in self.segments[at + 1 :]))
        outputs = self._returned | self._given | needed_later
        on_device, on_host = segment.touched(True), segment.touched(False)
        internal = on_device - inputs - outputs
        segment.device_only = internal - on_host
        if self._compilation.request.description.shares_memory:
            pairs = zip(segment.ops, segment.op_nodes, strict=True)
            opaque = [op for op, node in pairs if not (op.on_device or storage.is_plain_aten(node))]
            shareable = (internal & on_host).difference(*(op.reads + op.writes for op in opaque))
            segment.shared = sorted(n for n in shareable if V.graph.get_buffer(n).should_allocate())
        segment.plan = plan_copies(segment.ops, inputs, outputs, segment.shared)

        regions = segment.plan.regions
        copied_out = {name for region in regions for name in region.copy_out}
        segment.saved = sorted((self._for_backward & copied_out) - on_host - inputs - needed_later)
        if self.is_backward or self.keeps_weights:
            copied_in = {name for region in regions for name in region.copy_in}
            # A weight has content on the host too, so ATen may read it. A saved tensor that stays
            # on the device has none.
            excluded = self.host_inputs if self.is_backward else V.graph.mutated_inputs
            segment.borrowed = sorted(
                copied_in.intersection(V.graph.graph_inputs).difference(excluded)
            )


def _has_hidden_state(node: BaseSchedulerNode) -> bool:
    tags = getattr(getattr(node.node, "op_overload", None), "tags", ())
    pure = storage.is_plain_aten(node) or isinstance(node.node, ir.DeviceCopy)
    return not pure or node.has_side_effects() or torch.Tag.nondeterministic_seeded in tags
