"""An idle dropout returns its operand in eager, and a copy of it when traced."""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

_KEYS = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)


def _tensors(nodes: list[Node]) -> list[torch.Tensor]:
    examples = pytree.tree_leaves([node.meta.get("example_value") for node in nodes])
    return [x for x in examples if torch.is_tensor(x) and x.layout == torch.strided]


def _shows(module: GraphModule) -> bool:
    """Whether either tensor is written or returned. If not, the copy may well save work."""
    for graph in (each.graph for each in module.modules() if isinstance(each, GraphModule)):
        returned = [x.untyped_storage() for x in _tensors(graph.output_node().all_input_nodes)]
        for node in (node for node in graph.nodes if "dropout" in str(node.target).lower()):
            if any(x.untyped_storage() in returned for x in _tensors([node])):
                return True
            if any(x.is_inference() or x._version for x in _tensors([node, *node.all_input_nodes])):
                return True
    return False


def keys_for(module: GraphModule) -> tuple[torch._C.DispatchKey, ...]:
    """Those under which dropout must be replaced while Dynamo's graph is traced."""
    return _KEYS if _shows(module) else ()


def as_in_eager(original: Any, x: torch.Tensor, p: float, train: bool | None) -> Any:
    return original(x, p, train) if train and p != 0 else x
