"""Kernels as text. Tuning records are found by it too: see `tuning/keys.py` before changing it."""

from slang_inductor.ir.kernel import Kernel
from slang_inductor.ir.ops import (
    Algorithm,
    Apply,
    Axis,
    Chain,
    Check,
    ColumnSum,
    Constant,
    Effect,
    Field,
    IndexValue,
    Invoke,
    IsNegative,
    Load,
    Reduce,
    Scalar,
    Scan,
    Scope,
    Store,
    Value,
)


def _refer(*values: int) -> str:
    return ", ".join(f"%{value}" for value in values)


def _where(access: Load | Store) -> str:
    return "" if access.mask is None else f" if %{access.mask}"


def _describe(node: Value | Effect) -> str:
    match node:
        case Constant(dtype, number):
            return f"{dtype} {number}"
        case Scalar(dtype, name):
            return f"{dtype} {name}"
        case IndexValue(dtype, index):
            return f"{dtype} ({index})"
        case IsNegative(index):
            return f"bool ({index} < 0)"
        case Load(dtype, buffer, index):
            span = f", {node.span} wide" if node.span > 1 else ""
            return f"{dtype} {buffer}[{index}{span}]{_where(node)}"
        case Apply(dtype, op, operands):
            return f"{dtype} {op}({_refer(*operands)})"
        case Reduce(_, kind, operands):
            return f"reduce {kind}({_refer(*operands)})"
        case ColumnSum(dtype, operand):
            return f"{dtype} column sum(%{operand})"
        case Scan(_, _, operands):
            return f"scan({_refer(*operands)})"
        case Invoke(function, operands):
            return f"call {function}({_refer(*operands)})"
        case Algorithm(name, roles, operands, options, axes):
            given = ", ".join(f"{role}=%{at}" for role, at in zip(roles, operands, strict=False))
            return f"{' '.join([name, *options])}({given}){_axes('over', axes)}"
        case Field(dtype, state, position):
            return f"{dtype} %{state}.{position}"
        case Store(_, buffer, index, value):
            return f"{buffer}[{index}] {'+=' if node.atomic else '='} %{value}{_where(node)}"
        case Check(condition, failure):
            return f"check {failure} %{condition}"
        case Chain(buffer, index, scan):
            return f"chain %{scan} through {buffer}[{index}]"


def _axes(word: str, group: tuple[Axis, ...]) -> str:
    listed = ", ".join(f"{axis.name} < {axis.size}" for axis in group)
    return f" {word} {listed}" if group else ""


def describe(kernel: Kernel) -> str:
    lines = [f"{kernel.name}{_axes('for', kernel.parallel)}{_axes('along', kernel.reduced)}:"]
    lines += [f"  %{at} = {_describe(value)}" for at, value in enumerate(kernel.values)]
    for effect in kernel.effects:
        scope = effect.scope
        when = "" if scope is None or scope is Scope.ELEMENT else f"each {scope.name.lower()}: "
        lines.append(f"  {when}{_describe(effect)}")
    return "\n".join(lines)
