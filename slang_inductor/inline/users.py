"""Calls of the user's own Slang functions, and the code that they bring into the file."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from slang_inductor.functions import editions
from slang_inductor.functions import ops as user_ops
from slang_inductor.functions.adapters import Adapter, Slot
from slang_inductor.functions.outline import Outline
from slang_inductor.functions.types import Parameter
from slang_inductor.inline.excerpts import excerpt, words_of
from slang_inductor.inline.operation import Operation
from slang_inductor.inline.quantities import (
    Called,
    Elements,
    NoSlang,
    Picked,
    concatenated,
    kind_of,
)
from slang_inductor.toolchain.slang import SHADERS

_TYPE = re.compile(r"\b(?:struct|enum(?: +class)?|namespace|typealias) +(\w+)")


def lower(at: Operation, *tensors: Tensor, **_: Any) -> list[Elements]:
    adapter = user_ops.adapters.get(at.op)
    if adapter is None or adapter.mode != "value" or adapter.views:
        raise NoSlang("it takes whole tensors, or writes to one. Pass numbers, vectors or structs")
    if any(each.role == "global" for each in adapter.signature.parameters):
        raise NoSlang("it has values from .set. Pass them as arguments, or use .constants")
    batch = at.shape[: len(at.shape) - len(adapter.results[0].numbers.shape)]
    operands = []
    for slot, tensor in zip(adapter.operands, tensors, strict=True):
        given = at.term(tensor, kind_of(slot.numbers.dtype))
        spread = given.positions.expand((*batch, *slot.numbers.shape))
        operands.append(Elements(given.of, spread.reshape(-1, slot.width)))
    lines, call = _statements(adapter)
    takes_scalars = operands and not lines and all(slot.width == 1 for slot in adapter.operands)
    if takes_scalars and [slot.numbers.name for slot in adapter.results] == ["float"]:
        result = at.apply(call, "float", *operands, hint=adapter.title)
        result.of.adapter = adapter
        return [result]

    lines.append(f"let {{name}} = {call};" if adapter.signature.result else f"{call};")
    rows = []
    for row in range(batch.numel()):
        scalars = tuple(Elements(x.of, position) for x in operands for position in x.positions[row])
        called = Called(
            1, "float", at.provenance, adapter.title, scalars, lines=lines, adapter=adapter
        )
        called.needs_64_bits = any("64" in slot.numbers.scalar for slot in adapter.operands)
        rows.append([_picked(at, called, adapter, slot) for slot in adapter.results])
    return [concatenated([*each], at.provenance) for each in zip(*rows, strict=True)]


def _variable(adapter: Adapter, parameter: Parameter) -> str:
    return "{name}" if parameter == adapter.signature.result else f"{{name}}_{parameter.name}"


def _picked(at: Operation, called: Called, adapter: Adapter, slot: Slot) -> Elements:
    kind, numbers = kind_of(slot.numbers.dtype), slot.numbers
    template = f"{_variable(adapter, slot.leaf.parameter)}{slot.leaf.path}{{subscripts}}"
    if numbers.enum or numbers.scalar != kind:
        template = f"{{type}}({template})"
    own = slot.width, kind, at.provenance, "part", (called.whole(),)
    return Picked(*own, template=template, shape=numbers.shape).whole(-1)


def _statements(adapter: Adapter) -> tuple[list[str], str]:
    """Those that prepare the arguments, and the call. `{0}` is the first operand's first scalar."""
    signature, types = adapter.signature, set(_TYPE.findall(adapter.sources.code))

    def qualified(text: str) -> str:
        return re.sub(
            r"(?<![.:\w])\w+", lambda x: f"{{namespace}}.{x[0]}" if x[0] in types else x[0], text
        )

    scalars, count = {}, 0
    for slot in adapter.operands:
        kind = slot.numbers.enum or slot.numbers.scalar
        form = "{}" if kind in ("float", "int", "bool") else f"{qualified(kind)}({{}})"
        scalars[slot] = [form.replace("{}", f"{{{count + at}}}") for at in range(slot.width)]
        count += slot.width

    lines, arguments = [], []
    for parameter in (each for each in signature.parameters if each.role == "argument"):
        slots = [each for each in adapter.operands if each.leaf.parameter == parameter]
        name, kind = _variable(adapter, parameter), qualified(parameter.type.name)
        is_plain = [each.leaf.path for each in slots] == [""] and "[" not in kind
        if is_plain and parameter.direction == "in":
            arguments.append(_constructed(slots[0], scalars[slots[0]]))
            continue
        arguments.append(name)
        lines.append(f"{kind} {name};")
        for slot in slots:
            lines.append(f"{name}{slot.leaf.path} = {_constructed(slot, scalars[slot])};")
    function = qualified(signature.call)
    if signature.usage.wrapped == "method":
        owner = qualified(signature.parameters[0].type.name)
        method = re.findall(r"\w+(?:<.*>)?$", function.removeprefix(owner))[0]
        function = f"{arguments.pop(0)}.{method}"
    elif not function.startswith("{namespace}"):
        function = f"{{namespace}}.{function}"
    mark = "" if _has_derivative(adapter) else "no_diff "
    return lines, f"{mark}{function}({', '.join(arguments)})"


def _has_derivative(adapter: Adapter) -> bool:
    name = adapter.signature.name.rpartition(".")[2]
    return adapter.signature.differentiable or name in adapter.sources.given_derivatives


def _constructed(slot: Slot, scalars: Sequence[str]) -> str:
    listed = ", ".join(scalars)
    if "[" in slot.numbers.name:
        return f"{{{{ {listed} }}}}"
    return f"{_short(slot.numbers.name)}({listed})" if slot.numbers.shape else listed


def _short(name: str) -> str:
    """
    >>> _short("vector<float,3>"), _short("matrix<half,2,3>")
    ('float3', 'half2x3')
    """
    found = re.fullmatch(r"(?:vector|matrix)<(\w+), *([1-4])(?:, *([1-4]))?(?:, *\d+)?>", name)
    return f"{found[1]}{'x'.join(filter(None, found.groups()[1:]))}" if found else name


def code_of_module(namespace: str, adapters: Iterable[Adapter]) -> str:
    """What those functions of one module need, with the repairs that its derivatives get here."""
    first, *_ = adapters = [*adapters]
    names = {
        word
        for signature in (each.signature for each in adapters)
        for text in (signature.call, *(each.type.name for each in signature.parameters))
        for word in words_of(text)
    }
    text = excerpt(first.sources.as_one_text(dict(first.signature.usage.constants)), names)
    (repaired,) = editions.tailored([text], Outline([text]), names, "backward")
    if repaired != text:
        *_, library = (SHADERS / "users" / "loops.slang").read_text("utf-8").partition("users;")
        repairs = excerpt(library.replace("public ", ""), words_of(repaired) - words_of(text))
        note = "// The rest keeps Slang from deriving the code above wrongly. It changes no value."
        text = f"{repaired}\n\n{note}\n\n{repairs}"
    macros = dict.fromkeys(re.findall(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", text, re.MULTILINE))
    text += "".join(f"\n#undef {name}" for name in macros)
    return f"namespace {namespace}\n{{\n\n{text}\n\n}}"
