"""The pytest plugin: in a project of its own, and on our own models."""

import textwrap

import pytest
import torch
from support import present, run_python
from torch import nn

from slang_inductor.codegen import expressions
from slang_inductor.report.model import GraphReport, Report
from slang_inductor.testing import snapshots, twins

PROJECT = """
    import os, pytest, torch

    def block(x):
        y = x.sin() * 2
        if os.environ.get("PLANTED"):
            y = torch.ops.aten.sort.default(y)[0]
        return y.cos() + 1

    @pytest.mark.parametrize("label", ["../a b"])
    def test_block(slang_snapshot, label):
        slang_snapshot(block, torch.randn(4, 8, requires_grad=True))
"""


def test_a_project_stores_a_snapshot_and_a_lost_fusion_fails_it(cpu, tmp_path):
    (tmp_path / "test_it.py").write_text(textwrap.dedent(PROJECT))
    command = "-m", "pytest", str(tmp_path), f"--rootdir={tmp_path}", "-c", "/dev/null"
    run_python(*command, "--slang-update")
    [stored] = (tmp_path / "slang_snapshots/test_it").iterdir()
    text = stored.read_text()
    assert "forward graph\n  1 x kernel on cpu: sin, mul, cos, add\n" in text
    output = run_python(*command, succeeds=False, PLANTED="1")
    assert "-  1 x kernel on cpu: sin, mul, cos, add" in output and "+  1 x fallback" in output
    assert stored.read_text() == text


def test_importing_the_plugin_does_not_import_torch():
    code = "import sys, slang_inductor.testing.plugin; print('torch' in sys.modules)"
    assert run_python("-c", code).strip() == "False"


def test_stored_files(tmp_path):
    path, report = tmp_path / "one.txt", Report([GraphReport("inference")])
    assert "--slang-update" in snapshots.compare(path, report, update=False) and not path.exists()
    path.write_bytes(b"\xef\xbb\xbfslang-inductor snapshot, format 1\r\ninference graph\r\n")
    assert snapshots.compare(path, report, update=False) is None
    path.write_text("slang-inductor snapshot, format 2\n")
    assert "later release" in snapshots.compare(path, report, update=True)
    assert "format 2" in path.read_text()


def test_a_wrong_gradient_fails_and_the_model_is_untouched(cpu, monkeypatch):
    class Model(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).sin() * 1.234

    model, x = Model(4), torch.randn(8, 4)
    monkeypatch.setitem(expressions._FLOAT, "cos", "math.tanh({all})")
    _, problem = twins.run(model, [x], {}, None, None, None)
    assert "the gradient of Model." in problem
    assert model.num_batches_tracked == 0 and model.weight.grad is None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return x + nn.functional.gelu(self.out(mixed.transpose(1, 2).flatten(2)))


MODELS = {
    "transformer": lambda: (Block(), torch.randn(2, 16, 32)),
    "convolution": lambda: (
        nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        torch.randn(2, 8, 6, 6),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_our_models(slang_snapshot, name):
    present("vulkan")
    if not torch.__version__.startswith("2.13"):
        pytest.skip("the snapshots are of torch 2.13's fusions")
    slang_snapshot(*MODELS[name](), options={"target": "vulkan"})
