"""Refuses the operands that eager refuses.

Eager checks them inside its kernels. Tracing runs none of those, and lets much through.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from slang_inductor.errors import ArgumentError


def _refuse_if(condition: Any, message: str) -> None:
    """A size that depends on data cannot be known yet, and passes."""
    if guard_or_false(condition):
        raise ArgumentError(message)


def _now(size: Any) -> Any:
    """Its value in the call that is being traced, which says more than a symbol such as s76."""
    is_known = isinstance(size, torch.SymInt) and size.node.hint is not None
    return size.node.hint if is_known else size


def _shown(shape: Sequence[Any]) -> list[Any]:
    return [*map(_now, shape)]


def _check_same_dtype(op: str, *operands: Tensor) -> None:
    dtypes = [str(each.dtype) for each in operands]
    _refuse_if(
        len(set(dtypes)) > 1,
        f"The operands of {op} must have the same dtype, and have {', '.join(dtypes)}. "
        "Convert them with .to().",
    )


def _check_broadcast(what: str, operand: Tensor, shape: Sequence[Any]) -> None:
    message = (
        f"{what} has the shape {_shown(operand.shape)}, which does not expand to {_shown(shape)}."
    )
    _refuse_if(operand.dim() > len(shape), message)
    for own, wanted in zip(reversed(operand.shape), reversed(shape), strict=False):
        _refuse_if((own != 1) & (own != wanted), message)


def check_product(op: str, *operands: Tensor) -> None:
    _check_same_dtype(op, *operands)
    first = operands[0]
    is_whole = not (first.is_floating_point() or first.is_complex())
    _refuse_if(
        first.dtype is torch.bool or (is_whole and first.is_cuda),
        f"PyTorch has no {op} for {first.dtype} on {first.device.type}. "
        "Convert the operands to a floating-point dtype.",
    )


def check_added_product(op: str, shape: Sequence[Any], addend: Tensor, *factors: Tensor) -> None:
    check_product(op, addend, *factors)
    _check_broadcast(f"The addend of {op}", addend, shape)


def check_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> None:
    if guard_or_false(x.numel() == 0):  # Eager checks little then, and nothing is computed.
        return
    check_product("convolution", x, weight, *([] if bias is None else [bias]))
    weights = f"A convolution's weight of shape {_shown(weight.shape)}, with groups={groups},"
    sides = weight.size(0), weight.size(1) * groups
    inputs, outputs = sides if transposed else sides[::-1]
    _refuse_if(weight.numel() == 0, f"{weights} is empty.")
    _refuse_if(weight.size(0) % groups != 0, f"{weights} does not divide into those groups.")
    _refuse_if(
        x.size(1) != inputs,
        f"{weights} takes {_now(inputs)} channels, and the input has {_now(x.size(1))}.",
    )
    if bias is not None:
        _refuse_if(
            bias.dim() != 1 or bias.size(0) != outputs,
            f"{weights} takes a bias of shape [{_now(outputs)}], not {_shown(bias.shape)}.",
        )
    least = {"stride": (stride, 1), "dilation": (dilation, 1), "padding": (padding, 0)}
    for name, (given, lowest) in {**least, "output_padding": (output_padding, 0)}.items():
        for each in given:
            _refuse_if(each < lowest, f"A convolution's {name} is at least {lowest}, not {each}.")
    for axis in range(weight.dim() - 2 if transposed else 0):
        # One number may stand for every axis.
        extra, step, gap = (each[axis % len(each)] for each in (output_padding, stride, dilation))
        _refuse_if(
            (extra >= step) & (extra >= gap),
            f"An output_padding of {extra} must be less than the stride, {step}, "
            f"or the dilation, {gap}.",
        )


def check_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> None:
    _check_same_dtype("attention", query, key, value)
    _refuse_if(
        not query.is_floating_point(), f"Attention takes floating-point tensors, not {query.dtype}."
    )
    _refuse_if(not 0 <= dropout_p <= 1, f"Attention's dropout_p is from 0 to 1, not {dropout_p}.")
    if any(each.is_nested for each in (query, key, value)):
        return
    _refuse_if(
        key.size(-2) != value.size(-2),
        f"Attention needs a value for each key, and has {_now(key.size(-2))} keys "
        f"and {_now(value.size(-2))} values.",
    )
    if attn_mask is not None:
        key_heads = (*key.shape[:-3], 1) if enable_gqa else key.shape[:-2]
        heads = torch.broadcast_shapes(query.shape[:-2], key_heads)
        _check_broadcast("Attention's mask", attn_mask, [*heads, query.size(-2), key.size(-2)])
