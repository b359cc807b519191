"""The windows that a spectrogram makes inside a graph."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slang_inductor.lowering.context import Request

aten = torch.ops.aten


def _hamming(turns: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha - beta * torch.cos(2 * math.pi * turns)


def _blackman(turns: Tensor) -> Tensor:
    return _hamming(turns, 0.42, 0.5) + 0.08 * torch.cos(4 * math.pi * turns)


_SHAPES: dict[Any, Callable[..., Tensor]] = {
    aten.hann_window: functools.partial(_hamming, alpha=0.5, beta=0.5),
    aten.hamming_window: _hamming,
    aten.blackman_window: _blackman,
    aten.bartlett_window: lambda turns: 1 - (2 * turns - 1).abs(),
}


def table(request: Request) -> dict[Any, Callable[..., Any]]:
    def window(shape: Any, length: int, periodic: bool = True, *terms: float, **kind: Any) -> Any:
        dtype, device = kind.get("dtype") or torch.get_default_dtype(), kind.get("device")
        if length < 2 or not dtype.is_floating_point or device != request.main:
            return NotImplemented
        steps = torch.arange(length, dtype=torch.promote_types(dtype, torch.float32), device=device)
        return shape(steps / (length if periodic else length - 1), *terms).to(dtype)

    if request.description.has_vendor_library:
        return {}
    return {
        getattr(packet, name): functools.partial(window, shape)
        for packet, shape in _SHAPES.items()
        for name in packet.overloads()
        if not name.endswith("out")
    }
