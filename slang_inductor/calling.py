"""Runs a user's function for the tools that watch it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from slang_inductor import contents
from slang_inductor.backend import backend

# A CUDA graph's replay runs none of our code.
_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def original(fn: Callable[..., Any]) -> Callable[..., Any]:
    """What was given to `torch.compile`, if `fn` came from it."""
    return getattr(fn, "_orig_mod", None) or getattr(fn, "_torchdynamo_orig_callable", fn)


def compiled(fn: Callable[..., Any], options: Mapping[str, Any] | None) -> Callable[..., Any]:
    """Without options, a function that is compiled already stays as it is."""
    if options is None and original(fn) is not fn:
        return fn
    chosen = dict(options or {})
    if chosen.get("mode") in _WITHOUT_CUDA_GRAPHS:
        chosen["mode"] = _WITHOUT_CUDA_GRAPHS[chosen["mode"]]
    return torch.compile(original(fn), backend=backend, options=chosen or None)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _differentiable(result: Any) -> list[torch.Tensor]:
    return [tensor for tensor in contents.tensors(result).values() if tensor.grad_fn is not None]


def leaves_behind(result: Any) -> list[torch.Tensor]:
    nodes: dict[Any, None] = {}
    pending = [output.grad_fn for output in _differentiable(result)]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes[node] = None
            pending += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in nodes if hasattr(node, "variable")]


def backward(
    result: Any, cotangent: Callable[[torch.Tensor], torch.Tensor] = torch.ones_like
) -> tuple[torch.Tensor | None, ...]:
    """Returns the gradient of every leaf behind the result, and stores none."""
    if not (leaves := leaves_behind(result)):
        return ()
    outputs = _differentiable(result)
    return torch.autograd.grad(outputs, leaves, [*map(cotangent, outputs)], allow_unused=True)
