"""Picks a schedule from how a kernel moves through memory. Nothing is timed."""

from slang_inductor.codegen.capabilities import Capabilities
from slang_inductor.codegen.lanes import WIDEST_ACCESS
from slang_inductor.codegen.schedule import Schedule, can_chain, can_cluster, can_split
from slang_inductor.codegen.traffic import Traffic
from slang_inductor.ir import Facts, Kernel, Load, Scope

_GROUP = 256  # threads
_MOST_LANES = 8
_THREADS_TO_FILL = 1024  # for each processor
_BYTES_IN_FLIGHT = 64  # for each thread
_ROW_REGISTERS = 32  # for each thread, beside those that the arithmetic needs
_RESIDENT_THREADS = 512  # for each processor
_SHORTEST_PEELED_ROW = 64
_LONGEST_SERIAL_SUM = 2048  # Rounding error grows with it.

_LOOP_LANES = 1024
_SUM_LANES = 32
_ELEMENTS_IN_A_TASK = 32768


def choose(kernel: Kernel, sizes: Facts, device: Capabilities, may_split: bool = True) -> Schedule:
    chooser = (_SerialChooser if device.serial else _GpuChooser)(kernel, sizes, device, may_split)
    if not kernel.reduced:
        return chooser.transpose() or chooser.pointwise()
    if kernel.column_sums:
        return chooser.rows_and_columns()
    return chooser.columns() if chooser.fastest in chooser.parallel else chooser.rows()


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _power_below(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def _power_dividing(number: int, most: int) -> int:
    return min(number & -number, most) if number else most


def _clamp(number: int, least: int, most: int) -> int:
    return max(least, min(number, most))


class _Chooser:
    def __init__(self, kernel: Kernel, sizes: Facts, device: Capabilities, may_split: bool) -> None:
        self.kernel = kernel
        self.device = device
        self.traffic = traffic = Traffic(kernel, sizes)
        self.may_split = may_split and can_split(kernel)
        names = [axis.name for axis in kernel.axes if traffic.extents[axis.name] > 1]
        # The axis along which most bytes are contiguous. Of equals, the innermost.
        self.fastest = max(reversed(names), key=traffic.contiguous_bytes, default=None)
        self.parallel = traffic.by_stride(tuple(a.name for a in kernel.parallel), self.fastest)
        self.reduced = tuple(axis.name for axis in kernel.reduced)
        if not kernel.scans:
            self.reduced = traffic.by_stride(self.reduced, self.fastest)
        self.row_count = traffic.extent(self.parallel)
        self.row_size = traffic.extent(self.reduced)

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
    def __init__(self, kernel: Kernel, sizes: Facts, device: Capabilities, may_split: bool) -> None:
        super().__init__(kernel, sizes, device, may_split)
        heavy = self.traffic.heavy
        narrowest = min((stream.itemsize for stream in heavy), default=4)
        contiguous = self.fastest and any(s.strides[self.fastest] == 1 for s in heavy)
        self.lanes = min(WIDEST_ACCESS // narrowest, _MOST_LANES) if contiguous else 1
        if any(getattr(access, "atomic", False) for access in kernel.accesses):
            # Single atomics coalesce only between neighbouring threads.
            self.lanes = min(self.lanes, 4 if device.wide_atomics else 1)
        self.loads = [stream for stream in heavy if not stream.is_store]
        self.group = _clamp(_GROUP, device.subgroup_size, device.max_threads)
        self.threads_to_fill = device.processors * _THREADS_TO_FILL

    def steps(self, lanes: int, in_flight: int = _BYTES_IN_FLIGHT) -> int:
        loaded = lanes * sum(stream.itemsize for stream in self.loads)
        return _clamp(_power_below(in_flight // max(loaded, 8)), 1, 8)

    def row_lanes(self, axes: tuple[str, ...]) -> tuple[int, bool]:
        """The lanes along these axes, and whether they need peeling."""
        if not axes:
            return 1, False
        fitting = _power_dividing(self.traffic.divisor(axes[-1]), self.lanes)
        long = len(axes) == 1 and self.traffic.extent(axes) >= _SHORTEST_PEELED_ROW
        if fitting < self.lanes and long and not self.kernel.scans:
            return self.lanes, True
        return fitting, False

    def pointwise(self) -> Schedule:
        x_axes, r_axes = self.parallel[:0], self.parallel
        lanes, peeled = self.row_lanes(r_axes)
        if lanes < self.lanes and r_axes:
            lanes, peeled = self.lanes, True
            if self.traffic.extents[r_axes[-1]] >= 4 * self.group:
                # Long odd rows are peeled one by one. Short ones run together, and each lane
                # works out its own row.
                x_axes, r_axes = r_axes[:-1], r_axes[-1:]
        total = self.traffic.extent(self.parallel)
        spare = _power_below(total // (lanes * self.threads_to_fill))
        steps = min(self.steps(lanes, _BYTES_IN_FLIGHT // 2), spare)
        chunks = _ceil_div(self.traffic.extent(r_axes), lanes * steps)
        threads = _clamp(_power_above(chunks), self.device.subgroup_size, self.group)
        return Schedule(x_axes, r_axes, "r", lanes, steps, 1, threads, peeled)

    def transpose(self) -> Schedule | None:
        """Each thread turns a square block around in its registers."""
        if not (crossing := self.crossing_axes()):
            return None
        stored, loaded = crossing
        lanes = _power_dividing(self.traffic.divisor(stored), self.lanes)
        steps = _power_dividing(self.traffic.divisor(loaded), self.lanes)
        steps = steps if steps > 1 else 4
        x_threads = 8 if lanes > 1 else 32
        wanted = _power_above(_ceil_div(self.traffic.extents[loaded], steps))
        r_threads = _clamp(wanted, 1, max(self.group // 2 // x_threads, 1))
        x_threads = max(self.group // 2, self.device.subgroup_size) // r_threads
        x_axes = self.without(stored, loaded)
        return Schedule(x_axes, (loaded,), "x", lanes, steps, x_threads, r_threads)

    def rows(self) -> Schedule:
        lanes, peeled = self.row_lanes(self.reduced)
        chunks = _ceil_div(self.row_size, lanes)
        # More threads than the row's registers call for only help while the device is not full.
        idle = self.threads_to_fill // self.row_count
        passes = self.passes()
        most_steps = max(_ROW_REGISTERS // (lanes * max(len(self.loads), 1)), 1)
        most_steps = min(most_steps, 8) if passes > 1 else self.steps(lanes)
        threads = max(
            _power_above(_ceil_div(chunks, most_steps)),
            min(_power_above(chunks), _power_below(idle), self.group),
            min(_power_above(chunks), 8),
        )
        part = None
        if threads <= (self.device.max_threads if passes > 1 else self.group):
            steps = _ceil_div(chunks, threads)
        else:
            threads, steps = self.group, self.steps(lanes)
            if passes > 1:  # Few rows in flight are likelier to be in the cache for the next pass.
                threads = self.device.max_threads
            parts = max(
                self.threads_to_fill // (threads * self.row_count),
                _ceil_div(self.row_size, threads * _LONGEST_SERIAL_SUM),
            )
            if self.may_split and parts > 1 and chunks > 4 * threads * steps:
                threads = self.group
                trip = threads * steps * lanes
                parts = max(parts, 4 * self.threads_to_fill // (threads * self.row_count))
                part = _ceil_div(self.row_size, parts * trip) * trip
        if part and can_chain(self.kernel, self.device):
            return Schedule(
                self.parallel, self.reduced, "r", lanes, steps, 1, threads, chained=True
            )
        x_threads = min(self.group // 2 // threads, _power_above(self.row_count))
        x_threads = max(x_threads, self.device.subgroup_size // threads, 1)
        return Schedule(
            self.parallel, self.reduced, "r", lanes, steps, x_threads, threads, peeled, part
        )

    def passes(self) -> int:
        """How often a row that is not kept in registers is read."""
        kernel = self.kernel
        needs: dict[int, list[int]] = {}
        for at, state in kernel.reductions.items():
            needs.setdefault(kernel.stages[at] - 1, []).extend(state.operands)
        final = [at for e in kernel.effects if e.scope is Scope.ELEMENT for at in e.inputs()]
        needs.setdefault(max([*needs, *(kernel.stages[at] for at in final)], default=0), []).extend(
            final
        )
        streams = {
            at
            for at, axes in enumerate(kernel.dependence)
            if isinstance(kernel.values[at], Load) and axes & set(self.reduced)
        }
        return sum(
            not streams.isdisjoint(kernel.closure(roots, kernel.reductions))
            for roots in needs.values()
        )

    def rows_and_columns(self) -> Schedule:
        """Few threads stay resident, since each holds sums, a row and the next row."""
        lanes = _power_dividing(self.traffic.divisor(self.reduced[-1]), self.lanes)
        chunks = _ceil_div(self.row_size, lanes)
        most = min(_RESIDENT_THREADS, self.device.max_threads)
        options = [min(_power_above(_ceil_div(chunks, steps)), most) for steps in (2, 3)]
        threads = min(options, key=lambda threads: -chunks % threads)
        x_threads = max(self.group // threads, 1)
        resident = max(_RESIDENT_THREADS // (threads * x_threads), 1)
        shape = lanes, _ceil_div(chunks, threads), x_threads, threads
        return Schedule(
            self.parallel, self.reduced, "r", *shape, resident=resident, prefetches=True
        )

    def columns(self) -> Schedule:
        assert self.fastest is not None
        lanes = _power_dividing(self.traffic.divisor(self.fastest), self.lanes)
        # Where there is little to read, more threads matter more than wide loads.
        total = self.row_count * self.row_size
        lanes = min(lanes, _power_below(total // (8 * self.threads_to_fill)))
        columns = _ceil_div(self.row_count, lanes)
        steps = min(self.steps(lanes), _power_above(self.row_size))
        wanted = _power_below(_ceil_div(self.threads_to_fill, columns))
        useful = _power_above(_ceil_div(self.row_size, steps))
        # A subgroup reads at least 128 contiguous bytes where the columns allow.
        narrowest = min(_power_above(columns), max(32 // lanes, 8))
        r_threads = 1 if self.kernel.scans else min(wanted, useful, max(self.group // narrowest, 1))
        x_threads = min(self.group // r_threads, _power_above(columns))
        x_threads = max(x_threads, self.device.subgroup_size // r_threads)
        parts = max(
            self.threads_to_fill // (columns * r_threads),
            _ceil_div(self.row_size, r_threads * _LONGEST_SERIAL_SUM),
        )
        trip = r_threads * steps
        part = None
        if self.may_split and parts > 1 and self.row_size > 8 * trip:
            part = max(_ceil_div(self.row_size, parts * trip), 4) * trip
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

    def pointwise(self) -> Schedule:
        axes = self.parallel
        inner = 1 if axes and self.traffic.extents[axes[-1]] >= 4 else len(axes)
        x_axes, r_axes = axes[: len(axes) - inner], axes[len(axes) - inner :]
        return Schedule(x_axes, r_axes, "r", min(_LOOP_LANES, self.traffic.extent(r_axes)))

    def transpose(self) -> Schedule | None:
        if not (crossing := self.crossing_axes()):
            return None
        x_axes = self.without(*crossing)
        return Schedule(x_axes, crossing[1:], "x", self.lanes_within(x_axes, 32), steps=16)

    def part(self, groups: int, serial_limit: int, multiple: int) -> int | None:
        """Splits to give every core work, and to keep rounding error down."""
        total = self.row_count * self.row_size
        wanted = min(self.device.processors, total // _ELEMENTS_IN_A_TASK) // groups
        parts = max(wanted, _ceil_div(self.row_size, serial_limit))
        if not self.may_split or parts < 2:
            return None
        return max(_ceil_div(self.row_size, parts * multiple) * multiple, 2)

    def rows(self) -> Schedule:
        lanes = self.lanes_within(self.reduced, _SUM_LANES)
        serial_limit = _LONGEST_SERIAL_SUM * (2 if self.kernel.scans else lanes)
        part = self.part(self.row_count, serial_limit, lanes)
        return Schedule(self.parallel, self.reduced, "r", lanes, part=part)

    def rows_and_columns(self) -> Schedule:
        lanes = self.lanes_within(self.reduced, _SUM_LANES)
        resident = _ceil_div(self.row_count, self.device.processors * _LONGEST_SERIAL_SUM)
        return Schedule(self.parallel, self.reduced, "r", lanes, resident=resident)

    def columns(self) -> Schedule:
        lanes = self.lanes_within(self.parallel, 8 * _SUM_LANES)
        part = self.part(_ceil_div(self.row_count, lanes), _LONGEST_SERIAL_SUM, 1)
        return Schedule(self.parallel, self.reduced, "x", lanes, part=part)
