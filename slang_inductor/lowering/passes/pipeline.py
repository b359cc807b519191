"""Every pass that runs on a graph, in order. They take the place of Inductor's three pipelines.

So a pass that a new torch release adds is off until it has been read and listed here.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import config, custom_graph_pass
from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, GraphModule
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointPolicy

from slang_inductor.lowering import context
from slang_inductor.lowering.inductor import compat
from slang_inductor.lowering.passes import (
    attention,
    biased_attention,
    complex_numbers,
    constants,
    in_place,
    layers,
    no_ops,
    patterns,
    quantised,
    shared_heads,
    sharing,
)

aten = torch.ops.aten


def before_autograd(module: GraphModule, *_: Any) -> GraphModule:
    """On Dynamo's graph."""
    if config.pattern_matcher and _joins_like_tensors(module.graph):
        pre_grad.sink_cat_after_pointwise(module)
    if config.pattern_matcher and (request := context.traced()):
        biased_attention.fuse(module.graph, request)
    _run_users_passes(config.pre_grad_custom_pass, module.graph)
    return _finished(module)


def on_joint(module: GraphModule, input_device: torch.device | None = None) -> GraphModule:
    """On the forward and the backward as one graph, or on a graph for inference."""
    graph, request = module.graph, context.traced()
    joint_graph.canonicalize_quant_mapping(module)
    _run_users_passes(config.joint_custom_pre_pass, graph)
    examples = [getattr(each, "meta", {}).get("val") for each in _results(graph)]
    complex_numbers.spell_out(graph, request)
    _restore_strides(graph, examples)
    no_ops.remove(graph)
    if config.joint_graph_constant_folding:
        constants.fold(module)
    patterns.simplify_views(graph)
    examples = [getattr(each, "meta", {}).get("val") for each in _results(graph)]
    attention.fuse(graph, input_device)
    if request:
        layers.fuse(graph, request)
    patterns.apply_to_joint(graph, input_device)
    _restore_strides(graph, examples)
    patterns.draw_in_kernels(graph)
    _run_users_passes(config.joint_custom_post_pass, graph)
    _save_what_cannot_be_recomputed(graph)
    return _finished(module)


def after_autograd(module: GraphModule, is_inference: bool) -> None:
    """On each graph that is about to be lowered."""
    graph = module.graph
    if config.dce:
        graph.eliminate_dead_code()
    if is_inference and config.reorder_for_locality:
        post_grad.reorder_for_locality(graph)
    update_examples = compat.example_updater(module)
    _run_users_passes(config.post_grad_custom_pre_pass, graph, is_inference)
    post_grad._remove_profiler_ops(graph)
    compat.bind_current_device(graph)
    if config.pattern_matcher:
        no_ops.remove(graph)
        post_grad.remove_assert_ops(graph)
    patterns.apply_after_autograd(graph)
    compat.keep_traced_examples(graph)
    shared_heads.read_in_place(graph)
    quantised.spell_out(graph)
    _run_users_passes(config.post_grad_custom_post_pass, graph, is_inference)
    compat.keep_draws_in_order(graph)
    stable_topological_sort(graph)
    _move_constants_to_gpu(graph)
    update_examples()

    # From here on the graph has writes.
    if in_place.is_functional(graph):
        context.current().functional_graphs.add(graph)
    in_place.choose(graph)
    compat.decompose_triton_calls(graph)
    post_grad.decompose_auto_functionalized(graph)
    post_grad.decompose_scan_to_while_loop(module)
    post_grad.decompose_map_to_while_loop(module)
    module.recompile()
    graph.lint()


def _finished(module: GraphModule) -> GraphModule:
    stable_topological_sort(module.graph)
    module.graph.lint()
    module.recompile()
    return module


def _run_users_passes(passes: Any, graph: Graph, is_inference: bool = False) -> None:
    wants_kind = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", ())
    for each in filter(None, pytree.tree_leaves(passes)):
        (
            functools.partial(each, is_inference=is_inference)
            if isinstance(each, wants_kind)
            else each
        )(graph)


def _joins_like_tensors(graph: Graph) -> bool:
    """`tanh` may go before a `cat` only if no dtype changes on the way, and no operand is named."""
    for node in graph.find_nodes(op="call_function", target=torch.cat):
        examples = [each.meta.get("example_value") for each in node.all_input_nodes]
        is_listed = bool(node.args) and isinstance(node.args[0], list | tuple)
        if not is_listed or node.kwargs.keys() - {"dim"}:
            return False
        if len({each.dtype for each in examples if torch.is_tensor(each)}) > 1:
            return False
    views = (node for node in graph.find_nodes(op="call_method") if node.target == "view")
    given = pytree.tree_leaves([(node.args, node.kwargs) for node in views])
    return not any(isinstance(each, torch.dtype) for each in given)


def _results(graph: Graph) -> list[Any]:
    return pytree.tree_leaves(graph.output_node().args)


def _restore_strides(graph: Graph, examples: Sequence[Any]) -> None:
    """Lowering gives a result its example's strides, and a rewrite brings examples of its own."""
    for result, example in zip(_results(graph), examples, strict=True):
        if torch.is_tensor(example) and not no_ops.are_alike(result.meta.get("val"), example):
            result.meta["val"] = example


def _save_what_cannot_be_recomputed(graph: Graph) -> None:
    """The partitioner would have the backward work from an input that the forward has written."""
    for written in sharing.written_memory(graph):
        for use in sharing.uses(written):
            if sharing.operands(use) and use.op == "call_function":
                use.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _move_constants_to_gpu(graph: Graph) -> None:
    """For a CUDA graph it takes the CPU's scalars along, joined, so they must have one dtype."""
    examples = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    dtypes = {x.dtype for x in examples if torch.is_tensor(x) and x.is_cpu and x.dim() == 0}
    takes_scalars = config.triton.cudagraphs and config.graph_partition and len(dtypes) <= 1
    post_grad.ConstructorMoverPass("cuda", allow_inputs=takes_scalars)(graph)
