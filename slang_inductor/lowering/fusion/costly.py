"""Keeps a costly value from being computed anew in each of many kernels.

Inductor counts a value's loads and ops, but a sine is one op. The sines of a rotary embedding would
be inlined twice in each layer of a model.
"""

from typing import Any

from torch._inductor import ir
from torch.fx import Node

from slang_inductor.lowering.memory.overlaps import contents
from slang_inductor.lowering.passes import sharing

_MANY_USES = 8
_COSTLY = {"sin", "cos", "tan", "exp", "log", "pow", "erf", "tanh", "sigmoid"}


def compute_once(node: Node, value: Any) -> None:
    if isinstance(value, ir.TensorBox) and isinstance(loops := contents(value), ir.Pointwise):
        uses = sum(not sharing.is_view(use) for use in sharing.uses(node))
        if uses >= _MANY_USES and not _COSTLY.isdisjoint(loops.inner_fn_opcount().used_ops):
            value.realize()
