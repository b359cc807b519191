"""Which nodes of an FX graph share memory, and where a program could tell.

This follows the graph's edges. The fake tensors' storages go stale as soon as a node is replaced.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._library.utils import zip_schema
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

aten = torch.ops.aten

# Their schemas promise a new tensor, but the result may be the argument's memory.
_UNDECLARED_VIEWS = {
    "aten::_unsafe_view",
    "prims::inductor_force_stride_order",
    "_c10d_functional::wait_tensor",
}
_READ_NO_ELEMENTS = {aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset}
_ADDRESS_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default, aten.resize.default)


def is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def is_view(node: Node) -> bool:
    """Whether it is the memory of its first argument. A piece of a `split` is too."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    op = node.target
    return isinstance(op, torch._ops.OpOverload) and (op.is_view or op.name() in _UNDECLARED_VIEWS)


def root(node: Node) -> Node:
    """The node that made its memory."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def uses(node: Node) -> Iterator[Node]:
    """The users of the node, and of every view that is taken of it."""
    pending = [node]
    while pending:
        users = [*pending.pop().users]
        yield from users
        pending += filter(is_view, users)


def written(node: Node) -> list[Node]:
    """The arguments that it writes to."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or not op._schema.is_mutable:
        return []
    given = zip_schema(op._schema, node.args, node.kwargs)
    return nodes_in([value for own, value in given if own.alias_info and own.alias_info.is_write])


def operands(node: Node) -> list[Node]:
    """The arguments whose elements it reads."""
    if is_view(node) or getattr(node.target, "overloadpacket", None) in _READ_NO_ELEMENTS:
        return []
    replaces_all = node.target in (aten.copy_.default, aten.copy.default)
    return nodes_in(node.args[1:]) if replaces_all else node.all_input_nodes


def nodes_in(tree: Any) -> list[Node]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Node)]


def is_dependent_on_strides(graph: Graph) -> bool:
    """Whether a change of some tensor's strides could change a value."""
    return any(graph.find_nodes(op="call_function", target=op) for op in _ADDRESS_STORAGE)


class Sharing:
    """Lets one node stand in for an equal copy of it, where no program could tell."""

    def __init__(self, graph: Graph) -> None:
        writes = [node for node in graph.nodes if written(node)]
        self._written = written_memory(graph)
        self._stored = {root(each) for node in writes for each in operands(node)}
        self._returned = {root(each) for each in graph.output_node().all_input_nodes}

    def allows(self, copy: Node, original: Node) -> bool:
        source = root(original)
        if root(copy) is source:
            return True
        if source in self._written or copy in self._written:
            return False
        # A value that is stored into an input may come to be computed in that input's memory.
        is_seen = is_input(source) or source in self._returned or source in self._stored
        if copy in self._returned and is_seen:
            return False
        if copy in self._stored and source in self._returned:
            return False
        # These count from the start of the storage, where a copy begins and a view need not.
        return not any(use.target in (*_ADDRESS_STORAGE, aten.view.dtype) for use in uses(copy))

    def replace(self, copy: Node, original: Node) -> None:
        if self.allows(copy, original):
            for roots in (self._stored, self._returned):
                roots.update([root(original)] if copy in roots else [])
            copy.replace_all_uses_with(original)
            copy.graph.erase_node(copy)


def written_memory(graph: Graph) -> set[Node]:
    """With the inputs that AOTAutograd updates from the forward's results, before the backward."""
    described = graph.output_node().meta.get("desc") or ()
    updated = [each.mutated_input for each in described if hasattr(each, "mutated_input")]
    inputs = {
        node for node in graph.find_nodes(op="placeholder") if node.meta.get("desc") in updated
    }
    return inputs | {root(each) for node in graph.nodes for each in written(node)}
