"""Each is a module with random weights, whose call gives a loss or, for inference, a result."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Workload(NamedTuple):
    model: nn.Module
    inputs: tuple[Tensor, ...]
    trains: bool = True


class _Around(nn.Module):
    """`call` takes the inner module, and then the inputs."""

    def __init__(self, inner: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.inner, self._call = inner, call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._call(self.inner, *inputs)


def _composite(density: Tensor, colour: Tensor) -> Tensor:
    """Along each ray, a sample counts by its opacity and the light that reaches it."""
    opacity = 1 - torch.exp(-F.softplus(density) * 2 / density.size(1))
    clear = F.pad(1 - opacity[:, :-1] + 1e-10, (1, 0), value=1.0).cumprod(1)
    return ((opacity * clear)[..., None] * colour.sigmoid()).sum(1)


class _RadianceField(nn.Module):
    def __init__(self, side: int, steps: int) -> None:
        super().__init__()
        self.planes, self._steps = nn.Parameter(torch.randn(3, 32, side, side) / 4), steps
        self.network = nn.Sequential(
            nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)
        )

    def forward(self, starts: Tensor, ends: Tensor, pixels: Tensor) -> Tensor:
        along = torch.linspace(0, 1, self._steps, device=starts.device)[:, None]
        x, y, z = torch.lerp(starts[:, None], ends[:, None], along).unbind(-1)
        grid = torch.stack([torch.stack(pair, -1) for pair in ((x, y), (x, z), (y, z))])
        features = F.grid_sample(self.planes, grid, align_corners=True).sum(0)
        samples = self.network(features.permute(1, 2, 0))
        return F.mse_loss(_composite(samples[..., 0], samples[..., 1:]), pixels)


def radiance_field(small: bool) -> Workload:
    rays, side, steps = (16, 8, 16) if small else (16384, 256, 128)
    starts, ends = torch.rand(2, rays, 3) * 2 - 1
    return Workload(
        _RadianceField(side, steps), (starts.clone(), ends.clone(), torch.rand(rays, 3))
    )


def neural_image(small: bool) -> Workload:
    """A network with three hidden layers of 64 learns colours from the waves of their places."""

    def loss(network: nn.Module, places: Tensor, colours: Tensor) -> Tensor:
        steps = torch.arange(16, device=places.device)
        angles = places[..., None] * math.pi * (steps // 2).exp2() + steps % 2 * math.pi / 2
        return F.mse_loss(network(angles.sin().flatten(1).bfloat16()).float(), colours)

    hidden = [layer for width in (32, 64, 64) for layer in (nn.Linear(width, 64), nn.ReLU())]
    network = nn.Sequential(*hidden, nn.Linear(64, 3), nn.Sigmoid()).bfloat16()
    points = 1024 if small else 2**20
    return Workload(_Around(network, loss), (torch.rand(points, 2), torch.rand(points, 3)))


def volume_rendering(small: bool) -> Workload:
    rays = 8 if small else 16384
    samples = nn.ParameterList([torch.randn(rays, 128), torch.randn(rays, 128, 3)])
    model = _Around(samples, lambda given, pixels: F.mse_loss(_composite(*given), pixels))
    return Workload(model, (torch.rand(rays, 3),))


def bilinear_upsampling(small: bool) -> Workload:
    def loss(images: Any, wanted: Tensor) -> Tensor:
        return F.mse_loss(F.interpolate(images[0], scale_factor=2, mode="bilinear"), wanted)

    batch, side = (2, 8) if small else (16, 128)
    model = _Around(nn.ParameterList([torch.randn(batch, 64, side, side)]), loss)
    return Workload(model, (torch.randn(batch, 64, 2 * side, 2 * side),))


def embedding_bags(small: bool) -> Workload:
    """Seven tables of very different sizes. A bag has from none to 40 entries."""

    def loss(parts: Any, clicks: Tensor, *features: Tensor) -> Tensor:
        *tables, head = parts
        pairs = zip(tables, features[::2], features[1::2], strict=True)
        pooled = torch.cat([table(indices, offsets) for table, indices, offsets in pairs], 1)
        return F.binary_cross_entropy_with_logits(head(pooled)[:, 0], clicks)

    batch, counts = (8, [30] * 7) if small else (8192, [10**n for n in (6, 5, 5, 5, 4, 4, 3)])
    features = []
    for rows in counts:
        lengths = torch.randint(41, (batch,))
        features += [torch.randint(rows, (int(lengths.sum()),)), lengths.cumsum(0) - lengths]
    head = nn.Sequential(nn.Linear(7 * 64, 256), nn.ReLU(), nn.Linear(256, 1))
    parts = nn.ModuleList([*(nn.EmbeddingBag(rows, 64, mode="sum") for rows in counts), head])
    return Workload(_Around(parts, loss), (torch.rand(batch).round(), *features))


def _classifier(name: str, small: bool, side: int = 224, **sizes: Any) -> Workload:
    import timm

    def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(images).float(), labels)

    batch, layout = 2 if small else 64, torch.channels_last
    model = timm.create_model(name, **sizes).to(torch.bfloat16, memory_format=layout)
    images = torch.randn(batch, 3, side, side).to(torch.bfloat16, memory_format=layout)
    return Workload(_Around(model, loss), (images, torch.randint(1000, (batch,))))


def convnext(small: bool) -> Workload:
    # At timm's own scale of 1e-6 for each branch, its gradients would go unchecked.
    sizes = {"side": 64, "depths": (1, 1, 1, 1), "dims": (8, 16, 16, 32)} if small else {}
    return _classifier("convnext_tiny", small, ls_init_value=0.1, **sizes)


def efficientnet(small: bool) -> Workload:
    return _classifier(
        "test_efficientnet" if small else "efficientnet_b0", small, 64 if small else 224
    )


def swin(small: bool) -> Workload:
    sizes = {"side": 56, "img_size": 56, "depths": (2, 1), "num_heads": (3, 6)} if small else {}
    return _classifier("swin_tiny_patch4_window7_224", small, drop_path_rate=0.0, **sizes)


def t5(small: bool) -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    def loss(model: nn.Module, source: Tensor, target: Tensor) -> Tensor:
        logits = model(source, decoder_input_ids=target).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), target.roll(-1, 1).flatten())

    sizes = {"num_layers": 1, "d_model": 64, "d_ff": 64, "vocab_size": 99} if small else {}
    config = T5Config(dropout_rate=0.0, use_cache=False, **sizes)
    tokens = (torch.randint(config.vocab_size, (2, 16) if small else (16, 512)) for _ in range(2))
    return Workload(_Around(T5ForConditionalGeneration(config).bfloat16(), loss), (*tokens,))


def whisper(small: bool) -> Workload:
    """From 16 kHz samples, through the log-mel spectrogram, to the logits of a transcript."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    def logits(model: nn.Module, sound: Tensor, mel_bank: Tensor, tokens: Tensor) -> Tensor:
        window = torch.hann_window(400, device=sound.device)
        power = torch.stft(sound, 400, 160, window=window, return_complex=True)[..., :-1].abs() ** 2
        levels = (mel_bank @ power).clamp(min=1e-10).log10()
        levels = (levels.maximum(levels.amax((1, 2), True) - 8) + 4) / 4
        return model(levels.bfloat16(), decoder_input_ids=tokens).logits

    sizes = {"encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 16} if small else {}
    config, batch = WhisperConfig(use_cache=False, **sizes), 1 if small else 16
    sound = torch.randn(batch, 320 * config.max_source_positions)
    inputs = sound, torch.rand(80, 201) ** 16, torch.randint(config.vocab_size, (batch, 32))
    model = WhisperForConditionalGeneration(config).bfloat16()
    return Workload(_Around(model, logits), inputs, trains=False)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        layers = [
            layer
            for width in (inputs, outputs)
            for layer in (nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, 1, 1))
        ]
        self.branch = nn.Sequential(*layers)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.branch(x)


