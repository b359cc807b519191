"""Direct3D's objects and structs, as far as we use them. The tests compare them with d3d12.h."""

import ctypes
import functools
import uuid
import weakref
from typing import Any

import torch

from slang_inductor.errors import DeviceError
from slang_inductor.toolchain.windows import system

# Each interface's identifier, and its methods' positions in the virtual table.
INTERFACES = {
    "ID3D12Device": (
        "189819f1-1db6-4b57-be54-1821339b85f7",
        """CreateCommandQueue=8 CreateCommandAllocator=9 CreateComputePipelineState=11
        CreateCommandList=12 CheckFeatureSupport=13 CreateDescriptorHeap=14
        GetDescriptorHandleIncrementSize=15 CreateRootSignature=16 CreateUnorderedAccessView=19
        CreateCommittedResource=27 CreateFence=36 GetDeviceRemovedReason=37 CreateQueryHeap=39
        CreateCommandSignature=41""",
    ),
    "ID3D12GraphicsCommandList": (
        "5b160d0f-ac1b-4185-8ba8-b3ae42a5a455",
        """Close=9 Dispatch=14 CopyBufferRegion=15 SetPipelineState=25 ResourceBarrier=26
        SetDescriptorHeaps=28 SetComputeRootSignature=29 SetComputeRootDescriptorTable=31
        SetComputeRoot32BitConstants=35 EndQuery=53 ResolveQueryData=54 ExecuteIndirect=59""",
    ),
    "ID3D12CommandQueue": (
        "0ec870a6-5d7e-4c22-8cfc-5baae07616ed",
        "ExecuteCommandLists=10 Signal=14 GetTimestampFrequency=16",
    ),
    "ID3D12Fence": (
        "0a753dcf-c4d8-4b91-adf6-be5a60d95a76",
        "GetCompletedValue=8 SetEventOnCompletion=9",
    ),
    "ID3D12Resource": ("696442be-a72e-4059-bc79-5b5c98040fad", "Map=8"),
    "ID3D12DescriptorHeap": (
        "8efb471d-616c-4f49-90f7-127bb763fa51",
        "GetCPUDescriptorHandleForHeapStart=9 GetGPUDescriptorHandleForHeapStart=10",
    ),
    "ID3D12CommandAllocator": ("6102dee4-af59-4b09-b999-b44d73f09b24", ""),
    "ID3D12CommandSignature": ("c36a797c-ec80-4f0a-8985-a7b2475082d1", ""),
    "ID3D12PipelineState": ("765a30f3-f624-4c6f-a828-ace948622445", ""),
    "ID3D12QueryHeap": ("0d9658ae-ed45-469e-a61d-970ec583cab4", ""),
    "ID3D12RootSignature": ("c54a6b66-72df-4ee8-8be5-a946a1429214", ""),
    "ID3D10Blob": ("8ba5fb08-5195-40e2-ac58-0d989c3a0102", "GetBufferPointer=3 GetBufferSize=4"),
    "IDXGIFactory1": ("770aae78-f26f-4dba-a829-253c83d1b387", "EnumAdapters1=12"),
    "IDXGIAdapter1": (
        "29038f61-3839-4626-91fd-086879011a05",
        "CheckInterfaceSupport=9 GetDesc1=10",
    ),
    "IDXGIDevice": ("54ec77fa-1377-44e6-8c32-88fd5f44c84c", ""),
}

# A field has 32 bits, unless a type follows it. A struct that holds a union is listed for each
# member that we use.
STRUCTS = {
    "COMMAND_QUEUE_DESC": "Type Priority Flags NodeMask",
    "COMMAND_SIGNATURE_DESC": "ByteStride NumArgumentDescs pArgumentDescs:64 NodeMask",
    "COMPUTE_PIPELINE_STATE_DESC": """pRootSignature:64 CS.pShaderBytecode:64 CS.BytecodeLength:64
        NodeMask CachedPSO.pCachedBlob:64 CachedPSO.CachedBlobSizeInBytes:64 Flags""",
    "DESCRIPTOR_HEAP_DESC": "Type NumDescriptors Flags NodeMask",
    "DESCRIPTOR_RANGE": """RangeType NumDescriptors BaseShaderRegister RegisterSpace
        OffsetInDescriptorsFromTableStart""",
    "FEATURE_DATA_ARCHITECTURE": "NodeIndex TileBasedRenderer UMA CacheCoherentUMA",
    "FEATURE_DATA_D3D12_OPTIONS": "DoublePrecisionFloatShaderOps _*3 ResourceBindingTier _*10",
    "FEATURE_DATA_D3D12_OPTIONS1": """WaveOps WaveLaneCountMin WaveLaneCountMax TotalLaneCount _
        Int64ShaderOps""",
    "FEATURE_DATA_SHADER_MODEL": "HighestShaderModel",
    "HEAP_PROPERTIES": "Type CPUPageProperty MemoryPoolPreference _*2",
    "INDIRECT_ARGUMENT_DESC": "Type _*3",
    "QUERY_HEAP_DESC": "Type Count NodeMask",
    "RESOURCE_BARRIER": """Type Flags Transition.pResource:64 Transition.Subresource
        Transition.StateBefore Transition.StateAfter""",
    "RESOURCE_DESC": """Dimension Alignment:64 Width:64 Height DepthOrArraySize:16 MipLevels:16
        Format SampleDesc.Count SampleDesc.Quality Layout Flags""",
    "ROOT_PARAMETER/constants": """ParameterType _ Constants.ShaderRegister
        Constants.RegisterSpace Constants.Num32BitValues _ ShaderVisibility _""",
    "ROOT_PARAMETER/table": """ParameterType _ DescriptorTable.NumDescriptorRanges
        DescriptorTable.pDescriptorRanges:64 ShaderVisibility""",
    "ROOT_SIGNATURE_DESC": """NumParameters pParameters:64 NumStaticSamplers pStaticSamplers:64
        Flags""",
    "UNORDERED_ACCESS_VIEW_DESC": """Format ViewDimension Buffer.FirstElement:64 Buffer.NumElements
        Buffer.StructureByteStride Buffer.CounterOffsetInBytes:64 Buffer.Flags _*3""",
}

