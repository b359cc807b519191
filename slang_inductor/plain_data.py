"""Frozen dataclasses as the lists, dicts and numbers of JSON, and back.

>>> encode((range(2, 5), float("inf")))
[{'is': 'range', 'start': 2, 'stop': 5}, {'is': 'float', 'text': 'inf'}]
>>> decode(_, {})
(range(2, 5), inf)
"""

import dataclasses
import enum
import math
import types
from collections.abc import Mapping
from typing import Any

_TAG = "is"


def encode(value: Any) -> Any:
    """A field that has its default is left out."""
    if isinstance(value, tuple):
        return [*map(encode, value)]
    if isinstance(value, float) and not math.isfinite(value):
        return {_TAG: "float", "text": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, enum.Enum):
        return {_TAG: type(value).__name__, "name": value.name}
    if isinstance(value, range):
        return {_TAG: "range", "start": value.start, "stop": value.stop}
    if isinstance(value, Mapping):
        return {_TAG: "mapping", "items": encode(tuple(value.items()))}
    fields = ((each, getattr(value, each.name)) for each in dataclasses.fields(value))
    given = {each.name: encode(held) for each, held in fields if held != each.default}
    return {_TAG: type(value).__name__, **given}


def decode(data: Any, classes: Mapping[str, Any]) -> Any:
    """Makes no class but the given ones. Raises KeyError or TypeError on other data."""
    if isinstance(data, list):
        return tuple([decode(each, classes) for each in data])
    if not isinstance(data, dict):
        return data
    fields = {name: decode(held, classes) for name, held in data.items()}
    match fields.pop(_TAG):
        case "float":
            return float(fields["text"])
        case "range":
            return range(fields["start"], fields["stop"])
        case "mapping":
            return types.MappingProxyType(dict(fields["items"]))
        case name:
            kind = classes[name]
            return kind[fields["name"]] if issubclass(kind, enum.Enum) else kind(**fields)


def classes_in(*modules: types.ModuleType) -> dict[str, type]:
    """Their dataclasses and enums, by name."""
    found = (each for module in modules for each in vars(module).values() if isinstance(each, type))
    return {
        each.__name__: each
        for each in found
        if dataclasses.is_dataclass(each) or issubclass(each, enum.Enum)
    }
