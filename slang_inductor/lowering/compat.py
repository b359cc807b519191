"""What differs between the torch releases that we support."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.fx_passes import joint_graph, post_grad
from torch._inductor.virtualized import V

_TYPICAL_SIZE = 8192


def size_hint(size: sympy.Expr) -> int:
    """The size in the call that is being compiled, or a guess if it depends on data."""
    sizevars = V.graph.sizevars
    hint = getattr(sizevars, "optimization_hint", None) or sizevars.size_hint
    return int(hint(size, fallback=_TYPICAL_SIZE))


def _drops_a_rounding(match: Any) -> bool:
    """Two conversions become one, which loses the rounding of `x.half().float()` in torch 2.11,
    and that of `x.half().bfloat16()` in all releases.
    """
    return bool(match.kwargs["dtype1"].itemsize < max(match.kwargs["dtype2"].itemsize, 4))


def _reads_an_ignored_addend(match: Any) -> bool:
    """`addmm` becomes a product and a sum, through which a NaN gets in even if beta is zero."""
    return bool(match.kwargs["beta"] == 0)


def _is_plain_float_sum(node: torch.fx.Node) -> bool:
    value = node.meta.get("val")
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return bool(is_float and node.kwargs.get("alpha", 1) == 1)


def _keep_added_zeros(
    remove_no_ops: Callable[..., None], module: torch.fx.GraphModule, *args: Any, **kwargs: Any
) -> None:
    """-0.0 + 0.0 is not -0.0. The pass leaves a sum that has an `alpha`, so it is shown one."""
    sums = {
        node: node.kwargs
        for op in (torch.ops.aten.add.Tensor, torch.ops.aten.sub.Tensor)
        for node in module.graph.find_nodes(op="call_function", target=op)
        if config.cpu_backend == "slang" and _is_plain_float_sum(node)
    }
    for node in sums:
        node.kwargs = {"alpha": 2}
    remove_no_ops(module, *args, **kwargs)
    for node, own in sums.items():
        node.kwargs = own


def decline_unsound_rewrites() -> None:
    joint_graph.remove_no_ops = functools.partial(_keep_added_zeros, joint_graph.remove_no_ops)
    unsound = {
        joint_graph.pointless_convert: _drops_a_rounding,
        post_grad.unfuse_bias_add_to_pointwise: _reads_an_ignored_addend,
    }

    def allows(original: Any, harms: Any, match: Any) -> bool:
        return not (config.cpu_backend == "slang" and harms(match)) and original(match)

    for rewrites in (joint_graph.patterns, *post_grad.pass_patterns):
        for entry in itertools.chain.from_iterable(rewrites.patterns.values()):
            if harms := unsound.get(getattr(entry, "handler", None)):
                entry.extra_check = functools.partial(allows, entry.extra_check, harms)


def known_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the settings that this release does not have."""
    return {name: value for name, value in settings.items() if name in config._config}
