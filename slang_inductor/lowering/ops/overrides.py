"""The ATen ops that we lower differently from Inductor, or send to ATen."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.common import pointwise_overrides_data
from torch._inductor.virtualized import V, ops
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from slang_inductor.codegen.printing.expressions import supports
from slang_inductor.dtypes import DTYPES, FLOAT8
from slang_inductor.ir import DType
from slang_inductor.lowering import context
from slang_inductor.lowering.memory import layouts
from slang_inductor.lowering.ops import calls, cumprod, pooling
from slang_inductor.lowering.ops.gathers import bags, depthwise, grids, resizing
from slang_inductor.lowering.ops.matrices import (
    convolution,
    flex,
    layers,
    matmul,
    operands,
    sdpa,
    sdpa_lowering,
    unpacking,
)
from slang_inductor.lowering.ops.sorting import experts, picked, sorts

aten = torch.ops.aten

_SPECIAL_FUNCTIONS = {
    data.name for op, data in pointwise_overrides_data.items() if not supports(op, DType.FLOAT32)
}
_NOT_IN_16_BITS = {
    "nextafter": "16-bit floats are computed in float32, whose next value is another",
    **dict.fromkeys(
        ("fractional_max_pool2d", "fractional_max_pool3d"),
        "16-bit samples put windows on a boundary, which Inductor rounds another way",
    ),
}
_CONTROL_FLOW = {"cond", "switch", "while_loop", "while_loop_stack_output"}


def lower(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Returns None to leave the op to Inductor."""
    if isinstance(target, torch._ops.HigherOrderOperator) and target.name() in _CONTROL_FLOW:
        V.graph.disable_cudagraphs_reason = f"{target.name()} decides on the host"
    if isinstance(target, torch._ops.HigherOrderOperator) and target.name() in flex.LOWERINGS:
        return flex.LOWERINGS[target.name()](*args, **kwargs)
    if not isinstance(target, torch._ops.OpOverload):
        return None
    if target.namespace == "slang_inductor":
        return calls.lower(target, args, kwargs)
    if reason := _reason_to_fall_back(target):
        context.current().fallback_reasons[target] = reason
        return lowering.fallback_handler(target, add_to_fallback_set=False)(*args, **kwargs)
    has_library = context.current().request.description.has_vendor_library
    if target.name().startswith("aten::_scaled_dot_product") and not has_library:
        context.current().fallback_reasons[target] = sdpa.LIMITS
    if target in _DEPTHWISE and (ours := _DEPTHWISE[target](*args, **kwargs)) is not None:
        return ours
    if target in _WITHOUT_A_LIBRARY and _is_ours_to_run(target):
        return _WITHOUT_A_LIBRARY[target](*args, **kwargs)
    override = _OVERRIDES.get(target) or _OVERRIDES.get(target.overloadpacket)
    return override(*args, **kwargs) if override else None


def _reason_to_fall_back(op: torch._ops.OpOverload) -> str | None:
    if op.namespace not in ("aten", "prims") or op.is_view:
        return None
    if op.overloadpacket.__name__ in _SPECIAL_FUNCTIONS:
        return "the Slang library lacks this special function"
    if op is aten.bernoulli.default:
        return "fallback_random asks for eager's draws"
    node = V.graph.current_node
    examples = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    dtypes = {example.dtype for example in examples if isinstance(example, torch.Tensor)}
    if dtypes & {torch.float16, torch.bfloat16} and op.overloadpacket.__name__ in _NOT_IN_16_BITS:
        return _NOT_IN_16_BITS[op.overloadpacket.__name__]
    if op.overloadpacket is aten.var_mean and statically_known_true(examples[-1].numel() == 0):
        return "Inductor's mean of no elements is zero, not NaN"
    if op is aten.upsample_nearest2d_backward.default and not _scales_are_whole(node):
        return "Inductor's gradient ignores a scale that is no whole number"
    # Inductor sends complex ops to ATen itself, and needs its own lowering of a mutation.
    if op._schema.is_mutable or any(dtype.is_complex for dtype in dtypes):
        return None
    known = {*DTYPES, *(FLOAT8 if node in unpacking.current().steps else ())}
    if unknown := sorted(map(str, dtypes - known)):
        return f"kernels do not handle {', '.join(unknown)}"
    if torch.float64 in dtypes and not context.current().request.description.has_float64:
        return f"the {context.current().request.description.target.title()} device has no float64"
    return None


def _scales_are_whole(node: torch.fx.Node) -> bool:
    scales = (*node.args[3:], *node.kwargs.values())
    return all(each is None or each % 1 == 0 for each in scales)  # type: ignore[operator]


