"""Lets an op write into an operand that nothing reads afterwards, in place of Inductor's choice.

Inductor's overlooks a result that is still needed when the input that holds it is written again.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.fx_passes import reinplace
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from slang_inductor.lowering.passes import opaque, sharing
from slang_inductor.lowering.passes.no_ops import are_alike
from slang_inductor.lowering.passes.sharing import is_input, nodes_in, root

aten = torch.ops.aten

# On an `alias` that names what a tensor holds after a write, so that each name has one value.
AFTER_WRITE = "slang_after_write"
_FUNCTIONAL_WRITES = (aten.copy.default, aten.select_scatter.default, aten.slice_scatter.default)


class Lifetimes:
    """Of the values of a functional graph, whose only writes are copies into its inputs."""

    def __init__(self, graph: Graph) -> None:
        self._last_read = {root(x): node for node in graph.nodes for x in sharing.operands(node)}
        for cat in graph.find_nodes(op="call_function", target=aten.cat.default):
            self._join(cat, [x for x in map(root, cat.all_input_nodes) if not is_input(x)])
        copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
        self._updates = {node.args[0]: node for node in copies}
        self._is_dependent_on_strides = sharing.is_dependent_on_strides(graph)
        self._homes: dict[Node, Node] = {}
        """For a result that lives in an operand, the node that made that memory."""
        self.copies: dict[Node, Any] = {}
        """For what a call or a scatter makes of an operand, laid out alike, that operand."""
        self._whole_inputs = set(self._updates)
        """The inputs that are written, and the results that lie exactly where one of them does."""

    def _join(self, cat: Node, pieces: list[Node]) -> None:
        """Lowering may compute a piece straight into the `cat`, so each keeps the other alive."""
        end = self._last_read.get(cat, cat)
        self._last_read[cat] = max([end, *(self._last_read[piece] for piece in pieces)])
        self._last_read.update({piece: max(self._last_read[piece], end) for piece in pieces})

    def home(self, node: Node) -> Node:
        return self._homes.get(root(node), root(node))

    def is_final(self, operand: Node, result: Node) -> bool:
        """Whether the operand is all of an input, and the result is what that input becomes."""
        return operand in self._whole_inputs and self._updates[self.home(operand)].args[1] is result

    def can_overwrite(self, node: Node, operand: Node, result: Node) -> bool:
        home = self.home(operand)
        if self._last_read.get(root(operand)) is not node or not _is_writable(operand, home):
            return False
        if self._is_dependent_on_strides and not _are_at_one_place(operand, result):
            return False
        if not is_input(home):
            return True
        if (update := self._updates.get(home)) is None or update < node:
            return False
        return self._last_read.get(result, node) <= update or self.is_final(operand, result)

    def overwrite(self, operand: Node, result: Node) -> None:
        self._homes[result] = self.home(operand)
        if operand in self._whole_inputs:
            self._whole_inputs.add(result)


def _are_at_one_place(first: Node, second: Node) -> bool:
    a, b = first.meta["val"], second.meta["val"]
    return are_alike(a, b) and statically_known_true(a.storage_offset() == b.storage_offset())


def _is_writable(operand: Node, home: Node) -> bool:
    """It must be its memory's own type, and have an address for each element."""
    example: Any = operand.meta.get("val")
    if not torch.is_tensor(example) or example.layout != torch.strided:
        return False
    if example.is_conj() or example.is_neg() or example.dtype != home.meta["val"].dtype:
        return False
    if torch._prims_common.is_non_overlapping_and_dense_or_false(example):
        return True
    # Of any two dimensions, one must step over all of the other.
    known = statically_known_true
    axes = [
        axis
        for axis in zip(example.shape, example.stride(), strict=True)
        if not known(axis[0] <= 1)
    ]
    return all(known(step > 0) for _, step in axes) and all(
        known(n * step <= other_step) or known(other_n * other_step <= step)
        for at, (n, step) in enumerate(axes)
        for other_n, other_step in axes[:at]
    )


def _is_alone(node: Node, operand: Node) -> bool:
    """Whether the node has no other operand in the same memory."""
    return [*map(root, nodes_in((node.args, node.kwargs)))].count(root(operand)) == 1


def _is_masked_fill(node: Node) -> bool:
    """Inductor makes a `where` of it, which needs no memory of its own."""
    _, *indices, values = (each.meta["val"] for each in nodes_in(node.args))
    is_mask = [index.dtype for index in indices] in ([torch.bool], [torch.uint8])
    return is_mask and statically_known_true(values.numel() == 1)


def _choose_for_indexing(node: Node, lifetimes: Lifetimes) -> None:
    operand = nodes_in(node.args)[0]
    pays = is_input(lifetimes.home(operand)) or not _is_masked_fill(node)
    if pays and lifetimes.can_overwrite(node, operand, node):
        lifetimes.overwrite(operand, node)
        node.target = reinplace.inplaceable_ops[node.target].inplace_op


