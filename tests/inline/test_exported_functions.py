"""What `export_function` writes computes what the model does, derivatives included."""

import json
import re
import runpy
import sys
import textwrap

import numpy
import pytest
import torch
import torch.nn.functional as F
from exported import check, slangpys_device, with_derivatives
from exports import compile_c
from PIL import Image
from small_models import MODELS, activations, mathematics
from support import ROOT, VALIDATION_LOG, assert_same, present
from torch import nn

import slang_inductor as si
from slang_inductor.toolchain import slang, validation


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.slang"


@pytest.mark.parametrize("name", MODELS)
def test_values_and_derivatives(name, path, capfd):
    make, size = MODELS[name]
    text = check(make(), torch.rand(40, size) * 2 - 1, path)
    assert ("int64_t[" in text) == (name == "wide_hash")
    assert "warning" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("function", [activations, mathematics])
def test_at_kinks_and_far_out(function, path):
    x = torch.tensor([0.0, 1, -1, 3, -3, 6, 0.5, -0.5, 2.5, 1e-3, 100, -100])
    check(function, torch.cat([x, torch.randn(30) * 3])[:, None], path)


def test_weights_as_constants(path):
    class Small(nn.Module):
        def __init__(self):
            super().__init__()
            self.grid, self.head = nn.Parameter(torch.randn(1, 2, 2, 3)), nn.Linear(2, 3)

        def forward(self, uv):
            features = F.grid_sample(self.grid, uv[None, None], align_corners=True)
            return self.head(features[0, :, 0].T).relu()

    text = check(
        torch.compile(Small(), backend="slang"), torch.rand(9, 2) * 2 - 1, path, "constants"
    )
    assert [*path.parent.iterdir()] == [path] and "import" not in text
    assert textwrap.indent(textwrap.dedent(READABLE), "    ") in text


READABLE = """
    // head: Linear(in_features=2, out_features=3, bias=True)
    let head = dense<2, 3>(features, head_weight, head_bias);

    // return self.head(features[0, :, 0].T).relu()
    let result = relu(head);
    return result;
"""


def test_the_layout_lets_an_engine_pack_other_weights(path):
    model, x = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(5, 2)
    si.export_function(model, (x[0],), path, weights="buffer")
    layout = json.loads(path.with_suffix(".json").read_text())
    packed = torch.zeros(layout["count"])
    for entry in layout["tensors"]:
        tensor = model.state_dict()[entry["tensor"]].normal_()
        assert entry["shape"] == [*tensor.shape]
        packed[entry["offset"] :][: tensor.numel()] = tensor.flatten()
    path.with_suffix(".bin").write_bytes(packed.numpy().tobytes())
    assert_same(with_derivatives(path, x, x, x[:, :1])[1], model(x).detach())


SHADING = """
module shading;
import library;
uniform float unrelated;
#define HALF 0.5

public struct Light : IDifferentiable
{
    public float3 direction;
    public float gains[2];
    [Differentiable] public float gain(float t) { return lerp(gains[0], gains[1], t); }
}

// It keeps its comment.
[Differentiable]
public float3 shade(Light light, float3x3 turn, float3 normal, int count, out float cosine)
{
    cosine = dot(normal, light.direction);
    var colour = mul(turn, normal);
    if (cosine > 0) colour.x = relu(light.gain(HALF)) * count * SCALE;
    return colour;
}

float unused() { return unrelated; }
"""


def test_the_models_own_slang(path):
    (path.parent / "library.slang").write_text(
        "[Differentiable] float relu(float x) { return exp(x); }"
    )
    (path.parent / "shading.slang").write_text(SHADING)
    shading = si.load(path.parent / "shading.slang", defines={"SCALE": 3}, target="vulkan")
    other = present("vulkan").load(
        "[Differentiable] float shade(float x, float y = 2) { return sin(x * y); }"
    )

    def model(x):
        light = {"direction": x[:, None, :3], "gains": x[:, None, 3:]}
        normals = torch.stack([x[:, 2:], other.shade(x[:, :3].relu())], 1)
        colours, cosines = shading.shade(light, torch.arange(9.0).view(3, 3), normals, 2)
        return torch.cat([colours.flatten(1), cosines], 1)

    text = check(model, torch.randn(20, 5), path)
    assert "// It keeps its comment." in text and "#undef HALF" in text
    assert not re.search("import|unrelated|unused|si_", text.partition("\n")[2])


