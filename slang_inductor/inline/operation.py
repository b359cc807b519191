"""One op of the running model, with the means to write it down."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._ops import OpOverload

from slang_inductor.inline.provenance import Provenance
from slang_inductor.inline.quantities import DTYPES, Elements, Elementwise, Fixed, Kind, kind_of

Term = Tensor | Elements | bool | int | float
CAST = "{type}({0})"
OFFSETS = "offsets"
"""The hint of a table that is better printed as a formula."""

# A float that becomes an integer is taken to be no larger, since floats then skip whole numbers.
_LARGEST_WHOLE_FLOAT = 2**24
_INT32 = 2**31


@dataclass(frozen=True)
class Operation:
    op: OpOverload
    results: list[Tensor]
    """As eager has computed them."""
    provenance: Provenance
    read: Callable[[Tensor], Elements]

    @property
    def kind(self) -> Kind:
        return kind_of(self.results[0].dtype)

    @property
    def shape(self) -> torch.Size:
        return self.results[0].shape

    @property
    def hint(self) -> str:
        return self.op.overloadpacket.__name__.strip("_")

    def fixed(self, values: Tensor, hint: str = "table", like: Fixed | None = None) -> Elements:
        sources = like.sources if like else frozenset()
        return Fixed.of(values, self.provenance, hint, sources).whole(*values.shape)

    def term(self, term: Term, kind: Kind) -> Elements:
        """Converted to that kind."""
        if isinstance(term, bool | int | float):
            return self.fixed(torch.tensor(term, device="cpu").to(DTYPES[kind]))
        given = self.read(term) if isinstance(term, Tensor) else term
        source = given.of
        if source.kind == kind:
            return given
        if isinstance(source, Fixed):
            return Elements(
                self.fixed(source.values.to(DTYPES[kind]), kind, source).of, given.positions
            )
        template = "{0} != 0" if kind == "bool" else CAST
        bound = {"float": _LARGEST_WHOLE_FLOAT, "bool": 1}.get(source.kind, source.bound)
        return self.apply(template, kind, given, bound=bound, wraps=kind == "int", hint=kind)

    def apply(
        self,
        template: str,
        kind: Kind,
        *operands: Elements,
        bound: float = math.inf,
        wraps: bool = False,
        hint: str | None = None,
    ) -> Elements:
        """With `wraps`, the result's low 32 bits need only those of the operands."""
        spread = torch.broadcast_tensors(*(each.positions for each in operands))
        flat = [Elements(x.of, at.flatten()) for x, at in zip(operands, spread, strict=True)]
        is_large = any(x.of.kind == "long" and x.of.bound >= _INT32 for x in operands)
        return Elementwise(
            *(spread[0].numel(), kind, self.provenance, hint or self.hint, tuple(flat)),
            template=template,
            bound=bound,
            needs_64_bits=is_large and not wraps,
        ).whole(*spread[0].shape)
