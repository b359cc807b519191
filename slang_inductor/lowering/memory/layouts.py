"""Lays a tensor out exactly as eager does, where a program could tell.

`as_strided` addresses a storage, and results that are views of one tensor show each other's writes.
Inductor is free with strides, drops storage offsets, and copies a view that it does not like.
"""

import collections
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from slang_inductor.lowering import context
from slang_inductor.lowering.memory.overlaps import are_one_view
from slang_inductor.lowering.passes import sharing

aten = torch.ops.aten


def _shared_results() -> Iterator[Node]:
    groups = collections.defaultdict(list)
    for result in V.graph.user_visible_output_strides:
        groups[sharing.root(result)].append(result)
    for root, results in groups.items():
        # AOTAutograd makes the views of an input itself.
        # An operand of `cat` may come to be computed in the memory of its result.
        is_shared = len(results) > 1 or any(
            u.target is aten.cat.default for u in sharing.uses(root)
        )
        if is_shared and not sharing.is_input(root) and context.current().kind != "backward":
            yield from results


class ExactLayouts:
    def __init__(self) -> None:
        views = V.graph.module.graph.find_nodes(op="call_function", target=aten.as_strided.default)
        self._nodes: set[Node] = set()
        for node in (*views, *_shared_results()):
            self._nodes.add(node)
            while sharing.is_view(node):
                self._nodes.add(node := node.all_input_nodes[0])

    @classmethod
    def current(cls) -> "ExactLayouts":
        return context.ledger(cls, V.graph)

    def placed(self, node: Node, lowered: Any) -> Any:
        """Takes a node and what Inductor made of it. Returns what its users are to get."""
        example = node.meta.get("val")
        if node not in self._nodes or sharing.is_input(node) or not _has_known_layout(example):
            return lowered
        with (
            ir.IRNode.current_origins(lowered.origins | {node}),
            V.graph.set_current_node(node),
            V.set_current_node(node),
        ):
            return _view(node, lowered) if sharing.is_view(node) else _owner(example, lowered)


def _has_known_layout(example: Any) -> bool:
    is_real = torch.is_tensor(example) and not example.is_complex()
    return is_real and example.layout == torch.strided and not free_unbacked_symbols(example)


def _owner(example: Any, lowered: Any) -> Any:
    """A functional write to an input gives a tensor with that input's offset."""
    if statically_known_true(example.storage_offset() == 0):
        strides = convert_shape_to_inductor(example.stride())
        return ir.ExternKernel.require_exact_strides(lowered, strides)
    steps = zip(example.shape, example.stride(), strict=True)
    end = example.storage_offset() + 1 + sum((size - 1) * stride for size, stride in steps)
    size = convert_shape_to_inductor([end])
    storage = lowering.empty_strided(size, [1], dtype=example.dtype, device=example.device)
    return lowering.copy_(_reinterpreted(storage, example, example.storage_offset()), lowered)


def _view(node: Node, lowered: Any) -> Any:
    base = node.all_input_nodes[0]
    if not torch.is_tensor(base.meta["val"]):  # It is a piece of a `split`.
        base = base.all_input_nodes[0]
    viewed, theirs, example = V.graph.env.get(base), base.meta["val"], node.meta["val"]
    if not _has_known_layout(theirs) or not ir.is_storage_and_layout(viewed):
        return lowered
    if example.itemsize != theirs.itemsize:
        return viewed_by_aten(viewed, example.dtype)
    shift = example.storage_offset() - theirs.storage_offset() + _imagined_offset(node)
    view = _reinterpreted(viewed, example, shift)
    if node.target is aten.as_strided.default:
        key = V.graph.name, view.get_name()
        context.current().strided_views.setdefault(key, []).append(view.get_layout())
    return lowered if are_one_view(lowered, view) else view


def _imagined_offset(view: Node) -> Any:
    """A result's gradient is traced at that result's offset, and arrives as a tensor of its own."""
    if view.target is not aten.as_strided.default or view.args[3:] in ((), (None,)):
        return 0
    root = sharing.root(view)
    is_gradient = root.op == "placeholder" and root.name.startswith("tangents")
    return root.meta["val"].storage_offset() if is_gradient else 0


def viewed_by_aten(x: Any, dtype: torch.dtype) -> Any:
    """As a dtype of another size. ATen wants a last stride of 1, even for a single element."""
    if x.get_size() and x.get_size()[-1] == 1:
        x = ir.ExternKernel.realize_input(x)
        strides = [*ir.as_storage_and_layout(x)[1].stride[:-1], sympy.S.One]
        x = ir.try_match_insignificant_strides(x, strides)
    return lowering.fallback_handler(aten.view.dtype, add_to_fallback_set=False)(x, dtype)


def _reinterpreted(viewed: Any, example: Any, shift: Any) -> Any:
    storage, layout = ir.as_storage_and_layout(viewed)
    size, strides, [shift] = map(
        convert_shape_to_inductor, (example.shape, example.stride(), [shift])
    )
    own = ir.FixedLayout(layout.device, example.dtype, size, strides, layout.offset + shift)
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=own))
