"""Gives the nodes of one kernel, each with its own loops, a common set of axes."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import sympy
from torch._inductor.utils import sympy_product
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

Loops = Sequence[sympy.Expr]


def _product(factors: Loops) -> sympy.Expr:
    """Multiplied out, since sympy does that only to some products, and equal ones must match."""
    product = sympy_product(factors)
    return sympy.expand_mul(product, deep=False) if product.has(sympy.Add) else product


def _quotient(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    quotient = a / b
    if not quotient.has(sympy.Add):
        return quotient
    opaque = {call: sympy.Dummy(integer=True) for call in quotient.atoms(sympy.Function)}
    return sympy.cancel(quotient.xreplace(opaque)).xreplace({v: k for k, v in opaque.items()})


def _divides(a: sympy.Expr, b: sympy.Expr) -> bool:
    return bool(_quotient(b, a).is_integer)


def _strides(loops: Loops) -> list[sympy.Expr]:
    return [_product(loops[at + 1 :]) for at in range(len(loops))]


class CommonAxes:
    """Inductor fuses nodes whose flat positions match. The axes cut that position wherever some
    node's loops do, as far as those cuts nest.

    Nodes with the loops (6, 20) and (2, 3, 4, 5) share four axes. The first one's two loop
    variables then each span two of them:

    >>> loops = sympy.Tuple(6, 20), sympy.Tuple(2, 3, 4, 5)
    >>> axes = CommonAxes(sympy.Integer(120), sympy.S.One, loops)
    >>> axes.sizes, axes.loop_variables(loops[0])
    ({axis0: 2, axis1: 3, axis2: 4, axis3: 5}, [3*axis0 + axis1, 5*axis2 + axis3])
    """

    def __init__(self, rows: sympy.Expr, row_size: sympy.Expr, all_loops: Iterable[Loops]) -> None:
        row_size = _product([row_size])
        cuts = list(dict.fromkeys([sympy.S.One, row_size, _product([rows, row_size])]))
        for cut in itertools.chain.from_iterable(map(_strides, all_loops)):
            for at, (inner, outer) in enumerate(itertools.pairwise(cuts)):
                if cut not in cuts and _divides(inner, cut) and _divides(cut, outer):
                    cuts.insert(at + 1, cut)
                    break
        self._cuts = cuts
        self._symbols = [
            sympy.Symbol(f"axis{len(cuts) - 2 - at}", integer=True, nonnegative=True)
            for at in range(len(cuts) - 1)
        ]
        sizes = [_quotient(outer, inner) for inner, outer in itertools.pairwise(cuts)]
        self.sizes = dict(zip(self._symbols[::-1], sizes[::-1], strict=True))
        self.reduced = self._symbols[: cuts.index(row_size)][::-1]
        self.parallel = self._symbols[cuts.index(row_size) :][::-1]

    def _between(self, inner: sympy.Expr, outer: sympy.Expr) -> sympy.Expr:
        span = range(self._cuts.index(inner), self._cuts.index(outer))
        return sympy.Add(*(self._symbols[at] * _quotient(self._cuts[at], inner) for at in span))

    def position_in_row(self) -> sympy.Expr:
        return self._between(sympy.S.One, self._cuts[len(self.reduced)])

    def loop_variables(self, loops: Loops) -> list[sympy.Expr]:
        """The value of each loop's variable. The loops cover all axes."""
        variables = []
        for size, stride in zip(loops, _strides(loops), strict=True):
            outer = _product([stride, size])
            if stride in self._cuts and outer in self._cuts:
                variables.append(self._between(stride, outer))
            else:
                flat = self._between(sympy.S.One, self._cuts[-1])
                whole = outer == self._cuts[-1]
                variables.append(
                    FloorDiv(flat, stride) if whole else ModularIndexing(flat, stride, size)
                )
        return variables


class NamedAxes(CommonAxes):
    """For a kernel that is one algorithm, whose `own` axes each have a meaning."""

    def __init__(self, parallel: Mapping[str, sympy.Expr], own: Mapping[str, sympy.Expr]) -> None:
        self.sizes = {
            sympy.Symbol(name, integer=True, nonnegative=True): size
            for name, size in {**parallel, **own}.items()
        }
        self.parallel, self.own = [*self.sizes][: len(parallel)], [*self.sizes][len(parallel) :]
        self.reduced = []
