"""Inductor's loads, stores, reductions and checks as values and effects of the IR."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import OpsValue, V, ops

from slang_inductor.dtypes import FLOAT8, from_torch
from slang_inductor.errors import UnsupportedError
from slang_inductor.functions import ops as user_ops
from slang_inductor.ir import (
    Builder,
    Check,
    ColumnSum,
    Combiner,
    Computed,
    Constant,
    DType,
    Field,
    Index,
    IndexValue,
    Invoke,
    IsNegative,
    Load,
    Reduce,
    Scalar,
    Scan,
    Scope,
    Store,
)
from slang_inductor.ir.ops import Failure
from slang_inductor.lowering.tracing import float8
from slang_inductor.lowering.tracing.axes import CommonAxes
from slang_inductor.lowering.tracing.elementwise import (
    ElementwiseHandler,
    Ref,
    Traced,
)
from slang_inductor.lowering.tracing.symbolic import Symbols

_REDUCTION_SYNONYMS = {"welford_reduce": "welford", "welford_combine": "welford", "fmax": "max"}
_BOOL_REDUCTIONS = {"any": "max", "sum": "max", "prod": "min"}


class NotFusable(Exception):
    """The nodes that are being traced cannot be one kernel."""


def _is_on_cpu(buffer: str) -> bool:
    """A GPU's kernel meets such a tensor only if it has no dimensions, and takes it by value."""
    device = V.graph.get_buffer(buffer).get_device()
    return device is not None and device.type == "cpu"


