"""A module's functions and structs, read through Slang's reflection."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, field
from typing import Any

from slang_inductor.errors import UnsupportedError
from slang_inductor.functions.types import (
    SCALARS,
    Array,
    DiffView,
    Member,
    Numbers,
    Parameter,
    Signature,
    Struct,
    TensorView,
    Type,
)
from slang_inductor.toolchain import slang
from slang_inductor.toolchain.workspace import RENAMED

# Numbers from slang.h.
_STRUCT_DECLARATION, _FUNCTION, _GENERIC, _NAMESPACE = 1, 2, 4, 6
_STRUCT, _ARRAY, _MATRIX, _VECTOR, _SCALAR, _ENUM = 1, 2, 3, 4, 5, 20
_NO_DIFF, _DIFFERENTIABLE, _IN, _OUT, _INOUT = 1, 6, 8, 9, 10
_NAMES = (
    "none void bool int uint int64_t uint64_t half float double int8_t uint8_t int16_t uint16_t"
)
_SCALARS = {number: name for number, name in enumerate(_NAMES.split()) if name in SCALARS}


class _Handle(c_void_p):
    """A subclass is passed as a pointer, where a plain result would become a 32-bit number."""


def _ask(function: str, *arguments: Any, returns: Any = _Handle) -> Any:
    return ctypes.CFUNCTYPE(returns)((f"spReflection{function}", slang.library()))(*arguments)


_number = functools.partial(_ask, returns=c_int32)


def _name(kind: str, handle: _Handle) -> str:
    return (_ask(f"{kind}_GetName", handle, returns=c_char_p) or b"").decode()


def _all(kind: str, handle: _Handle, count: str, item: str) -> list[_Handle]:
    return [_ask(f"{kind}_{item}", handle, at) for at in range(_number(f"{kind}_{count}", handle))]


def _full_name(kind: _Handle) -> str:
    with slang.Interface() as blob:
        _number("Type_GetFullName", kind, byref(blob))
        return blob.blob().decode()


@dataclass
class Contents:
    """Names are the user's. Those in a namespace have dots."""

    functions: dict[str, list[Signature]] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """Why a function cannot be called from Python."""
    structs: list[Struct] = field(default_factory=list)
    has_host_code: bool = False


