"""A module's functions and structs, read through Slang's reflection."""

import contextlib
import ctypes
import dataclasses
import functools
import re
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, field
from typing import Any, Literal

from slang_inductor.errors import UnsupportedError
from slang_inductor.functions import clues, resources
from slang_inductor.functions.types import (
    SCALARS,
    AnyOf,
    Array,
    DiffView,
    GenericFunction,
    Member,
    Numbers,
    Parameter,
    Signature,
    Struct,
    TensorView,
    Type,
    Usage,
)
from slang_inductor.toolchain import slang
from slang_inductor.toolchain.workspace import RENAMED

# Numbers from slang.h.
_STRUCT_DECLARATION, _FUNCTION, _GENERIC, _NAMESPACE = 1, 2, 4, 6
_STRUCT, _ARRAY, _MATRIX, _VECTOR, _SCALAR, _ENUM = 1, 2, 3, 4, 5, 20
_BLOCKS, _INTERFACE, _ADDRESS = (6, 11), 13, 18
_NO_DIFF, _STATIC, _DIFFERENTIABLE, _MUTATING, _IN, _OUT, _INOUT = 1, 2, 6, 7, 8, 9, 10
_NAMES = (
    "none void bool int uint int64_t uint64_t half float double int8_t uint8_t int16_t uint16_t"
)
_SCALARS = {number: name for number, name in enumerate(_NAMES.split()) if name in SCALARS}
_CONSTRUCTOR = "$init"
CONSTRUCTOR = "__init"
NO_TENSOR = "no tensor stands for"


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
    generics: dict[str, list[GenericFunction]] = field(default_factory=dict)
    structs: list[Struct] = field(default_factory=list)
    methods: dict[str, dict[str, bool]] = field(default_factory=dict)
    """By the name of a struct, without its arguments: whether each of its methods is static."""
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
            self._note_methods(child, kind, name)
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

    def _note_methods(self, child: _Handle, kind: int, name: str) -> None:
        if kind == _GENERIC:
            child = _ask("Generic_GetInnerDecl", _ask("Decl_castToGeneric", child))
        if _number("Decl_getKind", child) != _STRUCT_DECLARATION:
            return
        methods = self.contents.methods[name] = {CONSTRUCTOR: True}
        for member in _all("Decl", child, "getChildrenCount", "getChild"):
            own = (_ask("Decl_getName", member, returns=c_char_p) or b"").decode()
            if _number("Decl_getKind", member) == _FUNCTION and own.isidentifier():
                methods[RENAMED.sub("", own)] = bool(_ask("Decl_findModifier", member, _STATIC))

    def read_name(self, name: str) -> None:
        """A struct or a function with its generic arguments, or a method."""
        own = RENAMED.sub("", name)
        found = re.fullmatch(r"(.+)(?:\.|::)(\w+(?:<.*>)?)", name)
        owner = self._type_named(found[1]) if found and _is_balanced(found[1]) else None
        try:
            if found and owner:
                signatures = self._methods(owner, found[2], own)
            elif (kind := self._type_named(name)) and _number("Type_GetKind", kind) == _STRUCT:
                struct = self._type(kind)
                self.contents.structs += [struct] if isinstance(struct, Struct) else []
                return
            else:
                function = _ask("_FindFunctionByName", self._layout, name.encode())
                signatures = [self._signature(each, own, name) for each in _overloads(function)]
            self.contents.functions[own] = signatures
        except UnsupportedError as error:
            self.contents.problems[own] = RENAMED.sub("", str(error))

    def _methods(self, owner: _Handle, name: str, own: str) -> list[Signature]:
        word = _CONSTRUCTOR if name == CONSTRUCTOR else name
        function = _ask("_FindFunctionByNameInType", self._layout, owner, word.encode())
        signatures = []
        for each in _overloads(function):
            signature = self._signature(each, own, f"{_full_name(owner)}.{name}")
            if name == CONSTRUCTOR:
                usage = Usage("constructor")
                signature = dataclasses.replace(signature, call=_full_name(owner), usage=usage)
            elif not _ask("Function_FindModifier", each, _STATIC):
                struct = self._type(owner)
                this = Parameter("_this", struct, self._has_derivative(struct))
                if _ask("Function_FindModifier", each, _MUTATING):
                    this = dataclasses.replace(this, direction="inout")
                parameters = (this, *signature.parameters)
                signature = dataclasses.replace(
                    signature, parameters=parameters, usage=Usage("method")
                )
            signatures.append(signature)
        return signatures

    def global_named(self, name: str) -> Parameter | None:
        for layout in _all("", self._layout, "GetParameterCount", "GetParameterByIndex"):
            variable = _ask("VariableLayout_GetVariable", layout)
            if _name("Variable", variable) == name:
                kind = _ask("Variable_GetType", variable)
                if _number("Type_GetKind", kind) in _BLOCKS:
                    kind = _ask("Type_GetElementType", kind)
                return Parameter(RENAMED.sub("", name), self._type(kind), False, role="global")
        return None

    def parameter_as(self, parameter: Parameter, struct: str) -> Parameter | None:
        if not (kind := self._type_named(struct)):
            return None
        own = self._type(kind)
        differentiable = parameter.differentiable and self._has_derivative(own)
        return dataclasses.replace(parameter, type=own, differentiable=differentiable)

    def _generic(self, child: _Handle, own: str, name: str) -> GenericFunction:
        generic = _ask("Decl_castToGeneric", child)
        declared = {
            _name("Variable", each)
            for kind in ("Type", "Value")
            for each in _all("Generic", generic, f"Get{kind}ParameterCount", f"Get{kind}Parameter")
        }
        members = _all("Decl", child, "getChildrenCount", "getChild")
        names = ((_ask("Decl_getName", x, returns=c_char_p) or b"").decode() for x in members)
        variables = tuple(dict.fromkeys(each for each in names if each in declared))
        function = _ask("Decl_castToFunction", _ask("Generic_GetInnerDecl", generic))
        parameters, inputs, found = [], [], list[Any]()
        for each in _all("Function", function, "GetParameterCount", "GetParameter"):
            parameters.append(RENAMED.sub("", _name("Variable", each)))
            inputs += parameters[-1:] if _direction(each) != "out" else []
            kind = _full_name(_ask("Variable_GetType", each))
            found += clues.clues_in(parameters[-1], kind, variables)
        return GenericFunction(own, name, variables, (*parameters,), (*inputs,), (*found,))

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
        self.contents.generics.setdefault(own, []).append(self._generic(child, own, name))
        for call, function in found.items():
            yield from (self._signature(each, own, call) for each in _overloads(function))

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

        kind = _ask("Variable_GetType", variable)
        is_any = _number("Type_GetKind", kind) == _INTERFACE and not _is_ours(kind)
        own = AnyOf(_full_name(kind)) if is_any else self._type(kind)
        default = None
        if isinstance(own, Numbers) and not own.shape and own.scalar != "double":
            default = _default(variable, own)
        return Parameter(
            RENAMED.sub("", _name("Variable", variable)),
            own,
            (is_any or self._has_derivative(own)) and not has(_NO_DIFF),
            _direction(variable),
            default,
            _ask("Variable_HasDefaultValue", variable, returns=ctypes.c_bool),
        )

    def _type(self, kind: _Handle) -> Type:
        name, form = _full_name(kind), _number("Type_GetKind", kind)
        if name == resources.SAMPLER.name:
            return resources.SAMPLER
        if form in (_STRUCT, _INTERFACE) and _is_ours(kind):
            arguments = resources.type_arguments(name)
            element = self._type(self._type_named(arguments[0])) if arguments else None
            return resources.resource(name, element)
        if form == _ADDRESS:
            target = self._type_named(resources.type_arguments(name)[0])
            return resources.pointer(name, self._type(target))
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
            raise UnsupportedError(f"{NO_TENSOR} {name}. Take {_in_place_of(name, form)}")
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
            Member(RENAMED.sub("", member), self._field(name, member, each), member in derived)
            for member, each in own.items()
        )
        if short_name == "si_DiffTensorView" and fields[1].type.name == "si_AtomicAdd":
            assert isinstance(fields[0].type, TensorView)
            return DiffView(name, fields[0].type)
        return Struct(name, RENAMED.sub("", short_name), fields, derived.keys() <= own.keys())

    def _field(self, struct: str, name: str, kind: _Handle) -> Type:
        try:
            return self._type(kind)
        except UnsupportedError as error:
            raise UnsupportedError(f"{struct} has the field {name}, and {error}") from None


