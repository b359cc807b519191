"""Fourier transforms as matrix products. A long one is split by Cooley and Tukey's rule."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slang_inductor.lowering.ops.spectra import pairs
from slang_inductor.lowering.ops.spectra.pairs import Pair

_LONGEST_UNSPLIT = 512
_LONGEST_PRIME = 4096  # Its matrix is held whole.


def _split(length: int) -> int:
    """The largest factor up to the square root, or 1 where the length is to stay whole."""
    factors = (each for each in range(math.isqrt(length), 0, -1) if length % each == 0)
    return next(factors) if length > _LONGEST_UNSPLIT else 1


def is_covered(length: Any) -> bool:
    if not isinstance(length, int) or length < 1:
        return False
    first = _split(length)
    return (
        length <= _LONGEST_PRIME
        if first == 1
        else is_covered(first) and is_covered(length // first)
    )


def _turns(rows: int, columns: int, length: int, sign: int, like: Tensor) -> Pair:
    """exp(sign * 2 pi i * row * column / length). Whole turns come off in exact arithmetic."""
    steps = torch.arange(rows, device=like.device)[:, None] * torch.arange(
        columns, device=like.device
    )
    steps = (steps + length // 2) % length - length // 2
    angles = steps.float() * (sign * 2 * math.pi / length)
    # A real signal's first and middle frequencies are real, and their phases depend on that.
    return Pair(angles.cos(), torch.where(2 * steps == -length, 0, angles.sin()))


def _each(x: Pair | Tensor, change: Any) -> Any:
    return Pair(*map(change, x)) if isinstance(x, Pair) else change(x)


def _along_last(x: Pair | Tensor, sign: int, kept: int | None = None) -> Pair:
    like = x.real if isinstance(x, Pair) else x
    length = like.size(-1)
    if (outer := _split(length)) == 1:
        return pairs.times(x, _turns(length, kept or length, length, sign, like), torch.matmul)
    inner = length // outer
    x = _along_last(_each(x, lambda part: part.unflatten(-1, (outer, inner)).mT), sign)
    x = pairs.times(x, _turns(inner, outer, length, sign, like))
    x = _along_last(_each(x, lambda part: part.mT), sign)
    return _each(x, lambda part: part.mT.flatten(-2)[..., :kept])


def _along(x: Any, dim: int, sign: int, kept: int | None = None) -> Pair:
    turned = _along_last(_each(x, lambda part: part.movedim(dim, -1)), sign, kept)
    return _each(turned, lambda part: part.movedim(-1, dim))


def _normalised(x: Any, normalization: int, lengths: Sequence[int]) -> Any:
    """ATen's 0, 1 and 2 divide by nothing, by the count's root, and by the count."""
    return _each(x, lambda part: part * math.prod(lengths) ** (-normalization / 2))


def of_complex(x: Pair, dims: Sequence[int], normalization: int, forward: bool) -> Pair:
    for dim in dims:
        x = _along(x, dim, -1 if forward else 1)
    return _normalised(x, normalization, [x.real.size(dim) for dim in dims])


def of_real(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Pair:
    half = _along(x, dims[-1], -1, x.size(dims[-1]) // 2 + 1 if onesided else None)
    whole = of_complex(half, dims[:-1], 0, True)
    return _normalised(whole, normalization, [x.size(dim) for dim in dims])


def to_real(x: Pair, dims: Sequence[int], normalization: int, length: int) -> Tensor:
    """Each frequency but the first and the middle one stands for its mirror image too."""
    x, kept = of_complex(x, dims[:-1], 0, False), length // 2 + 1
    at = torch.arange(kept, device=x.real.device)
    weights = torch.where((at == 0) | (2 * at == length), 1.0, 2.0)
    x = _each(x, lambda part: part.movedim(dims[-1], -1)[..., :kept] * weights)
    if _split(length) == 1:
        turns = _turns(kept, length, length, 1, x.real)
        result = x.real @ turns.real - x.imag @ turns.imag
    else:
        padded = _each(x, lambda part: torch.constant_pad_nd(part, [0, length - kept]))
        result = _along_last(padded, 1).real
    result = result.movedim(-1, dims[-1])
    return _normalised(result, normalization, [result.size(dim) for dim in dims])
