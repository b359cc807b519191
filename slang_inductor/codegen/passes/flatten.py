"""Rewrites a kernel over the few coordinates of its schedule."""

from collections.abc import Mapping, Sequence

from slang_inductor.ir import Axis, Call, Index, Kernel, Rewriter, Var
from slang_inductor.ir.index import Atom, IndexLike, call, product

Coordinates = Mapping[str, Sequence[str]]
"""For each, the axes that it runs through, from the outermost to the innermost."""


def flatten(kernel: Kernel, parallel: Coordinates, reduced: Coordinates) -> Kernel:
    """Over 3 by 4 points, a contiguous access needs no division, and a transposed one does:

    >>> axes = [Axis("row", Index.of(3)), Axis("column", Index.of(4))]
    >>> str(_merge(Index.of("row") * 4 + "column", axes, "x"))
    'x'
    >>> str(_merge(Index.of("column") * 3 + "row", axes, "x"))
    'div(x, 4) + 3*mod(x, 4)'
    """
    by_name = {axis.name: axis for axis in kernel.axes}
    axes = {flat: [by_name[name] for name in own] for flat, own in {**parallel, **reduced}.items()}

    def reindex(index: Index) -> Index:
        for flat, own in axes.items():
            index = _merge(index, own, flat)
        return index

    rewriter = Rewriter(kernel, reindex)
    rewriter.copy_effects(kernel.effects)
    sides = ([Axis(flat, _size(axes[flat])) for flat in side] for side in (parallel, reduced))
    return rewriter.finish(kernel.name, *sides)  # type: ignore[arg-type]


def _size(axes: Sequence[Axis]) -> Index:
    return product(axis.size for axis in axes)


def _merge(index: Index, axes: Sequence[Axis], flat: str) -> Index:
    """Expresses `axes` through their flat position. Runs that are contiguous need no division."""

    def run_position(start: int, stop: int) -> Index:
        position = Index.of(flat) // _size(axes[stop:])
        return position % _size(axes[start:stop]) if start else position

    names = {axis.name for axis in axes}
    strides = [index.coefficient(axis.name) for axis in axes]
    merged, rest, start = Index(), index, 0
    for at, (axis, stride) in enumerate(zip(axes, strides, strict=True)):
        if stride.names() & names:
            start = at + 1
            continue
        rest -= stride * axis.name
        if at + 1 == len(axes) or stride != strides[at + 1] * axes[at + 1].size:
            merged += stride * run_position(start, at + 1)
            start = at + 1

    positions = {Var(axis.name): run_position(at, at + 1) for at, axis in enumerate(axes)}

    def replace(atom: Atom) -> IndexLike:
        if isinstance(atom, Call):
            left, right = _merge(atom.left, axes, flat), _merge(atom.right, axes, flat)
            return call(atom.function, left, right)
        return positions.get(atom, atom) if isinstance(atom, Var) else atom

    return merged + rest.map_atoms(replace)
