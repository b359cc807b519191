"""Launches a series: all its dispatches are recorded once, and a call fills their table."""

import collections
import itertools
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from slang_inductor.codegen.generate import Dispatch, ScheduledKernel
from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.planning import heap
from slang_inductor.planning.barriers import place_barriers
from slang_inductor.runtime.direct.launcher import Launcher
from slang_inductor.runtime.observer import observers
from slang_inductor.runtime.planned.memory import rounded
from slang_inductor.runtime.planned.table import Table, folded_grid
from slang_inductor.runtime.streamed.device import StreamedDevice
from slang_inductor.runtime.streamed.series import ANY_TENSOR, Series, SeriesBuffer
from slang_inductor.runtime.streamed.stream import Command

# Changing sizes are rounded to this many in an octave, so that one plan serves many.
_SIZES_IN_AN_OCTAVE = 4
_REMEMBERED_PLANS = 16
_ZERO = -1  # The base that `Table.fill` appends.


class _Use(NamedTuple):
    """Like layers launch a kernel alike, so its schedule and grids are found once for all."""

    launcher: Launcher
    sizes: tuple[int, ...]
    misaligned: frozenset[str]


class _Step(NamedTuple):
    """One dispatch. Its buffers and sizes go by the kernel's names for them."""

    pipeline: Any
    dispatch: Dispatch
    operands: dict[str, SeriesBuffer]
    sizes: dict[str, int]
    scalars: dict[str, int]
    grid: int
    """This and its sizes are places among the call's numbers."""


class _Plan(NamedTuple):
    """The bases of the table's words are the call's numbers, its tensors, and the heap's chunks."""

    chunks: tuple[int, ...]
    table: Table
    commands: list[Command]
    work: int
    schedules: list[ScheduledKernel]
    """It is known by their `id`."""


class Replay:
    def __init__(
        self,
        series: Series,
        launchers: Mapping[str, Launcher],
        device: StreamedDevice,
        remembered_sizes: int = 1,
    ) -> None:
        self._series, self._device, self._remembered_sizes = series, device, remembered_sizes
        self._launchers = [launchers[member.kernel] for member in series.members]
        self._policy = self._launchers[0].policy
        self._uses: dict[tuple[bool, ...], tuple[list[_Use], list[_Use]]] = {}
        self._plans: dict[object, _Plan] = {}
        self._sized: dict[object, tuple[_Plan | None, list[int]]] = {}

    def launch(
        self, tensors: tuple[torch.Tensor, ...], numbers: tuple[int, ...], scalars: tuple[Any, ...]
    ) -> None:
        addresses = [*map(torch._C.TensorBase.data_ptr, tensors)]
        is_aligned = math.gcd(WIDEST_ACCESS, *addresses) == WIDEST_ACCESS
        misaligned = () if is_aligned else tuple(at % WIDEST_ACCESS > 0 for at in addresses)
        if observers or self._policy.checks:
            sized = None
        elif (sized := self._sized.get((numbers, misaligned))) is None:
            if len(self._sized) >= self._remembered_sizes:
                self._sized.clear()
            sized = self._plan_for(numbers, misaligned, len(tensors))
            self._sized[numbers, misaligned] = sized
        plan, bases = sized or (None, [])
        if plan is None:
            self._sized.clear()  # Schedules may change.
            self._launch_singly(tensors, numbers, scalars)
            return
        chunks = [*map(self._device.memory.allocate, plan.chunks)]
        table = plan.table.fill([*bases, *addresses, *[c.address for c in chunks]], scalars, 0)
        self._device.stream.replay(plan.commands, table, plan.work)

    def _launch_singly(
        self, tensors: tuple[torch.Tensor, ...], numbers: tuple[int, ...], scalars: tuple[Any, ...]
    ) -> None:
        """While someone watches, tunes or checks."""
        members, private, left = self._series.members, self._series.private, iter(scalars)
        last = {memory: at for at, each in enumerate(members) for memory, _ in each.operands}
        live: dict[str, torch.Tensor] = {}
        for at, (member, launcher) in enumerate(zip(members, self._launchers, strict=True)):
            for memory in private.keys() & dict(member.operands).keys() - live.keys():
                size = max(numbers[private[memory]], 0)
                live[memory] = self._device.memory.empty((size,), (1,), torch.uint8)
            launcher.launch(
                (
                    *(
                        live[name][n:] if name in private else tensors[n]
                        for name, n in member.operands
                    ),
                ),
                (*map(numbers.__getitem__, member.sizes),),
                (*itertools.islice(left, len(launcher.kernel.scalars)),),
            )
            live = {memory: tensor for memory, tensor in live.items() if last[memory] > at}

    def _uses_for(self, misaligned: tuple[bool, ...]) -> tuple[list[_Use], list[_Use]]:
        """Each member's, and the distinct ones."""

        def is_misaligned(memory: str, offset: int) -> bool:
            if memory in self._series.private:
                return offset % WIDEST_ACCESS > 0
            return bool(misaligned) and misaligned[offset]

        if misaligned not in self._uses:
            uses = []
            for member, launcher in zip(self._series.members, self._launchers, strict=True):
                pairs = zip(launcher.kernel.buffers, member.operands, strict=True)
                names = frozenset(name for name, operand in pairs if is_misaligned(*operand))
                uses.append(_Use(launcher, member.sizes, names))
            if len(self._uses) == _REMEMBERED_PLANS:
                self._uses.clear()
            self._uses[misaligned] = uses, [*dict.fromkeys(uses)]
        return self._uses[misaligned]

    def _plan_for(
        self, numbers: tuple[int, ...], misaligned: tuple[bool, ...], tensors: int
    ) -> tuple[_Plan | None, list[int]]:
        """Also returns the numbers with all grids after them. Tuning leaves no plan."""
        uses, distinct = self._uses_for(misaligned)
        bases, schedules, scratch, grids = [number % 2**64 for number in numbers], [], [], []
        for launcher, places, names in distinct:
            sizes = [numbers[at] for at in places]
            variant = launcher.variant(sizes, names)
            if self._policy.tunes and variant.untuned:
                return None, []
            schedules.append(scheduled := variant.scheduled)
            groups, scratch_bytes = launcher.loaded(scheduled).counts(sizes)
            scratch.append((*map(self._room, scratch_bytes),))
            grids.append(len(bases))
            bases += [x | y << 32 for x, y, _ in map(folded_grid, groups)]
        rooms = {at: self._room(numbers[at]) for at in {*self._series.private.values()}}
        key = misaligned, *map(id, schedules), *scratch, *rooms.values()
        if (plan := self._plans.get(key)) is None:
            found = dict(zip(distinct, zip(schedules, scratch, grids, strict=True), strict=True))
            private = {name: rooms[at] for name, at in self._series.private.items()}
            steps = [*self._steps([found[use] for use in uses], private)]
            if len(self._plans) == _REMEMBERED_PLANS:
                self._plans.clear()
            plan = _planned(steps, private, bases, tensors, self._device)
            self._plans[key] = plan = plan._replace(schedules=schedules)
        return plan, bases

    def _room(self, size: int) -> int:
        limit = self._device.planned.allocation_limit
        return max(min(rounded(max(size, 1), _SIZES_IN_AN_OCTAVE), limit), size)

    def _steps(
        self, found: list[tuple[ScheduledKernel, tuple[int, ...], int]], private: dict[str, int]
    ) -> Iterator[_Step]:
        """Adds each member's scratch to the private buffers."""
        scalars = itertools.count()
        for at, (scheduled, scratch, grid) in enumerate(found):
            member, kernel = self._series.members[at], self._launchers[at].kernel
            operands = dict(zip(kernel.buffers, member.operands, strict=True))
            for each, size in zip(scheduled.scratch, scratch, strict=True):
                operands[each.name] = SeriesBuffer(f"{at}.{each.name}", 0)
                private[f"{at}.{each.name}"] = size
            sizes = dict(zip(kernel.sizes, member.sizes, strict=True))
            own = {scalar.name: next(scalars) for scalar in kernel.scalars}
            pairs = zip(self._device.load(scheduled.shaders), scheduled.dispatches, strict=True)
            for n, (pipeline, dispatch) in enumerate(pairs):
                yield _Step(pipeline, dispatch, operands, sizes, own, grid + n)


