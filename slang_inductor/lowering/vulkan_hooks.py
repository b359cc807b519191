"""The hooks that only the vulkan target needs. They are installed at its first compile."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.compiled_autograd import AutogradCompilerInstance
from torch._dynamo.utils import counters
from torch._inductor import scheduler
from torch._inductor.output_code import CompiledFxGraph

from slang_inductor.lowering import context, regions


def around(compile_fx: Callable[..., Any], keeps_weights: bool) -> Callable[..., Any]:
    """Makes `compile_fx` look after the tensors that its graphs leave on the device."""
    from slang_inductor.runtime.vulkan import nodes, weights

    def compile_for_vulkan(graph: Any, inputs: Sequence[Any], inner: Any, *more: Any) -> Any:
        def compile_inner(*args: Any, **kwargs: Any) -> Any:
            compiled = inner(*args, **kwargs)
            # Inductor writes no module for a graph that only returns its inputs.
            is_foreign = kwargs.get("is_backward") and not isinstance(compiled, CompiledFxGraph)
            return nodes.fetching_first(compiled) if is_foreign else compiled

        with nodes.guarding_new():
            compiled = compile_fx(graph, inputs, compile_inner, *more)
        return weights.noting_subclasses(compiled, inputs) if keeps_weights else compiled

    _install()
    return compile_for_vulkan


@functools.cache
def _install() -> None:
    from slang_inductor.runtime.vulkan import residency

    codegen = scheduler.Scheduler.codegen

    @functools.wraps(codegen)
    def plan_and_codegen(self: scheduler.Scheduler) -> None:
        on_vulkan = context.active() and context.current().vulkan_for
        (regions.write_graph if on_vulkan else codegen)(self)

    scheduler.Scheduler.codegen = plan_and_codegen

    post_compile = CompiledFxGraph.post_compile

    @functools.wraps(post_compile)
    def adopt_and_post_compile(self: CompiledFxGraph, *args: Any, **kwargs: Any) -> Any:
        if graph := getattr(self.current_callable, "__globals__", {}).get("slang_graph"):
            graph.owned_by(self)
        return post_compile(self, *args, **kwargs)

    CompiledFxGraph.post_compile = adopt_and_post_compile

    # Compiled autograd hands saved tensors to a graph of its own, perhaps of another backend.
    begin_capture = AutogradCompilerInstance.begin_capture

    @functools.wraps(begin_capture)
    def fetch_and_begin_capture(*args: Any, **kwargs: Any) -> Any:
        residency.stop_saving()
        return begin_capture(*args, **kwargs)

    AutogradCompilerInstance.begin_capture = fetch_and_begin_capture  # type: ignore[method-assign]
    if counters["compiled_autograd"]["captures"]:
        residency.stop_saving()
