"""The schedule of a sort, and its choice. `shaders/sorting.slang` describes the three methods."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from slang_inductor.codegen.counts import ceil_div, power_above, power_below
from slang_inductor.codegen.schedules.schedule import IllegalSchedule
from slang_inductor.description import Description
from slang_inductor.ir import Facts, Kernel, dtype_of, range_of

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
_MOST_ITEMS = 32
_LARGEST_TILE = 4096
# Up to this length, sorting a whole row takes no longer than selecting from it.
_SHORT_ROW = 256


@dataclass(frozen=True)
class Sorting:
    """A group holds a tile, of which each of its `threads` has so many `items`.

    >>> str(Sorting(256, 16, radix=True)), str(Sorting(128, 8))
    ('radix sort, 256 threads of 16 items', 'sorting network, 128 threads of 8 items')
    """

    threads: int
    items: int
    radix: bool = False
    selects: bool = False
    """With neither of these it is a network, and a row must fit in a tile."""
    scanned: bool = False
    """Whether a helper sums a radix sort's counts. Otherwise each group sums all its row's."""

    def __str__(self) -> str:
        method = "radix sort" if self.radix else "selection" if self.selects else "sorting network"
        counts = ", scanned counts" if self.scanned else ""
        return f"{method}, {self.threads} threads of {self.items} items{counts}"

    def __post_init__(self) -> None:
        counts = self.threads, self.items
        self.require(all(n > 0 and n & (n - 1) == 0 for n in counts), "counts are powers of two")
        self.require(2 <= self.items <= _MOST_ITEMS, f"a thread has 2 to {_MOST_ITEMS} items")
        self.require(not (self.radix and self.selects), "it has one method")
        self.require(self.radix or not self.scanned, "only a radix sort has counts")

    def require(self, condition: bool, rule: str) -> None:
        if not condition:
            raise IllegalSchedule(f"{self!r} breaks the rule that {rule}")

    @property
    def tile(self) -> int:
        return self.threads * self.items

    def check(self, kernel: Kernel, device: Description) -> None:
        """The rules that hold for all sizes."""
        self.require(is_sort(kernel), "its kernel is a sort")
        self.require(
            self.threads >= 8 and device.is_whole_subgroups(self.threads),
            "a group is whole subgroups, of at least 8 threads and within the device's limit",
        )
        self.require(not self.radix or self.threads <= DIGITS, "each thread has a digit")

    def check_sizes(self, bounds: "SortBounds", device: Description) -> None:
        if self.selects:
            self.require(bounds.ranks <= self.threads, "there is a thread for each rank")
        elif not self.radix:
            self.require(bounds.length <= self.tile, "a row fits in a tile")
        self.require(self.shared_bytes(bounds, device) <= device.shared_bytes, "shared memory fits")

    def capacity(self, bounds: "SortBounds") -> int:
        """How many items may lie in shared memory."""
        if self.selects:
            return max(power_above(bounds.ranks * self.items), self.threads)
        return self.tile

    def shared_bytes(self, bounds: "SortBounds", device: Description) -> int:
        """As the Slang lays it out."""
        subgroups = self.threads // device.subgroup_size
        words = (subgroups + 1) * DIGITS + subgroups if self.radix else int(self.selects)
        return self.capacity(bounds) * (bounds.key_bytes + 4) + 4 * words


def is_sort(kernel: Kernel) -> bool:
    return kernel.algorithm is not None and kernel.algorithm.name == "sort"


class SortBounds(NamedTuple):
    """The largest sizes that a sort may meet."""

    rows: int
    length: int
    ranks: int
    key_bytes: int

    @classmethod
    def of(cls, kernel: Kernel, sizes: Facts) -> "SortBounds":
        node = kernel.algorithm
        assert node is not None
        counts = kernel.rows, *(axis.size for axis in node.axes)
        rows, length, ranks = (max(range_of(each, sizes).high, 1) for each in counts)
        return cls(rows, length, min(ranks, length), dtype_of(kernel.values[node["key"]]).itemsize)


def ranked(kernel: Kernel, sizes: Facts, device: Description) -> list[Sorting]:
    """The legal ones that are worth a try, with the heuristic's choice first."""
    bounds, legal = SortBounds.of(kernel, sizes), []
    selections, networks = _selections(bounds, device), _networks(bounds, device)
    methods = (networks, selections) if bounds.length <= _SHORT_ROW else (selections, networks)
    for options in (*methods, _radix_sorts(bounds, device)):
        for each in options:
            with contextlib.suppress(IllegalSchedule):
                schedule = Sorting(**each)
                schedule.check(kernel, device)
                schedule.check_sizes(bounds, device)
                legal.append(schedule)
    return [*dict.fromkeys(legal)]


def smaller(start: Sorting, kernel: Kernel, sizes: Facts, device: Description) -> Sorting | None:
    """The best of those that take fewer registers."""
    return next((each for each in ranked(kernel, sizes, device) if each.items < start.items), None)


def _networks(bounds: SortBounds, device: Description) -> Iterator[dict]:
    """Short rows share a group, as long as there are enough of them to fill the device."""
    run = power_above(bounds.length)
    shared = power_below(bounds.rows * run // device.processors)
    # A thread's time is all that counts in a small sort, and the total in a large one.
    is_small = bounds.rows * run <= 1024 * device.processors
    for items in (4, 8, 2, 16) if is_small else (8, 4, 16):
        threads = max(run // items, min(shared // items, 128), device.subgroup_size, 8)
        yield {"threads": threads, "items": items}


def _selections(bounds: SortBounds, device: Description) -> Iterator[dict]:
    """With twice as many threads as ranks, few items pass the bound that are not wanted."""
    fewest = max(power_above(2 * bounds.ranks), device.subgroup_size, 32)
    tile = min(power_above(bounds.length), _LARGEST_TILE)
    has_registers = bounds.key_bytes == 4 and device.thread_registers > 128
    for items in (32, 16, 8, 4) if has_registers else (16, 8, 4):
        threads = max(fewest, tile // items)
        for most in (items, items // 2):
            held = max(min(most, tile // threads), 2)
            yield {"threads": threads, "items": held, "selects": True}


def _radix_sorts(bounds: SortBounds, device: Description) -> Iterator[dict]:
    """Each subgroup has a table in shared memory. In a small sort, a dispatch costs more than
    reading many counts does.
    """
    threads = min(8 * device.subgroup_size, DIGITS, device.max_threads)
    is_small = bounds.rows * bounds.length <= _LARGEST_TILE * device.processors
    for items in (8, 4, 16, 2) if is_small else (16, 8, 4, 2):
        is_long = bounds.length > threads * items * (128 if is_small else 32)
        for scanned in (True,) if is_long else (False, True):
            yield {"threads": threads, "items": items, "radix": True, "scanned": scanned}


def for_length(schedule: Sorting, length: int) -> Sorting:
    """A later round of a selection may have less than a tile left."""
    items = max(power_above(ceil_div(length, schedule.threads)), 2)
    return dataclasses.replace(schedule, items=min(items, schedule.items))
