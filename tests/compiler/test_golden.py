"""The Slang for a small corpus, so that a change of the compiler shows as a diff.

After a change that is meant, run pytest with --update-golden, and read the diff.
"""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from described import h100

from slang_inductor import ahead_of_time
from slang_inductor.description import CPU
from slang_inductor.tuning.variants import Variants

GOLDEN = Path(__file__).with_name("golden")


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


CORPUS = {
    "pointwise-cuda": (lambda x, y: x * y.sigmoid(), half(4096, 1024), half(1024)),
    "odd-rows-cuda": (lambda x: x.amax(1), half(512, 5003)),
    "transpose-cuda": (lambda x, y: x + y.t(), half(1024, 2048), half(2048, 1024)),
    "row-in-registers-cuda": (lambda x: x - x.amax(1, True), half(8192, 768)),
    "row-in-a-cluster-cuda": (lambda x: x - x.amax(1, True), half(256, 65536)),
    "chained-scan-cuda": (lambda x: x.cumsum(0), torch.empty(2**22)),
    "split-columns-vulkan": (lambda x: x.sum(0), torch.empty(65536, 64)),
    "gather-vulkan": (lambda x, at: x[at], half(100, 256), torch.zeros(64, dtype=torch.int64)),
    "product-vulkan": (lambda x, y: (x @ y).exp(), half(512, 256), half(256, 384)),
    "attention-vulkan": (F.scaled_dot_product_attention, *(half(2, 4, 256, 64) for _ in "qkv")),
    "row-sum-cpu": (lambda x: (x * x).sum(1), torch.empty(64, 1000)),
}


@pytest.mark.parametrize("name", CORPUS)
def test_the_generated_slang(name, request):
    fn, *args = CORPUS[name]
    target = name.rpartition("-")[2]
    device = CPU if target == "cpu" else h100(target)
    [program] = ahead_of_time.programs(lambda *given: fn(*given), args, device)
    kernels = [Variants(entry, device, program.policy).variant(()) for entry in program.kernels]
    source = "\n".join(
        f"// {kernel.scheduled.schedule}\n{shader.source}"
        for kernel in kernels
        for shader in kernel.scheduled.shaders
    )
    if request.config.getoption("--update-golden"):
        (GOLDEN / f"{name}.slang").write_text(source)
    assert source == (GOLDEN / f"{name}.slang").read_text()
