"""What is particular to Direct3D. `.ci/direct3d` runs these on vkd3d."""

import ctypes
import dataclasses
import os
import re
import subprocess

import pytest
import torch
from support import absent, assert_same, counting, every_pair, present, run_python, whole
from torch._inductor.utils import fresh_cache

import slang_inductor as si
from slang_inductor.commands import check, doctor
from slang_inductor.runtime.d3d12 import adapters, api, memory, queue
from slang_inductor.runtime.devices import open_device
from slang_inductor.runtime.planned.interface import Entry

pytestmark = pytest.mark.direct3d
KERNEL = "[AutoPyBindCUDA] [CUDAKernel]"


def two_kernels(x):
    return (x.cumsum(1) * 2).amax(0) + 1


@pytest.fixture
def changed(d3d12, monkeypatch):
    """Makes the target open an adapter that is described otherwise."""

    def change(**changes):
        adapter = dataclasses.replace(d3d12.runtime.adapter, **changes)
        monkeypatch.setattr(adapters, "listed", lambda: [adapter])
        open_device.cache_clear()
        return d3d12

    with fresh_cache():
        yield change
    open_device.cache_clear()


def claims_about_the_header():
    for name, fields in api.STRUCTS.items():
        ours, theirs = type(api.new(name)), f"D3D12_{name.partition('/')[0]}"
        yield f"sizeof({theirs}) == {ctypes.sizeof(ours)}"
        for path in re.findall(r"\b[a-zA-Z][\w.]*", fields):
            field = getattr(ours, path.rpartition(".")[2])
            yield f"offsetof({theirs}, {path}) == {field.offset}"
            yield f"sizeof((({theirs}*)0)->{path}) == {field.size}"
    for interface in (each for each in api.INTERFACES if "DXGI" not in each):
        for method, position in api.positions(interface).items():
            yield f"offsetof({interface}Vtbl, {method}) == 8 * {position}"
    for name, value in vars(api).items():
        if re.fullmatch(r"[A-Z]\w+", name) and isinstance(value, int):
            yield f"D3D12_{name} == {value}"


def test_our_declarations_agree_with_microsofts_header():
    if not (folder := os.environ.get("VKD3D_FOLDER")):
        absent("d3d12", "Microsoft's headers come with .ci/install-vkd3d.")
    lines = ["#include <stddef.h>", "#include <wsl/winadapter.h>", "#include <directx/d3d12.h>"]
    lines += (f'_Static_assert({claim}, "{claim}");' for claim in claims_about_the_header())
    paths = (f"-I{folder}/include/{each}" for each in ("", "wsl/stubs", "directx"))
    command = ["cc", "-fsyntax-only", "-xc", "-", *paths]
    done = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert len(lines) > 200 and done.returncode == 0, done.stderr


def mixed_work(x, bytes_, halves, which):
    gathered = torch.zeros(7).index_add(0, which, x[0])
    return x.softmax(1), x.cumsum(1), x.argmax(0), gathered, bytes_[1:] * 3, halves.t() + 1


@pytest.mark.parametrize(
    "changes", [{"is_shared": False}, {"subgroup_size": 1}], ids=["discrete", "no subgroups"]
)
def test_other_kinds_of_adapter(changed, changes):
    target = changed(**changes)
    inputs = whole(40, 300), whole(99, dtype=torch.int8), whole(9, 13, dtype=torch.float16)
    target.check(mixed_work, *inputs, torch.randint(7, (300,)))
    is_mapped = {bool(block.pointer) for block in target.runtime.heaps.blocks}
    assert is_mapped == {target.runtime.adapter.is_shared}
    assert target.runtime.description.subgroup_size == target.runtime.adapter.subgroup_size


def test_a_heap_past_a_buffers_limit(changed):
    target = changed(allocation_limit=2**16)
    target.check(lambda x, y, z: (x * y + z).cumsum(1), *(whole(100, 128) for _ in range(3)))
    assert len(target.runtime.heaps.blocks) == 4


