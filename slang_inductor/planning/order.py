"""Orders a graph's ops so that the device's form as few runs as their dependencies allow."""

from collections.abc import Collection, Sequence


def group_by_side(on_device: Sequence[bool | None], needs: Sequence[Collection[int]]) -> list[int]:
    """Op `i` needs the earlier ops `needs[i]`. One whose side is None fits anywhere.

    Phases alternate: even ones are the host's, odd ones the device's. Within the fewest phases,
    each op stays near its predecessor, since hoisting it would lengthen its result's life.
    """

    def fit(op: int, phase: int, direction: int) -> int:
        wrong_side = on_device[op] is not None and phase % 2 != on_device[op]
        return phase + direction * wrong_side

    ops = range(len(needs))
    earliest: list[int] = []
    for op in ops:
        earliest.append(fit(op, max((earliest[each] for each in needs[op]), default=0), 1))
    last = max(earliest, default=0)
    latest = [last + last % 2] * len(ops)
    for op in reversed(ops):
        latest[op] = fit(op, latest[op], -1)
        for each in needs[op]:
            latest[each] = min(latest[each], latest[op])

    phases: list[int] = []
    for op in ops:
        wanted = max([0, *phases[-1:], *(phases[each] for each in needs[op])])
        phases.append(min(fit(op, wanted, 1), latest[op]))
    return sorted(ops, key=phases.__getitem__)
