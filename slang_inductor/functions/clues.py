"""How a generic function's variables follow from its arguments.

Dynamo traces `call_for`, so that keeps to plain control flow.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from slang_inductor.errors import ArgumentError
from slang_inductor.functions import resources
from slang_inductor.functions.types import SCALARS, Clue, GenericFunction

_OF_DTYPES = {f"torch.{dtype}": scalar for scalar, (dtype, _) in SCALARS.items()}
_OF_DTYPES["torch.bfloat16"] = "float"
_OF_NUMBERS = (("bool", bool), ("int", int), ("float", float))


def _shape(kind: str) -> tuple[str, list[str]]:
    """
    >>> _shape("vector<T,N>[M]")
    ('T', ['M', 'N'])
    """
    if found := re.fullmatch(r"(.*)\[([^\[\]]*)\]", kind):
        scalar, sizes = _shape(found[1])
        return scalar, [found[2], *sizes]
    if kind.startswith(("vector<", "matrix<")):
        scalar, *sizes = resources.type_arguments(kind)
        return scalar, sizes[:2]
    return kind, []


def clues_in(parameter: str, kind: str, variables: Sequence[str]) -> Iterator[Clue]:
    """`kind` is the parameter's type, as Slang prints it."""
    short_name, arguments = kind.partition("<")[0], resources.type_arguments(kind)
    is_view = resources.is_resource(short_name) or short_name.endswith("TensorView")
    scalar, sizes = _shape(arguments[0] if is_view and arguments else kind)
    found = [Clue(scalar, parameter, "scalar")]
    found += [Clue(size, parameter, "size", at - len(sizes)) for at, size in enumerate(sizes)]
    if is_view:
        found += [Clue(each, parameter, "rank", len(sizes)) for each in arguments[1:2]]
    elif not sizes:
        found += [Clue(each, parameter, "argument", at) for at, each in enumerate(arguments)]
    return (each for each in found if each.variable in variables)


def struct_name(value: Any) -> str | None:
    """That of an instance of a module's class, or of a dict that gives its `_type`."""
    value = value.get_this() if hasattr(value, "get_this") else value
    return value.get("_type") if isinstance(value, dict) else getattr(type(value), "_type", None)


def call_for(generic: GenericFunction, given: Mapping[str, Any]) -> str:
    """The name with its arguments. What a tensor shows counts before what a number does."""
    values: dict[str, str] = {}
    for from_tensors in (True, False):
        for clue in generic.clues:
            value = given.get(clue.parameter)
            is_due = hasattr(value, "dtype") == from_tensors and clue.variable not in values
            if is_due and (shown := _shown(clue, value)) is not None:
                values[clue.variable] = shown
    for variable in generic.variables:
        if variable not in values:
            raise ArgumentError(
                f"{generic.name} is generic, and its arguments do not tell {variable}. Give it, as "
                f'in module["{generic.name}<{", ".join(generic.variables)}>"].'
            )
    return f"{generic.call}<{', '.join([values[each] for each in generic.variables])}>"


def _shown(clue: Clue, value: Any) -> str | None:
    if (name := struct_name(value)) is not None:
        parts = resources.type_arguments(name)[clue.number :] if clue.kind == "argument" else []
        return name if clue.kind == "scalar" else parts[0] if parts else None
    if hasattr(value, "dtype"):
        scalar, shape = _OF_DTYPES.get(str(value.dtype)), [*value.shape]
    else:
        shape = []
        while isinstance(value, (tuple, list)) and value:
            shape, value = [*shape, len(value)], value[0]
        kinds = [name for name, kind in _OF_NUMBERS if isinstance(value, kind)]
        scalar = kinds[0] if kinds else None
    if clue.kind == "size":
        return f"{int(shape[clue.number])}" if len(shape) >= -clue.number else None
    if clue.kind == "rank":
        return f"{len(shape) - clue.number}"
    return scalar if clue.kind == "scalar" else None
