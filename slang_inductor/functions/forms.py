"""Turns a declaration into what one kind of call runs: with its types, variables and writes known.

That takes Slang's compiler, which Dynamo cannot trace. So a function that it takes for a constant
makes the form and returns its key, and the traced code then looks that up.
"""

import dataclasses
import itertools
import re
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from slang_inductor.errors import ArgumentError, UnsupportedError
from slang_inductor.functions import in_place, reflection, views, writes
from slang_inductor.functions.adapters import PAIRED, Adapter, Slot
from slang_inductor.functions.ops import ops_of
from slang_inductor.functions.reflection import Contents
from slang_inductor.functions.sources import Sources
from slang_inductor.functions.types import (
    AnyOf,
    Numbers,
    Parameter,
    Signature,
    Struct,
    leaves,
    structs,
)
from slang_inductor.toolchain.workspace import RENAMED

# Not a dict, whose keys Dynamo would read once for each graph.
_known = types.SimpleNamespace()
_keys: dict[object, str] = {}
_numbers = itertools.count()
_lock = threading.RLock()

_NAME = re.compile(r"[\w<>\[\],.: -]+")
_THREAD = Parameter("_thread_count", Numbers("int", "int"), False, role="thread")

Pairs = tuple[tuple[str, str], ...]


def register(thing: object) -> str:
    setattr(_known, key := f"item{next(_numbers)}", thing)
    return key


def registered(key: str) -> Any:
    return getattr(_known, key)


def key_of(make: Callable[..., object], *arguments: object) -> str:
    if (key := _keys.get((make, arguments))) is None:
        with _lock:
            key = _keys.setdefault((make, arguments), register(make(*arguments)))
    return key


def _dtype_of(slot: Slot) -> torch.dtype:
    return views.view_type(slot).dtype if slot.is_view else slot.numbers.dtype


def problem_with(signature: Signature) -> str | None:
    inputs, outputs = leaves(signature.inputs), leaves(signature.outputs)
    if signature.is_kernel:
        has_views = any(not isinstance(leaf.type, Numbers) for leaf in inputs)
        return None if has_views and not outputs else "a kernel's results go into its views"
    if any(
        isinstance(each.type, AnyOf) for each in signature.parameters if each.direction == "out"
    ):
        return "it returns an interface"
    return None if all(isinstance(leaf.type, Numbers) for leaf in outputs) else "it returns a view"


class Declarations:
    """Of one loaded module. `class_of` gives the Python class of a struct."""

    def __init__(self, sources: Sources, class_of: Callable[[Struct], Any]) -> None:
        self.sources, self.class_of = sources, class_of
        self.key = register(self)

    def look_up(self, name: str) -> Contents:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ArgumentError(f"{name!r} is no name of a function or a struct, such as 'f<4>'.")
        return reflection.look_up(self.sources.module, self.sources.renamed(name))

    def named(self, name: str) -> "Found":
        return registered(_found_key(self.key, name))


class Found:
    """The overloads of a name. If there are none, `problem` says why."""

    def __init__(self, owner: str, name: str) -> None:
        declarations = registered(owner)
        contents = declarations.look_up(name)
        signatures = [each for group in contents.functions.values() for each in group]
        signatures = [dataclasses.replace(each, is_kernel=False) for each in signatures]
        whys = [*contents.problems.values(), *filter(None, map(problem_with, signatures))]
        self.overloads = [Overload(declarations, x) for x in signatures if not problem_with(x)]
        why = whys[0] if whys else "Slang knows no such function"
        self.problem = f"{RENAMED.sub('', name)} cannot be called from Python: {why}."


@torch.compiler.assume_constant_result
def _found_key(owner: str, name: str) -> str:
    return key_of(Found, owner, name)


class Overload:
    def __init__(self, declarations: Declarations, signature: Signature) -> None:
        self.declarations, self.signature = declarations, signature
        self.has_views = not all(isinstance(x.type, Numbers) for x in leaves(signature.inputs))
        self._key = register(self)

    def plain_dtypes(self, may_narrow: bool) -> tuple[torch.dtype, ...] | None:
        """Those with which its arguments are its op's operands, if there are any."""
        signature, slots = self.signature, [*map(Slot, leaves(self.signature.inputs))]
        is_flat = [x.leaf.parameter for x in slots if not x.leaf.path] == [*signature.inputs]
        narrows = any(x.numbers.scalar != x.numbers.carrier for x in slots if not x.is_view)
        if not is_flat or (narrows and not may_narrow):
            return None
        return tuple(map(_dtype_of, slots))

    def form(
        self,
        omitted: int = 0,
        chosen: Pairs = (),
        variables: tuple[str, ...] = (),
        constants: Pairs = (),
        is_counted: bool = False,
    ) -> "Form":
        """Without its last parameters, with structs for interfaces, and with module variables."""
        return registered(_form_key(self._key, omitted, chosen, variables, constants, is_counted))

    @property
    def adapter(self) -> Adapter:
        return self.form().adapter


