"""Lowers a graph for its whole range of sizes.

One lowering may hold only for some: it takes a size of 1 for a constant, and may decide by the
example. So the graph is lowered again at sizes that are left out, and each result is a case.
"""

import copy
import hashlib
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
import torch._functorch.config
from torch import Tensor
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass
from torch.utils._sympy.value_ranges import ValueRanges

from slang_inductor import compiling
from slang_inductor.errors import SlangError, UnsupportedError
from slang_inductor.exported import numbers
from slang_inductor.exporting import refusals
from slang_inductor.exporting.capture import Captured, Size, assumptions, symbolic
from slang_inductor.exporting.dry_run import DryRun
from slang_inductor.exporting.formulas import Formulas
from slang_inductor.exporting.launches import AnyLaunch, Storage
from slang_inductor.lowering.context import Compilation, Request
from slang_inductor.program.model import Program

_MOST_CASES = 16
_MOST_SAMPLES = 4096
# Torch numbers a symbol by a hash of its source, below 100. Two graphs' would sometimes be equal.
_FIRST_SYMBOL = 1000


@dataclass(frozen=True)
class SizeCase:
    symbols: dict[sympy.Symbol, Size]
    """Those in its launches. Each one's `example` is the value that it was lowered at."""
    conditions: list[sympy.Basic]
    """It serves the sizes for which all hold."""
    launches: list[AnyLaunch]
    private: dict[Storage, Any]
    weights: dict[str, Tensor]
    is_deterministic: bool


class _Lowered(BaseException):
    """Ends the compile once there is a program."""


def lower_all(captured: Captured, request: Request) -> list[SizeCase]:
    cases = [_lower(captured, request, [size.example for size in captured.sizes])]
    left = [*_unserved(_samples(captured.sizes), captured, [])]
    while left := [*_unserved(left, captured, cases[-1:])]:
        where = ", ".join(
            f"{size.name} = {size.length(value)}"
            for size, value in zip(captured.sizes, left[0], strict=True)
        )
        is_fixed = [
            size.name
            for (symbol, size), value in zip(cases[-1].symbols.items(), left[0], strict=True)
            if sympy.Eq(symbol, size.example) in cases[-1].conditions
            and min(value, size.example) > 1
            and size.high - size.low >= _MOST_CASES
        ]
        if is_fixed or len(cases) == _MOST_CASES:
            raise UnsupportedError(
                f"The model's kernels depend on the value of {' and '.join(is_fixed) or 'a size'}, "
                f"and would not serve {where}. Make that size static, or narrow its range."
            )
        try:
            cases.append(_lower(captured, request, left[0]))
        except SlangError as error:
            raise type(error)(f"At {where}: {error}") from None
        except Exception as error:
            raise UnsupportedError(
                f"The model fails at {where}, which its dynamic shapes allow. Narrow them.\n{error}"
            ) from error
    return cases


def _samples(sizes: Sequence[Size]) -> list[tuple[int, ...]]:
    """The largest come first, so that the cases that serve most do."""

    def telling(size: Size) -> list[int]:
        edges = (size.low + 8, size.example, size.high, *(1 << n for n in range(63)))
        near = {edge + step for edge in edges for step in range(-8, 9)}
        return sorted((each for each in near if size.low <= each <= size.high), reverse=True)

    values = [*map(telling, sizes)]
    if math.prod(map(len, values)) <= _MOST_SAMPLES:
        return [*itertools.product(*values)]
    draws = random.Random(0)
    drawn = [tuple(map(draws.choice, values)) for _ in range(_MOST_SAMPLES)]
    corners = itertools.product(*((size.high, size.example, size.low) for size in sizes))
    return [*itertools.islice(corners, _MOST_SAMPLES), *drawn]


def _unserved(
    points: Sequence[tuple[int, ...]], captured: Captured, cases: Sequence[SizeCase]
) -> Iterator[tuple[int, ...]]:
    formulas = Formulas(len(captured.sizes))
    for symbols in ([size.symbol for size in captured.sizes], *(each.symbols for each in cases)):
        formulas.symbols.update({symbol: f"${at}" for at, symbol in enumerate(symbols)})
    allowed = formulas.all(map(formulas.integer, captured.conditions))
    served = (formulas.all(map(formulas.integer, each.conditions)) for each in cases)
    wanted, listed = formulas.all([allowed, *map(formulas.negation, served)]), formulas.listed
    return (each for each in points if numbers.value(wanted, numbers.values_of(each, listed)))


