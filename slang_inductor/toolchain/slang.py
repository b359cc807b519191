"""Slang's compiler, driven through its COM interfaces. It ships in the `slangpy` wheel."""

import contextlib
import ctypes
import functools
import importlib.util
import queue
import threading
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Self

from slang_inductor.errors import CompileError, TargetError

SHADERS = Path(__file__).parent.parent / "shaders"

# A global session serves one thread at a time, and costs 0.3 s and some 200 MB to start.
_MAX_COMPILERS = 6

# Positions in the virtual tables of slang.h, counting ISlangUnknown's three methods.
_RELEASE = 2
_GET_BUFFER_POINTER, _GET_BUFFER_SIZE = 3, 4
_CREATE_SESSION, _SET_LANGUAGE_PRELUDE, _PARSE_COMMAND_LINE = 3, 11, 27
_CREATE_COMPOSITE, _LOAD_MODULE_FROM_SOURCE_STRING = 6, 20
_GET_ENTRY_POINT_CODE, _LINK, _GET_DEFINED_ENTRY_POINT = 6, 10, 19

_LANGUAGE_CPP, _LANGUAGE_CUDA = 5, 6
_SESSION_DESC_BYTES = 96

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
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path()))
    library.spGetBuildTagString.restype = c_char_p
    return library


def version() -> str:
    return str(_library().spGetBuildTagString().decode())


class _Interface(c_void_p):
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

    def __init__(self, compiler: _Interface, flags: Sequence[str]) -> None:
        words = [word.encode() for word in (*flags, "-I", str(SHADERS))]
        description = (c_size_t * (_SESSION_DESC_BYTES // 8))(_SESSION_DESC_BYTES)
        self.handle = _Interface()
        self.modules_loaded = 0
        with _Interface() as strings:
            argv = (c_char_p * len(words))(*words)
            compiler.call(_PARSE_COMMAND_LINE, len(words), argv, description, byref(strings))
            compiler.call(_CREATE_SESSION, description, byref(self.handle))
        if not self.handle:
            raise CompileError(f"Slang did not accept the flags {' '.join(flags)}")

    def compile(self, source: str) -> bytes:
        self.modules_loaded += 1
        name = f"kernel{self.modules_loaded}".encode()
        with contextlib.ExitStack() as owned:

            def create(owner: _Interface, slot: int, *args: Any) -> _Interface:
                result = owned.enter_context(_Interface())
                with _Interface() as diagnostics:
                    if owner.call(slot, *args, byref(result), byref(diagnostics)) < 0:
                        raise CompileError(diagnostics.blob().decode(errors="replace"))
                return result

            with _Interface() as diagnostics:
                module = self.handle.call(
                    _LOAD_MODULE_FROM_SOURCE_STRING,
                    *(name, name + b".slang", source.encode(), byref(diagnostics)),
                    returns=_Interface,
                )
                if not module:
                    raise CompileError(diagnostics.blob().decode(errors="replace"))
            entry = owned.enter_context(_Interface())
            if module.call(_GET_DEFINED_ENTRY_POINT, 0, byref(entry)) < 0:
                raise CompileError('the source has no [shader("compute")] entry point')
            parts = (c_void_p * 2)(module, entry)
            linked = create(create(self.handle, _CREATE_COMPOSITE, parts, c_int64(2)), _LINK)
            return create(linked, _GET_ENTRY_POINT_CODE, c_int64(0), c_int64(0)).blob()


class _Compiler:
    """A global session of Slang."""

    def __init__(self) -> None:
        self._handle = _Interface()
        self._sessions: dict[tuple[str, ...], _Session] = {}
        if _library().slang_createGlobalSession(c_int64(0), byref(self._handle)) < 0:
            raise TargetError(f"Slang's compiler at {library_path()} did not start.")
        # Slang's own preludes take longer to compile than any kernel. We prepend short ones.
        for language in (_LANGUAGE_CPP, _LANGUAGE_CUDA):
            self._handle.call(_SET_LANGUAGE_PRELUDE, language, b"", returns=None)

    def compile(self, source: str, flags: tuple[str, ...]) -> bytes:
        session = self._sessions.get(flags)
        if session is None or session.modules_loaded == _MODULES_PER_SESSION:
            if session is not None:
                session.handle.release()
            session = self._sessions[flags] = _Session(self._handle, flags)
        return session.compile(source)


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


def translate(source: str, flags: Sequence[str]) -> bytes:
    """Compiles the one entry point in `source`. `flags` are slangc's, and name the target."""
    with _borrow() as compiler:
        return compiler.compile(source, tuple(flags))
