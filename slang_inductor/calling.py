"""Runs a user's function for the tools that watch it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from slang_inductor.backend import backend

# A CUDA graph's replay runs none of our code.
_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def compiled(fn: Callable[..., Any], options: Mapping[str, Any] | None) -> Callable[..., Any]:
    """Without options, a function that is compiled already stays as it is."""
    original = getattr(fn, "_orig_mod", None) or getattr(fn, "_torchdynamo_orig_callable", fn)
    if options is None and original is not fn:
        return fn
    chosen = dict(options or {})
    if chosen.get("mode") in _WITHOUT_CUDA_GRAPHS:
        chosen["mode"] = _WITHOUT_CUDA_GRAPHS[chosen["mode"]]
    return torch.compile(original, backend=backend, options=chosen or None)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def backward(result: Any) -> None:
    """Computes the gradient of every leaf behind the result, and stores none."""
    outputs = [tensor for tensor in tensors_in(result) if tensor.grad_fn is not None]
    nodes: set[Any] = set()
    pending = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    if leaves := [node.variable for node in nodes if hasattr(node, "variable")]:
        torch.autograd.grad(outputs, leaves, [*map(torch.ones_like, outputs)], allow_unused=True)
