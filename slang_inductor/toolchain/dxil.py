"""Slang to HLSL, and that to DXIL for Shader Model 6.0."""

import re
import struct
from dataclasses import dataclass

from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import CompileError, UnsupportedError
from slang_inductor.toolchain import hlsl_variables, safe_hlsl, slang, windows, workspace
from slang_inductor.toolchain.base import COMMON_FLAGS, Toolchain

# Without -Gis, DXC and the driver may reorder float ops, and assume that values are finite.
DXC_FLAGS = ("-T", "cs_6_0", "-HV", "2021", "-Gis", "-no-warnings")
# Slang takes this for a fault of its own.
_MET_A_POINTER = "unexpected IR opcode during code emit"
_USES_DOUBLES = 1
# With these, DXC 1.9 transposes a matrix in a struct that it copies. None of ours lies in memory.
_MATRIX_LAYOUT = re.compile(r"^#pragma pack_matrix.*\n|\b(?:row|column)_major ", re.MULTILINE)


@dataclass(frozen=True)
class DxilToolchain(Toolchain):
    """`defines` tell the shader library what the device has."""

    target = "d3d12"
    defines: tuple[str, ...] = ()

    @property
    def identity(self) -> object:
        return self, windows.system().dxc_version()

    @property
    def flags(self) -> tuple[str, ...]:
        defines = (f"-D{name}" for name in ("D3D12", *self.defines))
        return "-target", "hlsl", "-profile", "cs_6_0", *defines, *COMMON_FLAGS

    def hlsl(self, shader: Shader) -> bytes:
        """This much works on any system."""
        has_users_code = workspace.prepare(shader.source)
        try:
            code = slang.translate(shader.source, self.flags).decode()
        except CompileError as error:
            if has_users_code and _MET_A_POINTER in str(error):
                raise UnsupportedError(safe_hlsl.NO_POINTERS) from None
            raise
        code = _MATRIX_LAYOUT.sub("", code)
        code = safe_hlsl.made_safe(code) if has_users_code else hlsl_variables.cleared(code)
        # Slang leaves room for users' parameters that it has dropped.
        return re.sub(r"(entryPointParams_\d+ : register)\(b\d+\)", r"\1(b0)", code).encode()

    def _compile(self, shader: Shader) -> bytes:
        return compiled(self.hlsl(shader), shader.name)


def compiled(hlsl: bytes, entry_point: str) -> bytes:
    return windows.system().compile_hlsl(hlsl, (*DXC_FLAGS, "-E", entry_point))


def uses_doubles(binary: bytes) -> bool:
    """A container lists its parts, of which SFI0 has a bit for each optional feature."""
    [count] = struct.unpack_from("I", binary, 28)
    parts = (binary[at : at + 9] for at in struct.unpack_from(f"{count}I", binary, 32))
    return any(part.startswith(b"SFI0") and part[8] & _USES_DOUBLES for part in parts)
