"""One row by 4-bit matrices of 8,192 squared. So many follow each other that no cache holds one."""

import torch

from bench.decoding.common import COMPILERS, bandwidth_figures, device_for, gpu_seconds
from bench.harness.trials import Trial
from examples import four_bits


@torch.no_grad()
def one_row(how: str, small: bool) -> Trial:
    device, (count, side) = device_for(how), (2, 128) if small else (32, 8192)

    def layer() -> torch.nn.Module:
        weight = torch.randn(side, side, dtype=torch.bfloat16, device=device) / side**0.5
        return four_bits.Linear(*four_bits.pack(weight))

    chain = torch.nn.Sequential(*(layer() for _ in range(count)))
    x = torch.randn(1, side, dtype=torch.bfloat16, device=device)
    torch._dynamo.mark_static_address(x)
    compiled, expected = torch.compile(chain, **COMPILERS[how]), chain(x).float()
    for _ in range(4):
        error = ((compiled(x) - expected).norm() / expected.norm()).item()
    yield None
    read = sum(each.nbytes for each in chain[0].parameters())
    seconds = gpu_seconds(lambda: compiled(x), device) / count
    yield bandwidth_figures(seconds, read, device, small) | {"relative error": error}
