"""Runs drawn programs, and shrinks those that fail."""

import dataclasses
import re
from collections.abc import Callable, Iterator

import torch

import slang_inductor as si
from conformance import uncorrected
from conformance.comparison import difference, observe, writable
from conformance.programs import Defined, Hidden, Program, draw
from conformance.settings import Settings, Verdict, first_line

_SOFTMAX_ROUNDING = 1e-3
_HIDES = "fused attention drops a masked score, where eager adds -inf to its NaN or infinity"


def cases(settings: Settings) -> list[str]:
    return [f"program {settings.seed}.{number}" for number in range(settings.programs)]


def _try(program: Program, settings: Settings, backend: str = "slang") -> Verdict:
    torch.compiler.reset()
    options = {"target": settings.target} if backend == "slang" else None
    function, before = program.function(), si.counters()["launches"]
    compiled = torch.compile(
        function, backend=backend, dynamic=len(program.calls) > 1, fullgraph=True, options=options
    )
    rounding, hides = _SOFTMAX_ROUNDING if program.rounds else 0, False
    for sizes in program.calls:
        try:
            with Defined():  # Shrinking can make a program undefined.
                function(*writable(program.leaves(sizes, "cpu")))
            expected = observe(function, program.leaves(sizes, settings.device))
        except Exception as error:
            return Verdict("skipped", f"eager raises {first_line(error)}")
        try:
            actual = observe(compiled, program.leaves(sizes, settings.device))
        except Exception as error:
            return Verdict("raised", first_line(error))
        if found := difference(actual, expected, rounding):
            with Hidden():
                masked = observe(function, program.leaves(sizes, settings.device))
            if difference(actual, masked, rounding):
                return Verdict("wrong", found)
            hides = True
    if hides:
        return Verdict("excepted", _HIDES)
    launched = si.counters()["launches"] > before
    return Verdict("kernel" if launched else "fallback", launched=launched)


def _smaller(program: Program) -> Iterator[Program]:
    replace = dataclasses.replace
    if len(program.results) > 1:
        yield from (replace(program, results=(name,)) for name in program.results)
    if len(program.calls) > 1:
        yield from (replace(program, calls=(sizes,)) for sizes in program.calls)
    if program.trains:
        yield replace(program, trains=False)
    for at, (name, value) in reversed([*enumerate(program.statements)]):
        # Its first operand stands in for it.
        [operand, *_] = re.findall(r"\b[xv]\d+\b", value)
        others = program.statements[:at] + program.statements[at + 1 :]
        yield replace(
            program,
            statements=tuple((own, re.sub(rf"\b{name}\b", operand, text)) for own, text in others),
            results=tuple(operand if each == name else each for each in program.results),
        )


def shrink(program: Program, fails: Callable[[Program], bool]) -> Program:
    while smaller := next(filter(fails, _smaller(program)), None):
        program = smaller
    return program


def judge(case: str, settings: Settings) -> Verdict:
    if settings.uncorrected:
        uncorrected.switch_off()
    program = draw(case)
    verdict = _try(program, settings)
    if verdict.outcome not in ("wrong", "raised"):
        return verdict
    program = shrink(program, lambda each: _try(each, settings).outcome == verdict.outcome)
    given = dataclasses.replace(program, statements=(), results=())
    shown = f"{_try(program, settings).detail}\n{program.source}{given}"
    # With no code generator at all, what is left is Dynamo and AOTAutograd.
    tracings = ("aot_eager_decomp_partition", "aot_eager")
    if any(_try(program, settings, each).outcome == verdict.outcome for each in tracings):
        return Verdict("excepted", f"PyTorch's tracing has this fault without us. {shown}")
    return Verdict(verdict.outcome, shown)
