"""Ops whose elements follow from their position: random numbers, and `arange`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from slang_inductor.dtypes import from_torch
from slang_inductor.ir import DType
from slang_inductor.lowering.ops.sorting import sampling
from slang_inductor.torch_device import layouts
from slang_inductor.torch_device.dispatch import Declined, OpKernel
from slang_inductor.torch_device.generator import next_seed
from slang_inductor.torch_device.kernels import maps
from slang_inductor.torch_device.kernels.elements import Element

aten = torch.ops.aten
_SHORT_FLOATS = torch.float32, torch.float16, torch.bfloat16
_Generator = torch.Generator | None


def _draw(
    formula: maps.Formula, results: list[Tensor], generator: _Generator, *more: Any
) -> Tensor:
    """The formula takes a seed and a position first."""
    layouts.refuse_repeats(results[0])
    maps.apply(formula, results, (next_seed(generator), DType.INT64), maps.POSITION, *more)
    return results[0]


def _require(condition: bool) -> None:
    """The CPU's op then raises its own error, or draws the wider numbers."""
    if not condition:
        raise Declined("kernels draw floats of at most 32 bits")


def _floats(*numbers: float) -> list[tuple[float, DType]]:
    return [(number, DType.FLOAT32) for number in numbers]


@functools.cache
def _uniform_in(dtype: torch.dtype) -> maps.Formula:
    def formula(seed: Element, at: Element, low: Element, high: Element) -> Element:
        value = (low + seed.rand(at) * (high - low)).to(dtype)
        return (value < high.to(dtype)).where(value, low)  # Rounding may reach the open end.

    return formula


def _uniform(x: Tensor, low: float = 0, high: float = 1, *, generator: _Generator = None) -> Tensor:
    _require(x.dtype in _SHORT_FLOATS)
    _require(0 <= high - low <= (most := torch.finfo(x.dtype).max) and max(-low, high) <= most)
    return _draw(_uniform_in(x.dtype), [x], generator, *_floats(low, high))


def _gaussian(seed: Element, at: Element, mean: Element, deviation: Element) -> Element:
    return mean + seed.randn(at) * deviation


def _normal(x: Tensor, mean: float = 0, std: float = 1, *, generator: _Generator = None) -> Tensor:
    _require(x.dtype in _SHORT_FLOATS and std >= 0)
    return _draw(_gaussian, [x], generator, *_floats(mean, std))


def _waiting_time(seed: Element, at: Element, rate: Element) -> Element:
    """It is never zero, so that a sampler may divide by it."""
    return -(-seed.rand(at).maximum(2.0**-24)).log1p() / rate


def _exponential(x: Tensor, rate: float = 1, *, generator: _Generator = None) -> Tensor:
    _require(x.dtype in _SHORT_FLOATS and rate > 0)
    return _draw(_waiting_time, [x], generator, *_floats(rate))


def _coin(seed: Element, at: Element, chance: Element) -> Element:
    return seed.rand(at) < chance


def _bernoulli(x: Tensor, chance: Any = 0.5, *, generator: _Generator = None) -> Tensor:
    _require(layouts.kernels_take(x.dtype))
    if not isinstance(chance, Tensor):
        _require(0 <= chance <= 1)
        return _draw(_coin, [x], generator, *_floats(chance))
    _require(chance.is_floating_point() and layouts.kernels_take(chance.dtype))
    chance = layouts.apart_from(x, chance.to(layouts.DEVICE).expand(x.shape))
    _require(bool(((chance >= 0) & (chance <= 1)).all()))
    return _draw(_coin, [x], generator, chance)


def _whole_number(seed: Element, at: Element, low: Element, high: Element) -> Element:
    return seed.randint64(at, low, high)


def _random(x: Tensor, low: int, high: int | None, *, generator: _Generator = None) -> Tensor:
    if high is None or x.is_floating_point() or not layouts.kernels_take(x.dtype):
        raise Declined("kernels draw whole numbers between two bounds, into integer tensors")
    # The CPU's op refuses bounds that are the wrong way round, or that the dtype cannot hold.
    torch.empty(0, dtype=x.dtype, device="cpu").random_(low, high, generator=_unused())
    return _draw(_whole_number, [x], generator, (low, DType.INT64), (high, DType.INT64))


@functools.cache
def _unused() -> torch.Generator:
    return torch.Generator("cpu")


def _dropped(seed: Element, at: Element, x: Element, keep: Element, scale: Element) -> Any:
    is_kept = seed.rand(at) < keep
    return x * is_kept * scale, is_kept


def _dropout(x: Tensor, chance: float, train: bool | None) -> tuple[Tensor, Tensor]:
    _require(x.is_floating_point() and layouts.kernels_take(x.dtype) and 0 <= chance <= 1)
    keep = 1.0 if train is False else 1 - chance
    results = [torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)]
    scale = 1 / keep if keep else 0.0, from_torch(x.dtype).computed
    return _draw(_dropped, results, None, x, *_floats(keep), scale), results[1]


def _multinomial(
    weights: Tensor, samples: int, replacement: bool = False, *, generator: _Generator = None
) -> Tensor:
    sampling.check_arguments(weights, samples, replacement)
    if not (weights.numel() and layouts.kernels_take(weights.dtype)):
        raise Declined("kernels do not handle its dtype")
    least, most = weights.amin(), weights.amax(-1)
    _require(bool((least >= 0) & ((most > 0) & (most < math.inf)).all()))
    return sampling.draw(weights, samples, replacement, generator=generator)


def _multinomial_into(*args: Any, out: Tensor, **generator: Any) -> Tensor:
    if out.dtype is not torch.int64 or not layouts.is_ours(out):
        raise Declined("its `out` has another dtype than its result")
    chosen = _multinomial(*args, **generator)
    layouts.resize_result(out, chosen.shape, chosen.stride())
    return out.copy_(chosen)


def _stepped(at: Element, start: Element, step: Element) -> Element:
    return start + at.to(step.dtype) * step


def _arange(start: Any, end: Any, step: Any = 1, *, out: Tensor) -> Tensor:
    numbers = start, end, step
    is_whole = all(type(each) is int for each in numbers)
    is_sound = all(type(n) in (int, float) and math.isfinite(n) for n in numbers) and step != 0
    # ATen steps through floats in 64 bits.
    is_exact = is_whole or (out.is_floating_point() and layouts.kernels_take(torch.float64))
    if not (is_sound and is_exact and layouts.kernels_take(out.dtype)) or out.dtype is torch.bool:
        raise Declined("no kernel steps through these numbers")
    if (end - start) * step < 0:
        raise RuntimeError("upper bound and lower bound inconsistent with step sign")
    length = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    layouts.resize_result(out, (length,), (1,))
    held = DType.INT64 if is_whole else DType.FLOAT64
    maps.apply(_stepped, (out,), maps.POSITION, (start, held), (step, held))
    return out


def _from_zero(kernel: Callable[..., Tensor]) -> OpKernel:
    return lambda x, high, **keywords: kernel(x, 0, high, **keywords)


KERNELS: dict[OpOverload, OpKernel] = {
    aten.uniform_.default: _uniform,
    aten.normal_.default: _normal,
    aten.exponential_.default: _exponential,
    aten.bernoulli_.float: _bernoulli,
    aten.bernoulli_.Tensor: _bernoulli,
    getattr(aten.random_, "from"): _random,
    aten.random_.to: _from_zero(_random),
    aten.native_dropout.default: _dropout,
    aten.multinomial.default: _multinomial,
    aten.multinomial.out: _multinomial_into,
    aten.arange.start_out: _arange,
}
