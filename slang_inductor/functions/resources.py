"""Which of the library's types stand for a whole tensor, and what each may do with it."""

import math
import re
from collections.abc import Iterator
from typing import Literal

from slang_inductor.errors import UnsupportedError
from slang_inductor.functions.types import Array, Numbers, Resource, Struct, Type
from slang_inductor.toolchain.workspace import RENAMED

_TENSOR = re.compile(r"si_I?(?P<access>RW|W|Atomic|)(?P<kind>Diff|Primal|)Tensor")
_TEXTURE = re.compile(r"si_(?P<access>RW|)Texture(?P<rank>[123])D")
_BUFFER = re.compile(r"si_(?P<access>RW|)(?P<kind>Structured|ByteAddress)Buffer")
_MOST_DIMENSIONS = 5
_BYTE = Numbers("uint8_t", "uint8_t")
_DERIVATIVES: dict[str, Literal["none", "absent", "kept"]] = {
    "": "none",
    "Primal": "absent",
    "Diff": "kept",
}

SAMPLER = Numbers("si_SamplerState", "int", enum="si_SamplerState")
FILTERS, ADDRESS_MODES = ("nearest", "linear"), ("wrap", "clamp", "mirror")
"""A sampler's number is its filter's position, plus twice that of its address mode."""


def is_resource(short_name: str) -> bool:
    return any(each.fullmatch(short_name) for each in (_TENSOR, _TEXTURE, _BUFFER))


def type_arguments(name: str) -> list[str]:
    """
    >>> type_arguments("Tensor<vector<float,3>, 2>"), type_arguments("Light")
    (['vector<float,3>', '2'], [])
    """
    parts, depth = [""], 0
    for letter in name.partition("<")[2].removesuffix(">"):
        depth += (letter == "<") - (letter == ">")
        parts = [*parts, ""] if letter == "," and not depth else [*parts[:-1], parts[-1] + letter]
    return [each.strip() for each in parts if each]


def resource(name: str, element: Type | None) -> Resource:
    """An interface becomes the struct that it is named after."""
    short_name = name.partition("<")[0]
    numbers = _flat(name, element) if element else _BYTE
    if found := _BUFFER.fullmatch(short_name):
        family: Literal["buffer", "bytes"] = "buffer" if element else "bytes"
        return Resource(name, family, numbers, 1, True, bool(found["access"]))
    if found := _TEXTURE.fullmatch(short_name):
        derivatives = _DERIVATIVES["Diff" if numbers.is_real else "Primal"]
        rank, writes = int(found["rank"]), bool(found["access"])
        return Resource(name, "texture", numbers, rank, True, writes, derivatives)
    found = _TENSOR.fullmatch(short_name)
    assert found
    access, kind, count = found["access"], found["kind"], type_arguments(name)[1]
    if not count.isdigit() or not 1 <= int(count) <= _MOST_DIMENSIONS:
        raise UnsupportedError(
            f"{name} has {count} dimensions, and a tensor has from 1 to {_MOST_DIMENSIONS}"
        )
    if element and (access == "Atomic" or kind == "Diff"):
        _check_sums(name, element)
    name = re.sub("^si_I", "si_", name)
    return Resource(
        name, "tensor", numbers, int(count), access != "W", bool(access), _DERIVATIVES[kind]
    )


def pointer(name: str, element: Type) -> Resource:
    if not isinstance(element, Numbers) or len(element.shape) > 1 or _is_padded(element):
        raise UnsupportedError(
            f"the targets lay out what {name} points to differently. Take a "
            f"RWStructuredBuffer<{element.name}>"
        )
    return Resource(name, "pointer", element, 1, True, True)


def _is_padded(kind: Numbers) -> bool:
    return kind.scalar == "bool" or bool(kind.shape and kind.scalar not in ("float", "int", "uint"))


def _parts(name: str, kind: Type) -> Iterator[Numbers]:
    if isinstance(kind, Numbers):
        yield kind
    elif isinstance(kind, Struct) and kind.fields:
        yield from (part for each in kind.fields for part in _parts(name, each.type))
    elif isinstance(kind, Array):
        yield from [*_parts(name, kind.element)] * kind.count
    else:
        raise UnsupportedError(
            f"the elements of {name} have a {kind.name}, and a tensor holds only numbers"
        )


def _flat(name: str, element: Type) -> Numbers:
    """A struct with floats and 32-bit integers lies in a float32 tensor, as its bits."""
    parts = [*_parts(name, element)]
    scalars = {each.scalar for each in parts}
    if isinstance(element, Numbers) and not (element.shape and "bool" in scalars):
        return element
    if "bool" in scalars or (len(scalars) > 1 and not scalars <= {"float", "int", "uint"}):
        raise UnsupportedError(
            f"no dtype fits the elements of {name}, which have {' and '.join(sorted(scalars))}. "
            "Take a tensor for each field"
        )
    width = sum(math.prod(each.shape) for each in parts)
    return Numbers(element.name, min(scalars), (width,))


def _check_sums(name: str, element: Type) -> None:
    is_vector = isinstance(element, Numbers) and "[" not in element.name and len(element.shape) < 2
    scalars = {each.scalar for each in _parts(name, element)}
    if scalars != {"float"} and not (is_vector and not re.search("bool|8|16", min(scalars))):
        raise UnsupportedError(
            f"the elements of {name} cannot be added to atomically. Take floats, or scalars or "
            "vectors of half, double or integers of at least 32 bits"
        )
    if "Diff" in name.partition("<")[0] and not _is_own_derivative(element):
        raise UnsupportedError(
            f"the derivative of a {RENAMED.sub('', element.name)} has other fields than it has, so "
            f"{name} has no gradient of its own shape. Take a tensor for each field"
        )


def _is_own_derivative(kind: Type) -> bool:
    if isinstance(kind, Struct):
        fields = (each.differentiable and _is_own_derivative(each.type) for each in kind.fields)
        return kind.mirrored and all(fields)
    return not isinstance(kind, Array) or _is_own_derivative(kind.element)
