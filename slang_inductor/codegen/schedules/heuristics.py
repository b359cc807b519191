"""Picks a schedule from how a kernel moves through memory. Nothing is timed."""

from collections.abc import Container
from dataclasses import replace

from slang_inductor.codegen.counts import ceil_div, power_above, power_below, row_threads
from slang_inductor.codegen.passes import rewrites
from slang_inductor.codegen.schedules import ragged
from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.codegen.schedules.schedule import (
    Schedule,
    adds_apart,
    can_chain,
    can_cluster,
    can_split,
)
from slang_inductor.codegen.schedules.traffic import Traffic
from slang_inductor.description import Description
from slang_inductor.ir import Apply, Facts, Kernel, Load, Scope

_LONGEST_SERIAL_SUM = 2048  # Rounding error grows with it.

# Drivers inline these for each lane and step. With many, memory is not the limit, and one will do.
_LONG_FUNCTIONS = """sin cos tan asin acos atan atan2 asinh acosh atanh pow fmod remainder floordiv
    erfc erfcx erfinv ndtri lgamma digamma i0 i0e i1 i1e bessel_j0 bessel_j1 bessel_y0 bessel_y1
    modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1 zeta
    airy_ai igamma igammac"""
_MOST_LONG_FUNCTIONS = 8

# At one point. Neighbouring points gather from places that are up to `_NEAR` elements apart.
_MANY_ATOMICS, _MANY_GATHERS, _NEAR = 4, 12, 8

# For plain loops: the lanes of a map and of a sum, and the least work that is worth a thread.
_LOOP_LANES = 1024
_SUM_LANES = 32
_ELEMENTS_IN_A_TASK = 32768
_COLUMN_GROUPS = 8
_LONGEST_HELD_ROW = 16384  # It lies on the stack.


def choose(kernel: Kernel, sizes: Facts, device: Description, may_split: bool = True) -> Schedule:
    if kernel.ragged:
        return ragged.choose(kernel, sizes, device)
    chooser = (_SerialChooser if device.serial else _GpuChooser)(kernel, sizes, device, may_split)
    if not kernel.reduced:
        return chooser.transpose() or chooser.pointwise()
    if kernel.column_sums:
        return chooser.rows_and_columns()
    return chooser.columns() if chooser.fastest in chooser.parallel else chooser.rows()


def _power_dividing(number: int, most: int) -> int:
    return min(number & -number, most) if number else most


def _clamp(number: int, least: int, most: int) -> int:
    return max(least, min(number, most))


def _calls(kernel: Kernel, names: Container[str]) -> int:
    return sum(isinstance(each, Apply) and each.op in names for each in kernel.values)


def _passes(kernel: Kernel) -> int:
    """How often a row that is not kept in registers is read."""
    needs: dict[int, list[int]] = {}
    for at, state in kernel.reductions.items():
        needs.setdefault(kernel.stages[at] - 1, []).extend(state.operands)
    final = [at for e in kernel.effects if e.scope is Scope.ELEMENT for at in e.inputs()]
    last = max([*needs, *(kernel.stages[at] for at in final)], default=0)
    needs.setdefault(last, []).extend(final)
    reduced = {axis.name for axis in kernel.reduced}
    streams = {
        at
        for at, axes in enumerate(kernel.dependence)
        if isinstance(kernel.values[at], Load) and axes & reduced
    }
    return sum(
        not streams.isdisjoint(kernel.closure(roots, kernel.reductions)) for roots in needs.values()
    )


