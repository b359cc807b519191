"""The rules that every kernel keeps. They are checked after tracing, and before printing."""

from collections.abc import Iterator

from slang_inductor.errors import CompileError
from slang_inductor.ir.dtype import DType
from slang_inductor.ir.kernel import Kernel
from slang_inductor.ir.ops import (
    Algorithm,
    Apply,
    Chain,
    Check,
    ColumnSum,
    Effect,
    Field,
    Indexed,
    Load,
    Reduce,
    Scan,
    Scope,
    State,
    Store,
    Value,
    dtype_of,
)
from slang_inductor.ir.text import describe

# Their operands and their result have one type. For `where` that leaves out the condition.
_UNIFORM_OPS = {"add", "sub", "mul", "fma", "neg", "minimum", "maximum", "where"}


def verified(kernel: Kernel) -> Kernel:
    """Returns the kernel, or raises with the first rule that it breaks."""
    for rules in (_order, _structure, _types, _scopes):  # Each counts on those before it.
        for problem in rules(kernel):
            raise CompileError(
                f"The compiler made an invalid kernel: {problem}. Please report it.\n"
                + describe(kernel)
            )
    return kernel


def _labelled(kernel: Kernel) -> Iterator[tuple[str, Value | Effect]]:
    yield from ((f"%{at}", value) for at, value in enumerate(kernel.values))
    yield from ((f"effect {at}", effect) for at, effect in enumerate(kernel.effects))


def _order(kernel: Kernel) -> Iterator[str]:
    for at, (label, node) in enumerate(_labelled(kernel)):
        if not all(0 <= used < min(at, len(kernel.values)) for used in node.inputs()):
            yield f"{label} uses a value that does not come before it"


def _structure(kernel: Kernel) -> Iterator[str]:
    if len({axis.name for axis in kernel.axes}) < len(kernel.axes):
        yield "two axes have one name"
    if kernel.length is not None and len(kernel.reduced) != 1:
        yield "rows have a length, but not one reduced axis"
    if (
        kernel.algorithm
        and sum(isinstance(v, Algorithm | Reduce | Scan) for v in kernel.values) > 1
    ):
        yield "an algorithm shares its kernel with another, or with a reduction or a scan"
    for label, node in _labelled(kernel):
        takes_state = isinstance(node, Field | Chain)
        if any(isinstance(kernel.values[used], State) != takes_state for used in node.inputs()):
            yield f"{label} takes a state for a number, or a number for a state"
        if isinstance(node, Algorithm) and len({*node.roles}) != len(node.operands):
            yield f"{label} lacks a role for each operand"


def _types(kernel: Kernel) -> Iterator[str]:
    def held(at: int) -> DType:
        return dtype_of(kernel.values[at]).computed

    for label, node in _labelled(kernel):
        if any(held(at) is not DType.BOOL for at in _conditions(node)):
            yield f"{label} has a condition that is not a bool"
        if isinstance(node, Indexed) and any(held(at).is_float for at in node.index.computed()):
            yield f"{label} has a float in its index"
        match node:
            case Load() | Store() if node.dtype is not kernel.buffers[node.buffer]:
                yield f"{node.buffer} is accessed as two types"
            case Apply(dtype, op, operands) if op in _UNIFORM_OPS:
                numbers = operands[1:] if op == "where" else operands
                if any(held(at) is not dtype.computed for at in numbers):
                    yield f"{label} mixes types"
            case Field(dtype, state, position):
                whole = kernel.values[state]
                if isinstance(whole, Reduce | Scan) and whole.dtypes[position:][:1] != (dtype,):
                    yield f"{label} is not a field of %{state}"


def _conditions(node: Value | Effect) -> tuple[int, ...]:
    match node:
        case Load(mask=int(mask)) | Store(mask=int(mask)):
            return (mask,)
        case Apply(_, "where", (condition, *_)) | Check(condition):
            return (condition,)
    return ()


def _scopes(kernel: Kernel) -> Iterator[str]:
    reduced = {axis.name for axis in kernel.reduced}
    for at, effect in enumerate(kernel.effects):
        axes = set[str]().union(*(kernel.dependence[used] for used in effect.inputs()))
        if isinstance(effect, Store):
            axes |= effect.index.names()
        if effect.scope is Scope.ROW and axes & reduced:
            yield f"effect {at} is for a whole row, but changes along it"
        if kernel.column_sums and effect.scope is not Scope.COLUMN:
            needed = (kernel.values[used] for used in kernel.closure(effect.inputs()))
            if any(isinstance(value, ColumnSum) for value in needed):
                yield f"effect {at} uses a column's sum before all rows are done"
