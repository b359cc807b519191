"""A run's results as Markdown that also reads well in a terminal."""

import textwrap
from collections.abc import Callable, Iterator

import torch

from bench.harness.results import COPY_CASE, Results, passed
from bench.harness.settings import OURS

_WIDTH = 110
_FAILURES_SHOWN = 8

# A heading, and the cell for a case.
_Column = tuple[str, Callable[[str], str]]


def render(results: Results) -> str:
    parts = [_failures(results), _preamble(results), _table(results), _summary(results)]
    return "\n" + "\n\n".join(filter(None, parts))


def _failures(results: Results) -> str:
    rows = {**results.cases, COPY_CASE: {"eager": results.copy}}
    lines = [
        f"- FAILED {case}, {compiler}: {figures['failure']}"
        for case, row in rows.items()
        for compiler, figures in row.items()
        if "failure" in figures
    ]
    if len(lines) > _FAILURES_SHOWN:
        lines[_FAILURES_SHOWN:] = [f"- and {len(lines) - _FAILURES_SHOWN} more, in the JSON"]
    return "\n".join(lines)


def _preamble(results: Results) -> str:
    settings = results.settings
    text = (
        f"{results.device_name}, torch {torch.__version__}, mode {settings.mode}"
        f"{', small sizes' if settings.small else ''}. {results.method}"
    )
    if bandwidth := results.copy_bandwidth():
        text += f" A copy moves {bandwidth / 1e9:.0f} GB/s."
    text += f" The run took {results.elapsed_seconds():.0f} s; every figure is in {results.path}."
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False)


def _columns(results: Results) -> Iterator[_Column]:
    suite, compilers = results.settings.suite, results.settings.compilers
    compiled = [compiler for compiler in compilers if compiler != "eager"]
    initials = "/".join(compiler[0].upper() for compiler in compiled)
    unit, per_second, time_format = ("ms", 1e3, ".2f") if suite == "models" else ("µs", 1e6, ".1f")

    def time(compiler: str) -> _Column:
        def cell(case: str) -> str:
            figures = results.cases[case][compiler]
            if passed(figures):
                return format(figures["seconds"] * per_second, time_format)
            return "FAILED" if "failure" in figures else "not run"

        return f"{compiler} {unit}", cell

    def both(heading: str, spec: str, value: Callable[[str, str], float | None]) -> _Column:
        return f"{heading} {initials}", lambda case: "/".join(
            _format(value(case, compiler), spec) for compiler in compiled
        )

    def figure(name: str, scale: float = 1) -> Callable[[str, str], float | None]:
        return lambda case, compiler: _scaled(results.cases[case][compiler].get(name), scale)

    def percent_of_copy(case: str, compiler: str) -> float | None:
        return _scaled(results.bandwidth_share(case, compiler), 100)

    def generated_kernels(case: str, compiler: str) -> float | None:
        maker = "slang" if compiler in OURS else "triton"
        return results.cases[case][compiler].get(f"{maker}_kernels")

    yield "case", str
    yield from map(time, compilers)
    for ours in OURS if "inductor" in compilers else ():
        if ours in compilers:
            yield f"{ours} speed", lambda case, ours=ours: _format(results.speed(case, ours), ".2f")
    if not compiled:
        return
    if suite == "kernels":
        yield both("%", ".0f", percent_of_copy)
        yield both("error", ".0e", figure("error"))
        return
    if suite == "models":
        yield both("first s", ".0f", figure("first_call_seconds"))
        yield both("GB", ".2f", figure("peak_bytes", 1e-9))
        if "vulkan" in compilers:
            yield "heap/live", lambda case: _format(figure("heap_over_live")(case, "vulkan"), ".3f")
    yield both("kernels", ".0f", generated_kernels)


def _table(results: Results) -> str:
    columns = [[heading, *map(cell, results.cases)] for heading, cell in _columns(results)]
    padded = []
    for index, cells in enumerate(columns):
        width = max(map(len, cells))
        heading, *body = (cell.rjust(width) if index else cell.ljust(width) for cell in cells)
        padded.append([heading, "-" * (width - 1) + (":" if index else "-"), *body])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))


def _summary(results: Results) -> str:
    return "\n".join(
        f"- speed of {pair}, {speed['cases']} of {len(results.cases)} cases: "
        f"geometric mean {speed['geometric_mean']:.3f}, "
        f"minimum {speed['minimum']:.2f} ({speed['slowest_case']}); "
        f"first calls take {speed['first_calls']:.2f} of the time"
        for pair, speed in results.summary().items()
    )


def _scaled(value: float | None, scale: float) -> float | None:
    return None if value is None else value * scale


def _format(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
