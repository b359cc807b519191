"""Finds a program's series: runs of launches between which the host computes nothing.

A series becomes one step. Buffers that only its kernels use are then no tensors, but places in one
heap. Its other buffers are made before it and freed after it.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from slang_inductor.program import steps as s
from slang_inductor.program.model import Program

ANY_TENSOR = ""
"""Stands for the memory of a result of ATen, which may be a view of any other tensor."""


class SeriesBuffer(NamedTuple):
    memory: str
    """The name under which its memory was allocated, or passed in."""
    offset: int
    """The byte at which it starts, in a private buffer. Otherwise its place among the tensors."""


class SeriesLaunch(NamedTuple):
    kernel: str
    operands: tuple[SeriesBuffer, ...]
    sizes: tuple[int, ...]
    """Their places among the numbers."""


@dataclass(frozen=True)
class Series:
    """Its step passes tensors, numbers, and the scalars of one member after another."""

    members: tuple[SeriesLaunch, ...]
    private: dict[str, int]
    """For each private buffer, the place of its count of bytes among the numbers."""


class _View(NamedTuple):
    memory: str
    start: int | None
    """Counts elements, unless it depends on sizes."""


def _parts(value: object) -> Iterator[object]:
    yield value
    if isinstance(value, tuple) or dataclasses.is_dataclass(value):
        for each in value if isinstance(value, tuple) else vars(value).values():
            yield from _parts(each)


def _names(value: object) -> set[str]:
    """Some other words come with them."""
    return {part for part in _parts(value) if isinstance(part, str)}


def _view(value: s.Expression, views: dict[str, _View]) -> _View:
    match value:
        case s.Name(name) if name in views:
            return views[name]
        case s.View(buffer, _, _, offset):
            memory, start = _view(buffer, views)
            if start is not None and isinstance(offset, int):
                return _View(memory, start + offset)
            return _View(memory, None)
    return _View(ANY_TENSOR, None)


def _formula(function: str, first: s.Expression, second: s.Expression) -> s.Expression:
    if isinstance(first, int) and isinstance(second, int):
        return first + second if function == "+" else first * second
    return s.Formula(function, (first, second))


def _bytes(buffer: s.Allocate) -> s.Expression:
    assert isinstance(buffer.shape, tuple) and isinstance(buffer.strides, tuple)
    elements: s.Expression = 1
    for size, stride in zip(buffer.shape, buffer.strides, strict=True):
        elements = _formula("+", elements, _formula("*", _formula("+", size, -1), stride))
    return _formula("*", elements, getattr(torch, buffer.dtype).itemsize)


def gather(program: Program, fewest_launches: int) -> tuple[Program, dict[str, Series]]:
    """Training is left as it is: its memory depends on freeing each input at its last use."""
    own = {
        entry.name
        for entry in program.kernels
        if program.targets[entry.target].is_torchs and not entry.batched
    }
    if program.kind != "inference" or not own:
        return program, {}
    assigned = [step.name for step in program.steps if isinstance(step, s.Allocate | s.Assign)]
    given = [each.name for each in program.inputs + program.constants]
    reassigned = {
        name for name, count in collections.Counter(given + assigned).items() if count > 1
    }

    def belongs(step: s.Step) -> bool:
        if isinstance(step, s.Launch):
            return step.kernel in own
        if isinstance(step, s.Allocate | s.Assign) and step.name in reassigned:
            return False
        calls_torch = any(isinstance(part, s.TorchCall) for part in _parts(step))
        is_quiet = isinstance(step, s.Allocate | s.Assign | s.Perform | s.Require | s.Free)
        return is_quiet and not calls_torch

    views = {name: _View(name, None) for name in given}
    for step in program.steps:
        if isinstance(step, s.Allocate):
            views[step.name] = _View(step.name, 0)
        elif isinstance(step, s.Assign):
            views[step.name] = _view(step.value, views)
    views |= dict.fromkeys(reassigned, _View(ANY_TENSOR, None))

    steps, found, stop = list[s.Step](), dict[str, Series](), 0
    for is_series, group in itertools.groupby(program.steps, belongs):
        run = [*group]
        stop += len(run)
        if is_series and sum(isinstance(step, s.Launch) for step in run) >= fewest_launches:
            name = f"slang_series{len(found)}"
            run, found[name] = _joined(name, run, program.steps[stop:], views)
        steps += run
    return dataclasses.replace(program, steps=tuple(steps)), found


def _joined(
    name: str, run: list[s.Step], later: Sequence[s.Step], views: dict[str, _View]
) -> tuple[list[s.Step], Series]:
    launches = [step for step in run if isinstance(step, s.Launch)]
    checks = tuple(step for step in run if isinstance(step, s.Perform | s.Require))
    # A buffer stays a tensor if another step names it, even only to free it.
    public = _names((*later, *checks)) | {n for n, view in views.items() if view.start is None}
    shown = {views[each].memory for each in public & views.keys()}
    private = {
        step.name: step
        for step in run
        if isinstance(step, s.Allocate) and step.device == "slang" and step.name not in shown
    }
    hidden = {each for each, view in views.items() if view.memory in private}
    tensors: dict[str, int] = {}
    numbers: dict[s.Expression, int] = {}

    def operand(buffer: str) -> SeriesBuffer:
        memory, start = views[buffer]
        if buffer in hidden and start is not None:
            return SeriesBuffer(memory, start * getattr(torch, private[memory].dtype).itemsize)
        return SeriesBuffer(memory, tensors.setdefault(buffer, len(tensors)))

    def number(value: s.Expression) -> int:
        return numbers.setdefault(value, len(numbers))

    members = [
        SeriesLaunch(each.kernel, (*map(operand, each.buffers),), (*map(number, each.sizes),))
        for each in launches
    ]
    series = Series((*members,), {each: number(_bytes(step)) for each, step in private.items()})
    kept: list[s.Step] = [
        step
        for step in run
        if not (isinstance(step, s.Launch | s.Free) or getattr(step, "name", None) in hidden)
    ]
    scalars = tuple(scalar for each in launches for scalar in each.scalars)
    kept.append(s.Launch(name, (*tensors,), (*numbers,), scalars))
    frees = (step.names for step in run if isinstance(step, s.Free))
    if freed := tuple(each for names in frees for each in names if each not in hidden):
        kept.append(s.Free(freed))
    return kept, series
