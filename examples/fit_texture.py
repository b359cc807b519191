"""Recovers a texture from a picture of a floor that wears it. Saves the start, fit and truth."""

import common
import torch
from torch import Tensor

import slang_inductor as si

flags = common.parse(__file__, __doc__)
scene = si.load_source(
    """
    [Differentiable]
    float3 floorAt(int2 pixel, int size, Texture2D<float3> texture, SamplerState sampler)
    {
        let screen = (pixel + 0.5) / size;
        let depth = 1 / (0.3 + screen.y);
        return texture.Sample(sampler, float2(screen.x - 0.5, 1) * depth) * (0.5 + screen.y / 2);
    }
    """,
    target=flags.target,
)
SIZE = 128


def render(texture: Tensor) -> Tensor:
    sampler = {"filter": "linear", "address": "wrap"}
    return scene.floorAt(si.grid((SIZE, SIZE)), SIZE, texture, sampler)


radius = common.grid(16).norm(dim=-1, keepdim=True)
truth = render(0.5 + 0.5 * torch.cos(radius * torch.tensor([5.0, 8, 11])))
texture = torch.full((16, 16, 3), 0.5, requires_grad=True)
start = render(texture)


@torch.compile(backend="slang", fullgraph=True, options={"target": flags.target})
def loss() -> Tensor:
    return (render(texture) - truth).square().mean()


common.fit(loss, [texture], rate=0.05, steps=60)
common.save(flags.picture, start, render(texture), truth)
