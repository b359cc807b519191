"""The machine's Direct3D adapters, what each can do, and which to use."""

import ctypes
import functools
import itertools
import struct
from dataclasses import dataclass, replace
from typing import Any

from slang_inductor.description import DIRECT3D_FLOOR, THREADS_WITHOUT_SUBGROUPS, Description
from slang_inductor.errors import TargetError
from slang_inductor.options import named_by
from slang_inductor.runtime.d3d12 import api
from slang_inductor.runtime.d3d12.api import ComObject
from slang_inductor.toolchain.windows import system

_FEATURE_LEVEL_11, _SHADER_MODEL_6, _SOFTWARE_FLAG = 0xB000, 0x60, 2
_ADAPTER_DESC = struct.Struct("256s4I3Q8xI4x")
# In order of preference, with a guess of each kind's processors.
_KINDS = {"discrete": 48, "integrated": 12, "software": 2}
# Direct3D states a limit only for typed views, 2^27 elements. The drivers of NVIDIA, AMD and Intel
# let a raw view cover the largest buffer.
_PROMISED_VIEW, _LARGEST_BUFFER = 4 << 27, (2 << 30) - 256
_WITH_LARGE_VIEWS = (0x10DE, 0x1002, 0x8086)


@dataclass(frozen=True)
class DisplayAdapter:
    name: str
    driver: str
    kind: str
    missing: tuple[str, ...]
    """What it lacks of the floor."""
    handle: ComObject | None = None
    """None for the default adapter, where there is no DXGI to list them."""
    subgroup_size: int = 1
    """1 unless its waves have one size, since Shader Model 6.0 cannot choose."""
    has_float64: bool = False
    is_shared: bool = False
    """Whether kernels run at full speed in memory that the host caches."""
    allocation_limit: int = _PROMISED_VIEW

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}, {self.driver})"

    @property
    def description(self) -> Description:
        return replace(
            DIRECT3D_FLOOR,
            name=self.name,
            subgroup_size=self.subgroup_size,
            max_threads=1024 if self.subgroup_size > 1 else THREADS_WITHOUT_SUBGROUPS,
            processors=_KINDS[self.kind],
            has_float64=self.has_float64,
        )


def create_device(adapter: ComObject | None) -> ComObject | None:
    create, made = system().export("d3d12", "D3D12CreateDevice"), ctypes.c_uint64()
    assert create
    result = api.call(create, adapter, _FEATURE_LEVEL_11, api.identifier("ID3D12Device"), made)
    return None if api.failed(result) else ComObject("ID3D12Device", made.value)


def _feature(device: ComObject, name: str, **asked: int) -> Any:
    """All zeros, if the system does not know of it."""
    found = api.new(f"FEATURE_DATA_{name}", **asked)
    query = getattr(api, f"FEATURE_{name}"), found, ctypes.sizeof(found)
    return type(found)() if api.failed(device.call("CheckFeatureSupport", *query)) else found


def _describe(handle: ComObject | None) -> DisplayAdapter:
    name, driver, vendor, flags = "the default adapter", "an unknown driver", 0, 0
    if handle:
        handle.checked("GetDesc1", about := ctypes.create_string_buffer(_ADAPTER_DESC.size))
        text, vendor, *_, flags = _ADAPTER_DESC.unpack(about)
        name = text.decode("utf-16-le", "replace").partition("\0")[0]
        version = handle.number("CheckInterfaceSupport", api.identifier("IDXGIDevice"))
        driver = "driver {}.{}.{}.{}".format(*struct.unpack(">4H", version.to_bytes(8)))
    if (device := create_device(handle)) is None:
        return DisplayAdapter(name, driver, "discrete", ("Direct3D 12",))
    basic, waves = _feature(device, "D3D12_OPTIONS"), _feature(device, "D3D12_OPTIONS1")
    memory = _feature(device, "ARCHITECTURE")
    model = _feature(device, "SHADER_MODEL", HighestShaderModel=_SHADER_MODEL_6)
    floor = {
        "Shader Model 6.0": model.HighestShaderModel >= _SHADER_MODEL_6,
        "64-bit integers": waves.Int64ShaderOps,
        "resource binding tier 3": basic.ResourceBindingTier >= 3,
    }
    has_subgroups = waves.WaveOps and waves.WaveLaneCountMin == waves.WaveLaneCountMax
    return DisplayAdapter(
        name,
        driver,
        "software" if flags & _SOFTWARE_FLAG else "integrated" if memory.UMA else "discrete",
        tuple(need for need, is_met in floor.items() if not is_met),
        handle,
        subgroup_size=waves.WaveLaneCountMin if has_subgroups else 1,
        has_float64=bool(basic.DoublePrecisionFloatShaderOps),
        is_shared=bool(memory.CacheCoherentUMA),
        allocation_limit=_LARGEST_BUFFER if vendor in _WITH_LARGE_VIEWS else _PROMISED_VIEW,
    )


@functools.cache
def listed() -> list[DisplayAdapter]:
    """In DXGI's order, which is how users number them."""
    if not (create := system().export("dxgi", "CreateDXGIFactory1")):
        return [_describe(None)]
    made, found = ctypes.c_uint64(), []
    if not api.failed(api.call(create, api.identifier("IDXGIFactory1"), made)):
        factory = ComObject("IDXGIFactory1", made.value)
        for number in itertools.count():
            if api.failed(factory.call("EnumAdapters1", number, made)):
                break
            found.append(_describe(ComObject("IDXGIAdapter1", made.value)))
    if not found:
        raise TargetError("Direct3D found no adapter. Install the GPU's driver.")
    return found


def choose(candidates: list[DisplayAdapter], choice: str | None) -> DisplayAdapter:
    """`choice` is a number or part of a name."""
    listing = "; ".join(f"{at}: {each}" for at, each in enumerate(candidates))
    if not (candidates := named_by(choice, candidates)):
        raise TargetError(
            f"No Direct3D adapter matches d3d12_device={choice!r}. Use one of {listing}."
        )
    best = min(candidates, key=lambda each: (bool(each.missing), [*_KINDS].index(each.kind)))
    if best.missing:
        raise TargetError(
            f"{best} lacks {', '.join(best.missing)}. Update its driver, or use the vulkan or the "
            "cpu target."
        )
    return best
