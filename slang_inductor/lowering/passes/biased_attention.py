"""Finds `softmax(query @ key + bias) @ value` in Dynamo's graph, and gives it to our attention.

Inductor's patterns come after autograd, and know few forms of a bias and none that is learnt. This
walks back from the second product, through whatever was done to the scores on their way.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import infer_size
from torch.autograd import forward_ad
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from slang_inductor.lowering.context import Request
from slang_inductor.lowering.ops.matrices import sdpa
from slang_inductor.lowering.ops.matrices.operands import DTYPES

_PRODUCTS = (operator.matmul, torch.matmul, torch.bmm, "matmul", "bmm")
_SOFTMAXES = (F.softmax, torch.softmax, "softmax")
_CASTS = ("to", "float", "half", "bfloat16", "type", "type_as", "contiguous")
_KINDS: dict[Any, str] = {
    **dict.fromkeys((operator.add, operator.iadd, torch.add, "add", "add_"), "add"),
    **dict.fromkeys((operator.mul, operator.imul, torch.mul, "mul", "mul_"), "scale"),
    **dict.fromkeys((operator.truediv, operator.itruediv, torch.div, "div", "div_"), "divide"),
    **dict.fromkeys((torch.masked_fill, "masked_fill", "masked_fill_"), "hide"),
    **dict.fromkeys(("view", "reshape"), "view"),
}

Step = tuple[str, Any]
"""Adds a tensor, scales by a number, hides where a mask is set, or views the heads anew."""


class _Found(NamedTuple):
    operands: list[Node]
    steps: list[Step]
    dropout: float
    nodes: list[Node]
    """From the last to the first."""


def fuse(graph: Graph, request: Request) -> None:
    if any(node.target is forward_ad.enter_dual_level for node in graph.nodes):
        return
    for node in [*graph.nodes]:
        found = _traced_back(node) if node.target in _PRODUCTS else None
        if found and _is_undisturbed(found) and _suits(found, request):
            dtype = _example(node).dtype
            with graph.inserting_before(node):
                given: Any = *found.operands, found.steps, found.dropout, dtype
                whole = graph.call_function(attend, given)
            node.replace_all_uses_with(whole, propagate_meta=True)
            for each in found.nodes:
                graph.erase_node(each)


def attend(
    query: Tensor,
    turned_key: Tensor,
    value: Tensor,
    steps: Sequence[Step],
    dropout: float,
    dtype: torch.dtype,
) -> Tensor:
    """What AOTAutograd traces in their place."""
    sides = query.size(-2), value.size(-2)
    heads: list[Sequence[Any]] = [query.shape[:-2]]
    for kind, given in steps:
        count = math.prod(heads[0]) * math.prod(sides)
        heads.append(infer_size(given, count)[:-2] if kind == "view" else heads[-1])
    finest = max(heads, key=len)
    scale, bias = 1.0, query.new_zeros((), dtype=dtype)
    for (kind, given), own in zip(steps, heads, strict=False):
        if kind == "scale":
            scale, bias = scale * given, bias.float() * given if bias.dim() else bias
        elif kind == "add":
            bias = bias + _over(finest, own, given if given.dtype in DTYPES else given.to(dtype))
        elif kind == "hide":
            bias = torch.where(_over(finest, own, given), -math.inf, bias)
    # A row that is wholly masked makes every value's gradient NaN, so none of it may be skipped.
    bias = torch.where((bias == -math.inf).all(-1, keepdim=True), math.nan, bias)
    q, k, v = (x.to(dtype).reshape(*finest, *x.shape[-2:]) for x in (query, turned_key.mT, value))
    result = sdpa.attend(range(len(finest) + 2), q, k, v, bias, dropout, scale=scale, safe=False)
    return result.view(*value.shape[:-2], *result.shape[-2:])


def _split(finest: Sequence[Any], coarse: Sequence[Any]) -> list[list[Any]] | None:
    """For each coarse size, the run of the finest sizes whose product it is.

    Both have the same product, so the first, which is the likeliest to be dynamic, takes the rest.
    """
    left, runs = [*finest], []
    for size in coarse[:0:-1]:
        run: list[Any] = []
        while not (run and statically_known_true(math.prod(run) == size)):
            if not left:
                return None
            run.insert(0, left.pop())
        runs.append(run)
    return [left, *runs[::-1]]


def _over(finest: Sequence[Any], coarse: Sequence[Any], tensor: Tensor) -> Tensor:
    """A tensor that broadcasts to the coarse heads, as one that does to the finest."""
    tensor, shape = tensor[(None,) * (len(coarse) + 2 - tensor.dim())], list[Any]()
    for size, run in zip(tensor.shape, _split(finest, coarse) or (), strict=False):
        shape += [1] * len(run) if statically_known_true(size == 1) else run
    return tensor.reshape(*shape, *tensor.shape[-2:])


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and statically_known_true(sym_eq((*first,), (*second,)))


def _traced_back(last: Node) -> _Found | None:
    if len(last.args) != 2 or last.kwargs:
        return None
    nodes, steps, dropout, is_normalised = [last], list[Step](), 0.0, True
    node: Any = last.args[0]
    while torch.is_tensor(_example(node)) and {*node.users} <= {*nodes} and node.args:
        nodes.append(node)
        named = dict(zip(_parameters(node), node.args[1:], strict=False), **node.kwargs)
        source = node.args[0]
        if node.target in _PRODUCTS:
            is_whole = not is_normalised and len(node.args) == 2 and not node.kwargs
            operands: Any = [*node.args, last.args[1]]
            return _Found(operands, steps[::-1], dropout, nodes) if is_whole else None
        if node.target in _SOFTMAXES and is_normalised:
            if named.get("dim") not in (-1, _example(node).dim() - 1):
                return None
            is_normalised = False
        elif node.target is F.dropout and is_normalised and not dropout:
            dropout = named.get("p", 0.5) if named.get("training", True) else 0.0
        elif node.target not in _CASTS:
            source, step = _step(node)
            if not (step and torch.is_tensor(_example(source))) or (
                is_normalised and step[0] != "view"
            ):
                return None
            if step[0] != "view" and not _are_same(_example(source).shape, _example(node).shape):
                return None
            steps.append(step)
        node = source
    return None


def _parameters(node: Node) -> tuple[str, ...]:
    return ("p", "training") if node.target is F.dropout else ("dim",)


def _step(node: Node) -> tuple[Any, Step | None]:
    """What it takes for the scores, and what it does to them."""
    kind, (source, *rest) = None if node.kwargs else _KINDS.get(node.target), node.args
    if kind == "view":
        sizes = pytree.tree_leaves(rest)
        are_sizes = all(type(n) is int or isinstance(_example(n), torch.SymInt) for n in sizes)
        return source, (kind, sizes) if are_sizes else None
    if kind == "hide" and rest[1] == -math.inf:
        return source, (kind, rest[0])
    if kind == "add" and len(rest) == 1 and torch.is_tensor(_example(rest[0])):
        return source, (kind, rest[0])
    if kind == "scale" and isinstance(rest[0], Node):
        source, rest = rest[0], [source]
    if kind in ("scale", "divide") and isinstance(rest[0], int | float) and 0 < rest[0] < math.inf:
        return source, ("scale", rest[0] if kind == "scale" else 1 / rest[0])
    return source, None


def _is_undisturbed(found: _Found) -> bool:
    """All operands are now read last. So none may be written, and no mode may change on the way."""
    node, last = found.nodes[-1], found.nodes[0]
    while node is not last and _example(node) is not None:
        node = node.next
    read = pytree.tree_leaves([found.operands, found.steps])
    if node is not last or {*read} & {*found.nodes}:
        return False
    return all(
        not (x.is_inference() or x._version or torch._C._functorch.is_functorch_wrapped_tensor(x))
        for x in map(_example, read)
        if torch.is_tensor(x)
    )


def _suits(found: _Found, request: Request) -> bool:
    query, turned_key, value = map(_example, found.operands)
    result, *scores = map(_example, found.nodes)
    biases = [_example(given) for kind, given in found.steps if kind in ("add", "hide")]
    heads = [each.shape[:-2] for each in scores[::-1]]
    finest, operands = max(heads, key=len), [query, turned_key, value]
    return (
        bool(biases)
        and isinstance(found.dropout, int | float)
        and all(x.dim() > 2 and _are_same(x.shape[:-2], heads[0]) for x in (query, turned_key))
        and _are_same(value.shape[:-2], heads[-1])
        and all(_split(finest, each) is not None for each in heads)
        and all(_are_same(each.shape[-2:], scores[0].shape[-2:]) for each in scores)
        and all(each.dtype in (result.dtype, torch.float32) for each in scores)
        and scores[-1].dtype == result.dtype
        and sdpa.can_run(request.main, result.dtype, operands, biases, found.dropout)
        and all(x.device == request.main for x in scores)
        and sdpa.beats_products(request.description, result.dtype, query, value)
    )
