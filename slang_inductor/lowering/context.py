"""What is being compiled for this backend right now, if anything is."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from slang_inductor.options import Options


@dataclass
class Compilation:
    """One forward, backward or inference graph."""

    options: Options
    vulkan_for: torch.device | None
    """The device whose tensors run on Vulkan. Others run on the target of their own name."""
    lacks_float64: bool = False
    is_backward: bool = False
    fallback_reasons: dict[object, str] = field(default_factory=dict)
    """By op, for those that we sent to ATen ourselves."""


_current: contextvars.ContextVar[Compilation | None] = contextvars.ContextVar("slang", default=None)


def active() -> bool:
    return _current.get() is not None


def current() -> Compilation:
    compilation = _current.get()
    assert compilation is not None
    return compilation


@contextlib.contextmanager
def compiling(compilation: Compilation) -> Iterator[None]:
    token = _current.set(compilation)
    try:
        yield
    finally:
        _current.reset(token)
