"""What any machine can check of the d3d12 target: all but DXC and the device."""

import dataclasses
import json
import re

import pytest
import torch
from exports import run, sanitized_runner
from support import assert_same, present
from test_golden import CORPUS

import slang_inductor as si
from slang_inductor import ahead_of_time
from slang_inductor.description import DIRECT3D_FLOOR
from slang_inductor.functions import pointwise
from slang_inductor.runtime.devices import open_device
from slang_inductor.toolchain import hlsl_variables, safe_hlsl, windows
from slang_inductor.toolchain.choice import toolchain_for
from slang_inductor.tuning.variants import Variants

# Types and intrinsics that came after Shader Model 6.0, or that no Shader Model has.
ABOVE_THE_FLOOR = re.compile(r"\bu?int(8|16)_t|\bhalf\b|Load<|Interlocked\w+64|groupshared \S*64")


@pytest.fixture
def no_windows(monkeypatch):
    monkeypatch.setattr(windows, "is_present", lambda: False)
    monkeypatch.setattr(windows, "system", windows.system.__wrapped__)


def test_the_corpus_compiles_to_hlsl():
    device = dataclasses.replace(DIRECT3D_FLOOR, subgroup_size=32, max_threads=1024)
    cases = [*CORPUS.values(), (lambda x: x.sort(), torch.empty(8, 300, dtype=torch.int64))]
    inputs = [arguments for _, *arguments in cases]

    def everything(inputs):
        return [fn(*given) for (fn, *_), given in zip(cases, inputs, strict=True)]

    [program] = ahead_of_time.programs(everything, [inputs], device)
    kernels = [Variants(entry, device, program.policy).variant(()) for entry in program.kernels]
    shaders = [shader for kernel in kernels for shader in kernel.scheduled.shaders]
    assert len(shaders) >= len(cases)
    for shader in shaders:
        hlsl = toolchain_for(device).hlsl(shader).decode()
        assert f"void {shader.name}(" in hlsl and "RWByteAddressBuffer" in hlsl
        assert not ABOVE_THE_FLOOR.search(hlsl), shader.name


def test_a_write_through_a_view_reaches_the_hlsl():
    function = si.load_source("void put(uint i, TensorView<float> x) { x[i] = 1234.5; }").put
    shader = pointwise.for_points(function._overloads[0].adapter, 1, False, False)
    hlsl = toolchain_for(DIRECT3D_FLOOR).hlsl(shader).decode()
    assert "1234.5" in hlsl and re.search(r"NonUniformResourceIndex.*\.Store\(", hlsl)


@pytest.mark.parametrize(
    ("statement", "edited"),
    [
        ("x = x * 2.0f / x;", "x = x * 2.0f / x;"),
        ("n = n + 1U / n;", "n = n + QUOTIENT((1U), (n), IS_ZERO);"),
        ("n = n % 7U;", "n = n % 7U;"),
        ("n = uint((b + b) >> int(1));", "n = uint(as_uint8_t((as_uint8_t(b + b)) >> int(1)));"),
        ("if(0.5 * h < - h) {}", "if(as_half(0.5 * h) < as_half(- h)) {}"),
        ("x = v[n].x;", "x = v[inside(n, sizeof(v) / sizeof(v[0]))].x;"),
        ("d = sqrt(d) + sqrt(x);", "d = double_sqrt(d) + sqrt(x);"),
    ],
)
def test_the_edits_of_users_code(statement, edited):
    head = "void f(float x, uint n, uint8_t b, half h, double d, float2 v[int(2)])\n{\n"
    assert safe_hlsl.made_safe(head + statement).splitlines()[-1] == edited


def test_no_copy_is_a_variables_only_store():
    code = "struct P_0\n{\n    int a_0;\n};\nvoid f()\n{\n    P_0 p_0 = q_0;\n    int n_0 = m_0;\n}"
    edited = code.replace("p_0 = q_0", "p_0 = (P_0)0; p_0 = q_0")
    assert hlsl_variables.cleared(code) == edited


def test_without_windows_the_error_says_so(no_windows, monkeypatch):
    from slang_inductor.runtime.d3d12 import adapters

    monkeypatch.setattr(adapters, "listed", adapters.listed.__wrapped__)
    monkeypatch.setattr(adapters, "system", windows.system)
    with pytest.raises(si.SlangError, match=r"part of Windows\. Use the vulkan target"):
        open_device.__wrapped__("d3d12", None, None)


def test_one_export_serves_both_apis(no_windows, tmp_path):
    present("vulkan")
    x = torch.randn(5, 7)
    with pytest.warns(UserWarning, match="HLSL and not DXIL"):
        si.export(torch.nn.Softmax(1), (x,), tmp_path, options={"families": ["d3d12", "portable"]})
    plan = json.loads((tmp_path / "plan.json").read_bytes())
    assert [family["api"] for family in plan["families"]] == ["vulkan", "d3d12"]
    assert {x.read_text()[:16] for x in tmp_path.glob("kernels/*.hlsl")} == {"// dxc -T cs_6_0"}
    assert_same(si.load_exported(tmp_path)(x), x.softmax(1))
    assert "portable" in run(sanitized_runner(), tmp_path)
