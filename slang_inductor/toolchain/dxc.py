"""Microsoft's compiler from HLSL to DXIL. It ships in the `slangpy` wheel for Windows."""

import ctypes
import functools
import struct
import uuid
from ctypes import byref, c_char_p, c_int32, c_uint32, c_void_p, c_wchar_p

from slang_inductor.errors import CompileError, TargetError
from slang_inductor.toolchain.slang import Interface, companion, library_path

# From dxcapi.h.
COMPILER = "73e22d93-e6ce-47f3-b5bf-f0664f39c1b0", "228b4687-5a6a-4730-900c-9702b2203f54"
RESULT = uuid.UUID("58346cda-dde7-4497-9461-6f87af5e0659").bytes_le
_VERSION_INFO = "fb6904c4-42f0-4b62-9c46-983af7da7c83"
_COMPILE, _GET_VERSION, _GET_COMMIT_INFO = 3, 3, 5
_GET_STATUS, _GET_RESULT, _GET_ERROR_BUFFER = 3, 4, 5
_UTF_8 = 65001


@functools.cache
def _library() -> ctypes.CDLL:
    """It finds its validator only if that is loaded, and Direct3D runs no DXIL that is unsigned."""
    companion("dxil", "DXIL's validator")
    return companion("dxcompiler", "DXC")


def create(kind: str, interface: str) -> Interface:
    """An instance serves one thread at a time."""
    identifiers = (uuid.UUID(each).bytes_le for each in (kind, interface))
    if _library().DxcCreateInstance(*identifiers, byref(made := Interface())) < 0:
        raise TargetError(f"DXC in {library_path().parent} did not start. Install slangpy again.")
    return made


@functools.cache
def version() -> str:
    major, minor, commits, commit = c_uint32(), c_uint32(), c_uint32(), c_char_p()
    with create(COMPILER[0], _VERSION_INFO) as about:
        about.call(_GET_VERSION, byref(major), byref(minor))
        about.call(_GET_COMMIT_INFO, byref(commits), byref(commit))
    return f"{major.value}.{minor.value}.{commits.value}"


def compile_hlsl(source: bytes, flags: tuple[str, ...]) -> bytes:
    words, text = (c_wchar_p * len(flags))(*flags), buffer_of(source, _UTF_8)
    with create(*COMPILER) as compiler:
        compiler.call(_COMPILE, text, words, len(flags), None, RESULT, byref(result := Interface()))
    with output_of(result) as output:
        return output.blob()


def buffer_of(content: bytes, encoding: int) -> bytes:
    """A DxcBuffer, which does not keep the content alive."""
    start = ctypes.cast(c_char_p(content), c_void_p).value
    return struct.pack("PNI4x", start, len(content), encoding)


def output_of(result: Interface) -> Interface:
    """Releases the result, and raises its errors."""
    if not result:
        raise CompileError("DXC failed, and gave no reason.")
    status, output = c_int32(), Interface()
    with result:
        result.call(_GET_STATUS, byref(status))
        result.call(_GET_ERROR_BUFFER if status.value < 0 else _GET_RESULT, byref(output))
    if status.value < 0:
        with output:
            raise CompileError(output.blob().rstrip(b"\0\n").decode(errors="replace"))
    return output
