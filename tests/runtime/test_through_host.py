"""Tensors that are copied through the host, as CUDA's are on Windows.

Without a GPU, CPU tensors stand in for them, and their addresses lead nowhere.
"""

import sys

import pytest
import torch
from support import assert_same, counting
from torch import nn

import slang_inductor as si
from slang_inductor.runtime import devices
from slang_inductor.runtime.planned import trust
from slang_inductor.runtime.planned.through_host import ThroughHostSide


@pytest.fixture(scope="module")
def opened():
    return {}


@pytest.fixture
def through_host(graphics, monkeypatch, opened, uncached):
    target, real = graphics, graphics.runtime
    api, is_vulkan = sys.modules[type(real).__module__], target.name == "vulkan"
    if target not in opened:
        monkeypatch.setattr(api, "HostSide", lambda q: ThroughHostSide(q, real.torch_device))
        opened[target] = type(real)(real.hardware if is_vulkan else real.adapter, None)
        trust.establish(opened[target])
    monkeypatch.setattr(
        api, "open_vulkan" if is_vulkan else "open_direct3d", lambda *_: opened[target]
    )
    monkeypatch.setattr(opened[target].side, "copy", lambda *_: pytest.fail("It used an address."))
    devices.open_device.cache_clear()
    yield target
    devices.open_device.cache_clear()


def test_views_writes_and_gradients(through_host):
    def fn(x, y, weight):
        y[1:, ::2] += x[2:, 1:4]
        return torch.linalg.matrix_exp(weight * x[1:, 1:].sum() / 99).sin()

    weight = torch.randn(3, 3, requires_grad=True)
    arguments = torch.randn(9, 5)[3:], torch.randn(7, 6)[2:], weight
    report = through_host.check(fn, *arguments, fallbacks=[""])
    assert "CUDA tensors are copied through the host" in str(report)
    assert not through_host.runtime.description.shares_memory


def test_resident_weights_notice_an_uncounted_write(through_host):
    weight = nn.Parameter(torch.randn(4099, device=through_host.device).half()[1:])
    compiled = through_host.compile(lambda: (weight * 2).max(), resident_weights=True)

    def copied():
        with torch.no_grad(), counting() as counted:
            assert_same(compiled(), (weight * 2).max())
        return counted["bytes_to_device"]

    for _ in range(2):
        assert (copied(), copied()) == (weight.nbytes, 0)
        weight.data.mul_(2)


def test_a_cuda_graph_is_refused(through_host, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(si.SlangError, match="CUDA graph cannot capture"):
        through_host.runtime.run((), None, ())