class _OneHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width)
        self.before, self.after = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.before(self.norm(x).flatten(2).mT)[:, None]
        attended = F.scaled_dot_product_attention(*pixels.chunk(3, -1))[:, 0]
        return x + self.after(attended).mT.reshape(x.shape)


def vae_decoder(small: bool) -> Workload:
    """With the widths and depths of Stable Diffusion's, to 512 by 512 pixels."""
    widths, depth, side = ([512, 32], 1, 4) if small else ([512, 512, 256, 128], 3, 64)
    layers = [nn.Conv2d(4, 512, 3, 1, 1), _Residual(512, 512), _OneHead(512), _Residual(512, 512)]
    for level, (before, width) in enumerate(zip([512, *widths], widths, strict=False)):
        if level:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(before, before, 3, 1, 1)]
        layers += [_Residual(width if n else before, width) for n in range(depth)]
    layers += [nn.GroupNorm(32, widths[-1]), nn.SiLU(), nn.Conv2d(widths[-1], 3, 3, 1, 1)]
    latents = torch.randn(1 if small else 4, 4, side, side, dtype=torch.bfloat16)
    return Workload(nn.Sequential(*layers).bfloat16(), (latents,), trains=False)


WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    build.__name__: build
    for build in (
        radiance_field,
        neural_image,
        volume_rendering,
        bilinear_upsampling,
        embedding_bags,
        convnext,
        efficientnet,
        swin,
        t5,
        whisper,
        vae_decoder,
    )
}
