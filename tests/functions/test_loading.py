"""Loading users' Slang: files, imports, options and errors."""

import re

import pytest
import torch
from described import compile_for_cuda, h100
from support import ROOT, absent, assert_same, run_python
from test_user_kernels import TALL

import slang_inductor as si
from slang_inductor.functions import entries, launches, ops
from slang_inductor.toolchain.cuda import CudaToolchain


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.slang").write_text(text)
    return folder / f"{next(iter(files))}.slang"


def scaled(factor):
    """Every name here is also one of our library's."""
    return {
        "storage": "module storage;\nimport math;\n__include group;\n"
        "public struct Input { float x; }\npublic float minus(float x) { return Sum(x); }",
        "group": "implementing storage;\nfloat Sum(float x) { return x * T(); }",
        "math": f"module math;\npublic float T() {{ return {factor}; }}",
    }


@pytest.mark.quick
def test_two_modules_with_the_same_names_in_one_kernel(target, tmp_path):
    two, three = (si.load(write(tmp_path / str(n), **scaled(n))) for n in (2, 3))
    x = torch.randn(4, 9, device=target.device)
    report = target.check(lambda x: (two.minus(x) - three.Sum(x).exp()).sum(1), x)
    assert len(report.kernels) == 1
    assert_same([two.minus(x), three.minus(x)], [2 * x, 3 * x])


def test_an_edit_takes_effect_at_the_next_load(target, tmp_path):
    x = torch.ones(3, device=target.device)
    compiled = target.compile(lambda module, x: module.minus(x) + 1)
    before = si.load(write(tmp_path, **scaled(4)), target=target.name)
    write(tmp_path, math=scaled(5)["math"])
    after = si.load(tmp_path / "storage.slang", target=target.name)
    with target.proving():
        assert [compiled(module, x)[0] for module in (before, after, before)] == [5, 6, 5]
    assert [module.minus(x)[0] for module in (before, after)] == [4, 5]


def test_files_as_users_save_them(cpu, tmp_path):
    folder = tmp_path / 'é 名 "x"'
    write(folder / "lib" / "my-things", tools="float third(float x) { return x / 3; }")
    (folder / "n.h").write_bytes(b"\xef\xbb\xbf#pragma once\r\nstatic const float k = N;\r\n")
    lines = ['#include "n.h"', '#include "n.h"', "import my_things.tools;", "// caf\xe9"]
    lines += ["#if defined(CPU) || !FLAG", "import absent;", "#endif"]
    lines += ["float f(float x) { return ACTIVATION(third(x)) * k; }"]
    (folder / "a b.slang").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode("latin-1"))
    defines = {"N": 6, "ACTIVATION": "exp", "FLAG": 1, "E": "not ours"}
    ours = si.load(folder / "a b.slang", defines=defines, include_paths=[folder / "lib"])
    theirs = si.load(
        str(folder / "a b.slang"),
        defines={"N": 6, "ACTIVATION": "exp"},
        extraSlangFlags=["-DFLAG", "-I", str(folder / "lib")],
        extraCudaFlags=["-O3"],
        includePaths=[],
        skipNinjaCheck=True,
        cudaFastMath=True,
        verbose=False,
    )
    with cpu.launching():
        assert ours.f(0.0) == theirs.f(0) == 6


@pytest.mark.dealt
def test_slangpys_module_can_be_imported(target):
    module = target.load("import slangpy;\n[Differentiable] float f(float x) { return x * x; }")
    target.check(lambda x: module.f(x), torch.randn(5, requires_grad=True))


