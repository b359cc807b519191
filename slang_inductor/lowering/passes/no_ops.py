"""Removes copies and views that change nothing, in place of Inductor's `remove_noop_ops`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from slang_inductor.lowering.passes.sharing import Sharing

aten, prims = torch.ops.aten, torch.ops.prims


def _first(x: Node, *_: Any) -> Node:
    return x


def _if_integer(x: Node) -> Node | None:
    return None if x.meta["val"].is_floating_point() else x


def _copied(destination: Node, source: Node, *_: Any) -> Node | None:
    return None if destination.kwargs.get("pin_memory") else source


# From an op's arguments to the one that its result equals, if their sizes and types agree.
_EQUALS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _first,
    aten.clone.default: _first,
    aten.repeat.default: _first,
    aten.slice.Tensor: _first,
    aten.view.default: _first,
    aten.view.dtype: _first,
    prims.convert_element_type.default: _first,
    prims.device_put.default: _first,
    aten.ceil.default: _if_integer,
    aten.floor.default: _if_integer,
    aten.round.default: _if_integer,
    aten.trunc.default: _if_integer,
    aten.copy.default: _copied,
    aten.slice_scatter.default: _copied,
    aten.cat.default: lambda pieces, *_: pieces[0] if len(pieces) == 1 else None,
    aten.constant_pad_nd.default: lambda x, widths, *_: None if any(widths) else x,
    aten.pow.Tensor_Scalar: lambda x, power: x if isinstance(power, int) and power == 1 else None,
}


def are_alike(first: Any, second: Any, *, in_strides: bool = True) -> bool:
    """Whether two fake tensors are known to have one shape, type and place."""
    if not all(torch.is_tensor(x) and x.layout == torch.strided for x in (first, second)):
        return False
    kinds = {(x.dtype, x.device, x.is_conj(), x.is_neg()) for x in (first, second)}
    pairs = [
        (first.shape, second.shape),
        *([(first.stride(), second.stride())] if in_strides else []),
    ]
    return len(kinds) == 1 and all(statically_known_true(sym_eq(*pair)) for pair in pairs)


def remove(graph: Graph) -> None:
    sharing = Sharing(graph)
    for node in graph.nodes:
        equal = _EQUALS[node.target](*node.args) if node.target in _EQUALS else None
        if isinstance(equal, Node) and are_alike(node.meta.get("val"), equal.meta.get("val")):
            sharing.replace(node, equal)
