"""The package's shape, and its commands."""

import ast
import doctest
import graphlib
import importlib
import re

import pytest
import torch
from support import ROOT, counting, present, run_python

import slang_inductor as si
from slang_inductor.commands import check

PACKAGE = ROOT / "slang_inductor"
# Each may import only from those before it.
LAYERS = """errors stats progress graph_breaks options contents plain_data ir description dtypes
    planning program codegen toolchain tuning debugging runtime exported functions lowering
    patching patches compiling warm_starts ahead_of_time exporting inline torch_device backend
    calling report preserving autotuning testing commands __main__ __init__""".split()  # noqa: SIM905
WITHOUT_TORCH = ("plain_data", "ir", "description", "planning", "program", "codegen", "toolchain")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(path):
            if name.startswith("slang_inductor."):
                assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(layer), (path, name)
            assert layer == "lowering" or not name.startswith("torch._inductor"), (path, name)
            assert layer not in WITHOUT_TORCH or not name.startswith("torch"), (path, name)
            assert layer != "lowering" or ".runtime." not in name, (path, name)
            assert "planned" not in path.parts or "vulkan" not in name, (path, name)


def test_no_imports_run_in_a_circle():
    def modules_used(path):
        return {name if name in MODULES else name.rpartition(".")[0] for name in imports(path)}

    graphlib.TopologicalSorter(
        {name: modules_used(path) for name, path in MODULES.items()}
    ).prepare()


def test_one_name_means_one_class():
    trees = (ast.parse(path.read_text("utf-8")) for path in MODULES.values())
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert not {name for name in names if names.count(name) > 1 and not name.startswith("_")}


def test_the_compiler_asks_for_traits_and_not_for_targets():
    for path in (each for each in MODULES.values() if {"lowering", "codegen"} & {*each.parts}):
        assert not re.search(r'"vulkan"|description\.target [!=]=', path.read_text("utf-8")), path


@pytest.mark.parametrize(
    "name", [n for n, path in MODULES.items() if ">>> " in path.read_text("utf-8")]
)
def test_the_examples_in_docstrings(name):
    failed, tried = doctest.testmod(importlib.import_module(name))
    assert tried and not failed


def test_the_public_names():
    names = "SlangError", "autotune", "counters", "device", "explain", "load", "load_source"
    names += "export", "export_function", "load_exported"
    assert dir(si) == sorted([*names, "call_id", "diff_pair", "grid", "thread_id"])
    assert all(getattr(si, name) for name in dir(si))


def test_doctor_names_each_target_and_each_cure(cpu):
    output = run_python("-m", "slang_inductor", "doctor", VK_DRIVER_FILES="/no/such/driver.json")
    assert "cpu (CPU tensors): ready" in output and "cuda (CUDA tensors): " in output
    assert re.search(r"vulkan \(CPU tensors\): not available.*mesa-lavapipe", output)


def test_doctors_check_finds_a_wrong_kernel(vulkan, monkeypatch, capsys):
    monkeypatch.setattr(
        check, "CHECKS", {"sums": check.DoctorsCheck(lambda x: [x.sum(0)], ((9, 9),))}
    )
    assert check.report(vulkan.runtime)
    assert re.search(
        r"ok +probe of arithmetic\n.*ok +sums: .* 1 launches", capsys.readouterr().out, re.S
    )
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda fn, **how: compile_(lambda x: fn(x[1:]), **how))
    assert not check.report(vulkan.runtime)
    assert "FAILED sums" in capsys.readouterr().out


@pytest.mark.quick
def test_the_demo_matches_eager(cpu):
    present("vulkan")
    output = run_python("-m", "slang_inductor", "demo", COLUMNS="150")
    assert "slang_gelu" in output
    for tensors in ("CPU", "slang"):
        assert re.search(rf"vulkan \({tensors} tensors\) .* \de-\d\d", output)


PAGES = {
    page.name: page.read_text("utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
}


@pytest.mark.parametrize("page", sorted(name for name in PAGES if "```python" in PAGES[name]))
def test_the_examples_in_the_docs_run(cpu, page, tmp_path, monkeypatch):
    present("vulkan")
    monkeypatch.setenv("SLANG_INDUCTOR_TUNING_FILE", str(tmp_path / "tuning.json"))
    code = "".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    if "def test_" in code:
        (tmp_path / "test_page.py").write_text(code)
        run_python("-m", "pytest", str(tmp_path), "--slang-update", "-c", "/dev/null")
        [snapshot] = tmp_path.rglob("*.txt")
        assert "1 x kernel on vulkan" in snapshot.read_text("utf-8")
        return
    if "si.device(" in code:  # It would stay this process's accelerator.
        assert run_python("-c", f"{code}\nprint(si.counters()['launches'] > 0)").endswith("True\n")
        return
    with counting() as counted:
        exec(code, {})
    assert counted["launches"]