def _choose_for_scatter(node: Node, lifetimes: Lifetimes) -> None:
    """It writes through a chain of views."""
    operand = nodes_in(node.args)[0]
    if _is_writable(operand, operand):
        node.meta["val"] = operand.meta["val"]
    if lifetimes.can_overwrite(node, operand, node) and reinplace.should_reinplace_scatter(node):
        lifetimes.overwrite(operand, node)
    elif reinplace.scatter_always_uses_mutation(node):
        with node.graph.inserting_before(node):
            copy = node.graph.call_function(aten.clone.default, (operand,))
        copy.meta["val"] = node.meta["val"]
        lifetimes.copies[copy] = operand
        node.update_arg(0, copy)
    else:
        return
    node.target = reinplace._inplace_generalized_scatter


def _choose_for_foreach(node: Node, lifetimes: Lifetimes) -> None:
    """All of its results go straight into inputs, as an optimizer's do, or none does."""
    operands = nodes_in(node.args[0])
    pairs = [(operand, opaque.item(node, at)) for at, operand in enumerate(operands)]
    is_apart = len({*operands} - {*map(root, nodes_in(node.args[1:]))}) == len(operands)
    if is_apart and all(
        lifetimes.is_final(*p) and lifetimes.can_overwrite(node, *p) for p in pairs
    ):
        for pair in pairs:
            lifetimes.overwrite(*pair)
        node.target = reinplace.inplaceable_foreach_ops[node.target].inplace_op


def _choose_for_opaque(node: Node, lifetimes: Lifetimes) -> None:
    to_copy = []
    for key, (operand, result) in opaque.written(node).items():
        is_free = isinstance(operand, Node) and _is_alone(node, operand)
        if is_free and lifetimes.can_overwrite(node, operand, result):
            lifetimes.overwrite(operand, result)
        else:
            to_copy.append(key)
        lifetimes.copies[result] = operand
    opaque.copy_only(node, to_copy)


def _name_after_write(result: Node) -> None:
    """The op is about to become a write, after which its users would read the operand itself."""
    with result.graph.inserting_after(result):
        name = result.graph.call_function(aten.alias.default, (result,))
    name.meta.update({"val": result.meta["val"], AFTER_WRITE: True})
    result.replace_all_uses_with(name, lambda user: user is not name)


def _keep_offsets(graph: Graph, kept: Mapping[Node, Any]) -> None:
    """A functional write keeps its operand's storage offset, and its fake tensor may not."""
    moved: set[Node] = set()
    for node in graph.nodes:
        source = node.args[0] if node.target in _FUNCTIONAL_WRITES else kept.get(node)
        if isinstance(source, Node) and are_alike(node.meta["val"], source.meta["val"]):
            if not _are_at_one_place(node, source):
                node.meta["val"] = source.meta["val"]
                moved.add(node)
        elif sharing.is_view(node) and node.args[0] in moved:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
            with V.fake_mode:
                node.meta["val"] = node.target(*args, **kwargs)
            moved.add(node)


def is_functional(graph: Graph) -> bool:
    """A user's own pass may have put writes in it, and so may `set_` and FSDP."""
    writes = [node for node in graph.nodes if sharing.written(node)]
    destinations = {node.args[0] for node in writes if node.target is aten.copy_.default}
    return len(destinations) == len(writes) and all(map(is_input, nodes_in([*destinations])))


def choose(graph: Graph) -> None:
    may_overwrite = is_functional(graph)
    is_addressed = sharing.is_dependent_on_strides(graph) or any(map(opaque.is_call, graph.nodes))
    with enable_python_dispatcher():
        reinplace.canonicalize_view_scatter_ops(graph)
        lifetimes = Lifetimes(graph if may_overwrite else Graph())
        for node in [*graph.nodes]:
            if opaque.is_call(node):
                _choose_for_opaque(node, lifetimes)
            elif node.target in reinplace.inplaceable_foreach_ops:
                _choose_for_foreach(node, lifetimes)
            elif node.target in (aten.index_put.default, aten._unsafe_index_put.default):
                _choose_for_indexing(node, lifetimes)
            elif node.target is reinplace._generalized_scatter:
                _choose_for_scatter(node, lifetimes)
        for call in [*filter(opaque.is_call, graph.nodes)]:
            for result in opaque.results(call):
                _name_after_write(result)
            opaque.drop_results_in_place(call)
        for node in graph.find_nodes(
            op="call_function", target=reinplace._inplace_generalized_scatter
        ):
            _name_after_write(node)
        reinplace.decompose_generalized_scatter(graph)
        if is_addressed:
            _keep_offsets(graph, lifetimes.copies)
