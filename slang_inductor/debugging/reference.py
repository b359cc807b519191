"""Evaluates a kernel's IR with torch on the CPU, with no Slang and no schedule."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from slang_inductor import ir
from slang_inductor.dtypes import to_torch
from slang_inductor.ir.index import Atom

# A product has too many terms to hold, so only some of its results are checked.
_MOST_TERMS = 1 << 22

# Torch's own err by more than ours may.
_LOOSE_IN_TORCH = "airy_", "bessel_", "igamma", "gammainc"

_CALLS: dict[str, Callable[..., Tensor]] = {
    "div": torch.floor_divide,
    "mod": torch.remainder,
    "min": torch.minimum,
    "max": torch.maximum,
}


def _by_nonzero(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: function(a, b if b.is_floating_point() else b + (b == 0))


def _with_arithmetic(x: Tensor) -> Tensor:
    """Torch can do little more than store these."""
    return x.long() if x.dtype in (torch.uint16, torch.uint32) else x


# Any other op has its name in torch.
_OPS: dict[str, Callable[..., Tensor]] = {
    "dot": torch.mul,
    "row_length": lambda _, length: length,
    "truediv": torch.div,
    "floordiv": _by_nonzero(torch.floor_divide),
    "truncdiv": _by_nonzero(functools.partial(torch.div, rounding_mode="trunc")),
    "fmod": _by_nonzero(torch.fmod),
    "remainder": _by_nonzero(torch.remainder),
    "fma": lambda a, b, c: (a.double() * b + c).to(a.dtype),
    "frexp_mantissa": lambda x: x.frexp().mantissa,
    "frexp_exponent": lambda x: x.frexp().exponent,
}


class NoReference(Exception):
    """Says what in the kernel has none."""


class Evaluation:
    """Each value is a matrix with a line for each row, or something that broadcasts to one."""

    def __init__(
        self, kernel: ir.Kernel, numbers: Mapping[str, Any], read: Callable[[str, Tensor], Tensor]
    ) -> None:
        """`numbers` are the sizes and scalars. `read` gives a buffer's elements at some indices."""
        has_many_terms, kernel = bool(kernel.products or kernel.ragged), ir.as_reduction(kernel)
        self.kernel, self._numbers, self._read = kernel, numbers, read
        if kernel.algorithm:
            raise NoReference(kernel.algorithm.name)
        rows, self._length = kernel.rows.evaluate(numbers), kernel.row_size.evaluate(numbers)
        stride = (rows * self._length // _MOST_TERMS if has_many_terms else 0) | 1
        self.is_sampled = stride > 1
        if self.is_sampled and any(isinstance(e, ir.Store) and e.atomic for e in kernel.effects):
            raise NoReference("a large product that is scattered")
        self._row = torch.arange(0, rows, stride, device="cpu")[:, None]
        self._column = torch.arange(self._length, device="cpu")[None]
        self._axes: dict[str, Tensor] = {}
        for axes, flat in ((kernel.parallel, self._row), (kernel.reduced, self._column)):
            for axis in reversed(axes):
                size = max(axis.size.evaluate(numbers), 1)
                self._axes[axis.name], flat = flat % size, flat // size
        self.values: list[Any] = []
        for value in kernel.values:
            self.values.append(self.evaluate(value, self.values))

    def stored(self, store: ir.Store, *values: Tensor) -> list[Tensor]:
        """A store's indices, and each of `values` at the points where it happens."""
        grid = {ir.Scope.ROW: [self._row], ir.Scope.COLUMN: [self._column]}
        wanted = self._index(store.index), *values
        mask, *spread = torch.broadcast_tensors(
            self._mask(store.mask), *wanted, *grid.get(store.scope, [self._row, self._column])
        )
        return [each[mask] for each in spread[: len(wanted)]]

    def _mask(self, at: int | None) -> Tensor:
        return torch.tensor(True, device="cpu") if at is None else self.values[at]

    def _index(self, index: ir.Index) -> Tensor:
        def of(atom: Atom) -> Any:
            if isinstance(atom, ir.Call):
                return _CALLS[atom.function](self._index(atom.left), self._index(atom.right))
            if isinstance(atom, ir.Computed):
                return self.values[atom.value].long()
            return self._axes[atom.name] if atom.name in self._axes else self._numbers[atom.name]

        terms = (math.prod(map(of, atoms), start=factor) for atoms, factor in index.terms)
        return torch.as_tensor(sum(terms), device="cpu")

    def whole(self, value: Tensor) -> Tensor:
        return value.expand(len(self._row), self._length)

    def evaluate(self, value: ir.Value, known: Sequence[Any] | Mapping[int, Any]) -> Any:
        match value:
            case ir.Constant(dtype, number):
                exact = torch.float64 if dtype.is_float else to_torch(dtype)
                return torch.tensor(number, dtype=exact, device="cpu").to(to_torch(dtype))
            case ir.Scalar(dtype, name):
                return torch.tensor(self._numbers[name], dtype=to_torch(dtype), device="cpu")
            case ir.IndexValue(dtype, index):
                return self._index(index).to(to_torch(dtype))
            case ir.IsNegative(index):
                return self._index(index) < 0
            case ir.Load(dtype, buffer, index, mask):
                places, live = torch.broadcast_tensors(self._index(index), self._mask(mask))
                loaded = torch.zeros_like(places, dtype=to_torch(dtype.computed))
                return loaded.masked_scatter(live, self._read(buffer, places[live]).to(loaded))
            case ir.Apply(dtype, "cast", (operand,)):
                return known[operand].to(to_torch(dtype)).to(to_torch(dtype.computed))
            case ir.Apply(dtype, "bitcast", (operand,)):
                source = known[operand].to(to_torch(ir.dtype_of(self.kernel.values[operand])))
                if source.itemsize > dtype.itemsize:  # The low half of a word.
                    source = source.to(torch.int16)
                return source.view(to_torch(dtype)).to(to_torch(dtype.computed))
            case ir.Apply(_, op) if op.startswith(_LOOSE_IN_TORCH):
                raise NoReference(op)
            case ir.Apply(dtype, op, operands) if not op.startswith("rand"):
                function = _OPS.get(op) or getattr(torch, op, None) or getattr(torch.special, op)
                arguments = [_with_arithmetic(known[at]) for at in operands]
                if op == "lt" and arguments[0].dtype is torch.uint64:  # Torch cannot order these.
                    arguments = [each.view(torch.int64) ^ -(2**63) for each in arguments]
                return function(*arguments).to(to_torch(dtype.computed))
            case ir.Reduce(dtypes, kind, operands):
                fields = self._reduce(kind, *(self.whole(known[at]) for at in operands))
                return [
                    each.to(to_torch(dtype)) for each, dtype in zip(fields, dtypes, strict=True)
                ]
            case ir.ColumnSum(dtype, operand):
                return self.whole(known[operand]).double().sum(0, True).to(to_torch(dtype))
            case ir.Scan(_, combiner, operands):
                return self._scan(combiner, [self.whole(known[at]) for at in operands])
            case ir.Field(_, state, position):
                return known[state][position]
        raise NoReference(
            "a function of yours" if isinstance(value, ir.Invoke) else "random numbers"
        )

    def _reduce(self, kind: str, x: Tensor, *more: Tensor) -> Sequence[Tensor]:
        wide = x.double() if x.is_floating_point() else x
        if kind in ("argmax", "argmin"):
            at = getattr(x, kind)(1, True)
            return x.gather(1, at), more[0].gather(1, at)
        if kind == "welford" and not more:
            mean = wide.mean(1, True)
            return mean, (wide - mean).square().sum(1, True), torch.full_like(mean, self._length)
        if kind == "xor_sum":
            return [functools.reduce(operator.xor, x.split(1, 1))]
        if name := {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}.get(kind):
            return [getattr(wide, name)(1, True)]
        raise NoReference(f"the reduction {kind}")

    def _scan(self, combiner: ir.Combiner, state: list[Tensor]) -> list[Tensor]:
        """Hillis and Steele's: each round doubles how far back an element has seen."""
        for distance in (1 << n for n in range((self._length - 1).bit_length())):
            known = [x[:, :-distance] for x in state] + [x[:, distance:] for x in state]
            for value in combiner.values[len(known) :]:
                known.append(self.evaluate(value, known))
            pairs = zip(state, combiner.results, strict=True)
            state = [torch.cat([x[:, :distance], known[at]], 1) for x, at in pairs]
        return state
