"""The package's shape, and its commands."""

import ast
import re

import pytest
from support import ROOT, counting, present, run_python

import slang_inductor as si

PACKAGE = ROOT / "slang_inductor"
# Each may import only from those before it.
LAYERS = """errors stats options contents ir planning codegen toolchain tuning debugging runtime
    functions lowering backend calling report preserving autotuning testing commands __main__
    __init__""".split()  # noqa: SIM905


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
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
            assert layer not in ("ir", "planning", "codegen") or not name.startswith("torch"), (
                path,
                name,
            )


def test_the_public_names():
    assert dir(si) == ["SlangError", "autotune", "counters", "explain", "load", "load_source"]
    assert all(getattr(si, name) for name in dir(si))


def test_doctor_names_each_target_and_each_cure(cpu):
    output = run_python("-m", "slang_inductor", "doctor", VK_DRIVER_FILES="/no/such/driver.json")
    assert "cpu (CPU tensors): ready" in output and "cuda (CUDA tensors): " in output
    assert re.search(r"vulkan \(CPU tensors\): not available.*mesa-lavapipe", output)


@pytest.mark.quick
def test_the_demo_matches_eager(cpu):
    present("vulkan")
    output = run_python("-m", "slang_inductor", "demo", COLUMNS="150")
    assert "slang_gelu" in output and re.search(r"vulkan \(CPU tensors\) .* \de-\d\d", output)


PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


@pytest.mark.parametrize("page", sorted(name for name in PAGES if "```python" in PAGES[name]))
def test_the_examples_in_the_docs_run(cpu, page, tmp_path, monkeypatch):
    present("vulkan")
    monkeypatch.setenv("SLANG_INDUCTOR_TUNING_FILE", str(tmp_path / "tuning.json"))
    code = "".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    if "def test_" in code:
        (tmp_path / "test_page.py").write_text(code)
        run_python("-m", "pytest", str(tmp_path), "--slang-update", "-c", "/dev/null")
        [snapshot] = tmp_path.rglob("*.txt")
        assert "1 x kernel on vulkan" in snapshot.read_text()
        return
    with counting() as counted:
        exec(code, {})
    assert counted["launches"]
