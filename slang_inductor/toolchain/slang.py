"""Slang's compiler, driven through its COM interfaces. It ships in the `slangpy` wheel."""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Self, TypeVar

from slang_inductor.errors import CompileError, TargetError
from slang_inductor.toolchain import isolation, workspace

_Result = TypeVar("_Result")

SHADERS = Path(__file__).parent.parent / "shaders"

# A global session serves one thread at a time, and costs 0.3 s and some 200 MB to start.
_MAX_COMPILERS = 6

# Positions in the virtual tables of slang.h, counting ISlangUnknown's three methods.
_RELEASE = 2
_GET_BUFFER_POINTER, _GET_BUFFER_SIZE = 3, 4
_CREATE_SESSION, _SET_LANGUAGE_PRELUDE, _GET_LANGUAGE_PRELUDE, _PARSE_COMMAND_LINE = 3, 11, 12, 27
_LOAD_MODULE, _CREATE_COMPOSITE, _LOAD_MODULE_FROM_SOURCE_STRING = 4, 6, 20
_GET_LAYOUT, _GET_ENTRY_POINT_CODE, _LINK = 4, 6, 10
_GET_DEFINED_ENTRY_POINT, _GET_MODULE_REFLECTION = 19, 28

_LANGUAGES = {"cpp": 5, "cuda": 6}
_preludes: dict[str, bytes] = {}
_SESSION_DESC_BYTES = 96
_FOR_REFLECTION = ("-target", "cuda", "-DCUDA", "-DSUBGROUP_SIZE=32")
# Warnings, and the errors that only follow from an earlier one.
_NOISE = re.compile(
    r"^(warning|error\S* import failed|(abort compilation: )?fatal error\S* compilation ceased)"
    r".*?(?=^(error|warning|fatal|abort)|\Z)",
    re.MULTILINE | re.DOTALL,
)

# Slang takes this for a fault of its own.
_RECURSION = "A function calls itself, and a kernel has no stack for recursion. Write it as a loop."

# A session keeps every module it has loaded, so it is replaced after this many.
_MODULES_PER_SESSION = 64


@functools.cache
def library_path() -> Path:
    """Finds the compiler without importing `slangpy`, which would load its graphics layer."""
    spec = importlib.util.find_spec("slangpy")
    folders = (spec and spec.submodule_search_locations) or []
    for folder in folders:
        for path in Path(folder).glob("*slang-compiler*"):
            return path
    raise TargetError("Slang's compiler was not found. Install it with `pip install slangpy`.")


@functools.cache
def companion(name: str, purpose: str) -> ctypes.CDLL:
    """A library beside the compiler. On Windows, Slang finds only one that is loaded already."""
    folder = library_path().parent
    try:
        return ctypes.CDLL(str(next(folder.glob(f"*{name}*"), folder / name)))
    except OSError as error:
        raise TargetError(
            f"{purpose} did not load. Run `pip install --force-reinstall --no-deps "
            f"slangpy=={importlib.metadata.version('slangpy')}`. The system said: {error}"
        ) from error


def optimiser() -> ctypes.CDLL:
    """It is the validator too. Without it, Slang ignores `-O` and says nothing."""
    return companion("slang-glslang", "Slang's SPIR-V optimiser, which your own Slang needs,")


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(library_path()))
    loaded.spGetBuildTagString.restype = c_char_p
    return loaded


def version() -> str:
    return str(library().spGetBuildTagString().decode())


