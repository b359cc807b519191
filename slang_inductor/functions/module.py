"""Loads a user's Slang."""

import collections
import dataclasses
import difflib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from keyword import iskeyword
from pathlib import Path
from typing import Any, NoReturn

import torch

from slang_inductor import options
from slang_inductor.errors import ArgumentError, CompileError, OptionError, UnsupportedError
from slang_inductor.functions import forms
from slang_inductor.functions import sources as files
from slang_inductor.functions.binding import Settings
from slang_inductor.functions.forms import Declarations, Overload, problem_with
from slang_inductor.functions.function import Function
from slang_inductor.functions.kernel import DiffTensorView, UserKernel
from slang_inductor.functions.reflection import NO_TENSOR, Contents, reflect
from slang_inductor.functions.types import Signature, Struct, structs
from slang_inductor.toolchain import workspace

StrPath = str | os.PathLike[str]

# slang-torch's keywords that concern its extension build, which we do not have.
_WITHOUT_EFFECT = ("skipSlang", "skipNinjaCheck", "slangGenLineInfo", "cudaGenLineInfo")
_NO_HOST_CODE = (
    "[TorchEntryPoint] functions are host code for a C++ extension, which is not built here. "
    "Remove each, mark its kernel [AutoPyBindCUDA], allocate the results with torch, and call "
    "module.kernel(...).launchRaw(blockSize=..., gridSize=...)."
)


