"""Calls of custom ops and Triton kernels that write, in the functional form that tracing gives."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_mutable_args
from torch.fx import Node
from torch.fx.immutable_collections import immutable_dict, immutable_list

from slang_inductor.lowering.passes.sharing import nodes_in

_TRITON = torch.ops.higher_order.triton_kernel_wrapper_functional
_BY_NAME = torch.ops.higher_order.auto_functionalized
_BY_BASE = torch.ops.higher_order.auto_functionalized_v2


def is_call(node: Node) -> bool:
    return node.target in (_TRITON, _BY_NAME, _BY_BASE)


def written(node: Node) -> dict[Any, tuple[Any, Node]]:
    """By its key, each operand that the call writes, with the node that takes its new value."""
    given: Any = node.kwargs
    if node.target is _TRITON:
        return {key: (given["kwargs"][key], item(node, key)) for key in given["tensors_to_clone"]}
    if node.target is _BY_BASE:
        operands: dict[Any, Any] = dict(enumerate(nodes_in(given.get("_all_bases", ()))))
    else:
        op: Any = node.args[0]
        operands = {name: given[name] for name in get_mutable_args(op)[0]}
    first = len(node.meta["val"]) - len(operands) if operands else 0
    return {key: (operands[key], item(node, first + at)) for at, key in enumerate(operands)}


def copy_only(node: Node, keys: list[Any]) -> None:
    """Has the call write straight into its other operands."""
    if node.target is not _TRITON:
        node.meta["only_clone_these_tensors"] = keys
        return
    node.update_kwarg("tensors_to_clone", keys)
    if eager := node.meta.get("eager_input_vals"):
        # Torch compares these containers' types with those of the node's own arguments.
        changed = {**eager[1], "tensors_to_clone": immutable_list(keys)}
        node.meta["eager_input_vals"] = eager[0], immutable_dict(changed)


def drop_results_in_place(node: Node) -> None:
    """A Triton kernel's call returns only the operands that it has copied."""
    given: Any = node.kwargs
    for result in [*results(node)] if node.target is _TRITON else ():
        if (key := result.args[1]) not in given["tensors_to_clone"]:
            result.replace_all_uses_with(given["kwargs"][key])
            node.graph.erase_node(result)


def item(node: Node, key: Any) -> Node:
    """The one node that takes this result from an op with several."""
    taken = [use for use in node.users if use.target is operator.getitem and use.args[1] == key]
    if not taken:
        with node.graph.inserting_after(node):
            taken = [node.graph.call_function(operator.getitem, (node, key))]
        taken[0].meta["val"] = node.meta["val"][key]
    return taken[0]


def results(node: Node) -> Iterator[Node]:
    """The nodes that take a tensor from it, also out of a list."""
    for use in [use for use in node.users if use.target is operator.getitem]:
        yield from [use] if torch.is_tensor(use.meta.get("val")) else results(use)