def test_slangpy_calls_it_by_name(path):
    import slangpy

    model, x = nn.Sequential(nn.Linear(2, 4), nn.SiLU(), nn.Linear(4, 3)), torch.randn(2)
    si.export_function(model, x, path, name="colour")
    module = slangpy.Module.load_from_file(slangpys_device(), str(path))
    assert_same(torch.tensor(module.colour(x.tolist())), model(x).detach())


STAGES = {
    "vertex": "float4 main(float2 p : POSITION) : SV_Position { return f(p); }",
    "fragment": "float4 main(float2 p : TEXCOORD) : SV_Target { return f(p); }",
    "compute": "[numthreads(1, 1, 1)] void main(uint2 p : SV_DispatchThreadID) { o[0] = f(p); }",
    "geometry": """[maxvertexcount(1)] void main(point V v[1], inout PointStream<V> s)
        { s.Append({ f(v[0].p.xy) }); }""",
    "hull": """[domain("isoline")] [partitioning("integer")] [outputtopology("line")]
        [outputcontrolpoints(1)] [patchconstantfunc("factors")]
        V main(InputPatch<V, 1> v) { return { f(v[0].p.xy) }; }""",
    "domain": """[domain("isoline")]
        V main(Factors t, float2 p : SV_DomainLocation, OutputPatch<V, 1> v)
        { return { f(p) }; }""",
    "mesh": """[numthreads(1, 1, 1)] [outputtopology("line")]
        void main(uint2 p : SV_GroupID, out vertices V v[1], out indices uint2 lines[1])
        { v[0] = { f(p) }; lines[0] = 0; }""",
    "raygeneration": "void main() { o[0] = f(DispatchRaysIndex().xy); }",
    "closesthit": """void main(inout Hit h, BuiltInTriangleIntersectionAttributes a)
        { h.p = f(a.barycentrics); }""",
}
AROUND_A_STAGE = """
struct V { float4 p : SV_Position; }
struct Hit { float4 p; }
struct Factors { float edges[2] : SV_TessFactor; }
Factors factors() { return { { 1, 1 } }; }
RWStructuredBuffer<float4> o;
float4 f(float2 p) { return float4(first({ p.x, p.y, 0.5 })[0], second({ p.x, p.y })[1], 0, 1); }
"""
LANGUAGES = {
    "spirv": STAGES,
    "hlsl": STAGES,
    "metal": ("vertex", "fragment", "compute"),
    "wgsl": ("vertex", "fragment", "compute"),
    "cuda": ("compute",),
}


def test_two_files_in_one_shader_of_each_stage_and_language(tmp_path, request):
    paths = tmp_path / "first.slang", tmp_path / "second.slang"
    si.export_function(MODELS["radiance"][0](), torch.rand(1, 3), paths[0], "first")
    si.export_function(MODELS["hash"][0](), torch.rand(1, 2), paths[1], "second", "buffer")
    both = "".join(each.read_text() for each in paths) + AROUND_A_STAGE
    for language, stages in LANGUAGES.items():
        for stage in stages if request.config.getoption("--sweep") else [*stages][:1]:
            code = slang.translate(
                f'{both}[shader("{stage}")] {STAGES[stage]}', ["-target", language]
            )
            assert b"second_weights" in code and b"int64" not in code
            if language == "spirv":
                validation.check(code)


def test_the_example_draws_pytorchs_picture(vulkan, tmp_path, monkeypatch, capfd, request):
    """Only a sweep compiles its training, which the other examples cover."""
    flags = ["--target=vulkan", f"--device={vulkan.device}", f"--picture={tmp_path}/picture.png"]
    monkeypatch.setattr(sys, "argv", ["neural_texture", *flags])
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.delenv(VALIDATION_LOG)  # The C program would empty it.
    compile_c("-Wall", "-Wextra", "-Werror", "-fsyntax-only", ROOT / "examples/viewer/draw.c")
    stance = "default" if request.config.getoption("--sweep") else "force_eager"
    try:
        with torch.compiler.set_stance(stance):
            runpy.run_path(str(ROOT / "examples" / "neural_texture.py"))
    finally:
        torch.set_default_device(None)
    printed = "".join(capfd.readouterr())
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 50 and "drawing on" in printed and "Validation" not in printed
    _, expected, drawn = torch.tensor(numpy.array(Image.open(tmp_path / "picture.png"))).chunk(3, 1)
    assert (drawn.int() - expected).abs().max() <= 1 and drawn.float().std() > 50
    assert float(re.search(r"within (\S+)/255", printed)[1]) <= 1
