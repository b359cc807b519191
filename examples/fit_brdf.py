"""Recovers a ball's colour and roughness under four lights. Saves the start, fit and truth."""

from pathlib import Path

import common
import torch
import torch.nn.functional as F
from torch import Tensor

import slang_inductor as si

flags = common.parse(__file__, __doc__)
shading = si.load(Path(__file__).with_name("shading.slang"), target=flags.target)

xy = common.grid(128)
depth = (1 - xy.square().sum(-1, keepdim=True)).clamp(min=0).sqrt()
normals = torch.cat([xy, depth], -1) * (depth > 0)
lights = torch.tensor([[1.0, 1, 2], [-1, 1, 1], [0, -1, 1], [0, 0, 1]]).view(4, 1, 1, 3)


def render(albedo: Tensor, roughness: Tensor) -> Tensor:
    # The lights broadcast against the pixels, and the two parameters against both.
    return 3 * shading.ggx(
        normals, F.normalize(lights, dim=-1), albedo.sigmoid(), roughness.sigmoid()
    )


truth = render(torch.tensor([1.5, -0.5, -2.0]), torch.tensor(-0.5))
albedo, roughness = torch.zeros(3, requires_grad=True), torch.ones((), requires_grad=True)
start = render(albedo, roughness)


@torch.compile(backend="slang", fullgraph=True, options={"target": flags.target})
def loss() -> Tensor:
    return (render(albedo, roughness) - truth).square().mean()


common.fit(loss, [albedo, roughness], rate=0.1, steps=200)
common.save(flags.picture, start[0], render(albedo, roughness)[0], truth[0])
