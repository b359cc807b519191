"""Weights of 4 bits in plain PyTorch. Compiled, a product unpacks them as it loads them."""

import torch
import torch.nn.functional as F

GROUP = 32  # With a 16-bit scale for each, a weight takes 4.5 bits.


class Packed(torch.nn.Module):
    """A matrix, rounded to the nearest of 16 steps in each group."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        groups = weight.detach().float().unflatten(1, (-1, GROUP))
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        scales = (torch.where(-low > high, low, high) / -8).to(weight.dtype)
        codes = ((groups / scales).nan_to_num().round() + 8).clamp(0, 15).byte().flatten(1)
        self.register_buffer("codes", codes[:, ::2] | codes[:, 1::2] << 4)
        self.register_buffer("scales", scales)

    def forward(self, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        codes, scales = self.codes[rows], self.scales[rows]
        steps = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).to(scales.dtype) - 8
        return (steps.unflatten(-1, (-1, GROUP)) * scales).flatten(-2)


class Linear(torch.nn.Module):
    def __init__(self, matrix: Packed, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        self.matrix, self.bias = matrix, bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.matrix(), self.bias)


def quantise(model: torch.nn.Module) -> torch.nn.Module:
    """Replaces its linear layers and embeddings. Tied weights stay tied."""
    packed: dict[torch.Tensor, Packed] = {}
    for name, layer in [*model.named_modules()]:
        if isinstance(layer, torch.nn.Linear | torch.nn.Embedding):
            if layer.weight not in packed:
                packed[layer.weight] = Packed(layer.weight)
            matrix = packed[layer.weight]
            is_linear = isinstance(layer, torch.nn.Linear)
            model.set_submodule(name, Linear(matrix, layer.bias) if is_linear else matrix)
    return model
