"""The parts of Windows that the d3d12 target calls.

Elsewhere, tests name a module that stands in for this one, in SLANG_INDUCTOR_D3D12_STAND_IN.
"""

import ctypes
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Protocol

from slang_inductor.errors import TargetError
from slang_inductor.toolchain import dxc

_STAND_IN = "SLANG_INDUCTOR_D3D12_STAND_IN"


class System(Protocol):
    def export(self, library: str, name: str) -> int | None:
        """A function's address. It is None for DXGI where that does not exist."""

    def function(self, address: int) -> Callable[..., int]:
        """It takes ctypes' integers and pointers, and returns a whole register."""

    def dxc_version(self) -> str: ...

    def compile_hlsl(self, source: bytes, flags: tuple[str, ...]) -> bytes: ...


class _Windows:
    dxc_version, compile_hlsl = staticmethod(dxc.version), staticmethod(dxc.compile_hlsl)

    def export(self, library: str, name: str) -> int | None:
        try:
            return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value
        except (OSError, AttributeError) as error:
            raise TargetError(
                f"Direct3D 12 is missing: {error} It needs Windows 10 or later."
            ) from None

    def function(self, address: int) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(ctypes.c_uint64)(address)


def is_present() -> bool:
    return sys.platform == "win32" or bool(os.environ.get(_STAND_IN))


@functools.cache
def system() -> System:
    if not is_present():
        raise TargetError("Direct3D 12 is part of Windows. Use the vulkan target here.")
    return _Windows() if sys.platform == "win32" else importlib.import_module(os.environ[_STAND_IN])
