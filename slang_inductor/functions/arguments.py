"""Python's arguments as a flat list with one item for each leaf, and results back again.

Dynamo traces this, so it keeps to plain control flow.
"""

import ctypes
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from slang_inductor.errors import ArgumentError
from slang_inductor.functions import resources
from slang_inductor.functions.types import Array, Numbers, Parameter, Struct, Type


def flatten(
    name: str, parameters: Sequence[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    given, _ = bind(name, parameters, (), args, kwargs)
    return [
        x
        for each in parameters
        for x in spread(f"{name}: {each.name}", each.type, given[each.name])
    ]


def bind(
    name: str,
    listed: Sequence[Parameter],
    declared: Sequence[Parameter],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> tuple[dict[str, Any], int]:
    """The value for each of the `listed` parameters, and None for an `out` that has none.

    Also returns how many at the end of those `declared` are left for Slang's defaults to fill.
    """
    absent = [each.name for each in listed[len(args) :] if each.name not in kwargs]
    unread = [x.name for x in listed if x.name in absent and x.has_default and x.default is None]
    omitted: list[str] = []
    for each in reversed(declared if unread else ()):
        if each.name not in absent or not each.has_default:
            break
        omitted.append(each.name)
    for each in listed:
        if each.name in unread and each.name not in omitted:
            raise ArgumentError(
                f"{name}: pass {each.name}. A default that is no plain int or float serves only a "
                "function, and only if no later argument is given."
            )
    defaults = {x.name: x.default for x in listed if x.has_default or x.direction == "out"}
    names = [each.name for each in listed]
    return dict(zip(names, _bind(name, names, args, kwargs, defaults), strict=True)), len(omitted)


def spread(where: str, kind: Type, value: Any) -> list[Any]:
    flat: list[Any] = []
    _spread(where, kind, value, flat)
    return flat


def _bind(
    what: str,
    names: Sequence[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    defaults: Mapping[str, Any],
) -> list[Any]:
    problem = f"{len(args)} values are too many" if len(args) > len(names) else None
    for name in kwargs:
        if name not in names[len(args) :]:
            problem = f"{name} is given twice" if name in names else f"there is no {name}"
    given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
    for name in names:
        if problem is None and name not in given:
            problem = f"{name} is missing"
    if problem is not None:
        raise ArgumentError(f"{what} takes ({', '.join(names)}), and {problem}.")
    return [given[name] for name in names]


def _spread(where: str, kind: Type, value: Any, flat: list[Any]) -> None:
    if isinstance(kind, Struct):
        names = [field.name for field in kind.fields]
        value = value.get_this() if hasattr(value, "get_this") else value
        if isinstance(value, dict):
            values = _bind(where, names, (), {x: value[x] for x in value if x != "_type"}, {})
        elif hasattr(value, "_fields") and set(value._fields) == set(names):
            values = [getattr(value, name) for name in names]
        elif isinstance(value, (tuple, list)):
            values = _bind(where, names, value, {}, {})
        else:
            raise ArgumentError(
                f"{where} is a {kind.short_name}, so it must be a dict or a tuple with "
                f"({', '.join(names)}), and is a {type(value).__name__}."
            )
        for field, each in zip(kind.fields, values, strict=True):
            _spread(f"{where}.{field.name}", field.type, each, flat)
    elif isinstance(kind, Array):
        if not isinstance(value, (tuple, list)) or len(value) != kind.count:
            raise ArgumentError(f"{where} is an array, so it must be a list of {kind.count} items.")
        for at, each in enumerate(value):
            _spread(f"{where}[{at}]", kind.element, each, flat)
    else:
        flat.append(value)


def components(where: str, shape: Sequence[int], value: Any, kinds: tuple[type, ...]) -> list[Any]:
    """The numbers in nested tuples or lists of this shape."""
    if not shape and isinstance(value, kinds):
        return [value]
    if shape and isinstance(value, (tuple, list)) and len(value) == shape[0]:
        return [each for item in value for each in components(where, shape[1:], item, kinds)]
    wanted = f"a tuple of {shape[0]} items" if shape else f"a Python {kinds[0].__name__}"
    found = (
        f"{len(value)} items" if isinstance(value, (tuple, list)) else f"a {type(value).__name__}"
    )
    raise ArgumentError(f"{where} needs {wanted} where it has {found}.")


def numbers(where: str, kind: Numbers, value: Any) -> list[Any]:
    """The components of a value in Python. A uint64_t comes as the int64 with its bits."""
    if kind.name == resources.SAMPLER.name:
        return [_sampler(where, value)]
    if kind.is_real:
        found = components(where, kind.shape, value, (float, int, torch.SymInt))
        # A comparison would tie a graph to one value of a float.
        return found if torch.compiler.is_compiling() else [_real(kind, each) for each in found]
    found, (least, most) = components(where, kind.shape, value, (int, torch.SymInt)), kind.limits
    for each in found:
        if guard_or_false(each < least) or guard_or_false(each > most):
            raise ArgumentError(
                f"{where} is of type {kind.scalar}, so it must be from {least} to {most}, and is "
                f"{int(each)}."
            )
    return [each - 2**64 if guard_or_false(each >= 2**63) else each for each in found]


def _sampler(where: str, value: Any) -> int:
    choices = {"filter": resources.FILTERS, "address": resources.ADDRESS_MODES}
    given = {"filter": "linear", "address": "wrap", **value} if isinstance(value, dict) else {}
    if len(given) != len(choices) or not all(given[name] in choices[name] for name in choices):
        raise ArgumentError(
            f"{where} is a SamplerState, so it must be a dict with a 'filter' out of "
            f"{resources.FILTERS} and an 'address' out of {resources.ADDRESS_MODES}, or with less."
        )
    return resources.FILTERS.index(given["filter"]) + 2 * resources.ADDRESS_MODES.index(
        given["address"]
    )


def _real(kind: Numbers, number: float) -> float:
    """One that is too large rounds to infinity, as in C. `torch.full` would raise."""
    if abs(number) > sys.float_info.max:
        return math.inf if number > 0 else -math.inf
    return float(number) if kind.scalar == "double" else ctypes.c_float(number).value


def rebuild(kind: Type, flat: Iterator[Any], classes: Mapping[str, Any]) -> Any:
    if isinstance(kind, Struct):
        return classes[kind.name](*[rebuild(field.type, flat, classes) for field in kind.fields])
    if isinstance(kind, Array):
        return [rebuild(kind.element, flat, classes) for _ in range(kind.count)]
    return next(flat)