class _Chooser:
    def __init__(self, kernel: Kernel, sizes: Facts, device: Description, may_split: bool) -> None:
        self.kernel = kernel
        self.device, self.fitted = device, device.heuristics
        self.traffic = traffic = Traffic(kernel, sizes)
        self.may_split = may_split and can_split(kernel)
        names = [axis.name for axis in kernel.axes if traffic.extents[axis.name] > 1]
        # The axis along which most bytes are contiguous. Of equals, the innermost.
        self.fastest = max(reversed(names), key=traffic.contiguous_bytes, default=None)
        self.turns_rows = False
        if not device.serial and (across := self._stored_across_rows()):
            # Scattered stores cost far more than loads that each thread turns around.
            self.fastest, self.turns_rows = across, True
        self.parallel = traffic.by_stride(tuple(a.name for a in kernel.parallel), self.fastest)
        self.reduced = tuple(axis.name for axis in kernel.reduced)
        if not kernel.scans:
            self.reduced = traffic.by_stride(self.reduced, self.fastest)
        self.row_count = traffic.extent(self.parallel)
        self.row_size = traffic.extent(self.reduced)

    def _stored_across_rows(self) -> str | None:
        """The parallel axis that heavy stores follow, where the loads follow the rows."""
        kernel, traffic = self.kernel, self.traffic
        if not kernel.reductions or self.fastest not in [axis.name for axis in kernel.reduced]:
            return None
        stores = [stream for stream in traffic.heavy if stream.is_store]
        long = (axis.name for axis in kernel.parallel if traffic.extents[axis.name] >= 8)
        followed = (name for name in long if all(store.strides[name] == 1 for store in stores))
        return next(followed, None) if stores and not kernel.column_sums else None

    def crossing_axes(self) -> tuple[str, str] | None:
        """The axis that stores follow and another that heavy loads follow, if both are long."""
        traffic = self.traffic
        long = [name for name in self.parallel if traffic.extents[name] >= 8]
        stored = [n for n in long for s in traffic.heavy if s.is_store and s.strides[n] == 1]
        for stream in traffic.heavy if stored else ():
            if not stream.is_store and stream.strides[stored[0]] > 4:
                for name in long:
                    if stream.strides[name] == 1:
                        return stored[0], name
        return None

    def without(self, last: str, *others: str) -> tuple[str, ...]:
        """The parallel axes with `last` innermost, leaving out `others`."""
        return (*(name for name in self.parallel if name not in (last, *others)), last)


