"""Prints values and effects at one place in a kernel, for all of a thread's lanes and steps."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from slang_inductor.codegen.printing import states
from slang_inductor.codegen.printing.expressions import (
    application,
    convert,
    element_type,
    literal,
    string_literal,
    value_type,
)
from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.codegen.schedules.geometry import Geometry
from slang_inductor.codegen.schedules.lanes import Lanes
from slang_inductor.ir import (
    Apply,
    Call,
    Check,
    Computed,
    Constant,
    DType,
    Effect,
    Field,
    Index,
    IndexValue,
    Invoke,
    IsNegative,
    Load,
    Reduce,
    Scalar,
    Scan,
    Store,
    Var,
    dtype_of,
    range_of,
)
from slang_inductor.ir.index import Atom

_UNSIGNED_CALLS = {"div": "quot", "mod": "rem"}
_SIGNED_CALLS = {"div": "floorDivide", "mod": "remainder", "min": "minimum", "max": "maximum"}


@dataclass
class Cursor:
    """Where code is being printed. Its loop variables are always called `step` and `lane`."""

    lanes: Lanes
    names: dict[int, str]
    """The text of each value that is at hand: one that was computed, and is still in scope."""
    steps: int = 1
    position: str | None = None
    """The text of r, for the first lane of the current step."""
    guard: str | None = None
    live_lanes: str | None = None
    """How many lanes have an element, if not all."""
    tag: str = ""
    """Sets this place's variables apart from those of another in the same scope."""

    @property
    def step_shape(self) -> str:
        """What makes a variable an array with an item for each step."""
        return f"[{self.steps}]" if self.steps > 1 else ""

    @property
    def at_step(self) -> str:
        return "[step]" if self.steps > 1 else ""

    @property
    def at_lane(self) -> str:
        return "[lane]" if self.lanes.count > 1 else ""


@dataclass
class Wanted:
    """What to print: `values` and `effects`, with all that they need and is not at hand."""

    values: Collection[int] = ()
    effects: Sequence[Effect] = ()
    keep: Collection[int] = ()
    """If one of these gets computed, it stays at hand for what is printed later."""
    declared: Sequence[int] = ()
    """Values whose variables were declared earlier, in an outer scope."""
    before_lanes: list[str] = field(default_factory=list)
    after_lanes: list[str] = field(default_factory=list)
    each_lane: list[Callable[[dict[int, str]], None]] = field(default_factory=list)
    """Each prints more for a lane, given the text of every value."""
    result: int | None = None
    """A value to return at the end, where there is one lane."""

    def roots(self) -> list[int]:
        return [*self.values, *(used for effect in self.effects for used in effect.inputs())]


_Geometry = TypeVar("_Geometry", bound=Geometry)


