"""Keeps a costly value from being computed anew in each of many kernels.

Inductor counts a value's loads and ops, but a sine is one op. The sines of a rotary embedding would
be inlined twice in each layer of a model. It also counts a shared op once, and yet visits it for
each use, so tracing `z * z + z` in a loop would take exponential time.
"""

from typing import Any

from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Node

from slang_inductor.lowering import context
from slang_inductor.lowering.memory.overlaps import contents
from slang_inductor.lowering.passes import sharing

_MANY_USES = 8
_MOST_VISITS = 1000
_COSTLY = {"sin", "cos", "tan", "exp", "log", "pow", "erf", "tanh", "sigmoid"}


def compute_once(node: Node, value: Any) -> None:
    if not (isinstance(value, ir.TensorBox) and isinstance(loops := contents(value), ir.Pointwise)):
        return
    visits = context.current().visits
    visits[node] = 1 + sum(visits.get(each, 0) for each in _inlined_operands(node))
    uses = sum(not sharing.is_view(use) for use in sharing.uses(node))
    if visits[node] > _MOST_VISITS or (
        uses >= _MANY_USES and not _COSTLY.isdisjoint(loops.inner_fn_opcount().used_ops)
    ):
        value.realize()


def _inlined_operands(node: Node) -> list[Node]:
    """One that is used twice is listed twice."""
    operands = sharing.nodes_in((node.args, node.kwargs))
    return [each for each in operands if isinstance(contents(V.graph.env.get(each)), ir.Pointwise)]
