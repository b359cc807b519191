"""The disk caches, and sharing them and the process with Inductor's own backend."""

import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import CACHE_VARIABLES, assert_same, counting, present, run_python
from torch.compiler._cache import CacheArtifactManager

from slang_inductor.toolchain import cache

SCRIPT = """
    import json, torch, slang_inductor as si
    from torch._dynamo.utils import counters

    def fn(x):
        return x.softmax(1).cumsum(0)

    x = torch.randn(9, 40, device={device!r}, requires_grad=True)
    report = si.explain(fn, x)
    torch.testing.assert_close(torch.compile(fn, backend="slang")(x), fn(x))
    kernels = [(each.name, each.target, each.lines, each.source) for each in report.kernels]
    hits = counters["inductor"]["fxgraph_cache_hit"]
    print(json.dumps([si.counters()["kernels_compiled"], hits, kernels]))
"""


def run_script(target, folder):
    """Returns how many kernels were compiled, how many graphs were found, and the kernels."""
    variables = {variable: str(folder / variable) for variable in CACHE_VARIABLES}
    output = run_python(
        "-c", SCRIPT.format(device=target.device), SLANG_INDUCTOR_TARGET=target.name, **variables
    )
    return json.loads(output.splitlines()[-1])


@pytest.mark.quick
@pytest.mark.dealt
def test_a_second_process_compiles_nothing(target, tmp_path):
    with ThreadPoolExecutor() as pool:
        first, rival = pool.map(run_script, [target] * 2, [tmp_path] * 2)
    assert first[0] + rival[0] >= len(first[2]) > 1
    assert run_script(target, tmp_path) == [0, 2, first[2]]


CARRIED = """
import torch

def trained(x):
    return x.softmax(1).cumsum(0) * 1.25

def inferred(x):
    return (x * x).sum(0) * 1.25

if __name__ == "__main__":
    import pathlib, sys, carried
    from torch.compiler._cache import CacheArtifactManager

    folder, target, device, threads = pathlib.Path(__file__).parent, *sys.argv[1:]
    torch.set_num_threads(int(threads))  # Torch guards on it.
    x = torch.randn(9, 40, device=device, requires_grad=True)

    def with_gradient(f):
        return (y := f(x)), torch.autograd.grad(y, x, torch.ones_like(y).tril())

    bundle = (folder / "bundle").read_bytes()
    assert CacheArtifactManager.deserialize(bundle) and "slang_inductor" not in sys.modules
    loaded = torch.compiler.load_compiled_function((folder / "function").open("rb"))
    torch.testing.assert_close(with_gradient(loaded), with_gradient(trained))
    loaded.save_compiled_function(str(folder / "again"))
    torch.compiler.load_cache_artifacts(bundle)
    compiled = torch.compile(carried.inferred, backend="slang", options={"target": target})
    torch.testing.assert_close(compiled(x.detach()), inferred(x))
    counters = sys.modules["slang_inductor"].counters()
    print("compiled {kernels_compiled} and launched {launches}".format(**counters))
"""


@pytest.mark.dealt
def test_what_torch_saves_carries_our_kernels(target, tmp_path, monkeypatch):
    (script := tmp_path / "carried.py").write_text(CARRIED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "carried", raising=False)
    import carried

    x = torch.randn(9, 40, device=target.device, requires_grad=True)
    with CacheArtifactManager.with_fresh_cache():
        target.run(carried.inferred, x.detach())
        (tmp_path / "bundle").write_bytes(torch.compiler.save_cache_artifacts()[0])
    with torch._dynamo.config.patch(enable_aot_compile=True):
        function = target.compile(carried.trained).aot_compile(((x,), {}))
    function.save_compiled_function(str(tmp_path / "function"))
    threads = str(torch.get_num_threads())
    empty = {name: str(tmp_path / name) for name in CACHE_VARIABLES}
    output = run_python(str(script), target.name, target.device, threads, **empty)
    assert re.search("compiled 0 and launched [1-9]", output)
    # That process only remembered its device's probes, and passes them on all the same.
    stored = [path.name for path in (tmp_path / CACHE_VARIABLES[0]).glob("kernels/*/*")]
    first, again = ((tmp_path / name).read_bytes() for name in ("function", "again"))
    assert stored and all(key.encode() in again for key in stored if key.encode() in first)


def test_damaged_entries_are_rebuilt_and_targets_are_kept_apart(cpu, tmp_path):
    compiled, _, kernels = run_script(cpu, tmp_path)
    entries = [path for path in (tmp_path / CACHE_VARIABLES[0]).rglob("*") if path.is_file()]
    for at, path in enumerate(entries):
        content = path.read_bytes()
        path.write_bytes([content[:-9] + b"\xff" * 9, content[:100], b""][at % 3])
    assert run_script(cpu, tmp_path) == [compiled, 2, kernels]
    assert {target for _, target, *_ in run_script(present("vulkan"), tmp_path)[2]} == {"vulkan"}


def test_a_cache_that_cannot_be_written_costs_only_a_warning(cpu, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SLANG_INDUCTOR_CACHE_DIR", str(tmp_path / "file" / "cache"))
    cpu.check(lambda x: x * 1234.5, torch.ones(3))
    assert "SLANG_INDUCTOR_CACHE_DIR" in caplog.text


def test_an_entry_is_tied_to_its_key(tmp_path, monkeypatch):
    monkeypatch.setenv("SLANG_INDUCTOR_CACHE_DIR", str(tmp_path))
    cache.store("aa1", b"binary")
    (tmp_path / "kernels/aa/aa2").write_bytes((tmp_path / "kernels/aa/aa1").read_bytes())
    assert (cache.load("aa1"), cache.load("aa2")) == (b"binary", None)


@pytest.mark.quick
@pytest.mark.skipif(os.name == "nt" and not shutil.which("cl"), reason="Inductor needs MSVC.")
def test_inductor_is_the_same_before_between_and_after(target):
    def fn(x):
        return (x.detach() // 0.3).sum() + x.softmax(0).square().sum()

    x = torch.randn(50, device=target.device, requires_grad=True)
    stock, ours = torch.compile(fn, backend="inductor"), target.compile(fn)
    with counting() as counted:
        before = stock(x)
    with target.proving():
        pending = ours(x)
    with counting() as between:
        expected = torch.autograd.grad(before, x)
    with target.proving():
        assert_same(torch.autograd.grad(pending, x), expected)
    torch.compiler.reset()
    with counting() as after, torch._inductor.config.patch(fx_graph_cache=False):
        assert torch.equal(stock(x), before)
    assert counted["launches"] == between["launches"] == after["launches"] == 0
