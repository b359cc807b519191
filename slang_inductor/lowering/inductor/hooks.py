"""What runs in the place of Inductor's functions. `patches.py` lists where, and why.

Each takes the original function, and then its arguments.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config, ir, lowering
from torch._inductor.codegen import common
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch.fx import Node

from slang_inductor.lowering import context
from slang_inductor.lowering.fusion import (
    batching,
    costly,
    counters,
    late,
    thin,
    unrolling,
    widened,
)
from slang_inductor.lowering.inductor.scheduling import SlangScheduling
from slang_inductor.lowering.memory import signs, writes
from slang_inductor.lowering.memory.layouts import ExactLayouts
from slang_inductor.lowering.memory.overlaps import Overlaps, contents
from slang_inductor.lowering.memory.versions import Versions
from slang_inductor.lowering.ops import calls, overrides
from slang_inductor.lowering.ops.matrices import thin as thin_products
from slang_inductor.lowering.ops.matrices import unpacking

Original = Callable[..., Any]


def is_ours() -> bool:
    """Our settings are in force from the start of tracing, before there is a compilation."""
    return context.active() or config.cpu_backend == "slang"


def is_planned() -> bool:
    return context.active() and context.current().request.description.owns_memory


def register_devices() -> None:
    """Inductor fills its table of devices only when it first compiles."""
    common.init_backend_registration()


def scheduling(original: Original, scheduler: Scheduler | None) -> SlangScheduling:
    return SlangScheduling(scheduler)


def functionalize(original: Original, *args: Any, meta: Any, **kwargs: Any) -> Any:
    """AOTAutograd lets an input stand for the result that equals it. It miscounts, and replaces
    another result, where the inputs that it updates after the graph come first among the results.
    """
    if meta.mutated_inp_runtime_indices:
        meta = copy.copy(meta)
        meta.output_info = []  # Only that shortcut reads it here.
    return original(*args, meta=meta, **kwargs)


def gradient_layout(original: Original, result: Any, *args: Any, **kwargs: Any) -> Any:
    """AOTAutograd copies a result's gradient into that result's strides, even if they overlap."""
    layout = original(result, *args, **kwargs)
    span = 1
    for stride, size in sorted(zip(layout.stride or (), layout.size or (), strict=True)):
        if size > 1 and stride < span:
            return type(layout)(memory_format=torch.contiguous_format)
        span += (size - 1) * stride
    return layout


def lower_in_order(original: Original, graph: GraphLowering, node: Node) -> Any:
    versions, first = Versions.current(), len(graph.operations)
    versions.check_operands(node, graph.env)
    writes.compute_readers(node, graph.env)
    result = ExactLayouts.current().placed(node, original(graph, node))
    Overlaps.current().note(graph.operations[first:])
    versions.record(node, result, first)
    return result


def note_value(original: Original, graph: GraphLowering, node: Node) -> Any:
    context.current().lowered[node] = value = original(graph, node)
    return value


def share_value(original: Original, graph: GraphLowering, node: Node) -> Any:
    with unpacking.kept_inline(node):
        value = original(graph, node)
    costly.compute_once(node, value)
    thin_products.keep_residual(node, value)
    return value


def would_store(original: Original, box: ir.StorageBox, *args: Any, **kwargs: Any) -> bool:
    return original(box, *args, **kwargs) and not widened.is_cheap_to_repeat(box)


def lower_write(original: Original, graph: GraphLowering, op: Any, args: Any, kwargs: Any) -> Any:
    written = writes.lower(op, args, kwargs)
    return original(graph, op, args, kwargs) if written is None else written


def lower_call(original: Original, graph: GraphLowering, op: Any, args: Any, kwargs: Any) -> Any:
    kwargs = calls.on_graphs_target(op, kwargs)
    ours = overrides.lower(op, args, kwargs)
    return original(graph, op, args, kwargs) if ours is None else ours


def _cannot_add(dtype: torch.dtype) -> bool:
    return dtype is torch.float64 and not context.current().request.description.adds_doubles


def put(original: Original, x: Any, indices: Any, values: Any, adds: bool, **kwargs: Any) -> Any:
    has_mask = any(each and each.get_dtype() in (torch.bool, torch.uint8) for each in indices)
    lacks_atomics = x.get_dtype() in (torch.int64, torch.bool) or _cannot_add(x.get_dtype())
    if has_mask or not (adds and lacks_atomics):
        return original(x, indices, values, adds, **kwargs)
    if x.get_size():
        return lowering.index_put_fallback(x, indices, values, adds)
    row = lowering.index_put_fallback(lowering.view(x, [1]), indices, values, adds)
    return lowering.view(row, [])


def leaves_scatter(original: Original, op: Any, reduction: str | None, *operands: Any) -> Any:
    *dtypes, device, is_tensor = operands
    if reduction and _cannot_add(dtypes[0]):
        return True
    return original(op, reduction, *dtypes, device if reduction else "cpu", is_tensor)


def fix_strides(original: Original, view: ir.ReinterpretView) -> None:
    original(view)
    if isinstance(layout := getattr(buffer := contents(view), "layout", None), ir.FlexibleLayout):
        buffer.layout = layout.as_fixed()


def find_dependencies(original: Original, scheduler: Scheduler) -> None:
    writes.wait_for_readers([node.node for node in scheduler.nodes])
    original(scheduler)


def fuse_further(original: Original, scheduler: Scheduler, nodes: list[Any]) -> list[Any]:
    nodes = counters.gather(original(scheduler, thin.fuse(nodes)))
    for step in (unrolling.fuse, late.fuse, batching.gather):
        nodes = step(scheduler, nodes)
    return nodes


def check_order(original: Original, scheduler: Scheduler, nodes: list[Any]) -> Any:
    Versions.current().check_schedule(nodes)
    return original(scheduler, nodes)


def resolve_signs(original: Original, wrapper: PythonWrapperCodegen, *args: Any) -> Any:
    signs.resolve_inputs(wrapper)
    return original(wrapper, *args)
