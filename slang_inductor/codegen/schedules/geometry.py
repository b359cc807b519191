"""A kernel under its schedule: what is known of its indices, its guards and its grid."""

import abc
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from slang_inductor.codegen.schedules.lanes import Lanes
from slang_inductor.codegen.schedules.schedule import Schedule, adds_apart
from slang_inductor.description import Description
from slang_inductor.ir import DType, Facts, Index, Kernel, Load, Range, Scope, Store, range_of
from slang_inductor.ir.index import call, product
from slang_inductor.ir.ranges import peak_magnitude

# Room for the positions of idle threads, which lie up to one iteration past the end.
_INT32_LIMIT = 2**31 - 2**24


@dataclass(frozen=True)
class Geometry(abc.ABC):
    """What printing needs to know under any schedule."""

    kernel: Kernel
    sizes: Facts
    device: Description
    misaligned: frozenset[str]
    """The buffers whose address is not a multiple of 16."""

    @cached_property
    def facts(self) -> dict[str, Range]:
        return self.kernel.with_axes(self.sizes)

    @cached_property
    def needs_int64(self) -> bool:
        return any(peak_magnitude(index, self.facts) > _INT32_LIMIT for index in self._indices())

    def _indices(self) -> Iterable[Index]:
        return self.kernel.indices()

    @property
    def is_thin(self) -> bool:
        """Whether it is a product with a few rows, whose every instruction counts."""
        return False

    @property
    def owns_columns(self) -> bool:
        """Whether no two groups add to one element, so that no sum need be atomic."""
        return False

    def divides(self, divisor: int, index: Index) -> bool:
        return range_of(index, self.facts).divisor % divisor == 0

    @abc.abstractmethod
    def is_wide(self, access: Load | Store, lanes: Lanes) -> bool:
        """Whether one aligned access serves all of a thread's lanes."""


