"""A region's dispatches, recorded once."""

import itertools
from collections.abc import Sequence

from slang_inductor.runtime.planned.interface import Commands, Entry, Queue, Stopwatch
from slang_inductor.runtime.planned.memory import Allocation


class Recording:
    """Holds no address but its table's, so one serves every call, heap and size."""

    def __init__(self, queue: Queue, entries: Sequence[Entry], table: Allocation) -> None:
        self._queue, self._entries = queue, entries
        self.table = table
        self.table_content = b""
        """What the device's copy of the table holds. It is empty while that is not known."""
        starts = [at for at, entry in enumerate(entries) if entry.starts_submit]
        self.submits = [
            queue.record_dispatches(entries[start:stop], table.block, table.part.start)
            for start, stop in itertools.pairwise([0, *starts, len(entries)])
        ]
        self._timed: Commands | None = None

    def timed_by(self, stopwatch: Stopwatch) -> Commands:
        """The timestamps are recorded with the dispatches, or the start of a submit would count."""
        if self._timed is None:
            block, start = self.table.block, self.table.part.start
            self._timed = self._queue.record_dispatches(self._entries, block, start, stopwatch)
        return self._timed
