"""Puts our own op in the place of `scaled_dot_product_attention` while AOTAutograd traces.

Afterwards would be too late: ATen picks one of five variants by device and arguments, and the one
for dropout on the CPU takes memory that is quadratic in the sequence.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true

from slang_inductor.description import Description
from slang_inductor.lowering.context import Request
from slang_inductor.lowering.ops.matrices import refusals
from slang_inductor.lowering.ops.matrices.operands import DTYPES
from slang_inductor.lowering.ops.matrices.quadratic import LARGEST_HEAD

FEW_KEYS = 32
_FEW_QUERIES = 4
LIMITS = (
    "our attention takes plain tensors of at most 32 bits, no dropout under fallback_random, and "
    "no gradient of a mask under deterministic algorithms"
)
KEYS = (torch._C.DispatchKey.CompositeImplicitAutograd,)
_PLAIN_TENSORS = Tensor, torch.nn.Parameter, FunctionalTensor, FakeTensor

# `order` lists the results' dimensions from the outermost in memory. Beside its result, the forward
# gives each row's log sum, in units that only the kernels know, and the factor that makes up for
# that number's rounding. A row whose scores are all -inf gives zeros if `safe`, and else NaN.
_library = torch.library.Library("slang_vulkan", "DEF")
_SHARED = """Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, float dropout,
    bool causal, float scale, int[] order"""
_library.define(f"attention({_SHARED}, *, bool safe=True) -> (Tensor, Tensor, Tensor)")
_BACKWARD = f"({_SHARED}, Tensor gradient, Tensor log_sum, Tensor delta) -> (Tensor, Tensor, Tensor"
_library.define(f"attention_backward{_BACKWARD})")
_library.define(f"attention_backward.with_mask{_BACKWARD}, Tensor)")
forward_op = torch.ops.slang_vulkan.attention.default
backward_op = torch.ops.slang_vulkan.attention_backward.default
backward_with_mask_op = torch.ops.slang_vulkan.attention_backward.with_mask


def _empty(query: Tensor, like: Tensor, order: Sequence[int], dtype: torch.dtype) -> Tensor:
    shape = *query.shape[:-2], *like.shape[-2:]
    return torch.empty_permuted(shape, [*order], dtype=dtype, device=query.device)


@torch.library.register_fake(forward_op, lib=_library)
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **_: bool) -> tuple[Tensor, ...]:
    like = query.new_empty(query.size(-2), value.size(-1))
    log_sum = query.new_empty(query.shape[:-1], dtype=torch.float32)
    return _empty(query, like, rest[-1], query.dtype), log_sum, torch.empty_like(log_sum)


@torch.library.register_fake(backward_op, lib=_library)
def _gradients(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """A key that several heads share gets a gradient from each, to be summed in float32."""
    return tuple(
        _empty(query, x, rest[-4], x.dtype if x.shape[:-2] == query.shape[:-2] else torch.float32)
        for x in (query, key, value)
    )


@torch.library.register_fake(backward_with_mask_op, lib=_library)
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return *_gradients(*arguments), arguments[3].new_empty(arguments[3].shape)


def _save(
    ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor], keyword_only_inputs: Any
) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    *given, result, log_sum, correction = ctx.saved_tensors
    if (mask := given[3]) is not None and mask.is_floating_point():
        # In a row that is all -1e9, rounding drops log(keys) from the log sum, and the backward's
        # weights add up to the number of keys. It is linear in each row of the gradient, so
        # scaling that row is the same as scaling the weights, and costs its inner loop nothing.
        gradient = (gradient * correction[..., None]).to(gradient.dtype)
    delta = (gradient.float() * result.float()).sum(-1)
    op = backward_with_mask_op if mask is not None and ctx.needs_input_grad[3] else backward_op
    gradients = op(*given, *ctx.settings, gradient, log_sum, delta)
    summed = (
        each if each.shape == x.shape else each.unflatten(-3, (x.size(-3), -1)).sum(-3).to(x.dtype)
        for each, x in zip(gradients, given, strict=False)
    )
    return *summed, *[None] * (9 - len(gradients))


torch.library.register_autograd(forward_op, _differentiate, setup_context=_save, lib=_library)


def is_covered(
    described: Description, device: torch.device, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    operands = args[:3]
    given = dict(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False), **kwargs)
    masks = [] if given.get("attn_mask") is None else [given["attn_mask"]]
    return can_run(device, operands[0].dtype, operands, masks, given.get("dropout_p", 0)) and (
        not described.has_vendor_library
        or _decodes(described, [*operands, *masks], given)
        or _beats_library(described, operands, given)
    )


def can_run(
    device: torch.device,
    dtype: torch.dtype,
    operands: Sequence[Tensor],
    masks: Sequence[Tensor],
    dropout: float,
) -> bool:
    learns_mask = torch.is_grad_enabled() and any(each.requires_grad for each in masks)
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return (
        not transformed
        and all(type(x) in _PLAIN_TENSORS and x.device == device for x in (*operands, *masks))
        and dtype in DTYPES
        and all(x.numel() > 0 for x in operands)
        and not (learns_mask and torch.are_deterministic_algorithms_enabled())
        and not (config.fallback_random and dropout)
    )


def beats_products(described: Description, dtype: torch.dtype, *operands: Tensor) -> bool:
    """Whether our tiles are faster than two products and a softmax. cuBLAS keeps float32."""
    fits = all(statically_known_true(x.size(-1) <= LARGEST_HEAD) for x in operands)
    has_fragments = dtype.itemsize == 2 and bool(described.fragments)
    return fits and not described.serial and (has_fragments or not described.has_vendor_library)


def _beats_library(
    described: Description, operands: Sequence[Tensor], given: Mapping[str, Any]
) -> bool:
    """ATen's best are FlashAttention and cuDNN. Its third kernel cannot join teams."""
    cuda = torch.backends.cuda
    is_free_to_choose = cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled()
    if not (is_free_to_choose and beats_products(described, operands[0].dtype, *operands)):
        return False
    defaults = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "enable_gqa": False}
    arguments: list[Any] = [*operands, *(given.get(*each) for each in defaults.items())]
    call = cuda.SDPAParams(*arguments)
    rivals = [cuda.can_use_flash_attention, cuda.can_use_cudnn_attention]
    rivals += [] if described.joined_teams > 1 else [cuda.can_use_efficient_attention]
    return operands[0].is_cuda and not any(is_usable(call) for is_usable in rivals)


