"""Stands in for Windows, so that the d3d12 target runs on Linux: vkd3d is Direct3D, and DXC runs
under Wine. `.ci/direct3d` sets both up, and names this module in SLANG_INDUCTOR_D3D12_STAND_IN.
"""

import contextlib
import ctypes
import functools
import os
import pickle
import queue
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slang_inductor.errors import CompileError

_ROOT = Path(__file__).parents[2]
_idle: dict[int, queue.SimpleQueue] = {}


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(os.environ["VKD3D_FOLDER"], name)), ctypes.RTLD_GLOBAL)


def export(library: str, name: str) -> int | None:
    if library == "dxgi":
        return None
    for needed in ("shim.so", "libvkd3d-shader.so.1", "libvkd3d.so.1"):
        _library(needed)
    return ctypes.cast(_library("libvkd3d-utils.so.1")[name], ctypes.c_void_p).value


def function(address: int) -> Callable[..., int]:
    thunk = _library("shim.so").call_as_windows_does
    thunk.restype = ctypes.c_uint64
    return functools.partial(thunk, ctypes.c_void_p(address))


def compile_hlsl(*arguments: object) -> Any:
    """With no arguments, it returns the version."""
    idle = _idle.setdefault(os.getpid(), queue.SimpleQueue())
    server = None
    with contextlib.suppress(queue.Empty):
        server = idle.get_nowait()
    server = server or subprocess.Popen(
        [_ROOT / ".ci/wine", "conformance/vkd3d/dxc_server.py"],
        cwd=_ROOT,
        env={**os.environ, "PYTHONPATH": "."},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    assert server.stdin and server.stdout
    pickle.dump(arguments, server.stdin)
    server.stdin.flush()
    answer = pickle.load(server.stdout)
    idle.put(server)
    if isinstance(answer, CompileError):
        raise answer
    return answer


dxc_version = functools.cache(compile_hlsl)