def _is_ours_to_run(op: torch._ops.OpOverload) -> bool:
    compilation = context.current()
    first = V.graph.current_node.args[0].meta["val"]
    if compilation.describe(first.device).has_vendor_library:
        is_product = op in (aten.mm.default, aten.addmm.default)
        is_attention = op.namespace == sdpa.forward_op.namespace
        return is_attention or (is_product and matmul.is_thin(V.graph.current_node))
    if op is aten._int_mm.default:
        return True
    if first.dtype not in operands.DTYPES:
        compilation.fallback_reasons[op.overloadpacket] = "ours takes float32, float16 and bfloat16"
    return first.dtype in operands.DTYPES


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    """Inductor takes floor(a / b), which is one too high where the quotient rounds up."""
    if rounding_mode != "floor" or not V.graph.current_node.meta["val"].is_floating_point():
        return None
    promotion = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    pair, _ = lowering.transform_args([a, b], {}, True, promotion, False)
    return lowering.make_pointwise(ops.floordiv)(*pair)


def _concatenate(tensors: Sequence[ir.TensorBox], dim: int = 0) -> Any:
    """Inductor fuses a concatenation only on the GPUs that it knows."""
    node = V.graph.current_node
    result = node.meta["val"]
    alike = all(t.get_dtype() == result.dtype and len(t.get_size()) == result.ndim for t in tensors)
    if alike and len(tensors) > 1 and node in unpacking.current().steps:
        return lowering.pointwise_cat(list(tensors), dim % result.ndim)
    if result.is_cuda or context.current().describe(result.device).serial:
        return None
    fusable = all(lowering.is_pointwise_use(user) for user in node.users)
    if alike and fusable and 1 < len(tensors) <= 8:
        return lowering.pointwise_cat(list(tensors), dim % result.ndim)
    return None


def _view_as(x: Any, dtype: torch.dtype) -> Any:
    """Inductor may not know how many bits a bool has, or keep a last stride of 1."""
    dtypes = (x.get_dtype(), dtype)
    if dtypes[0] is dtype or any(each.is_complex for each in dtypes):
        return None
    if dtypes[0].itemsize == dtype.itemsize:
        return ir.TensorBox(ir.DtypeView.create(x, dtype)) if torch.bool in dtypes else None
    strides = ir.as_storage_and_layout(x)[1].stride if ir.is_storage_and_layout(x) else ()
    if torch.bool in dtypes or [*x.get_size()][-1:] == [1] or [*strides][-1:] != [1]:
        return layouts.viewed_by_aten(ir.ExternKernel.require_contiguous(x), dtype)
    return None


def _reverse(x: Any, dims: Sequence[int]) -> Any:
    """`flip` may name an axis even if the tensor has none."""
    return None if x.get_size() else lowering.clone(x)


_OVERRIDES: dict[object, Callable[..., Any]] = {
    aten._adaptive_avg_pool2d.default: pooling.adaptive_average,
    aten.avg_pool2d_backward: pooling.average_gradient,
    aten.avg_pool3d: pooling.check_divisor,
    aten.avg_pool3d_backward: pooling.average_gradient,
    aten.cat: _concatenate,
    aten.div: _divide,
    aten.view.dtype: _view_as,
    torch.ops.prims.rev: _reverse,
    experts.picked_op: picked.product,
    **sorts.LOWERINGS,
    cumprod.gradient_op: cumprod.gradient,
    **bags.LOWERINGS,
    **grids.LOWERINGS,
    **layers.LOWERINGS,
    **resizing.LOWERINGS,
}
_DEPTHWISE: dict[object, Callable[..., Any]] = {
    aten.convolution.default: depthwise.convolve,
    aten.convolution_backward.default: depthwise.gradients,
}
_WITHOUT_A_LIBRARY: dict[object, Callable[..., Any]] = {
    aten.mm.default: matmul.product,
    aten.bmm.default: matmul.product,
    aten.addmm.default: matmul.added_product,
    aten.baddbmm.default: matmul.added_product,
    aten._int_mm.default: matmul.whole_product,
    aten.convolution.default: convolution.convolve,
    aten.convolution_backward.default: convolution.gradients,
    aten._adaptive_avg_pool2d_backward.default: pooling.adaptive_average_gradient,
    aten._adaptive_avg_pool3d_backward.default: pooling.adaptive_average_gradient,
    sdpa.forward_op: sdpa_lowering.forward,
    sdpa.backward_op: sdpa_lowering.backward,
    sdpa.backward_with_mask_op: sdpa_lowering.backward_with_mask,
}
