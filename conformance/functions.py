"""Compares the gradients of drawn Slang functions with finite differences.

Those are taken of the same source in float64, on the cpu target. One function in four is compiled.
"""

import random
from collections.abc import Callable, Sequence

import torch

import slang_inductor as si
from conformance.settings import Settings, Verdict, first_line
from conformance.slang_programs import SHAPES, WEIGHTS, draw

_POINTS, _STEP, _TOLERANCE = 48, 1e-6, 2e-3

Tensors = Sequence[torch.Tensor]


def cases(settings: Settings) -> list[str]:
    return [f"function {settings.seed}.{number}" for number in range(settings.programs)]


def _slopes(loss: Callable[..., torch.Tensor], inputs: Tensors, step: float) -> torch.Tensor:
    """One-sided differences, with a row for each point and a column for each component."""
    columns, here = [], loss(*inputs)
    for at, x in enumerate(inputs):
        shape = x.shape if at == len(inputs) - 1 else x.shape[1:]
        for move in torch.eye(shape.numel(), dtype=x.dtype).view(-1, *shape):
            moved = [*inputs[:at], x + step * move, *inputs[at + 1 :]]
            columns.append((loss(*moved) - here) / step)
    return torch.stack(columns, 1)


def judge(case: str, settings: Settings) -> Verdict:
    program, generator = (
        draw(case),
        torch.Generator().manual_seed(random.Random(case).randrange(99)),
    )
    shapes = [*((_POINTS, *shape) for shape in SHAPES.values()), (WEIGHTS,)]
    inputs = [torch.rand(shape, generator=generator) * 2 - 1 for shape in shapes]
    counts = torch.arange(_POINTS, dtype=torch.int32) % 4
    wide = [each.double() for each in inputs]
    try:
        exact = si.load_source(program.source, defines={"REAL": "double"}, target="cpu").f
        values = exact(*wide, counts)
    except si.SlangError as error:
        return Verdict("raised", f"In float64: {first_line(error)}\n{program.source}")
    cotangent = torch.rand(values.shape, generator=generator) + 0.5

    def loss(*arguments: torch.Tensor) -> torch.Tensor:
        return (exact(*arguments, counts) * cotangent).view(_POINTS, -1).sum(1)

    # A point counts if it is well away from kinks, jumps and steep places.
    expected = (_slopes(loss, wide, _STEP) + _slopes(loss, wide, -_STEP)) / 2
    allowed = _TOLERANCE * (1 + expected.abs().amax(1, keepdim=True))
    others = torch.stack([_slopes(loss, wide, step) for step in (10 * _STEP, -10 * _STEP)])
    smooth = ((others - expected).abs() < allowed / 4).all(0).all(1)
    if smooth.sum() < _POINTS // 4:
        return Verdict("skipped", "too few of its points are smooth")

    kept = [each[smooth] for each in (*inputs[:-1], counts, cotangent)]
    *points, counts, cotangent = (each.to(settings.device) for each in kept)
    leaves = [each.requires_grad_() for each in (*points, inputs[-1].to(settings.device))]
    before = si.counters()["launches"]
    try:
        module = si.load_source(program.source, defines={"REAL": "float"}, target=settings.target)
        function = lambda *arguments: module.f(*arguments, counts)  # noqa: E731
        if random.Random(case).random() < 0.25:
            torch.compiler.reset()
            options = {"target": settings.target}
            function = torch.compile(function, backend="slang", fullgraph=True, options=options)
        *own, shared = torch.autograd.grad(function(*leaves), leaves, cotangent)
    except Exception as error:
        return Verdict("raised", f"{first_line(error)}\n{program.source}")

    expected, allowed = expected[smooth], allowed[smooth]
    actual = torch.cat([each.cpu().reshape(len(expected), -1) for each in own], 1)
    errors = [
        (actual - expected[:, :-WEIGHTS]).abs() / allowed,
        (shared.cpu() - expected[:, -WEIGHTS:].sum(0)).abs() / allowed.norm(),
    ]
    if not all((each < 1).all() for each in errors):
        worst = max(float(each.nan_to_num(torch.inf).max()) for each in errors)
        return Verdict("wrong", f"off by {worst:.3g} times the tolerance\n{program.source}")
    launched = si.counters()["launches"] > before
    return Verdict("kernel" if launched else "fallback", launched=launched)
