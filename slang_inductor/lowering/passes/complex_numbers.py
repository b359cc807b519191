"""Spells out complex arithmetic in pairs of real tensors, on a device where ATen does not run.

It takes a connected stretch of complex values only if all of it can go. So a complex input or
result of the graph leaves its stretch to ATen.
"""

import contextlib
from typing import Any

import torch
from torch._inductor.pattern_matcher import fwd_only
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils import _pytree as pytree

from slang_inductor.lowering.context import Request
from slang_inductor.lowering.ops.spectra import fourier
from slang_inductor.lowering.ops.spectra.pairs import Pair
from slang_inductor.lowering.ops.spectra.rules import RULES, TRANSFORMS

_INHERITED = "stack_trace", "original_aten", "from_node", "partitioner_tag", "seq_nr", "recompute"


def spell_out(graph: Graph, request: Request | None) -> None:
    _conjugate_numbers(graph)
    if request is None or request.description.has_vendor_library:
        return
    for stretch in _stretches(graph):
        if all(_is_covered(node, request.main) for node in stretch):
            _replace(graph, stretch)


def _conjugate_numbers(graph: Graph) -> None:
    """On every device. The gradient of `z / 2j` has a view of a number, which cannot be lowered."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._conj.default):
        if isinstance(number := node.args[0], complex):
            example = node.meta["val"]
            kind = {"dtype": example.dtype, "device": example.device}
            with graph.inserting_before(node):
                make = torch.ops.aten.scalar_tensor.default
                made = graph.call_function(make, (number.conjugate(),), kind)
            with example.fake_mode:
                made.meta = {**node.meta, "val": make(0, **kind)}
            node.replace_all_uses_with(made)
            graph.erase_node(node)


def _is_complex(node: Node) -> bool:
    examples = pytree.tree_leaves(node.meta.get("val"))
    return any(torch.is_tensor(each) and each.is_complex() for each in examples)


def _stretches(graph: Graph) -> list[list[Node]]:
    """Each has its complex values and all their users, in the graph's order."""
    found: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        joined = [found[each] for each in node.all_input_nodes if _is_complex(each)]
        if joined or _is_complex(node):
            members = {node}.union(*joined)
            found.update(dict.fromkeys(members, members))
    stretches = {id(members): members for members in found.values()}
    return [sorted(members) for members in stretches.values()]


def _is_covered(node: Node, device: torch.device) -> bool:
    if node.op != "call_function" or node.target not in RULES:
        return False
    examples = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    for x in filter(torch.is_tensor, examples):
        is_single = x.dtype is torch.complex64 or not (x.is_complex() or x.dtype is torch.float64)
        if not is_single or x.device != device or guard_or_false(x.numel() == 0):
            return False
    if node.target not in TRANSFORMS:
        return True
    signal: Any = examples[0 if node.target is torch.ops.aten._fft_c2r.default else 1]
    dims: Any = node.args[1]
    return all(isinstance(dim, int) and fourier.is_covered(signal.size(dim)) for dim in dims)


def _replace(graph: Graph, stretch: list[Node]) -> None:
    halves: dict[Node, list[Node]] = {}
    for node in stretch:
        made = _inlined(graph, node, halves)
        if _is_complex(node):
            halves[node] = made
        else:
            node.replace_all_uses_with(made[0])
    for node in reversed(stretch):
        graph.erase_node(node)


def _inlined(graph: Graph, node: Node, halves: dict[Node, list[Node]]) -> list[Node]:
    """Traces the node's rule into the graph before it, and returns the results."""
    operands = node.all_input_nodes
    inputs = [*dict.fromkeys(half for each in operands for half in halves.get(each, [each]))]
    # Later views were traced for the example's strides.
    order = compute_elementwise_output_logical_to_physical_perm(node.meta["val"])[0]

    def rule(*values: Any) -> list[torch.Tensor]:
        of = dict(zip(inputs, values, strict=True)).__getitem__
        args, kwargs = torch.fx.map_arg(
            (node.args, node.kwargs), lambda n: Pair(*map(of, halves[n])) if n in halves else of(n)
        )
        result = RULES[node.target](*args, **kwargs)
        return [*result] if isinstance(result, Pair) else [_laid_out(result, order)]

    with torch._guards.detect_fake_mode(node.meta["val"]) or contextlib.nullcontext():
        traced = fwd_only(rule, [*map(_fresh, inputs)], run_functional_passes=False).graph
    traced.eliminate_dead_code()
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(node):
        results: Any = graph.graph_copy(traced, copies)
    for copy in {*copies.values()} - {*inputs}:
        copy.meta.update({name: node.meta[name] for name in _INHERITED if name in node.meta})
    return [*results]


def _fresh(node: Node) -> Any:
    """Two nodes may share an example, and tracing would then take one for the other."""
    example = node.meta["val"]
    return example.detach() if torch.is_tensor(example) else example


def _laid_out(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])
