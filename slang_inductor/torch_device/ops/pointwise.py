"""Makes ATen's pointwise ops of formulas: with its promotion, broadcasting, strides and errors."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from slang_inductor.dtypes import from_torch
from slang_inductor.ir import DType
from slang_inductor.torch_device import dispatch, layouts
from slang_inductor.torch_device.dispatch import Declined, OpKernel
from slang_inductor.torch_device.kernels import maps
from slang_inductor.torch_device.kernels.elements import Element
from slang_inductor.torch_device.ops.formulas import FORMULAS, POWERS

aten = torch.ops.aten
_NUMBERS = frozenset((bool, int, float, complex))
# These refuse a number that their dtype cannot hold.
_CHECKING_NUMBERS = {"masked_fill", "clamp", "clamp_min", "clamp_max"}
_VARYING = object()


@dataclass(frozen=True)
class _Promoted:
    """A formula with its casts, and with the arguments that are neither tensors nor numbers."""

    formula: Callable[..., Element]
    arguments: tuple[Any, ...]
    keywords: tuple[str, ...]
    """Of the last arguments."""
    common: torch.dtype
    result: torch.dtype
    unrounded: tuple[bool, ...]
    """For each element. In 16-bit arithmetic a number keeps its 32 bits."""

    def __call__(self, *elements: Element) -> Element:
        pairs = zip(elements, self.unrounded, strict=True)
        cast = (each if is_kept else each.to(self.common) for each, is_kept in pairs)
        given = [next(cast) if each is _VARYING else each for each in self.arguments]
        positional = len(given) - len(self.keywords)
        named = dict(zip(self.keywords, given[positional:], strict=True))
        return self.formula(*given[:positional], **named).to(self.result)


class _Plan(NamedTuple):
    run: maps.BoundMap
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    checks_numbers: bool


class _PointwiseOp:
    def __init__(self, op: OpOverload, formula: Callable[..., Element]) -> None:
        self._op, self._formula = op, formula
        self._name = op.overloadpacket.__name__.removesuffix("_")
        self._out_name = next(iter(dispatch.result_names(op)), None)
        self._in_place = dispatch.is_in_place(op)
        self._plans: dict[object, _Plan] = {}
        self._dtypes: dict[object, tuple[torch.dtype, torch.dtype]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        out = kwargs.pop(self._out_name) if self._out_name else args[0] if self._in_place else None
        tensors: list[Any] = [out]
        numbers = []
        key: list[object] = [torch.get_default_dtype(), *kwargs]
        for each in (*args, *kwargs.values()):
            if type(each) in _NUMBERS:
                numbers.append(each)
                key.append(type(each))
            elif not isinstance(each, Tensor):
                key.append(each)
            elif each.device == layouts.DEVICE:
                tensors.append(
                    each if out is None or each is out else layouts.apart_from(out, each)
                )
                key.append((each.shape, tensors[-1].stride(), each.dtype))
            elif each.is_cpu and not each.dim():
                numbers.append(each.item())
                key.append(each.dtype)
            else:
                raise layouts.mixed_devices(self._op, each)
        if out is not None:
            if out.device != layouts.DEVICE:
                raise layouts.mixed_devices(self._op, out)
            key.append((out.shape, out.stride(), out.dtype))
        if (plan := self._plans.get(frozen := tuple(key))) is None:
            before = None if out is None else out.shape
            plan = self._plan(args, kwargs, tensors[1:], out)
            if out is None or out.shape == before:
                maps.remember(self._plans, frozen, plan)
        if plan.checks_numbers:
            numbers = [_held_in(plan.dtype, number) for number in numbers]
        if out is None:
            out = tensors[0] = layouts.empty(plan.shape, plan.strides, plan.dtype)
        plan.run(tensors, numbers)
        return out

    def _plan(
        self, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Any], out: Any
    ) -> _Plan:
        given = [*args, *kwargs.values()]
        common, dtype = self._promote(args, kwargs, out)
        shape = layouts.broadcast(each.shape for each in tensors)
        walks = [maps.walk(each, shape) for each in tensors]
        strides = _strides_for(shape, tensors, walks)
        if self._in_place and out.shape != shape:
            raise RuntimeError(
                f"output with shape {[*out.shape]} doesn't match the broadcast shape {[*shape]}"
            )
        if out is not None:
            layouts.resize_result(out, shape, strides)
            layouts.refuse_repeats(out)
        number = from_torch(common).computed if common.is_floating_point else DType.INT64
        remaining = iter(walks)
        sources: list[maps.Source] = [
            next(remaining) if isinstance(each, Tensor) and not each.is_cpu else number
            for each in given
            if _varies(each)
        ]
        is_arithmetic = common.is_floating_point and dtype is not torch.bool
        formula = _Promoted(
            self._formula,
            tuple(_VARYING if _varies(each) else each for each in given),
            tuple(kwargs),
            common,
            dtype,
            tuple(is_arithmetic and each is number for each in sources),
        )
        result = maps.Walk(dtype, strides) if out is None else maps.walk(out, shape)
        run = maps.bind(formula, shape, [result], sources)
        return _Plan(run, shape, strides, dtype, self._name in _CHECKING_NUMBERS)

    def _promote(
        self, args: Sequence[Any], kwargs: dict[str, Any], out: Tensor | None
    ) -> tuple[torch.dtype, torch.dtype]:
        """The dtype of the arithmetic, and the result's. The CPU's op, on one element, says."""
        key = torch.get_default_dtype(), *kwargs, *map(_kind, (*args, *kwargs.values(), out))
        if key not in self._dtypes:
            small = [*map(_stand_in, args)]
            named = {name: _stand_in(each) for name, each in kwargs.items()}
            dtypes = [each.dtype for each in (*small, out) if isinstance(each, Tensor)]
            if not layouts.kernels_take(*dtypes) or complex in map(type, (*small, *named.values())):
                raise Declined("kernels do not handle its dtypes")
            common = dtype = getattr(aten, self._name)(*small, **named).dtype
            if self._out_name and out is not None:
                named[self._out_name] = torch.empty(0, dtype=out.dtype, device="cpu")
            if self._in_place:
                small[0] = small[0].expand(
                    layouts.broadcast(x.shape for x in small if torch.is_tensor(x))
                )
            self._op(*small, **named)
            if dtype is torch.bool and self._name not in ("where", "masked_fill"):
                operands = [each for each in small if _varies(each)]
                common = torch.result_type(operands[0], operands[-1])
            if not layouts.kernels_take(common, dtype):
                raise Declined("kernels do not handle its dtypes")
            if self._formula is FORMULAS["pow"] and not common.is_floating_point:
                raise Declined("no kernel raises whole numbers to this power")
            self._dtypes[key] = common, dtype
        return self._dtypes[key]


def _held_in(dtype: torch.dtype, number: Any) -> Any:
    try:
        return torch.full((2,), number, dtype=dtype, device="cpu").tolist()[0]
    except RuntimeError as error:
        raise Declined(f"{dtype} cannot hold {number}") from error


def _varies(argument: Any) -> bool:
    return type(argument) in _NUMBERS or isinstance(argument, Tensor)


def _kind(argument: Any) -> object:
    if isinstance(argument, Tensor):
        return argument.dtype, not argument.dim()
    return type(argument) if _varies(argument) else argument


def _stand_in(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return torch.ones([1][: argument.dim()], dtype=argument.dtype, device="cpu")
    return type(argument)(1) if _varies(argument) else argument


def _strides_for(
    shape: tuple[int, ...], tensors: Sequence[Tensor], walks: Sequence[maps.Walk]
) -> tuple[int, ...]:
    if all(each.is_contiguous() for each in tensors) and len({x.shape for x in tensors}) == 1:
        return layouts.dense_strides(shape)
    # Unlike a walk, ATen's rule looks at the stride of a dimension of one that is not broadcast.
    padded = [(0,) * (len(shape) - each.dim()) + each.stride() for each in tensors]
    strides = [
        [own if size == 1 else walked for size, own, walked in zip(shape, *pair, strict=True)]
        for pair in zip(padded, (each.strides for each in walks), strict=True)
    ]
    return layouts.result_strides(shape, strides)


def _fits(op: OpOverload, formula: Callable[..., Element]) -> bool:
    given = [each for each in op._schema.arguments if not each.is_out]
    positional = [None for each in given if not each.kwarg_only]
    try:
        inspect.signature(formula).bind(
            *positional, **{x.name: None for x in given if x.kwarg_only}
        )
    except TypeError:
        return False
    return True


def _power(op: OpOverload) -> OpKernel:
    general = _PointwiseOp(op, FORMULAS["pow"])
    special = functools.cache(lambda exponent: _PointwiseOp(op, POWERS[exponent]))

    def kernel(base: Tensor, exponent: Any, **out: Tensor) -> Tensor:
        is_special = exponent in POWERS and (base.is_floating_point() or exponent > 0)
        return (special(exponent) if is_special else general)(base, exponent, **out)

    return kernel


KERNELS: dict[OpOverload, OpKernel] = {
    **{
        op: _PointwiseOp(op, formula)
        for name, formula in FORMULAS.items()
        for op in dispatch.overloads(name, f"{name}_")
        # That one's result is contiguous, and ATen makes it of `masked_fill_`.
        if _fits(op, formula) and op.overloadpacket is not aten.masked_fill
    },
    **{
        op: _power(op)
        for op in (aten.pow.Tensor_Scalar, aten.pow.Tensor_Scalar_out, aten.pow_.Scalar)
    },
}
