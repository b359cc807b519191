"""Equivalent forms of a kernel that suit a schedule better."""

import collections
import dataclasses
import math

from slang_inductor.ir import (
    Algorithm,
    Apply,
    ColumnSum,
    Constant,
    DType,
    Facts,
    Field,
    IndexValue,
    Kernel,
    Load,
    Reduce,
    Rewriter,
    Store,
    dtype_of,
    range_of,
)

_HAVE_QUICK_FORMS = {"exp", "exp2", "log", "truediv", "sqrt", "rsqrt", "tanh", "sigmoid", "erf"}
_CONTINUOUS = _HAVE_QUICK_FORMS | {
    *("add", "sub", "mul", "fma", "neg", "abs", "maximum", "minimum", "where", "cast")
}


def variance_in_two_passes(kernel: Kernel) -> Kernel:
    """For a row that is at hand, two plain sums cost less than Welford's update."""
    new = Rewriter(kernel)
    for at, state in kernel.reductions.items():
        if state.kind == "welford" and len(state.operands) == 1:
            element = new.copy(state.operands[0])
            dtypes = state.dtypes[:1]
            count = new.add(IndexValue(dtypes[0], kernel.length or kernel.row_size))
            (total,) = new.fields(Reduce(dtypes, "sum", (element,)))
            mean = new.apply("truediv", total, count)
            deviation = new.apply("sub", element, mean)
            (squares,) = new.fields(
                Reduce(dtypes, "sum", (new.apply("mul", deviation, deviation),))
            )
            new.replace_state(at, (mean, squares, count))
    return new.finish_in_place()


def softmax_in_one_pass(kernel: Kernel) -> Kernel:
    """Finds `sum(exp(x - max(x)))`, and computes it alongside the maximum."""
    new = Rewriter(kernel)

    def operands_of(value: int, op: str) -> tuple[int, ...]:
        found = kernel.values[value]
        return found.operands if isinstance(found, Apply) and found.op == op else ()

    for at, state in kernel.reductions.items():
        exponent = operands_of(state.operands[0], "exp") if state.kind == "sum" else ()
        difference = operands_of(exponent[0], "sub") if exponent else ()
        shift = kernel.values[difference[1]] if difference else None
        if not isinstance(shift, Field):
            continue
        if kernel.values[shift.state] == Reduce(state.dtypes, "max", difference[:1]):
            element = new.copy(difference[0])
            peak, total = new.fields(Reduce(state.dtypes * 2, "softmax", (element,)))
            new.replace_state(shift.state, [peak])
            # An infinite maximum makes the sum NaN, as it does in two passes.
            new.replace_state(at, [new.apply("add", total, new.apply("sub", peak, peak))])
    return new.finish_in_place()


def softmax_in_two_passes(kernel: Kernel) -> Kernel:
    """For a part that is at hand. If all of it is -inf, its sum is zero."""
    new = Rewriter(kernel)
    for at, state in kernel.reductions.items():
        if state.kind == "softmax" and len(state.operands) == 1:
            element, dtypes = new.copy(state.operands[0]), state.dtypes[:1]
            (peak,) = new.fields(Reduce(dtypes, "max", (element,)))
            lowest, zero = (new.constant(dtypes[0], each) for each in (-math.inf, 0))
            shift = new.apply("where", new.apply("eq", peak, lowest, dtype=DType.BOOL), zero, peak)
            term = new.apply("exp", new.apply("sub", element, shift))
            new.replace_state(at, (peak, *new.fields(Reduce(dtypes, "sum", (term,)))))
    return new.finish_in_place()


def copy_halves_as_bits(kernel: Kernel) -> Kernel:
    """Where a kernel only moves 16-bit floats, it need not widen them and round them again."""
    match [each for each in kernel.accesses if each.dtype.is_half]:
        case [Load() as load, Store(atomic=False) as store] if load.dtype is store.dtype:
            users = [n for n in (*kernel.values, *kernel.effects) if store.value in n.inputs()]
            if kernel.values[store.value] == load and users == [store]:
                values, effects = [*kernel.values], [*kernel.effects]
                values[store.value] = dataclasses.replace(load, dtype=DType.INT16)
                effects[effects.index(store)] = dataclasses.replace(store, dtype=DType.INT16)
                return dataclasses.replace(kernel, values=(*values,), effects=(*effects,))
    return kernel


