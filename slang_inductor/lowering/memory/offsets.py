"""Inputs whose storage offsets a graph depends on.

`as_strided` counts an explicit offset from the storage's start. Compiled code counts from the
input's first element, and Dynamo does not look where that lies at a later call.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch.fx import GraphModule, Node


def _example(node: Any) -> torch.Tensor | None:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if torch.is_tensor(value) and value.layout == torch.strided else None


def _addressed(graph: GraphModule) -> Iterator[torch.Tensor | None]:
    for module in (each for each in graph.modules() if isinstance(each, GraphModule)):
        for node in (each for each in module.graph.nodes if each.op.startswith("call_")):
            name = getattr(node.target, "__name__", str(node.target))
            position = 4 if name.startswith("as_strided_scatter") else 3
            given = (*node.args[position:], node.kwargs.get("storage_offset"))
            if name.startswith("as_strided") and any(each is not None for each in given):
                yield from map(_example, node.all_input_nodes)


def guarded(graph: GraphModule) -> dict[str, int]:
    """Has Dynamo compile again for other offsets. Returns the present ones, for a cache's key."""
    storages = [each.untyped_storage() for each in _addressed(graph) if each is not None]
    offsets = {}
    for node in graph.graph.find_nodes(op="placeholder") if storages else ():
        tensor, source = _example(node), getattr(node.meta.get("grapharg"), "source", None)
        if source is None or tensor is None or tensor.untyped_storage() not in storages:
            continue
        if isinstance(offset := tensor.storage_offset(), int):
            offsets[node.name] = offset
            own = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
            install_guard(own.make_guard(GuardBuilder.EQUALS_MATCH))
    return offsets