class KernelHandler(ElementwiseHandler):
    """Sees the bodies of all nodes of one kernel in turn. Buffers keep Inductor's names."""

    def __init__(self, axes: CommonAxes, device: torch.device, internal: set[str]) -> None:
        """`internal` buffers are used only inside this kernel, and are never stored."""
        super().__init__(Builder())
        self.symbols = Symbols(self.new, axes.sizes)
        self.scope = Scope.ELEMENT
        self.row_scope = Scope.ROW
        """What the current node's rows are to the kernel."""
        self.doubted: set[str] = set()
        """Buffers that Inductor has not checked to be read where they were stored."""
        self._stored_at: dict[str, Index] = {}
        self._axes = axes
        self._on_cpu = device.type == "cpu"
        self.internal = internal
        self._stored: dict[str, int] = {}
        self._mask: int | None = None
        # For each index that came from data, whether it is in range.
        self._in_range: dict[int, int] = {}

    def run(self, body: Callable[[], Any], scope: Scope) -> None:
        self.scope, self._mask = scope, None
        with V.set_ops_handler(self):
            body()

    def _address(self, name: str, expression: sympy.Expr) -> tuple[DType, str, Index, int | None]:
        index, mask = self.symbols.index(expression), self._mask
        for value in index.computed():
            mask = self.new.both(mask, self._in_range.get(value))
        real_name = V.graph.scheduler.mutation_real_name.get(name, name)
        dtype = V.graph.get_dtype(name)
        return DType.UINT8 if dtype in FLOAT8 else from_torch(dtype), real_name, index, mask

    def load(self, name: str, index: sympy.Expr) -> Ref:
        if name in self.doubted and self._stored_at.get(name) != self.symbols.index(index):
            raise NotFusable
        if name in self._stored:
            return Ref(self._stored[name])
        if not self._on_cpu and _is_on_cpu(name):
            return Ref(self.symbols.scalar(name, from_torch(V.graph.get_dtype(name))))
        loaded, dtype = self.new.add(Load(*self._address(name, index))), V.graph.get_dtype(name)
        return Ref(float8.widened(self.new, loaded, dtype) if dtype in FLOAT8 else loaded)

    def load_seed(self, name: str, offset: int) -> Ref:
        return self.load(name, sympy.Integer(offset))

    def store(self, name: str, index: sympy.Expr, value: Traced, mode: str | None = None) -> None:
        if mode not in (None, "atomic_add"):
            raise UnsupportedError(f"There is no Slang for a store with the mode {mode}.")
        dtype, buffer, position, mask = self._address(name, index)
        exact = self.typed(value, dtype.computed)
        self._stored_at[name] = position
        if name in self.internal:
            self._stored[name] = exact
            return
        store = Store(dtype, buffer, position, exact, mask, self.scope, atomic=mode is not None)
        self.new.effects.append(store)
        if mode is None:
            # Later nodes see what a later kernel would, which for a 16-bit float is rounded.
            mutated = V.graph.scheduler.name_to_buf[name].get_mutations()
            self._stored.update(dict.fromkeys((name, *mutated), self.new.cast(exact, dtype)))

    def store_reduction(self, name: str, index: sympy.Expr, value: Traced) -> None:
        # Checks on the row's elements do not mask its result.
        self.run(lambda: self.store(name, index, value), self.row_scope)

    def index_expr(self, expression: sympy.Basic, dtype: torch.dtype) -> Ref:
        return Ref(self.symbols.value(expression, from_torch(dtype)))

    value_expr = index_expr

    def masked(self, mask: Traced, body: Callable[[], Any], other: Traced | None) -> Ref | None:
        outer = self._mask
        self._mask = self.new.both(outer, self.typed(mask, DType.BOOL))
        result = ops._unwrap(body())
        inner, self._mask = self._mask, outer
        if result is None or other is None:
            return result
        loaded = self.new.values[result.at]
        if isinstance(loaded, Load) and loaded.mask == inner and str(other) in ("0", "0.0"):
            return result
        fill = Ref(self.typed(other, self.new.dtype(result.at).computed))
        return self.where(mask, result, fill)

    def _check(self, condition: int, failure: Failure, message: str) -> None:
        if self._mask is not None:
            unused = self.new.apply("bitwise_not", self._mask)
            condition = self.new.apply("bitwise_or", condition, unused)
        self.new.effects.append(Check(condition, failure, message, self.scope))

    def indirect_indexing(
        self, position: Traced, size: sympy.Expr, check: bool = True, wrap_neg: bool = True
    ) -> sympy.Expr:
        """An index that is out of range masks its accesses, even where Inductor trusts it."""
        if (axis := self._axis_below(position, size)) is not None:
            return axis
        position = Ref(self.typed(position, DType.INT64))
        limit = self.index_expr(size, torch.int64)
        if wrap_neg:
            position = self.where(
                self.apply("lt", position, 0), self.apply("add", position, limit), position
            )
        unsigned = (self.to_dtype(each, torch.uint64) for each in (position, limit))
        in_range = self.apply("lt", *unsigned)
        if check:
            self._check(in_range.at, "index", self._out_of_range(size))
        safe = self.where(in_range, position, 0).at
        self._in_range[safe] = in_range.at
        return self.symbols.stand_in(Computed(safe, self.symbols.index(size)))

    def _axis_below(self, position: Traced, limit: sympy.Expr) -> sympy.Symbol | None:
        """In loops Inductor finds these itself, but not in a function of attention's scores."""
        value = self.new.values[position.at] if isinstance(position, Ref) else None
        for axis, size in self._axes.sizes.items() if isinstance(value, IndexValue) else ():
            is_it = value == IndexValue(DType.INT32, Index.of(axis.name))
            if is_it and V.graph.sizevars.statically_known_leq(size, limit):
                return axis
        return None

    def check_bounds(
        self, expression: sympy.Expr, size: sympy.Expr, lower: bool, upper: bool
    ) -> None:
        """Masks the rest of the body, since nothing says which access uses this index."""
        index = self.symbols.index(expression)
        tests = (index * -1 - 1, lower), (index - self.symbols.index(size), upper)
        for test in (test for test, is_wanted in tests if is_wanted):
            in_range = self.new.add(IsNegative(test))
            self._check(in_range, "index", self._out_of_range(size))
            self._mask = self.new.both(self._mask, in_range)

    @staticmethod
    def _out_of_range(size: sympy.Expr) -> str:
        known = f" of size {size}" if sympy.sympify(size).is_Integer else ""
        return f"index out of bounds for a dimension{known}"

    def check_divisor(self, divisor: int) -> None:
        """Eager raises for CPU tensors only."""
        value = self.new.values[divisor]
        if self._on_cpu and not (isinstance(value, Constant) and value.value):
            self._check(self.apply("ne", Ref(divisor), 0).at, "division", "ZeroDivisionError")

    def device_assert_async(self, condition: Traced, message: str) -> Ref:
        self._check(self.typed(condition, DType.BOOL), "assertion", str(message))
        return self.constant(True, torch.bool)

    def reduction(
        self, dtype: torch.dtype, src_dtype: torch.dtype, kind: Any, value: Any
    ) -> Ref | tuple[Ref, ...]:
        source = from_torch(src_dtype).computed
        held = DType.INT32 if source.itemsize < 4 else source
        kind = _REDUCTION_SYNONYMS.get(kind, kind)
        if source is DType.BOOL or kind == "any":
            source, held, kind = DType.BOOL, DType.INT32, _BOOL_REDUCTIONS.get(kind, kind)
        inputs = value if isinstance(value, tuple) else (value,)
        operands = tuple(self.typed(Ref(self.typed(each, source)), held) for each in inputs)
        if self.row_scope is Scope.COLUMN:
            if kind != "sum" or not held.is_float:
                raise NotFusable
            return Ref(self.new.add(ColumnSum(held, *operands)))
        if kind == "welford":
            return tuple(map(Ref, self.new.fields(Reduce((held,) * 3, kind, operands))))
        if kind in ("argmax", "argmin"):
            position = self.index_expr(self._axes.position_in_row(), torch.int64)
            state = Reduce((held, DType.INT64), kind, (*operands, position.at))
        elif kind in ("sum", "prod", "max", "min", "xor_sum"):
            state = Reduce((held,), kind, operands)
        else:
            raise UnsupportedError(f"There is no Slang for the reduction {kind}.")
        return Ref(self.typed(Ref(self.new.fields(state)[-1]), from_torch(dtype).computed))

    def inline_asm_elementwise(
        self, *operands: Traced, asm: str, dtype: torch.dtype, **_: Any
    ) -> Ref:
        """`calls.py` sends a user's function this way. The first operand says which result."""
        if (adapter := user_ops.adapters_by_name.get(asm)) is None:
            raise UnsupportedError("Inline PTX needs Triton. Use backend='inductor' for that part.")
        which = self.new.values[self.typed(operands[0], DType.INT32)]
        position = which.value if isinstance(which, Constant) else None
        if not isinstance(position, int):
            raise NotFusable
        dtypes = (from_torch(s.numbers.dtype) for s in adapter.operands for _ in range(s.width))
        values = tuple(self.typed(*pair) for pair in zip(operands[1:], dtypes, strict=True))
        call = self.new.add(Invoke(asm, values))
        return Ref(self.new.add(Field(from_torch(dtype), call, position)))

    def scan(
        self, dtypes: Sequence[torch.dtype], combine: Callable[..., Any], values: Sequence[Traced]
    ) -> tuple[Ref, ...]:
        held = tuple(from_torch(dtype).computed for dtype in dtypes)
        operands = tuple(self.typed(*pair) for pair in zip(values, held, strict=True))
        return tuple(
            map(Ref, self.new.fields(Scan(held, _trace_combiner(combine, held), operands)))
        )


def _trace_combiner(function: Callable[..., Any], dtypes: Sequence[DType]) -> Combiner:
    handler = ElementwiseHandler(Builder())
    earlier, later = (
        tuple(OpsValue(Ref(handler.new.add(Scalar(d, f"{side}{n}")))) for n, d in enumerate(dtypes))
        for side in ("earlier", "later")
    )
    with V.set_ops_handler(handler):
        results = [getattr(each, "value", each) for each in function(earlier, later)]
    typed = tuple(handler.typed(*pair) for pair in zip(results, dtypes, strict=True))
    return Combiner(tuple(handler.new.values), typed)
