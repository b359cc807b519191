"""Programs that Inductor's own passes and lowerings get wrong, each beside eager and Inductor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import slang_inductor as si
from conformance import comparison
from conformance.settings import Settings, Verdict, first_line
from conformance.statements import negate_

Maker = Callable[[str], Tensor]


@dataclass(frozen=True)
class Fault:
    function: Callable[..., Any]
    makers: tuple[Maker, ...]
    rounding: float

    def observe(self, function: Callable[..., Any], device: str) -> dict[str, Any]:
        torch.manual_seed(0)
        return comparison.observe(function, [make(device) for make in self.makers])


FAULTS: dict[str, Fault] = {}


def fault(name: str, *makers: Maker, rounding: float = 0) -> Callable[[Callable[..., Any]], None]:
    return lambda function: FAULTS.update({name: Fault(function, makers, rounding)})


def whole(*shape: int, dtype: torch.dtype = torch.float32, trains: bool = False) -> Maker:
    return lambda device: torch.randint(-4, 5, shape).to(device, dtype).requires_grad_(trains)


def given(*numbers: float) -> Maker:
    return lambda device: torch.tensor(numbers, device=device)


def heads(length: int = 4) -> Maker:
    return lambda device: torch.randn(2, 4, length, 8).to(device)


# Writes that move past reads.


@fault("A swap through `clone`", whole(6, 40), whole(6, 40))
def _(x, y):
    held = x.clone()
    x.copy_(y)
    y.copy_(held)


@fault("A copy of an argument that is then updated", whole(9, 21), whole(9, 21))
def _(backup, live):
    backup[:] = live[:]
    return live.mul_(3).sum()


@fault("A scatter into an argument that is then reset", whole(4, 11), whole(11))
def _(table, row):
    patched = table.select_scatter(row, 0, 1)
    table.zero_()
    return patched


@fault("An indexed write, then a permuted read", whole(500, 90), given(7, 300), whole(2, 90))
def _(x, rows, new):
    x[rows.long()] = new
    return x.add_(x.flip(0)).sum(1)


@fault("An index that is computed from the tensor it writes", whole(90000, dtype=torch.int64))
def _(x):
    x[(x[0] + torch.arange(len(x), device=x.device)) % len(x)] = torch.arange(len(x)).to(x)


@fault("A read through a dtype view, then a write", whole(6, 10, dtype=torch.int32))
def _(x):
    halves = (x.view(torch.int16) | 8).sub_(2)
    x[2:4] = 99
    return halves.view(torch.int32)


@fault("A shift of a tensor within itself", whole(70000))
def _(x):
    # These copies come from ATen.
    y = x[None].kthvalue(1, 0).values + torch.arange(len(x), device=x.device)
    y = y[None].kthvalue(1, 0).values
    y[1:] = y[:-1].clone()
    return y


@fault("A read through a view, then a masked write", whole(8, 8), whole(8, 8))
def _(x, y):
    product = x @ y
    before = product.t() * 2
    product[product > 0] = 0
    return before + product


@fault("A custom op's write to a piece of an earlier `cat`", whole(5, 8), whole(8, 8))
def _(x, y):
    piece = x * 2
    joined = torch.cat([piece, x @ y])
    return joined, negate_(piece) + 1


@fault("A custom op's write to a row of an offset argument", lambda d: whole(4, 6)(d)[1:])
def _(x):
    negate_(x[0].fill_(5))


@fault(
    "A gradient that depends on an argument that is then updated", whole(9), whole(9, trains=True)
)
def _(average, weight):
    scaled = (average * 2) * weight
    average.add_(1)
    return scaled


@fault("Two updated arguments, of which one has a gradient", whole(7, trains=True), whole(7))
def _(hidden, counts):
    hidden.mul_(2)
    return hidden + 1, counts.fill_(3)


@fault("A `chunk` of an updated argument that has a gradient", whole(6, 5, trains=True))
def _(x):
    return x.mul_(2).chunk(2)[1]


# Rewrites that are not identities.


@fault("Attention with a softmax over the queries", heads(5), heads(9), heads(9), rounding=1e-3)
def _(q, k, v):
    return (q @ k.mT / 3.0).softmax(-2) @ v


@fault("Attention with its keys in another order", heads(), heads(), heads(), rounding=1e-3)
def _(q, k, v):
    return (q @ k.transpose(1, 2).permute(0, 2, 3, 1) / 3.0).softmax(-1) @ v


@fault("Attention with a row of `-inf`", heads(), heads(), heads(), whole(4, 4), rounding=1e-3)
def _(q, k, v, bias):
    mask = bias + torch.full_like(bias, -math.inf).triu()
    return (q @ k.mT / 3.0 + mask).softmax(-1) @ v


@fault("`cumsum` of a constant, with a dtype", whole(4, 7))
def _(x):
    return torch.full(x.shape, 3, device=x.device).cumsum(1, dtype=torch.float32), x * 2


@fault("`x * 0` of NaN and infinities", given(math.nan, math.inf, -2))
def _(x):
    return x * 0


@fault("`x * ones` as a result", whole(3, 5))
def _(x):
    return x * torch.ones_like(x)


@fault("A write through an idle dropout", whole(5, 12), whole(12))
def _(x, extra):
    F.dropout(x, 0.1, training=False).sub_(extra)
    return x * 3


@fault("`addmm` of one row, with `beta=0.0`", given(*[math.nan] * 4), whole(1, 3), whole(3, 4))
def _(ignored, row, weight):
    return torch.addmm(ignored, row, weight, beta=0.0) + 1


@fault("`add` of a product, with an `alpha`", whole(20, 30), whole(30, 20), whole(20, 20))
def _(x, y, bias):
    return torch.add(x @ y, bias, alpha=3)


@fault("Indexing by a whole `randperm`", whole(10, 6))
def _(x):
    return x[torch.randperm(len(x), device=x.device)].sum(0)


@fault("`rand` in bfloat16, which is never 1", whole(100000, dtype=torch.bfloat16))
def _(x):
    return (torch.rand_like(x) == 1).sum()


@fault("A product of two `arange`s, modulo their length", whole(4, 4))
def _(x):
    steps = torch.arange(len(x), device=x.device)
    return x + (steps[:, None] * steps + 2) % len(x)


@fault("`arange` through bool and int8", whole(300))
def _(x):
    steps = torch.arange(len(x), device=x.device)
    return x + steps.bool().long() + steps.to(torch.int8).long()


@fault("A constant that is rounded to float16 and back", whole(9))
def _(x):
    return (torch.full_like(x, 2049).half().float() % 7)[::2]


@fault("`tanh` of a `cat` of two dtypes", whole(9, dtype=torch.bfloat16), whole(9), rounding=1e-5)
def _(x, y):
    return torch.tanh(torch.cat([x, y]))


# Lowerings.


@fault("The gradient of a result with overlapping windows", whole(9, 2, trains=True))
def _(x):
    return (x * 2).unfold(0, 3, 1)


@fault("`avg_pool2d`'s gradient under `ceil_mode`", whole(2, 6, 10, trains=True), rounding=1e-6)
def _(x):
    return F.avg_pool2d(x, 3, 2, ceil_mode=True)


@fault("A view of a buffer whose strides are padded", whole(3, 75, 6, 6))
def _(x):
    return F.adaptive_avg_pool2d(x + 5, 5).flatten(1).sum(1)


@fault("A dtype view of bools", whole(3, 200))
def _(x):
    return (x > 0).view(torch.uint8)


@fault(
    "An argument with the negative bit",
    lambda d: whole(4, 6, dtype=torch.cfloat)(d).mul(1j).conj().imag,
)
def _(x):
    return x.add_(1) * 2


@fault("Two results that are one tensor and its `unfold`", whole(30))
def _(x):
    doubled = x * 2
    return doubled, doubled.unfold(0, 3, 1)


@fault("A row of one result, and a `cat` of it", whole(4, 6), whole(4, 6))
def _(x, y):
    doubled = x * 2
    joined = torch.cat([doubled, y @ y.t() @ y])
    return joined, doubled[1]


@fault("`index_fill` of a transposed tensor", lambda d: whole(4, 6)(d).t(), given(1, 3))
def _(x, rows):
    return x.index_fill(0, rows.long(), 7)


@fault("A narrower view of one updated column", lambda d: whole(9, 4, 1, dtype=torch.int32)(d)[1:])
def _(x):
    return x.mul_(-1).view(torch.int16)


@fault("The least of three negated integers", given(5, -7, 2))
def _(x):
    negated = x.int() * -1
    return negated - negated.amin()


def cases(settings: Settings) -> list[str]:
    return [*FAULTS]


def _try(case: Fault, device: str, **how: Any) -> tuple[str, str]:
    torch.compiler.reset()
    expected = case.observe(case.function, device)
    try:
        actual = case.observe(torch.compile(case.function, fullgraph=True, **how), device)
    except Exception as error:
        return "raised", first_line(error)
    found = comparison.difference(actual, expected, case.rounding)
    return ("wrong", found) if found else ("right", "")


def judge(case: str, settings: Settings) -> Verdict:
    theirs, _ = _try(FAULTS[case], settings.device, backend="inductor")
    before, options = si.counters()["launches"], {"target": settings.target}
    ours, detail = _try(FAULTS[case], settings.device, backend="slang", options=options)
    launched = si.counters()["launches"] > before
    outcome = ours if ours != "right" else "kernel" if launched else "fallback"
    return Verdict(outcome, detail, launched, inductors=theirs)
