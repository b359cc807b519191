"""The schedules that AMD's and Intel's GPUs get give right answers on the device that is here."""

import pytest
import torch
import torch.nn.functional as F
from described import saved
from support import present, whole
from test_matrices import attend, check, normal
from torch._inductor.utils import fresh_cache

from conformance.borrowing import schedules_of
from conformance.drivers.gpus import GPUS
from slang_inductor.codegen.schedules import geometry


@pytest.fixture
def borrowing(gpu_name):
    target, other = present("vulkan"), saved(gpu_name)
    if other.subgroup_size % target.runtime.description.subgroup_size:
        pytest.skip("this device's subgroups are larger than those that the schedule is for")
    with fresh_cache(), schedules_of(other, target.runtime):
        yield target


@pytest.mark.parametrize("gpu_name", GPUS)
def test_rows_and_a_layer(borrowing, gpu_name):
    def fn(x, y, a, b):
        scaled = x * y[0]
        return scaled - x * scaled.sum(1, keepdim=True), (x * y).sum(0), (a @ b).relu()

    factors = whole(200, 72, dtype=torch.float16), whole(72, 136, dtype=torch.float16)
    report = borrowing.check(fn, whole(40, 4096), whole(40, 4096), *factors)
    [tiles] = (kernel.schedule for kernel in report.kernels if "tiles" in kernel.schedule)
    assert ("lean cooperative" if gpu_name in ("navi31", "dg2") else "lean plain") in tiles


@pytest.mark.parametrize(
    ("gpu_name", "dtype", "head", "teams"),
    [
        pytest.param("mtl", torch.float32, 32, "plain teams of 32", marks=pytest.mark.swept),
        ("navi31", torch.float16, 16, "cooperative teams"),
        ("tgl", torch.bfloat16, 128, "plain teams of 64"),
    ],
    ids=str,
)
def test_attention_and_its_gradients(borrowing, gpu_name, dtype, head, teams):
    args = (normal(1, 2, 30, head, dtype=dtype) for _ in "qkv")
    report = check(borrowing, lambda *a: attend(*a, is_causal=True), *args)
    assert any(f"lean {teams}" in kernel.schedule for kernel in report.kernels)


@pytest.mark.parametrize("gpu_name", ["dg2"])
def test_a_convolution_with_no_matrix_in_a_struct(borrowing, gpu_name):
    args = normal(2, 16, 9, 9, dtype=torch.float16), normal(24, 16, 3, 3, dtype=torch.float16)
    report = check(borrowing, lambda x, w: F.conv2d(x, w, padding=1), *args)
    assert "NO_MATRICES_IN_STRUCTS" in borrowing.runtime.toolchain.defines
    assert sum("cooperative" in kernel.schedule for kernel in report.kernels) == 3


@pytest.mark.parametrize("gpu_name", ["h100"])
def test_arithmetic_on_long_quotients(borrowing, gpu_name, monkeypatch):
    """Without the workaround, NVIDIA's driver 580 gets both wrong."""
    monkeypatch.setattr(geometry, "_INT32_LIMIT", 0)

    def fn(x, y):
        return F.pad(x, (0, 2, 0, 1), "reflect"), F.max_pool2d(
            y, 3, ceil_mode=True, dilation=(1, 2)
        )

    report = borrowing.check(fn, torch.randn(1, 3, 3), torch.randn(2, 2, 3, 6), dynamic=True)
    assert "MISUSES_LONG_QUOTIENTS" in borrowing.runtime.toolchain.defines
    assert all("var group = int64_t(" in kernel.source for kernel in report.kernels)
