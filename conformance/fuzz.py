"""Runs drawn programs, and shrinks those that fail."""

import dataclasses
import re
from collections.abc import Callable, Iterator

import torch

import slang_inductor as si
from conformance.programs import Program, draw
from conformance.settings import Settings, Verdict, first_line


def cases(settings: Settings) -> list[str]:
    return [f"program {settings.seed}.{number}" for number in range(settings.programs)]


def _try(program: Program, settings: Settings, backend: str = "slang") -> Verdict:
    torch.compiler.reset()
    options = {"target": settings.target} if backend == "slang" else None
    function, before = program.function(), si.counters()["launches"]
    compiled = torch.compile(
        function, backend=backend, dynamic=len(program.calls) > 1, fullgraph=True, options=options
    )
    for sizes in program.calls:
        theirs, ours = (program.arguments(sizes, settings.device) for _ in range(2))
        try:
            expected = [*function(*theirs), *theirs]
        except Exception as error:
            return Verdict("skipped", f"eager raises {first_line(error)}")
        try:
            actual = [*compiled(*ours), *ours]
        except Exception as error:
            return Verdict("raised", first_line(error))
        try:
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        except AssertionError as difference:
            return Verdict("wrong", first_line(difference))
    launched = si.counters()["launches"] > before
    return Verdict("kernel" if launched else "fallback", launched=launched)


def _smaller(program: Program) -> Iterator[Program]:
    replace = dataclasses.replace
    if len(program.results) > 1:
        yield from (replace(program, results=(name,)) for name in program.results)
    if len(program.calls) > 1:
        yield from (replace(program, calls=(sizes,)) for sizes in program.calls)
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
    program = draw(case)
    verdict = _try(program, settings)
    if verdict.outcome not in ("wrong", "raised"):
        return verdict
    program = shrink(program, lambda each: _try(each, settings).outcome == verdict.outcome)
    shown = f"{_try(program, settings).detail}\n{program.source}{program.inputs} {program.calls}"
    # With no code generator at all, what is left is Dynamo and AOTAutograd.
    if _try(program, settings, "aot_eager_decomp_partition").outcome == verdict.outcome:
        return Verdict("excepted", f"PyTorch's tracing has this fault without us. {shown}")
    return Verdict(verdict.outcome, shown)