@dataclass(frozen=True)
class RowGeometry(Geometry):
    """A kernel that is flattened to x and r, under a `Schedule`.

    Six rows of 1,000 floats, with two rows for each group and 256 elements in an iteration:

    >>> from slang_inductor.description import CPU
    >>> from slang_inductor.ir import Axis
    >>> x, r = Axis("x", Index.of(6)), Axis("r", Index.of(1000))
    >>> schedule = Schedule(("x",), ("r",), lanes=4, steps=2, x_threads=2, r_threads=32)
    >>> rows = RowGeometry(Kernel("k", (x,), (r,), (), ()), {}, CPU, frozenset(), schedule, False)
    >>> str(rows.groups), str(rows.iterations)
    ('3', '4')
    """

    schedule: Schedule
    spread: bool
    """Whether each iteration has its own group."""
    batch: int = 0
    """If the shader serves several launches at once, how many at most."""
    exchange_bytes: int = 8192
    """The shared memory for the states that pass behind one barrier. A tile may take twice that."""

    @property
    def is_thin(self) -> bool:
        return bool(self.schedule.outputs)

    @property
    def owns_columns(self) -> bool:
        is_alone = self.device.serial and not self.spread and len(self.kernel.parallel) == 1
        return is_alone and adds_apart(self.kernel, "x")

    @property
    def x_size(self) -> Index:
        return self.kernel.parallel[-1].size

    @property
    def r_size(self) -> Index:
        return self.kernel.row_size if self.kernel.length is None else self.kernel.length

    @property
    def row_blocks(self) -> Index:
        return self.x_size.ceil_div(self.schedule.x_per_group)

    @property
    def x_groups(self) -> Index:
        resident = self.schedule.resident
        return (
            call("min", self.row_blocks, resident * self.device.processors)
            if resident
            else self.row_blocks
        )

    @property
    def iterations(self) -> Index:
        return self.r_size.ceil_div(self.schedule.r_per_iteration)

    @property
    def groups(self) -> Index:
        parts = product(axis.size for axis in self.kernel.parallel[:-1])
        return parts * self.x_groups * (self.iterations if self.spread else self.schedule.cluster)

    @property
    def backwards(self) -> bool:
        """Whether the groups start at the end, where the kernel before left the cache warm.

        Reductions and vendor libraries run forwards, and what follows them is mostly pointwise.
        """
        folds = self.kernel.reductions or self.kernel.scans or self.kernel.column_sums
        return not (folds or self.batch or self.device.serial)

    @property
    def single_iteration(self) -> bool:
        return range_of(self.kernel.row_size, self.facts).high <= self.schedule.r_per_iteration

    def _indices(self) -> Iterable[Index]:
        return (*self.kernel.indices(), self.groups)

    @cached_property
    def peel(self) -> Index | None:
        """The index whose alignment decides where a row's wide part starts, if rows are peeled."""
        if not self.schedule.peeled or self.schedule.lanes == 1:
            return None
        leaders = [access for access in self.kernel.accesses if self._could_lead(access)]
        # A wide store saves more than a wide load, and a stream more than a row of weights.
        leaders.sort(key=lambda access: ("x" in access.index.names(), isinstance(access, Store)))
        if leaders and not self.divides(self.schedule.lanes, leaders[-1].index - "r"):
            return leaders[-1].index
        return None if self.divides(self.schedule.lanes, self.r_size) else Index.of("r")

    def _could_lead(self, access: Load | Store) -> bool:
        start = access.index - "r"
        direct = not start.computed()
        return direct and "r" not in start.names() and range_of(start, self.facts).low >= 0

    @cached_property
    def lanes(self) -> Lanes:
        aligned = None if self.peel == Index.of("r") else self.peel
        schedule = self.schedule
        return Lanes(self.kernel, self.facts, schedule.lanes_along, schedule.lanes, aligned)

    @cached_property
    def one_lane(self) -> Lanes:
        return Lanes(self.kernel, self.facts, "r", 1)

    @property
    def short_ends(self) -> bool:
        """Whether a thread may have fewer elements than lanes. Nothing is wide then."""
        size = self.r_size if self.schedule.lanes_along == "r" else self.x_size
        return self.peel is None and not self.divides(self.schedule.lanes, size)

    def is_wide(self, access: Load | Store, lanes: Lanes) -> bool:
        usable = not self.device.serial and not self.short_ends
        if isinstance(access, Store) and access.atomic:
            usable &= (
                self.device.wide_atomics and access.dtype is DType.FLOAT32 and lanes.count >= 4
            )
        return usable and lanes.is_wide(access, self.misaligned)

    def streams(self, buffer: str) -> bool:
        """Whether the kernel reads each element of a buffer once, while it stores as many."""
        kernel = self.kernel
        first, *others = (access for access in kernel.accesses if access.buffer == buffer)
        if others or first.index.computed() or (kernel.reductions and not self.single_iteration):
            return False
        points = range_of(kernel.rows * kernel.row_size, self.facts).high
        stores = any(isinstance(e, Store) and e.scope is Scope.ELEMENT for e in kernel.effects)
        spans = range_of(first.index, self.facts).high + 1 >= points
        return stores and spans and self.is_wide(first, self.lanes)

    def is_turned(self, load: Load) -> bool:
        """Whether plain loops should follow a load along their steps, and not along their lanes."""
        if self.schedule.lanes_along == "r" or self.schedule.steps == 1 or [*load.inputs()]:
            return False
        return self._step_lanes.step(load.index) == 1 and self.lanes.step(load.index) not in (0, 1)

    def is_transposed(self, load: Load) -> bool:
        """Whether a load is wide along a thread's steps, not along its lanes."""
        steps = self.schedule.steps
        if self.schedule.lanes_along == "r" or steps & (steps - 1) or list(load.inputs()):
            return False
        if not self.divides(steps, self.r_size) or self.is_wide(load, self.lanes):
            return False
        shared_by_lanes = self.lanes.count > 1 and self.lanes.step(load.index) == 0
        along_x = "x" in load.index.names() and not shared_by_lanes
        return along_x and self.is_wide(load, self._step_lanes)

    @cached_property
    def _step_lanes(self) -> Lanes:
        return Lanes(self.kernel, self.facts, "r", self.schedule.steps)
