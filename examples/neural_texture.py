"""Fits a neural texture, and exports it as a function that a C program's fragment shader calls.

Saves the truth, PyTorch's picture and the shader's. The exported files go to a folder beside that.
It needs a C compiler and Vulkan's headers.
"""

import ctypes
import math
import subprocess
from pathlib import Path

import common
import slangpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import slang_inductor as si

flags = common.parse(__file__, __doc__)
SIZE, VIEWER = 128, Path(__file__).parent / "viewer"


class NeuralTexture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.grid = nn.Parameter(0.1 * torch.randn(1, 4, 24, 24))
        self.register_buffer("frequencies", math.pi * 2.0 ** torch.arange(2))
        self.net = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3), nn.Sigmoid())

    def forward(self, uv: Tensor) -> Tensor:
        features = F.grid_sample(self.grid, uv[None, None], align_corners=True)[0, :, 0].T
        angles = (uv[:, :, None] * self.frequencies).flatten(1)
        encoded = torch.cat([features, angles.sin(), angles.cos()], 1)
        colour: Tensor = self.net(encoded)
        return colour


def marble(uv: Tensor) -> Tensor:
    for octave in range(1, 6):
        uv = uv + 0.3 / octave * torch.sin(2 * octave * uv.flip(-1) + torch.tensor([1.0, 2.5]))
    return 0.5 + 0.45 * torch.cos(3 * uv.sum(-1, keepdim=True) + torch.tensor([0.0, 0.7, 1.6]))


centres = (torch.arange(SIZE) + 0.5) * 2 / SIZE - 1
pixels = torch.cartesian_prod(centres, centres).flip(-1)
truth, model = marble(pixels), NeuralTexture()


@torch.compile(backend="slang", fullgraph=True, options={"target": flags.target})
def loss() -> Tensor:
    return F.mse_loss(model(pixels), truth)


common.fit(loss, model.parameters(), rate=0.05, steps=120)
folder = flags.picture.with_suffix("")
si.export_function(model, pixels, folder / "marble.slang", weights="buffer")


# From here on it is an engine's build. This is `slangc`, which SlangPy ships only as a library.
def slangc(source: Path, entry: str, output: Path) -> None:
    words = source, "-I", output.parent, "-entry", entry, "-target", "spirv", "-o", output
    slang = ctypes.CDLL(str(next(Path(slangpy.__file__).parent.glob("*slang-compiler*"))))
    for function in (
        slang.spCreateSession,
        slang.spCreateCompileRequest,
        slang.spGetEntryPointCode,
    ):
        function.restype = ctypes.c_void_p
    session = ctypes.c_void_p(slang.spCreateSession(None))
    request = ctypes.c_void_p(slang.spCreateCompileRequest(session))
    listed = (ctypes.c_char_p * len(words))(*(str(each).encode() for each in words))
    if slang.spProcessCommandLineArguments(request, listed, len(words)) or slang.spCompile(request):
        slang.spGetDiagnosticOutput.restype = ctypes.c_char_p
        raise SystemExit(slang.spGetDiagnosticOutput(request).decode())
    size = ctypes.c_size_t()
    code = slang.spGetEntryPointCode(request, 0, ctypes.byref(size))
    output.write_bytes(ctypes.string_at(code, size.value))


for entry in ("cover", "shade"):
    slangc(VIEWER / "draw.slang", entry, folder / f"{entry}.spv")
subprocess.run(["cc", VIEWER / "draw.c", "-lvulkan", "-o", folder / "draw"], check=True)
command = f"./draw cover.spv shade.spv {SIZE} picture.rgba marble.bin"
subprocess.run(command.split(), cwd=folder, check=True)

rgba = torch.tensor([*(folder / "picture.rgba").read_bytes()]).view(-1, 4)
drawn, expected = rgba[:, :3] / 255, model(pixels).detach()
print(f"the shader's picture is within {(drawn - expected).abs().max() * 255:.2f}/255 of PyTorch's")
common.save(flags.picture, *(each.view(SIZE, SIZE, 3) for each in (truth, expected, drawn)))
