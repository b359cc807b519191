"""Models through `si.export`, and then through both runners."""

import copy
import dataclasses
import json
import os
import re
import shutil
from pathlib import Path

import exports
import pytest
import torch
import torch.nn.functional as F
from described import saved
from exports import PORTABLE, once, plan_of, replanned, run, sanitized_runner
from support import ROOT, absent, assert_same, counting, present
from torch import nn
from torch.export import Dim

import slang_inductor as si
from conformance.drivers import gpus
from slang_inductor.exporting import families, weights
from slang_inductor.runtime.vulkan import physical


@pytest.fixture(autouse=True)
def _without_gradients():
    present("vulkan")
    with torch.no_grad():
        yield


class Decoder(nn.Module):
    """With a cache, 4-bit weights, and a result that is an input."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(20, 64)
        self.register_buffer("codes", torch.randint(256, (64, 32), dtype=torch.uint8))
        self.register_buffer("cache", torch.zeros(16, 64))
        self.register_buffer("filled", torch.tensor(0))

    def forward(self, tokens):
        length = tokens.size(0)
        weight = (torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1) - 8.0) / 32
        x = F.linear(self.embedding(tokens), weight)
        places = self.filled + torch.arange(length)
        self.cache.index_copy_(0, places, x)
        self.filled += length
        return {"last": (self.cache * x[-1]).sum(1) / length**0.5, "tokens": tokens}


def export_decoder(folder):
    length = ({0: Dim("length", max=4)},)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(physical, "listed", None)  # No device may be asked for.
        patch.setattr(weights, "_LARGEST_BUFFER", 6000)
        si.export(Decoder(), (torch.arange(3),), folder, length, PORTABLE)


PIECES = [*(torch.arange(16) * 7 % 20).split([3, 1, 4, 2, 4, 2])]


def test_a_decoder_keeps_its_cache_at_every_length(tmp_path):
    folder, eager = once("decoder", export_decoder), Decoder()
    expected = [*map(eager, PIECES), Decoder()(PIECES[1])]
    loaded = si.load_exported(folder)
    results = [*map(loaded, PIECES)]
    with pytest.raises(IndexError, match="size 16"):
        loaded(PIECES[1])
    loaded.reset()
    assert_same([*results, loaded(PIECES[1])], expected)

    calls = [*(("--sizes", len(x), x) for x in PIECES), ("--reset", "--sizes", 1, PIECES[1])]
    expected = [[*each.values()] for each in expected]
    assert_same(exports.from_c(folder, tmp_path, calls, expected), expected)

    [family] = plan_of(folder)["families"]
    assert {*family["needs"]} == {
        *("bufferDeviceAddress", "shaderInt64", "shaderSignedZeroInfNanPreserveFloat32")
    }
    assert family["threads"] <= 256 and family["shared_bytes"] <= 32768
    sizes = sorted(each.stat().st_size // 1024 for each in folder.glob("*.safetensors"))
    assert sizes == [2, 5]  # The codes are still packed, and the empty cache is not stored.


def test_the_dispatches_of_a_stage_may_run_in_any_order(tmp_path):
    """Lavapipe runs them in order, which would hide a barrier that is missing."""

    def turned(stage):
        launches = []
        for each in stage:
            launches[:0] = [] if each["waits"] else [[]]
            launches[0].append(each)
        return [each for launch in launches for each in launch]

    def last_of(join):
        def change(plan):
            plan["families"][0]["run"] = [*map(turned, join(plan["families"][0]["run"]))]

        model = si.load_exported(replanned(once("decoder", export_decoder), tmp_path, change))
        return model(PIECES[0])["last"]

    expected = Decoder()(PIECES[0])["last"]
    assert_same(last_of(lambda stages: stages), expected)
    assert not torch.allclose(last_of(lambda stages: [sum(stages, [])]), expected)  # noqa: RUF017


def test_edited_slang_is_refused_and_absent_slang_is_not(tmp_path):
    folder = shutil.copytree(once("decoder", export_decoder), tmp_path / "model")
    source = min(folder.glob("slang/*.slang"))
    assert '[shader("compute")]' in source.read_text() and (folder / "slang/library").is_dir()
    source.write_text(source.read_text() + "// Faster.\n")
    with pytest.raises(si.SlangError, match=f"{source.name} is truncated or edited"):
        si.load_exported(folder)
    assert "truncated or edited" in run(sanitized_runner(), folder, succeeds=False)
    shutil.rmtree(folder / "slang")
    assert si.load_exported(folder)(PIECES[0])["tokens"].equal(PIECES[0])


def test_users_slang_of_each_kind(tmp_path):
    slang = si.load_source(
        """
        float2 turn(float2 v) { return float2(-v.y, v.x); }
        float lookUp(TensorView<float> table, int at) { return table[at]; }
        [AutoPyBindCUDA] [CUDAKernel] void scale(TensorView<float> x, float by, TensorView<float> y)
        {
            let i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
            if (i < x.size(0)) y[i] = x[i] * by + x.size(0);
        }
        """,
        target="vulkan",
    )

    def model(points, at):
        column = slang.turn(points)[:, 1]
        scaled = column.new_empty(column.shape)
        grid = (column.size(0) + 31) // 32, 1, 1
        slang.scale(x=column, by=3.0, y=scaled).launchRaw(blockSize=(32, 1, 1), gridSize=grid)
        return slang.lookUp(scaled, at)

    def example(n):
        return torch.randn(n, 2), torch.randint(n, (n, 3), dtype=torch.int32)

    rows = {0: Dim("rows", min=2, max=99)}
    si.export(model, example(9), tmp_path / "model", (rows, rows), PORTABLE)
    loaded, calls = si.load_exported(tmp_path / "model"), [*map(example, (9, 2, 70))]
    expected = [[(points[:, 0] * 3 + len(points))[at]] for points, at in calls]
    assert_same([[loaded(*each)] for each in calls], expected)
    calls = [("--sizes", len(each[0]), *each) for each in calls]
    assert_same(exports.from_c(tmp_path / "model", tmp_path, calls, expected), expected)
    assert any("lookUp" in x.read_text() for x in tmp_path.glob("model/slang/library/*.slang"))


NAME = 'a "b" \\ */ %s\n\x01é'


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.randn(2, 3).t())
        self.register_buffer("tied", self.first)
        self.register_buffer("unused", torch.randn(9999))
        self.register_buffer("calls", torch.tensor(3))

    def forward(self, pair, flag, *, step):
        self.calls += 1
        torch._assert_async(pair[0][0] >= 0, NAME)
        pair[1].add_(pair[0][::2, None, None] * self.first * self.tied * self.calls * step)
        return {NAME: [pair[1].permute(2, 1, 0), None, pair[0].size(0)], "flag": flag}


def test_a_functional_program_with_odd_arguments_and_names(tmp_path):
    eager, half = Odd(), Dim("half", min=2, max=5)
    shapes = {"pair": ({0: 2 * half}, {0: half}), "flag": None, "step": None}
    args = (torch.rand(6), torch.randn(3, 3, 2)), True
    program = torch.export.export(eager, args, {"step": 0.5}, dynamic_shapes=shapes)
    si.export(program.run_decompositions({}), (), tmp_path, options=PORTABLE)
    loaded = si.load_exported(tmp_path)
    for n in (3, 5):
        pair = torch.rand(2 * n), torch.randn(2, 3, n).permute(2, 1, 0)
        given = copy.deepcopy(pair)
        assert_same((loaded(given, True, step=0.5), given), (eager(pair, True, step=0.5), pair))
    for arguments, step, message in [
        ((pair, True), 0.25, "exported for 0.5 where it got 0.25"),
        (((pair[0][:7], pair[1]), True), 0.5, r"is 7, .* for 4 to 10, in steps of 2"),
        (((pair[0][:8], pair[1]), True), 0.5, r"must have shape \(4, 3, 2\)"),
        (((-pair[0], pair[1]), True), 0.5, re.escape(NAME)),
    ]:
        with pytest.raises(si.SlangError, match=message):
            loaded(*arguments, step=step)
    assert f"result[{NAME!r}][0]: 72 bytes" in run(sanitized_runner(), tmp_path)
    assert (tmp_path / "weights.safetensors").stat().st_size < 500


def test_a_saved_program_keeps_to_the_sizes_that_it_was_traced_for(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.size(0) % 3 == 0 else x - 1

    program = torch.export.export(Branching(), (torch.ones(6),), dynamic_shapes=({0: Dim.AUTO},))
    torch.export.save(program, tmp_path / "saved.pt2")
    si.export(torch.export.load(tmp_path / "saved.pt2"), (), tmp_path, options=PORTABLE)
    loaded, message = si.load_exported(tmp_path), "it was traced for Eq(Mod(x.shape[0], 3), 0)"
    assert loaded(torch.ones(30_000)).eq(2).all()
    with pytest.raises(si.SlangError, match=re.escape(message)):
        loaded(torch.ones(7))
    assert message in run(sanitized_runner(), tmp_path, "--sizes", 7, succeeds=False)


def test_windows_over_padded_sizes_whose_symbols_torch_names_alike(tmp_path):
    class Windows(nn.Module):
        def forward(self, *a):  # This name hashes as one of the exporter's own does.
            x = F.pad(a[0], (0, -a[0].size(1) % 4, 0, -a[0].size(0) % 4))
            windows = x.view(x.size(0) // 4, 4, x.size(1) // 4, 4).transpose(1, 2)
            return windows.reshape(-1, 16).softmax(1)

    shapes = dict.fromkeys((0, 1), Dim.DYNAMIC(min=2, max=40))
    si.export(Windows(), (torch.randn(9, 14),), tmp_path, ((shapes,),), PORTABLE)
    for x in torch.randn(6, 37), torch.randn(40, 7):
        assert_same(si.load_exported(tmp_path)(x), Windows()(x))


def test_examples_that_are_one_tensor_and_strided_stand_for_any(tmp_path):
    def model(a, b):
        return a.t().contiguous().view(-1) - b.flatten()

    x, y = torch.randn(2, 3, 3).mT
    si.export(model, (x, x), tmp_path, options=PORTABLE)
    assert_same(si.load_exported(tmp_path)(x, y), model(x, y))


def export_product(folder):
    torch.manual_seed(0)
    si.export(nn.Linear(64, 64).half(), (torch.randn(64, 64).half(),), folder)


@pytest.mark.parametrize("gpu", gpus.GPUS)
def test_amds_and_intels_drivers_get_their_family_and_build_it(gpu, tmp_path):
    if problem := gpus.problem():
        absent("shims", problem)
    folder, device = once("product", export_product), saved(gpu)
    name = ("amd" if "AMD" in device.name else "intel") + ("-matrices" if device.fragments else "")
    [family] = (each.description for each in families.ALL if each.name == name)
    assert family.subgroup_size == device.subgroup_size and family.fragments == device.fragments
    assert {*family.faults} >= {*device.faults, *gpus.GPUS[gpu].probed_faults}
    # A shim must be the first library, and so must a sanitizer.
    sources = *folder.glob("*.c"), "-lvulkan", "-lm"
    runner = once("plain", lambda path: exports.compile_c(*sources, "-o", path))
    assert runner.stat().st_size < 200_000
    for flags, wanted in (((), name), (("--family", "portable"), "portable")):
        output = run(runner, folder, *flags, **gpus.environment(gpu))
        assert f"{wanted} kernels on {device.name}" in output


def test_nvidias_family_is_the_device_that_was_measured():
    ours = dataclasses.replace(families.ALL[0].description, owns_memory=True)
    assert ours == dataclasses.replace(saved("h100"), name="nvidia-matrices")


def test_a_family_with_subgroups_and_matrices_runs_where_it_fits(tmp_path, monkeypatch):
    here = present("vulkan").runtime
    device = dataclasses.replace(here.description, name="here", owns_memory=False)
    device = dataclasses.replace(device, preserves_denormals=())
    own = families.Family(device, here.hardware.identity.vendor)
    monkeypatch.setattr(families, "ALL", (*families.ALL[-3:-1], own))
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Softmax(1)).half(), torch.randn(64, 64).half()
    si.export(model, (x,), tmp_path / "model", options={"families": ["here"]})
    [family] = plan_of(tmp_path / "model")["families"]
    assert family["subgroup"] == device.subgroup_size and family["matrices"]
    assert_same(si.load_exported(tmp_path / "model")(x), model(x))
    assert_same(exports.from_c(tmp_path / "model", tmp_path, [[x]], [[model(x)]]), [[model(x)]])


def test_a_tuning_record_applies_to_its_devices_family(tmp_path, monkeypatch):
    document = json.loads((ROOT / "tests/data/tuning-1.json").read_text())
    document["records"][0]["compiler"] = present("vulkan").runtime.toolchain.version
    (tmp_path / "tuning.json").write_text(json.dumps(document))
    monkeypatch.setenv("SLANG_INDUCTOR_TUNING_FILE", str(tmp_path / "tuning.json"))
    x = torch.randn(40, 512)
    options = {"families": ["portable", "amd"]}
    si.export(lambda x: (x * 2).sum(1), (x,), tmp_path / "model", options=options)
    # Only that record's schedule splits the rows, and lavapipe made it.
    dispatches = {x["name"]: len(x["run"][0]) for x in plan_of(tmp_path / "model")["families"]}
    assert dispatches == {"amd": 1, "portable": 2}
    with counting() as counted:
        assert_same(si.load_exported(tmp_path / "model")(x), (x * 2).sum(1))
    assert counted["launches"] == 2


@torch.library.custom_op("exporting::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


def unexportable(x):
    y = torch.linalg.eigvalsh(x)
    if y.sum() > 0:
        y = y + 1
    y = opaque(y)
    return y + x[x > 0].sum()


def test_all_refusals_come_at_once_with_their_lines(tmp_path):
    with pytest.raises(si.SlangError) as caught:
        si.export(unexportable, (torch.eye(3),), tmp_path / "new/model")
    for why, line in [
        ("eigh.* has no kernel", "y = torch.linalg.eigvalsh"),
        ("Python reads a tensor's value", "if y.sum"),
        ("opaque.* has no kernel", "y = opaque"),
        ("its shape depends on data", "return y"),
    ]:
        assert re.search(rf"{why}.*\n +{re.escape(__file__)}:\d+: {line}", str(caught.value))
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (lambda x: x * x.numpy().sum(), {}, r"Python reads .*\n.*test_exporting.py:\d+"),
        (lambda x: {x}, {}, "torch.export cannot trace this"),
        (lambda x: x.view(4), {"dynamic_shapes": ({0: Dim("n")},)}, "constant|specialized"),
        (torch.neg, {"options": {"families": ["arm"]}}, "some of 'nvidia', 'amd', 'intel'"),
        (torch.neg, {"options": {"familys": ["amd"]}}, "Did you mean 'families'"),
        (torch.neg, {"options": {"target": "cuda"}}, "does not take target='cuda'"),
    ],
)
def test_other_bad_input(model, keywords, message, tmp_path):
    with pytest.raises(si.SlangError, match=message):
        si.export(model, (torch.ones(4),), tmp_path, **keywords)


def test_a_folder_is_replaced_whole_and_the_users_files_stay(tmp_path, monkeypatch):
    def contents():
        return {each: each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()}

    def export(function):
        si.export(function, (torch.ones(4),), tmp_path, options=PORTABLE)

    export(lambda x: x + 1)
    for own in ("notes.txt", "kernels/own.spv"):
        (tmp_path / own).write_text("Mine")
    before, moves = contents(), iter(range(10**6))

    def replace(source, target):
        if next(moves) == len(before) + 5:
            raise OSError("The disk is full")
        os.replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Path, "replace", replace)
        export(lambda x: x * 3)
    assert contents() == before

    export(lambda x: x * 3)
    assert si.load_exported(tmp_path)(torch.ones(4)).tolist() == [3] * 4
    assert sorted(x.name[:3] for x in (tmp_path / "kernels").iterdir()) == ["mul", "own"]
    (tmp_path / "main.c").write_text("Mine")
    before = contents()
    with pytest.raises(
        si.SlangError, match=r"has main\.c, which no export wrote or which was edited"
    ):
        export(lambda x: x * 5)
    assert contents() == before and before[tmp_path / "notes.txt"] == b"Mine"


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["resnet18", "minilm", "distilgpt2"])
def test_published_weights_from_c(name, tmp_path):
    from bench import export, export_models

    runs = export.prepare(export_models.MODELS[name](True), tmp_path)
    run(sanitized_runner(), tmp_path / "model", *(word for each in runs for word in each))
    assert export.worst_error(tmp_path) < 1e-5