def test_the_same_bytes_move_as_on_vulkan(d3d12):
    def fn(x, rows, table):
        rows[3:5] += table[40:42] * x.sum(0)
        return (x @ table[:8]).relu()

    counts = []
    for target in (d3d12, present("vulkan")):
        with counting() as counted:
            target.check(fn, whole(6, 8), whole(20, 8), whole(100, 8))
        counts.append([counted[x] for x in ("submits", "bytes_to_device", "bytes_from_device")])
    assert counts[0] == counts[1] and all(counts[0])


def test_one_recording_serves_every_call_and_size(d3d12, monkeypatch):
    fn = d3d12.compile(two_kernels, dynamic=True)
    fn(whole(12, 20))
    monkeypatch.setattr(queue, "_List", None)
    for x in (whole(12, 20), whole(13, 22)):
        assert_same(fn(x), two_kernels(x))


def test_a_list_in_flight_is_not_submitted_again(d3d12, monkeypatch):
    """Microsoft's runtime would remove the device. vkd3d lets it pass."""
    device = d3d12.runtime
    work = device.queue.record_dispatches(list[Entry](), None, 0)
    with monkeypatch.context() as patch:
        patch.setattr(device.queue, "completed", lambda: 0)
        for _ in range(3):
            last = device.exclusively(device.queue.submit, [work], None)
    device.queue.wait(last)
    device.queue.wait(device.exclusively(device.queue.submit, [work], None))
    assert len(work.lists) == 3


def test_sums_of_64_bits_need_no_64_bit_atomics(d3d12):
    def add_up(x, at):
        return torch.zeros(3, dtype=x.dtype).index_put((at,), x, accumulate=True)

    at = torch.randint(3, (500,))
    terms, total = torch.randint(-(2**50), 2**50, (500,)), torch.zeros(1, dtype=torch.int64)
    module = d3d12.load("""import slangpy;
        void add(int64_t term, AtomicTensor<int64_t, 1> total) { total.add({ 0 }, term); }""")
    with d3d12.launching():
        module.add(terms, total)
    assert total == terms.sum()
    report = d3d12.check(add_up, torch.randn(500).double(), at, fallbacks=["index_put"])
    assert report.fallbacks
    d3d12.check(lambda x, at: x.scatter_add(0, at, x) * 2, whole(500).double(), at, fallbacks=[""])


def test_an_adapter_below_the_floor_is_refused_and_listed(changed, capsys):
    target = changed(missing=("Shader Model 6.0",))
    with pytest.raises(Exception, match=r"lacks Shader Model 6\.0\. Update its driver"):
        target.compile(torch.sin)(torch.ones(2))
    doctor.run()
    assert re.search(r"d3d12_device .*\n  0: .*lacks Shader Model", capsys.readouterr().out)


def test_the_choice_of_an_adapter(d3d12):
    kinds = {"Basic Render": "software", "Iris": "integrated", "Radeon": "discrete"}
    real = d3d12.runtime.adapter
    offered = [dataclasses.replace(real, name=name, kind=kind) for name, kind in kinds.items()]
    chosen = [adapters.choose(offered, each).name for each in (None, "0", "iris")]
    assert chosen == ["Radeon", "Basic Render", "Iris"]
    with pytest.raises(Exception, match="No Direct3D adapter matches d3d12_device='GeForce'"):
        d3d12.compile(torch.sin, d3d12_device="GeForce")(torch.ones(2))


def test_running_out_of_memory(changed, monkeypatch):
    target = changed(driver="one with little memory")
    fn, x = target.compile(two_kernels), whole(1200, 2000)
    target.check(two_kernels, whole(3, 4))
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="no room"):
        patch.setattr(memory, "new_buffer", lambda *_: api.check(0x8007000E, "it"))
        fn(x)
    assert_same(fn(x), two_kernels(x))