def narrow_positions(kernel: Kernel, sizes: Facts) -> Kernel:
    """Tracks the position of a row's extreme in 32 bits where the row is short enough."""
    if range_of(kernel.row_size, sizes).high >= 2**31:
        return kernel
    new = Rewriter(kernel)
    for at, state in kernel.reductions.items():
        position = kernel.values[state.operands[-1]]
        if state.kind in ("argmax", "argmin") and isinstance(position, IndexValue):
            operands = new.copy(state.operands[0]), new.add(IndexValue(DType.INT32, position.index))
            value, index = new.fields(Reduce((state.dtypes[0], DType.INT32), state.kind, operands))
            new.replace_state(at, (value, new.cast(index, position.dtype)))
    return new.finish_in_place()


def relax_before_rounding(kernel: Kernel) -> Kernel:
    """Uses the quick functions where the result is only ever rounded to a 16-bit float.

    Their error is a hundredth of that rounding. Nothing quick reaches a comparison, `floor` or
    an integer, where any error could change the answer.
    """
    exact: set[int] = set()
    for effect in kernel.effects:
        if not (isinstance(effect, Store) and effect.dtype.is_half):
            exact.update(effect.inputs())
    values = list(kernel.values)
    uses = collections.Counter(at for node in (*values, *kernel.effects) for at in node.inputs())
    for at, value in reversed(list(enumerate(values))):
        if isinstance(value, Apply) and value.op == "cast" and value.dtype.is_half:
            continue
        if isinstance(value, Algorithm) and dtype_of(kernel.values[value.operands[0]]).is_half:
            # Attention's weights and a layer's activations are rounded to that type too.
            pairs = zip(value.roles, value.operands, strict=True)
            rounded = "modified", "slope", "activation"
            exact.update(at for role, at in pairs if not role.startswith(rounded))
            continue
        if isinstance(value, Apply):
            continuous = value.op in _CONTINUOUS and value.dtype is DType.FLOAT32
        else:
            extreme = isinstance(value, Reduce) and value.kind.startswith("arg")
            continuous = isinstance(value, Field | Reduce | ColumnSum) and not extreme
        if at in exact or not continuous:
            exact.update(value.inputs())
        elif isinstance(value, Apply) and (inverse := _inverse_of_divisor(kernel, value)):
            values.append(Constant(value.dtype, inverse))
            values[at] = Apply(value.dtype, "mul", (value.operands[0], len(values) - 1))
        elif isinstance(value, Apply) and value.op in _HAVE_QUICK_FORMS:
            values[at] = dataclasses.replace(value, op=f"quick_{value.op}")
        elif isinstance(value, Apply) and value.op == "add":
            # A product that has another use must be rounded, or the two uses would disagree.
            for product, other in (value.operands, value.operands[::-1]):
                factor = kernel.values[product]
                if isinstance(factor, Apply) and factor.op == "mul" and uses[product] == 1:
                    values[at] = Apply(value.dtype, "fma", (*factor.operands, other))
    return Rewriter(dataclasses.replace(kernel, values=tuple(values))).finish_in_place()


def _inverse_of_divisor(kernel: Kernel, value: Apply) -> float | None:
    divisor = kernel.values[value.operands[1]] if value.op == "truediv" else None
    if isinstance(divisor, Constant) and 2**-64 < abs(divisor.value) < 2**64:
        return 1 / divisor.value
    return None


def spell_out_negations(kernel: Kernel) -> Kernel:
    """Makes `neg` of an integer's `x * -1` and `0 - x`, since CUDA needs care with a negation."""
    values = list(kernel.values)
    for at, value in enumerate(values):
        if isinstance(value, Apply) and value.dtype is DType.INT32 and value.op in ("mul", "sub"):
            orders = (
                [value.operands] if value.op == "sub" else [value.operands, value.operands[::-1]]
            )
            for number, other in orders:
                if values[number] == Constant(value.dtype, 0 if value.op == "sub" else -1):
                    values[at] = Apply(value.dtype, "neg", (other,))
    if tuple(values) == kernel.values:
        return kernel
    return Rewriter(dataclasses.replace(kernel, values=tuple(values))).finish_in_place()


def round_once(kernel: Kernel) -> Kernel:
    """Drops a cast to a 16-bit float where the store that follows rounds in the same way."""
    effects = list(kernel.effects)
    for at, store in enumerate(effects):
        if isinstance(store, Store) and store.dtype.is_half and not store.atomic:
            cast = kernel.values[store.value]
            if isinstance(cast, Apply) and cast.op == "cast" and cast.dtype is store.dtype:
                effects[at] = dataclasses.replace(store, value=cast.operands[0])
    rounded = dataclasses.replace(kernel, effects=tuple(effects))
    return kernel if rounded.effects == kernel.effects else Rewriter(rounded).finish_in_place()
