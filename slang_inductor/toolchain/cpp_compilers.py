"""The programs that make a shared library of C++: the system's compiler, or on Windows Zig's."""

import abc
import ctypes
import importlib.util
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from slang_inductor.errors import CompileError, TargetError

_HERE = Path(__file__).parent
_FLAGS = (
    *("-O3", "-march=native", "-std=c++17", "-w", "-x", "c++"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)


def _run(command: Sequence[object], source: bytes = b"") -> str:
    done = subprocess.run([*map(str, command)], input=source, capture_output=True)
    if done.returncode:
        raise CompileError(done.stderr.decode(errors="replace") or f"exit status {done.returncode}")
    return done.stdout.decode(errors="replace")


class CppCompiler(abc.ABC):
    name: str
    """For people."""
    identity: object
    """The predefined macros in it spell out the compiler's version and what `native` means."""
    fibers: ClassVar[Path]
    """The header with the system's way to switch stacks."""
    stack_bytes: ClassVar[int]
    """What a kernel may take of a thread's stack."""

    @abc.abstractmethod
    def build(self, source: bytes, entry: str, flags: Sequence[str], folder: Path) -> bytes:
        """Leaves its files, and any reports that the flags ask for, in the folder."""


def _workarounds(macros: str) -> tuple[str, ...]:
    """GCC before 11.4, and 12 before 12.3, adds up integers wrongly once it has unrolled the loop
    over lanes (its bug 107212). Any GCC may jam two such loops into one that it cannot vectorise,
    and threads jumps through a clamp, which then takes three times the vector instructions.
    On x86 it may leave out the padding that aligns an array in the red zone, and then crash.
    """
    version = tuple(
        int(number)
        for macro in ("__GNUC__", "__GNUC_MINOR__")
        for number in re.findall(rf"#define {macro} (\d+)", macros)
    )
    if "__clang__" in macros:
        return ()
    affected = version < (11, 4) or (12, 0) <= version < (12, 3)
    always = "-fno-loop-unroll-and-jam", "-fno-thread-jumps"
    on_x86 = ["-mno-red-zone"] if "__x86_64__" in macros else []
    return *always, *on_x86, *(["-fdisable-tree-cunrolli"] if affected else [])


class SystemCompiler(CppCompiler):
    fibers = _HERE / "fibers_posix.h"
    stack_bytes = 7 * 2**20  # Of the usual 8 MB.

    def __init__(self) -> None:
        command = shlex.split(os.environ.get("CXX") or "c++")
        try:
            macros = _run([*command, *_FLAGS, "-fPIC", "-", "-dM", "-E"])
        except (OSError, CompileError) as error:
            raise TargetError(
                f"The cpu target needs a C++ compiler, and {shlex.join(command)} does not "
                f"run. Install g++ or clang++, or set CXX to one. The system said: {error}"
            ) from error
        self._command = [*command, *_workarounds(macros)]
        self.name = " ".join(self._command)
        self.identity = self._command, sorted(macros.splitlines())

    def build(self, source: bytes, entry: str, flags: Sequence[str], folder: Path) -> bytes:
        library = folder / "kernel.so"
        _run([*self._command, *_FLAGS, "-fPIC", "-", *flags, "-shared", "-o", library], source)
        return library.read_bytes()


def _loaded_from(library: str) -> str:
    path, handle = ctypes.create_unicode_buffer(2**15), ctypes.CDLL(library)._handle
    ctypes.CDLL("kernel32").GetModuleFileNameW(ctypes.c_void_p(handle), path, len(path))
    return path.value


class ZigsClang(CppCompiler):
    """The `ziglang` wheel has clang, its linker and Windows' headers, so it needs no SDK.

    `zig c++` would first build a C runtime, and keep a copy of every kernel. So the two tools are
    called by themselves, and link to the DLLs that Python has loaded. `cpp_windows.h` has the rest.
    """

    fibers = _HERE / "fibers_windows.h"
    stack_bytes = 2**20  # Python's threads have 2 MB.

    # What clang calls, and the names under which those DLLs or that header have it.
    _RENAMED: ClassVar = {
        "___chkstk_ms": "__chkstk",
        "hypotf": "_hypotf",
        **{name: f"own_{name}" for name in ("frexpf", "ldexpf", "sincos", "sincosf")},
    }

    def __init__(self) -> None:
        cure = 'The cpu target needs a C++ compiler. Run `pip install "ziglang==0.17.*"`.'
        if not ((spec := importlib.util.find_spec("ziglang")) and spec.origin):
            raise TargetError(f"{cure} The vulkan target needs none.")
        home = Path(spec.origin).parent
        self._zig = home / "zig.exe"
        self._command = [
            *(self._zig, "clang", "--target=x86_64-w64-windows-gnu", "-D__MSVCRT_VERSION__=0xE00"),
            *("-nostdinc", "-isystem", home / "lib/include"),
            *("-isystem", home / "lib/libc/include/any-windows-any"),
            *("-fno-exceptions", "-ffunction-sections", *_FLAGS, "-"),
        ]
        try:
            macros = _run([*self._command, "-dM", "-E"])
        except (OSError, CompileError) as error:
            raise TargetError(f"{cure} {self._zig} does not run: {error}") from error
        self.name = "Zig's clang " + "".join(re.findall(r'__clang_version__ "([\d.]+)', macros))
        self.identity = sorted(macros.splitlines())

    def build(self, source: bytes, entry: str, flags: Sequence[str], folder: Path) -> bytes:
        code, library = folder / "kernel.o", folder / "kernel.dll"
        _run(
            [*self._command, *flags, "-c", "-o", code],
            (_HERE / "cpp_windows.h").read_bytes() + source,
        )
        options = ["-lldmingw", "-dll", "-noentry", "-Brepro", "-opt:ref", f"-export:{entry}"]
        options += [f"-alternatename:{called}={found}" for called, found in self._RENAMED.items()]
        system = map(_loaded_from, ("ucrtbase", "kernel32", "ntdll"))
        _run([self._zig, "lld-link", *options, f"-out:{library}", code, *system])
        return library.read_bytes()


def for_this_system() -> CppCompiler:
    return ZigsClang() if sys.platform == "win32" else SystemCompiler()
