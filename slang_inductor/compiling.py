"""Joins the two halves: finds a graph's devices, lowers it for them, and readies it to run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from slang_inductor import options as option_parsing
from slang_inductor import patches, progress
from slang_inductor.errors import TargetError
from slang_inductor.lowering import driver
from slang_inductor.lowering.context import Compilation, Request
from slang_inductor.lowering.inductor import own_device
from slang_inductor.options import Options
from slang_inductor.runtime.devices import target_for
from slang_inductor.runtime.planned import nodes, weights
from slang_inductor.runtime.streamed.device import DEVICE_TYPE

_CPU = torch.device("cpu")


def compile_graph(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None, given: Mapping[str, Any]
) -> Callable[..., Any]:
    options, for_inductor = option_parsing.parse(mode, given, driver.inductor_options())
    devices = devices_of(graph, inputs)
    main = main_device(options.target, devices)
    targets = {
        each: target_for(options if each == main else Options(), each)
        for each in {*devices, main, _CPU}
    }
    request = Request(options, for_inductor, main, targets)
    if not request.description.owns_memory:
        return lower(graph, inputs, request, lambda compiled, _: compiled)
    with nodes.guarding_new():
        compiled = lower(graph, inputs, request, _fetching_if_foreign)
    return weights.noting_subclasses(compiled, inputs) if options.resident_weights else compiled


def lower(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], request: Request, finish: driver.Finish
) -> Callable[..., Any]:
    patches.install()
    if request.main.type == DEVICE_TYPE:
        own_device.introduce(DEVICE_TYPE)
    with progress.shown("tracing ATen's ops"), patches.while_tracing(graph, request):
        return driver.compile_graph(graph, inputs, request, finish)


def _fetching_if_foreign(compiled: Any, compilation: Compilation) -> Any:
    is_foreign = compilation.kind == "backward" and not driver.has_module(compiled)
    return nodes.fetching_first(compiled) if is_foreign else compiled


def devices_of(graph: torch.fx.GraphModule, inputs: Iterable[Any]) -> set[torch.device]:
    graphs = (each.graph for each in graph.modules() if isinstance(each, torch.fx.GraphModule))
    metas = (node.meta for each in graphs for node in each.nodes)
    examples = [meta.get("example_value", meta.get("val")) for meta in metas]
    leaves = pytree.tree_leaves([*inputs, examples])
    return {each.device for each in leaves if isinstance(each, torch.Tensor) and not each.is_meta}


def main_device(target: str, devices: set[torch.device]) -> torch.device:
    """The GPU if the graph uses one. Its CPU tensors then run on the cpu target."""
    gpus = sorted((device for device in devices if device.type != "cpu"), key=str)
    if foreign := [device for device in gpus if device.type not in ("cuda", DEVICE_TYPE)]:
        raise TargetError(
            f"The slang backend takes CPU and CUDA tensors and its own, and this graph has some on "
            f"{foreign[0]}. Move them to slang_inductor.device()."
        )
    kinds = {device.type for device in gpus}
    if len(kinds) > 1:
        raise TargetError(
            f"This graph has tensors on {gpus[0]} and on {gpus[-1]}. Move them to one of the two."
        )
    if (target == "cpu" and gpus) or (target == "cuda" and devices and kinds != {"cuda"}):
        raise TargetError(
            f"The {target} target does not fit this graph, whose tensors are on "
            f"{gpus[0] if gpus else 'cpu'}. Move them with .to({target!r}), or use the "
            "target 'auto'."
        )
    if target in option_parsing.GRAPHICS_APIS and len(gpus) > 1:
        raise TargetError(
            f"On the {target} target a graph uses one GPU, and this one uses {gpus[0]} and "
            f"{gpus[1]}. Compile each device's part separately."
        )
    return gpus[0] if gpus else _CPU
