"""What is being compiled for this backend right now, if anything is."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from slang_inductor.description import CPU, Description
from slang_inductor.options import Options
from slang_inductor.program.model import GraphKind, Program, Target

_Ledger = TypeVar("_Ledger")


@dataclass(frozen=True)
class Request:
    """What one graph from Dynamo is compiled for."""

    options: Options
    for_inductor: Mapping[str, Any]
    """The options that are Inductor's."""
    main: torch.device
    """Where its tensors are. If some are on a GPU, it is that."""
    targets: Mapping[torch.device, Target]
    """For each device of its tensors, and the CPU. Only the main one may own its memory."""
    runs_here: bool = True
    """False if the targets are only described."""

    @property
    def description(self) -> Description:
        return self.targets[self.main].description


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

    request: Request
    kind: GraphKind = "inference"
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
    thin_products: dict[str, Any] = field(default_factory=dict)
    """By buffer, those with a few rows."""
    thin_results: dict[str, Any] = field(default_factory=dict)
    """Those and their sums with a bias, each with its count of elements."""
    decodes: bool = False
    """Whether it has such a product, or attention with a few queries."""
    mask_summaries: dict[object, Any] = field(default_factory=dict)
    """By the FX node of an attention mask."""
    fallback_reasons: dict[object, str] = field(default_factory=dict)
    """By op, for those that we sent to ATen ourselves."""
    functional_graphs: set[torch.fx.Graph] = field(default_factory=set)
    """Those whose every write we put there, so that each of their nodes names one value."""
    ledgers: dict[tuple[type, object], Any] = field(default_factory=dict)
    """What `ledger` has made, by its class and the graph or subgraph that it is about."""
    lowered: dict[torch.fx.Node, Any] = field(default_factory=dict)
    """What Inductor made of each node."""
    visits: dict[torch.fx.Node, int] = field(default_factory=dict)
    """By node, how many ops one trace of its inlined value passes through."""
    program: Program | None = None
    """The result, unless it came from a cache or the graph computes nothing."""

    def describe(self, tensors: torch.device | None) -> Description:
        """The device that runs these tensors' kernels. Meta tensors count as the CPU's."""
        target = self.request.targets.get(tensors) if tensors else None
        return target.description if target else CPU


_current: contextvars.ContextVar[Compilation | None] = contextvars.ContextVar("slang", default=None)
_traced: contextvars.ContextVar[Request | None] = contextvars.ContextVar("traced", default=None)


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


@contextlib.contextmanager
def tracing(request: Request) -> Iterator[None]:
    """Passes on the joint graph run before it parts, when no compilation is current."""
    token = _traced.set(request)
    try:
        yield
    finally:
        _traced.reset(token)


def traced() -> Request | None:
    return _traced.get()
