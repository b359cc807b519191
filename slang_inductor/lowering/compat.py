"""What differs between the torch releases that we support."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import sympy
from torch._inductor import config
from torch._inductor.fx_passes import post_grad
from torch._inductor.fx_utils import FakeTensorUpdater
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule

_TYPICAL_SIZE = 8192


def size_hint(size: sympy.Expr) -> int:
    """The size in the call that is being compiled, or a guess if it depends on data."""
    sizevars = V.graph.sizevars
    hint = getattr(sizevars, "optimization_hint", None) or sizevars.size_hint
    return int(hint(size, fallback=_TYPICAL_SIZE))


def example_updater(module: GraphModule) -> Callable[[], Any]:
    """Returns a function that computes the fake tensors of the nodes changed since this call."""
    takes_graph = "graph" in inspect.signature(FakeTensorUpdater).parameters  # In torch 2.11.
    return FakeTensorUpdater(module.graph if takes_graph else module).incremental_update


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


def known_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the settings that this release does not have."""
    return {name: value for name, value in settings.items() if name in config._config}
