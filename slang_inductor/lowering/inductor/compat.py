"""What differs between the torch releases that we support."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.fx_passes import post_grad
from torch._inductor.fx_utils import FakeTensorUpdater
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule

from slang_inductor.errors import UnsupportedError

_TYPICAL_SIZE = 8192
_SETTINGS_SINCE = dict.fromkeys(
    ("align_random_eager", "loop_reindexing_after_fusion", "triton.nested_reduction"), "2.13"
)


def size_hint(size: sympy.Expr) -> int:
    """The size in the call that is being compiled, or a guess if it depends on data."""
    sizevars = V.graph.sizevars
    hint = getattr(sizevars, "optimization_hint", None) or sizevars.size_hint
    return int(hint(size, fallback=_TYPICAL_SIZE))


def example_updater(module: GraphModule) -> Callable[[], Any]:
    """Returns a function that computes the fake tensors of the nodes changed since this call."""
    takes_graph = "graph" in inspect.signature(FakeTensorUpdater).parameters  # In torch 2.11.
    return FakeTensorUpdater(module.graph if takes_graph else module).incremental_update


def keep_traced_examples(graph: Graph) -> None:
    """From torch 2.14, a `cat` of a `split` that is removed would take its operand's example.

    Results and views are laid out by the examples, so those must stay as they were traced.
    """
    for node in graph.nodes:
        if getattr(node.target, "_inductor_lowering_output_metadata_is_input", None) is not None:
            traced = node.meta["val"]
            node.target._inductor_lowering_output_metadata_fn = lambda *_, x=traced, **__: x


def bind_current_device(graph: Graph) -> None:
    """Newer releases can trace without naming a device, and cannot lower such a graph."""
    if bind := getattr(post_grad, "respecialize_current_device_nodes", None):
        bind(graph)


def keep_draws_in_order(graph: Graph) -> None:
    """For `fallback_random`. In torch 2.11 the settings do it."""
    if chain := getattr(post_grad, "_chain_random_ops_for_ordering", None):
        chain(graph)


def decompose_triton_calls(graph: Graph) -> None:
    newer = getattr(post_grad, "decompose_user_kernel_wrapper_functional", None)
    (newer or post_grad.decompose_triton_kernel_wrapper_functional)(graph)


def known_settings(settings: Mapping[str, Any], required: Collection[str]) -> dict[str, Any]:
    """Drops those that this release lacks. To drop a required one could hide its new name."""
    missing = settings.keys() - config._config.keys()
    for name in missing.intersection(required):
        if torch.__version__ >= _SETTINGS_SINCE.get(name, "0"):
            raise UnsupportedError(
                f"The slang backend does not know torch {torch.__version__}, whose Inductor has no "
                f"option {name}. Upgrade slang-inductor, or use an older torch."
            )
    return {name: value for name, value in settings.items() if name not in missing}


def stream_of(node: Any) -> int:
    """Torch 2.11's scheduler knows no streams."""
    return int(getattr(node.scheduler, "node_to_stream", {}).get(node, 0))


def set_stream(node: Any, stream: int) -> None:
    getattr(node.scheduler, "node_to_stream", {})[node] = stream
