"""A user's function, as Python calls it. Dynamo traces the call down to the op."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from slang_inductor.errors import ArgumentError, UnsupportedError
from slang_inductor.functions import clues, eager, running
from slang_inductor.functions.binding import OWN_KEYWORDS, Binding, Settings
from slang_inductor.functions.forms import Declarations, Overload
from slang_inductor.functions.generators import DiffPair, adopted
from slang_inductor.functions.types import GenericFunction


class Function:
    """Call it with tensors or numbers. The overload that fits their dtypes best runs.

    With neither overloads nor generics, it looks up its `name` when it is first called.
    """

    def __init__(
        self,
        declarations: Declarations,
        name: str,
        overloads: Sequence[Overload],
        generics: Sequence[GenericFunction],
        settings: Settings,
    ) -> None:
        self._declarations, self._overloads, self._generics = declarations, overloads, generics
        self._settings, self.__name__ = settings, name
        self._by_dtypes: dict[object, Overload] = {}

    def with_shortcuts(self) -> "Function":
        """Tensors that need no conversion then go straight to the op."""
        keys = [each.plain_dtypes(len(self._overloads) == 1) for each in self._overloads]
        pairs = zip(keys, self._overloads, strict=True)
        self._by_dtypes = {key: each for key, each in pairs if key and keys.count(key) == 1}
        return self

    @property
    def op(self) -> OpOverload:
        """The first overload's. It takes a tensor of the exact dtype for each leaf."""
        if not self._overloads:
            raise UnsupportedError(
                f'{self.__name__} has an op only as module["{self.__name__}<...>"].'
            )
        return self._overloads[0].form().op

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs or torch.compiler.is_compiling()):
            exact = self._by_dtypes.get(tuple([getattr(each, "dtype", None) for each in args]))
            if exact and eager.are_plain(args) and (form := exact.form()).is_pure:
                options = {"target": self._settings.target, "debug": self._settings.debug}
                results = form.ops.call(form.op, args, options)
                return running.packed(running.rebuilt(form, results, torch.float32))
        return running.forward(self._bound(args, kwargs, False))

    def bwds(self, /, *args: Any, **kwargs: Any) -> None:
        """The backward by itself. Arguments and results with gradients come as `diff_pair`s."""
        running.backward(self._bound(args, kwargs, True))

    def set(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> "Function":
        """A function that runs with these values in the module's shader parameters."""
        if not isinstance(values, (dict, type(None))):
            raise ArgumentError(f"{self.__name__}.set takes keywords, or a dict of them.")
        variables = {**dict(self._settings.variables), **(values or {}), **named}
        return self._with(variables=tuple([(name, variables[name]) for name in sorted(variables)]))

    def constants(self, values: Mapping[str, bool | int | float]) -> "Function":
        """A function that is compiled with these values for the `extern static const`s."""
        texts = dict(self._settings.constants)
        for name, value in values.items():
            if not isinstance(value, (int, float)) or not math.isfinite(value):
                raise ArgumentError(f"The constant {name} is a finite number, and not {value!r}.")
            texts[name] = f"{float(value) if isinstance(value, float) else int(value)}"
        return self._with(constants=tuple([(name, texts[name]) for name in sorted(texts)]))

    def map(self, /, *args: Any, **kwargs: Any) -> "Function":
        """A function for which each argument's nth leading dimension is the call's `mapping[n]`."""
        return self._with(maps=args, named_maps=tuple(kwargs.items()))

    def _with(self, **changes: Any) -> "Function":
        own = self._settings
        settings = Settings(*[changes.get(name, getattr(own, name)) for name in Settings._fields])
        return Function(
            self._declarations, self.__name__, self._overloads, self._generics, settings
        )

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_backward: bool) -> Binding:
        problems: list[str] = []
        overloads = self._overloads
        if not (overloads or self._generics):
            found = self._declarations.named(self.__name__)
            if not (overloads := found.overloads):
                raise UnsupportedError(found.problem)
        best = self._best(overloads, args, kwargs, is_backward, problems)
        for generic in self._generics:
            if best is None:
                overloads = self._specialised(generic, args, kwargs, problems)
                best = self._best(overloads, args, kwargs, is_backward, problems)
        if best is None:
            raise ArgumentError(" Or: ".join(dict.fromkeys(problems)))
        return best

    def _best(
        self,
        overloads: Sequence[Overload],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_backward: bool,
        problems: list[str],
    ) -> Binding | None:
        best = None
        for overload in overloads:
            try:
                call = Binding(overload, args, kwargs, self._settings, is_backward)
            except ArgumentError as error:
                problems.append(error.args[0])
                continue
            if not call.cost:
                return call
            best = call if best is None or call.cost < best.cost else best
        return best

    def _specialised(
        self,
        generic: GenericFunction,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        problems: list[str],
    ) -> Sequence[Overload]:
        count = len(args) + len([name for name in kwargs if name not in OWN_KEYWORDS])
        names = generic.parameters if count > len(generic.inputs) else generic.inputs
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        given = {name: adopted(value) for name, value in given.items()}
        given = {name: x.primal if isinstance(x, DiffPair) else x for name, x in given.items()}
        try:
            found = self._declarations.named(clues.call_for(generic, given))
        except ArgumentError as error:
            problems.append(error.args[0])
            return ()
        problems += [] if found.overloads else [found.problem]
        return found.overloads

    def __repr__(self) -> str:
        return f"<Slang function {self.__name__}>"
