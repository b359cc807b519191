"""Spells out ATen's product with int8 weights, so that ours unpacks them as it would any others."""

import torch
from torch.fx import Graph

from slang_inductor.lowering import context
from slang_inductor.lowering.passes import sharing

aten = torch.ops.aten
_CAST = torch.ops.prims.convert_element_type.default


def spell_out(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten._weight_int8pack_mm.default):
        x, weights, scales = sharing.nodes_in(node.args)
        result = node.meta["val"]
        if context.current().describe(result.device).serial:  # ATen's is the faster there.
            continue

        def call(op: object, *args: object, like: torch.fx.Node = node) -> torch.fx.Node:
            made = graph.call_function(op, args)  # type: ignore[arg-type]
            made.meta = {name: like.meta[name] for name in like.meta.keys() - {"val"}}
            return made

        with graph.inserting_before(node):
            matrix = call(aten.permute.default, call(_CAST, weights, result.dtype), [1, 0])
            factors = call(_CAST, scales, result.dtype)
            # Unscaled, a sum could overflow float16.
            product = call(aten.mm.default, x, call(aten.mul.Tensor, matrix, factors))
        node.replace_all_uses_with(product)
        graph.erase_node(node)
