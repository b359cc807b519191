"""Finds real points at which to check the derivatives that a graph will inline.

Once fused, a call's operands are never in memory. So before a graph with an unchecked function is
compiled, it runs eagerly on copies of its first inputs, as far as that call.
"""

import functools
import itertools
import logging
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from slang_inductor.functions import comparison, ops
from slang_inductor.functions.guard import Guard
from slang_inductor.runtime import draws

_log = logging.getLogger(__name__)

TargetOf = Callable[[torch.device], str]
"""The target on which tensors of a device will run."""


def trusted_backwards(graph: fx.GraphModule, inputs: Sequence[Any], place: TargetOf) -> list[str]:
    """Returns the names of the adapters that the graph's backward will call."""
    calls = dict(_differentiated_calls(graph))
    pending = {
        node
        for node, (guard, device) in calls.items()
        if node.graph is graph.graph and not guard.has_settled(place(device), device)
    }
    if pending:
        # Where it cannot go on, drawn points will do.
        with comparison.unobserved(), draws.undone():
            try:
                _Rehearsal(graph, pending, place).run(*map(_copy, inputs))
            except Exception:
                _log.debug("The rehearsal ended.", exc_info=True)
    wanted = dict.fromkeys(calls.values())
    return [guard.to_inline(place(device), device).name for guard, device in wanted]


def _differentiated_calls(
    graph: fx.GraphModule,
) -> Iterator[tuple[fx.Node, tuple[Guard, torch.device]]]:
    """Those with views are kernels of their own, which are checked when they run."""
    parts = (each for each in graph.modules() if isinstance(each, fx.GraphModule))
    for node in (node for part in parts for node in part.graph.nodes):
        guard = ops.guards.get(node.target) if node.op == "call_function" else None
        if guard is None or guard.value.views:
            continue
        results = node.meta.get("example_value", ())
        if any(each.requires_grad for each in results):
            yield node, (guard, results[0].device)


def _copy(value: Any) -> Any:
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.hint
    if not isinstance(value, torch.Tensor):
        return value
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        raise _Stop
    return value.detach().clone()


class _Stop(Exception):
    pass


@functools.cache
def _harmless() -> set[Any]:
    """Functions that touch nothing but the tensors that they are given."""
    listed = itertools.chain(*torch.overrides.get_overridable_functions().values())
    spaces = torch._C._VariableFunctions, torch._C._nn, operator, math
    members = (getattr(space, name) for space in spaces for name in dir(space))
    return {*listed, *filter(callable, members), getattr}


class _Rehearsal(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, pending: set[fx.Node], place: TargetOf) -> None:
        super().__init__(graph)
        self._pending, self._place = pending, place

    def run_node(self, node: fx.Node) -> Any:
        target = node.target
        if target is torch._C._set_grad_enabled:
            return None
        if getattr(target, "namespace", None) == "slang_inductor":
            return self._call_ours(node)
        is_aten = getattr(target, "namespace", None) == "aten"
        if node.op == "call_function" and not (is_aten or target in _harmless()):
            raise _Stop
        if node.op in ("get_attr", "call_module") or target in ("backward", "register_hook"):
            raise _Stop
        return super().run_node(node)

    def _call_ours(self, node: fx.Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        device = next(x for x in pytree.tree_leaves(args) if torch.is_tensor(x)).device
        if node in self._pending:
            ops.guards[node.target].finding(self._place(device), args)
            self._pending.remove(node)
            if not self._pending:
                raise _Stop
        return node.target(*args, **{**kwargs, "target": self._place(device)})  # type: ignore[operator]
