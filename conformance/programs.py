"""Draws programs of views, mutations, broadcasts, casts, reductions and indexing.

Every value is a small whole number, which each dtype holds exactly and which sums to the same in
any order. So a result must equal eager's to the bit, and no tolerance can hide a fault.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_DTYPES = ["float32"] * 3 + ["float16", "bfloat16", "float64", "int64", "int32", "int8", "bool"]
_SIDES = [2, 3, 4, 5, 7, 8, 16, 33, 130]
_LARGEST = 200_000  # elements

# `a` and `b` are earlier values, `d` and `e` dimensions of `a`, `n` a small number and `t` a dtype.
_VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.narrow({d}, 1, {a}.size({d}) - 1)",
    "{a}[..., {n} % 2 :: 2]",
    "{a}.select({d}, -1)",
    "{a}.unsqueeze({d})",
    "{a}.expand({n} + 1, *{a}.shape)",
    "{a}.flatten({d})",
    "{a}.diagonal(0, {d}, {e})",
    "{a}.unfold({d}, 2, 1)",
]
_MAPS = [
    "({a} + {b}).clamp(-8, 8)",
    "({a} * {b} - {n}).clamp(-8, 8)",
    "torch.maximum({a}, {b})",
    "torch.where({a} > {n} - 2, {a}, {b})",
    "{a} <= {b}",
    "{a}.abs() % ({n} + 1)",
    "{a}.div({n} + 1, rounding_mode='floor')",
    "{a}.to(torch.{t})",
    "{a}.contiguous()",
    "{a}.flip({d})",
    "{a}.roll({n}, {d})",
    "{a}.tril({n} - 1)",
    "{a}.repeat_interleave(2, {d})",
    "torch.cat([{a}, {b}], {d})",
    "torch.stack([{a}, {b}], {d})",
    "torch.nn.functional.pad({a}, ({n}, 1), value=1)",
    "({a} + {a}.size({d}) % 5).clamp(-8, 8)",
    "({a}.float() @ {b}.float().mT).remainder(7)",
]
_REDUCTIONS = [
    "{a}.sum({d}, {keep}, dtype=torch.float32).remainder(7)",
    "{a}.sum(dtype=torch.int64) % 7",
    "{a}.amax(({d}, {e}), {keep})",
    "({a} - {a}.amin({d}, True)).clamp(max=8)",
    "{a}.argmax({d}, {keep}) % 8",
    "{a}.any({d}, {keep})",
    "{a}.cumsum({d}, dtype=torch.int64) % 7",
    "{a}.cummax({d}).values",
]
_INDEXING = [
    "{a}.gather({d}, {b}.long() % {a}.size({d}))",
    "{a}.index_select({d}, {b}.flatten()[:9].long() % {a}.size({d}))",
    "{a}[{b}.flatten()[:5].long() % {a}.size(0) - {a}.size(0)]",
    "{a}.float().scatter_add({d}, {b}.long() % {a}.size({d}), {b}.float()).remainder(7)",
    "{a}.masked_fill({b} > 0, 1)",
]
# A source is cloned, since eager leaves it undefined when it overlaps its destination.
_MUTATIONS = [
    "{a}.copy_({b}.clone())",
    "{a}.add_({b}.clone()).clamp_(-8, 8)",
    "{a}.mul_(-1)",
    "{a}.masked_fill_({b}.clone() > 0, 1)",
    "{a}.select({d}, 0).add_(1).clamp_(max=8)",
]
_KINDS = [_VIEWS, _VIEWS, _MAPS, _MAPS, _MAPS, _REDUCTIONS, _REDUCTIONS, _INDEXING, _MUTATIONS]


@dataclass(frozen=True)
class Input:
    dtype: str
    axes: tuple[int, ...]
    """For each dimension, which of the call's sizes it has. With -1 it has one element."""
    reversed: bool
    offset: int

    def make(self, sizes: tuple[int, ...], device: str) -> torch.Tensor:
        shape = [(*sizes, 1)[axis] for axis in self.axes][:: -1 if self.reversed else 1]
        memory = torch.randint(-3, 4, (torch.Size(shape).numel() + self.offset,))
        tensor = memory.to(device, getattr(torch, self.dtype))[self.offset :].view(shape)
        return tensor.permute(*range(len(shape))[::-1]) if self.reversed and shape else tensor


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    calls: tuple[tuple[int, ...], ...]
    """The sizes of each. With several, shapes are dynamic."""
    statements: tuple[tuple[str, str], ...] = ()
    results: tuple[str, ...] = ()

    @property
    def source(self) -> str:
        parameters = ", ".join(f"x{at}" for at in range(len(self.inputs)))
        body = "".join(f"    {name} = {value}\n" for name, value in self.statements)
        return f"def program({parameters}):\n{body}    return [{', '.join(self.results)}]\n"

    def function(self) -> Callable[..., list[torch.Tensor]]:
        names: dict[str, Any] = {"torch": torch, "__name__": __name__}
        exec(self.source, names)
        return names["program"]

    def arguments(self, sizes: tuple[int, ...], device: str) -> list[torch.Tensor]:
        torch.manual_seed(0)
        return [each.make(sizes, device) for each in self.inputs]


def draw(seed: str) -> Program:
    """A drawn statement is kept if eager accepts it at the sizes of every call."""
    chance = random.Random(seed)
    calls = [tuple(chance.sample(_SIDES, 3)) for _ in range(chance.choice([1, 1, 3]))]
    inputs = [
        Input(
            chance.choice(_DTYPES),
            tuple(chance.choice([axis] * 4 + [-1]) for axis in range(3))[
                chance.choice([0, 0, 1, 2]) :
            ],
            reversed=chance.random() < 0.3,
            offset=chance.choice([0, 0, 1]),
        )
        for _ in range(chance.randint(1, 3))
    ]
    start = Program(tuple(inputs), tuple(calls))
    names = [f"x{at}" for at in range(len(inputs))]
    scopes = [dict(zip(names, start.arguments(sizes, "cpu"), strict=True)) for sizes in calls]
    statements, length = [], chance.randint(3, 12)
    for _ in range(20 * length):
        a = chance.choice(names[-2:] + names)
        d, e = (chance.randrange(max(scopes[0][a].dim(), 1)) for _ in "de")
        value = chance.choice(chance.choice(_KINDS)).format(
            a=a,
            b=chance.choice(names),
            d=d,
            e=e,
            n=chance.randrange(4),
            t=chance.choice(_DTYPES),
            keep=chance.random() < 0.6,
        )
        if len(statements) < length and (found := _evaluate(value, scopes)):
            names.append(f"v{len(statements)}")
            statements.append((names[-1], value))
            for scope, tensor in zip(scopes, found, strict=True):
                scope[names[-1]] = tensor
    results = dict.fromkeys([names[-1], *chance.choices(names[len(inputs) :] or names, k=3)])
    return Program(start.inputs, start.calls, tuple(statements), tuple(results))


def _evaluate(value: str, scopes: list[dict[str, torch.Tensor]]) -> list[torch.Tensor]:
    try:
        # A first pass on meta tensors finds sizes, and refuses what would not fit in memory.
        for scope in scopes:
            shapes = {name: torch.empty_like(x, device="meta") for name, x in scope.items()}
            if not 0 < eval(value, {"torch": torch}, shapes).numel() <= _LARGEST:
                return []
        found = [eval(value, {"torch": torch}, scope) for scope in scopes]
    except (RuntimeError, IndexError, TypeError, ValueError):
        return []
    mutates = "_(" in value
    return [] if mutates and any(map(_may_overlap, found)) else found


def _may_overlap(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
