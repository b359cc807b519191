"""For each op that may touch a complex tensor, its form in pairs of real ones."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from slang_inductor.lowering.ops.spectra import fourier, pairs
from slang_inductor.lowering.ops.spectra.pairs import Pair

aten, prims = torch.ops.aten, torch.ops.prims


def _by_part(op: Any, *args: Any, **kwargs: Any) -> Pair:
    """For an op that only moves or adds up elements, or scales them by real numbers."""

    def one(part: int) -> Tensor:
        own = pytree.tree_map(
            lambda each: each[part] if isinstance(each, Pair) else each,
            (args, kwargs),
            is_leaf=lambda each: isinstance(each, Pair),
        )
        return op(*own[0], **own[1])

    return Pair(one(0), one(1))


def _as_pair(value: Any) -> Pair:
    return pairs.paired(*pairs.parts(value))


def _from_last(x: Tensor) -> Pair:
    return Pair(x[..., 0], x[..., 1])


def _viewed(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, Pair):
        return x if dtype.is_complex else torch.stack(x, -1).flatten(-2).view(dtype)
    return _from_last(x.view(torch.float32).unflatten(-1, (-1, 2)))


def _converted(x: Any, dtype: torch.dtype) -> Any:
    if dtype is torch.bool:
        return (x.real != 0) | (x.imag != 0)
    return _as_pair(x) if dtype.is_complex else x.real.to(dtype)


def _full(size: Any, value: Any, *, device: torch.device, **_: Any) -> Pair:
    filled = (
        torch.full(size, part, dtype=torch.float32, device=device)
        for part in (value.real, value.imag)
    )
    return Pair(*filled)


def _padded(x: Pair, sides: Any, value: Any = 0) -> Pair:
    return Pair(
        *(
            aten.constant_pad_nd(p, sides, v)
            for p, v in zip(x, (value.real, value.imag), strict=True)
        )
    )


def _with_pairs(op: Any, first: Any, second: Any, *more: Any) -> Pair:
    return _by_part(op, _as_pair(first), _as_pair(second), *more)


def _conjugate(x: Pair) -> Pair:
    return Pair(x.real, -x.imag)


def _sum(op: Any, x: Any, *args: Any, dtype: Any = None, **kwargs: Any) -> Pair:
    return _by_part(op, _as_pair(x), *args, **kwargs)


_MOVES = (
    *(aten.permute.default, aten.expand.default, aten.slice.Tensor, aten.select.int),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.alias.default),
    *(aten.clone.default, aten.neg.default, aten.index.Tensor, prims.rev.default),
)
RULES: dict[Any, Callable[..., Any]] = {
    **{op: functools.partial(_by_part, op) for op in _MOVES},
    **dict.fromkeys(
        (aten.view.default, aten.reshape.default, aten._unsafe_view.default),
        functools.partial(_by_part, torch.reshape),
    ),
    **{op: functools.partial(_sum, op) for op in (aten.sum.dim_IntList, aten.mean.dim)},
    **{
        op: functools.partial(_with_pairs, op)
        for op in (aten.slice_scatter.default, aten.select_scatter.default, aten.copy.default)
    },
    **dict.fromkeys((aten._conj.default, aten.conj_physical.default), _conjugate),
    aten.cat.default: lambda every, dim=0: _by_part(torch.cat, [*map(_as_pair, every)], dim),
    aten.where.self: lambda test, a, b: _by_part(torch.where, test, _as_pair(a), _as_pair(b)),
    aten.constant_pad_nd.default: _padded,
    aten.full.default: _full,
    aten.scalar_tensor.default: functools.partial(_full, ()),
    aten.view_as_complex.default: _from_last,
    aten.view_as_real.default: lambda x: torch.stack(x, -1),
    aten.view.dtype: _viewed,
    prims.convert_element_type.default: _converted,
    aten.complex.default: pairs.paired,
    aten.polar.default: pairs.polar,
    aten.abs.default: lambda x: torch.hypot(*x),
    aten.angle.default: lambda x: torch.atan2(x.imag, x.real),
    aten.sgn.default: pairs.direction,
    aten.exp.default: lambda x: pairs.polar(x.real.exp(), x.imag),
    aten.eq.Scalar: lambda x, number: (x.real == number.real) & (x.imag == number.imag),
    aten.add.Tensor: pairs.plus,
    aten.sub.Tensor: lambda first, second, alpha=1: pairs.plus(first, second, -alpha),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), pairs.times),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), pairs.divided),
    **dict.fromkeys(
        (aten.mm.default, aten.bmm.default), lambda a, b: pairs.times(a, b, torch.matmul)
    ),
    aten._fft_c2c.default: fourier.of_complex,
    aten._fft_r2c.default: fourier.of_real,
    aten._fft_c2r.default: fourier.to_real,
}
TRANSFORMS = aten._fft_c2c.default, aten._fft_r2c.default, aten._fft_c2r.default
