"""Puts a case's dispatches in stages, with barriers between them, and packs its workspace.

All families share the stages and the places. Only a launch's own dispatches differ among them.
"""

import collections
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from slang_inductor.exported import numbers
from slang_inductor.exported.numbers import Number
from slang_inductor.exporting.buffers import WORKSPACE, BufferList
from slang_inductor.exporting.cases import SizeCase
from slang_inductor.exporting.families import Family
from slang_inductor.exporting.formulas import Formulas
from slang_inductor.exporting.launches import Address, AnyLaunch, Storage
from slang_inductor.exporting.schedules import FamilyDispatch, InScratch, Scheduling
from slang_inductor.planning import heap
from slang_inductor.planning.barriers import place_barriers
from slang_inductor.runtime.planned.memory import ALIGNMENT

Stages = list[list[FamilyDispatch]]


def staged(
    case: SizeCase,
    served: Number,
    families: Sequence[Family],
    buffers: BufferList,
    formulas: Formulas,
) -> dict[Family, Stages]:
    """Each address is now a buffer and an offset. `served` says whether the case runs."""
    stages = _stage_of_each(case.launches)
    scheduled = {
        family: [*map(Scheduling(case, served, family, formulas).dispatches, case.launches)]
        for family in families
    }
    sizes, uses = dict[Storage, Number](), collections.defaultdict(list)
    for at, launch in enumerate(case.launches):
        private = [each.storage for each in launch.operands if each.storage in case.private]
        sizes |= {name: formulas.integer(case.private[name]) for name in private}
        scratch = dict.fromkeys(each[at][1] for each in scheduled.values())
        sizes[Storage("scratch", at)] = formulas.fold("max", scratch)
        for name in (*private, Storage("scratch", at)):
            uses[name].append(stages[at])
    example = [size.length(size.example) for size in case.symbols.values()]
    offsets, end = _packed({name: x for name, x in sizes.items() if x}, uses, formulas, example)
    # Every case counts at all sizes, so that a workspace for the largest serves all.
    buffers.grow(WORKSPACE, end)
    places = buffers.places | {name: (WORKSPACE, offsets.get(name, 0)) for name in sizes}

    def placed(at: int, argument: Any) -> Any:
        if isinstance(argument, Address):
            (buffer, start), offset = places[argument.storage], formulas.integer(argument.offset)
        elif isinstance(argument, InScratch):
            (buffer, start), offset = places[Storage("scratch", at)], argument.offset
        else:
            return argument
        return [buffer, formulas.apply("add", start, offset)]

    found: dict[Family, Stages] = {family: [[] for _ in {*stages}] for family in families}
    for family, launches in scheduled.items():
        for at, (dispatches, _) in enumerate(launches):
            found[family][stages[at]] += [
                each._replace(arguments=[placed(at, x) for x in each.arguments])
                for each in dispatches
                if each.groups != 0
            ]
    return found


def _stage_of_each(launches: Sequence[AnyLaunch]) -> list[int]:
    """Each storage counts as one address."""
    used = dict.fromkeys(operand.storage for each in launches for operand in each.operands)
    addresses = {name: range(at, at + 1) for at, name in enumerate(used)}
    barriers = place_barriers(
        ([addresses[x.storage] for x in each.operands], [addresses[x] for x in each.written])
        for each in launches
    )
    return [*itertools.accumulate(map(int, barriers))]


def _packed(
    sizes: Mapping[Storage, Number],
    uses: Mapping[Storage, Sequence[int]],
    formulas: Formulas,
    example: Sequence[int],
) -> tuple[dict[Storage, Number], Number]:
    """Returns each storage's offset, and the bytes of all. `uses` are the stages that use each.

    They are packed at the example's sizes. At others they keep that order: each starts where those
    below it end.
    """
    rooms = {name: formulas.rounded_up(size, ALIGNMENT) for name, size in sizes.items()}
    lifetimes = {name: range(min(uses[name]), max(uses[name]) + 1) for name in sizes}
    values = numbers.values_of(example, formulas.listed)
    typical = [max(numbers.value(room, values), 1) for room in rooms.values()]
    packed = heap.pack(typical, [*lifetimes.values()], sys.maxsize)
    offsets, tops = {}, dict[int, Number]()
    for _, name in sorted(zip(packed.places, sizes, strict=True), key=lambda pair: pair[0]):
        below = dict.fromkeys(tops[stage] for stage in lifetimes[name] if stage in tops)
        offsets[name] = formulas.fold("max", below)
        tops |= dict.fromkeys(lifetimes[name], formulas.apply("add", offsets[name], rooms[name]))
    return offsets, formulas.fold("max", dict.fromkeys(tops.values()))
