"""Every patch of torch's compiler, with its reason.

Inductor has no way to pick a backend for one compile, and swapping its tables around ours would let
another thread, or a backward that is compiled later, see the wrong ones. So a patch stays for good,
and defers to the original unless its condition holds.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.compiler._cache import CacheArtifactManager

from slang_inductor.lowering import context
from slang_inductor.lowering.graph import regions, wrapper
from slang_inductor.lowering.inductor import composites, dropout, hooks, propagation, strides
from slang_inductor.lowering.memory import writes
from slang_inductor.lowering.ops import calls
from slang_inductor.lowering.ops.gathers import tracing as gathers
from slang_inductor.lowering.ops.matrices import layers, sdpa
from slang_inductor.lowering.passes import pipeline
from slang_inductor.patching import Patch, always, apply, instead
from slang_inductor.runtime.graph import Graph
from slang_inductor.runtime.planned import residency
from slang_inductor.toolchain import cache

_patch = functools.partial(Patch, when=hooks.is_ours)
_collected = contextvars.ContextVar[list[Graph]]("collected")


@contextlib.contextmanager
def collecting() -> Iterator[list[Graph]]:
    """The graphs that are compiled meanwhile, or found in a cache."""
    token = _collected.set(graphs := list[Graph]())
    try:
        yield graphs
    finally:
        _collected.reset(token)


def _adopt_graph(original: Callable[..., Any], compiled: Any, *args: Any, **kwargs: Any) -> Any:
    if graph := getattr(compiled.current_callable, "__globals__", {}).get("slang_graph"):
        graph.owned_by(compiled)
        _collected.get([]).append(graph)
        if not context.active() or context.current().request.runs_here:
            graph.start_loading()
    return original(compiled, *args, **kwargs)


def _add_kernels(original: Callable[..., Any], *args: Any) -> Any:
    """To `save_cache_artifacts`. They pass as the autotuner's files: torch would refuse the whole
    bundle for a kind of our own, unless this package had been imported before it is loaded.
    """
    for key, content in cache.entries(cache.used).items():
        CacheArtifactManager.record_artifact("autotune", *cache.as_artifact(key, content))
    return original(*args)


def _fetch_saved_tensors(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    residency.stop_saving()
    return original(*args, **kwargs)


# Without these, the backend would run and would sometimes be wrong, or raise.
CORRECTIONS = [
    _patch(
        "torch._functorch._aot_autograd.graph_capture:create_functionalized_fn",
        hooks.functionalize,
        "It can put an updated input in the place of another result.",
    ),
    _patch(
        "torch._functorch._aot_autograd.schemas:MemoryFormatMeta.from_tensor",
        hooks.gradient_layout,
        "The gradient of a result whose elements overlap, as after `unfold`, would lose some.",
    ),
    _patch(
        "torch._inductor.compile_fx:pre_grad_passes",
        instead(pipeline.before_autograd),
        "Only passes that we have read may run.",
    ),
    _patch(
        "torch._inductor.compile_fx:joint_graph_passes",
        instead(pipeline.on_joint),
        "Only passes that we have read may run.",
    ),
    _patch(
        "torch._inductor.compile_fx:post_grad_passes",
        instead(pipeline.after_autograd),
        "Only passes that we have read may run.",
    ),
    _patch(
        "torch._inductor.graph:GraphLowering.run_node",
        hooks.share_value,
        "Inductor would compute a sine again for each use, and store weights that it unpacks.",
    ),
    _patch(
        "torch._inductor.graph:GraphLowering.run_node",
        hooks.lower_in_order,
        "A value must be computed before a write replaces what it reads, and keep eager's layout.",
    ),
    _patch(
        "torch._inductor.graph:GraphLowering.call_function",
        hooks.lower_write,
        "A write may not read, in the same kernel, other elements of what it writes.",
    ),
    _patch(
        "torch._inductor.lowering:inplace_constant_pad_nd",
        writes.pad_in_place,
        "It lets a buffer stand for its padding even if that is later written.",
    ),
    _patch(
        "torch._inductor.ir:ReinterpretView.__post_init__",
        hooks.fix_strides,
        "A buffer's strides could still be padded after a view has copied them.",
    ),
    _patch(
        "torch._inductor.ir:get_fill_order",
        strides.fill_order,
        "It sorts formulas as if they were numbers.",
        when=context.active,
    ),
    _patch(
        "torch._inductor.ir:Layout.is_stride_ordered",
        strides.are_ordered,
        "It takes the remainder of two formulas, which sympy may turn into a fraction.",
        when=context.active,
    ),
    _patch(
        "torch._inductor.ir:ExternKernel.require_strides",
        strides.restrided,
        "It copies with a kernel, even a dtype that kernels lack, such as a complex one.",
        when=context.active,
    ),
    _patch(
        "torch._inductor.index_propagation:IndexPropagation.propagate_sympy",
        propagation.propagate,
        "It does arithmetic without the overflow and the rounding of the dtype.",
    ),
    _patch(
        "torch._inductor.scheduler:Scheduler.compute_dependencies",
        hooks.find_dependencies,
        "A write must also wait for those who read its memory under another name.",
    ),
    _patch(
        "torch._inductor.scheduler:Scheduler._codegen",
        hooks.check_order,
        "The final order is checked against the functional graph.",
    ),
    _patch(
        "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate",
        hooks.resolve_signs,
        "Kernels would read an input without its negative bit.",
    ),
]

# These make Inductor reach the backend. On one target, a later patch runs around an earlier one.
CONNECTIONS = [
    *(
        _patch(
            f"torch._inductor.codegen.common:device_codegens.{device}.scheduling",
            hooks.scheduling,
            "Fused nodes come to us, and not to Triton or C++.",
        )
        for device in ("cpu", "cuda")
    ),
    _patch(
        "torch._inductor.scheduler:has_triton",
        instead(lambda *_, **__: True),
        "The scheduler refuses CUDA tensors where Triton is not installed.",
        when=context.active,
    ),
    _patch(
        "torch._functorch.partitioners:get_default_op_list",
        calls.let_backward_recompute,
        "It saves the inputs and outputs of ops that it does not know, such as users' functions.",
    ),
    _patch(
        "torch._functorch.partitioners:get_default_op_list",
        layers.let_operands_fuse,
        "It would save the input of a chain of layers, even one that the kernels can compute.",
    ),
    _patch(
        "torch._inductor.graph:GraphLowering.call_function",
        hooks.lower_call,
        "We lower some ops ourselves, and send others to ATen.",
        when=context.active,
    ),
    _patch(
        "torch._inductor.graph:GraphLowering.run_node",
        hooks.note_value,
        "A kernel is named after the nodes that it computes, and not those that it only loads.",
        when=context.active,
    ),
    *(
        _patch(
            f"torch._inductor.ir:StorageBox.{rule}",
            hooks.would_store,
            "It counts a value's loads, and not their bytes.",
            when=context.active,
        )
        for rule in ("should_realize_on_reuse", "has_exceeded_max_reads")
    ),
    _patch(
        "torch._inductor.scheduler:Scheduler.fuse_nodes",
        hooks.fuse_further,
        "We have fusions that Inductor lacks.",
        when=context.active,
    ),
    _patch(
        "torch._inductor.scheduler:Scheduler.codegen",
        instead(regions.write_graph),
        "Copies and lifetimes are planned over the whole graph before any node is written.",
        when=hooks.is_planned,
    ),
    _patch(
        "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate",
        wrapper.embed_program,
        "The module that Inductor caches holds our program.",
        when=context.active,
    ),
    _patch(
        "torch._inductor.output_code:CompiledFxGraph.post_compile",
        _adopt_graph,
        "A program's memory lives as long as the compiled graph, which may come from a cache.",
        when=always,
    ),
    _patch(
        "torch._dynamo.compiled_autograd:AutogradCompilerInstance.begin_capture",
        _fetch_saved_tensors,
        "Compiled autograd hands saved tensors to a graph of its own, under any backend.",
        when=always,
    ),
    _patch(
        "torch.compiler._cache:CacheArtifactManager.serialize",
        _add_kernels,
        "Kernels are built after their graph is cached, so a bundle of caches would lack them.",
        when=always,
    ),
    _patch(
        "torch._inductor.lowering:use_scatter_fallback",
        hooks.leaves_scatter,
        "On a GPU it sends bools and int64 to ATen for want of atomics, even if nothing is added.",
    ),
    _patch(
        "torch._inductor.lowering:index_put_impl_",
        hooks.put,
        "It takes every device to add doubles atomically, and with CPU tensors any dtype.",
    ),
]


@functools.cache
def install() -> None:
    hooks.register_devices()
    apply([*CORRECTIONS, *CONNECTIONS])
    if counters["compiled_autograd"]["captures"]:
        residency.stop_saving()


@contextlib.contextmanager
def while_tracing(graph: torch.fx.GraphModule, request: context.Request) -> Iterator[None]:
    """Composite ops change only while one graph is traced, since any backend would see that."""
    aten = torch.ops.aten
    with (
        # Afterwards, attention would be one of five ops, or quadratic in memory.
        composites.replaced(
            aten.scaled_dot_product_attention.default, sdpa.KEYS, sdpa.stand_in(request)
        ),
        # An idle dropout is its operand in eager, and a copy of it when traced.
        composites.replaced(aten.dropout.default, dropout.keys_for(graph), dropout.as_in_eager),
        contextlib.ExitStack() as more,
    ):
        # Their gradients would be atomic adds, cuDNN's sampler, or an op for each position.
        for stand_in in gathers.stand_ins(request):
            more.enter_context(composites.replaced(*stand_in))
        yield
