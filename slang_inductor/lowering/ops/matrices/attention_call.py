"""One use of attention, whichever op it came from and whichever kernels run it.

A *place* is a position among all scores: those of the batch and the head, a query, and a key.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import lowering
from torch.utils._sympy.functions import FloorDiv

from slang_inductor.lowering.ops.matrices.operands import Operand, Position


class Source(NamedTuple):
    """An operand as the kernel sees it, and the buffers that its elements come from."""

    names: tuple[str, ...]
    size: Position
    load: Callable[[Position], Any]

    @classmethod
    def of(cls, tensor: Any) -> "Source":
        operand = Operand(tensor)
        return cls((operand.name,), operand.size, operand.load)

    def broadcast(self, place: Position) -> Any:
        return self.load(place[-len(self.size) :])


class Contribution(NamedTuple):
    """What each score adds to the gradient of a tensor that scores depend on.

    Both functions take a place, its score before it was modified, and the gradient after.
    """

    sums: Any
    position: Callable[[Position, Any, Any], Position]
    term: Callable[[Position, Any, Any], Any]
    alone: bool = False
    """Whether no two scores have the same position, so that each is simply stored."""


def zeros_for_sums(size: Position, like: torch.Tensor, alone: bool = False) -> Any:
    dtype = like.dtype if alone else torch.promote_types(like.dtype, torch.float32)
    zeros = lowering._full(0, like.device, dtype, [*size])
    Operand(zeros)
    return zeros


@dataclasses.dataclass
class AttentionCall:
    query: Source
    key: Source
    value: Source
    scale: float
    mask: Source | None = None
    """As a bias."""
    only_hides: bool = False
    """Whether that is known to be 0 or -inf."""
    summary: Source | None = None
    in_blocks: bool = False
    """Whether the mask is right only in the large blocks that the summary calls partly masked."""
    seed: Source | None = None
    """One for each head."""
    dropout: float = 0.0
    causal: bool = False
    empty: float = 0.0
    """The result of a row whose scores are all -inf: zero or NaN. Its log sum is this plus inf."""
    modified: Callable[[Position, Any], Any] | None = None
    """Replaces each scaled score, before the mask."""
    captured: tuple[str, ...] = ()
    """The buffers which that reads."""

    # In a backward
    gradient: Source | None = None
    log_sum: Source | None = None
    delta: Source | None = None
    slope: Callable[[Position, Any, Any], Any] | None = None
    """The gradient of a score, from itself and the gradient of what `modified` makes of it."""
    contributions: tuple[Contribution, ...] = ()

    @property
    def reads(self) -> list[str]:
        sources = (each for each in vars(self).values() if isinstance(each, Source))
        return [*(name for source in sources for name in source.names), *self.captured]

    @property
    def log_unit(self) -> float:
        """A log sum is the natural one times this, as in attention/scores.slang."""
        return 1.0 if (self.mask and not self.only_hides) or self.modified else math.log2(math.e)

    def shared(self, operand: Source, heads: Position) -> list[sympy.Expr]:
        """Where the keys or the values of a head of the query are."""
        pairs = zip(heads, self.query.size, operand.size, strict=False)
        return [at if own == size else FloorDiv(at, FloorDiv(size, own)) for at, size, own in pairs]
