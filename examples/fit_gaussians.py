"""Fits an image with 2D Gaussians. Saves the fit and the image."""

from pathlib import Path

import common
import torch
from torch import Tensor

import slang_inductor as si

BLOBS = 48

flags = common.parse(__file__, __doc__)
source = Path(__file__).with_name("gaussians.slang")
gaussians = si.load(source, defines={"BLOBS": BLOBS}, target=flags.target)


def flower(pixels: Tensor) -> Tensor:
    radius, angle = pixels.norm(dim=-1, keepdim=True), pixels[..., :1].atan2(pixels[..., 1:])
    petals = (20 * (0.6 + 0.25 * (5 * angle).cos() - radius)).sigmoid()
    heart = (30 * (0.2 - radius)).sigmoid()
    return petals * torch.tensor([0.9, 0.2, 0.5]).lerp(torch.tensor([1.0, 0.9, 0.1]), heart)


blobs = torch.zeros(BLOBS, 8)
blobs[:, :2].uniform_(-0.7, 0.7)
blobs[:, 2:4] = -1.8
blobs.requires_grad_()
pixels = common.grid(48)
wanted = flower(pixels)


@torch.compile(backend="slang", fullgraph=True, options={"target": flags.target})
def loss() -> Tensor:
    return (gaussians.splat(blobs, pixels) - wanted).square().mean()


common.fit(loss, [blobs], rate=0.03, steps=120)
fine = common.grid(192)
common.save(flags.picture, gaussians.splat(blobs, fine), flower(fine))
