"""What drawn programs are made of.

In a template `a`, `b` and `c` are earlier values, `x` and `y` are arguments, `d` and `e` are
dimensions of `a`, `n` is a small number and `t` a dtype. `<one|other>` is a choice. A template of
several statements has semicolons between them, and there `r0`, `r1`... are its own results.
"""

import torch

VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.narrow({d}, 1, {a}.size({d}) - 1)",
    "{a}[..., {n} % 2 :: 2]",
    "{a}.select({d}, -1)",
    "{a}.unsqueeze({d})",
    "{a}.expand({n} + 1, *{a}.shape)",
    "{a}.flatten({d})",
    "{a}.diagonal(0, {d}, {e})",
    "{a}.unfold({d}, 2, 1)",
    "{a}.view(torch.<int32|int16|int8|uint8>)",
    "{a}.chunk(2, {d})[-1]",
    "F.<dropout|dropout|alpha_dropout>({a}, <0.5, False|0.0, True>)",
]
MAPS = [
    "({a} + {b}).clamp(-8, 8)",
    "({a} * {b} - {n}).clamp(-8, 8)",
    "torch.maximum({a}, {b})",
    "torch.where({a} > {n} - 2, {a}, {b})",
    "{a} <= {b}",
    "{a}.abs() % ({n} + 1)",
    "{a}.div({n} + 1, rounding_mode='floor')",
    "{a}.to(torch.{t})",
    "{a}.<contiguous|clone>()",
    "{a}.flip({d})",
    "{a}.roll({n}, {d})",
    "{a}.tril({n} - 1)",
    "{a}.repeat_interleave(2, {d})",
    "torch.cat([{a}, {b}], {d})",
    "torch.stack([{a}, {b}], {d})",
    "F.pad({a}, ({n}, 1), value=1)",
    "({a} + {a}.size({d}) % 5).clamp(-8, 8)",
    "({a}.float() @ {b}.float().mT).remainder(7)",
]
REDUCTIONS = [
    "{a}.sum({d}, {keep}, dtype=torch.float32).remainder(7)",
    "{a}.sum(dtype=torch.int64) % 7",
    "{a}.amax(({d}, {e}), {keep})",
    "({a} - {a}.amin({d}, True)).clamp(max=8)",
    "{a}.argmax({d}, {keep}) % 8",
    "{a}.any({d}, {keep})",
    "{a}.cumsum({d}, dtype=torch.int64) % 7",
    "{a}.cummax({d}).values",
    "4 * F.avg_pool2d({a}.float()[None], 2, <1|2>, <0|1>, True, <True|False>)",
    "4 * F.adaptive_avg_pool2d(block({a}, 3, <67|130>, 6, 6), 5).flatten(1).sum(1) % 7",
]
INDEXING = [
    "{a}.gather({d}, {b}.long() % {a}.size({d}))",
    "{a}.index_select({d}, {b}.flatten()[:9].long() % {a}.size({d}))",
    "{a}[{b}.flatten()[:5].long() % {a}.size(0) - {a}.size(0)]",
    "{a}.float().scatter_add({d}, {b}.long() % {a}.size({d}), {b}.float()).remainder(7)",
    "{a}.masked_fill({b} > 0, 1)",
    "{a}.select_scatter({b}.to({a}.dtype).select({d}, -1), {d}, 0)",
    "{a}.slice_scatter({b}.to({a}.dtype).narrow({d}, 0, 1), {d}, -1)",
    "{a}.index_put((rows({a}, {b}),), {c}.to({a}.dtype)[0])",
]
# A source is cloned, since eager leaves it undefined when it overlaps its destination.
MUTATIONS = [
    "{a}.copy_({b}.clone())",
    "{a}.add_({b}.clone()).clamp_(-8, 8)",
    "{a}.mul_(-1)",
    "{a}.fill_({n})",
    "{a}.masked_fill_({b}.clone() > 0, 1)",
    "{a}.select({d}, 0).add_(1).clamp_(max=8)",
    "{a}.index_put_((rows({a}, {b}),), {c}.to({a}.dtype)[0].clone())",
    "{a}.index_put_(({a} > 0,), {a}.new_ones(()))",
    "{a}.narrow({d}, 1, {a}.size({d}) - 1).copy_({a}.narrow({d}, 0, {a}.size({d}) - 1).clone())",
    "negate_({a})",
]
# Ops that leave their operand as it is, or seem to.
NEUTRAL = [
    "{a} <*|*|+|-> <0|1|0.0|1.0>",
    "{a} <*|*|+|-> torch.<ones|zeros>_like({a})",
    "{a} / torch.ones_like({a})",
    "{a}.<pow(1)|round()|repeat([1] * {a}.dim())|to({a}.dtype, copy=True)>",
    "F.pad({a}, <(0, 0)|(1, -1)>)",
    "torch.cat(<[{a}]|{a}.split([1, {a}.size({d}) - 1], {d})>, <{d}|{e}>)",
    "torch.cat([{a}, {b}], {d}).split([{a}.size({d}), {b}.size({d})], <{d}|{e}>)[<0|1>]",
    "{a}.transpose({d}, {e}).transpose(<{d}|0>, {e})",
    "{a}.flatten().view(<{a}.shape|{a}.shape[::-1]>)",
]
# Each is what one of Inductor's patterns looks for, or differs from that in one argument.
NEAR_PATTERNS = [
    "torch.full({a}.shape, <1|2|True|0.5>, device={a}.device).cumsum({d}<|, dtype=torch.{t}>) % 7",
    "torch.full_like({a}, <0|1>).scatter({d}, {b}.long().narrow({d}, 0, 1) % {a}.size({d}), 2)",
    "torch.addmm({c}.float().flatten()[0], block({a}, <1|1|6>, 5), block({b}, 5, <1|6>),"
    " beta=<0|0.0|1|2>, alpha=<0|1|1|2>).clamp(-8, 8)",
    "torch.add(block({a}, 20, 3) @ block({b}, 3, 20), block({c}, 20), alpha=<1|2>) % 7",
    "(block({a}, <1|2>, 9, 3) @ block({b}, <1|2>, 3, 9)) % 7",
    "{a}[torch.randperm({a}.size(0), device={a}.device)<|[:{a}.size(0)]>].sum(0) % 7",
    "torch.cat([{a}, {b}], 1); torch.cat([{r0}, {r0}[:, :<1|{n}|-1|9>]], 1)",
    "block({a}, 65, 64); {r0}.<amax|amin>(<0|1>, {keep}) - {r0}.<amax|amin|max>()",
    "{a} <*|/> <2|-2|0|0.5>; ({r0} - {r0}.amax({d}, {keep})).clamp(-8, 8)",
    "({a}.<float|double>() * 2049).<half|float>().<float|bfloat16|double>() % 7",
    "(torch.arange({a}.size(-1), device={a}.device) * <1|-3|1001>)"
    ".to(torch.{t}).to(torch.<int64|float32>).<fmod|remainder>(7) + {a}",
]
# Reads and writes of the same memory, in an order that the compiled graph must keep.
_UPDATE = "<mul_(-1)|fill_({n})|add_(1).clamp_(max=8)|select(0, 0).fill_(5)>"
SEQUENCES = [
    "{x}.copy_({y}<|.clone()|[:]>); {y}." + _UPDATE,
    "{x}.clone(); {x}.copy_({y}); {y}.copy_({r0})",
    "{x}.<select_scatter({y}.to({x}.dtype)[-1], 0, 0)|index_fill(0, rows({x}, {y}), 1)>; {x}."
    + _UPDATE,
    "{a}.index_put_((rows({a}, {b}),), {c}.to({a}.dtype)[0].clone());"
    " {a}.sub_({a}.<flip({d})|roll(1, {d})|transpose({d}, {e}).clone()>).clamp_(-8, 8)",
    "{x}.view(torch.<int32|int16|int8|uint8>); {r0} <% 3|+ 1>; {x}." + _UPDATE,
    "({x} * 2 * {a}).clamp(-8, 8); {x}." + _UPDATE,
    "{a} * 1; torch.cat([{r0}, {b}], {d}); negate_(<{r0}|{r1}>)",
    "F.dropout({a}, <0.5, False|0.0, True>); {r0}." + _UPDATE,
]
# These round, so they come last and their results are compared within a tolerance.
_HEADS = "block({a}, 2, 4, 4, 8); block({b}, 2, 4, 4, 8).flip(1); block({c}, 2, 4, 4, 8)"
ENDINGS = [
    _HEADS + "; ({r0} @ {r1}.<mT|mT|transpose(1, 2).permute(0, 2, 3, 1)|permute(0, 2, 3, 1)>"
    " </ 4.0|* 0.25|* -0.25>).softmax(<-1|-1|3|-2>) @ {r2}",
    _HEADS + "; ({r0}.transpose(1, 2) @ {r1}.permute(0, <2, 3, 1|1, 3, 2>) / 4.0"
    "<| + hiding({r0})>).softmax(<-1|-2>) @ {r2}.transpose(<1|2>, 2)",
    _HEADS + "; torch.add({r0} @ {r1}.mT / 4.0, hiding({r0}), alpha=<1|1|2>).softmax(-1) @ {r2}",
    "({a}.float() <*|/> <0.25|-2.0|0.0|{b}.float()[..., :1]>).softmax({d})",
]


def block(x: torch.Tensor, *shape: int) -> torch.Tensor:
    """Its elements, over and over, in another shape."""
    positions = torch.arange(torch.Size(shape).numel(), device=x.device) % x.numel()
    return x.flatten()[positions].float().view(shape)


def rows(x: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Two different rows of `x`, if it has two, which only the data tell."""
    steps = torch.arange(min(x.size(0), 2), device=x.device)
    return (source.flatten()[:1].long() + steps) % x.size(0)


def hiding(x: torch.Tensor) -> torch.Tensor:
    """A mask to add to scores, which hides the whole first row."""
    return torch.full((4, 4), -torch.inf, device=x.device).triu()


@torch.library.custom_op("conformance::negate", mutates_args=["x"])
def _negate(x: torch.Tensor) -> None:
    x.neg_()


def negate_(x: torch.Tensor) -> torch.Tensor:
    """A write that the compiler cannot see into."""
    _negate(x)
    return x


NAMES = {
    "torch": torch,
    "F": torch.nn.functional,
    **{helper.__name__: helper for helper in (block, rows, hiding, negate_)},
}