def _barriers(steps: Sequence[_Step], private: Mapping[str, int]) -> tuple[bool, ...]:
    """Each memory counts as one address."""
    used = dict.fromkeys(each.memory for step in steps for each in step.operands.values())
    ordered = sorted(used, key=private.__contains__)
    addresses = {memory: range(at, at + 1) for at, memory in enumerate(ordered)}
    addresses[ANY_TENSOR] = range(len(used.keys() - private.keys()))

    def touched(step: _Step, buffers: frozenset[str]) -> list[range]:
        return [addresses[step.operands[name].memory] for name in buffers]

    return place_barriers(
        (touched(step, step.dispatch.kernel.reads), touched(step, step.dispatch.kernel.writes))
        for step in steps
    )


def _planned(
    steps: Sequence[_Step],
    private: Mapping[str, int],
    numbers: Sequence[int],
    tensors: int,
    device: StreamedDevice,
) -> _Plan:
    # A buffer lives from a barrier to a barrier, so that sharing memory calls for no other.
    barriers, phases = _barriers(steps, private), collections.defaultdict(list)
    for step, phase in zip(steps, itertools.accumulate(map(int, barriers)), strict=True):
        for name in step.dispatch.kernel.buffers:
            phases[step.operands[name].memory].append(phase)
    names = [name for name in phases if name in private]
    lifetimes = [range(phases[name][0], phases[name][-1] + 1) for name in names]
    packed = heap.pack([private[n] for n in names], lifetimes, device.planned.allocation_limit)
    places = dict(zip(names, packed.places, strict=True))

    words: list[tuple[int, int]] = []
    scalars, commands = [], []
    for step, barrier in zip(steps, barriers, strict=True):
        kernel, start, checked = step.dispatch.kernel, 8 * len(words), []
        for argument in step.dispatch.shader.arguments.fields:
            match argument.kind:
                case "address" if step.operands[argument.name].memory in private:
                    chunk, offset = places[(operand := step.operands[argument.name]).memory]
                    words.append((len(numbers) + tensors + chunk, offset + operand.offset))
                case "address":
                    words.append((len(numbers) + step.operands[argument.name].offset, 0))
                case "size":
                    words.append((step.sizes[argument.name], 0))
                case "scalar":
                    layout = struct.Struct(argument.format)
                    scalars.append((8 * len(words), layout, step.scalars[argument.name]))
                    words.append((_ZERO, 0))
                case "status":
                    checked.append((kernel, 8 * len(words) - start))
                    words.append((_ZERO, 0))
        groups = step.dispatch.groups.constant
        words += [(step.grid, 0), (_ZERO, 1)] if groups is None else []
        grid = None if groups is None else folded_grid(groups)
        command = Command.single(step.pipeline, 8 * len(words) - start, grid, (*checked,), barrier)
        sizes = {name: numbers[at] for name, at in step.sizes.items()}
        commands.append((command, kernel.work.evaluate(sizes)))
    bases, offsets = np.array(words, np.int64).T
    table = Table((), offsets.astype(np.uint64), bases.copy(), (*scalars,), ())
    work = sum(each for _, each in commands)
    return _Plan(packed.chunks, table, device.stream.joined(commands), work, [])