def test_a_second_process_compiles_nothing(cpu, tmp_path):
    script = """
        import torch, slang_inductor as si
        m = si.load_source('''
            float f(float x) { return x + 41; }
            [AutoPyBindCUDA] [CUDAKernel] void k(TensorView<float> x) { x[0] = f(x[0]); }''')
        x = torch.compile(lambda x: m.f(x) * 2, backend="slang")(m.f(torch.zeros(1)))
        m.k(x=x).launchRaw(blockSize=(1, 1, 1), gridSize=(1, 1, 1))
        print(int(x), si.counters()["kernels_compiled"])
    """
    runs = [run_python("-c", script, SLANG_INDUCTOR_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [output.splitlines()[-1] for output in runs] == ["205 4", "205 0"]


def test_an_error_shows_the_users_file_and_line(tmp_path):
    path = write(
        tmp_path, top="import inner;", inner="\n\nfloat f(TensorView<float> x) { return exp(x); }"
    )
    for _ in range(2):
        with pytest.raises(si.SlangError) as caught:
            si.load(path)
        assert f"{tmp_path / 'inner.slang'}:3" in str(caught.value)
        assert "float f(TensorView<float> x) { return exp(x); }" in str(caught.value)


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda: si.load("/no/such.slang"), "no Slang file at /no/such.slang"),
        (lambda: si.load_source("import nowhere;"), "nowhere"),
        (lambda: si.load_source("", target="metal"), "Unknown target 'metal'"),
        (lambda: si.load_source("", define={}), "Unknown keyword 'define'"),
        (lambda: si.load_source("", defines={"A": "1\nfloat x;"}), "define A would not end"),
        (lambda: si.load_source("", defines={"A B": 1}), "'A B' is not one"),
        (lambda: si.load_source("[TorchEntryPoint] void f() {}"), r"mark its kernel \[AutoPyBind"),
        (lambda: si.load_source(ROOT / "a.slang"), "as a str, and got a (Posix|Windows)Path"),
        (lambda: si.load(5), "no Slang file at 5"),
        (lambda: si.load_source("", defines=["A"]), "defines is a dict"),
        (lambda: si.load_source("", include_paths=[5]), "include_paths is a list of folders"),
        (lambda: si.load_source("", extraSlangFlags="-DA"), "flags are a list of strings"),
        (lambda: si.load_source("int f(int2 v = 1, int x = 1) { return x; }").f(x=1), "v.*default"),
        (lambda: si.load_source("float f(TextureCube t) { return 0; }").f(1), "no tensor stands"),
        (lambda: si.load_source("int f<let N : int>(int x) { return N; }").f(1), "is generic"),
        (
            lambda: si.load_source("int f(int x) { return x; }", target="cuda").f(
                torch.tensor([1])
            ),
            "cuda target does not fit tensors on cpu",
        ),
    ],
)
def test_bad_modules(load, message):
    with pytest.raises(si.SlangError, match=message):
        load()


RENDERER = """
/* [TorchEntryPoint] void old() {} */
#if 0
[TorchEntryPoint] void older() {}
#endif
struct lambda { float gain; };
lambda operator*(lambda a, float b) { return { a.gain * b }; }
float twice(lambda x) { return (x * 2).gain; }
[shader("compute")] [numthreads(32, 1, 1)] [require(spvGroupNonUniformArithmetic)]
void engineMain(uint3 id : SV_DispatchThreadID) {}
[shader("fragment"), require(spvGroupNonUniformArithmetic)] float4 paint() : SV_Target { return 0; }
"""


def test_what_nobody_calls_does_not_stop_a_file(target, tmp_path):
    (tmp_path / "wide.slang").write_text(RENDERER, encoding="utf-16")
    module, x = (
        si.load(tmp_path / "wide.slang", target=target.name),
        torch.ones(2).to(target.device),
    )
    with target.launching():
        assert_same(module.twice(getattr(module, "lambda")(x)), 2 * x)


def many(stem):
    return "\n".join(f"public float {stem}{n}(float x) {{ return x * {n}; }}" for n in range(60))


BIG = f"""
import library;
#define CALLED(x) own2(x)
#define FORGED float forged(float x) {{ return own3(x); }}
{many("own")}
FORGED float beside(float x) {{ return x; }}
namespace deep {{ T same<T>(T x) {{ return x; }} }}
struct Box {{ float get() {{ return own4(1); }} }};
float late(float x) {{ return x; }}
[BackwardDerivativeOf(late)]
void lateBack(inout DifferentialPair<float> x, float d) {{ x = diffPair(x.p, own5(d)); }}
[Differentiable] float f(float x)
{{
    Box box;  // own6 is in a comment.
    return late(x) + no_diff CALLED(1) + no_diff deep::same(forged(box.get()) + shared7(1));
}}
"""


