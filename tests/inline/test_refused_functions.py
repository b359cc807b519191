"""What `export_function` refuses, and what it leaves alone."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from exported import check
from support import present
from torch import nn

import slang_inductor as si

X = torch.rand(4, 2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.slang"


@pytest.mark.quick
def test_all_refusals_come_at_once_with_their_lines(path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop = nn.Dropout()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls.add_(1)
            x = self.drop(x.sort().values)
            if x.sum() >= 0:
                x = x * x.tolist()[0][0]
            return x[x >= 0] + x.view(torch.int32).sum()

    model = Model()
    with pytest.raises(si.SlangError) as refusal:
        si.export_function(model, X, path)
    parts = str(refusal.value).split("\n- ")[1:]
    expected = [
        ("changes the model's state", "self.calls.add_(1)"),
        ("aten.sort.default: there is no Slang", "x = self.drop(x.sort().values)"),
        ("call model.eval()", "drop: Dropout(p=0.5"),
        ("depend on the sample's values", "if x.sum() >= 0:"),
        ("Tensor.tolist", "x = x * x.tolist()"),
        ("aten.index.Tensor: its shape would depend", "return x[x >= 0]"),
        ("another dtype", "return x[x >= 0]"),
    ]
    for cause, line in expected:
        assert any(cause in x and line in x and f"{__file__}:" in x for x in parts), (cause, parts)
    assert model.calls == 0 and not path.exists()


def _large_grid(x):
    return F.grid_sample(torch.ones(1, 1, 256, 256), x[None, None], align_corners=True).flatten()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "f(){} int g"}, "name is an identifier"),
        ({"name": "float3"}, "no keyword"),
        ({"weights": "texture"}, '"constants" or "buffer"'),
        ({"path": "model.json"}, "ends in .slang"),
        ({"model": "model.pt"}, "a module or a function"),
        ({"example": (X, X)}, "example is one tensor"),
        ({"example": X.long()}, "holds floats"),
        ({"example": X[:0]}, "holds floats"),
        ({"model": lambda x: (x, x)}, "must return one tensor"),
        ({"model": lambda x: x > 0}, "torch.bool"),
        ({"model": nn.BatchNorm1d(2)}, r"training mode.*model\.eval"),
        ({"model": lambda x: x - x.mean(0)}, "depends on the other samples"),
        ({"model": lambda x: x.sum(0)}, "2 values for one sample, and 2 for 4"),
        ({"model": nn.Linear(2, 5000)}, "5000 values a sample"),
        ({"model": _large_grid}, 'weights="buffer"'),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_arguments(path, changes, message):
    with pytest.raises(si.SlangError, match=message):
        si.export_function(**{"model": torch.sin, "example": X, "path": path, **changes})
    assert not [*path.parent.iterdir()]


def test_slang_that_takes_a_whole_tensor(path):
    module = present("vulkan").load(
        "float at(TensorView<float> table, float x) { return table[uint(x)]; }"
    )
    with pytest.raises(si.SlangError, match=r"takes whole tensors.*\n.*module\.at\("):
        si.export_function(lambda x: module.at(torch.ones(3), x.detach()), X, path)


@pytest.mark.parametrize("suffix", [".slang", ".bin", ".json"])
def test_files_that_are_not_ours_stay(path, suffix):
    (theirs := path.with_suffix(suffix)).write_text("mine")
    with pytest.raises(
        si.SlangError, match=re.escape(f"{theirs} is there, and no export wrote it")
    ):
        si.export_function(torch.sin, X, path, weights="buffer")
    assert [*path.parent.iterdir()] == [theirs] and theirs.read_text() == "mine"


def test_an_export_is_replaced_unless_it_fails_or_was_edited(path, monkeypatch):
    def contents():
        return {each.name: each.read_bytes() for each in path.parent.iterdir()}

    si.export_function(nn.Linear(2, 2), X, path, weights="buffer")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    first = contents()
    si.export_function(nn.Linear(2, 3), X, path, weights="buffer")
    second = contents()
    assert len(second) == 3 and all(first[name] != second[name] for name in first)

    def fill_the_disk(file, content, write=Path.write_bytes):
        if file.suffix == ".bin":
            raise OSError("No space left on device")
        write(file, content)

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        si.export_function(nn.Linear(2, 4), X, path, weights="buffer")
    assert contents() == second
    path.write_text(path.read_text().replace("dense", "layer"))
    with pytest.raises(si.SlangError, match="edited since"):
        si.export_function(torch.sin, X, path)


def test_the_models_names_stay_text(path):
    names = "in", "dense", "a\n#error */ \\", "größe", "x", "evaluate_weights", "0", "layer0", "i"
    model = nn.Sequential()
    for name in names:
        model.add_module(name, type(name, (nn.Linear,), {})(2, 2))
    model.register_forward_hook(lambda _, __, sin: sin.sin() * len("\\"))
    text = check(model, X, path)
    assert text.isascii() and not any(line.startswith("#") for line in text.splitlines())
