"""Slang that would trap, or make the compiler crash, gets a value or an error that says why."""

import os

import pytest
import torch
from support import absent, assert_same, every_pair

import slang_inductor as si
from slang_inductor.functions import ops, pointwise
from slang_inductor.toolchain import isolation, safe_spirv
from slang_inductor.toolchain.cuda import CudaToolchain

KERNEL = "[AutoPyBindCUDA] [CUDAKernel]"
SOURCE = f"""
int2 divide(int a, int b, out int64_t2 wide, out uint2 unsigned, out int4 many, out float real)
{{
    let far = int64_t(a) << 32;
    wide = int64_t2(far / b, far % b);
    unsigned = uint2(uint(a) / uint(b), uint(a) % uint(b));
    let rows = int2x2(a, a, 7, a) % int2x2(b, 3, b, 3);
    many = int4(int2(a, 7) / b, rows[0][0], int8_t(a) / int8_t(b));
    real = (float2(a) / float2(b)).y;
    return int2(a / b, a % b);
}}

static const float TABLE[3] = {{ 10, 20, 30 }};
struct Holder {{ float before; float items[2][2]; float after; }};
float[10] pick(int i)
{{
    float list[4] = {{ 1, 2, 3, 4 }};
    float3 v = float3(1, 2, 3);
    float2 pair = float2(1, 2);
    float2x2 m = float2x2(1, 2, 3, 4);
    Holder holder = {{ 5, {{ {{ 1, 2 }}, {{ 3, 4 }} }}, 5 }};
    list[i] += 10;
    v[i] += 10;
    m[i][i] += 10;
    holder.items[i][i] += 10;
    return {{ TABLE[i], list[0], v.x, m[0][0], holder.items[0][0] + holder.before + holder.after,
             (v * 2)[i], pair[i], float((v > 5)[i]), (m * 2)[i].y, m[i][i] }};
}}

static int none = 0;
static float total = TABLE[7 / none + none + 99] - 7 + 5 / none;
namespace inner {{ static float2 seen[2] = {{ float2(1), float2(2) }}; }}
void note(inout float2 place) {{ place.y += 1; }}
float count(float x)
{{
    static int calls = 0;
    total += x;
    note(inner.seen[1]);
    return total + 10 * ++calls + 100 * inner.seen[1].y;
}}
{KERNEL} void counts(TensorView<float> x)
{{
    let i = cudaThreadIdx().x;
    x[i] = count(x[i]) + count(0);
}}

uniform float gain;
uniform float unused;
float level = 3;
RWStructuredBuffer<float> buffer;
cbuffer Settings {{ float bias; }};
float gained(float x) {{ return gain * x; }}
float levelled(float x) {{ return level * x; }}
float buffered(float x) {{ return buffer[0] * x; }}
float biased(float x) {{ return bias + x; }}

int factorial(int n) {{ return n <= 1 ? 1 : n * factorial(n - 1); }}
bool isEven(int n) {{ return n == 0 || isOdd(n - 1); }}
bool isOdd(int n) {{ return n != 0 && isEven(n - 1); }}

float hoard(int i)
{{
    float list[4000000];
    for (int at = 0; at < i; at++) list[at] = at;
    return list[i / 2];
}}
"""


@pytest.fixture
def module(target):
    with torch.device(target.device):
        yield target.load(SOURCE)


