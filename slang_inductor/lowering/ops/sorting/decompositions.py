"""The ops of this folder that tracing takes apart, which depends on where their tensors are."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config

from slang_inductor.lowering.context import Request
from slang_inductor.lowering.ops.sorting import experts, histograms, sampling

aten = torch.ops.aten


def table(request: Request) -> dict[Any, Callable[..., Any]]:
    """For the settings that are in force."""
    device, chosen = request.description, dict[Any, Callable[..., Any]]()
    if not (device.serial or config.fallback_random):
        chosen[aten.multinomial.default] = sampling.multinomial
    if not device.has_vendor_library:
        chosen[aten.histc.default] = histograms.histc
        chosen[aten._grouped_mm.default] = chosen[experts.grouped_op] = experts.grouped_mm

    def on_that_device(ours: Callable[..., Any], x: torch.Tensor, *more: Any, **named: Any) -> Any:
        return ours(x, *more, **named) if x.device == request.main else NotImplemented

    return {op: functools.partial(on_that_device, ours) for op, ours in chosen.items()}