class BodyPrinter(Generic[_Geometry]):
    def __init__(self, out: Writer, geometry: _Geometry) -> None:
        self.out = out
        self.geometry = geometry
        self.kernel = geometry.kernel
        self.checks = self.kernel.checks
        """A failure is reported as a place among these."""
        self.index_dtype = DType.INT64 if geometry.needs_int64 else DType.INT32
        self.index_type = value_type(self.index_dtype)

    def free_names(self) -> dict[int, str]:
        """The values that need no statement."""
        names = {}
        for at, value in enumerate(self.kernel.values):
            if isinstance(value, Constant):
                names[at] = literal(value.dtype, value.value)
            elif isinstance(value, Scalar):
                names[at] = value.name
        return names

    def print_numbers(self) -> None:
        """Names the sizes and scalars in `args`."""
        for name in self.kernel.sizes:
            self.out.line(f"let {name} = {self.index_type}(args.{name});")
        for scalar in self.kernel.scalars:
            decoded = f"{element_type(scalar.dtype)}.decode(args.{scalar.name})"
            self.out.line(f"{value_type(scalar.dtype)} {scalar.name} = {decoded};")

    def name_state(self, names: dict[int, str], at: int, text: str) -> None:
        state = self.kernel.values[at]
        assert isinstance(state, Reduce | Scan)
        names[at] = text
        for position, value in enumerate(self.kernel.values):
            if isinstance(value, Field) and value.state == at:
                names[position] = states.field(text, state, value.position)

    def index(
        self, index: Index, names: dict[int, str] | None = None, lanes: Lanes | None = None
    ) -> str:
        """The index at the first lane or, given `lanes`, at the current one."""

        def show(atom: Atom) -> str:
            step = lanes.atom_step(atom) if lanes else 0
            match atom:
                case Computed(value):
                    assert names is not None
                    return f"{self.index_type}({names[value]})"
                case Var(name):
                    text = name
                case Call(function, left, right):
                    inner = lanes if step is None else None
                    operands = ", ".join(self.index(side, names, inner) for side in (left, right))
                    self.out.modules.add("integer")
                    signed = any(range_of(s, self.geometry.facts).low < 0 for s in (left, right))
                    unsigned = None if signed else _UNSIGNED_CALLS.get(function)
                    text = f"{unsigned or 'integer.' + _SIGNED_CALLS[function]}({operands})"
            return f"({text} + lane)" if step else text

        return index.format(show, lambda number: literal(self.index_dtype, number), " * ")

    @contextlib.contextmanager
    def step_loop(self, cursor: Cursor, *, guarded: bool = True) -> Iterator[None]:
        loop = f"[unroll] for (int step = 0; step < {cursor.steps}; step++)"
        scope = "" if cursor.position else None
        with self.out.block(loop if cursor.steps > 1 else scope):
            if cursor.position:
                self.out.line(f"let r = {cursor.position};")
            with self.out.block(f"if ({cursor.guard})" if cursor.guard and guarded else None):
                yield

    @contextlib.contextmanager
    def lane_loop(self, cursor: Cursor) -> Iterator[None]:
        count, live = cursor.lanes.count, cursor.live_lanes
        if count == 1:
            yield
        elif self.geometry.device.serial:
            if live:
                self.out.modules.add("integer")
            limit = f"integer.minimum<{self.index_type}>({count}, {live})" if live else count
            with self.out.block(f"for (int lane = 0, lanes = int({limit}); lane < lanes; lane++)"):
                yield
        else:
            with (
                self.out.block(f"[unroll] for (int lane = 0; lane < {count}; lane++)"),
                self.out.block(f"if (lane < {live})" if live else None),
            ):
                yield

    def declare(self, cursor: Cursor, values: Sequence[int], print: bool = True) -> dict[int, str]:
        """Makes room for values in every step and lane. Returns the text of each."""
        names = {}
        for at in values:
            form = self._whole_form(at, cursor)
            by_lane = at in cursor.lanes.varying and not form
            shape = cursor.step_shape + (f"[{cursor.lanes.count}]" if by_lane else "")
            name = self.name(at) + cursor.tag
            if print:
                self.out.line(f"{form or self._type(at)} {name}{shape};")
            names[at] = name + cursor.at_step + ("[lane]" if by_lane else self._pick(at, form))
        return names

    def print_turned(self, cursor: Cursor, at: int) -> None:
        """Loads with the steps innermost, so that each lane is done with a line of the cache before
        the next lane's can evict it.
        """
        own = self.declare(cursor, [at])
        with self.lane_loop(cursor), self.step_loop(cursor):
            self.out.line(f"{own[at]} = {self._value(at, cursor.names, cursor.lanes)};")
        cursor.names |= own

    def print(self, cursor: Cursor, wanted: Wanted) -> None:
        """Within the loop over steps, it prints what all lanes share, and the wide loads; then the
        loop over lanes; and then the wide stores, whose lanes that loop has gathered.
        """
        needed = self.kernel.closure(wanted.roots(), known=cursor.names)
        if not (needed or wanted.effects or wanted.each_lane) and wanted.result is None:
            return
        varying = cursor.lanes.varying
        whole = {at for at in needed if self._whole_form(at, cursor)}
        per_lane = [at for at in needed if at in varying and at not in whole]
        nested = bool(cursor.position or cursor.guard)
        lasting = [at for at in needed if at in wanted.keep and (nested or at in per_lane)]
        kept = self.declare(cursor, lasting) | self.declare(cursor, wanted.declared, print=False)
        names = cursor.names | kept

        def define(at: int, text: str) -> None:
            if at in kept:
                all_lanes = self.name(at) + cursor.tag + cursor.at_step
                self.out.line(f"{all_lanes if at in whole else kept[at]} = {text};")
            else:
                self.out.line(f"let {self.name(at)} = {text};")
                names[at] = self.name(at) + self._pick(at, at in whole)

        once = [e for e in wanted.effects if isinstance(e, Check) and e.condition not in varying]
        wide = [
            e
            for e in wanted.effects
            if isinstance(e, Store) and self.geometry.is_wide(e, cursor.lanes)
        ]
        narrow = [effect for effect in wanted.effects if effect not in once and effect not in wide]
        with self.step_loop(cursor):
            for at in needed:
                if at not in per_lane:
                    define(
                        at,
                        self._all_lanes(at, names, cursor)
                        if at in whole
                        else self._value(at, names),
                    )
            for check in once:
                self._effect(check, names, cursor.lanes)
            for n, store in enumerate(wide):
                self.out.line(f"{value_type(store.dtype)} result{n}[{cursor.lanes.count}];")
            for statement in wanted.before_lanes:
                self.out.line(statement)
            if per_lane or wide or narrow or wanted.each_lane:
                with self.lane_loop(cursor):
                    for at in per_lane:
                        define(at, self._value(at, names, cursor.lanes))
                    for more in wanted.each_lane:
                        more(names)
                    for n, store in enumerate(wide):
                        self.out.line(f"result{n}[lane] = {self._stored(store, names)};")
                    for effect in narrow:
                        self._effect(effect, names, cursor.lanes)
            for statement in wanted.after_lanes:
                self.out.line(statement)
            for n, store in enumerate(wide):
                method = f"{'atomicAdd' if store.atomic else 'store'}Wide<{cursor.lanes.count}>"
                call = f"{method}({self.index(store.index, names)}, result{n})"
                self._masked(store, names, f"args.{store.buffer}.{call};")
            if wanted.result is not None:
                self.out.line(f"return {names[wanted.result]};")
        in_scope = (at for at in needed if at in kept or (not nested and at not in per_lane))
        cursor.names.update({at: names[at] for at in in_scope})

    def _pick(self, at: int, is_whole: object) -> str:
        """From all lanes of a value. In a packet of neighbours, its users do that."""
        return "[lane]" if is_whole and getattr(self.kernel.values[at], "span", 1) == 1 else ""

    def name(self, at: int) -> str:
        match self.kernel.values[at]:
            case Load(_, buffer):
                return f"{buffer}_{at}"
            case Apply(_, op):
                return f"{op.removeprefix('quick_')}_{at}"
            case IsNegative():
                return f"test_{at}"
            case Invoke():
                return f"call_{at}"
            case Field():
                return f"result_{at}"
            case _:
                return f"index_{at}"

    def _type(self, at: int) -> str:
        value = self.kernel.values[at]
        return (
            f"{value.function}_Results"
            if isinstance(value, Invoke)
            else value_type(dtype_of(value))
        )

    def _whole_form(self, at: int, cursor: Cursor) -> str | None:
        """The type that holds all lanes of a value, if one call can make them."""
        value, lanes = self.kernel.values[at], cursor.lanes
        if isinstance(value, Load) and self.geometry.is_wide(value, lanes):
            return f"Packet<{element_type(value.dtype)}, {lanes.count * value.span}>"
        if isinstance(value, Apply) and value.op == "rand" and lanes.count % 4 == 0:
            seed, position = value.operands[0], self.kernel.values[value.operands[1]]
            if isinstance(position, IndexValue) and not position.index.computed():
                usable = seed not in lanes.varying and lanes.is_run(position.index, 4)
                return f"Array<float, {lanes.count}>" if usable else None
        return None

    def _all_lanes(self, at: int, names: dict[int, str], cursor: Cursor) -> str:
        value, count = self.kernel.values[at], cursor.lanes.count
        if isinstance(value, Load):
            method = f"loadWide<{count * value.span}>"
            return self._load(value, method, names)
        assert isinstance(value, Apply)
        seed, position = value.operands
        self.out.modules.add("random")
        return f"random.randWide<{count}>({names[seed]}, {self._value(position, names)})"

    def _value(self, at: int, names: dict[int, str], lanes: Lanes | None = None) -> str:
        match value := self.kernel.values[at]:
            case IndexValue(dtype, index):
                return convert(self.index(index, names, lanes), self.index_dtype, dtype)
            case IsNegative(index):
                return f"{self.index(index, names, lanes)} < 0"
            case Load():
                return self._load(value, "load", names, lanes)
            case Apply(_, "element" | "word" as op, [packet, place]):
                load = self.kernel.values[packet]
                assert isinstance(load, Load)
                stride = load.span * load.dtype.itemsize // 4 if op == "word" else load.span
                where = f"{stride} * lane + {names[place]}" if lanes else names[place]
                return names[packet] + (f".word({where})" if op == "word" else f"[{where}]")
            case Apply(_, _, operands):
                texts = [names[used] for used in operands]
                return application(self.out, value, self.kernel.values, texts)
            case Invoke(function, operands):
                return f"{function}({', '.join(names[used] for used in operands)})"
            case Field(_, state, position) if isinstance(self.kernel.values[state], Invoke):
                return f"{names[state]}.r{position}"
            case _:
                raise AssertionError(f"{value} should have been named before its use")

    def _load(
        self, load: Load, method: str, names: dict[int, str], lanes: Lanes | None = None
    ) -> str:
        mask = "" if load.mask is None else f", {names[load.mask]}"
        return f"args.{load.buffer}.{method}({self._place(load.index, names, lanes)}{mask})"

    def _place(self, index: Index, names: dict[int, str], lanes: Lanes | None) -> str:
        """SPIR-V's sums may wrap, so an instruction takes only an offset added in 64 bits."""
        offset = sum(number for atoms, number in index.terms if not atoms)
        if self.geometry.is_thin and offset > 0 and index.constant is None:
            return f"int64_t({self.index(index - offset, names, lanes)}) + {offset}"
        return self.index(index, names, lanes)

    def _stored(self, store: Store, names: dict[int, str]) -> str:
        dtype = dtype_of(self.kernel.values[store.value])
        return convert(names[store.value], dtype.computed, store.dtype.computed)

    def _masked(self, store: Store, names: dict[int, str], statement: str) -> None:
        self.out.line(statement if store.mask is None else f"if ({names[store.mask]}) {statement}")

    def _effect(self, effect: Effect, names: dict[int, str], lanes: Lanes) -> None:
        if isinstance(effect, Check):
            alike = (at for at, each in enumerate(self.checks) if each.message == effect.message)
            code = next(alike) + 1
            is_index = literal(DType.BOOL, effect.failure == "index")
            failure = f"fail({code}, {is_index})"
            if effect.failure == "assertion":
                failure = f"refuse({code}, {string_literal(effect.message)})"
            self.out.line(f"if (!{names[effect.condition]}) args.status.{failure};")
            return
        assert isinstance(effect, Store), "a chain is printed with its scan"
        # A bool often has its value already.
        is_scattered_bool = effect.dtype is DType.BOOL and bool(effect.index.computed())
        method = "storeIfNew" if is_scattered_bool and not self.geometry.device.serial else "store"
        if effect.atomic:
            method = "add" if self.geometry.owns_columns else "atomicAdd"
        arguments = f"{self.index(effect.index, names, lanes)}, {self._stored(effect, names)}"
        self._masked(effect, names, f"args.{effect.buffer}.{method}({arguments});")
