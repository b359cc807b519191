"""The program itself. It holds no device, no tensor and no binary."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from slang_inductor.description import Description
from slang_inductor.ir import Kernel
from slang_inductor.program.segments import Segment
from slang_inductor.program.steps import Expression, Python, Step

GraphKind = Literal["inference", "forward", "backward"]


@dataclass(frozen=True)
class Policy:
    """How schedules are chosen and launches watched, both of which happen when it runs."""

    tunes: bool = False
    """Whether a first launch searches for a schedule."""
    deterministic: bool = False
    checks: bool = False
    """Whether every launch is compared with a reference."""
    overlaps: bool = False
    """Whether kernels start early where the device can. That pays in a chain of short ones."""


@dataclass(frozen=True)
class Target:
    """The device that runs some tensors' kernels: how it was described, and how to find it."""

    description: Description
    cuda_index: int | None = None
    """Of those tensors, if they are CUDA's."""
    choice: str | None = None
    """The user's pick among the target's devices."""
    is_torchs: bool = False
    """Whether those tensors are on the slang device, which then runs their kernels."""


@dataclass(frozen=True)
class Origin:
    """The ATen ops, and the lines of the user's code, that something came from."""

    ops: tuple[str, ...]
    lines: tuple[str, ...]
    lineage: tuple[str, ...] = ()
    """Inductor's own list, which has ops that other kernels run. Snapshots of format 1 hold it."""


@dataclass(frozen=True)
class KernelEntry:
    """One kernel. Like layers share it, and each adds an origin."""

    name: str
    """What steps call it. Unlike the kernel's own name, it is unique."""
    kernel: Kernel
    target: int
    hints: tuple[int, ...] = ()
    """Its sizes in the call that was traced. A batch has those of each of its launches."""
    batched: bool = False
    origins: tuple[Origin, ...] = ()


@dataclass(frozen=True)
class Fallback:
    """Why an op is left to ATen."""

    op: str
    reason: str
    origin: Origin


@dataclass(frozen=True)
class Input:
    """A tensor, or with no dtype a number or another object."""

    name: str
    dtype: str | None = None
    device: str | None = None
    shape: tuple[Expression, ...] = ()
    strides: tuple[Expression, ...] = ()


@dataclass(frozen=True)
class Program:
    """One forward, backward or inference graph."""

    kind: GraphKind
    policy: Policy
    targets: tuple[Target, ...]
    inputs: tuple[Input, ...]
    constants: tuple[Input, ...]
    """Whoever loads the program gives these tensors."""
    kernels: tuple[KernelEntry, ...]
    segments: tuple[Segment, ...]
    fallbacks: tuple[Fallback, ...]
    steps: tuple[Step, ...]

    @functools.cached_property
    def foreign_code(self) -> tuple[str, ...]:
        """With any, the program runs only inside the module that Inductor wrote for it."""
        return tuple(_python_in(self.steps))


def _python_in(part: object) -> Iterator[str]:
    if isinstance(part, Python):
        yield part.text
    elif isinstance(part, tuple):
        for each in part:
            yield from _python_in(each)
    elif dataclasses.is_dataclass(part):
        yield from _python_in(tuple(vars(part).values()))
