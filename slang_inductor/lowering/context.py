"""What is being compiled for this backend right now, if anything is."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

from slang_inductor.options import Options

_Ledger = TypeVar("_Ledger")


@dataclass(frozen=True)
class Traits:
    """What lowering needs to know of the device. It is part of the key in Inductor's cache."""

    has_float64: bool = True
    shares_memory: bool = False
    """Whether ATen can work in the Vulkan device's memory."""
    runs_attention: bool = False


@dataclass(frozen=True, eq=False)
class CallSite:
    """One call of a user's function."""

    points: Any
    operands: int
    results: int
    """Both count the components of the one that has most."""


@dataclass
class Compilation:
    """One forward, backward or inference graph."""

    options: Options
    vulkan_for: torch.device | None
    """The device whose tensors run on Vulkan. Others run on the target of their own name."""
    traits: Traits
    kind: Literal["inference", "forward", "backward"] = "inference"
    first_saved_output: int | None = None
    """In a forward, the outputs from here on are for the backward."""
    strided_views: dict[tuple[str | None, str], list[Any]] = field(default_factory=dict)
    """By graph and buffer, the layouts that `as_strided` laid over it."""
    launches: dict[object, Any] = field(default_factory=dict)
    """By scheduler node, for those that have been traced."""
    transposed: set[object] = field(default_factory=set)
    """The nodes whose loops run across the rows of the kernel that they are fused into."""
    calls: dict[str, CallSite] = field(default_factory=dict)
    """By buffer, the call that it is a result of."""
    unrolled: set[object] = field(default_factory=set)
    """The nodes whose kernels have one point for each call, whatever their loops say."""
    batches: dict[object, list[Any]] = field(default_factory=dict)
    """By scheduler node, the independent ones that it stands for."""
    products: set[str] = field(default_factory=set)
    """The buffers that are matrix products."""
    mask_summaries: dict[object, Any] = field(default_factory=dict)
    """By the FX node of an attention mask."""
    fallback_reasons: dict[object, str] = field(default_factory=dict)
    """By op, for those that we sent to ATen ourselves."""
    functional_graphs: set[torch.fx.Graph] = field(default_factory=set)
    """Those whose every write we put there, so that each of their nodes names one value."""
    ledgers: dict[tuple[type, object], Any] = field(default_factory=dict)
    """What `ledger` has made, by its class and the graph or subgraph that it is about."""


_current: contextvars.ContextVar[Compilation | None] = contextvars.ContextVar("slang", default=None)


def active() -> bool:
    return _current.get() is not None


def current() -> Compilation:
    compilation = _current.get()
    assert compilation is not None
    return compilation


def ledger(kind: type[_Ledger], graph: object) -> _Ledger:
    """The one instance of the class for this graph."""
    ledgers = current().ledgers
    if (kind, graph) not in ledgers:
        ledgers[kind, graph] = kind()
    return ledgers[kind, graph]


@contextlib.contextmanager
def compiling(compilation: Compilation) -> Iterator[None]:
    token = _current.set(compilation)
    try:
        yield
    finally:
        _current.reset(token)
