"""The hooks that keep Inductor from changing a program's meaning under this backend.

Each defers to the original for any other backend.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch._aot_autograd import graph_capture, schemas
from torch._inductor import compile_fx, config, ir, lowering
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.index_propagation import IndexPropagation
from torch._inductor.scheduler import Scheduler
from torch.fx import Node

from slang_inductor.lowering import propagation, signs, writes
from slang_inductor.lowering.layouts import ExactLayouts
from slang_inductor.lowering.overlaps import Overlaps, contents
from slang_inductor.lowering.passes import pipeline
from slang_inductor.lowering.versions import Versions

Original = Callable[..., Any]


def _hooked(original: Original, ours: Callable[..., Any]) -> Original:
    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        # The settings are in force from the start of tracing, before there is a compilation.
        if config.cpu_backend == "slang":
            return ours(original, *args, **kwargs)
        return original(*args, **kwargs)

    return either


def _instead(ours: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *args, **kwargs: ours(*args, **kwargs)


def _functionalize(original: Original, *args: Any, meta: Any, **kwargs: Any) -> Any:
    """AOTAutograd lets an input stand for the result that equals it. It miscounts, and replaces
    another result, where the inputs that it updates after the graph come first among the results.
    """
    if meta.mutated_inp_runtime_indices:
        meta = copy.copy(meta)
        meta.output_info = []  # Only that shortcut reads it here.
    return original(*args, meta=meta, **kwargs)


def _gradient_layout(original: Original, result: Any, *args: Any, **kwargs: Any) -> Any:
    """AOTAutograd copies a result's gradient into that result's strides, even if they overlap."""
    layout = original(result, *args, **kwargs)
    span = 1
    for stride, size in sorted(zip(layout.stride or (), layout.size or (), strict=True)):
        if size > 1 and stride < span:
            return type(layout)(memory_format=torch.contiguous_format)
        span += (size - 1) * stride
    return layout


def _lower_node(original: Original, graph: GraphLowering, node: Node) -> Any:
    versions, first = Versions.current(), len(graph.operations)
    versions.check_operands(node, graph.env)
    writes.compute_readers(node, graph.env)
    result = ExactLayouts.current().placed(node, original(graph, node))
    Overlaps.current().note(graph.operations[first:])
    versions.record(node, result, first)
    return result


def _lower_call(original: Original, graph: GraphLowering, op: Any, args: Any, kwargs: Any) -> Any:
    written = writes.lower(op, args, kwargs)
    return original(graph, op, args, kwargs) if written is None else written


def _find_dependencies(original: Original, scheduler: Scheduler) -> None:
    writes.wait_for_readers([node.node for node in scheduler.nodes])
    original(scheduler)


def _generate(original: Original, scheduler: Scheduler, nodes: list[Any]) -> Any:
    Versions.current().check_schedule(nodes)
    return original(scheduler, nodes)


def _print(original: Original, wrapper: PythonWrapperCodegen, *args: Any) -> Any:
    signs.resolve_inputs(wrapper)
    return original(wrapper, *args)


def _fix_strides(original: Original, view: ir.ReinterpretView) -> None:
    """The view's strides come from its buffer's, which Inductor could yet pad or reorder."""
    original(view)
    if isinstance(layout := getattr(buffer := contents(view), "layout", None), ir.FlexibleLayout):
        buffer.layout = layout.as_fixed()


_HOOKS: tuple[tuple[Any, str, Callable[..., Any]], ...] = (
    (graph_capture, "create_functionalized_fn", _functionalize),
    (schemas.MemoryFormatMeta, "from_tensor", _gradient_layout),
    (compile_fx, "pre_grad_passes", _instead(pipeline.before_autograd)),
    (compile_fx, "joint_graph_passes", _instead(pipeline.on_joint)),
    (compile_fx, "post_grad_passes", _instead(pipeline.after_autograd)),
    (GraphLowering, "run_node", _lower_node),
    (GraphLowering, "call_function", _lower_call),
    (lowering, "inplace_constant_pad_nd", writes.pad_in_place),
    (ir.ReinterpretView, "__post_init__", _fix_strides),
    (IndexPropagation, "propagate_sympy", propagation.propagate),
    (Scheduler, "compute_dependencies", _find_dependencies),
    (Scheduler, "_codegen", _generate),
    (PythonWrapperCodegen, "generate", _print),
)


def install() -> None:
    for owner, name, ours in _HOOKS:
        setattr(owner, name, _hooked(getattr(owner, name), ours))
