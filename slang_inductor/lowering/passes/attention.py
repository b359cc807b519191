"""Takes attention that is written out for `scaled_dot_product_attention`, where it is the same.

Inductor's patterns match the ops alone, and not the axes, orders and constants that they are given.
So the pattern's own function is traced again on the operands, and the two must agree in everything.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.fx_passes import fuse_attention
from torch._inductor.pattern_matcher import (
    Match,
    MultiOutputPattern,
    PatternMatcherPass,
    gen_register_replacement,
    init_once_fakemode,
    is_match,
)
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from slang_inductor.lowering import context
from slang_inductor.lowering.ops.matrices import sdpa
from slang_inductor.lowering.passes import sharing
from slang_inductor.lowering.passes.no_ops import are_alike
from slang_inductor.lowering.passes.patterns import sees_every_keyword

aten = torch.ops.aten

# By their numbers in `fuse_attention`. The rest change what a mask means.
UNMASKED = (1, 2, 3, 4, 7, 8, 9, 10, 11, 12, 13, 23, 27, 28)
# These only for inference: ATen's fused gradient is wrong where a finite number masks a whole row.
WITH_ADDED_MASK = (5, 6, 14, 16, 21, 22, 24, 25, 26)
_MASKS = ("attn_mask", "attention_mask")
_TAKE_SIZES = (aten.view.default, aten.expand.default)


def fuse(graph: Graph, device: torch.device | None) -> None:
    ops = (aten.bmm.default, aten.amax.default, aten.exp.default)
    if not all(graph.find_nodes(op="call_function", target=op) for op in ops):
        return
    if config.pattern_matcher and not sharing.is_dependent_on_strides(graph):
        users_own = {*graph.find_nodes(op="call_function", target=sdpa.forward_op)}
        _patterns(device).apply(graph)
        for node in {*graph.find_nodes(op="call_function", target=sdpa.forward_op)} - users_own:
            node.update_kwarg("safe", False)


@init_once_fakemode
def _patterns(input_device: torch.device | None) -> PatternMatcherPass:
    patterns = PatternMatcherPass()
    for name, given in fuse_attention._get_sfdp_patterns(input_device):
        number = int(given["search_fn"].__name__.rpartition("_")[2])
        if number in UNMASKED or (number in WITH_ADDED_MASK and name.endswith("_inference")):
            ours = {
                "pass_dicts": patterns,
                "extra_check": functools.partial(_is_the_same, given),
                "replace_fn": _KeepingNan()(given["replace_fn"]),
            }
            gen_register_replacement(name, **given | ours)
    return patterns


class _KeepingNan(TorchFunctionMode, contextlib.ContextDecorator):
    """A softmax of nothing but -inf is NaN, where ATen's fused attention gives zeros."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op is not aten.scaled_dot_product_attention:
            return result
        request = context.traced()
        if request and sdpa.is_covered(request.description, request.main, args, kwargs):
            return result
        mask = kwargs.get("attn_mask")
        seen = None if mask is None else mask != -math.inf
        # On a GPU, reading the queries and the keys again would cost too much.
        if result.is_cpu:
            query, key = (each.detach().isfinite().all(-1, keepdim=True) for each in args[:2])
            seen = key.mT if seen is None else key.mT & seen
            has_finite = query & seen.any(-1, keepdim=True)
        elif seen is None:
            return result
        else:
            has_finite = seen.any(-1, keepdim=True)
        return result * torch.where(has_finite, 1, math.nan).to(result.dtype)


def _is_the_same(given: Mapping[str, Any], match: Match) -> bool:
    if not (sees_every_keyword(match) and given["extra_check"](match)):
        return False
    names = inspect.signature(given["search_fn"]).parameters
    values = {name: torch.fx.map_arg(match.kwargs[name], lambda n: n.meta["val"]) for name in names}
    if not _suits_fused_attention(values, match.output_nodes()[0].meta["val"]):
        return False
    with V.fake_mode:
        args = [*values.values()]
        for at, example in enumerate(given["example_inputs"]):
            if torch.is_tensor(x := args[at]):
                like = {
                    "dtype": x.dtype,
                    "device": x.device,
                    "requires_grad": example.requires_grad,
                }
                args[at] = torch.empty_strided(x.shape, x.stride(), **like)
        try:
            traced = given["trace_fn"](given["search_fn"], args)
        except RuntimeError:
            return False
    twin = MultiOutputPattern(match.ctx.outputs).match(
        traced.graph.output_node().all_input_nodes[0]
    )
    return is_match(twin) and all(
        _do_the_same(node, twin.ctx.pattern_to_node[pattern])
        for pattern, node in match.ctx.pattern_to_node.items()
        if node in match.nodes and hasattr(pattern, "flat_args_kwargs")
    )


def _suits_fused_attention(values: Mapping[str, Any], result: torch.Tensor) -> bool:
    tensors = [value for name, value in values.items() if name in ("query", *_MASKS)]
    if not all(torch.is_tensor(x) and x.dtype == result.dtype for x in tensors):
        return False
    # Fused kernels find a row's largest score before they scale it.
    scales = (value for name, value in values.items() if "scale" in name)
    is_eagers_draw = config.fallback_random and values.get("dropout_p")
    return not is_eagers_draw and all(
        isinstance(scale, int | float) and 0 < scale < math.inf for scale in scales
    )


def _do_the_same(first: Node, second: Node) -> bool:
    """Their tensor operands are known to correspond."""
    if not torch.is_tensor(result := first.meta.get("val")):
        return False
    if not are_alike(result, second.meta["val"], in_strides=False):
        return False
    if first.target in _TAKE_SIZES or first.target is aten.rand.default:
        return True

    def constants(node: Node) -> list[Any]:
        leaves = pytree.tree_leaves(torch.fx.map_arg(node.args, lambda _: None))
        takes_axes = node.target in (aten.permute.default, aten.amax.default, aten.sum.dim_IntList)
        return [n % result.dim() if takes_axes and type(n) is int else n for n in leaves]

    return constants(first) == constants(second)
