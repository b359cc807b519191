"""What differs between systems. `.ci/windows` runs this under Wine too."""

import ast
import ctypes
import json
import os
import re
import shutil
import sys
import threading
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from support import ROOT, assert_same, present, run_python

import slang_inductor as si
from slang_inductor.toolchain import cache, cpp_compilers, isolation, slang, validation

pytestmark = pytest.mark.quick
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="It is for Windows.")
ODD = "мои шейдеры 模型 (1)"


def test_macos_is_asked_for_nothing_of_cuda():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]

    def needs(system):
        wanted = map(Requirement, project["dependencies"])
        return {
            x.name for x in wanted if not x.marker or x.marker.evaluate({"sys_platform": system})
        }

    assert (
        needs("linux") == needs("win32") == needs("darwin") | {"cuda-bindings", "cuda-pathfinder"}
    )
    assert not any("cuda" in name for name in needs("darwin"))


def test_no_text_file_depends_on_the_code_page():
    for path in Path(si.__file__).parent.rglob("*.py"):
        text = path.read_text("utf-8")
        for node in ast.walk(ast.parse(text)) if "_text(" in text else ():
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                before = {"read_text": 0, "write_text": 1}.get(node.func.attr)
                has_keyword = "encoding" in (each.arg for each in node.keywords)
                assert before is None or len(node.args) > before or has_keyword, (path, node.lineno)


def test_users_files_and_their_errors_in_any_script(vulkan, tmp_path):
    folder = tmp_path / ODD
    folder.mkdir()
    (folder / "часть.slang").write_bytes("// Ё\r\npublic static const float K = 3;\r\n".encode())
    main, head = folder / "главный.slang", 'import "часть.slang";\r\n'
    main.write_bytes(f"{head}float f(float x) {{ return K * x; }}".encode())
    x = torch.arange(5.0, device=vulkan.device)
    with vulkan.launching():
        assert_same(si.load(main, target="vulkan").f(x), 3 * x)
    main.write_bytes(f"{head}float f(float x) {{ return y; }}".encode())
    with pytest.raises(si.SlangError, match=re.escape(f"--> {main}:2:")):
        si.load(main, target="vulkan")
    with pytest.raises(si.SlangError, match="--> <source>:3:"):
        vulkan.load("\r\n\r\nfloat f(float x) { return y; }")


def test_a_missing_optimiser_is_named(vulkan, tmp_path, monkeypatch):
    module = vulkan.load("float f(TensorView<float> view) { return view[0] + 21; }")
    monkeypatch.setattr(isolation, "call", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(validation, "check", lambda module: None)  # It would complain too.
    monkeypatch.setattr(slang, "companion", slang.companion.__wrapped__)
    monkeypatch.setattr(slang, "library_path", lambda: tmp_path / "slang-compiler")
    with pytest.raises(si.SlangError, match=r"optimiser.*did not load.*pip install.*slangpy"):
        module.f(torch.ones(2, device=vulkan.device))


def test_a_worker_that_touches_bad_memory_is_replaced():
    before = isolation.call(os.getpid)
    with pytest.raises(si.SlangError, match="compiler crashed on this code"):
        isolation.call(ctypes.string_at, 8)
    assert isolation.call(os.getpid) != before


def test_a_file_is_replaced_while_it_is_read(tmp_path):
    path = tmp_path / ODD
    path.write_bytes(b"old")
    with path.open("rb") as reader:
        closing = threading.Timer(0.1, reader.close)
        closing.start()
        cache.write_atomically(path, b"new")
        closing.join()
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"new")]


LISTING = """
    import sys
    from slang_inductor.runtime.vulkan import physical
    for sys.platform in ("linux", "darwin"):
        try:
            print(len(physical.listed()), "listed")
        except physical.TargetError:
            print("hidden")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It needs Khronos's loader.")
def test_a_driver_that_does_not_conform_is_listed_on_macos(tmp_path):
    """Its manifest calls lavapipe what MoltenVK's calls that."""
    present("vulkan")
    real = Path(os.environ.get("VK_ICD_FILENAMES", ""))
    if not real.name.startswith("lvp_icd"):
        pytest.skip("It needs lavapipe alone.")
    driver = json.loads(real.read_bytes())["ICD"]
    driver |= {"library_path": str(real.parent / driver["library_path"])}
    manifest = {"file_format_version": "1.0.1", "ICD": driver | {"is_portability_driver": True}}
    (file := tmp_path / "driver.json").write_text(json.dumps(manifest))
    output = run_python("-c", LISTING, VK_ICD_FILENAMES=str(file))
    assert re.search("hidden\n.*1 listed", output, re.S)