@torch.compiler.assume_constant_result
def _form_key(*request: Any) -> str:
    return key_of(_made_form, *request)


def _made_form(
    key: str,
    omitted: int,
    chosen: Pairs,
    variables: tuple[str, ...],
    constants: Pairs,
    is_counted: bool,
) -> "Form":
    overload: Overload = registered(key)
    sources, signature = overload.declarations.sources, overload.signature
    kept = signature.parameters[: len(signature.parameters) - omitted]
    parameters = [_as_struct(sources, signature, x, dict(chosen).get(x.name)) for x in kept]
    parameters += [_variable(sources, signature, each) for each in variables]
    parameters += [_THREAD] if is_counted else []
    wrapped = signature.usage.wrapped or ("function" if omitted or chosen else "")
    constants = tuple((sources.renamed(name), text) for name, text in constants)
    usage = dataclasses.replace(signature.usage, wrapped=wrapped, constants=constants)
    signature = dataclasses.replace(signature, parameters=tuple(parameters), usage=usage)
    if why := problem_with(signature):
        raise UnsupportedError(f"{signature.name} cannot be called from Python: {why}.")
    return Form(overload.declarations, writes.with_writes(sources, signature))


def _as_struct(
    sources: Sources, owner: Signature, parameter: Parameter, name: str | None
) -> Parameter:
    if name is None:
        return parameter
    is_name = _NAME.fullmatch(name)
    found = is_name and reflection.parameter_as(sources.module, parameter, sources.renamed(name))
    if not found:
        raise ArgumentError(
            f"{owner.name}: {parameter.name} is a {name!r}, and there is no such struct."
        )
    return found


def _variable(sources: Sources, owner: Signature, name: str) -> Parameter:
    try:
        found = reflection.global_named(sources.module, sources.renamed(name))
    except UnsupportedError as error:
        why = RENAMED.sub("", str(error))
        raise UnsupportedError(f"{name} cannot be set from Python: {why}.") from None
    if found is None:
        raise ArgumentError(f"{owner.name}: the module has no shader parameter {name!r} to set.")
    return found


class Form:
    """All that Dynamo reads of it is worked out here."""

    def __init__(self, declarations: Declarations, signature: Signature) -> None:
        self.ops = ops_of(declarations.sources, signature)
        self.op, self.adapter, self.signature = self.ops.value, self.ops.adapter, signature
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self.key, operands = register(self), self.adapter.operands
        self.dtypes = [*map(_dtype_of, operands)]
        self.widths = [len(leaves((each,))) for each in self.outputs]
        self.scalars = [slot.numbers.scalar for slot in self.adapter.outputs]
        self.written = [operands.index(slot) for slot in self.adapter.results if slot.is_view]
        """The operands that the op gives anew, after its other results."""
        self.is_pure = bool(self.scalars) and not self.written
        self.has_slopes = any(slot.leaf.differentiable for slot in self.adapter.results)
        self.paired = Adapter(declarations.sources, signature, "value", PAIRED)
        in_place.adapters |= {each.name: each for each in (self.adapter, self.paired)}
        used = (each for parameter in self.outputs for each in structs(parameter.type))
        self.classes = {each.name: declarations.class_of(each) for each in used}

    def reverse(self) -> "Reverse":
        return registered(_reverse_key(self.key))


class Reverse:
    """A form's backward. `sources` has the position of each result's operand."""

    def __init__(self, key: str) -> None:
        form: Form = registered(key)
        form.ops.define_derivatives()
        if form.ops.problem:
            raise UnsupportedError(form.ops.problem)
        self.op, self.adapter = form.ops.backward, form.ops.backward_adapter
        self.is_pure = self.adapter.is_slangs_own or not self.adapter.views
        self.sources = form.ops.sources
        paired = [x for x in form.paired.views if x.derivative]
        self.gradient_order = [paired.index(x) for x in self.adapter.views if x.derivative]
        in_place.adapters[self.adapter.name] = self.adapter


@torch.compiler.assume_constant_result
def _reverse_key(form: str) -> str:
    return key_of(Reverse, form)
