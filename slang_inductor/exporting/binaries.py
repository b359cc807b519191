"""Compiles a folder's shaders, writes them beside their Slang, and finds what each needs."""

import hashlib
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from slang_inductor import progress
from slang_inductor.codegen.shader import Shader
from slang_inductor.description import Description
from slang_inductor.errors import UnsupportedError
from slang_inductor.toolchain import dxil, slang, spirv, windows, workspace
from slang_inductor.toolchain.base import Toolchain
from slang_inductor.toolchain.choice import toolchain_for
from slang_inductor.toolchain.shared_memory import shared_bytes

# For each of SPIR-V's capabilities, what Vulkan calls the features and properties that it takes.
# Slang declares no capability for small numbers behind a pointer, so their types stand for that.
_NEEDS = {
    1: "",
    9: "shaderFloat16 storageBuffer16BitAccess",
    10: "shaderFloat64",
    11: "shaderInt64",
    12: "shaderBufferInt64Atomics",
    22: "shaderInt16 storageBuffer16BitAccess",
    39: "shaderInt8 storageBuffer8BitAccess",
    61: "subgroupBasic",
    62: "subgroupVote",
    63: "subgroupArithmetic",
    64: "subgroupBallot",
    65: "subgroupShuffle",
    66: "subgroupShuffleRelative",
    67: "subgroupClustered",
    68: "subgroupQuad",
    4433: "storageBuffer16BitAccess",
    4448: "storageBuffer8BitAccess",
    4466: "shaderSignedZeroInfNanPreserveFloat32",
    5116: "shaderBFloat16Type",
    5118: "shaderBFloat16CooperativeMatrix",
    5345: "vulkanMemoryModel vulkanMemoryModelDeviceScope",
    5346: "vulkanMemoryModelDeviceScope",
    5347: "bufferDeviceAddress",
    5431: "cooperativeMatrixConversions",
    6022: "cooperativeMatrix",
    6033: "shaderBufferFloat32AtomicAdd",
}
_SMALL_TYPES = {"shaderFloat16", "shaderInt8", "shaderInt16", "shaderInt64"}


class Binary(NamedTuple):
    path: str
    subgroup: int
    """The size that its subgroups must have, all full, or 0."""
    shared_bytes: int
    needs: frozenset[str]


def _needs(shader: Shader, binary: bytes, subgroup: int) -> frozenset[str]:
    if unknown := sorted((capabilities := spirv.capabilities(binary)) - _NEEDS.keys()):
        raise UnsupportedError(
            f"Kernel {shader.name} uses SPIR-V's capability {unknown[0]}, which no runner enables."
        )
    needs = {name for each in capabilities for name in _NEEDS[each].split()}
    if needs >= {"shaderFloat64", _NEEDS[4466]}:
        needs.add("shaderSignedZeroInfNanPreserveFloat64")
    if "subgroupBasic" in needs and needs & _SMALL_TYPES:
        needs.add("shaderSubgroupExtendedTypes")
    return frozenset(
        needs | ({"subgroupSizeControl", "computeFullSubgroups"} if subgroup else set())
    )


class _Built(NamedTuple):
    suffix: str
    content: bytes
    hlsl: bytes = b""


def _build(shader: Shader, toolchain: Toolchain) -> _Built:
    """Without DXC, a kernel for Direct3D is its HLSL."""
    if not isinstance(toolchain, dxil.DxilToolchain):
        return _Built("spv", toolchain.build(shader))
    head = f"// dxc {' '.join(dxil.DXC_FLAGS)} -E {shader.name}\n".encode()
    hlsl = head + toolchain.hlsl(shader)
    hlsl += b"\n" * (-len(hlsl) % 4)  # Runners take every kernel for whole words.
    is_compiled = windows.is_present()
    return (
        _Built("dxil", toolchain.build(shader), hlsl) if is_compiled else _Built("hlsl", hlsl, hlsl)
    )


def _described(shader: Shader, device: Description, path: str, built: _Built) -> Binary:
    if built.hlsl:
        needs = ["DoublePrecisionFloatShaderOps"] * bool(
            re.search(rb"\bdouble\d? \w+_\d", built.hlsl)
        )
        shared = device.shared_bytes if b"groupshared" in built.hlsl else 0
        return Binary(path, 0, shared, frozenset(needs))
    is_whole = device.subgroup_size > 1 and device.is_whole_subgroups(shader.threads)
    subgroup = device.subgroup_size if is_whole else 0
    return Binary(
        path, subgroup, shared_bytes(built.content), _needs(shader, built.content, subgroup)
    )


def write(
    folder: Path, wanted: Iterable[tuple[Shader, Description]]
) -> Mapping[tuple[Shader, Description], Binary]:
    """Equal binaries are one file."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        toolchains: dict[Any, Any] = {pair: toolchain_for(pair[1]) for pair in wanted}
        distinct = dict.fromkeys((shader, each) for (shader, _), each in toolchains.items())
        built = {(shader, each): pool.submit(_build, shader, each) for shader, each in distinct}
        try:
            with progress.shown(
                lambda: f"built {sum(x.done() for x in built.values())} of {len(built)} kernels"
            ):
                binaries = {key: future.result() for key, future in built.items()}
        finally:
            pool.shutdown(cancel_futures=True)

    found = {}
    for (shader, device), toolchain in toolchains.items():
        binary = binaries[shader, toolchain]
        title = re.sub(r"\W", "_", shader.name.removeprefix("slang_"), flags=re.ASCII)[:48]
        name = f"{title}-{hashlib.sha256(binary.content).hexdigest()[:10]}"
        if not (folder / (path := f"kernels/{name}.{binary.suffix}")).exists():
            head = f"// Compiled with {' '.join(toolchain.flags)} -I library\n"
            _put(folder / path, binary.content)
            _put(folder / f"slang/{name}.slang", (head + shader.source).encode())
            if binary.suffix == "dxil":
                _put(folder / f"hlsl/{name}.hlsl", binary.hlsl)
        found[shader, device] = _described(shader, device, path, binary)
    if any(each.suffix == "hlsl" for each in binaries.values()):
        warnings.warn(
            "DXC comes only with slangpy for Windows, so the kernels for Direct3D are HLSL and not "
            "DXIL. The first line of each is the command that compiles it.",
            stacklevel=4,
        )
    _write_library(folder / "slang/library", {shader for shader, _ in distinct})
    return found


def _write_library(folder: Path, shaders: Iterable[Shader]) -> None:
    """Ours, and the users' modules that the shaders import."""
    texts = {x.relative_to(slang.SHADERS): x.read_bytes() for x in slang.SHADERS.rglob("*.slang")}
    for shader in shaders:
        users = workspace.imported_by(shader.source)
        texts |= {Path(name): file.text.encode() for name, file in users.items()}
    for path, text in texts.items():
        _put(folder / path, text)


def _put(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