WITHOUT_ZIG = """
    import sys, torch, slang_inductor as si
    sys.modules["ziglang"] = None
    fn, x = lambda x: (x.sin() * 2).sum(), torch.ones(9)
    on_vulkan = torch.compile(fn, backend="slang", options={"target": "vulkan"})
    torch.testing.assert_close(on_vulkan(x), fn(x))
    torch.testing.assert_close(torch.compile(fn, backend="slang")(x.to(si.device())).cpu(), fn(x))
    print(si.counters()["launches"] >= 2)
    torch.compile(lambda x: x.cos() + 1, backend="slang")(x)
"""


@on_windows
def test_only_the_cpu_target_needs_zig():
    present("vulkan")
    output = run_python("-c", WITHOUT_ZIG, succeeds=False)
    assert re.search(r'(?s)True\n.*needs a C\+\+ compiler. Run `pip install "ziglang', output)


REVERSING = """
    groupshared float tile[96];
    [AutoPyBindCUDA] [CUDAKernel] void reverse(TensorView<float> rows) {
        uint row = cudaBlockIdx().x, at = cudaThreadIdx().x;
        tile[at] = rows[row, at];
        GroupMemoryBarrierWithGroupSync();
        rows[row, at] = tile[95 - at];
    }
"""


def test_fibers_serve_many_groups_on_several_threads(cpu):
    rows, module = torch.randn(2000, 96), cpu.load(REVERSING)
    for _ in range(3):
        expected = rows.flip(1)
        with cpu.launching():
            module.reverse(rows).launchRaw((96, 1, 1), (2000, 1, 1))
        assert_same(rows, expected, exact=True)


UNARY = "acos asin asinh atan atanh ceil cos cosh exp exp2 floor log log10 log2 sin sinh tan tanh"
LIBRARY_CALLS = """
    vector<T, 4> f(T x) {
        T table[2000], sine, cosine, whole;  // The stack grows by more than a page.
        for (int at = 0; at < 2000; at++) table[at] = x * T(at);
        int exponent;
        sincos(x, sine, cosine);
        let parts = frexp(x, exponent) + ldexp(x, 3) + modf(x + 2, whole) + fmod(x, T(0.25));
        return {SUM, sine - cosine + pow(x, x) + atan2(x, 2) + acosh(x + 1), parts + T(exponent),
                table[int(x * 1000)] + T(half(x))};
    }
"""


@pytest.mark.parametrize("kind", [pytest.param("float", marks=on_windows), "double"])
def test_users_maths_finds_the_systems_library(cpu, kind):
    total = " + ".join(f"{name}(x)" for name in UNARY.split())
    x = torch.tensor([0.125, 0.375, 0.75], dtype=getattr(torch, kind))
    with cpu.launching():
        actual = cpu.load(LIBRARY_CALLS, defines={"T": kind, "SUM": total}).f(x)
    expected = (
        sum(getattr(torch, name)(x) for name in UNARY.split()),
        x.sin() - x.cos() + x**x + (x / 2).atan() + (x + 1).acosh(),
        sum(x.frexp()) + 9 * x + x % 0.25,
        x * (x * 1000) + x,
    )
    assert_same(actual, torch.stack(expected, 1))


CONVERSIONS = b"""
extern "C" void convert(int count, double* wide, _Float16* halves, float* back) {
    for (int at = 0; at < count; at++) {
        halves[2 * at] = wide[at];
        halves[2 * at + 1] = float(wide[at]);
        back[at] = ((volatile _Float16*)halves)[2 * at];
    }
}
"""


@on_windows
def test_halves_on_a_processor_without_them(cpu, tmp_path):
    cpp_compilers.ZigsClang().build(CONVERSIONS, "convert", ["-march=x86-64"], tmp_path)
    library = shutil.copy(tmp_path / "kernel.dll", Path(os.environ["TEST_SCRATCH"], "halves.dll"))
    every = torch.arange(-(2**15), 2**15).short().view(torch.half).double()
    ties = (every[1:] + every[:-1]) / 2
    wide = torch.cat([every, ties, ties * (1 + 2**-40), torch.tensor([65519.9, 65520, 1e-30])])
    halves, back = torch.empty(len(wide), 2).half(), torch.empty(len(wide))
    addresses = (ctypes.c_void_p(each.data_ptr()) for each in (wide, halves, back))
    ctypes.CDLL(str(library)).convert(len(wide), *addresses)
    rounded_once = torch.from_numpy(wide.numpy().astype("float16"))  # Torch rounds twice.
    expected = rounded_once, wide.float().half(), rounded_once.float()
    assert_same((*halves.unbind(1), back), expected, exact=True)


def test_the_optimiser_runs_after_a_compile_without_it():
    script = """
        from slang_inductor.toolchain import slang

        source = '''RWStructuredBuffer<uint> words;
            uint twice(uint x) { return 2 * x; }
            [shader("compute")] [numthreads(1, 1, 1)] void main() { words[0] = twice(words[1]); }'''
        plain, lean = (slang.translate(source, ("-target", "spirv", x)) for x in ("-O0", "-O3"))
        assert b"twice" in plain and b"twice" not in lean
    """
    run_python("-c", script)
