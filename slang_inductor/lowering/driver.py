"""Runs Inductor on one graph from Dynamo, with this backend in place of its own."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._guards import TracingContext
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V
from torch.utils import _pytree as pytree

from slang_inductor import options as option_parsing
from slang_inductor.errors import TargetError
from slang_inductor.lowering import (
    aliases,
    calls,
    context,
    decompositions,
    dropout,
    hooks,
    layouts,
    vulkan_hooks,
)
from slang_inductor.lowering.matrices import sdpa
from slang_inductor.lowering.settings import inductor_settings
from slang_inductor.runtime.graph import open_device
from slang_inductor.toolchain.cache import digest

_SHARED_BYTES_FOR_ATTENTION = 32768


@functools.cache
def _package_digest() -> str:
    package = Path(__file__).parent.parent
    return digest(*(path.read_bytes() for path in sorted(package.rglob("*.py"))))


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
        return digest(_package_digest(), self._key, others) if all(others) else None


class _Choices(InductorChoices):
    @staticmethod
    def reduction_split_factor(*_: object, **__: object) -> int:
        """Scans are split whatever `split_reductions` says. Our schedules split for themselves."""
        return 1


def _devices(graph: torch.fx.GraphModule, inputs: Iterable[Any]) -> set[torch.device]:
    examples = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    leaves = pytree.tree_leaves([*inputs, examples])
    return {each.device for each in leaves if isinstance(each, torch.Tensor) and not each.is_meta}


def _main_device(target: str, devices: set[torch.device]) -> torch.device:
    """The GPU if the graph uses one. Its CPU tensors then run on the cpu target."""
    gpus = sorted((device for device in devices if device.type != "cpu"), key=str)
    if foreign := [device for device in gpus if device.type != "cuda"]:
        raise TargetError(
            f"The slang backend takes CPU and CUDA tensors, and this graph has some on "
            f"{foreign[0]}. Move them to the CPU and pass options={{'target': 'vulkan'}}."
        )
    if (target == "cpu" and gpus) or (target == "cuda" and devices and not gpus):
        raise TargetError(
            f"The {target} target does not fit this graph, whose tensors are on "
            f"{gpus[0] if gpus else 'cpu'}. Move them with .to({target!r}), or use the "
            "target 'auto'."
        )
    if target == "vulkan" and len(gpus) > 1:
        raise TargetError(
            f"On the vulkan target a graph uses one GPU, and this one uses {gpus[0]} and "
            f"{gpus[1]}. Compile each device's part separately."
        )
    return gpus[0] if gpus else torch.device("cpu")


def compile_graph(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None, given: Mapping[str, Any]
) -> Callable[..., Any]:
    options, for_inductor = option_parsing.parse(mode, given, config.get_config_copy().keys())
    device = _main_device(options.target, _devices(graph, inputs))
    on_vulkan = options.target == "vulkan"
    traits = context.Traits()
    if on_vulkan:
        vulkan = open_device("vulkan", device.index, options.vulkan_device)
        runs_attention = vulkan.capabilities.shared_bytes >= _SHARED_BYTES_FOR_ATTENTION
        traits = context.Traits(vulkan.has_float64, vulkan.shares_memory, runs_attention)

    settings = inductor_settings(options, for_inductor, device, on_vulkan)
    slot = "post_grad_custom_post_pass"
    key = (options, traits, calls.backwards(graph, inputs, options, device if on_vulkan else None))
    settings[slot] = _CacheKey(key, settings.get(slot, config.post_grad_custom_post_pass))

    def compile_inner(module: torch.fx.GraphModule, examples: Sequence[Any], **kwargs: Any) -> Any:
        """A backward comes here too, perhaps much later and on another thread."""
        compilation = context.Compilation(options, device if on_vulkan else None, traits)
        if kwargs.get("is_backward"):
            compilation.kind = "backward"
            examples = layouts.with_symbolic_strides(module, examples)
        elif not kwargs.get("is_inference"):
            compilation.kind = "forward"
            metadata = TracingContext.get().fw_metadata
            assert metadata is not None
            compilation.first_saved_output = metadata.num_forward
        if "get_decomp_fn" in kwargs:  # It goes into the cache's key, where a table cannot.
            kwargs["get_decomp_fn"] = decompositions.table
        with context.compiling(compilation), V.set_choices_handler(_Choices()):
            return compile_fx_inner(module, examples, **kwargs)

    with_right_views = aliases.corrector(graph)
    hooks.install()
    build = vulkan_hooks.around(compile_fx, options.resident_weights) if on_vulkan else compile_fx
    with config.patch(settings):
        table = decompositions.table()
    with sdpa.replaced(device if traits.runs_attention else None), dropout.as_in_eager(graph):
        compiled = build(graph, inputs, compile_inner, settings, table)
    return with_right_views(compiled)


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()