def test_a_function_is_compiled_without_those_that_it_cannot_reach(cpu, tmp_path):
    module = si.load(write(tmp_path, big=BIG, library=many("shared")))
    x = torch.ones(1, requires_grad=True)
    with cpu.launching():
        assert module.f(x) == 22 and torch.autograd.grad(module.f(x), x) == (5,)
    given = "".join(file.text for file in ops.adapters[module.f.op].files().values())
    assert set(re.findall(r"public float (\w+)\(", given)) == {
        *("own2", "own3", "own4", "own5", "shared7")
    }
    assert module.f.op in ops.guards and module.own9.op not in ops.guards


def test_text_that_we_misread_is_compiled_as_it_was(cpu):
    """Only the preprocessor knows that `total` is a constant."""
    module = cpu.load("""
        #define FIXED const
        [Differentiable] float f(float x)
        {
            FIXED float total = x * x;
            float sum = 0;
            [MaxIters(2)] for (int i = 0; i < 2; i++) sum += abs(total);
            return sum;
        }""")
    x = torch.ones(1, requires_grad=True)
    with cpu.launching():
        assert torch.autograd.grad(module.f(x), x) == (4,)


def test_ops_keep_their_released_names():
    """Tuning records and snapshots hold them."""
    module = si.load_source(
        "struct S { float a; }; float f(S s, TensorView<float> t) { return 0; }"
    )
    assert module.f.op.name() == "slang_inductor::f_e4b60efa2fae"


def test_an_unknown_name():
    with pytest.raises(AttributeError, match=r"no function or struct shde. Did you mean shade"):
        _ = si.load_source("float shade(float x) { return x; }").shde


CUDA_ONLY = """
float answer()
{
    __target_switch
    {
    case cuda:
        __requirePrelude("#include \\"outer.cuh\\"");
        __intrinsic_asm "outer_answer()";
    }
}
[AutoPyBindCUDA] [CUDAKernel] void ask(TensorView<half> output) { output[0] = half(answer()); }
"""


@pytest.fixture
def cuda_only(tmp_path):
    (tmp_path / "outer.cuh").write_text('#include "inner.cuh"\n#define outer_answer() exp(ANSWER)')
    (tmp_path / "inner.cuh").write_text("#include <stdlib.h>\nvoid host();\n#define ANSWER 0.0f")
    return write(tmp_path, ask=CUDA_ONLY)


def test_cuda_intrinsics_run_on_cuda_and_are_refused_elsewhere(target, cuda_only):
    output = torch.zeros(1, dtype=torch.half, device=target.device)
    launch = si.load(cuda_only, target=target.name).ask(output=output)
    if target.name == "cuda":
        launch.launchRaw((1, 1, 1), (1, 1, 1))
        assert output == 1
    else:
        with pytest.raises(si.SlangError, match=rf"(?s)not compile for {target.name}.*ask.slang:4"):
            launch.launchRaw((1, 1, 1), (1, 1, 1))


def test_users_code_compiles_for_cuda(cpu, cuda_only):
    try:
        toolchain = CudaToolchain((9, 0), warp_size=32)
    except si.SlangError as error:
        absent("nvrtc", error)
    si.load(cuda_only)
    si.load(ROOT / "tests/data/kernels.slang")
    cpu.load(TALL, defines={"ROWS": 5, "EXPRESSION": "held"})
    wanted = {"ask", "cube_backward", "once_forward", "project", "describe", "tally", "waves"}
    wanted |= {"rows", "rows_backward"}
    shaders = {
        a.title: entries.for_launch(a, 0, False)
        for a in launches.kernels.values()
        if a.title in wanted
    }
    assert shaders.keys() == wanted
    assert all(toolchain.build(shader).startswith(b"\x7fELF") for shader in shaders.values())

    module = si.load(ROOT / "tests/data/functions.slang", fast_math=True)

    def fn(x):
        return module.functions(x, x).bfloat16().softmax(0), module.turn(
            x[:6].view(2, 3), x.view(-1, 3)
        )

    sources = compile_for_cuda(h100("cuda"), fn, torch.randn(99))
    assert any("turn_" in source for source in sources)
