"""Finds the ops that unpack quantised weights for a product, which then runs them as it loads."""

import contextlib
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from slang_inductor.dtypes import DTYPES, FLOAT8
from slang_inductor.lowering import context
from slang_inductor.lowering.inductor import compat
from slang_inductor.lowering.ops.matrices import thin
from slang_inductor.lowering.passes import sharing

aten, prims = torch.ops.aten, torch.ops.prims

_PRODUCTS = aten.mm.default, aten.addmm.default, aten.bmm.default
_MOVES = {aten.cat, aten.clone, aten.index, aten.embedding, aten.full, prims.iota}
_CAST = prims.convert_element_type.default
_MOST_OPS = 128
_NEVER_STORED = dict.fromkeys(
    ("realize_opcount_threshold", "realize_reads_threshold", "realize_acc_reads_threshold"), 1024
)


def _is_elementwise(node: Node) -> bool:
    op, result = node.target, node.meta.get("val")
    if not torch.is_tensor(result) or sharing.is_view(node):
        source = node.all_input_nodes[0].meta["val"] if op is aten.view.dtype else None
        return sharing.is_view(node) and (source is None or _are_like_integers(source, result))
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return False
    is_known = torch.Tag.pointwise in op.tags or op is _CAST or op.overloadpacket in _MOVES
    return is_known and result.dtype in DTYPES


def _are_like_integers(first: Any, second: Any) -> bool:
    is_float = first.is_floating_point() or second.is_floating_point()
    return first.itemsize == second.itemsize and not is_float


def _bits(tensor: torch.Tensor) -> int:
    return 8 * tensor.itemsize * compat.size_hint(sympy.sympify(tensor.numel()))


def _steps(factor: Node) -> set[Node]:
    """None unless most of what they read is small integers or float8, of a byte for a weight."""
    steps, sources, pending = set[Node](), set[Node](), [factor]
    while pending and len(steps) <= _MOST_OPS:
        node = pending.pop()
        if not _is_elementwise(node):
            sources.add(node)
        elif node not in steps:
            steps.add(node)
            pending += node.all_input_nodes
    # A view of a larger tensor stands for it.
    read = [n for n in (*sources, *steps) if sharing.root(n) in sources]
    read = [n for n in read if any(use in steps and not sharing.is_view(use) for use in n.users)]
    tensors = [x for node in read if torch.is_tensor(x := node.meta.get("val"))]
    if pending or not tensors:
        return set()
    packed, weights = max(tensors, key=_bits), factor.meta["val"]
    is_whole = not (packed.is_floating_point() or packed.is_complex() or packed.dtype is torch.bool)
    count = _bits(weights) // (8 * weights.itemsize)
    is_packed = (is_whole or packed.dtype in FLOAT8) and count <= _bits(packed) <= 8 * count
    return steps if is_packed else set()


class Unpacking:
    def __init__(self) -> None:
        self.steps: set[Node] = set()
        self.factors: set[tuple[Node, Node]] = set()
        """Each product, with a factor of it that is unpacked."""
        graph: Graph = V.graph.module.graph
        for op in _PRODUCTS:
            for product in graph.find_nodes(op="call_function", target=op):
                self._note(product)

    def _note(self, product: Node) -> None:
        device = context.current().describe(product.meta["val"].device)
        if device.has_vendor_library and not thin.suits(product, is_packed=True):
            return
        for factor in sharing.nodes_in(product.args[-2:])[device.has_vendor_library :]:
            if steps := _steps(factor):
                self.steps |= steps
                self.factors.add((product, factor))


def current() -> Unpacking:
    return context.ledger(Unpacking, V.graph)


def has_packed_weights(product: Node) -> bool:
    return (product, product.args[-1]) in current().factors


@contextlib.contextmanager
def kept_inline(node: Node) -> Iterator[None]:
    """Inductor would store a value that takes many ops or loads."""
    with config.patch(_NEVER_STORED) if node in current().steps else contextlib.nullcontext():
        yield
