"""A seeded slice of the op database and of the fuzzer, and the tools that judge runs."""

import dataclasses
import importlib
import json
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, present, run_python


@pytest.fixture(autouse=True)
def _in_the_checkout(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def conformance(target, log, *flags, **how):
    where = f"--target={target.name}", f"--device={target.device}", f"--log={log}"
    return run_python("-m", "conformance", *flags, *where, **how)


def outcomes(log):
    verdicts = importlib.import_module("conformance.journal").read(log)
    return [verdict.outcome for verdict in verdicts.values()]


@pytest.mark.dealt
@pytest.mark.parametrize(
    "flags", [["ops", "--samples=1", "--slice=16"], ["fuzz", "--programs=8"]], ids=["ops", "fuzz"]
)
def test_a_slice(target, tmp_path, flags):
    conformance(target, tmp_path / "log", *flags)
    found = outcomes(tmp_path / "log")
    assert set(found) <= {"kernel", "fallback", "skipped"} and found.count("kernel") >= 5


@pytest.mark.dealt
def test_a_slice_with_symbolic_sizes_and_other_strides(target, tmp_path):
    conformance(target, tmp_path / "log", "ops", "--dynamic", "--samples=1", "--slice=6")
    found = outcomes(tmp_path / "log")
    assert set(found) <= {"kernel", "fallback", "skipped"} and found.count("kernel") >= 2


def test_a_slice_of_eager_ops_on_the_slang_device(tmp_path):
    conformance(present("vulkan"), tmp_path / "log", "eager", "--samples=1", "--slice=20")
    found = outcomes(tmp_path / "log")
    assert set(found) <= {"kernel", "fallback", "skipped"} and found.count("kernel") >= 7


@pytest.mark.swept
def test_a_family_has_a_case_for_each_sample(cpu, tmp_path):
    conformance(cpu, tmp_path / "log", "ops", "--families", "addmm", "--filter=addr int64")
    assert outcomes(tmp_path / "log") == ["kernel"] * 4


def test_a_listed_exception_excuses_only_rounding():
    reason = importlib.import_module("conformance.exceptions").reason
    expected = torch.tensor([-1e9, 1.0, 2.0])
    case = "logcumsumexp", torch.float32
    assert reason(*case, [expected * 1.0001], [expected])
    assert not reason(*case, [expected + 0.1], [expected])
    assert not reason(*case, [expected, 1], [expected, 2])


@pytest.mark.swept
def test_a_run_survives_a_crash_and_resumes(cpu, tmp_path):
    log = tmp_path / "log"
    conformance(cpu, log, "fuzz", "--programs=2", "--shard=1/2", "--timeout=0.01", succeeds=False)
    assert "1 crashed" in conformance(cpu, log, "fuzz", "--programs=2", succeeds=False)
    assert outcomes(log) == ["crashed", "kernel"]


def test_only_a_masked_nan_excuses_fused_attention(monkeypatch):
    fuzz = importlib.import_module("conformance.fuzz")
    settings = SimpleNamespace(target=present("vulkan").name, device="cpu")
    program = fuzz.draw("program 0.4179")
    assert fuzz._try(program, settings).outcome == "excepted"

    # Zeros for a row that is wholly masked are wrong, although they too replace a NaN.
    statements = [(x, y.replace(") @ v", ").nan_to_num() @ v")) for x, y in program.statements]
    faulty = dataclasses.replace(program, statements=statements).function()
    monkeypatch.setattr(torch, "compile", lambda *_, **__: faulty)
    assert fuzz._try(program, settings).outcome == "wrong"


def test_a_failing_program_shrinks():
    fuzz = importlib.import_module("conformance.fuzz")
    programs = (fuzz.draw(str(seed)) for seed in range(50))
    program = next(p for p in programs if "amax" in p.source and len(p.statements) > 5)
    small = fuzz.shrink(program, lambda each: "amax" in each.source)
    assert [len(small.statements), len(small.results), len(small.calls)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("later", "worse"),
    [
        ({"speed_vs_inductor": 1.18}, False),
        ({"speed_vs_inductor": 1.1}, True),
        ({"speed_vs_inductor": 1.1, "spread": 0.2}, False),
        ({"failure": "wrong result"}, True),
    ],
)
def test_two_benchmark_runs_are_compared(tmp_path, monkeypatch, later, worse):
    settings = {"suite": "kernels", "device": "cuda", "mode": "default", "small": False}
    paths = [tmp_path / "before.json", tmp_path / "after.json"]
    for path, figures in zip(paths, [{"speed_vs_inductor": 1.2}, later], strict=True):
        cases = {"softmax": {"inductor": {"spread": 0.01}, "slang": figures}}
        path.write_text(json.dumps({"format_version": 1, "settings": settings, "cases": cases}))
    monkeypatch.setattr("sys.argv", ["compare", *map(str, paths)])
    assert importlib.import_module("bench.compare").main() == worse


def test_the_benchmarks_can_read_vulkans_clock(vulkan):
    timing = importlib.import_module("bench.harness.timing")
    compiled, x = vulkan.compile(torch.cos), torch.ones(9, device=vulkan.device)
    compiled(x)
    [figures] = timing.vulkan_time([lambda: compiled(x)], 3, vulkan.device)
    assert figures["seconds"] > 0
