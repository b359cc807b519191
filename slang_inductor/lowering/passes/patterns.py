"""The patterns of Inductor's that we have read, each with what else must hold for it to apply."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.fx_passes import joint_graph, pad_mm, post_grad, replace_random
from torch._inductor.pattern_matcher import Match, PatternMatcherPass, init_once_fakemode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from slang_inductor.codegen.passes.thin import MOST_ROWS
from slang_inductor.lowering.passes import sharing

aten = torch.ops.aten
Condition = Callable[[Match], bool]


def _always(match: Match) -> bool:
    return True


def _keeps_each_rounding(match: Match) -> bool:
    """Two conversions become one, which would lose the rounding in `x.half().float()`."""
    return bool(match.kwargs["dtype1"].itemsize >= max(match.kwargs["dtype2"].itemsize, 4))


def _scales_finitely(power: int, match: Match) -> bool:
    """`x * s - max(x * s)` becomes `(x - max(x)) * s`, which misses where `x * s` overflows."""
    x, scale = match.kwargs["inp"], match.kwargs["other"]
    example = x.meta["val"] if isinstance(x, Node) else None
    if not (torch.is_tensor(example) and example.is_floating_point() and match.kwargs["keepdim"]):
        return False
    if hasattr(joint_graph, "_preserve_scaled_softmax_nonfinite_semantics"):  # From torch 2.13.
        return True
    return isinstance(scale, int | float) and scale != 0 and 0 < abs(scale) ** power <= 1


def _has_checked_indices(match: Match) -> bool:
    """A scatter becomes a comparison, which checks no index. A loss's forward has checked them."""
    origin = getattr(match.output_node().meta.get("original_aten"), "overloadpacket", None)
    return origin in (aten.nll_loss_backward, aten.nll_loss2d_backward)


def _is_only_read(node: Node) -> bool:
    """Whether it may become another node's memory, though no edge of the graph shows that."""
    readers = (use for use in sharing.uses(node) if not sharing.is_view(use))
    return not sharing.is_dependent_on_strides(node.graph) and all(
        isinstance(use.target, torch._ops.OpOverload) and not sharing.written(use)
        for use in readers
    )


def _counts_exactly(match: Match) -> bool:
    """A running sum of a constant becomes a product, expanded along the other dimensions."""
    number, dtype = match.kwargs["fill_value"], match.kwargs["dtype"]
    is_exact = dtype in (torch.int32, torch.int64, torch.float32, torch.float64) and (
        type(number) is int or (type(number) is float and dtype.is_floating_point)
    )
    return is_exact and bool(match.kwargs["shape"]) and _is_only_read(match.output_node())


def _joins_its_own_pieces(match: Match) -> bool:
    """A `cat` of a `split`, or the reverse, becomes what was given."""
    given = sharing.nodes_in(match.kwargs["input_"])
    dtypes = {node.meta["val"].dtype for node in given}
    return len(dtypes) == 1 and _is_only_read(match.output_node())


def _uses_both_terms(match: Match) -> bool:
    """`addmm` becomes a product and a sum, which let in a NaN that a zero factor keeps out."""
    return all(isinstance(n := match.kwargs[name], int | float) and n for name in ("alpha", "beta"))


def _pads_a_product(match: Match) -> bool:
    """The pattern for a product with its gradients takes any `permute` for a transposition."""
    orders = (node.args[1] for node in match.nodes if node.target is aten.permute.default)
    transposes = all([*order] in ([1, 0], [0, 2, 1]) for order in orders)
    # Our thin products need no padding, and could not unpack padded weights.
    products = (
        node for node in match.nodes if node.target in (aten.mm.default, aten.addmm.default)
    )
    rows = (node.meta["val"].size(0) for node in products)
    is_thin = any(statically_known_true(each <= MOST_ROWS) for each in rows)
    return transposes and not is_thin and not sharing.is_dependent_on_strides(match.graph)


