"""Loads a user's Slang."""

import collections
import difflib
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from keyword import iskeyword
from pathlib import Path
from typing import Any, NoReturn

from slang_inductor import options
from slang_inductor.errors import CompileError, OptionError, UnsupportedError
from slang_inductor.functions import sources as files
from slang_inductor.functions.function import Function
from slang_inductor.functions.kernel import DiffTensorView, UserKernel
from slang_inductor.functions.ops import ops_of
from slang_inductor.functions.reflection import Contents, reflect
from slang_inductor.functions.types import Numbers, Signature, Struct, leaves, structs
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

    def __init__(self, title: str) -> None:
        self.__title = title

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        close = difflib.get_close_matches(name, vars(self), n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise AttributeError(f"{self.__title} has no function or struct {name}.{hint}")

    def __repr__(self) -> str:
        names = (name for name in vars(self) if not name.startswith("_"))
        return f"<Slang module {self.__title}: {', '.join(names)}>"


class _Refusal:
    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, /, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(self._message)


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
    sources = files.Sources(text, path, macros, folders, fast_math or cudaFastMath, flags)
    module = _populate(str(path or "<source>"), sources, _reflect(sources), chosen.place, debug)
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
    name = f"module{sources.digest}"
    workspace.offer(name, lambda: sources.files(name), sources.flags)
    try:
        contents = reflect(name)
    except CompileError as error:
        # Host code seldom gets past our views, which have none of its methods.
        if not re.search(r"\bsi_TorchEntryPoint\b", sources.code):
            raise CompileError(f"Slang rejected the module.\n{error}") from None
        raise UnsupportedError(f"{_NO_HOST_CODE}\nSlang said: {error}") from None
    if contents.has_host_code:
        raise UnsupportedError(_NO_HOST_CODE)
    return contents


def _class_of(struct: Struct) -> Any:
    name = struct.short_name
    fields = [each.name for each in struct.fields]
    return collections.namedtuple(f"{name}_" if iskeyword(name) else name, fields, rename=True)


def _problem(signature: Signature) -> str | None:
    inputs, outputs = leaves(signature.inputs), leaves(signature.outputs)
    if signature.is_kernel:
        has_views = any(not isinstance(leaf.type, Numbers) for leaf in inputs)
        return None if has_views and not outputs else "a kernel's results go into its views"
    if not all(isinstance(leaf.type, Numbers) for leaf in outputs):
        return "it returns a view"
    return None if inputs and outputs else f"it has no {'result' if inputs else 'parameter'}"


def _populate(
    title: str, sources: files.Sources, contents: Contents, target: str, debug: bool
) -> Module:
    signatures = [each for overloads in contents.functions.values() for each in overloads]
    used = (
        struct
        for signature in signatures
        for parameter in (*signature.inputs, *signature.outputs)
        for struct in structs(parameter.type)
    )
    distinct = {each.name: each for each in (*used, *contents.structs)}
    classes = {name: _class_of(each) for name, each in distinct.items()}
    members: dict[str, Any] = {each.short_name: classes[name] for name, each in distinct.items()}
    members["DiffTensorView"] = DiffTensorView
    problems = contents.problems | {
        each.name: why for each in signatures if (why := _problem(each))
    }
    for name, why in problems.items():
        members[name] = _Refusal(f"{name} cannot be called from Python: {why}.")
    for name, overloads in contents.functions.items():
        usable = [each for each in overloads if not _problem(each)]
        if usable and usable[0].is_kernel:
            members[name] = UserKernel(sources, usable[0], target, debug)
        elif usable:
            members[name] = Function(
                [ops_of(sources, each) for each in usable], classes, target, debug
            )

    module = Module(title)
    for name, member in members.items():
        *scopes, own = name.split(".")
        scope = module
        for each in scopes:
            scope = vars(scope).setdefault(each, Module(f"{each} in {title}"))
        vars(scope)[own] = member
    return module
