"""What a run is asked to do. Workers read this before they import torch, so it must not."""

import re
from dataclasses import dataclass
from typing import Any, Protocol

# "slang" is the target of the tensors' own device, and "vulkan" is Slang's vulkan target.
COMPILERS = ("eager", "inductor", "slang", "vulkan")
OURS = COMPILERS[2:]

# What is known of one case under one compiler, as it goes into the JSON. A "failure" entry says
# why the case does not count.
Figures = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    suite: str
    filter: str
    compilers: tuple[str, ...]
    resident_weights: bool
    device: str
    mode: str
    small: bool
    jobs: int
    timeout_seconds: float
    # None leaves Inductor its default of one for each core.
    inductor_compile_threads: int | None

    def selects(self, case: str) -> bool:
        return re.search(self.filter, case) is not None

    def profiler_sees(self, compiler: str) -> bool:
        return self.device == "cuda" and compiler != "vulkan"


@dataclass(frozen=True)
class Task:
    """One compilation. It has two cases when its forward and backward are timed apart."""

    workload: str
    compiler: str
    cases: tuple[str, ...]


class Trial(Protocol):
    """A task in its worker. Both steps return figures by case."""

    def prepare(self) -> dict[str, Figures]:
        """Compiles and checks, while other workers do the same."""

    def measure(self) -> dict[str, Figures]:
        """Times, while every other worker is idle."""


class Suite(Protocol):
    """The modules `kernels`, `models`, `optimizer` and `host`."""

    PROCESS_PER_TASK: bool

    def cases(self, settings: Settings) -> list[str]:
        """The selected cases, in the table's order."""

    def tasks(self, settings: Settings) -> list[Task]:
        """In the order in which they should start."""

    def method(self, settings: Settings) -> str:
        """What a reader of the table must know."""

    def Trial(self, task: Task, settings: Settings) -> Trial: ...