def test_a_removed_device(changed, monkeypatch):
    target = changed(driver="one that hangs")
    fn, x = target.compile(two_kernels), whole(12, 20)
    fn(x)
    answers, real = (
        {"GetCompletedValue": 2**64 - 1, "GetDeviceRemovedReason": 0x887A0006},
        api.ComObject.call,
    )
    monkeypatch.setattr(
        api.ComObject, "call", lambda own, name, *rest: answers.get(name) or real(own, name, *rest)
    )
    for _ in range(2):
        with pytest.raises(si.SlangError, match=r"was removed .* longer than Windows allows"):
            fn(x)


NARROW = f"""
{KERNEL} void narrow(
    TensorView<half> h, TensorView<uint8_t> u, TensorView<int16_t2> s, TensorView<bool> b)
{{
    let i = cudaThreadIdx().x;
    h[i] = (h[i] * half(0.1) + half(u[i])) * h[i];
    u[i] = (u[i] + uint8_t(200)) >> uint8_t(1);
    s[i] = s[i] * int16_t(3000) / int16_t(7);
    b[i] = !b[i];
}}
double4 doubles(double x)
{{
    return {{ sqrt(x), floor(x), round(x), length(double2(x, 0.5l * x)) }};
}}
int3 recast(half2 h)
{{
    return {{ asuint16(h).y, asint16(h.x), int(asfloat16(uint16_t(0x4400))) }};
}}
double stepped(double x) {{ return fmod(x, 3.0l); }}
{KERNEL} void pointed(TensorView<float> x) {{ *x.data_ptr() = 1; }}
{KERNEL} void wide(TensorView<int64_t> x) {{ int64_t old; x.InterlockedMax(0, 5, old); }}
"""


def test_numbers_of_8_and_16_bits_wrap_and_round_at_each_step(d3d12):
    h, u = torch.randn(63).half(), torch.randint(256, (63,), dtype=torch.uint8)
    s, b = torch.randint(-99, 99, (63, 2), dtype=torch.int16), torch.rand(63) < 0.5
    tenth = torch.tensor(0.1).half()
    wanted = (
        (h * tenth + u.half()) * h,
        (u + 200) >> 1,
        (s * 3000).div(7, rounding_mode="trunc"),
        ~b,
    )
    with d3d12.launching():
        d3d12.load(NARROW).narrow(h, u, s, b).launchRaw((63, 1, 1), (1, 1, 1))
    assert_same((h, u, s, b), wanted, exact=True)
    pair = torch.tensor([-2, -1]).half()
    assert d3d12.load(NARROW).recast(pair).tolist() == [0xBC00, -0x4000, 4]


def test_doubles_are_not_turned_into_floats(d3d12):
    x = torch.mul(*every_pair([1e-300, 1e-9, 1, 3e9, 1e140], [0.3, 2.5, 3.7], torch.float64))
    wanted = torch.stack([x.sqrt(), x.floor(), x.round(), (1.25 * x * x).sqrt()], 1)
    with d3d12.launching():
        torch.testing.assert_close(d3d12.load(NARROW).doubles(x), wanted, rtol=1e-15, atol=0)


def test_a_copy_keeps_its_value_when_its_source_changes(d3d12):
    module = d3d12.load("""float before(float x, int at, int rounds)
    {
        float list[2];
        for (int i = 0; i < 2; i++) list[i] = x + i;
        float sum = 0;
        for (int round = 0; round < rounds; round++)
        {
            let copy = list;
            for (int i = 0; i < 2; i++) list[i] = 100 + round;
            sum += copy[at];
        }
        return sum;
    }""")
    with d3d12.launching():
        assert module.before(torch.tensor([3.0]), 1, 2).tolist() == [104]


def test_a_matrix_in_a_struct_is_not_transposed(d3d12, caplog):
    """Slang's derivatives keep their operands in structs."""
    module = d3d12.load("""[Differentiable] float2 turned(float2 v, no_diff float a)
    {
        return mul(float2x2(a, 2 * a, 3 * a, 4 * a), v);
    }""")
    v = torch.ones(2, requires_grad=True)
    with d3d12.launching():
        module.turned(v, 1.0).sum().backward()
    assert v.grad.tolist() == [4, 6] and "forward mode" not in caplog.text


