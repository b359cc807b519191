"""Makes one op of a chain of narrow layers in the joint graph, and one of its backward.

A layer is a product with perhaps a bias. Between two lies any pointwise function, and its slope is
whatever autograd has put between their gradients. A chain is taken only if nothing else then needs
a value from inside it.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node

from slang_inductor.lowering.context import Request
from slang_inductor.lowering.ops.matrices import formulas
from slang_inductor.lowering.ops.matrices import layers as fused
from slang_inductor.lowering.passes import sharing
from slang_inductor.lowering.passes.no_ops import are_alike

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default)
_INHERITED = "stack_trace", "partitioner_tag", "seq_nr", "recompute", "ac_graph_id"


class _Matrix(NamedTuple):
    """A tensor as rows along its last dimension, or the transpose of that."""

    node: Node
    is_turned: bool = False

    @classmethod
    def of(cls, node: Any) -> "_Matrix":
        node = formulas.unnamed(node)
        is_transpose = node.target is aten.permute.default and [*node.args[1]] == [1, 0]
        return cls.of(node.args[0]).turned if is_transpose else cls(node)

    @property
    def turned(self) -> "_Matrix":
        return _Matrix(self.node, not self.is_turned)


class _Product(NamedTuple):
    """An `mm` of the graph, read as it stands or as the transpose of one."""

    result: _Matrix
    left: _Matrix
    right: _Matrix


class _Layer(NamedTuple):
    product: Node
    input: Node
    weight: Node
    bias: Node | None
    sums: Node
    """The product, or the op that adds the bias to it."""


@dataclass
class _Backward:
    gradient: _Matrix
    """Of the last sums."""
    slopes: list[str] = field(default_factory=list)
    inner: list[Node] = field(default_factory=list)
    """The products that give activations' gradients."""
    results: dict[Node, tuple[int, bool]] = field(default_factory=dict)
    """For each node that the op replaces: which of its results that is, and whether turned."""


def fuse(graph: Graph, request: Request) -> None:
    if request.description.serial or sharing.is_dependent_on_strides(graph):
        return
    for chain in _chains(graph, request):
        # The products of a backward may be a chain too, which has gone with its forward.
        while len(chain) > 1 and all(product.users for product in chain):
            # One that is too large, or that shows its inside, is cut.
            taken = (n for n in range(len(chain), 1, -1) if _replace(chain[:n], request))
            chain = chain[next(taken, 1) :]


def _chains(graph: Graph, request: Request) -> list[list[Node]]:
    """Each is the products of layers that follow one another."""
    chains: list[list[Node]] = []
    ending_in: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.target in _PRODUCTS and _is_layer(node, request):
            layer = _layer(node)
            found = formulas.sources(layer.input, ending_in.__contains__)
            chain = ending_in.pop(found.pop(), []) if len(found) == 1 else []
            chains += [] if chain else [chain]
            chain.append(node)
            ending_in[layer.sums] = chain
    return chains


def _is_layer(product: Node, request: Request) -> bool:
    *bias, input, weight = (each.meta["val"] for each in sharing.nodes_in(product.args))
    is_plain = weight.device == request.main and not product.kwargs
    is_narrow = is_plain and fused.is_narrow(request.description, input, weight)
    return is_narrow and all(_is_row(each, weight.size(1)) for each in bias)


def _is_row(example: Any, length: int) -> bool:
    shape = example.shape if torch.is_tensor(example) else ()
    return all(type(n) is int for n in shape) and [*shape] == [*[1] * (len(shape) - 1), length]


def _readers(node: Node) -> Iterator[Node]:
    """Its users, under any name."""
    for user in node.users:
        yield from _readers(user) if formulas.is_renaming(user) else [user]


