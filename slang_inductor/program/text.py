"""A program as text. Steps are written as Python, which people read and the runtime compiles."""

import keyword
import math
import textwrap
from collections.abc import Iterable
from typing import assert_never

from slang_inductor import ir
from slang_inductor.errors import ProgramError
from slang_inductor.program import steps as s
from slang_inductor.program.model import Input, Program
from slang_inductor.program.segments import Segment


def _name(text: str) -> str:
    """A program may come from a file, and nothing in one is code."""
    if not all(part.isidentifier() and not keyword.iskeyword(part) for part in text.split(".")):
        raise ProgramError(f"The program has {text!r} where a name belongs.")
    return text


def _torch_name(path: str) -> str:
    if not path.startswith("torch."):
        raise ProgramError(f"The program names {path!r}, which is not part of torch.")
    return _name(path)


def _tuple(texts: Iterable[str]) -> str:
    items = [*texts]
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def _names(names: Iterable[str]) -> str:
    return _tuple(map(_name, names))


def expression(value: s.Expression) -> str:
    """As Python.

    >>> expression(s.View(s.Name("buf0"), (s.Formula("*", (2, s.Name("s0"))),), (1,)))
    'reinterpret_tensor(buf0, ((2 * s0),), (1,), 0)'
    """
    match value:
        case float() if not math.isfinite(value):
            return f"float('{value}')"
        case int() | float() if value < 0:
            return f"({value!r})"
        case int() | float() | str() | None:
            return ascii(value)
        case tuple():
            return _tuple(map(expression, value))
        case s.Name(name):
            return _name(name)
        case s.TorchName(path):
            return _torch_name(path)
        case s.ListOf(items):
            return f"[{', '.join(map(expression, items))}]"
        case s.Formula(function, operands) if function in s.FUNCTIONS:
            return f"{function}({', '.join(map(expression, operands))})"
        case s.Formula(function, operands) if function in s.OPERATORS:
            return s.OPERATORS[function].format(*map(expression, operands))
        case s.View(buffer, shape, strides, offset):
            return f"reinterpret_tensor{expression((buffer, shape, strides, offset))}"
        case s.TorchCall(path, arguments, keywords):
            named = (f"{_name(name)}={expression(each)}" for name, each in keywords)
            return f"{_torch_name(path)}({', '.join([*map(expression, arguments), *named])})"
        case s.Python(text):
            return text
    raise ProgramError(f"The program has {value!r} where a value belongs.")


def statement(step: s.Step) -> str:
    match step:
        case s.Allocate(name, device, dtype, shape, strides):
            arguments = expression((shape, strides, s.TorchName(f"torch.{dtype}")))
            return f"{_name(name)} = allocate_{_name(device)}{arguments}"
        case s.Assign(name, value):
            return f"{_name(name)} = {expression(value)}"
        case s.Perform(call):
            return expression(call)
        case s.Require(condition, message):
            return f"if not {expression(condition)}: raise RuntimeError({expression(message)})"
        case s.Free(names):
            return f"del {', '.join(map(_name, names))}"
        case s.Launch(kernel, buffers, sizes, scalars):
            numbers = f"{expression(sizes)}, {expression(scalars)}"
            return f"{_name(kernel)}.launch({_names(buffers)}, {numbers})"
        case s.Fetch(buffers):
            return f"slang_graph.fetch({_names(buffers)})"
        case s.BeginSegment(segment, sizes, borrowed, shared):
            frame = f"{_name(segment)}_frame"
            begin = f"{frame} = {segment}.begin({expression(sizes)}, {_names(borrowed)})"
            return f"{begin}; {_names(shared)} = {frame}.shared()" if shared else begin
        case s.RunRegion(segment, region, copy_in, copy_out, scalars):
            given = expression(region), _names(copy_in), _names(copy_out), expression(scalars)
            return f"{_name(segment)}_frame.run({', '.join(given)})"
        case s.EndSegment(segment):
            return f"{_name(segment)}_frame.end()"
        case s.OnGpu(index, steps):
            return _block(
                f"with torch.cuda._DeviceGuard({expression(index)}):", map(statement, steps)
            )
        case s.Return(results):
            return f"return {expression(results)}"
        case s.Python(text):
            return text
        case _:
            assert_never(step)


def _block(head: str, lines: Iterable[str]) -> str:
    return "\n".join([head, *(textwrap.indent(line, "    ") for line in lines)])


def function(program: Program) -> str:
    """It takes a list, and empties that so that each input can be freed at its last use."""
    start = [f"{_names(each.name for each in program.inputs)} = args", "args.clear()"]
    return _block(
        "def call(args):", [*start, "slang_graph.enter()", *map(statement, program.steps)]
    )


def _input(given: Input) -> str:
    if given.dtype is None:
        return given.name
    layout = f"{expression(given.shape)} with strides {expression(given.strides)}"
    return f"{given.name}: {given.dtype}{layout} on {given.device}"


def _segment(segment: Segment) -> str:
    lines = [
        f"buffer {name}: bytes {extent.start} to {extent.stop}"
        for name, extent in segment.extents.items()
    ]
    for number, region in enumerate(segment.plan.regions):
        launches = (segment.launches[at] for at in region.ops)
        calls = (
            f"{each.kernel}({', '.join(name for name, _ in each.buffers)})" for each in launches
        )
        lines.append(_block(f"region {number}:", calls))
    return _block(f"{segment.name}:", lines)


def listing(program: Program) -> str:
    """All of it, for people."""
    models = ", ".join(target.description.model for target in program.targets) or "ATen"
    parts = [
        _block(
            f"{program.kind} graph for {models}:", map(_input, program.inputs + program.constants)
        ),
        *(f"{entry.name} = {ir.describe(entry.kernel)}" for entry in program.kernels),
        *map(_segment, program.segments),
        function(program),
    ]
    return "\n\n".join(parts)
