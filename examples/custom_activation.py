"""Separates two spirals with a network whose activation is Slang. Saves what it has learnt."""

import common
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import slang_inductor as si

flags = common.parse(__file__, __doc__)
activations = si.load_source(
    """
    // Ziyin, Hartwig and Ueda's "snake" (2020).
    [Differentiable] float snake(float x, float frequency)
    {
        let wave = sin(frequency * x);
        return x + wave * wave / frequency;
    }
    """,
    target=flags.target,
)


class Snake(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.frequency = nn.Parameter(torch.full((features,), 3.0))

    def forward(self, x: Tensor) -> Tensor:
        return activations.snake(x, self.frequency)


model = nn.Sequential(nn.Linear(2, 32), Snake(32), nn.Linear(32, 32), Snake(32), nn.Linear(32, 1))
radius = torch.linspace(0.1, 0.95, 200)[:, None]
spiral = radius * torch.cat([(10 * radius).cos(), (10 * radius).sin()], -1)
points, labels = torch.cat([spiral, -spiral]), torch.arange(400).ge(200).float()[:, None]


@torch.compile(backend="slang", fullgraph=True, options={"target": flags.target})
def loss() -> Tensor:
    return F.binary_cross_entropy_with_logits(model(points), labels)


common.fit(loss, model.parameters(), rate=0.02, steps=300)
pixels = common.grid(192)
picture = torch.tensor([0.2, 0.4, 0.8]).lerp(torch.tensor([0.9, 0.6, 0.2]), model(pixels).sigmoid())
near_a_point = torch.cdist(pixels, points[None]).amin(-1, keepdim=True) < 0.012
common.save(flags.picture, picture * ~near_a_point)
