"""Calls of users' Slang functions, as loops that Inductor can schedule."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V, ops

from slang_inductor.functions import in_place, rehearsal
from slang_inductor.functions import ops as user_ops
from slang_inductor.functions.access import threads_talk
from slang_inductor.functions.adapters import Adapter
from slang_inductor.lowering import context
from slang_inductor.lowering.context import CallSite, Request


def _why_not_inlined(adapter: Adapter) -> str | None:
    if adapter.views:
        return "it indexes whole tensors"
    if adapter.is_wide:
        return "it has too many components to inline"
    return "its threads work together" if threads_talk(adapter) else None


def _place_of(request: Request, device: torch.device) -> str:
    """Where a graph runs the kernels of that device's tensors."""
    is_planned = device == request.main and request.description.owns_memory
    return request.options.place if is_planned else "auto"


def backwards(graph: torch.fx.GraphModule, inputs: Sequence[Any], request: Request) -> list[str]:
    """Checks the derivatives that the graph will inline. The result belongs in its cache key."""
    return rehearsal.trusted_backwards(graph, inputs, functools.partial(_place_of, request))


def on_graphs_target(target: Any, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """A kernel of its own follows the graph to its device, unless its module named a target."""
    request = context.current().request
    is_ours = getattr(target, "namespace", None) == "slang_inductor"
    if is_ours and request.description.owns_memory and kwargs.get("target", "auto") == "auto":
        V.graph.current_node.update_kwarg("target", request.options.place)
        return {**kwargs, "target": request.options.place}
    return kwargs


def lower(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Returns None for a call that is a kernel of its own."""
    compilation, adapter = context.current(), user_ops.adapters.get(target)
    if kwargs.get("debug"):
        V.graph.disable_cudagraphs_reason = "a Slang module's debug option waits for each launch"
    other = "it writes in place" if target is in_place.op else "it has a grid of its own"
    reason = _why_not_inlined(adapter) if adapter else other
    if adapter is None or reason:
        compilation.fallback_reasons[target] = f"a Slang kernel of its own: {reason}"
        return None

    first = V.graph.current_node.meta["val"][0]
    if adapter.mode == "backward":
        place = _place_of(compilation.request, first.device)
        adapter = user_ops.guards[target].to_inline(place, first.device)
    rank = first.dim() - len(adapter.results[0].numbers.shape)
    batch = ir.convert_shape_to_inductor(first.shape[:rank])
    loaders = [
        lowering.expand(tensor, [*batch, *slot.numbers.shape]).make_loader()
        for slot, tensor in zip(adapter.operands, args, strict=True)
    ]
    widest = [max(slot.width for slot in side) for side in (adapter.operands, adapter.results)]
    site, results = CallSite(sympy_product(batch), *widest), []
    for at, slot in enumerate(adapter.results):
        result = ir.Pointwise.create(
            device=first.device,
            dtype=slot.numbers.dtype,
            inner_fn=functools.partial(_component, adapter, loaders, at),
            ranges=[*batch, *map(sympy.Integer, slot.numbers.shape)],
        )
        # Inlined by Inductor, it would be called again for each use. Fusion removes the buffer.
        compilation.calls[result.realize()] = site
        result.data.data.freeze_layout()
        results.append(result)
    return results


def _component(
    adapter: Adapter, loaders: Sequence[Callable[..., Any]], at: int, index: Sequence[sympy.Expr]
) -> Any:
    shape = adapter.results[at].numbers.shape
    point, own = index[: len(index) - len(shape)], index[len(index) - len(shape) :]
    operands = [
        load([*point, *map(sympy.Integer, component)])
        for slot, load in zip(adapter.operands, loaders, strict=True)
        for component in slot.components()
    ]
    position = sympy.Integer(sum(slot.width for slot in adapter.results[:at]))
    position += sum(each * math.prod(shape[axis + 1 :]) for axis, each in enumerate(own))
    dtype = adapter.results[at].numbers.dtype
    which = ops.index_expr(position, torch.int32)
    return ops.inline_asm_elementwise(which, *operands, asm=adapter.name, dtype=dtype)


def let_backward_recompute(list_ops: Callable[[], Any]) -> Any:
    """Adds the functions that we inline to the ops that the partitioner knows to be cheap."""
    kinds = list_ops()
    inlined = [op.overloadpacket for op, each in [*user_ops.adapters.items()] if not each.views]
    kinds.fusible_ops.update(inlined)
    kinds.recomputable_ops.update(inlined)
    return kinds