def _decodes(described: Description, operands: Sequence[Tensor], given: Mapping[str, Any]) -> bool:
    """A library gives each head of a query one group, and Transformers copies the cache for it."""
    query, key, value, *_ = operands
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    return (
        not (described.serial or needs_gradient or given.get("dropout_p") or given.get("is_causal"))
        and all(x.dim() > 2 and x.size(-1) <= LARGEST_HEAD for x in (query, key, value))
        and statically_known_true(query.size(-2) <= _FEW_QUERIES)
        and not statically_known_true(key.size(-2) <= FEW_KEYS)
    )


def _in_rows(mask: Tensor) -> Tensor:
    """Neighbouring threads read neighbouring keys. T5's bias has its heads innermost."""
    is_scattered = statically_known_true(mask.stride(-1) > 1) and all(
        statically_known_true(each != 0) for each in mask.stride()
    )
    return mask.contiguous() if is_scattered else mask


def attend(
    order: Sequence[int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    safe: bool = True,
) -> Tensor:
    """The operands must not broadcast. The result has that order of dimensions in memory."""
    seed = torch.randint(2**62, query.shape[:-2], device=query.device) if dropout_p else None
    scale = int(query.size(-1)) ** -0.5 if scale is None else scale
    attn_mask = None if attn_mask is None else _in_rows(torch.atleast_2d(attn_mask))
    settings = dropout_p, is_causal, scale, [*order]
    result: Tensor = forward_op(query, key, value, attn_mask, seed, *settings, safe=safe)[0]
    return result


def _attend_like(
    like: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any
) -> Tensor:
    """`like` is ATen's result, whose strides the rest of the graph counts on.

    Its symbolic sizes were made outside the trace, so none may enter it.
    """
    own, operands = 3 if named.get("enable_gqa") else 2, (query, key, value)
    batch = torch.broadcast_shapes(*(x.shape[:-own] for x in operands))
    query, key, value = (x.expand(*batch, *x.shape[-own:]) for x in operands)
    with disable_proxy_modes_tracing():
        order = sorted(range(like.dim()), key=lambda d: (like.stride(d), bool(like.shape[d] > 1)))[
            ::-1
        ]
    return attend(order, query, key, value, *rest, **named)


def stand_in(request: Request) -> Callable[..., Any]:
    """Checks the operands of all attention, and replaces it unless a library is the faster."""

    def kernel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_ours = is_covered(request.description, request.main, args, kwargs)
        with disable_proxy_modes_tracing() if is_ours else contextlib.nullcontext():
            atens = original(*args, **kwargs)
        refusals.check_attention(*args, **kwargs)
        return _attend_like(atens, *args, **kwargs) if is_ours else atens

    return kernel
