"""A launch as the dispatches of one family. A kernel with dynamic sizes gets a few variants."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sympy
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from slang_inductor.codegen.generate import AnySchedule, ScheduledKernel, choose, generate
from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import UnsupportedError
from slang_inductor.exported.numbers import Number
from slang_inductor.exporting.cases import SizeCase
from slang_inductor.exporting.families import Family
from slang_inductor.exporting.formulas import Formulas
from slang_inductor.exporting.launches import Address, AnyLaunch, KernelLaunch, UsersLaunch
from slang_inductor.ir import Check, Kernel, Range
from slang_inductor.runtime.planned.memory import ALIGNMENT
from slang_inductor.toolchain.choice import toolchain_for
from slang_inductor.tuning import records
from slang_inductor.tuning.keys import kernel_key
from slang_inductor.tuning.variants import size_class

# A variant serves sizes up to so many times the example's. One for each power of two, as under
# torch.compile, would make thousands of shaders.
_SCALES = (1 / 8, 1, 8, math.inf)

_Classes = tuple[Range, ...]


class InScratch(NamedTuple):
    """An address in the launch's own scratch memory."""

    offset: Number


class Status:
    """The address of the word in which a kernel reports a failed check."""


class FamilyDispatch(NamedTuple):
    shader: Shader
    checks: tuple[Check, ...]
    groups: Number
    """It is 0 at sizes that another variant serves."""
    work: Number
    arguments: list[Address | InScratch | Status | Number]
    waits: bool = False


