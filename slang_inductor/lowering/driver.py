"""Runs Inductor on one graph from Dynamo, with this backend in place of its own."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.virtualized import V
from torch.utils import _pytree as pytree

from slang_inductor import progress
from slang_inductor.lowering import context
from slang_inductor.lowering.inductor import decompositions
from slang_inductor.lowering.inductor.settings import inductor_settings
from slang_inductor.lowering.memory import aliases, offsets, saved
from slang_inductor.lowering.ops import calls, polygamma
from slang_inductor.lowering.ops.gathers import tracing as gathers
from slang_inductor.lowering.ops.sorting import decompositions as sorting
from slang_inductor.lowering.ops.spectra import windows
from slang_inductor.toolchain.cache import digest, package_digest

Finish = Callable[[Any, context.Compilation], Any]
"""Takes each graph that Inductor has compiled, and returns what AOTAutograd is to call."""


class _CacheKey(CustomGraphPass):
    """A pass's `uuid` is the one way into Inductor's cache keys for a single compile.

    It runs the passes whose place it took.
    """

    def __init__(self, key: object, displaced: Any) -> None:
        self._key = key
        self._passes = [each for each in pytree.tree_leaves(displaced) if each is not None]

    def __call__(self, graph: torch.fx.Graph) -> None:
        for each in self._passes:
            each(graph)

    def uuid(self) -> str | None:
        others = [
            each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._passes
        ]
        return digest(package_digest(), self._key, others) if all(others) else None


class _Choices(InductorChoices):
    @staticmethod
    def reduction_split_factor(*_: object, **__: object) -> int:
        """Scans are split whatever `split_reductions` says. Our schedules split for themselves."""
        return 1


def inductor_options() -> Collection[str]:
    return config.get_config_copy().keys()


def has_module(compiled: Any) -> bool:
    """Inductor writes none for a graph that only returns its inputs."""
    return isinstance(compiled, CompiledFxGraph)


def compile_graph(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], request: context.Request, finish: Finish
) -> Callable[..., Any]:
    settings, slot = inductor_settings(request), "post_grad_custom_post_pass"
    targets = sorted(map(repr, request.targets.values()))
    key = request.options, targets, calls.backwards(graph, inputs, request), offsets.guarded(graph)
    settings[slot] = _CacheKey(key, settings.get(slot, config.post_grad_custom_post_pass))
    saved_strides = saved.SavedStrides()

    def compile_inner(module: torch.fx.GraphModule, examples: Sequence[Any], **kwargs: Any) -> Any:
        """A backward comes here too, perhaps much later and on another thread."""
        compilation = context.Compilation(request)
        if kwargs.get("is_backward"):
            compilation.kind = "backward"
            examples = saved_strides.restore(module, examples)
        elif not kwargs.get("is_inference"):
            compilation.kind = "forward"
            metadata = TracingContext.get().fw_metadata
            assert metadata is not None
            compilation.first_saved_output = metadata.num_forward
        if "get_decomp_fn" in kwargs:  # It goes into the cache's key, where a table cannot.
            kwargs["get_decomp_fn"] = decompositions.table
        names = saved.result_names(module)
        with (
            progress.shown(f"fusing the {compilation.kind} graph"),
            context.compiling(compilation),
            V.set_choices_handler(_Choices()),
        ):
            compiled = compile_fx_inner(module, examples, **kwargs)
            if (first := compilation.first_saved_output) is not None and has_module(compiled):
                saved_strides.withhold(names, compiled.output_strides, first)
            return finish(compiled, compilation)

    views = aliases.views_of(graph)
    with config.patch(settings):
        table = decompositions.table() | sorting.table(request) | gathers.table(request)
        table |= windows.table(request) | polygamma.table(request)
    with context.tracing(request):
        return aliases.corrected(compile_fx(graph, inputs, compile_inner, settings, table), views)


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()
