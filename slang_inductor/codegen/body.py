"""Prints values and effects at one place in a kernel, for all of a thread's lanes and steps."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from slang_inductor.codegen import states
from slang_inductor.codegen.capabilities import Capabilities
from slang_inductor.codegen.expressions import (
    application,
    convert,
    element_type,
    literal,
    value_type,
)
from slang_inductor.codegen.lanes import Lanes
from slang_inductor.codegen.writer import Writer
from slang_inductor.ir import (
    Apply,
    Call,
    Check,
    Computed,
    Constant,
    DType,
    Effect,
    Facts,
    Field,
    Index,
    IndexValue,
    Invoke,
    IsNegative,
    Kernel,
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
class Place:
    """Where code is being printed. Its loop variables are always called `step` and `lane`."""

    lanes: Lanes
    names: dict[int, str]
    """The text of each value that is at hand here."""
    steps: int = 1
    position: str | None = None
    """What r is in each step."""
    guard: str | None = None
    live_lanes: str | None = None
    """How many lanes have an element, if not all."""
    tag: str = ""
    """Sets this place's variables apart from those of another in the same scope."""

    @property
    def at_step(self) -> str:
        return "[step]" if self.steps > 1 else ""

    @property
    def at_lane(self) -> str:
        return "[lane]" if self.lanes.count > 1 else ""


@dataclass
class Work:
    """What to print: `values` and `effects`, with all that they need and is not at hand."""

    values: Collection[int] = ()
    effects: Sequence[Effect] = ()
    keep: Collection[int] = ()
    """Those of these that get computed stay at hand."""
    declared: Sequence[int] = ()
    """These have their variables already."""
    before_lanes: list[str] = field(default_factory=list)
    after_lanes: list[str] = field(default_factory=list)
    each_lane: list[Callable[[dict[int, str]], None]] = field(default_factory=list)
    """Each prints more for a lane, given the text of every value."""

    def roots(self) -> list[int]:
        return [*self.values, *(used for effect in self.effects for used in effect.inputs())]


class Setting(Protocol):
    """What printing needs to know of a kernel under its schedule."""

    @property
    def kernel(self) -> Kernel: ...
    @property
    def facts(self) -> Facts: ...
    @property
    def device(self) -> Capabilities: ...
    @property
    def needs_int64(self) -> bool: ...
    def is_wide(self, access: Load | Store, lanes: Lanes) -> bool: ...


_Setting = TypeVar("_Setting", bound=Setting)


