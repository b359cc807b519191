"""Rewrites products of a few rows so that each weight is loaded once, and costs few instructions.

A thread takes all rows and several outputs, which then share its loads. Where weights are packed,
each of its terms takes all those of one word.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slang_inductor.codegen.passes import rewrites
from slang_inductor.ir import (
    Apply,
    Axis,
    Call,
    DType,
    Facts,
    Field,
    Index,
    Indexed,
    Kernel,
    Load,
    Reduce,
    Scope,
    Value,
    range_of,
)
from slang_inductor.ir.folding import ANY_SIZE, Folding

MOST_ROWS = 16
SHORTEST_SUM = 64
_WORD = 4  # bytes
_COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum"}


@dataclass(frozen=True)
class Thin:
    """A kernel whose sums, beside those of a norm, each multiply few rows by a large matrix."""

    kernel: Kernel
    rows: tuple[Axis, ...]
    """The axes that no weight follows."""
    outputs: Axis
    """The innermost that only weights follow."""
    weights: tuple[Load, ...]
    """For each sum, the load that reaches furthest."""

    @property
    def row_count(self) -> int:
        return math.prod(axis.size.constant or 0 for axis in self.rows)

    @property
    def is_packed(self) -> bool:
        return all(load.dtype.is_integer for load in self.weights)

    @property
    def is_deep(self) -> bool:
        """Whether the weights of one output lie side by side."""
        origin = dict.fromkeys((*self.kernel.sizes, *(a.name for a in self.kernel.axes)), 0)
        ahead = origin | {self.kernel.reduced[0].name: SHORTEST_SUM // 2}
        distances = (w.index.evaluate(ahead) - w.index.evaluate(origin) for w in self.weights)
        return all(0 <= distance <= SHORTEST_SUM // 2 for distance in distances)

    def allows(self, outputs: int) -> bool:
        return outputs == 1 or (self.outputs.size.constant or 1) % outputs == 0

    def rewritten(self, outputs: int) -> Kernel:
        """Its axes keep their names."""
        return _unrolled(self._with_all_rows, self.outputs.name, outputs)

    @functools.cached_property
    def _with_all_rows(self) -> Kernel:
        kernel, is_word_run = self.kernel, self.is_packed and self.is_deep
        count, inner = self._packing if self.is_packed else (1, 1)
        in_a_word = max(_WORD // self.weights[0].dtype.itemsize, 1) if is_word_run else 1
        length = (kernel.row_size.constant or 0) // count
        in_a_word = math.gcd(in_a_word, length if inner == 1 else inner)
        if count * in_a_word > 1:
            kernel = rewrites.variance_in_two_passes(kernel)
        kernel = _Terms(kernel, self, count, inner, in_a_word).finish()
        for axis in self.rows:
            kernel = _unrolled(kernel, axis.name, axis.size.constant or 1)
        return kernel

    @functools.cached_property
    def _packing(self) -> tuple[int, int]:
        """How many weights share an integer, and how far apart they lie in the sum."""
        kernel, [depth] = self.kernel, self.kernel.reduced
        length, buffer = depth.size.constant or 0, self.weights[0].buffer
        calls = [
            atom.right.constant or 1
            for value in kernel.values
            if isinstance(value, Indexed)
            for atom in value.index.atoms()
            if isinstance(atom, Call) and depth.name in atom.left.names()
        ]
        first = kernel.values.index(self.weights[0])
        sums = (kernel.closure([at]) for at in kernel.reductions)
        own = next(values for values in sums if first in values)
        loads = [at for at in own if getattr(kernel.values[at], "buffer", None) == buffer]

        def loads_for_a_weight(packing: tuple[int, int]) -> float:
            new = Folding(kernel, _facts(kernel, _shrunk(kernel, depth.name, packing[0])))
            for point in _points(depth.name, *packing, 1):
                new.restart({depth.name: point})
                for at in loads:
                    new.copy(at)
            return sum(getattr(v, "buffer", None) == buffer for v in new.values) / packing[0]

        options = [
            (count, inner)
            for count in (1, 2, 4, 8, 16)
            for inner in sorted({1, *calls, *(n // count for n in (length, *calls))} - {0})
            if length % (count * inner) == 0 and (count > 1 or inner == 1)
        ]
        return min(options, key=loads_for_a_weight)


@functools.lru_cache(maxsize=16)
def find(kernel: Kernel) -> Thin | None:
    terms = [kernel.values[state.operands[0]] for state in kernel.reductions.values()]
    dots = [term for term in terms if isinstance(term, Apply) and term.op == "dot"]
    kinds = {state.kind for state in kernel.reductions.values()}
    is_plain = len(kernel.reduced) == 1 and kinds <= {*_COMBINERS, "welford"}
    if not (dots and is_plain) or (kernel.row_size.constant or 0) < SHORTEST_SUM:
        return None
    facts, dependence = _facts(kernel), _dependence(kernel)

    def reach(at: int) -> int:
        return math.prod(facts[name].high + 1 for name in dependence[at])

    pairs = [sorted(dot.operands, key=reach) for dot in dots]
    few, many = ({n for pair in pairs for n in dependence[pair[side]]} for side in (0, 1))
    rows = tuple(axis for axis in kernel.parallel if axis.name not in many)
    outputs = [axis for axis in kernel.parallel if axis.name not in few and axis not in rows]
    weights = [
        max(loads, key=lambda load: range_of(load.index, facts).high)
        for _, weight in pairs
        if (loads := [*_loads(kernel, weight)])
    ]
    if not outputs or len(weights) < len(dots):
        return None
    thin = Thin(kernel, rows, outputs[-1], (*weights,))
    return thin if 0 < thin.row_count <= MOST_ROWS else None


def _dependence(kernel: Kernel) -> list[frozenset[str]]:
    """Unlike the kernel's own, it knows that a norm is the same for all outputs."""
    found: list[frozenset[str]] = []
    axes = frozenset(axis.name for axis in kernel.axes)
    for value in kernel.values:
        names = axes & value.index.names() if isinstance(value, Indexed) else frozenset()
        names = names.union(*(found[used] for used in value.inputs()))
        found.append(names - {kernel.reduced[0].name} if isinstance(value, Reduce) else names)
    return found