class Module:
    """Its attributes are the functions, kernels, structs and namespaces of a Slang module."""

    def __init__(self, title: str, members: str | None) -> None:
        self.__title, self.__members = title, members

    def __getitem__(self, name: str) -> Any:
        """Also finds a generic with its arguments, as `f<4>`, and a method, as `Ray.at`."""
        found = getattr(self, name, None) if isinstance(name, str) and name.isidentifier() else None
        if found is None and self.__members:
            found = forms.registered(_key_of_member(self.__members, name))
        if found is None:
            raise ArgumentError(f"{self.__title} has no function or struct {name}.")
        return found

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        close = difflib.get_close_matches(name, vars(self), n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise AttributeError(f"{self.__title} has no function or struct {name}.{hint}")

    def __repr__(self) -> str:
        names = (name for name in vars(self) if not name.startswith("_"))
        return f"<Slang module {self.__title}: {', '.join(names)}>"


@torch.compiler.assume_constant_result
def _key_of_member(members: str, name: str) -> str:
    return forms.key_of(forms.registered(members).named, name)


class _Refusal:
    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, /, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(self._message)

    bwds = set = constants = map = __call__


def load(path: StrPath | None = None, **keywords: Any) -> Module:
    """Loads a Slang file with what it imports, as they are now. See `load_source` for the rest."""
    path = keywords.pop("fileName", None) if path is None else path
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        raise OptionError(f"There is no Slang file at {path}. For text, use load_source.")
    return _load(files.read(Path(path)), Path(path).absolute(), **keywords)


def load_source(text: str, **keywords: Any) -> Module:
    """Loads Slang from a string.

    The keywords are `defines`, `include_paths`, `target`, `fast_math` and `debug`, and those of
    `slangtorch.loadModule`.
    """
    if not isinstance(text, str):
        raise OptionError(
            f"load_source takes Slang as a str, and got a {type(text).__name__}. For a file, use "
            "load."
        )
    return _load(text.removeprefix("\ufeff"), None, **keywords)


def _load(
    text: str,
    path: Path | None,
    *,
    defines: Mapping[str, object] | None = None,
    include_paths: Iterable[StrPath] = (),
    target: str | None = None,
    fast_math: bool = False,
    debug: bool = False,
    includePaths: Iterable[StrPath] | None = None,
    cudaFastMath: bool = False,
    extraSlangFlags: Sequence[str] | None = None,
    extraCudaFlags: Sequence[str] | None = None,
    verbose: bool = False,
    **others: Any,
) -> Module:
    for name in others.keys() - set(_WITHOUT_EFFECT):
        raise OptionError(
            f"Unknown keyword {name!r}. Use defines, include_paths, target, fast_math or debug."
        )
    if not isinstance(defines or {}, Mapping):
        raise OptionError(f"defines is a dict, such as {{'WIDTH': 4}}, and not {defines!r}.")
    chosen, _ = options.parse(None, {"target": target} if target else {}, ())
    slang_flags, more_paths, more_defines = _split_flags(extraSlangFlags or ())
    cuda_flags, cuda_paths, _ = _split_flags(extraCudaFlags or (), taken="I")
    folders = [*_listed(include_paths), *_listed(includePaths or ()), *more_paths, *cuda_paths]
    flags = workspace.Flags(slang_flags, (*cuda_flags, *(f"-I{each}" for each in cuda_paths)))
    macros = {**more_defines, **(defines or {})}
    read = functools.partial(
        files.Sources, text, path, macros, folders, fast_math or cudaFastMath, flags
    )
    module = _populate(str(path or "<source>"), *_checked(read), Settings(chosen.place, debug))
    if verbose:
        print(f"Loaded {module!r}", file=sys.stderr)
    return module


def _listed(paths: Iterable[StrPath] | StrPath) -> list[Path]:
    try:
        return [Path(paths)] if isinstance(paths, str | os.PathLike) else [*map(Path, paths)]
    except TypeError:
        raise OptionError(f"include_paths is a list of folders, and not {paths!r}.") from None


def _split_flags(
    flags: Sequence[str], taken: str = "ID"
) -> tuple[tuple[str, ...], list[Path], dict[str, object]]:
    """We find files ourselves, and keep defines out of our own library."""
    given = [*flags] if isinstance(flags, Iterable) and not isinstance(flags, str) else None
    if given is None or not all(isinstance(word, str) for word in given):
        raise OptionError(f"Extra flags are a list of strings, and not {flags!r}.")
    rest, paths, defines, words = [], [], dict[str, object](), iter(given)
    for word in words:
        if word.startswith(tuple(f"-{letter}" for letter in taken)):
            value = word[2:] or next(words, "")
            name, _, text = value.partition("=")
            paths += [Path(value)] if word[1] == "I" else []
            defines |= {name: text or 1} if word[1] == "D" else {}
        elif not re.fullmatch(r"-O\d", word):  # NVRTC has no such flag, and Vulkan needs ours.
            rest.append(word)
    return tuple(rest), paths, defines


def _reflect(sources: files.Sources) -> Contents:
    workspace.offer(sources.module, lambda: sources.files(sources.module), sources.flags)
    try:
        contents = reflect(sources.module)
    except CompileError as error:
        # Host code seldom gets past our views, which have none of its methods.
        if not re.search(r"\bsi_TorchEntryPoint\b", sources.code):
            raise CompileError(f"Slang rejected the module.\n{error}") from None
        raise UnsupportedError(f"{_NO_HOST_CODE}\nSlang said: {error}") from None
    if contents.has_host_code:
        raise UnsupportedError(_NO_HOST_CODE)
    return contents


def _checked(read: Callable[[bool], files.Sources]) -> tuple[files.Sources, Contents]:
    """Our textures and buffers lack some methods. A module that calls one keeps Slang's own, and
    its functions that need none of them still run.
    """
    sources = read(True)
    try:
        return sources, _reflect(sources)
    except CompileError as error:
        if not sources.has_resources:
            raise
        try:
            contents = _reflect(plain := read(False))
        except CompileError:
            raise error from None
        why = f"the module uses a tensor, texture or buffer in a way that ours lack. {error}"
        contents.problems |= {
            name: why for name, own in contents.problems.items() if NO_TENSOR in own
        }
        return plain, contents


class _Members:
    """Makes the Python objects for what a module declares."""

    def __init__(self, sources: files.Sources, contents: Contents, settings: Settings) -> None:
        self._sources, self._methods, self._settings = sources, contents.methods, settings
        self._declarations = Declarations(sources, self._class_of)
        self._classes: dict[str, Any] = {}

    def _function(
        self, name: str, signatures: Sequence[Signature] = (), generics: Sequence[Any] = ()
    ) -> Function:
        plain = (dataclasses.replace(each, is_kernel=False) for each in signatures)
        overloads = [Overload(self._declarations, each) for each in plain]
        function = Function(self._declarations, name, overloads, generics, self._settings)
        return function.with_shortcuts()

    def _class_of(self, struct: Struct) -> Any:
        if struct.name not in self._classes:
            made = _named_tuple(struct)
            made._type = struct.name
            for own, is_static in self._methods.get(struct.name.partition("<")[0], {}).items():
                function = self._function(f"{struct.name}.{own}")
                if own not in made._fields:
                    setattr(made, own, function if is_static else _as_method(function))
            self._classes[struct.name] = made
        return self._classes[struct.name]

    def of(self, contents: Contents) -> dict[str, Any]:
        signatures = [each for overloads in contents.functions.values() for each in overloads]
        used = (
            struct
            for signature in signatures
            for parameter in (*signature.inputs, *signature.outputs)
            for struct in structs(parameter.type)
        )
        members = {each.short_name: self._class_of(each) for each in (*used, *contents.structs)}
        problems = contents.problems | {x.name: why for x in signatures if (why := problem_with(x))}
        for name, why in problems.items():
            members[name] = _Refusal(f"{name} cannot be called from Python: {why}.")
        for name in contents.functions | contents.generics:
            usable = [each for each in contents.functions.get(name, ()) if not problem_with(each)]
            generics = contents.generics.get(name, ())
            if usable and usable[0].is_kernel:
                options = {"target": self._settings.target, "debug": self._settings.debug}
                members[name] = UserKernel(
                    self._sources, usable[0], self._function(name, usable), options
                )
            elif usable or generics:
                members[name] = self._function(name, usable, generics)
        return members

    def named(self, name: str) -> Any:
        """None if there is no such thing."""
        contents = self._declarations.look_up(name)
        if contents.structs:
            return self._class_of(contents.structs[0])
        return self.of(contents).get(next(iter(contents.functions | contents.problems), ""))


def _named_tuple(struct: Struct) -> Any:
    name = struct.short_name
    fields = [each.name for each in struct.fields]
    return collections.namedtuple(f"{name}_" if iskeyword(name) else name, fields, rename=True)


def _as_method(function: Function) -> Callable[..., Any]:
    """Python binds only a plain function to an instance, and Dynamo knows no other way."""
    key = forms.register(function)

    def method(*args: Any, **kwargs: Any) -> Any:
        return forms.registered(key)(*args, **kwargs)

    for name in ("bwds", "set", "constants", "map"):
        setattr(method, name, getattr(function, name))
    return method


def _populate(title: str, sources: files.Sources, contents: Contents, settings: Settings) -> Module:
    members = _Members(sources, contents, settings)
    module = Module(title, forms.register(members))
    for name, member in (members.of(contents) | {"DiffTensorView": DiffTensorView}).items():
        *scopes, own = name.split(".")
        scope = module
        for each in scopes:
            scope = vars(scope).setdefault(each, Module(f"{each} in {title}", None))
        vars(scope)[own] = member
    return module