def _layer(product: Node) -> _Layer:
    *bias, input, weight = sharing.nodes_in(product.args)
    readers, example = [*_readers(product)], product.meta["val"]
    if bias or [(each.target, each.kwargs) for each in readers] != [(aten.add.Tensor, {})]:
        return _Layer(product, input, weight, next(iter(bias), None), product)
    for other in sharing.nodes_in(readers[0].args):
        vector = other.meta["val"]
        is_alike = torch.is_tensor(vector) and vector.dtype is example.dtype
        if is_alike and vector.dim() <= 2 and _is_row(vector, example.size(1)):
            return _Layer(product, input, weight, other, readers[0])
    return _Layer(product, input, weight, None, product)


def _products(graph: Graph) -> Iterator[_Product]:
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        left, right = map(_Matrix.of, node.args)
        yield _Product(_Matrix(node), left, right)
        yield _Product(_Matrix(node).turned, right.turned, left.turned)


def _backward(layers: Sequence[_Layer]) -> _Backward | None:
    """One set of weights may serve several calls, so each use of the last is tried."""
    products, weight = [*_products(layers[0].product.graph)], _Matrix.of(layers[-1].weight)
    starts = (each.left for each in products if each.right == weight.turned)
    found = (_descent(layers, start, products) for start in dict.fromkeys(starts))
    return next(filter(None, found), None)


def _descent(
    layers: Sequence[_Layer], gradient: _Matrix, products: Sequence[_Product]
) -> _Backward | None:
    def product_of(left: _Matrix, right: _Matrix) -> _Matrix | None:
        return next((p.result for p in products if (p.left, p.right) == (left, right)), None)

    found = _Backward(gradient)
    for at, layer in reversed([*enumerate(layers)]):
        if of_weight := product_of(gradient.turned, _Matrix.of(layer.input)):
            found.results[of_weight.node] = 1 + 2 * at, of_weight.is_turned
        if not gradient.is_turned:
            totals = filter(_sums_rows, _readers(gradient.node))
            found.results |= dict.fromkeys(totals, (2 + 2 * at, False))
        of_input = product_of(gradient, _Matrix.of(layer.weight).turned)
        if at == 0:
            found.results |= {of_input.node: (0, of_input.is_turned)} if of_input else {}
            break
        if of_input is None or of_input.is_turned:
            return None
        below = layers[at - 1]
        partners = _Matrix.of(below.input), _Matrix.of(below.weight).turned
        for each in (p for p in products if p.right in partners):
            gradient = each.left.turned if each.right == partners[0] else each.left
            arguments = [below.sums, of_input.node]
            follows = of_input.node in formulas.sources(gradient.node, arguments.__contains__)
            slope = formulas.text_of(gradient.node, arguments) if follows else None
            if slope and not gradient.is_turned:
                break
        else:
            return None
        found.slopes.insert(0, slope)
        found.inner.append(of_input.node)
    return found if found.results else None


def _sums_rows(node: Node) -> bool:
    if node.target is not aten.sum.dim_IntList or not isinstance(dims := node.args[1], list):
        return False
    given = node.all_input_nodes[0].meta["val"]
    summed = {dim % given.dim() for dim in dims}
    return summed == {*range(given.dim() - 1)} != set() and node.meta["val"].dtype is given.dtype


def _needed_by_none(inner: Sequence[Node], replaced: set[Node]) -> bool:
    """Whether all that follows from the `inner` nodes ends in those that are replaced."""
    seen, pending = {*inner}, [*inner]
    while pending:
        for user in pending.pop().users.keys() - replaced - seen:
            is_transpose = user.target is aten.permute.default
            if not (formulas.is_step(user) or formulas.is_renaming(user) or is_transpose):
                return False
            seen.add(user)
            pending.append(user)
    return True


def _ending(sums: Node) -> tuple[Node, str]:
    """The last pointwise function of the sums that is all that anything needs of them."""
    last, inside, waiting = sums, {sums}, {*_readers(sums)}
    while waiting and formulas.is_step(node := min(waiting)) and formulas.text_of(node, [sums]):
        inside.add(node)
        waiting = {reader for each in inside for reader in _readers(each)} - inside
        is_alike = node.meta["val"].dtype is sums.meta["val"].dtype
        if is_alike and all({*_readers(each)} <= inside for each in inside - {node}):
            last = node
    return last, formulas.text_of(last, [sums]) or ""


