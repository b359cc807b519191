"""What a run was asked for, and what it finds."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

# From the best to the worst. A case has the worst outcome of its samples.
OUTCOMES = {
    "skipped": "not compared",
    "fallback": "matched through ATen, or with no work to do",
    "kernel": "matched through our kernels",
    "excepted": "differed, for a listed reason",
    "raised": "raised",
    "crashed": "crashed or hung",
    "wrong": "wrong",
}

# Ops whose samples differ in the code that they need, so that a few prove little. Each family has
# a pattern for its ops' names.
FAMILIES = {
    "pooling": r"pool",
    "padding": r"pad",
    "convolution": r"\.conv",
    "attention": r"attention",
    "indexing": r"(?<!unravel_)index|getitem|gather|scatter|^take|^put$|embedding(_bag)?$",
    "addmm": r"^(b?addb?mm|addmv|addr)\b",
}


@dataclass(frozen=True)
class Settings:
    suite: str
    target: str
    device: str
    samples: int
    programs: int
    seed: int
    timeout_seconds: float
    log: Path
    families: tuple[str, ...] = ()
    dynamic: bool = False
    uncorrected: bool = False
    schedules_of: Path | None = None

    @property
    def module(self) -> ModuleType:
        """It has `cases(settings)` and `judge(case, settings)`."""
        return importlib.import_module(f"conformance.{self.suite}")


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str = ""
    launched: bool = False
    inductor_generates: bool | None = None
    """Whether Inductor makes a kernel, where that was asked. Both are of the forward alone."""
    inductors: str = ""
    """Whether Inductor's own result is right or wrong, or it raised, where it was run."""


def first_line(error: BaseException) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:3])}"[:400]
