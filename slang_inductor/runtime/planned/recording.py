"""A region's dispatches, recorded once."""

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
        self.commands = queue.record_dispatches(entries, table.block, table.part.start)
        self._timed: Commands | None = None

    def timed_by(self, stopwatch: Stopwatch) -> Commands:
        """The timestamps are recorded with the dispatches, or the start of a submit would count."""
        if self._timed is None:
            block, start = self.table.block, self.table.part.start
            self._timed = self._queue.record_dispatches(self._entries, block, start, stopwatch)
        return self._timed
