"""What the model computes for one sample: a graph of short arrays.

All sizes are known and small, so an operand simply lists the position of each element that it
reads. Views, broadcasts and swizzles are then the same op on that list, and need no node.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from slang_inductor.errors import UnsupportedError
from slang_inductor.functions.adapters import Adapter
from slang_inductor.inline.provenance import Provenance

Kind = Literal["float", "bool", "int", "long"]
DTYPES: dict[Kind, torch.dtype] = {
    "float": torch.float32,
    "bool": torch.bool,
    "int": torch.int32,
    "long": torch.int64,
}
_KINDS = {dtype: kind for kind, dtype in DTYPES.items()}


class NoSlang(UnsupportedError):
    """Says why an op cannot be written."""


def kind_of(dtype: torch.dtype) -> Kind:
    if not (dtype.is_floating_point or dtype in _KINDS):
        raise NoSlang(f"it computes in {dtype}")
    return _KINDS.get(dtype, "float")


def positions_of(*shape: int) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(shape)


@dataclass(frozen=True, eq=False)
class Elements:
    """A tensor, as positions in a quantity."""

    of: Quantity
    positions: Tensor

    def moved(self, how: Callable[[Tensor], Tensor]) -> Elements:
        return Elements(self.of, how(self.positions))

    def flat(self) -> Elements:
        return self.moved(torch.flatten)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of the quantity, in order."""
        return self.positions.flatten().equal(positions_of(self.of.size))


@dataclass(eq=False)
class Quantity:
    size: int
    kind: Kind
    provenance: Provenance
    hint: str
    """What to call it, if it is only a step of its statement."""
    operands: tuple[Elements, ...] = ()
    serial: int = field(default_factory=itertools.count().__next__, init=False)
    bound: float = field(default=math.inf, kw_only=True)
    """On an integer's magnitude."""
    needs_64_bits: bool = field(default=False, kw_only=True)
    has_slope: bool = field(default=True, kw_only=True)
    adapter: Adapter | None = field(default=None, kw_only=True)
    """Of the user's function that it calls, which lies in `{namespace}`."""

    def __post_init__(self) -> None:
        inherits = any(each.of.has_slope for each in self.operands) or isinstance(self, Sample)
        self.has_slope &= inherits and self.kind == "float"
        if self.kind == "int":
            self.bound = min(self.bound, 2**31 - 1)

    def whole(self, *shape: int) -> Elements:
        return Elements(self, positions_of(self.size).view(shape))

    def ancestry(self) -> Iterator[Quantity]:
        """It and all that it needs, in the order in which they were made."""
        found, pending = {self}, [self]
        while pending:
            new = {each.of for each in pending.pop().operands} - found
            found |= new
            pending += new
        return iter(sorted(found, key=lambda each: each.serial))


class Sample(Quantity):
    """The function's argument."""


@dataclass(eq=False, kw_only=True)
class Fixed(Quantity):
    """What does not depend on the sample."""

    values: Tensor
    key: str | None = None
    """Its name in the model, if it is a whole tensor of the model's."""
    sources: frozenset[str] = frozenset()
    """The parameters and buffers that went into it."""

    @classmethod
    def of(
        cls,
        values: Tensor,
        provenance: Provenance,
        hint: str = "table",
        sources: frozenset[str] = frozenset(),
        key: str | None = None,
    ) -> Fixed:
        kind = "float" if values.is_floating_point() else _KINDS.get(values.dtype, "long")
        held = values.detach().real.to("cpu", DTYPES[kind], copy=True).contiguous()
        bound = held.double().abs().max().item() if held.numel() else 0
        own = held.numel(), kind, provenance, hint
        return cls(*own, values=held, key=key, sources=sources, bound=bound)


@dataclass(eq=False, kw_only=True)
class Elementwise(Quantity):
    template: str
    """Slang for an element, from one of each operand: `{0} + {1}`. `{array}` is all the first."""


@dataclass(eq=False, kw_only=True)
class Assembled(Quantity):
    """Each operand is copied to some of its positions."""

    places: tuple[Tensor, ...]


@dataclass(eq=False, kw_only=True)
class Folded(Quantity):
    """Each element is the reduction of a row of its operand."""

    start: str
    template: str
    """A statement that takes the element `{1}` into the total `{0}`."""


@dataclass(eq=False, kw_only=True)
class Called(Quantity):
    """Statements that declare `{name}`. An operand with no dimension is a scalar, and any other is
    passed as a whole array.
    """

    lines: Sequence[str]


@dataclass(eq=False, kw_only=True)
class Picked(Quantity):
    """A part of what a call of the user's Slang has declared."""

    template: str
    """Such as `{name}.colour{subscripts}`."""
    shape: tuple[int, ...]


def assembled(
    pieces: list[tuple[Tensor, Elements]], size: int, kind: Kind, provenance: Provenance
) -> Elements:
    """From pairs of places and what goes there."""
    pieces = [(places.flatten(), each.flat()) for places, each in pieces if places.numel()]
    places, operands = zip(*pieces, strict=True)
    if len({each.of for each in operands}) == 1:
        positions = torch.zeros(size, dtype=torch.int64, device="cpu")
        positions[torch.cat(places)] = torch.cat([each.positions for each in operands])
        return Elements(operands[0].of, positions)
    if len(fixed := [x.of for x in operands if isinstance(x.of, Fixed)]) == len(operands):
        values = torch.zeros(size, dtype=DTYPES[kind], device="cpu")
        for source, (at, piece) in zip(fixed, pieces, strict=True):
            values[at] = source.values.flatten()[piece.positions].to(values.dtype)
        sources = frozenset().union(*(each.sources for each in fixed))
        return Fixed.of(values, provenance, sources=sources).whole(size)
    bound = max(each.of.bound for each in operands)
    joined = Assembled(size, kind, provenance, "joined", operands, places=places, bound=bound)
    return joined.whole(size)


def concatenated(rows: list[Elements], provenance: Provenance) -> Elements:
    counts = [each.positions.numel() for each in rows]
    pieces = [*zip(positions_of(sum(counts)).split(counts), rows, strict=True)]
    return assembled(pieces, sum(counts), rows[0].of.kind, provenance)