class BodyPrinter(Generic[_Setting]):
    def __init__(self, out: Writer, tiling: _Setting) -> None:
        self.out = out
        self.tiling = tiling
        self.kernel = tiling.kernel
        self.index_dtype = DType.INT64 if tiling.needs_int64 else DType.INT32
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

    def print_arguments(self, streams: Callable[[str], bool] = lambda _: False) -> None:
        """Every field takes 8 bytes, in the order that `Dispatch` documents."""
        kernel = self.kernel
        with self.out.block("struct Arguments"):
            for name, dtype in kernel.buffers.items():
                kind = "Output" if name in kernel.writes else "Stream" if streams(name) else "Input"
                self.out.line(f"{kind}<{element_type(dtype)}> {name};")
            if kernel.checks:
                self.out.line("Status status;")
            for name in (*kernel.sizes, *(scalar.name for scalar in kernel.scalars)):
                self.out.line(f"int64_t {name};")
        self.out.line()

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
                    signed = any(range_of(s, self.tiling.facts).low < 0 for s in (left, right))
                    unsigned = None if signed else _UNSIGNED_CALLS.get(function)
                    text = f"{unsigned or 'integer.' + _SIGNED_CALLS[function]}({operands})"
            return f"({text} + lane)" if step else text

        return index.format(show, lambda number: literal(self.index_dtype, number), " * ")

    @contextlib.contextmanager
    def step_loop(self, place: Place, *, guarded: bool = True) -> Iterator[None]:
        loop = f"[unroll] for (int step = 0; step < {place.steps}; step++)"
        scope = "" if place.position else None
        with self.out.block(loop if place.steps > 1 else scope):
            if place.position:
                self.out.line(f"let r = {place.position};")
            with self.out.block(f"if ({place.guard})" if place.guard and guarded else None):
                yield

    @contextlib.contextmanager
    def lane_loop(self, place: Place) -> Iterator[None]:
        count, live = place.lanes.count, place.live_lanes
        if count == 1:
            yield
        elif self.tiling.device.serial:
            limit = f"integer.minimum<{self.index_type}>({count}, {live})" if live else count
            with self.out.block(f"for (int lane = 0, lanes = int({limit}); lane < lanes; lane++)"):
                yield
        else:
            with (
                self.out.block(f"[unroll] for (int lane = 0; lane < {count}; lane++)"),
                self.out.block(f"if (lane < {live})" if live else None),
            ):
                yield

    def declare(self, place: Place, values: Sequence[int], print: bool = True) -> dict[int, str]:
        """Makes room for values in every step and lane. Returns the text of each."""
        names = {}
        for at in values:
            form = self._whole_form(at, place)
            by_lane = at in place.lanes.varying and not form
            shape = f"[{place.steps}]" * (place.steps > 1) + f"[{place.lanes.count}]" * by_lane
            name = self.name(at) + place.tag
            if print:
                self.out.line(f"{form or self._type(at)} {name}{shape};")
            names[at] = name + place.at_step + "[lane]" * bool(by_lane or form)
        return names

    def print(self, place: Place, work: Work) -> None:
        needed = self.kernel.closure(work.roots(), known=place.names)
        if not (needed or work.effects or work.each_lane):
            return
        varying = place.lanes.varying
        whole = {at for at in needed if self._whole_form(at, place)}
        per_lane = [at for at in needed if at in varying and at not in whole]
        nested = bool(place.position or place.guard)
        lasting = [at for at in needed if at in work.keep and (nested or at in per_lane)]
        kept = self.declare(place, lasting) | self.declare(place, work.declared, print=False)
        names = place.names | kept

        def define(at: int, text: str) -> None:
            if at in kept:
                self.out.line(f"{kept[at].removesuffix('[lane]' * (at in whole))} = {text};")
            else:
                self.out.line(f"let {self.name(at)} = {text};")
                names[at] = self.name(at) + "[lane]" * (at in whole)

        once = [e for e in work.effects if isinstance(e, Check) and e.condition not in varying]
        wide = [
            e for e in work.effects if isinstance(e, Store) and self.tiling.is_wide(e, place.lanes)
        ]
        narrow = [effect for effect in work.effects if effect not in once and effect not in wide]
        with self.step_loop(place):
            for at in needed:
                if at not in per_lane:
                    define(
                        at,
                        self._all_lanes(at, names, place)
                        if at in whole
                        else self._value(at, names),
                    )
            for check in once:
                self._effect(check, names, place.lanes)
            for n, store in enumerate(wide):
                self.out.line(f"{value_type(store.dtype)} result{n}[{place.lanes.count}];")
            for statement in work.before_lanes:
                self.out.line(statement)
            if per_lane or wide or narrow or work.each_lane:
                with self.lane_loop(place):
                    for at in per_lane:
                        define(at, self._value(at, names, place.lanes))
                    for more in work.each_lane:
                        more(names)
                    for n, store in enumerate(wide):
                        self.out.line(f"result{n}[lane] = {self._stored(store, names)};")
                    for effect in narrow:
                        self._effect(effect, names, place.lanes)
            for statement in work.after_lanes:
                self.out.line(statement)
            for n, store in enumerate(wide):
                method = f"{'atomicAdd' if store.atomic else 'store'}Wide<{place.lanes.count}>"
                call = f"{method}({self.index(store.index, names)}, result{n})"
                self._masked(store, names, f"args.{store.buffer}.{call};")
        in_scope = (at for at in needed if at in kept or (not nested and at not in per_lane))
        place.names.update({at: names[at] for at in in_scope})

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

    def _whole_form(self, at: int, place: Place) -> str | None:
        """The type that holds all lanes of a value, if one call can make them."""
        value, lanes = self.kernel.values[at], place.lanes
        if isinstance(value, Load) and self.tiling.is_wide(value, lanes):
            return f"Packet<{element_type(value.dtype)}, {lanes.count}>"
        if isinstance(value, Apply) and value.op == "rand" and lanes.count % 4 == 0:
            seed, position = value.operands[0], self.kernel.values[value.operands[1]]
            if isinstance(position, IndexValue) and not position.index.computed():
                usable = seed not in lanes.varying and lanes.is_run(position.index, 4)
                return f"Array<float, {lanes.count}>" if usable else None
        return None

    def _all_lanes(self, at: int, names: dict[int, str], place: Place) -> str:
        value, count = self.kernel.values[at], place.lanes.count
        if isinstance(value, Load):
            return self._load(value, f"loadWide<{count}>", self.index(value.index, names), names)
        assert isinstance(value, Apply)
        seed, position = value.operands
        return f"random.randWide<{count}>({names[seed]}, {self._value(position, names)})"

    def _value(self, at: int, names: dict[int, str], lanes: Lanes | None = None) -> str:
        match value := self.kernel.values[at]:
            case IndexValue(dtype, index):
                return convert(self.index(index, names, lanes), self.index_dtype, dtype)
            case IsNegative(index):
                return f"{self.index(index, names, lanes)} < 0"
            case Load(_, _, index):
                return self._load(value, "load", self.index(index, names, lanes), names)
            case Apply(_, _, operands):
                return application(value, self.kernel.values, [names[used] for used in operands])
            case Invoke(function, operands):
                return f"{function}({', '.join(names[used] for used in operands)})"
            case Field(_, state, position) if isinstance(self.kernel.values[state], Invoke):
                return f"{names[state]}.r{position}"
            case _:
                raise AssertionError(f"{value} should have been named before its use")

    def _load(self, load: Load, method: str, index: str, names: dict[int, str]) -> str:
        mask = "" if load.mask is None else f", {names[load.mask]}"
        return f"args.{load.buffer}.{method}({index}{mask})"

    def _stored(self, store: Store, names: dict[int, str]) -> str:
        dtype = dtype_of(self.kernel.values[store.value])
        return convert(names[store.value], dtype.computed, store.dtype.computed)

    def _masked(self, store: Store, names: dict[int, str], statement: str) -> None:
        self.out.line(statement if store.mask is None else f"if ({names[store.mask]}) {statement}")

    def _effect(self, effect: Effect, names: dict[int, str], lanes: Lanes) -> None:
        if isinstance(effect, Check):
            code = self.kernel.checks.index(effect) + 1
            is_index = literal(DType.BOOL, effect.failure == "index")
            self.out.line(f"if (!{names[effect.condition]}) args.status.fail({code}, {is_index});")
            return
        method = "atomicAdd" if effect.atomic else "store"
        arguments = f"{self.index(effect.index, names, lanes)}, {self._stored(effect, names)}"
        self._masked(effect, names, f"args.{effect.buffer}.{method}({arguments});")
