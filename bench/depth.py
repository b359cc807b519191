"""How the time of a first call grows with a model's depth: `python -m bench.depth [TARGET]`.

Each figure is a forward and a backward with Inductor's cache empty, after a shallow model has paid
for imports and for the kernels that all layers share.
"""

import sys
import time

import torch
from torch import Tensor, nn
from torch._inductor.utils import fresh_cache


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = nn.Sequential(
            nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.inner(x)


def seconds(layers: int, target: str) -> float:
    with torch.device("cuda" if target == "cuda" else "cpu"):
        model, x = nn.Sequential(*(Layer() for _ in range(layers))), torch.randn(16, 32)
    torch.compiler.reset()
    with fresh_cache():
        start = time.perf_counter()
        torch.compile(model, backend="slang", options={"target": target})(x).sum().backward()
        return time.perf_counter() - start


if __name__ == "__main__":
    target = sys.argv[1] if sys.argv[1:] else "cpu"
    _, shallow, deep = (seconds(layers, target) for layers in (4, 12, 120))
    print(
        f"{target}: 12 layers {shallow:.1f} s, 120 layers {deep:.1f} s, {deep / shallow:.1f} times"
    )