class _GpuChooser(_Chooser):
    def __init__(self, kernel: Kernel, sizes: Facts, device: Description, may_split: bool) -> None:
        super().__init__(kernel, sizes, device, may_split)
        heavy = self.traffic.heavy
        narrowest = min((stream.itemsize for stream in heavy), default=4)
        contiguous = self.fastest and any(s.strides[self.fastest] == 1 for s in heavy)
        self.lanes = min(WIDEST_ACCESS // narrowest, self.fitted.most_lanes) if contiguous else 1
        if any(getattr(access, "atomic", False) for access in kernel.accesses):
            # Single atomics coalesce only between neighbouring threads.
            self.lanes = min(self.lanes, 4 if device.wide_atomics else 1)
        if kernel.functions and self.fastest and any(s.strides[self.fastest] > 1 for s in heavy):
            self.lanes = 1  # A point's components are neighbours already.
        self.loads = [stream for stream in heavy if not stream.is_store]
        strides = [load.strides[self.fastest] for load in self.loads] if self.fastest else []
        gathers = sum(stride != 1 and stride <= _NEAR for stride in strides)
        if gathers >= _MANY_GATHERS and not kernel.reduced:
            self.lanes = 1  # Gathers coalesce only between neighbouring threads.
        self.group = _clamp(self.fitted.group_threads, device.subgroup_size, device.max_threads)
        self.threads_to_fill = device.processors * self.fitted.threads_to_fill

    def steps(self, lanes: int, in_flight: int | None = None) -> int:
        """How many put that many bytes in flight for each thread."""
        in_flight = in_flight or self.fitted.bytes_in_flight
        loaded = lanes * sum(stream.itemsize for stream in self.loads)
        return _clamp(power_below(in_flight // max(loaded, 8)), 1, 8)

    def row_lanes(self, axes: tuple[str, ...]) -> tuple[int, bool]:
        """The lanes along these axes, and whether rows are peeled: a row whose length the lanes do
        not divide takes its unaligned ends one element at a time, so that its middle is wide.
        """
        if not axes:
            return 1, False
        fitting = _power_dividing(self.traffic.divisor(axes[-1]), self.lanes)
        long = len(axes) == 1 and self.traffic.extent(axes) >= self.fitted.shortest_peeled_row
        if fitting < self.lanes and long and not self.kernel.scans:
            return self.lanes, True
        return fitting, False

    def pointwise(self) -> Schedule:
        x_axes, r_axes = self.parallel[:0], self.parallel
        if _calls(self.kernel, _LONG_FUNCTIONS.split()) > _MOST_LONG_FUNCTIONS:
            return Schedule(x_axes, r_axes, r_threads=self.group)
        lanes, peeled = self.row_lanes(r_axes)
        if lanes < self.lanes and r_axes:
            lanes, peeled = self.lanes, True
            if self.traffic.extents[r_axes[-1]] >= 4 * self.group:
                # Long odd rows are peeled one by one. Short ones run together, and each lane
                # works out its own row.
                x_axes, r_axes = r_axes[:-1], r_axes[-1:]
        total = self.traffic.extent(self.parallel)
        spare = power_below(total // (lanes * self.threads_to_fill))
        steps = min(self.steps(lanes, self.fitted.bytes_in_flight // 2), spare)
        if sum(getattr(each, "atomic", False) for each in self.kernel.accesses) >= _MANY_ATOMICS:
            steps = 1  # Each holds its values and its address in registers.
        chunks = ceil_div(self.traffic.extent(r_axes), lanes * steps)
        threads = _clamp(power_above(chunks), self.device.subgroup_size, self.group)
        return Schedule(x_axes, r_axes, "r", lanes, steps, 1, threads, peeled)

    def transpose(self) -> Schedule | None:
        """Each thread turns a block around in its registers. Large tiles are staged first."""
        if not (crossing := self.crossing_axes()):
            return None
        stored, loaded = crossing
        x_axes = self.without(stored, loaded)
        lanes = _power_dividing(self.traffic.divisor(stored), self.lanes)
        steps = _power_dividing(self.traffic.divisor(loaded), self.lanes)
        is_large = self.traffic.extents[loaded] >= steps * self.fitted.transpose_threads
        if steps > 1 and is_large and self.group == self.fitted.transpose_threads**2:
            tile = (
                min(lanes, 4),
                steps,
                self.fitted.transpose_threads,
                self.fitted.transpose_threads,
            )
            return Schedule(x_axes, (loaded,), "x", *tile, staged=True)
        steps = steps if steps > 1 else 4
        x_threads = 8 if lanes > 1 else 32
        wanted = power_above(ceil_div(self.traffic.extents[loaded], steps))
        r_threads = _clamp(wanted, 1, max(self.group // 2 // x_threads, 1))
        x_threads = max(self.group // 2, self.device.subgroup_size) // r_threads
        return Schedule(x_axes, (loaded,), "x", lanes, steps, x_threads, r_threads)

    def rows(self) -> Schedule:
        lanes, peeled = self.row_lanes(self.reduced)
        row = Schedule(self.parallel, self.reduced, "r", lanes, peeled=peeled)
        rereads = _passes(rewrites.softmax_in_one_pass(self.kernel)) > 1
        schedule = self.row_in_a_group(row, rereads)
        schedule = schedule or (self.row_in_a_cluster(row) if rereads else None)
        return schedule or self.row_in_iterations(row, rereads)

    def row_in_a_group(self, row: Schedule, rereads: bool) -> Schedule | None:
        """Holds the whole row in one group's registers, if it fits. `rereads` says whether a row
        that is not held would be loaded again for a later pass.
        """
        chunks, subgroup = ceil_div(self.row_size, row.lanes), self.device.subgroup_size
        most_steps = _clamp(
            self.fitted.row_registers // (row.lanes * max(len(self.loads), 1)),
            1,
            self.fitted.most_row_steps,
        )
        most_steps = most_steps if rereads else self.steps(row.lanes)
        # More threads than the row's registers call for only help while the device is not full.
        idle = self.threads_to_fill // self.row_count
        threads = max(
            power_above(ceil_div(chunks, most_steps)),
            min(power_above(chunks), power_below(idle), self.group),
            min(power_above(chunks), 8),
        )
        if threads > (self.device.max_threads if rereads else self.group):
            return None
        if chunks != power_above(chunks) and not self.kernel.scans:
            # A few subgroups that cover the row exactly, each thread with two loads or a few more.
            exact = (n for n in range(subgroup, self.group // 2 + 1, subgroup) if chunks % n == 0)
            fitting = [n for n in exact if chunks <= n * most_steps] or [threads]
            threads = max((n for n in fitting if chunks * len(self.loads) > n), default=fitting[0])
        x_threads = min(self.group // 2 // threads, power_above(self.row_count))
        x_threads = max(x_threads, subgroup // threads, 1)
        steps = ceil_div(chunks, threads)
        return replace(row, steps=steps, x_threads=power_below(x_threads), r_threads=threads)

    def row_in_a_cluster(self, row: Schedule) -> Schedule | None:
        """Several groups hold the row between them, still packed, so that it is read once."""
        chunks = ceil_div(self.row_size, row.lanes)
        threads = power_above(
            ceil_div(chunks, self.steps(row.lanes, 4 * self.fitted.row_registers))
        )
        cluster = min(threads // self.group, self.device.max_cluster)
        usable = self.may_split and can_cluster(self.kernel) and not row.peeled
        if not usable or cluster < 2 or threads > 2 * self.group * cluster:
            return None
        return replace(row, steps=ceil_div(chunks, threads), r_threads=threads, cluster=cluster)

    def row_in_iterations(self, row: Schedule, rereads: bool) -> Schedule:
        """A group loops along its row. Where rows are too few to fill the device, they split."""
        chunks, steps = ceil_div(self.row_size, row.lanes), self.steps(row.lanes)
        threads = self.group
        if rereads:  # Few rows in flight are likelier to be in the cache for the next pass.
            threads = self.device.max_threads
        elif chunks >= 4 * threads * steps:
            threads = min(2 * threads, self.device.max_threads)
        parts = max(
            self.threads_to_fill // (threads * self.row_count),
            ceil_div(self.row_size, threads * _LONGEST_SERIAL_SUM),
        )
        if not (self.may_split and parts > 1 and chunks > 4 * threads * steps):
            is_long = chunks >= 2 * threads * steps and not (rereads or self.kernel.scans)
            steps = self.steps(row.lanes, 2 * self.fitted.bytes_in_flight) if is_long else steps
            return replace(row, steps=steps, r_threads=threads)
        if can_chain(self.kernel, self.device):
            # Each iteration waits for the one before, so few long ones are best.
            steps = self.steps(row.lanes, 2 * self.fitted.bytes_in_flight)
            steps = min(steps, self.fitted.row_registers // row.lanes)
            return replace(row, steps=steps, r_threads=self.group, chained=True)
        iteration = self.group * steps * row.lanes
        parts = max(parts, 4 * self.threads_to_fill // (self.group * self.row_count))
        part = ceil_div(self.row_size, parts * iteration) * iteration
        return replace(row, steps=steps, r_threads=self.group, part=part)

    def rows_and_columns(self) -> Schedule:
        """Few threads stay resident, since each holds sums, a row and the next row."""
        widest = _power_dividing(self.traffic.divisor(self.reduced[-1]), self.lanes)
        subgroup, most = (
            self.device.subgroup_size,
            min(self.fitted.resident_threads, self.device.max_threads),
        )
        # For each element, a column sum and its term take a register each. A load is held twice,
        # for this block of rows and for the next.
        loaded = sum(stream.itemsize for stream in self.loads)
        most_elements = self.fitted.resident_registers / (
            2 * len(self.kernel.column_sums) + (loaded + 1) / 2
        )

        def shape(lanes: int, steps: int) -> tuple[int, int, int]:
            chunks = ceil_div(self.row_size, lanes)
            threads = row_threads(min(ceil_div(chunks, steps), most), subgroup)
            return lanes, ceil_div(chunks, threads), threads

        def cost(shape: tuple[int, int, int]) -> tuple[float, ...]:
            lanes, steps, threads = shape
            idle_sixteenths = 16 * lanes * steps * threads // self.row_size
            return max(lanes * steps - most_elements, 0), idle_sixteenths, -lanes * steps, -lanes

        shapes = [shape(lanes, steps) for lanes in {widest, min(widest, 4)} for steps in (1, 2, 3)]
        lanes, steps, threads = min(shapes, key=cost)
        x_threads = power_below(self.group // threads)
        resident = max(self.fitted.resident_threads // (threads * x_threads), 1)
        layout = lanes, steps, x_threads, threads
        return Schedule(
            self.parallel, self.reduced, "r", *layout, resident=resident, prefetches=True
        )

    def columns(self) -> Schedule:
        """For a reduction across memory: neighbouring threads and lanes take neighbouring rows."""
        assert self.fastest is not None
        lanes = _power_dividing(self.traffic.divisor(self.fastest), self.lanes)
        # Where there is little to read, more threads matter more than wide loads.
        total = self.row_count * self.row_size
        lanes = min(lanes, power_below(total // (8 * self.threads_to_fill)))
        columns = ceil_div(self.row_count, lanes)
        steps = min(self.steps(lanes), power_above(self.row_size))
        if self.turns_rows:
            steps = max(steps, _power_dividing(self.traffic.divisor(self.reduced[-1]), 4))
        wanted = power_below(ceil_div(self.threads_to_fill, columns))
        useful = power_above(ceil_div(self.row_size, steps))
        # A subgroup reads at least 128 contiguous bytes where the columns allow.
        narrowest = min(power_above(columns), max(32 // lanes, 8))
        r_threads = 1 if self.kernel.scans else min(wanted, useful, max(self.group // narrowest, 1))
        x_threads = min(self.group // r_threads, power_above(columns))
        x_threads = max(x_threads, self.device.subgroup_size // r_threads)
        # States of several numbers, one for each lane, leave room for half as many threads.
        bulky = any(len(state.dtypes) > 1 for state in self.kernel.reductions.values())
        parts = max(
            self.threads_to_fill // (columns * r_threads * (2 if bulky else 1)),
            ceil_div(self.row_size, r_threads * _LONGEST_SERIAL_SUM),
        )
        iteration = r_threads * steps
        part = None
        if self.may_split and parts > 1 and self.row_size > 8 * iteration:
            part = max(ceil_div(self.row_size, parts * iteration), 4) * iteration
        return Schedule(
            self.parallel, self.reduced, "x", lanes, steps, x_threads, r_threads, part=part
        )


class _SerialChooser(_Chooser):
    """The lanes are an inner loop, for the C++ compiler to vectorise."""

    def lanes_within(self, axes: tuple[str, ...], most: int) -> int:
        """Lanes that cross from one run of the last axis to the next would each divide."""
        if len(axes) < 2:
            return min(most, self.traffic.extent(axes))
        divisor = self.traffic.divisor(axes[-1])
        best = max(n for n in range(1, 2 * most + 1) if divisor % n == 0)
        return best if best >= 4 else most

    def is_costly_by_column(self, column: str) -> bool:
        """Whether each row would take the same roots again, as in a norm with the channels last."""
        pairs = zip(self.kernel.values, self.kernel.dependence, strict=True)
        ops = {each.op for each, axes in pairs if isinstance(each, Apply) and axes == {column}}
        return self.traffic.extents[column] >= _SUM_LANES and bool(ops & {"rsqrt", "sqrt"})

    def pointwise(self) -> Schedule:
        axes = self.parallel
        if len(axes) > 1 and adds_apart(self.kernel, axes[-1]):
            # A locked addition takes ten plain ones, so a group walks down its own columns.
            share = max(self.traffic.extents[axes[-1]] // _COLUMN_GROUPS, _SUM_LANES)
            return Schedule(axes[-1:], axes[:-1], "x", self.lanes_within(axes[-1:], share))
        if len(axes) > 1 and self.is_costly_by_column(axes[-1]):
            lanes = self.lanes_within(axes[-1:], 8 * _SUM_LANES)
            return Schedule(axes[-1:], axes[:-1], "x", lanes, steps=_SUM_LANES)
        inner = 1 if axes and self.traffic.extents[axes[-1]] >= 4 else len(axes)
        x_axes, r_axes = axes[: len(axes) - inner], axes[len(axes) - inner :]
        return Schedule(x_axes, r_axes, "r", min(_LOOP_LANES, self.traffic.extent(r_axes)))

    def transpose(self) -> Schedule | None:
        if not (crossing := self.crossing_axes()):
            return None
        x_axes = self.without(*crossing)
        return Schedule(x_axes, crossing[1:], "x", self.lanes_within(x_axes, 32), steps=32)

    def part(self, groups: int, serial_limit: int, multiple: int) -> int | None:
        """Splits to give every core work, and to keep rounding error down."""
        total = self.row_count * self.row_size
        wanted = min(self.device.processors, total // _ELEMENTS_IN_A_TASK) // groups
        parts = max(wanted, ceil_div(self.row_size, serial_limit))
        if not self.may_split or parts < 2:
            return None
        return max(ceil_div(self.row_size, parts * multiple) * multiple, 2)

    def rows(self) -> Schedule:
        lanes = self.lanes_within(self.reduced, _SUM_LANES)
        serial_limit = _LONGEST_SERIAL_SUM * (2 if self.kernel.scans else lanes)
        part = self.part(self.row_count, serial_limit, lanes)
        # Softmax takes half the time if it keeps its exponentials.
        repeats = _passes(self.kernel) > 2 and _calls(self.kernel, ["exp"])
        holds = repeats and not (part or self.kernel.scans) and self.row_size <= _LONGEST_HELD_ROW
        steps = ceil_div(self.row_size, lanes) if holds else 1
        return Schedule(self.parallel, self.reduced, "r", lanes, steps, part=part)

    def rows_and_columns(self) -> Schedule:
        lanes = self.lanes_within(self.reduced, _SUM_LANES)
        resident = ceil_div(self.row_count, self.device.processors * _LONGEST_SERIAL_SUM)
        return Schedule(self.parallel, self.reduced, "r", lanes, resident=resident)

    def columns(self) -> Schedule:
        lanes = self.lanes_within(self.parallel, 8 * _SUM_LANES)
        part = self.part(ceil_div(self.row_count, lanes), _LONGEST_SERIAL_SUM, 1)
        return Schedule(self.parallel, self.reduced, "x", lanes, part=part)
