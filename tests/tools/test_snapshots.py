"""The pytest plugin: in a project of its own, and on our own models."""

import dataclasses
import textwrap

import pytest
import torch
from support import present, run_python
from torch import nn

from slang_inductor.codegen.printing import expressions
from slang_inductor.report.model import GraphReport
from slang_inductor.report.summary import Report
from slang_inductor.testing import comparison, snapshots, twins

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
    path.write_text("slang-inductor snapshot, format 3\n")
    assert "later release" in snapshots.compare(path, report, update=True)
    assert "format 3" in path.read_text()


def test_a_wrong_gradient_fails_and_the_model_is_untouched(cpu, monkeypatch):
    class Model(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).sin() * 1.234

    model, x = Model(4), torch.randn(8, 4)
    monkeypatch.setitem(expressions._FLOAT, "cos", expressions.Spelling("math.tanh({all})", "math"))
    _, problem = twins.run(model, [x], {}, None, None, None)
    assert "the gradient of Model." in problem
    assert model.num_batches_tracked == 0 and model.weight.grad is None


@dataclasses.dataclass
class Output:
    value: object


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def problem_with(fn, *args):
    report, problem = twins.run(fn, args, {}, None, None, None)
    assert report.kernels
    return problem


def planted(x):
    """Another result when it is compiled."""
    return x + (0.01 if torch.compiler.is_compiling() else 0)


def test_a_wrong_result_or_argument_is_found_inside_any_object(cpu):
    def into_argument(box):
        box.value = planted(box.value)

    x = torch.ones(4)
    assert problem_with(lambda x: Output([Slotted(x + 1), "text", None]), x) is None
    assert "result.value[0].value" in problem_with(lambda x: Output([Slotted(planted(x))]), x)
    assert "result.value differs" in problem_with(lambda x: Output(planted(x).numpy()), x)
    assert "result[1]" in problem_with(lambda x: (x + 1, str(torch.compiler.is_compiling())), x)
    assert "args[0].value after the call" in problem_with(into_argument, Output(x))


def test_gradients_come_through_a_dataclass_whose_snapshot_stays_the_same(cpu, monkeypatch):
    def fn(x):
        return Output(x.sin() * 4.321)

    monkeypatch.setitem(expressions._FLOAT, "cos", expressions.Spelling("math.tanh({all})", "math"))
    report, problem = twins.run(fn, [torch.randn(4, requires_grad=True)], {}, None, None, None)
    assert "the gradient of args[0]" in problem
    assert [graph.kind for graph in report.graphs] == ["forward"]


def test_what_cannot_be_compared_is_named(cpu):
    def fn(x):
        y = x + 1
        return {"later": lambda: y}

    with pytest.warns(UserWarning, match=r"result\['later'\], a function, could not be compared"):
        assert problem_with(fn, torch.ones(4)) is None


@pytest.mark.parametrize("huge", [torch.finfo(torch.float32).min, -1e9, -1e4])
def test_a_mask_hides_no_fault(cpu, huge):
    def masked(x, mask):
        return (x + mask) / 3

    x, mask = torch.randn(30, 30), torch.full((30, 30), huge).triu(-10)
    assert "result differs" in problem_with(lambda x, mask: masked(planted(x), mask), x, mask)
    assert problem_with(masked, x, mask) is None


def test_sums_that_cancel_pass_in_rows_of_any_scale():
    scales = 10.0 ** torch.arange(8)[:, None]
    a, b = torch.randn(8, 500) * scales, torch.randn(500, 400)
    b[:, 0] = torch.linalg.svd(a.double()).Vh[-1]  # Every row is orthogonal to it.
    actual, expected = a @ b, (a.double() @ b.double()).float()
    assert comparison.difference("result", actual, expected, None, None) is None
    actual[-1, 5] *= 1.01
    assert "Mismatched elements: 1 /" in comparison.difference("x", actual, expected, None, None)


def test_a_linked_snapshot_is_updated_where_it_is(tmp_path):
    link, shared = tmp_path / "link.txt", tmp_path / "shared.txt"
    shared.write_text("old")
    link.symlink_to(shared)
    snapshots.compare(link, Report([GraphReport("inference")]), update=True)
    assert link.is_symlink() and "inference graph" in shared.read_text()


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
