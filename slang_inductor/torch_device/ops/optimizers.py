"""The fused steps of optimizers, and the gradient scaler's ops.

ATen's own `foreach` ops serve this device as they are: each calls a pointwise op for every tensor.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from slang_inductor.dtypes import from_torch
from slang_inductor.ir import DType
from slang_inductor.torch_device import layouts
from slang_inductor.torch_device.dispatch import Declined, OpKernel
from slang_inductor.torch_device.kernels import maps
from slang_inductor.torch_device.kernels.elements import Element
from slang_inductor.torch_device.kernels.maps import OnlyWhere

aten = torch.ops.aten
_Tensors = Sequence[Tensor]


def _checked(op: str, *lists: _Tensors) -> list[tuple[Tensor, ...]]:
    """For each parameter, itself and its gradient and state."""
    groups = [*zip(*filter(len, lists), strict=True)]
    for group in groups:
        for tensor in group:
            if not layouts.is_ours(tensor):
                raise layouts.mixed_devices(op, tensor)
            if tensor.shape != group[0].shape or not layouts.is_dense(tensor):
                raise Declined("its tensors differ in shape, or have gaps")
            if not (tensor.is_floating_point() and layouts.kernels_take(tensor.dtype)):
                raise Declined(f"kernels do not handle {tensor.dtype} there")
    return groups


def _operands(dtype: torch.dtype, *given: Any) -> list[Any]:
    """Each is a number, or a tensor of one element on any device."""
    held = from_torch(dtype).computed
    return [
        layouts.reinterpret(each, (), ())
        if isinstance(each, Tensor) and layouts.is_ours(each)
        else (float(each), held)
        for each in given
    ]


def _unless_overflown(found_inf: Element, *results: Element) -> tuple[OnlyWhere, ...]:
    return tuple(OnlyWhere(found_inf.ne(1.0), each) for each in results)


@functools.cache
def _adam_step(decoupled: bool, decays: bool, maximize: bool, scaled: bool) -> maps.Formula:
    def formula(*elements: Element) -> tuple[OnlyWhere, ...]:
        step, rate, scale, found_inf, rest1, rest2, log1, log2, decay, epsilon = elements[:10]
        parameter, unscaled, mean, square, *largest = elements[10:]
        unscaled = unscaled / scale if scaled else unscaled
        gradient = -unscaled if maximize else unscaled
        if decays and decoupled:
            parameter = parameter * (1.0 - rate * decay)
        elif decays:
            gradient = gradient + decay * parameter
        mean = mean + rest1 * (gradient - mean)
        square = square + rest2 * (gradient * gradient - square)
        largest = [each.maximum(square) for each in largest]
        # 1 - beta ** step, which would lose most of its bits if it were computed so.
        warmth1, warmth2 = -(log1 * step).expm1(), -(log2 * step).expm1()
        spread = (largest[0] if largest else square).sqrt() / warmth2.sqrt() + epsilon
        parameter = parameter - rate / warmth1 * mean / spread
        return _unless_overflown(found_inf, parameter, mean, square, *largest, *[unscaled][:scaled])

    return formula


def _adam(
    decoupled: bool,
    parameters: _Tensors,
    gradients: _Tensors,
    means: _Tensors,
    squares: _Tensors,
    largest: _Tensors,
    steps: _Tensors,
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    groups = _checked("adam", parameters, gradients, means, squares, largest if amsgrad else ())
    is_scaled = grad_scale is not None
    formula = _adam_step(decoupled, weight_decay != 0, maximize, is_scaled)
    logs = torch.tensor([beta1, beta2], dtype=torch.float64, device="cpu").log().tolist()
    scaling = 1 if grad_scale is None else grad_scale, 0 if found_inf is None else found_inf
    shared = lr, *scaling, 1 - beta1, 1 - beta2, *logs, weight_decay, eps
    settings = functools.cache(lambda dtype: _operands(dtype, *shared))
    for (parameter, gradient, *state), step in zip(groups, steps, strict=True):
        results = parameter, *state, *[gradient][:is_scaled]
        numbers = *_operands(parameter.dtype, step), *settings(parameter.dtype)
        maps.apply(formula, results, *numbers, parameter, gradient, *state)


@functools.cache
def _sgd_step(decays: bool, nesterov: bool, maximize: bool, first: bool, scaled: bool) -> Any:
    def formula(*elements: Element) -> tuple[OnlyWhere, ...]:
        rate, scale, found_inf, decay, momentum, undamped = elements[:6]
        parameter, unscaled, *velocity = elements[6:]
        unscaled = unscaled / scale if scaled else unscaled
        gradient = -unscaled if maximize else unscaled
        gradient = gradient + decay * parameter if decays else gradient
        if velocity:
            velocity = [gradient if first else momentum * velocity[0] + undamped * gradient]
            gradient = gradient + momentum * velocity[0] if nesterov else velocity[0]
        results = parameter - rate * gradient, *velocity, *[unscaled][:scaled]
        return _unless_overflown(found_inf, *results)

    return formula


def _sgd(
    parameters: _Tensors,
    gradients: _Tensors,
    velocities: _Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    is_scaled = grad_scale is not None
    formula = _sgd_step(weight_decay != 0, nesterov, maximize, is_first_step, is_scaled)
    scaling = 1 if grad_scale is None else grad_scale, 0 if found_inf is None else found_inf
    shared = lr, *scaling, weight_decay, momentum, 1 - dampening
    settings = functools.cache(lambda dtype: _operands(dtype, *shared))
    for parameter, gradient, *state in _checked("sgd", parameters, gradients, velocities):
        results = parameter, *state, *[gradient][:is_scaled]
        maps.apply(formula, results, *settings(parameter.dtype), parameter, gradient, *state)


def _unscaled(gradient: Element, factor: Element, one: Element) -> tuple[Element, OnlyWhere]:
    return gradient * factor, OnlyWhere(gradient.isnan() | gradient.isinf(), one)


def _unscale(gradients: _Tensors, found_inf: Tensor, factor: Tensor) -> None:
    _checked("unscale", (found_inf, factor))
    flag, factor = _operands(torch.float32, found_inf, factor)
    for (gradient,) in _checked("unscale", gradients):
        maps.apply(_unscaled, (gradient, flag), gradient, factor, (1.0, DType.FLOAT32))


def _next_scale(*elements: Element) -> tuple[Element, Element]:
    scale, streak, found_inf, growth, backoff, interval = elements
    has_overflown, is_due, grown = found_inf.ne(0.0), (streak + 1).eq(interval), scale * growth
    kept = (is_due & ~grown.isinf()).where(grown, scale)
    return has_overflown.where(scale * backoff, kept), (has_overflown | is_due).where(0, streak + 1)


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    for tensor in (scale, streak, found_inf):
        if not layouts.is_ours(tensor):
            raise layouts.mixed_devices("the scaler's update", tensor)
    given = _operands(torch.float32, scale, streak, found_inf, growth, backoff)
    maps.apply(_next_scale, given[:2], *given, (interval, DType.INT64))
    return scale


_STEPS: dict[str, OpKernel] = {
    "_fused_adam_": functools.partial(_adam, False),
    "_fused_adamw_": functools.partial(_adam, True),
    "_fused_sgd_": _sgd,
}
KERNELS: dict[OpOverload, OpKernel] = {
    **{
        getattr(getattr(aten, name), overload): kernel
        for name, kernel in _STEPS.items()
        for overload in ("default", "tensor_lr")
    },
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten._amp_update_scale_.default: _update_scale,
}