def _bounds(size: sympy.Expr, ranges: dict[sympy.Symbol, ValueRanges[Any]]) -> ValueRanges[Any]:
    def quotient(dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
        """The range of a divisor may have zero in it, though none of its values is."""
        starts_at_zero = bound_sympy(divisor, ranges).lower == 0
        return FloorDiv(dividend, sympy.Max(divisor, 1) if starts_at_zero else divisor)

    bounds = bound_sympy(size.replace(FloorDiv, quotient), ranges)
    if not (bounds.lower.is_Integer and bounds.upper.is_Integer):
        raise UnsupportedError(
            f"A kernel has a size of {size}, for which no bound is known. Make the sizes behind it "
            "static, or declare them as multiples of a Dim."
        )
    return bounds


class Scheduling:
    """Of one case's launches, for one family."""

    def __init__(self, case: SizeCase, served: Number, family: Family, formulas: Formulas) -> None:
        self._case, self._served, self._family, self._formulas = case, served, family, formulas
        self._variants = functools.cache(self._variants_of)

    def dispatches(self, launch: AnyLaunch) -> tuple[list[FamilyDispatch], Number]:
        """Also returns the bytes of scratch memory, which do not shrink as a size grows."""
        if isinstance(launch, UsersLaunch):
            return [self._users(launch)], 0
        formulas, kernel = self._formulas, launch.kernel
        operands = dict(zip(kernel.buffers, launch.operands, strict=True))
        misaligned = (x for x, at in operands.items() if not (at.offset / WIDEST_ACCESS).is_integer)
        sizes = dict(zip(kernel.sizes, map(formulas.integer, launch.sizes), strict=True))
        found, most, left = list[FamilyDispatch](), [], self._served
        *special, general = self._variants(kernel, launch.sizes, frozenset(misaligned))
        for classes, scheduled in (*special, general):
            pairs = [*zip(sizes.items(), classes, strict=True)] if classes != general[0] else []
            fits = formulas.all(self._is_within(size, each) for (_, size), each in pairs)
            chosen, left = formulas.all([left, fits]), formulas.all([left, formulas.negation(fits)])
            bounded = sizes | {
                name: formulas.apply("min", x, each.high) for (name, x), each in pairs
            }
            places: dict[str, Any] = {**operands, "status": Status()}
            end: Number = 0
            for each in scheduled.scratch:
                places[each.name] = InScratch(end)
                size = formulas.index(each.size * each.dtype.itemsize, bounded)
                end = formulas.apply("add", end, formulas.rounded_up(size, ALIGNMENT))
            most.append(end)
            found += self._generated(launch, scheduled, chosen, places, sizes)
        return found, formulas.fold("max", most)

    def _is_within(self, size: Number, bounds: Range) -> Number:
        apply = self._formulas.apply
        tests = [apply("less", bounds.low - 1, size), apply("less", size, bounds.high + 1)]
        if bounds.divisor > 1:
            tests.append(self._formulas.negation(apply("mod", size, bounds.divisor)))
        return self._formulas.all(tests)

    def _generated(
        self,
        launch: KernelLaunch,
        scheduled: ScheduledKernel,
        chosen: Number,
        places: dict[str, Any],
        sizes: dict[str, Number],
    ) -> Iterator[FamilyDispatch]:
        formulas, known = self._formulas, places | sizes
        scalars = dict(zip((x.name for x in launch.kernel.scalars), launch.scalars, strict=True))
        for at, each in enumerate(scheduled.dispatches):
            arguments = [
                self._word(x.format, scalars[x.name]) if x.kind == "scalar" else known[x.name]
                for x in each.shader.arguments.fields
            ]
            groups = formulas.apply("choose", chosen, formulas.index(each.groups, sizes), 0)
            work = formulas.index(each.kernel.work, sizes)
            yield FamilyDispatch(each.shader, each.kernel.checks, groups, work, arguments, at > 0)

    def _word(self, layout: str, number: Any) -> Number:
        if layout in ("f4x", "d"):
            real = self._formulas.real(number)
            return real if layout == "d" else self._formulas.apply("fsingle", real)
        word = self._formulas.integer(number)
        return (word + 2**63) % 2**64 - 2**63 if isinstance(word, int) else word

    def _users(self, launch: UsersLaunch) -> FamilyDispatch:
        formulas, shader = self._formulas, launch.shader(self._family.description)
        fields = (each for each in shader.arguments.fields if each.kind != "address")
        layouts = (each.format for each in fields for _ in range(each.length or 1))
        pairs, words = zip(layouts, launch.numbers, strict=True), []
        for layout, number in pairs:
            # Those of 32 bits come in pairs.
            whole = number + next(pairs)[1] * 2**32 if layout == "I" else number
            words.append(self._word(layout, whole))
        groups = formulas.apply("choose", self._served, formulas.integer(launch.groups), 0)
        work = formulas.integer(launch.work)
        return FamilyDispatch(shader, (), groups, work, [*launch.operands, *words])

    def _variants_of(
        self, kernel: Kernel, sizes: tuple[Any, ...], misaligned: frozenset[str]
    ) -> list[tuple[_Classes, ScheduledKernel]]:
        """The first that fits is taken. The example has the class that torch.compile gives it."""
        examples = {symbol: size.example for symbol, size in self._case.symbols.items()}
        own = tuple(size_class(int(each.xreplace(examples))) for each in sizes)
        is_dynamic = any(each.free_symbols for each in sizes)
        wider = [self._classes(sizes, scale) for scale in _SCALES] if is_dynamic else [own]
        schedules = {each: self._schedule(kernel, each, misaligned) for each in {own, *wider}}
        # A variant is left out if the next larger one has the same schedule.
        kept = [x for x, larger in itertools.pairwise(wider) if schedules[x] != schedules[larger]]
        device, found = self._family.description, []
        for classes in [x for x in dict.fromkeys([own, *kept]) if x != wider[-1]] + wider[-1:]:
            facts = dict(zip(kernel.sizes, classes, strict=True))
            found.append((classes, generate(kernel, facts, device, misaligned, schedules[classes])))
        return found

    def _classes(self, sizes: Sequence[Any], scale: float) -> _Classes:
        ranges = {}
        for symbol, size in self._case.symbols.items():
            high = min(size.high, max(size_class(size.example).high * scale, size.low, 2))
            ranges[symbol] = ValueRanges(min(max(size.low, 2), size.high), int(high))
        bounds = (_bounds(sympy.sympify(each), ranges) for each in sizes)
        return tuple(
            Range(min(size_class(int(x.lower)).low, 0), size_class(max(int(x.upper), 1)).high)
            for x in bounds
        )

    def _schedule(
        self, kernel: Kernel, classes: _Classes, misaligned: frozenset[str]
    ) -> AnySchedule:
        device, known = self._family.description, records.current()
        is_fixed = self._case.is_deterministic and bool(kernel.reduced or kernel.algorithm)
        if known and not is_fixed:
            key = kernel_key(kernel, classes, misaligned)
            tuned = known.of_any_device(key, toolchain_for(device).version, kernel, device)
            for schedule in (each for name, each in tuned if self._family.has(name)):
                return schedule
        return choose(kernel, dict(zip(kernel.sizes, classes, strict=True)), device)
