"""Where a run of dispatches is cut into submits."""

from collections.abc import Sequence


def cut(needs: Sequence[Sequence[int]], limits: Sequence[int]) -> list[range]:
    """Each dispatch needs some of each limited thing. One that needs too much is alone.

    >>> cut([[4], [4], [4], [20], [1]], limits=[10])
    [range(0, 2), range(2, 3), range(3, 4), range(4, 5)]
    """
    starts, used = [0], [0] * len(limits)
    for at, need in enumerate(needs):
        used = [before + more for before, more in zip(used, need, strict=True)]
        if at and any(total > limit for total, limit in zip(used, limits, strict=True)):
            starts.append(at)
            used = [*need]
    return [*map(range, starts, [*starts[1:], len(needs)])]
