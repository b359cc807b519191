"""Weights of 4 bits in plain PyTorch. Compiled, a product unpacks them as it loads them."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

GROUP = 32  # With a 16-bit scale for each, a weight takes 4.5 bits.


def pack(weight: torch.Tensor) -> tuple[nn.Parameter, nn.Parameter]:
    """Rounds to the nearest of 16 steps in each group. Returns two codes to a byte, and scales."""
    groups = weight.detach().float().unflatten(1, (-1, GROUP))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = (torch.where(-low > high, low, high) / -8).to(weight.dtype)
    codes = ((groups / scales).nan_to_num().round() + 8).clamp(0, 15).byte().flatten(1)
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    return nn.Parameter(pairs, requires_grad=False), nn.Parameter(scales, requires_grad=False)


def unpack(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    steps = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).to(scales.dtype) - 8
    return (steps.unflatten(-1, (-1, GROUP)) * scales).flatten(-2)


class Linear(nn.Module):
    def __init__(self, codes: nn.Parameter, scales: nn.Parameter, bias: nn.Parameter | None = None):
        super().__init__()
        self.codes, self.scales, self.bias = codes, scales, bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, unpack(self.codes, self.scales), self.bias)


class Embedding(Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return unpack(self.codes[x], self.scales[x])


def quantise(model: nn.Module) -> nn.Module:
    """Replaces its linear layers and embeddings. Tied weights stay tied."""
    packed = functools.cache(pack)
    for name, layer in [*model.named_modules()]:
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, Linear(*packed(layer.weight), layer.bias))
        elif isinstance(layer, nn.Embedding):
            model.set_submodule(name, Embedding(*packed(layer.weight)))
    return model