class Interface(c_void_p):
    """A pointer to a COM object. As a context manager, it releases the object."""

    def call(self, slot: int, *args: Any, returns: Any = c_int32) -> Any:
        table = ctypes.cast(self, ctypes.POINTER(ctypes.POINTER(c_void_p))).contents
        return ctypes.CFUNCTYPE(returns)(table[slot])(self, *args)

    def blob(self) -> bytes:
        if not self:
            return b""
        start = self.call(_GET_BUFFER_POINTER, returns=c_void_p)
        return ctypes.string_at(start, self.call(_GET_BUFFER_SIZE, returns=c_size_t))

    def release(self) -> None:
        if self:
            self.call(_RELEASE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class _Session:
    """One set of flags. It parses the shader library once for all of its kernels."""

    def __init__(self, compiler: Interface, flags: Sequence[str]) -> None:
        words = [word.encode() for word in (*flags, "-I", str(SHADERS))]
        description = (c_size_t * (_SESSION_DESC_BYTES // 8))(_SESSION_DESC_BYTES)
        self.handle = Interface()
        self.modules_loaded, self._failed = 0, False
        with Interface() as strings:
            argv = (c_char_p * len(words))(*words)
            compiler.call(_PARSE_COMMAND_LINE, len(words), argv, description, byref(strings))
            compiler.call(_CREATE_SESSION, description, byref(self.handle))
        if not self.handle:
            raise CompileError(f"Slang did not accept the flags {' '.join(flags)}")

    @property
    def spent(self) -> bool:
        return self._failed or self.modules_loaded >= _MODULES_PER_SESSION

    def _failure(self, diagnostics: Interface) -> CompileError:
        """A session remembers a module that failed, and would not say again why."""
        self._failed = True
        text = diagnostics.blob().decode(errors="replace")
        return CompileError(_NOISE.sub("", text).strip())

    def load(self, slot: int, *arguments: bytes) -> Interface:
        self.modules_loaded += 1
        with Interface() as diagnostics:
            module: Interface = self.handle.call(
                slot, *arguments, byref(diagnostics), returns=Interface
            )
            if not module:
                raise self._failure(diagnostics)
        return module

    def compile(self, source: str) -> bytes:
        name = f"kernel{self.modules_loaded}".encode()
        module = self.load(_LOAD_MODULE_FROM_SOURCE_STRING, name, name + b".slang", source.encode())
        with contextlib.ExitStack() as owned:

            def create(owner: Interface, slot: int, *args: Any) -> Interface:
                result = owned.enter_context(Interface())
                with Interface() as diagnostics:
                    if owner.call(slot, *args, byref(result), byref(diagnostics)) < 0:
                        raise self._failure(diagnostics)
                return result

            entry = owned.enter_context(Interface())
            if module.call(_GET_DEFINED_ENTRY_POINT, 0, byref(entry)) < 0:
                raise CompileError('the source has no [shader("compute")] entry point')
            parts = (c_void_p * 2)(module, entry)
            linked = create(create(self.handle, _CREATE_COMPOSITE, parts, c_int64(2)), _LINK)
            return create(linked, _GET_ENTRY_POINT_CODE, c_int64(0), c_int64(0)).blob()


class _Compiler:
    """A global session of Slang."""

    def __init__(self) -> None:
        self._handle = Interface()
        self._sessions: dict[tuple[str, ...], _Session] = {}
        # It looks for the optimiser only once. What needs that says so itself if it is missing.
        with contextlib.suppress(TargetError):
            optimiser()
        if library().slang_createGlobalSession(c_int64(0), byref(self._handle)) < 0:
            raise TargetError(f"Slang's compiler at {library_path()} did not start.")
        # Slang's own preludes take longer to compile than any kernel. We prepend short ones.
        for name, language in _LANGUAGES.items():
            with Interface() as own:
                self._handle.call(_GET_LANGUAGE_PRELUDE, language, byref(own), returns=None)
                _preludes.setdefault(name, own.blob())
            self._handle.call(_SET_LANGUAGE_PRELUDE, language, b"", returns=None)

    def session(self, flags: tuple[str, ...]) -> _Session:
        session = self._sessions.get(flags)
        if session is None or session.spent:
            if session is not None:
                session.handle.release()
                del self._sessions[flags]
            session = self._sessions[flags] = _Session(self._handle, flags)
        return session


_idle: queue.LifoQueue[_Compiler] = queue.LifoQueue()
_permits = threading.Semaphore(_MAX_COMPILERS)


@contextlib.contextmanager
def _borrow() -> Iterator[_Compiler]:
    with _permits:
        try:
            compiler = _idle.get_nowait()
        except queue.Empty:
            compiler = _Compiler()
        try:
            yield compiler
        finally:
            _idle.put(compiler)


def _translate(source: str, flags: tuple[str, ...]) -> bytes:
    if "spirv" in flags and "-O0" not in flags:
        optimiser()
    with _borrow() as compiler:
        return compiler.session(flags).compile(source)


def _prelude(language: str) -> bytes:
    with _borrow():
        return _preludes[language]


def _reflect(module: str, flags: tuple[str, ...], read: Callable[..., _Result]) -> _Result:
    with _borrow() as compiler:
        loaded = compiler.session(flags).load(_LOAD_MODULE, module.encode())
        layout = loaded.call(_GET_LAYOUT, c_int64(0), None, returns=c_void_p)
        return read(module, layout, loaded.call(_GET_MODULE_REFLECTION, returns=c_void_p))


def _on_users_code(function: Callable[..., _Result], *arguments: object) -> _Result:
    try:
        return isolation.call(function, *arguments)
    except CompileError as error:
        cause = _RECURSION if "circularity during codegen" in str(error) else str(error)
        raise CompileError(workspace.in_users_terms(cause)) from None


def translate(source: str, flags: Sequence[str]) -> bytes:
    """Compiles the one entry point in `source`. `flags` are slangc's, and name the target."""
    if users := workspace.prepare(source):
        return _on_users_code(_translate, source, (*flags, *users.slang))
    return _translate(source, tuple(flags))


@functools.cache
def prelude(language: str) -> bytes:
    """Slang's own, which users' code needs."""
    return isolation.call(_prelude, language)


def reflect(module: str, read: Callable[[str, int, int], _Result]) -> _Result:
    """Checks a module of the workspace. In another process, `read` gets its name, and the addresses
    of its layout and of its declaration.
    """
    users = workspace.prepare(f"import {module};") or workspace.Flags()
    return _on_users_code(_reflect, module, (*_FOR_REFLECTION, *users.slang), read)


def _nothing(*_: object) -> None:
    pass


def accepts(module: str) -> bool:
    try:
        reflect(module, _nothing)
    except CompileError:
        return False
    return True
