"""Models for `export_function`, each with the size of its sample."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Radiance(nn.Module):
    def __init__(self):
        super().__init__()
        self.planes = nn.Parameter(torch.randn(2, 2, 3, 4))
        self.register_buffer("frequencies", math.pi * 2.0 ** torch.arange(3))
        self.trunk = nn.Sequential(nn.Linear(22, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout())
        self.blocks = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(2))
        self.head = nn.Linear(8, 4)

    def forward(self, position):
        pairs = torch.stack([position[:, :2], position[:, [2, 0]]])[:, None]
        features = F.grid_sample(self.planes, pairs, align_corners=False).flatten(0, 2).T
        angles = (position[..., None] * self.frequencies).flatten(-2)
        hidden = self.trunk(torch.cat([features, angles.sin(), angles.cos()], -1))
        for block in self.blocks:
            hidden += F.silu(block(hidden.clone()))
        colour, density = self.head(hidden).split([3, 1], -1)
        return torch.cat([colour.sigmoid(), F.softplus(density)], -1)


class HashGrid(nn.Module):
    """As Instant-NGP has it. A size that is no power of two needs all 64 bits of the hash."""

    def __init__(self, size):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, 2) for _ in range(2))
        self.corners = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])

    def forward(self, uv):
        features = []
        for table, resolution in zip(self.tables, (4, 50), strict=True):
            scaled = uv[:, None] * resolution
            cells = scaled.floor().long() + self.corners
            hashes = (cells[..., 0] ^ cells[..., 1] * 2654435761) % table.num_embeddings
            shares = (1 - (scaled - cells).abs()).prod(-1, keepdim=True)
            features.append((table(hashes) * shares).sum(1))
        return torch.cat(features, -1)


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.BatchNorm1d(6), nn.RMSNorm(6), nn.GroupNorm(2, 6), nn.PReLU(6)
        self.layers = nn.ModuleList(layers)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(6, 2))
        self.projection = nn.Parameter(torch.empty(6, 2))
        for each in (*self.parameters(), *self.layers[0].buffers()):
            each.data.copy_(torch.rand(each.shape) + 0.5)

    def forward(self, x):
        results = [layer(x) for layer in self.layers]
        results += F.normalize(x), F.normalize(x, 1), x.softmax(1), x.log_softmax(1), self.normed(x)
        results += x.std(1, keepdim=True), x @ self.projection, (self.projection.T @ x.T).T
        results += torch.einsum("bi,bj->bij", x[:, :2], x[:, 3:]).flatten(1), x.cumsum(1)
        return torch.cat(
            [*results, x.cumprod(1), F.glu(x), F.cosine_similarity(x, x.flip(1))[:, None]], 1
        )


def activations(x):
    names = """relu relu6 leaky_relu elu selu celu silu mish gelu softplus softsign hardswish
        hardsigmoid hardtanh logsigmoid tanh sigmoid tanhshrink softshrink"""
    results = [getattr(F, name)(x) for name in names.split()]
    return torch.cat([*results, F.gelu(x, approximate="tanh"), F.softplus(x, 2, 5)], -1)


def mathematics(x):
    small, positive = x / 200, x.abs() + 1
    domains = {
        "sin cos tan asin acos atanh expm1 log1p sinh cosh": small,
        "log log2 log10 sqrt rsqrt asinh": positive,
        "atan erf floor ceil trunc round sign frac": x,
    }
    results = [getattr(at, name)() for names, at in domains.items() for name in names.split()]
    results += x**3, positive**-2, positive**1.5, 2**small, x % 1.7, x.fmod(1.7)
    results += x.clamp(-1, 3), x.clamp(min=0), x.maximum(-x), x.atan2(positive), small.lerp(x, 0.3)
    results += x.clamp(torch.zeros(1), torch.full([1], 3)), x.clamp_max(1)
    results += (x.detach() + 1) // (positive.detach() * 0.7), x.floor() * x
    return torch.cat([*results, 1 - -x, x - (small - x), x / (positive * positive)], -1)


class _Exp(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


def moves_and_writes(x):
    out = torch.empty(len(x), 7)
    out[:, :5] = x[:, [4, 0, 3, 1, 1]].roll(1, -1)
    out[:, 5:] = 0.5
    for row, own in zip(range(len(x)), x.unbind(), strict=True):
        out[row, 3:5] = own[2]
    out[:, 1::2].add_(x[:, :3]).mul_(3)
    out[:, [6, 0]] = x[:, :2] * 2
    out[out > 0.7] = 0.25
    with torch.no_grad():
        scale = x.norm(dim=-1, keepdim=True)
    rounded = x + (x.round() - x).detach()
    best, which = x.max(-1, keepdim=True)
    whole = (x * 5).long()
    picked = x.gather(1, (whole // 2).remainder(5)) + x.gather(1, which)
    flags = ((x > 0) & ~(whole == 2) | (x < -0.9).any(-1, keepdim=True)).float()
    rest = F.pad(x * scale, (1, 2), value=3), rounded, best, picked, flags, _Exp.apply(x)
    return torch.cat([out, *rest, whole.clamp(-2, 2).sum(-1, keepdim=True)], -1)


def grids():
    plane, volume, rows = torch.randn(1, 2, 3, 4), torch.randn(1, 1, 2, 3, 4), torch.randn(5, 3, 2)

    def sample(x):
        at, cell = x[None, None] * 2, (x.abs() * 2.9).long()
        results = [
            F.grid_sample(plane, at[..., :2], mode, padding, corners).flatten(0, 2).T
            for mode, padding, corners in (
                ("bilinear", "border", True),
                ("bilinear", "reflection", True),
                ("bilinear", "reflection", False),
                ("nearest", "zeros", False),
            )
        ]
        results += (F.grid_sample(volume, at[None], align_corners=True).flatten(0, 3).T,)
        return torch.cat([*results, rows[-cell[:, 0], cell[:, 1]], rows[1, cell[:, 2]]], -1)

    return sample


MODELS = {
    "radiance": (lambda: Radiance().eval(), 3),
    "hash": (lambda: HashGrid(16), 2),
    "wide_hash": (lambda: HashGrid(13), 2),
    "norms": (lambda: Norms().eval(), 6),
    "moves_and_writes": (lambda: moves_and_writes, 5),
    "grids": (grids, 3),
}
