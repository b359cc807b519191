"""How the ops that are not elementwise are written down: layers, sums, moves and look-ups."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from slang_inductor.inline import elementwise, users
from slang_inductor.inline.operation import OFFSETS, Operation, Term
from slang_inductor.inline.quantities import (
    Called,
    Elements,
    Elementwise,
    Fixed,
    Folded,
    NoSlang,
    Picked,
    assembled,
    concatenated,
    positions_of,
)

_NEAREST, _BICUBIC = 1, 2
_BORDER, _REFLECTION = 1, 2


def _as_weights(at: Operation, fixed: Elements, hint: str = "view") -> Elements:
    """A helper takes an array, whole and in order."""
    assert isinstance(fixed.of, Fixed)
    if fixed.is_whole:
        return fixed.flat()
    return at.fixed(fixed.of.values.flatten()[fixed.positions], hint, fixed.of).flat()


def _call(at: Operation, size: int, template: str, hint: str, *operands: Elements) -> Elements:
    lines = (f"let {{name}} = {template};",)
    return Called(size, "float", at.provenance, hint, operands, lines=lines).whole(size)


def _product(at: Operation, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Elements:
    left, right = at.read(a), at.read(b).moved(torch.t)
    if at.kind == "float" and isinstance(right.of, Fixed):
        return _layer(at, left, right, bias)
    if at.kind == "float" and isinstance(left.of, Fixed):
        return _layer(at, right, left, None).moved(torch.t)
    terms = elementwise.arithmetic("mul", at, left.moved(lambda rows: rows[:, None]), right)
    return _reduce("sum", at, terms, [2])


def _layer(at: Operation, rows: Elements, weight: Elements, bias: Tensor | None) -> Elements:
    outputs, inputs = weight.positions.shape
    weights, template = [_as_weights(at, weight)], f"multiply<{inputs}, {outputs}>({{0}}, {{1}})"
    if bias is not None:
        weights.append(_as_weights(at, at.read(bias)))
        template = f"dense<{inputs}, {outputs}>({{0}}, {{1}}, {{2}})"
    vectors = (Elements(rows.of, each) for each in rows.positions)
    results = [_call(at, outputs, template, "linear", each, *weights) for each in vectors]
    return concatenated(results, at.provenance).moved(lambda flat: flat.view(-1, outputs))


def _added_product(
    at: Operation, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Elements:
    are_fixed = all(isinstance(at.read(each).of, Fixed) for each in (bias, b))
    if are_fixed and bias.shape == b.shape[1:] and alpha == beta == 1 and at.kind == "float":
        return _product(at, a, b, bias)
    scaled = bias if beta == 1 else elementwise.arithmetic("mul", at, bias, beta)
    return elementwise.LOWERINGS["add"](at, scaled, _product(at, a, b), alpha)


# For each: the total of no elements, and the statement that takes one in.
_FLOAT_FOLDS = {
    "sum": ("0.0", "{0} += {1};"),
    "prod": ("1.0", "{0} *= {1};"),
    "amax": ("-3.4028235e38", "{0} = greater({0}, {1});"),
    "amin": ("3.4028235e38", "{0} = lesser({0}, {1});"),
}
_INTEGER_FOLDS = {"sum": ("0", "{0} += {1};"), "prod": ("1", "{0} *= {1};")}
_BOOL_FOLDS = {"all": ("true", "{0} = and({0}, {1});"), "any": ("false", "{0} = or({0}, {1});")}


def _reduce(name: str, at: Operation, x: Any, dims: Any = None, *_: Any, **__: Any) -> Elements:
    folds = {"float": _FLOAT_FOLDS, "bool": _BOOL_FOLDS}.get(at.kind, _INTEGER_FOLDS)
    if name not in folds:
        raise NoSlang(f"there is no Slang for it on {at.results[0].dtype}")
    terms, size = at.term(x, at.kind), at.shape.numel()
    dims = [dims] if isinstance(dims, int) else [*(dims or range(terms.positions.dim()))]
    rows = terms.positions.movedim(dims, [*range(-len(dims), 0)]).reshape(size, -1)
    bound, count = terms.of.bound, rows.size(1)
    bound = bound * count if name == "sum" else min(bound, 2**31) ** min(count, 31)
    start, template = folds[name]
    own = size, at.kind, at.provenance, name, (Elements(terms.of, rows),)
    return Folded(*own, start=start, template=template, bound=bound).whole(*at.shape)


def _mean(at: Operation, x: Tensor, *args: Any, **_: Any) -> Elements:
    total = _reduce("sum", at, x, *args)
    return elementwise.arithmetic("div", at, total, x.numel() // at.shape.numel())


def _extreme(name: str, at: Operation, x: Tensor, *rest: Any) -> Any:
    """`max` or `min`, of all elements or along a dimension. The latter has positions too."""
    values = _reduce(name, at, x, *rest)
    if not (rest and x.dim()):
        return (values, at.term(0, "long")) if rest else values
    given, found = at.read(x), at.term(0, "long")
    columns = given.positions.unbind(rest[0])
    best = values.moved(lambda each: each.view_as(columns[0]))
    for number, column in reversed([*enumerate(columns)]):
        is_best = at.apply("{0} == {1}", "bool", Elements(given.of, column), best)
        choices = is_best, at.term(number, "long"), found
        found = at.apply("select({0}, {1}, {2})", "long", *choices, bound=len(columns))
    return values, found


def _concatenate(at: Operation, tensors: Sequence[Tensor], dim: int = 0) -> Elements:
    filled = [each for each in tensors if each.numel()]
    places = positions_of(*at.shape).split([each.size(dim) for each in filled], dim)
    pieces = [(place, at.term(each, at.kind)) for place, each in zip(places, filled, strict=True)]
    return assembled(pieces, at.shape.numel(), at.kind, at.provenance)


def _pad(at: Operation, x: Tensor, widths: Sequence[int], value: float = 0) -> Elements:
    given, places = at.read(x), positions_of(*at.shape)
    padded = torch.constant_pad_nd(given.positions, widths, -1)
    edge = at.term(value, at.kind).moved(lambda one: one.expand(int((padded < 0).sum())))
    pieces = [(places[padded >= 0], Elements(given.of, padded[padded >= 0]))]
    return assembled([*pieces, (places[padded < 0], edge)], places.numel(), at.kind, at.provenance)


def _move(at: Operation, x: Tensor, *args: Any) -> Elements:
    return at.read(x).moved(lambda positions: at.op(positions, *args))


def _copy(at: Operation, x: Term, *_: Any, **__: Any) -> Elements:
    return at.term(x, at.kind).moved(lambda positions: positions.expand(at.shape))


def _put(at: Operation, x: Tensor, indices: Any, values: Tensor, adds: bool = False) -> Elements:
    given = [each for each in indices if each is not None]
    if len(indices) == len(given) == 1 and given[0].dtype is torch.bool and values.numel() == 1:
        mask = at.read(given[0]).moved(lambda each: each[(..., *[None] * (x.dim() - each.dim()))])
        value = at.read(values).moved(torch.squeeze)
        value = elementwise.arithmetic("add", at, x, value) if adds else value
        return elementwise.LOWERINGS["where"](at, mask, value, x)
    if adds or not all(isinstance(at.read(each).of, Fixed) for each in given):
        raise NoSlang("it accumulates, or writes to places that depend on the sample")
    old, new, places = at.read(x), at.term(values, at.kind), positions_of(*x.shape)
    on_cpu = [None if each is None else each.cpu() for each in indices]
    sources = at.op(torch.full_like(places, -1), on_cpu, new.positions)
    pieces = [(places[sources < 0], Elements(old.of, old.positions[sources < 0]))]
    pieces += [(places[sources >= 0], Elements(new.of, sources[sources >= 0]))]
    return assembled(pieces, x.numel(), at.kind, at.provenance)


def _look_up(
    at: Operation, x: Tensor, indices: dict[int, Tensor], pick: Callable[..., Tensor]
) -> Elements:
    """`pick` applies the op to another tensor, with other indices for each dimension."""
    source = at.read(x)
    varying = {dim: i for dim, i in indices.items() if not isinstance(at.read(i).of, Fixed)}
    if any(each.dtype is torch.bool for each in varying.values()):
        raise NoSlang("its shape would depend on the sample's values. Use torch.where")
    known = {dim: i.cpu() * (dim not in varying) for dim, i in indices.items()}
    if not varying or x.numel() == 1:
        return source.moved(lambda positions: pick(positions, known))

    # Each varying index adds a multiple of its stride to where the element is at index zero.
    if isinstance(source.of, Fixed):
        source = _as_weights(at, source)
    elif isinstance(source.of, Picked) or not source.is_whole:
        source = at.apply("{0}", source.of.kind, source, bound=source.of.bound, wraps=True)
    layout = positions_of(*x.shape)
    place = at.fixed(start := pick(layout, known).int(), OFFSETS)
    for dim, index in varying.items():
        counting = positions_of(index.numel()).view(-1, *[1] * (x.dim() - dim - 1))
        spread = counting.expand(*x.shape[:dim], -1, *x.shape[dim + 1 :])
        used = pick(spread, known | {dim: positions_of(*index.shape)})
        given = at.term(index, "int").flat()
        row = at.apply(f"validIndex({{0}}, {x.size(dim)})", "int", given, hint="row")
        row = Elements(row.of, used)
        if (stride := layout.stride(dim)) > 1:
            row = at.apply(f"{stride} * {{0}}", "int", row)
        is_first = isinstance(place.of, Fixed) and not start.any()
        place = row if is_first else at.apply("{0} + {1}", "int", row, place, hint="at")
    count = start.numel()
    if isinstance(source.of, Fixed) and source.of.kind == "float":
        return _call(at, count, "no_diff gather({0}, {1})", "entries", source.flat(), place.flat())
    own = count, source.of.kind, at.provenance, "entries", (source.flat(), place.flat())
    template = "pick({array}, {1})" if source.of.kind == "float" else "{array}[{1}]"
    return Elementwise(*own, template=template, bound=source.of.bound).whole(count)


def _index(at: Operation, x: Tensor, indices: Sequence[Tensor | None]) -> Elements:
    def pick(source: Tensor, chosen: dict[int, Tensor]) -> Tensor:
        return at.op(source, [chosen.get(dim) for dim in range(len(indices))])

    return _look_up(at, x, {dim: i for dim, i in enumerate(indices) if i is not None}, pick)


def _along(at: Operation, x: Tensor, dim: int, index: Tensor, **_: Any) -> Elements:
    if not x.dim():
        return _copy(at, x)
    dim %= x.dim()
    return _look_up(at, x, {dim: index}, lambda source, chosen: at.op(source, dim, chosen[dim]))


def _embedding(at: Operation, table: Tensor, index: Tensor, *_: Any) -> Elements:
    return _look_up(at, table, {0: index}, lambda source, chosen: source[chosen[0]])


def _grid_sample(
    at: Operation, grid: Tensor, points: Tensor, mode: int, padding: int, aligns_corners: bool
) -> Elements:
    texels, places = at.read(grid), at.read(points)
    if mode == _BICUBIC or not isinstance(texels.of, Fixed):
        raise NoSlang("only a grid that is the same for all samples is read, and not bicubically")
    (_, channels, *sides), axes = grid.shape, []
    for axis, side in enumerate(reversed(sides)):
        template = f"{'fromCorners' if aligns_corners else 'fromEdges'}({{0}}, {side})"
        if padding == _BORDER:
            template = f"clampToEdge({template}, {side})"
        elif padding == _REFLECTION:
            template = f"reflect({template}, {side}, {0.0 if aligns_corners else 0.5})"
        template = f"no_diff rint({template})" if mode == _NEAREST else template
        along = Elements(places.of, places.positions[..., axis].flatten(1))
        axes.append(at.apply(template, "float", along, hint="xyz"[axis]))
    slots = ", ".join(f"{{{1 + axis}}}" for axis in range(len(sides)))
    name = "bilinear" if len(sides) == 2 else "trilinear"
    template = f"{name}<{str([channels, *sides])[1:-1]}>({{0}}, float{len(sides)}({slots}))"
    results = []
    for number, own in enumerate(texels.positions):
        weights = _as_weights(at, Elements(texels.of, own), str(number))
        for point in zip(*(each.positions[number] for each in axes), strict=True):
            place = (Elements(x.of, position) for x, position in zip(axes, point, strict=True))
            results.append(_call(at, channels, template, "texels", weights, *place))
    return concatenated(results, at.provenance).moved(lambda x: x.view(len(grid), -1, channels).mT)


_LOWERINGS: dict[str, Callable[..., Any]] = {
    **elementwise.LOWERINGS,
    **{name: functools.partial(_reduce, name) for name in (*_FLOAT_FOLDS, *_BOOL_FOLDS)},
    **dict.fromkeys(("flip", "roll", "repeat"), _move),
    **dict.fromkeys(("clone", "_to_copy"), _copy),
    **dict.fromkeys(("gather", "index_select"), _along),
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
    "mm": _product,
    "addmm": _added_product,
    "mean": _mean,
    "max": functools.partial(_extreme, "amax"),
    "min": functools.partial(_extreme, "amin"),
    "cat": _concatenate,
    "constant_pad_nd": _pad,
    **dict.fromkeys(("copy", "fill"), lambda at, _, source, *__: _copy(at, source)),
    "index_put": _put,
    "index": _index,
    "embedding": _embedding,
}


def lowering_of(op: OpOverload) -> Callable[..., Any] | None:
    if op.namespace == "slang_inductor":
        return users.lower
    return _LOWERINGS.get(op.overloadpacket.__name__) if op.namespace == "aten" else None
