"""Folds tensors whose elements are all one known number, in place of Inductor's folding.

Inductor's takes `x * 0` for zeros and `x + 0.0` for `x`, which lose a NaN and a zero's sign.
"""

import collections
import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

from slang_inductor.lowering.passes import sharing
from slang_inductor.lowering.passes.no_ops import are_alike

aten, prims = torch.ops.aten, torch.ops.prims

_REARRANGE = {
    *(aten.alias, aten.as_strided, aten.expand, aten.permute, aten.slice, aten.squeeze),
    *(aten.t, aten.unsqueeze, aten.view, prims.broadcast_in_dim, prims.device_put),
}
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
# The number that changes nothing, and the operands that it may be.
_NEUTRAL = {
    aten.add.Tensor: (0, (0, 1)),
    aten.sub.Tensor: (0, (1,)),
    aten.mul.Tensor: (1, (0, 1)),
    aten.div.Tensor: (1, (1,)),
}


def fold(module: GraphModule) -> None:
    with _disable_current_modes():
        elements: dict[Node, Tensor] = {}
        for node in module.graph.nodes:
            # An op that fails here, as by a division by zero, is left to fail when it runs.
            with contextlib.suppress(RuntimeError):
                if (element := _element(module, node, elements)) is not None:
                    elements[node] = element
        numbers = _fill(module, elements)
    _remove_neutral_operands(module, numbers)


def _element(module: GraphModule, node: Node, elements: dict[Node, Tensor]) -> Tensor | None:
    """One element of the node, on the CPU, if all are known to equal it."""
    op, example = node.target, node.meta.get("val")
    if not isinstance(op, torch._ops.OpOverload) or not isinstance(example, Tensor):
        return None
    # A tensor with no dimensions counts for less in type promotion, so the element keeps that.
    shape = [1] if example.dim() else []
    first: Any = node.args[0] if node.args else None
    if op is aten.lift_fresh_copy.default and first.op == "get_attr":
        given = getattr(module, first.target)
        is_known = type(given) is Tensor and given.numel() == 1 and not given.is_meta
        return given.cpu().reshape(shape) if is_known else None
    if op in (aten.full.default, aten.scalar_tensor.default):
        number: Any = node.args[-1]
        return None if isinstance(number, Node) else torch.full(shape, number, dtype=example.dtype)
    if op.overloadpacket in _REARRANGE:
        return elements[first].reshape(shape) if first in elements else None
    is_pure = not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
    if torch.Tag.pointwise in op.tags and is_pure and elements.keys() >= {*node.all_input_nodes}:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), elements.__getitem__)
        element: Tensor = op(*args, **{k: v for k, v in kwargs.items() if k != "memory_format"})
        return element
    return None


def _fill(module: GraphModule, elements: dict[Node, Tensor]) -> dict[Node, Any]:
    """Makes a `full` of the last node of each chain. Returns the number in each of them."""
    graph, numbers = module.graph, {}
    last = [node for node in elements if any(user not in elements for user in node.users)]
    sharers = collections.Counter(map(sharing.root, last))
    sizes: dict[Any, Node] = {}
    for node in graph.nodes:
        if isinstance(size := node.meta.get("val"), torch.SymInt):
            sizes.setdefault(size.node.expr, node)
    for node in last:
        example = node.meta["val"]
        shape = [n if isinstance(n, int) else sizes.get(n.node.expr) for n in example.shape]
        has_sizes = all(isinstance(n, int) or (n is not None and n < node) for n in shape)
        is_plain = example.dtype not in _UNSIGNED and _is_contiguous(example)
        is_addressed = sharing.is_view(node) and sharing.is_dependent_on_strides(graph)
        if not has_sizes or not is_plain or is_addressed or sharers[sharing.root(node)] > 1:
            continue
        number = node.args[1] if node.target is aten.full.default else elements[node].item()
        place = {"layout": torch.strided, "device": example.device}
        pinned = {"pin_memory": node.kwargs.get("pin_memory") or False}
        with graph.inserting_after(node):
            full = graph.call_function(
                aten.full.default, (shape, number), {"dtype": example.dtype, **place, **pinned}
            )
        full.meta.update(node.meta)
        node.replace_all_uses_with(full)
        graph.erase_node(node)
        numbers[full] = elements[node].item()
    return numbers


def _is_contiguous(example: Tensor) -> bool:
    return bool(torch._prims_common.is_contiguous_or_false(example))


def _remove_neutral_operands(module: GraphModule, numbers: dict[Node, Any]) -> None:
    graph = module.graph
    shares, any_strides = sharing.Sharing(graph), not sharing.is_dependent_on_strides(graph)
    for op, (neutral, places) in _NEUTRAL.items():
        for node in graph.find_nodes(op="call_function", target=op):
            result = node.meta["val"]
            # -0.0 + 0.0 is not -0.0, and a complex product mixes an infinity with a zero.
            if node.kwargs or result.is_complex() or (neutral == 0 and result.is_floating_point()):
                continue
            others = [node.args[1 - at] for at in places if numbers.get(node.args[at]) == neutral]
            if not others or not isinstance(other := others[0], Node):
                continue
            if are_alike(result, other.meta["val"], in_strides=not any_strides):
                shares.replace(node, other)