def quotient(a, b, bits):
    exact = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0
    return (exact + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def both(a, b, bits):
    whole = quotient(a, b, bits)
    return [whole, (a - whole * b + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)]


def test_integer_division_is_defined_for_all_operands(target, module):
    a, b = every_pair([-(2**31), -128, -7, 0, 7], [-2, -1, 0, 1, 3], torch.int32)
    pairs = [*zip(a.tolist(), b.tolist(), strict=True)]
    expected = [
        [both(x, y, 32) for x, y in pairs],
        [both(x << 32, y, 64) for x, y in pairs],
        [both(x % 2**32, y % 2**32, 64) for x, y in pairs],
        [
            [quotient(x, y, 32), quotient(7, y, 32), both(x, y, 32)[1], quotient(narrow, y, 8)]
            for (x, y), narrow in zip(pairs, a.to(torch.int8).tolist(), strict=True)
        ],
    ]
    with target.launching():
        *integers, real = module.divide(a, b)
    assert [each.tolist() for each in integers] == expected
    assert_same(real, a / b)


def test_an_index_out_of_range_counts_as_zero(target, module):
    at = torch.tensor([0, 4, -1, 2**30, -(2**31), 1], dtype=torch.int32)
    expected = [[10, 11, 11, 11, 21, 22, 1, 1, 4, 11]] * 5 + [[20, 1, 1, 1, 11, 24, 2, 1, 28, 14]]
    with target.launching():
        assert module.pick(at).tolist() == expected


def test_a_static_starts_afresh_for_each_element(target):
    module, x = target.load(SOURCE), torch.arange(64.0, device=target.device)
    with target.launching():
        assert_same(module.count(x), x + 313)
    fused = target.run(lambda x: module.count(x) + module.count(2 * x), x)
    assert_same(fused, 3 * x + 626)
    y = x.clone()
    module.counts(y).launchRaw((64, 1, 1), (1, 1, 1))
    assert_same(y, 2 * x + 313 + 423)


@pytest.mark.parametrize(
    ("name", "parameter"),
    [("gained", "gain"), ("levelled", "level"), ("buffered", "buffer"), ("biased", "Settings")],
)
def test_a_shader_parameter_is_refused_by_name(module, name, parameter):
    with pytest.raises(si.SlangError, match=rf"slang_{name} .* uses {parameter}\. .*static const"):
        getattr(module, name)(torch.ones(2))


@pytest.mark.parametrize("name", ["factorial", "isEven"])
def test_recursion_is_named(module, name):
    with pytest.raises(si.SlangError, match=rf"(?is)slang_{name} .*recursion"):
        getattr(module, name)(torch.tensor([5]))


def test_an_array_that_no_stack_holds_is_refused(target, module):
    with pytest.raises(si.SlangError, match=r"local (arrays|memory)"):
        module.hoard(torch.tensor([5]))


def test_a_crash_of_the_compiler_is_an_error(cpu):
    with pytest.raises(si.SlangError, match="compiler crashed on this code"):
        isolation.call(os.abort)
    nested = "(" * 100_000 + "x" + ")" * 100_000
    with pytest.raises(si.SlangError, match="nest"):
        cpu.load(f"float f(float x) {{ return {nested}; }}")
    assert cpu.load(SOURCE).count(1.0) == 314


FETCH = f"""
struct Two : IDifferentiable {{ float a; float b; }};
[Differentiable] Two fetch(DiffTensorView x, uint i) {{ return {{ x[i], x[i] + SHIFT }}; }}
{KERNEL} [Differentiable] void product(DiffTensorView x, DiffTensorView y)
{{
    let i = cudaThreadIdx().x;
    let two = fetch(x, i);
    y[i] = two.a * two.b;
}}
"""


def gradient_of_product(target, shift):
    module, x = target.load(FETCH, defines={"SHIFT": shift}), torch.arange(4.0).to(target.device)
    gradient = torch.zeros_like(x)
    with target.launching():
        module.product.bwd((x, gradient), (x * 0, x * 0 + 1)).launchRaw((4, 1, 1), (1, 1, 1))
    return gradient.tolist()


def test_the_gradient_of_a_struct_that_is_read_from_a_view(target):
    assert gradient_of_product(target, 1) == [1, 3, 5, 7]


def test_invalid_spirv_is_reported_with_its_kernel(vulkan, monkeypatch):
    monkeypatch.setattr(safe_spirv, "_fill_void_members", lambda module: None)
    with pytest.raises(si.SlangError, match=r"(?s)slang_product_backward .*invalid SPIR-V.*void"):
        gradient_of_product(vulkan, 2)


def test_the_edits_compile_for_cuda(cpu):
    try:
        toolchain = CudaToolchain((9, 0), warp_size=32)
    except si.SlangError as error:
        absent("nvrtc", error)
    module = cpu.load(SOURCE)

    def build(function):
        return toolchain.build(
            pointwise.for_points(function._overloads[0].adapter, 1, False, False)
        )

    assert all(build(f).startswith(b"\x7fELF") for f in (module.divide, module.pick, module.count))
    product = cpu.load("[Differentiable] double f(float2 v, double y) { return v.x * v.y / y; }").f
    product((1, 2), 3)
    sweeps = pointwise.for_points(ops.guards[product.op].sweeps, 1, False, False)
    assert toolchain.build(sweeps).startswith(b"\x7fELF")
    with pytest.raises(si.SlangError, match="uses gain"):
        build(module.gained)
    with pytest.raises(si.SlangError, match="local arrays"):
        build(module.hoard)