class _Reader:
    def __init__(self, module: str, layout: _Handle) -> None:
        self._module, self._layout = module, layout
        self.contents = Contents()

    def _type_named(self, name: str) -> _Handle:
        return _ask("_FindTypeByName", self._layout, name.encode())

    def _has_derivative(self, kind: Type) -> bool:
        """`spReflection_isSubType` would say, but it crashes on a question that is new to Slang."""
        if isinstance(kind, Array):
            return self._has_derivative(kind.element)
        if isinstance(kind, Numbers):
            return kind.is_real
        return isinstance(kind, Struct) and bool(self._type_named(f"{kind.name}.Differential"))

    def read_scope(self, scope: _Handle, prefix: str) -> None:
        for child in _all("Decl", scope, "getChildrenCount", "getChild"):
            kind = _number("Decl_getKind", child)
            name = prefix + (_ask("Decl_getName", child, returns=c_char_p) or b"").decode()
            if kind == _STRUCT_DECLARATION:
                with contextlib.suppress(UnsupportedError):
                    found = self._type(_ask("_getTypeFromDecl", child))
                    if isinstance(found, Struct) and found.short_name:  # A cbuffer's has no name.
                        self.contents.structs.append(found)
            elif kind in (_FUNCTION, _GENERIC):
                own = RENAMED.sub("", name)
                try:
                    for signature in self._signatures(child, kind, own, name):
                        self.contents.functions.setdefault(own, []).append(signature)
                except UnsupportedError as error:
                    self.contents.problems[own] = RENAMED.sub("", str(error))
            elif kind == _NAMESPACE:
                self.read_scope(child, f"{name}.")
            elif not kind and name.startswith(f"{self._module}_"):  # A piece of the module.
                self.read_scope(child, prefix)

    def _signatures(self, child: _Handle, kind: int, own: str, name: str) -> Iterator[Signature]:
        if kind == _FUNCTION:
            yield self._signature(_ask("Decl_castToFunction", child), own, name)
            return
        generic = _ask("Decl_castToGeneric", child)
        if _number("Generic_GetInnerKind", generic) != _FUNCTION:
            return
        counts = (
            _number(f"Generic_Get{kind}ParameterCount", generic) for kind in ("Type", "Value")
        )
        calls = (f"{name}<float>", f"{name}<double>") if tuple(counts) == (1, 0) else ()
        found = {call: _ask("_FindFunctionByName", self._layout, call.encode()) for call in calls}
        if not any(found.values()):
            raise UnsupportedError(
                "it is generic over more than its float type. Call it from a function that is not"
            )
        for call, function in found.items():
            overloads = [function] if function else []
            if function and _ask("Function_isOverloaded", function, returns=ctypes.c_bool):
                overloads = _all("Function", function, "getOverloadCount", "getOverload")
            yield from (self._signature(each, own, call) for each in overloads)

    def _signature(self, function: _Handle, name: str, call: str) -> Signature:
        def has(modifier: int) -> bool:
            return bool(_ask("Function_FindModifier", function, modifier))

        attributes = _all("Function", function, "GetUserAttributeCount", "GetUserAttribute")
        names = {_name("UserAttribute", each).lower() for each in attributes}
        self.contents.has_host_code |= "si_torchentrypoint" in names
        variables = _all("Function", function, "GetParameterCount", "GetParameter")
        returned, result = _ask("Function_GetResultType", function), None
        if _full_name(returned) != "void":
            kind = self._type(returned)
            result = Parameter(
                "result", kind, self._has_derivative(kind) and not has(_NO_DIFF), "out"
            )
        is_kernel = not names.isdisjoint(("si_autopybindcuda", "si_cudakernel"))
        parameters = tuple(map(self._parameter, variables))
        return Signature(name, call, parameters, result, has(_DIFFERENTIABLE), is_kernel)

    def _parameter(self, variable: _Handle) -> Parameter:
        def has(modifier: int) -> bool:
            return bool(_ask("Variable_FindModifier", variable, modifier))

        own = self._type(_ask("Variable_GetType", variable))
        both = has(_INOUT) or (has(_IN) and has(_OUT))
        default = None
        if isinstance(own, Numbers) and not own.shape and own.scalar != "double":
            default = _default(variable, own)
        return Parameter(
            RENAMED.sub("", _name("Variable", variable)),
            own,
            self._has_derivative(own) and not has(_NO_DIFF),
            "inout" if both else "out" if has(_OUT) else "in",
            default,
            _ask("Variable_HasDefaultValue", variable, returns=ctypes.c_bool),
        )

    def _type(self, kind: _Handle) -> Type:
        name, form = _full_name(kind), _number("Type_GetKind", kind)
        if form == _STRUCT:
            return self._struct(kind, name)
        if form == _ENUM:
            return Numbers(name, "int", enum=name)
        if form == _ARRAY:
            element = self._type(_ask("Type_GetElementType", kind))
            count = _ask("Type_GetSpecializedElementCount", kind, self._layout, returns=c_size_t)
            if not 0 < count < 2**31:
                raise UnsupportedError(f"{name} has no fixed size. Take a TensorView")
            if isinstance(element, Numbers):
                return Numbers(name, element.scalar, (count, *element.shape), element.enum)
            return Array(name, element, count)
        scalar = _SCALARS.get(_number("Type_GetScalarType", kind))
        if form not in (_SCALAR, _VECTOR, _MATRIX) or scalar is None:
            raise UnsupportedError(f"no tensor stands for {name}. Take numbers or a TensorView")
        sizes = (_number(f"Type_Get{each}Count", kind) for each in ("Row", "Column"))
        return Numbers(name, scalar, tuple(sizes)[form - _MATRIX :])

    def _struct(self, kind: _Handle, name: str) -> Type:
        short_name = _name("Type", kind)
        if short_name == "si_TensorView":
            element = self._type(self._type_named(name.partition("<")[2].removesuffix(">")))
            if not isinstance(element, Numbers) or len(element.shape) > 1:
                raise UnsupportedError(f"the elements of {name} are neither scalars nor vectors")
            return TensorView(name, element)

        def members(of: _Handle) -> dict[str, _Handle]:
            variables = _all("Type", of, "GetFieldCount", "GetFieldByIndex")
            return {_name("Variable", each): _ask("Variable_GetType", each) for each in variables}

        derivative = self._type_named(f"{name}.Differential")
        own, derived = members(kind), members(derivative) if derivative else {}
        fields = tuple(
            Member(RENAMED.sub("", member), self._type(each), member in derived)
            for member, each in own.items()
        )
        if short_name == "si_DiffTensorView" and fields[1].type.name == "si_AtomicAdd":
            assert isinstance(fields[0].type, TensorView)
            return DiffView(name, fields[0].type)
        return Struct(name, RENAMED.sub("", short_name), fields, derived.keys() <= own.keys())


def _default(variable: _Handle, kind: Numbers) -> int | float | None:
    is_float = kind.is_real
    value = ctypes.c_float() if is_float else c_int64()
    if not _ask("Variable_HasDefaultValue", variable, returns=ctypes.c_bool):
        return None
    failed = _number(
        f"Variable_GetDefaultValue{'Float' if is_float else 'Int'}", variable, byref(value)
    )
    return None if failed else value.value


def _read(module: str, layout: int, scope: int) -> Contents:
    reader = _Reader(module, _Handle(layout))
    reader.read_scope(_Handle(scope), "")
    return reader.contents


@functools.cache
def reflect(module: str) -> Contents:
    """Checks a module of the workspace, and raises CompileError if Slang rejects it."""
    return slang.reflect(module, _read)