def _lower(captured: Captured, request: Request, point: Sequence[int]) -> SizeCase:
    shapes = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shapes, allow_fallback_kernels=False)
    sizes = [size._replace(example=at) for size, at in zip(captured.sizes, point, strict=True)]
    own = {size.symbol: _symbol(shapes, at, size) for at, size in enumerate(sizes)}
    hints = {size.symbol: size.example for size in sizes}

    def anew(number: Any) -> Any:
        old = symbolic(number)
        return shapes.create_symintnode(old.xreplace(own), hint=int(old.xreplace(hints)))

    weights: dict[str, Tensor] = {}
    given: dict[Storage, Tensor] = {}

    def fake_weight(name: str, weight: Any) -> Any:
        """Quantised weights are subclasses, which AOTAutograd takes apart in this order."""
        if is_traceable_wrapper_subclass(weight):
            return transform_subclass(weight, lambda part, x: fake_weight(f"{name}.{part}", x))
        is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false(weight)
        weights[name] = weight = weight if is_dense else weight.contiguous()
        with mode:
            fake = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype)
        given[Storage("weight", name)] = fake
        return fake

    examples = [*itertools.starmap(fake_weight, captured.weights.items())]
    flat: list[Any] = [*given.values()]
    for _, example in captured.inputs:
        if torch.is_tensor(example):
            with mode:
                example = torch.empty([*map(anew, example.shape)], dtype=example.dtype)
            given[Storage("input", len(given) - len(weights))] = example
        flat.append(anew(example) if isinstance(example, torch.SymInt) else example)
    flat += [anew(size.symbol) for size in sizes]
    examples += flat[len(weights) :]

    with compile_lock, tracing(TracingContext(mode)), torch.no_grad():
        program, constants = _program(captured, examples, request)
        fakes = {key: fake_weight(_name_of(each), each) for key, each in constants.items()}
        dry_run = DryRun(given)
        with mode:
            dry_run.deliver(dry_run.run(program, flat, fakes))

    symbols = [x if x.is_Symbol else sympy.Dummy(integer=True) for x in own.values()]
    conditions = [*assumptions(shapes, {*symbols})]
    for symbol, size in zip(symbols, sizes, strict=True):
        known = shapes.var_to_range.get(symbol, ValueRanges(size.example, size.example))
        conditions += [symbol >= known.lower] * bool(known.lower > size.low)
        conditions += [symbol <= known.upper] * bool(known.upper < size.high)
        if (replaced := shapes.replace(symbol)) != symbol:
            conditions.append(sympy.Eq(symbol, replaced))
    named = dict(zip(symbols, sizes, strict=True))
    is_deterministic = program.policy.deterministic
    return SizeCase(named, conditions, dry_run.launches, dry_run.private, weights, is_deterministic)


def _symbol(shapes: ShapeEnv, at: int, size: Size) -> Any:
    if size.example < 2:
        return sympy.Integer(size.example)
    shapes.unique_ids.update(range(_FIRST_SYMBOL + at))
    symbol = shapes.create_symbol(size.example, ConstantSource(f"size{at}"), DimDynamic.DYNAMIC)
    shapes.constrain_symbol_range(symbol, max(size.low, 2), size.high)
    return symbol


def _name_of(constant: Tensor) -> str:
    """Cases share those that are equal."""
    content = constant.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    layout = repr((constant.dtype, constant.shape, constant.stride())).encode()
    return f"constant.{hashlib.sha256(layout + content).hexdigest()[:16]}"


def _program(
    captured: Captured, examples: Sequence[Any], request: Request
) -> tuple[Program, Mapping[str, Tensor]]:
    def stop(compiled: Any, compilation: Compilation) -> None:
        raise _Lowered(compilation.program, getattr(compiled, "constants", None) or {})

    module = copy.deepcopy(captured.module)
    first = next(node for node in module.graph.nodes if node.op != "placeholder")
    with module.graph.inserting_before(first):
        for at in range(len(captured.sizes)):
            module.graph.placeholder(f"exported_size{at}")
    module.recompile()
    program, constants = None, {}
    try:
        with torch._functorch.config.patch(enable_autograd_cache=False):
            compiling.lower(module, examples, request, stop)
    except _Lowered as lowered:
        program, constants = lowered.args
    except Exception:
        refusals.raise_any(captured.refused)  # These are the likely cause.
        raise
    found = [*refusals.in_program(program, captured.module)] if program else []
    known = {each.line for each in captured.refused}
    refusals.raise_any([*captured.refused, *(each for each in found if each.line not in known)])
    if program is None:
        raise UnsupportedError("The model computes nothing, so there is nothing to export.")
    refusals.raise_any(refusals.Refusal(f"the host would run {x}") for x in program.foreign_code)
    return program, constants
