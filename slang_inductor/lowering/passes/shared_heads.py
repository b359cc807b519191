"""Attention reads keys and values where they lie, not from a copy that repeats them for each head.

Transformers makes such a copy of the whole cache for each token, whenever there is a mask.
"""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from slang_inductor.lowering.ops.matrices import sdpa
from slang_inductor.lowering.passes import sharing

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)


def _has_shape(node: Node, shape: tuple[int, ...]) -> bool:
    return statically_known_true(sym_eq(tuple(node.meta["val"].shape), shape))


def _operand(node: Node | None, *ops: object) -> Node | None:
    return node.all_input_nodes[0] if node and node.target in ops else None


def _unrepeated(node: Node) -> Node:
    """The `x` of `x.unsqueeze(-3).expand(...).flatten(-4, -3)`, or else the node itself."""
    flat = node
    while (same := _operand(flat, aten.expand.default)) and _has_shape(
        same, (*node.meta["val"].shape,)
    ):
        flat = same
    expanded = _operand(_operand(flat, *_RESHAPES), aten.clone.default)
    widened = _operand(expanded, aten.expand.default)
    source = _operand(widened, aten.unsqueeze.default)
    if not (source and widened and expanded) or source.meta["val"].dim() < 3:
        return node
    *batch, heads, keys, size = source.meta["val"].shape
    repeats = expanded.meta["val"].shape[-3]
    shapes = {
        widened: (*batch, heads, 1, keys, size),
        expanded: (*batch, heads, repeats, keys, size),
        node: (*batch, heads * repeats, keys, size),
    }
    return source if all(map(_has_shape, shapes, shapes.values())) else node


def read_in_place(graph: Graph) -> None:
    written = sharing.written_memory(graph)
    for node in graph.find_nodes(op="call_function", target=sdpa.forward_op):
        for at in (1, 2):
            repeated = sharing.nodes_in(node.args)[at]
            if sharing.root(source := _unrepeated(repeated)) not in written:
                node.update_arg(at, source)
            while not repeated.users and repeated.op == "call_function":
                spent, repeated = repeated, repeated.all_input_nodes[0]
                graph.erase_node(spent)
