"""Slang to CUDA C++, and through NVRTC to a cubin."""

import ctypes
import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import CompileError, TargetError
from slang_inductor.toolchain import refusals, safe_cpp, slang, tall_matrices, workspace
from slang_inductor.toolchain.base import COMMON_FLAGS, Toolchain

_PRELUDE = Path(__file__).with_name("cuda_prelude.h")
_WARPGROUP = _PRELUDE.with_name("cuda_warpgroup.h")
_MOST_THREADS = 1024
# CUDA's own headers include these of the host, which NVRTC lacks. It and the prelude declare what
# device code can use of them.
_HOST_HEADERS = [b"assert.h", b"math.h", b"stddef.h", b"stdint.h", b"stdio.h", b"stdlib.h"]


def _load_nvrtc() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise TargetError(
            "The cuda target needs NVRTC, which did not load. Install a CUDA build of torch, or "
            f"run `pip install 'cuda-bindings[all]'`. The loader said: {error}"
        ) from error
    return nvrtc, (major, minor)


@functools.cache
def _header_flags() -> tuple[str, ...]:
    """CUDA's own headers come with torch's CUDA build, or with a toolkit."""
    from cuda.pathfinder import find_nvidia_header_directory

    folders = map(find_nvidia_header_directory, ("cudart", "nvcc", "cccl"))
    return tuple(f"-I{folder}" for folder in dict.fromkeys(folders) if folder)


def _encoded(flag: str) -> bytes:
    """On Windows, NVRTC reads paths in the code page. A folder's short name is in all of them."""
    if sys.platform != "win32" or flag.isascii() or not flag.startswith("-I"):
        return flag.encode()
    short = ctypes.create_unicode_buffer(2**15)
    ctypes.windll.kernel32.GetShortPathNameW(flag[2:], short, len(short))
    return f"-I{short.value or flag[2:]}".encode("mbcs", "replace")


def architecture_for(gpu: tuple[int, ...], known: Sequence[int]) -> str:
    """A cubin runs on its major version's later GPUs. For any later GPU the driver compiles PTX.

    >>> [architecture_for(gpu, [75, 90, 100, 120]) for gpu in ((9, 0), (10, 3), (13, 0))]
    ['sm_90', 'sm_100', 'compute_120']
    """
    if not (older := [each for each in known if divmod(each, 10) <= gpu]):
        raise TargetError(
            "This NVRTC compiles for compute capability {}.{} and later, and the GPU has {}.{}. "
            "Install a build of torch for an older CUDA.".format(*divmod(min(known), 10), *gpu)
        )
    return f"{'sm' if max(older) // 10 == gpu[0] else 'compute'}_{max(older)}"


class CudaToolchain(Toolchain):
    target = "cuda"

    def __init__(self, compute_capability: tuple[int, ...], warp_size: int) -> None:
        self._nvrtc, self.nvrtc_version = _load_nvrtc()
        _, known = self._nvrtc.nvrtcGetSupportedArchs()
        self._architecture = architecture_for(compute_capability, known)
        self._flags = ("-target", "cuda", "-DCUDA", f"-DSUBGROUP_SIZE={warp_size}", *COMMON_FLAGS)

    @property
    def identity(self) -> object:
        return "cuda", self.nvrtc_version, self._architecture, self._flags

    @property
    def version(self) -> str:
        return "{}, NVRTC {}.{}".format(super().version, *self.nvrtc_version)

    def _ptx(self, program: Any) -> bytes:
        ptx = bytearray(self._nvrtc.nvrtcGetPTXSize(program)[1])
        self._nvrtc.nvrtcGetPTX(program, ptx)
        return bytes(ptx)

    def _local_bytes(self, program: Any) -> int:
        """Of the largest frame, as the PTX declares it."""
        frames = re.findall(rb"__local_depot\d+\[(\d+)\]", self._ptx(program))
        return max(map(int, frames), default=0)

    def _compile(self, shader: Shader) -> bytes:
        code = tall_matrices.repaired(slang.translate(shader.source, self._flags))
        # Slang emits no bound, and a large group may then need more registers than exist.
        bounds = ", ".join(str(each) for each in (shader.threads, shader.resident) if each)
        attributes = f"__launch_bounds__({bounds or _MOST_THREADS})"
        if shader.cluster > 1:
            attributes += f" __cluster_dims__({shader.cluster}, 1, 1)"
        code = code.replace(b"__global__ void", f"__global__ void {attributes}".encode())
        architecture = self._architecture
        if b"warpgroup_multiply(" in code:  # Its instructions are Hopper's alone.
            code, architecture = _WARPGROUP.read_bytes() + code, "sm_90a"
        # Eager rounds after every op, so a product must not fuse with the next op's sum.
        options = [f"--gpu-architecture={architecture}".encode(), b"--fmad=false", b"-w"]
        nvrtc = self._nvrtc
        source = _PRELUDE.read_bytes() + code
        if users := workspace.prepare(shader.source):
            source = safe_cpp.prelude("cuda") + _PRELUDE.read_bytes() + safe_cpp.made_safe(code)
            needs = [b"-DSLANG_CUDA_ENABLE_HALF=1"] if b"__half" in code else []
            needs += [b"-default-device"]  # Those headers declare host functions too.
            options += [*needs, *map(_encoded, (*_header_flags(), *users.nvrtc))]
        headers = len(_HOST_HEADERS), [b""] * len(_HOST_HEADERS), _HOST_HEADERS
        _, program = nvrtc.nvrtcCreateProgram(source, f"{shader.name}.cu".encode(), *headers)
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
                nvrtc.nvrtcGetProgramLog(program, log)
                raise CompileError(
                    f"{status.name}: {workspace.in_users_terms(log[:-1].decode(errors='replace'))}"
                )
            if users:
                refusals.check_local_memory(self._local_bytes(program))
            if self._architecture.startswith("compute"):
                return self._ptx(program)
            cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, cubin)
            return bytes(cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
