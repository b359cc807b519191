"""Prints the running states of a pass over a row: reductions, scans and sums down columns."""

import collections
import functools

from slang_inductor.codegen.counts import power_above
from slang_inductor.codegen.printing import states
from slang_inductor.codegen.printing.body import BodyPrinter, Cursor, Wanted
from slang_inductor.codegen.printing.expressions import value_type
from slang_inductor.codegen.printing.grid import GridPrinter
from slang_inductor.ir import Apply, Index, Reduce, Scope, Store


def _each(count: int, first: int = 0, variable: str = "lane") -> str:
    return f"[unroll] for (int {variable} = {first}; {variable} < {count}; {variable}++)"


class _FoldPrinter:
    def __init__(self, body: BodyPrinter, grid: GridPrinter) -> None:
        self.body, self.grid, self.line = body, grid, body.out.line
        self.modules = body.out.modules
        self.geometry, self.kernel, self.schedule = (
            body.geometry,
            body.kernel,
            body.geometry.schedule,
        )

    def exchange(
        self, array: str, kind: str, count: int, state_bytes: int, *, along_r: bool
    ) -> None:
        """Merges each of a thread's `count` states with those of the threads along r, or x."""
        schedule = self.schedule
        threads = schedule.r_threads // schedule.cluster, schedule.x_threads
        members, others = threads[:: 1 if along_r else -1]
        if members == 1:
            return
        stride = others if along_r == self.grid.by_column else 1
        in_subgroup = min(members, max(self.geometry.device.subgroup_size // stride, 1))
        each_bytes = state_bytes * schedule.threads // in_subgroup
        room = self.geometry.exchange_bytes // each_bytes
        at_once = max(n for n in range(1, count + 1) if count % n == 0 and n <= max(room, 1))
        team = f"{kind}, {count}, {at_once}, {schedule.threads}, {stride}, {members}"
        self.modules.add("group")
        self.line(f"reduceAcross<{team}>({array}, thread);")
        shared = self.body.out.shared
        if members > in_subgroup:
            shared[f"{kind}, {at_once}, {schedule.threads // in_subgroup}"] = at_once * each_bytes
        if schedule.cluster > 1:
            team = f"{kind}, {count}, {schedule.cluster}"
            self.line(f"reduceAcrossCluster<{team}>({array}, thread, int(rank));")
            shared[f"cluster of {team}"] = count * schedule.cluster * state_bytes


class Reductions(_FoldPrinter):
    """The reductions of one pass: each thread's own states, and then their merging."""

    def __init__(self, body: BodyPrinter, grid: GridPrinter, reductions: dict[int, Reduce]) -> None:
        super().__init__(body, grid)
        self.reductions = reductions
        self.operands = [used for state in reductions.values() for used in self._given(state)]
        # A plain loop vectorises only if each lane has a state of its own.
        self.by_lane = self.schedule.lanes > 1 and (grid.by_column or self.geometry.device.serial)
        self.names = {at: f"{state.kind}_{at}" for at, state in reductions.items()}

    def _given(self, state: Reduce) -> tuple[int, ...]:
        """What each element is added as: its operands, or the two factors of a product's term."""
        term = self.kernel.values[state.operands[0]]
        is_product = isinstance(term, Apply) and term.op == "dot" and self.schedule.outputs
        return (*term.inputs(),) if is_product else state.operands

    def declare(self) -> None:
        for at, state in self.reductions.items():
            kind, name, lanes = states.type_name(at, state), self.names[at], self.schedule.lanes
            self.modules.add("reductions")
            if self.by_lane:
                self.line(f"{kind} {name}[{lanes}];")
                self.line(f"{_each(lanes)} {name}[lane] = {kind}.empty();")
            else:
                self.line(f"var {name} = {kind}.empty();")

    def add_to(self, wanted: Wanted, cursor: Cursor) -> None:
        for at, state in self.reductions.items():
            name, lanes = self.names[at], cursor.lanes.count
            # Adding an element to these two costs a division or an exponential. A thread's lanes
            # can share that, if they are added together.
            shares = state.kind in ("welford", "softmax") and len(state.operands) == 1 and lanes > 1
            if shares and not self.by_lane and not cursor.live_lanes:
                wanted.before_lanes.append(f"{value_type(state.dtypes[0])} {name}_items[{lanes}];")
                statement = f"{name}_items[lane] = {{}};"
                wanted.after_lanes.append(f"{name}.addAll({name}_items);")
            elif shares and self.by_lane and state.kind == "welford":
                wanted.before_lanes.append(f"let {name}_count = {name}[0].count + 1;")
                statement = f"{name}[lane].addAs({name}_count, {{}});"
            else:
                statement = f"{name}{'[lane]' if self.by_lane else ''}.add({{}});"
            wanted.each_lane.append(functools.partial(self._add, statement, state))

    def _add(self, statement: str, state: Reduce, names: dict[int, str]) -> None:
        self.line(statement.format(", ".join(names[used] for used in self._given(state))))

    def merge(self, row_names: dict[int, str]) -> None:
        """Merges the states of a row's lanes and threads, and names each result in `row_names`."""
        lanes, by_kind = self.schedule.lanes, collections.defaultdict(list)
        for at, state in self.reductions.items():
            kind, name = states.type_name(at, state), self.names[at]
            if self.by_lane and self.grid.by_column:
                self.exchange(name, kind, lanes, states.size(state), along_r=True)
                self.body.name_state(row_names, at, f"{name}[lane]")
                continue
            if self.by_lane:
                self.line(f"{_each(lanes, 1)} {name}[0] = {name}[0].merge({name}[lane]);")
            by_kind[kind].append(at)
            self.body.name_state(row_names, at, f"{name}[0]" if self.by_lane else name)
        for kind, alike in by_kind.items() if self.schedule.r_threads > 1 else ():
            array = f"{self.names[alike[0]]}_all"
            self.line(f"{kind} {array}[] = {{ {', '.join(self.names[at] for at in alike)} }};")
            if not (kind == "Sum<float>" and self._sum_for_first(array, alike)):
                size = states.size(self.reductions[alike[0]])
                self.exchange(array, kind, len(alike), size, along_r=True)
            for position, at in enumerate(alike):
                self.body.name_state(row_names, at, f"{array}[{position}]")

    def _sum_for_first(self, array: str, sums: list[int]) -> bool:
        """Prints the cheaper merge that serves a thin product's last pass, if this is that."""
        kernel, schedule = self.kernel, self.schedule
        by_element = (e for e in kernel.effects if e.scope is not Scope.ROW)
        last = max(kernel.stages)
        is_used_again = any(kernel.stages[at] == last for e in by_element for at in e.inputs())
        is_plain = schedule.cluster == 1 and not (schedule.resident or self.grid.by_column)
        near = min(schedule.r_threads, self.geometry.device.subgroup_size)
        room, far = power_above(len(sums)), schedule.r_threads // near
        needed = 4 * room * far * schedule.x_threads
        fits = is_plain and needed <= self.geometry.exchange_bytes and not is_used_again
        if schedule.outputs and fits and kernel.stages[sums[0]] == last:
            shape = len(sums), room, near, far, schedule.x_threads
            self.line(f"sumForFirst<{', '.join(map(str, shape))}>({array}, thread);")
            self.body.out.shared[array] = needed
            return True
        return False


class Scans(_FoldPrinter):
    def declare(self) -> None:
        lanes = self.schedule.lanes
        for at, scan in self.kernel.scans.items():
            shape = f"[{lanes}]" if self.grid.by_column and lanes > 1 else ""
            self.line(f"{states.type_name(at, scan)} carry_{at}{shape} = {{}};")

    def print(self, cursor: Cursor) -> None:
        """Scans this iteration's elements, and leaves the results at hand."""
        schedule = self.schedule
        for at, scan in self.kernel.scans.items():
            kind, items = states.type_name(at, scan), f"scan_{at}{cursor.at_step}"
            initial = " = {}" if schedule.r_threads > 1 else ""
            self.line(f"{kind} scan_{at}{cursor.step_shape}[{schedule.lanes}]{initial};")
            item = items + (cursor.at_lane or "[0]")
            collect = functools.partial(self._print_item, cursor, at, item)
            self.body.print(cursor, Wanted(scan.operands, each_lane=[collect]))
            if schedule.r_threads > 1:
                team = f"{kind}, {schedule.threads}, {schedule.r_threads}, {schedule.lanes}"
                subgroup = self.geometry.device.subgroup_size
                if schedule.r_threads > subgroup:
                    self.body.out.shared[kind] = states.size(scan) * schedule.threads // subgroup
                with self.body.step_loop(cursor, guarded=False):
                    start = (
                        Index.of("iteration" if schedule.chained else 0) * schedule.r_per_iteration
                    )
                    first = f"r == {self.grid.text(start + Index.of('rThread') * schedule.lanes)}"
                    self.line(f"scanAcross<{team}>({items}, carry_{at}, {first}, thread);")
            if schedule.chained:
                self._print_look_back(cursor, at, item)
            self.body.name_state(cursor.names, at, item)

    def _print_look_back(self, cursor: Cursor, at: int, item: str) -> None:
        [links] = (chain for chain in self.kernel.chains if chain.scan == at)
        self.modules.add("chain")
        self.body.out.shared[f"chain of {at}"] = states.size(self.kernel.scans[at])
        chain = f"args.{links.buffer}, {self.grid.text(links.index)}, iteration"
        self.line(f"let before_{at} = lookBack({chain}, carry_{at}, thread);")
        body = self.body
        with body.out.block("if (iteration > 0)"), body.step_loop(cursor), body.lane_loop(cursor):
            self.line(f"{item} = before_{at}.merge({item});")

    def _print_item(self, cursor: Cursor, at: int, item: str, names: dict[int, str]) -> None:
        scan, by_column = self.kernel.scans[at], self.grid.by_column
        self.line(f"{item} = {states.scan_item(at, scan, [names[i] for i in scan.operands])};")
        if self.schedule.r_threads == 1:
            carry = f"carry_{at}{cursor.at_lane if by_column else ''}"
            r = "r + lane" if cursor.at_lane and not by_column else "r"
            self.line(f"if ({r} > 0) {item} = {carry}.merge({item});")
            self.line(f"{carry} = {item};")


class ColumnSums(_FoldPrinter):
    """Each thread keeps a sum for each of its places in the row, over all rows of its group."""

    def __init__(self, body: BodyPrinter, grid: GridPrinter) -> None:
        super().__init__(body, grid)
        self.stores = [
            e for e in self.kernel.effects if isinstance(e, Store) and e.scope is Scope.COLUMN
        ]
        self.operands = [store.value for store in self.stores]

    def _lanes(self, store: Store) -> str:
        iteration = "[iteration]" if self.grid.loops else ""
        return f"{store.buffer}_sums{iteration}{'[step]' if self.schedule.steps > 1 else ''}"

    def _sum(self, store: Store) -> str:
        return f"{self._lanes(store)}[{'lane' if self.schedule.lanes > 1 else 0}].value"

    def declare(self) -> None:
        schedule = self.schedule
        shape = f"[{self.geometry.iterations}]" if self.grid.loops else ""
        shape += f"[{schedule.steps}]" if schedule.steps > 1 else ""
        for store in self.stores:
            self.modules.add("reductions")
            kind = f"Sum<{value_type(store.dtype)}>"
            declaration = f"{kind} {store.buffer}_sums{shape}[{schedule.lanes}]"
            if not self.grid.loops:
                self.line(f"{declaration} = {{}};")
                continue
            # Slang would spell out each of a long row's zeros, and g++ would take a minute.
            self.line(f"{declaration};")
            self.line(f"{self.grid.iteration_loop()} {store.buffer}_sums[iteration] = {{}};")

    def add_to(self, wanted: Wanted) -> None:
        def add(names: dict[int, str]) -> None:
            for store in self.stores:
                self.line(f"{self._sum(store)} += {names[store.value]};")

        if self.stores:
            wanted.each_lane.append(add)

    def store(self) -> None:
        if not self.stores:
            return
        self.line("let x = xGroup;")
        shared = self.schedule.x_threads > 1
        cursor = self.grid.bulk("xThread == 0" if shared else None)
        cursor.names = {store.value: self._sum(store) for store in self.stores}
        with self.body.out.block(self.grid.iteration_loop()):
            for store in self.stores if shared else ():
                with self.body.step_loop(cursor, guarded=False):
                    kind, size = f"Sum<{value_type(store.dtype)}>", max(store.dtype.itemsize, 4)
                    self.exchange(
                        self._lanes(store), kind, self.schedule.lanes, size, along_r=False
                    )
            self.body.print(cursor, Wanted(effects=self.stores))