# The values of enums, without the prefix D3D12_.
FEATURE_D3D12_OPTIONS, FEATURE_ARCHITECTURE = 0, 1
FEATURE_SHADER_MODEL, FEATURE_D3D12_OPTIONS1 = 7, 8
COMMAND_LIST_TYPE_COMPUTE = 2
HEAP_TYPE_DEFAULT, HEAP_TYPE_CUSTOM, CPU_PAGE_PROPERTY_WRITE_BACK, MEMORY_POOL_L0 = 1, 4, 3, 1
RESOURCE_DIMENSION_BUFFER, TEXTURE_LAYOUT_ROW_MAJOR, RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS = 1, 1, 4
UAV_DIMENSION_BUFFER, BUFFER_UAV_FLAG_RAW, DESCRIPTOR_HEAP_FLAG_SHADER_VISIBLE = 1, 1, 1
DESCRIPTOR_HEAP_TYPE_CBV_SRV_UAV, DESCRIPTOR_RANGE_TYPE_UAV = 0, 1
ROOT_PARAMETER_TYPE_DESCRIPTOR_TABLE, ROOT_PARAMETER_TYPE_32BIT_CONSTANTS = 0, 1
RESOURCE_BARRIER_TYPE_TRANSITION, RESOURCE_BARRIER_TYPE_UAV = 0, 2
RESOURCE_STATE_COMMON, RESOURCE_STATE_UNORDERED_ACCESS = 0, 0x8
RESOURCE_STATE_COPY_DEST, RESOURCE_STATE_COPY_SOURCE = 0x400, 0x800
RESOURCE_STATE_INDIRECT_ARGUMENT, INDIRECT_ARGUMENT_TYPE_DISPATCH = 0x200, 2
QUERY_HEAP_TYPE_TIMESTAMP, QUERY_TYPE_TIMESTAMP = 1, 2

_RELEASE = 2
_OUT_OF_MEMORY = 0x8007000E
_REMOVALS = {
    0x887A0005: "it was unplugged, or its driver failed or was updated",
    0x887A0006: "a kernel faulted, or ran for longer than Windows allows",
    0x887A0007: "another program made it reset",
    0x887A0020: "its driver met an internal error",
}


def removal(result: int) -> DeviceError:
    reason = _REMOVALS.get(result, "its driver gave no known reason")
    return DeviceError(
        f"The Direct3D device was removed ({result:#x}): {reason}. What it held is lost. Start the "
        "program again."
    )


def failed(result: int) -> bool:
    return bool(result >> 31 & 1)


def check(result: int, call: str) -> None:
    result &= 0xFFFFFFFF
    if result == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("The Direct3D device is out of memory.")
    if result in _REMOVALS:
        raise removal(result)
    if failed(result):
        raise DeviceError(f"Direct3D's {call} failed with {result:#x}.")


@functools.cache
def _struct_type(name: str) -> Any:
    fields = []
    for field in STRUCTS[name].split():
        field, _, count = field.partition("*")
        field, _, bits = field.partition(":")
        kind = getattr(ctypes, f"c_uint{bits or 32}")
        fields.append((field.rpartition(".")[2], kind * int(count) if count else kind))
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def new(name: str, **fields: int) -> Any:
    """The other fields are zero."""
    return _struct_type(name)(**fields)


def identifier(interface: str) -> bytes:
    return uuid.UUID(INTERFACES[interface][0]).bytes_le


@functools.cache
def positions(interface: str) -> dict[str, int]:
    pairs = (method.split("=") for method in INTERFACES[interface][1].split())
    return {name: int(position) for name, position in pairs}


_function = functools.cache(lambda address: system().function(address))


def call(address: int, *arguments: Any) -> int:
    """Structs and numbers of ctypes go by reference."""
    result: int = _function(address)(*map(_passed, arguments))
    return result


def _passed(argument: Any) -> Any:
    if isinstance(argument, int):
        return ctypes.c_uint64(argument)
    if isinstance(argument, ComObject):
        return ctypes.c_uint64(argument.address)
    return argument if argument is None or isinstance(argument, bytes) else ctypes.byref(argument)


class ComObject:
    """Released when it is dropped."""

    def __init__(self, interface: str, address: int) -> None:
        self.address, self._positions = address, positions(interface)
        self._table = ctypes.POINTER(ctypes.c_uint64).from_address(address)
        self.release = weakref.finalize(self, call, self._table[_RELEASE], address)
        self.release.atexit = False

    def call(self, method: str, *arguments: Any) -> int:
        return call(self._table[self._positions[method]], self.address, *arguments)

    def checked(self, method: str, *arguments: Any) -> None:
        check(self.call(method, *arguments), method)

    def create(self, method: str, interface: str, *arguments: Any) -> "ComObject":
        self.checked(method, *arguments, identifier(interface), made := ctypes.c_uint64())
        return ComObject(interface, made.value)

    def number(self, method: str, *arguments: Any) -> int:
        """For a method that writes 64 bits through its last argument, and cannot fail."""
        self.call(method, *arguments, found := ctypes.c_uint64())
        return found.value
