"""As much as Wine's own d3d12.dll can show, since it takes no DXIL. It needs a display."""

import ctypes
import sys

import pytest
import torch

from slang_inductor.codegen.shader import Shader
from slang_inductor.runtime.d3d12 import adapters
from slang_inductor.runtime.d3d12.device import Direct3DDevice
from slang_inductor.runtime.planned.interface import Copy

pytestmark = [
    pytest.mark.direct3d,
    pytest.mark.skipif(sys.platform != "win32", reason="d3d12.dll is part of Windows."),
]


@pytest.fixture
def device():
    return Direct3DDevice(adapters.listed()[0], None)


def test_dxgi_lists_the_adapters():
    first = adapters.listed()[0]
    assert first.handle and first.name.isprintable() and "Direct3D 12" not in first.missing


def test_bytes_travel_through_the_devices_own_memory(device):
    given, found = torch.arange(1000, dtype=torch.int32), torch.zeros(1000, dtype=torch.int32)
    staged, room = (
        device.staging.allocate(8000),
        device.new_pool(device.drain, "tensors").allocate(8000),
    )
    host, own = staged.part.start, room.part.start
    assert not room.pointer
    ctypes.memmove(staged.pointer, given.data_ptr(), 4000)
    steps = [
        Copy(staged.block, room.block, host, own, 4000),
        Copy(room.block, room.block, own, own + 4000, 4000),
        Copy(room.block, staged.block, own + 4000, host + 4000, 4000),
    ]
    device.queue.wait(device.queue.submit([device.queue.record_copies([x]) for x in steps], None))
    ctypes.memmove(found.data_ptr(), staged.pointer + 4000, 4000)
    assert torch.equal(found, given)


def test_dxc_compiles_and_signs(device):
    source = """import bound;
        [shader("compute")] [numthreads(1, 1, 1)] void one() { Word<>(1ull << 40).store(1u); }"""
    binary = device.toolchain.build(Shader("one", source, 1))
    assert binary.startswith(b"DXBC") and any(binary[4:20]) and b"DXIL" in binary