def test_a_gradient_that_needs_64_bit_atomics_takes_forward_mode(d3d12, caplog):
    module = d3d12.load("""import slangpy;
        [Differentiable] double squared(DiffTensor<double, 1> table, int at)
        {
            return table[at] * table[at];
        }""")
    table = torch.arange(3.0).double().requires_grad_()
    with d3d12.launching():
        module.squared(table, torch.tensor([2, 1, 2])).sum().backward()
    assert table.grad.tolist() == [0, 2, 8]
    assert "bwd_diff of squared does not compile for this device" in caplog.text


def test_doctors_check_probes_doubles_too(d3d12, monkeypatch, capsys):
    monkeypatch.setattr(check, "CHECKS", {})
    assert check.report(d3d12.runtime)
    assert re.search("ok +probe of doubles", capsys.readouterr().out)


def test_an_adapter_without_doubles(changed):
    target = changed(has_float64=False)
    assert target.check(lambda x: x.sin().double() / 3, whole(9), fallbacks=[""]).fallbacks
    with pytest.raises(si.SlangError, match="slang_doubles needs float64"):
        target.load(NARROW).doubles(torch.ones(2).double())


def test_what_shader_model_6_lacks_is_refused_by_name(d3d12):
    module, one = d3d12.load(NARROW), ((1, 1, 1), (1, 1, 1))
    with pytest.raises(si.SlangError, match="no fmod of doubles"):
        module.stepped(torch.ones(2).double())
    with pytest.raises(si.SlangError, match="no pointers"):
        module.pointed(torch.ones(2)).launchRaw(*one)
    with pytest.raises(si.SlangError, match="no 64-bit atomics"):
        module.wide(torch.ones(2).long()).launchRaw(*one)


def test_a_small_transformer_trains_on_the_device(d3d12):
    script = """
        import copy, pytest, torch, slang_inductor as si
        from torch import nn

        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
        model = nn.Sequential(nn.Embedding(20, 32), layer, nn.Linear(32, 20))
        tokens = torch.randint(20, (4, 12))

        def losses(model, tokens, forward):
            optimizer, found = torch.optim.AdamW(model.parameters(), 1e-2), []
            for _ in range(15):
                loss = nn.functional.cross_entropy(forward(tokens).mT, tokens.roll(1, 1))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                found.append(loss.item())
            return found

        device = si.device("d3d12")
        ours = copy.deepcopy(model).to(device)
        found = losses(ours, tokens.to(device), torch.compile(ours, backend="slang"))
        assert found == pytest.approx(losses(model, tokens, model), rel=2e-3)
        assert found[-1] < found[0] / 2, found
        assert si.counters()["cpu_fallbacks"] == 0
        assert si.counters()["launches"] > 500 and si.device() == device
        with pytest.raises(si.SlangError, match="runs on d3d12, and not on vulkan"):
            si.device("vulkan")
    """
    run_python("-c", script)


@pytest.mark.parametrize("suffix", ["dxil", "hlsl"])
def test_an_export_runs(d3d12, tmp_path, monkeypatch, suffix):
    model = torch.nn.Sequential(
        torch.nn.Embedding(30, 16), torch.nn.Linear(16, 8), torch.nn.Softmax(1)
    )
    shapes = ({0: torch.export.Dim("length", min=2, max=40)},)
    with monkeypatch.context() as patch:
        patch.setattr("slang_inductor.toolchain.windows.is_present", lambda: suffix == "dxil")
        si.export(model, (torch.arange(8),), tmp_path, shapes, {"target": "d3d12"})
    assert {each.suffix for each in tmp_path.glob("kernels/*")} == {f".{suffix}"}
    assert len([*tmp_path.rglob("*.hlsl")]) == len([*tmp_path.glob("kernels/*")])
    loaded, tokens = si.load_exported(tmp_path), torch.randint(30, (21,))
    with d3d12.launching():
        assert_same(loaded(tokens), model(tokens).detach())
    with pytest.raises(IndexError, match="out of bounds"):
        loaded(tokens + 30)