def _may_move(backward: _Backward, operands: Sequence[Node]) -> bool:
    """Whether one op can read them all, and give every gradient where the first is needed."""
    written = sharing.written_memory(operands[0].graph)
    latest = max(backward.gradient.node, *(_Matrix.of(each).node for each in operands))
    return written.isdisjoint(map(sharing.root, operands)) and latest < min(backward.results)


def _replace(products: Sequence[Node], request: Request) -> bool:
    layers, graph = [*map(_layer, products)], products[0].graph
    weights, biases = [each.weight for each in layers], [each.bias for each in layers]
    examples = [each.meta["val"] for each in weights]
    texts = (formulas.text_of(b.input, [a.sums]) for a, b in itertools.pairwise(layers))
    activations, backward = [*filter(None, texts)], _backward(layers)
    if len(activations) < len(layers) - 1 or len({each.dtype for each in examples}) > 1:
        return False
    inner, replaced, slopes = [each.sums for each in layers[:-1]], {*products[1:]}, []
    if backward:
        if not _may_move(backward, sharing.nodes_in([layers[0].input, weights, biases])):
            return False
        inner, slopes = inner + backward.inner, backward.slopes
        replaced |= backward.results.keys()
    pays = fused.pays(request.description, examples, activations, slopes)
    if not (pays and _needed_by_none(inner, replaced)):
        return False

    given, is_exact = (layers[0].input, weights), fused.is_exact(request.main)
    if backward:
        _replace_backward(backward, *given, [*biases[:-1], None], activations, is_exact)
    last, ending = _ending(layers[-1].sums)
    add = functools.partial(_added, last)
    result = add(fused.forward_op, *given, biases, [*activations, ending], is_exact)
    last.replace_all_uses_with(add(aten.view.default, result, _shape_of(last)))
    stable_topological_sort(graph)
    graph.eliminate_dead_code()
    return True


def _replace_backward(backward: _Backward, *forward: Any) -> None:
    wanted = sorted({at for at, _ in backward.results.values()})
    add = functools.partial(_added, min(backward.results))
    gradient = backward.gradient.node
    if backward.gradient.is_turned:
        gradient = add(aten.permute.default, gradient, [1, 0])
    rows = add(aten.reshape.default, gradient, [-1, gradient.meta["val"].size(-1)])
    results = add(fused.backward_op, *forward, backward.slopes, rows, wanted)
    picked = {at: add(operator.getitem, results, n) for n, at in enumerate(wanted)}
    for each in picked.values():  # The kernels that add up the stretches are named after it.
        each.meta["original_aten"] = fused.backward_op
    for node, (at, is_turned) in backward.results.items():
        result = add(aten.permute.default, picked[at], [1, 0]) if is_turned else picked[at]
        if is_turned and any(use.op == "output" for use in sharing.uses(node)):
            result = add(aten.clone.default, result, memory_format=torch.contiguous_format)
        if node.target is not aten.mm.default:
            result = add(aten.view.default, result, [*node.meta["val"].shape])
        node.replace_all_uses_with(result)


def _added(before: Node, op: Callable[..., Any], *args: Any, **named: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, named)
    node.meta = {name: before.meta[name] for name in _INHERITED if name in before.meta}
    with before.meta["val"].fake_mode:
        node.meta["val"] = op(*torch.fx.map_arg(args, lambda each: each.meta["val"]), **named)
    return node


def _shape_of(node: Node) -> Any:
    """In the graph's own terms. If it is no matrix, a view before it has made it so."""
    example = node.meta["val"]
    views = (each for each in node.graph.nodes if each < node and each.target in formulas.RESHAPES)
    alike = (
        each.args[1] for each in views if are_alike(each.meta["val"], example, in_strides=False)
    )
    return [-1, example.size(-1)] if example.dim() == 2 else next(alike)
