"""A schedule says which thread touches which element."""

from dataclasses import dataclass
from typing import Literal

from slang_inductor.description import Description
from slang_inductor.ir import Kernel, Store


class IllegalSchedule(ValueError):
    pass


def _is_power_of_two(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0


@dataclass(frozen=True)
class Schedule:
    """The kernel's axes are flattened into two coordinates, x and r.

    A thread holds its place in x and takes `steps` steps along r, touching `lanes` neighbouring
    elements in each. That is one iteration. A reduction or scan makes as many as cover r; if one is
    enough, the row stays in registers. A pointwise kernel gives each iteration its own group.

    With lanes along r, 2 lanes, 2 steps and 3 threads along r, threads a, b and c cover

        r:  a a b b c c a a b b c c

    With lanes along x, and 2 threads along each coordinate, they cover

            x:  a a b b
        r       a a b b
                c c d d
                c c d d

    >>> schedule = Schedule(("row",), ("column",), lanes=2, steps=2, r_threads=3)
    >>> str(schedule), schedule.r_per_iteration
    ('1x3 threads, 2 lanes along r, 2 steps', 12)
    """

    x_axes: tuple[str, ...]
    r_axes: tuple[str, ...]
    """Both from outermost to innermost."""
    lanes_along: Literal["x", "r"] = "r"
    lanes: int = 1
    steps: int = 1
    x_threads: int = 1
    r_threads: int = 1
    peeled: bool = False
    """Takes each row's unaligned ends one element at a time, so that the rest is wide."""
    part: int | None = None
    """Cuts r into parts of this length, each for its own group, and merges their results later."""
    resident: int | None = None
    """Starts only this many groups for each processor. Each loops over blocks of rows."""
    prefetches: bool = False
    """Loads each such block during the one before."""
    staged: bool = False
    """Loads that run along r pass through shared memory, so that whole subgroups follow them."""
    cluster: int = 1
    """A row's threads are this many groups, which reach each other's shared memory."""
    chained: bool = False
    """Each iteration of a scan has its own group, which waits for the earlier ones' totals."""
    outputs: int = 0
    """If set, the kernel is products of few rows. A thread takes all rows, and so many outputs."""

    def __str__(self) -> str:
        words = [
            f"{self.x_threads}x{self.r_threads} threads",
            f"{self.lanes} lanes along {self.lanes_along}",
            f"{self.steps} steps",
        ]
        features = {
            "peeled": self.peeled,
            f"parts of {self.part}": self.part,
            f"{self.resident} resident": self.resident,
            "prefetched": self.prefetches,
            "staged": self.staged,
            f"in clusters of {self.cluster}": self.cluster > 1,
            "chained": self.chained,
            f"{self.outputs} outputs": self.outputs,
        }
        return ", ".join([*words, *(name for name, is_used in features.items() if is_used)])

    def __post_init__(self) -> None:
        counts = self.lanes, self.steps, self.x_threads, self.r_threads, self.cluster
        self._require(min(counts) > 0 and self.outputs >= 0, "counts are positive")
        self._require(
            _is_power_of_two(self.x_threads)
            and (self.lanes_along == "r" or _is_power_of_two(self.r_threads)),
            "thread counts are powers of two, except along a row's lanes",
        )
        self._require(self.lanes_along == "x" or not self.staged, "only columns are staged")
        if self.cluster > 1 or self.chained:
            alone = self.lanes_along == "r" and self.x_threads == 1
            self._require(alone and not (self.part or self.resident), "groups share a whole row")
            several = self.r_threads > self.cluster and self.r_threads % self.cluster == 0
            self._require(several, "the groups of a row are alike, and have several threads")
        self._require(self.lanes_along == "r" or not self.peeled, "only rows are peeled")
        self._require(self.part is None or self.part > 1, "a part has several elements")
        if self.resident is not None or self.prefetches:
            whole_rows = self.lanes_along == "r" and not (self.peeled or self.part)
            self._require(
                whole_rows and (self.resident or 0) > 0, "resident groups take whole rows"
            )

    @property
    def threads(self) -> int:
        """In one group."""
        return self.x_threads * self.r_threads // self.cluster

    @property
    def x_per_group(self) -> int:
        return self.x_threads * (self.lanes if self.lanes_along == "x" else 1)

    @property
    def r_per_iteration(self) -> int:
        return self.r_threads * self.steps * (self.lanes if self.lanes_along == "r" else 1)

    def check(self, kernel: Kernel, device: Description) -> None:
        """Raises IllegalSchedule unless this schedule can run the kernel on the device."""
        reduced = tuple(axis.name for axis in kernel.reduced)
        everything = sorted(axis.name for axis in kernel.axes)
        self._require(not kernel.algorithm, "an algorithm runs in tiles")
        self._require(sorted(self.x_axes + self.r_axes) == everything, "each axis is used once")
        self._require(not reduced or set(self.r_axes) == set(reduced), "r is what is reduced")
        self._require(self.part is None or can_split(kernel), "the kernel can be split")
        self._require(
            device.is_whole_subgroups(self.threads),
            "a group is whole subgroups, within the device's limit",
        )
        self._require(
            _is_power_of_two(self.r_threads)
            or (self.r_threads % device.subgroup_size == 0 and not kernel.scans),
            "a row's threads are a power of two, or whole subgroups that reduce",
        )
        self._require(self.cluster <= device.max_cluster, "the device has such clusters")
        self._require(self.cluster == 1 or can_cluster(kernel), "a cluster only reduces")
        self._require(not self.chained or can_chain(kernel, device), "the scan can be chained")
        self._require(not (device.serial and self.staged), "plain loops have no shared memory")
        self._require(device.serial or _is_power_of_two(self.lanes), "lanes are a power of two")
        self._require(not (device.serial and self.peeled), "plain loops need no peeling")
        self._require(bool(reduced) or not self.resident, "resident groups reduce")
        self._require(bool(self.resident) or not kernel.column_sums, "resident groups sum columns")
        if kernel.scans:
            self._require(self.r_axes == reduced and not self.peeled, "a scan goes in order")
            self._require(self.lanes_along == "r" or self.r_threads == 1, "a column has one thread")

    def _require(self, condition: bool, rule: str) -> None:
        if not condition:
            raise IllegalSchedule(f"{self!r} breaks the rule that {rule}")


def can_split(kernel: Kernel) -> bool:
    """A row's result may not overwrite something that its other parts have yet to read."""
    folds = kernel.reductions or kernel.scans
    return bool(folds) and not (kernel.overwrites_row_input or kernel.ragged)


def can_cluster(kernel: Kernel) -> bool:
    return can_split(kernel) and not (kernel.scans or kernel.column_sums)


def can_chain(kernel: Kernel, device: Description) -> bool:
    """A state travels as words, so it may have no padding."""
    unpadded = (len({max(d.itemsize, 4) for d in s.dtypes}) == 1 for s in kernel.scans.values())
    return device.forward_progress and bool(kernel.scans) and can_split(kernel) and all(unpadded)


def adds_apart(kernel: Kernel, axis: str) -> bool:
    """Whether it has one store, which adds to other elements at each point of the axis.

    The gradient of an embedding does, along the table's columns.
    """
    stores = [effect for effect in kernel.effects if isinstance(effect, Store)]
    size = next((each.size.constant for each in kernel.axes if each.name == axis), None)
    if len(stores) != 1 or not (stores[0].atomic and size):
        return False
    row = stores[0].index - axis
    follows = row.names().union(*(kernel.dependence[at] for at in row.computed()))
    return axis not in follows and all(number % size == 0 for _, number in row.terms)
