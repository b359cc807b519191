"""What the examples share: their flags, their training loop and their pictures."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor


def parse(program: str, description: str | None) -> argparse.Namespace:
    """Also makes the chosen device the default one."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--target", default="auto", help="auto, cuda, vulkan or cpu")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--picture", type=Path, default=f"{Path(program).stem}.png")
    flags = parser.parse_args()
    torch.set_default_device(flags.device)
    torch.manual_seed(0)
    return flags


def fit(loss: Callable[[], Tensor], parameters: Iterable[Tensor], rate: float, steps: int) -> None:
    optimizer = torch.optim.Adam(parameters, lr=rate)
    for step in range(steps + 1):
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        if step % (steps // 4) == 0:
            print(f"step {step}: loss {value.item():.3e}")


def grid(size: int) -> Tensor:
    """The (x, y) of each pixel, from -1 to 1."""
    side = torch.linspace(-1, 1, size)
    return torch.stack(torch.meshgrid(side, -side, indexing="xy"), -1)


def save(path: Path, *images: Tensor) -> None:
    """Side by side. Each is height by width by RGB, from 0 to 1."""
    pixels = torch.cat(images, 1).detach().clamp(0, 1).mul(255).byte().cpu().numpy()
    Image.fromarray(pixels).save(path)
    print(f"saved {path}")
