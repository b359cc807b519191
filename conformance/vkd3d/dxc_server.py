"""Runs in Windows' Python, and compiles what it reads until its input ends."""

import pickle
import sys

from conformance.vkd3d.detours import for_vkd3d
from slang_inductor.errors import CompileError
from slang_inductor.toolchain import dxc

sys.setrecursionlimit(100_000)
while sys.stdin.buffer.peek(1):  # type: ignore[attr-defined]
    arguments = pickle.load(sys.stdin.buffer)
    try:
        answer = for_vkd3d(dxc.compile_hlsl(*arguments)) if arguments else dxc.version()
    except CompileError as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.buffer.flush()