ALLOWED: dict[str, Condition] = {
    "pointless_view": _always,
    "pointless_view_pair": _always,
    "pointless_permute_pair": _always,
    "pointless_convert": _keeps_each_rounding,
    "fix_iota_device": _always,
    "bmm_to_mm": _always,
    "mm_pattern": _pads_a_product,
    "bmm_pattern": _pads_a_product,
    "addmm_pattern": _pads_a_product,
    "scatter_upon_const_tensor": _has_checked_indices,
    "mul_softmax_pattern": functools.partial(_scales_finitely, 1),
    "div_softmax_pattern": functools.partial(_scales_finitely, -1),
    "replace_random": _always,
    "replace_randint": _always,
    "pointless_cumsum_replacement": _counts_exactly,
    "cat_slice_cat": lambda match: isinstance(match.kwargs["size"], int),
    "splitwithsizes_cat_replace": _joins_its_own_pieces,
    "cat_splitwithsizes_replace": _joins_its_own_pieces,
    "unfuse_bias_add_to_pointwise": _uses_both_terms,
    "addmm": _always,
    "reuse_partial": _always,
}
# Where a tensor is made is the same on both sides of a rewrite.
_PLACE = {"layout", "device", "pin_memory", "memory_format"}


def sees_every_keyword(match: Match) -> bool:
    """The matcher passes over those that a pattern does not name, as in `add(x, y, alpha=2)`."""
    return all(
        node.kwargs.keys() - _PLACE <= pattern.kwargs.keys()
        for pattern, node in match.ctx.pattern_to_node.items()
        if hasattr(pattern, "flat_args_kwargs") and node is not None
    )


def _author(entry: Any) -> Callable[..., Any]:
    """The function that handles a match, or the one from which the pattern was traced."""
    if hasattr(entry, "handler"):
        return entry.handler
    check = entry.extra_check
    cells = dict(zip(check.__code__.co_freevars, check.__closure__, strict=True))
    return cells["search_fn"].cell_contents


def _guarded(entry: Any) -> Any:
    """None for one of torch's that we have not read. Users answer for their own."""
    author = _author(entry)
    if not author.__module__.startswith("torch."):
        return entry
    if (guard := ALLOWED.get(author.__name__)) is None:
        return None
    guarded = copy.copy(entry)
    guarded.extra_check = lambda m: sees_every_keyword(m) and guard(m) and entry.extra_check(m)
    return guarded


def _apply(groups: Iterable[PatternMatcherPass], graph: Graph) -> None:
    for group in groups if config.pattern_matcher else ():
        chosen = PatternMatcherPass()
        entries: Mapping[Any, list[Any]] = group.patterns
        for op, target in entries:
            if graph.find_nodes(op=op, target=target, sort=False):
                chosen.patterns[op, target] = [*filter(None, map(_guarded, entries[op, target]))]
        chosen.apply(graph)


def simplify_views(graph: Graph) -> None:
    _apply([joint_graph.early_patterns], graph)


@init_once_fakemode
def _register_padding(input_device: torch.device) -> None:
    pad_mm._pad_mm_init(input_device)


def apply_to_joint(graph: Graph, device: torch.device | None) -> None:
    if config.shape_padding and device is not None and device.type == "cuda":
        _register_padding(device)
    _apply(joint_graph.pass_patterns, graph)


def draw_in_kernels(graph: Graph) -> None:
    if config.fallback_random:
        return
    for op in (aten.rand.default, aten.randn.default):
        for node in graph.find_nodes(op="call_function", target=op):
            _prepare_draw(node)
    with config.patch(pattern_matcher=True):
        _apply([replace_random.patterns], graph)
    replace_random.fuse_seed_creation_pass(graph)


def _prepare_draw(node: Node) -> None:
    """A kernel draws float32 whatever the default dtype is, and rounding that can give 1.0."""
    example = node.meta["val"]
    if example.dtype is not torch.float32:
        node.update_kwarg("dtype", example.dtype)
    is_compared = all(user.target in (aten.gt.Scalar, aten.lt.Scalar) for user in node.users)
    if node.target is aten.rand.default and example.itemsize < 4 and not is_compared:
        below_one = 1 - torch.finfo(example.dtype).eps / 2
        with node.graph.inserting_after(node):
            bounded = node.graph.call_function(aten.clamp_max.default, (node, below_one))
        bounded.meta.update(node.meta)
        node.replace_all_uses_with(bounded, lambda user: user is not bounded)


def apply_after_autograd(graph: Graph) -> None:
    _apply(post_grad.pass_patterns, graph)