def _is_ours(kind: _Handle) -> bool:
    """A user's own struct of such a name is renamed too."""
    if not resources.is_resource(_name("Type", kind)):
        return False
    if _number("Type_GetKind", kind) == _INTERFACE:
        return True
    fields = _all("Type", kind, "GetFieldCount", "GetFieldByIndex")
    return bool(fields) and _name("Variable", fields[0]) in ("elements_", "values_")


def _in_place_of(name: str, form: int) -> str:
    if form == _INTERFACE:
        return "a struct that implements it, or make it a parameter of the function itself"
    if "Texture" in name or "Sampler" in name:
        return "a Texture1D, 2D or 3D, one of their RW kinds, or a SamplerState"
    return "numbers, a Tensor, a TensorView or a StructuredBuffer"


def _is_balanced(name: str) -> bool:
    return name.count("<") == name.count(">")


def _overloads(function: _Handle) -> list[_Handle]:
    if function and _ask("Function_isOverloaded", function, returns=ctypes.c_bool):
        return _all("Function", function, "getOverloadCount", "getOverload")
    return [function] if function else []


def _direction(variable: _Handle) -> Literal["in", "out", "inout"]:
    has_in, has_out, has_both = (
        _ask("Variable_FindModifier", variable, each) for each in (_IN, _OUT, _INOUT)
    )
    return "inout" if has_both or (has_in and has_out) else "out" if has_out else "in"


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


def _answer(question: str, arguments: tuple[Any, ...], module: str, layout: int, _: int) -> Any:
    reader = _Reader(module, _Handle(layout))
    found = getattr(reader, question)(*arguments)
    return reader.contents if question == "read_name" else found


def look_up(module: str, name: str) -> Contents:
    """What a name stands for that `reflect` does not list. It may be nothing."""
    return slang.reflect(module, functools.partial(_answer, "read_name", (name,)))


def global_named(module: str, name: str) -> Parameter | None:
    return slang.reflect(module, functools.partial(_answer, "global_named", (name,)))


def parameter_as(module: str, parameter: Parameter, struct: str) -> Parameter | None:
    """One that is declared as an interface, as that struct."""
    return slang.reflect(module, functools.partial(_answer, "parameter_as", (parameter, struct)))