def _facts(kernel: Kernel, frame: Kernel | None = None) -> Facts:
    """For any sizes, so that a schedule can be checked without them."""
    return (frame or kernel).with_axes(dict.fromkeys(kernel.sizes, ANY_SIZE))


def _loads(kernel: Kernel, root: int) -> Iterator[Load]:
    return (
        v for v in map(kernel.values.__getitem__, kernel.closure([root])) if isinstance(v, Load)
    )


def _shrunk(kernel: Kernel, name: str, count: int) -> Kernel:
    """Only the axes are right."""
    parallel, reduced = (
        tuple(Axis(name, axis.size // count) if axis.name == name else axis for axis in side)
        for side in (kernel.parallel, kernel.reduced)
    )
    return Kernel(kernel.name, parallel, reduced, (), ())


def _points(name: str, count: int, inner: int, neighbours: int) -> Iterator[Index]:
    """The old positions that one new position stands for.

    >>> [*map(str, _points("j", 2, 1, 2))]
    ['4*j', '4*j + 1', '4*j + 2', '4*j + 3']
    """
    for neighbour in range(neighbours):
        position = Index.of(name) * neighbours + neighbour
        for digit in range(count):
            yield (position // inner * count + digit) * inner + position % inner


def _unrolled(kernel: Kernel, name: str, count: int) -> Kernel:
    """Each point of a parallel axis does the work of `count` neighbours."""
    frame = _shrunk(kernel, name, count)
    new = Folding(kernel, _facts(kernel, frame))
    is_whole = any(axis.name == name and axis.size.constant == 1 for axis in frame.parallel)
    for digit in range(count):
        new.restart({name: Index.of(0 if is_whole else name) * count + digit})
        new.copy_effects(kernel.effects)
    return new.finish(kernel.name, frame.parallel, frame.reduced)


class _Terms:
    """Joins the terms at several points of each sum into one, with common factors taken out."""

    def __init__(self, kernel: Kernel, thin: Thin, count: int, inner: int, neighbours: int) -> None:
        self._kernel, self._outputs, self._depth = kernel, thin.outputs.name, kernel.reduced[0].name
        self._frame = _shrunk(kernel, self._depth, count * neighbours)
        self._new = Folding(kernel, _facts(kernel, self._frame))
        self._points = [*_points(self._depth, count, inner, neighbours)]
        self._results: dict[int, int] = {}

    def finish(self) -> Kernel:
        kernel, new = self._kernel, self._new
        for at, state in kernel.reductions.items():
            results = self._reduced(state)
            for position, value in enumerate(kernel.values):
                if isinstance(value, Field) and value.state == at:
                    self._results[position] = results[value.position]
        for point in self._points:
            new.restart({self._depth: point}, self._results)
            is_first = point is self._points[0]
            new.copy_effects(e for e in kernel.effects if is_first or e.scope is Scope.ELEMENT)
        return new.finish(kernel.name, self._frame.parallel, self._frame.reduced)

    def _copies(self, values: Sequence[int]) -> list[list[int]]:
        """For each point."""
        copies = []
        for point in self._points:
            self._new.restart({self._depth: point}, self._results)
            copies.append([*map(self._new.copy, values)])
        return copies

    def _reduced(self, state: Reduce) -> Sequence[int]:
        new, term = self._new, self._kernel.values[state.operands[0]]
        if isinstance(term, Apply) and term.op == "dot":
            return [self._sum_of_products(state.operands[0])]
        combine = functools.partial(new.apply, _COMBINERS.get(state.kind, ""))
        joined = functools.reduce(combine, (each for [each] in self._copies(state.operands)))
        return new.fields(Reduce(state.dtypes, state.kind, (joined,)))

    def _sum_of_products(self, term: int) -> int:
        new, dependence = self._new, _dependence(self._kernel)
        factors = [*_factors(self._kernel.values, term)]
        copies = dict(enumerate(zip(*self._copies(factors), strict=True)))
        outside = [n for n in copies if self._depth not in dependence[factors[n]]]
        common = [n for n in copies if n not in outside and len({*copies[n]}) == 1 < len(copies[n])]
        # What all outputs share is multiplied first, and so only once.
        own = sorted(
            (n for n in copies if n not in outside + common),
            key=lambda n: self._outputs in dependence[factors[n]],
        )

        def product(places: Sequence[int], point: int = 0) -> int:
            values = [copies[n][point] for n in places] or [new.constant(DType.FLOAT32, 1)]
            return functools.reduce(functools.partial(new.apply, "mul"), values)

        pairs = [(product(own[:-1], at), product(own[-1:], at)) for at in range(len(self._points))]
        joined = new.apply("dot", *pairs[0])
        for pair in pairs[1:]:
            joined = new.apply("fma", *pair, joined)
        joined = new.apply("dot", product(common), joined) if common else joined
        [total] = new.fields(Reduce((DType.FLOAT32,), "sum", (joined,)))
        zero = new.constant(DType.FLOAT32, 0)  # A sum is never -0, whatever its factor.
        return (
            new.apply("add", new.apply("mul", total, product(outside)), zero) if outside else total
        )


def _factors(values: Sequence[Value], at: int) -> Iterator[int]:
    """None is rounded to 16 bits on the way, which would cost more than its product."""
    match values[at]:
        case Apply(DType.FLOAT32, "dot" | "mul", operands):
            for operand in operands:
                yield from _factors(values, operand)
        case Apply(dtype, "cast", [operand]) if dtype.is_half and _is_float32(values[operand]):
            yield from _factors(values, operand)
        case _:
            yield at


def _is_float32(value: Value) -> bool:
    return getattr(value, "dtype", DType.BOOL).computed is DType.FLOAT32
