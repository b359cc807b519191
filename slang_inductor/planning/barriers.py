"""Where one dispatch must wait for earlier ones."""

from collections.abc import Collection, Iterable

from slang_inductor.planning.intervals import Intervals


def place_barriers(
    dispatches: Iterable[tuple[Collection[range], Collection[range]]],
) -> tuple[bool, ...]:
    """Takes the addresses that each dispatch reads and writes. Says which follow a barrier."""
    touched, written = Intervals(), Intervals()
    barriers = []
    for reads, writes in dispatches:
        conflict = any(map(written.overlaps, reads)) or any(map(touched.overlaps, writes))
        barriers.append(conflict)
        if conflict:
            touched, written = Intervals(), Intervals()
        for part in reads:
            touched.add(part)
        for part in writes:
            touched.add(part)
            written.add(part)
    return tuple(barriers)
