"""A driver is tested before it is trusted. Each fault here is planted in the kernel of a probe."""

import array

import pytest
import torch
from described import h100
from support import present, whole

import slang_inductor as si
from slang_inductor import ahead_of_time
from slang_inductor.codegen.generate import generate
from slang_inductor.toolchain.choice import toolchain_for
from slang_inductor.toolchain.spirv_module import instructions


@pytest.fixture
def planted(altered, monkeypatch):
    """Edits the probes' Slang until the description `has_changed`."""
    from slang_inductor.runtime.planned import probes

    def plant(right, wrong, has_changed=lambda description: False):
        def run(device, preamble, body, *rest, real=probes._run):
            body = body if has_changed(device.description) else body.replace(right, wrong)
            return real(device, preamble, body, *rest)

        monkeypatch.setattr(probes, "_run", run)
        return altered(name=f"a GPU with {wrong} for {right}")

    return plant


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("math.fma(x, y, -(x * y))", "0.0", "unfused_fma"),
        ("math.sin(x)", "math.sin(x - round(x / 6.2831855) * 6.2831855)", "reorders_floats"),
        ("decode(half_)", "decode((half_ & 0x7c00) == 0 ? 0 : half_)", "loose_half_widening"),
        ("(near,", "(asfloat(asuint(near) & ~0x1fff),", "loose_half_rounding"),
    ],
    ids=["fma", "sines", "flushed halves", "truncated halves"],
)
def test_a_wrong_answer_switches_to_a_safe_path(planted, right, wrong, fault):
    before = present("vulkan").runtime.description.faults
    target = planted(right, wrong, lambda description: fault in description.faults)
    assert {*target.runtime.description.faults} == {*before, fault}


def test_subgroups_that_misbehave_are_not_used(planted):
    target = planted("carry, true, thread", "carry, true, thread ^ 1")
    report = target.check(lambda x: (x.sum(1), x.cumsum(1), x @ x.t()), whole(9, 300).half())
    assert "reductions use no subgroups" in str(report)


def test_matrices_that_multiply_wrongly_are_not_used(planted):
    assert present("vulkan").runtime.description.fragments
    target = planted("sums.Store<BY_ROW>", "sums.Store<CoopMatMatrixLayout.ColumnMajor>")
    assert not target.runtime.description.fragments
    target.check(torch.mm, whole(40, 24).half(), whole(24, 56).half())


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("special * 0.0 + minus(special, special)", "0.0", "test of NaN and infinities"),
        ("math.divide(x, y)", "x * (1 / y)", "test of division and square roots"),
        ("count < words[1]", "count < 65535", "stops loops after 65,535"),
    ],
    ids=["NaN", "division", "loops"],
)
def test_a_fault_with_no_safe_path_is_refused_by_name(planted, right, wrong, message):
    with pytest.raises(si.SlangError, match=message):
        planted(right, wrong).compile(torch.sin)(torch.ones(3))


def test_answers_are_remembered_for_the_driver(altered, monkeypatch):
    from slang_inductor.runtime.devices import open_device
    from slang_inductor.runtime.planned import opening, probes

    target = altered(failing=["trigonometry"], name="a GPU that is opened twice")
    first = target.runtime
    monkeypatch.setattr(probes, "ALL", [lambda device: pytest.fail("It was probed again.")])
    for name in ("probed", "unprobed"):
        monkeypatch.setattr(opening, name, getattr(opening, name).__wrapped__)
    open_device.cache_clear()
    assert target.runtime is not first
    assert "reorders_floats" in target.runtime.description.faults


def multiply_adds(fn, *args):
    """For each Fma in the function's SPIR-V, whether the driver must leave it as it is."""
    device = h100("vulkan")
    [program] = ahead_of_time.programs(fn, args, device)
    for entry in program.kernels:
        for shader in generate(entry.kernel, {}, device).shaders:
            code = [*instructions(array.array("I", toolchain_for(device).build(shader)))]
            kept = {each[1] for each in code if each[0] == 71 and each[2] == 42}  # NoContraction
            yield from (each[2] in kept for each in code if each[0] == 12 and each[4] == 50)


def test_the_driver_may_not_merge_the_parts_of_a_constant_but_may_tune_a_product():
    x = torch.ones(64, 64)
    assert {*multiply_adds(lambda x: x.sin() + x.exp() + x.double().cos(), x)} == {True}
    assert {*multiply_adds(torch.mm, x, x)} == {False}


LOCAL, VISIBLE, COHERENT, CACHED = 1, 2, 4, 8
MEMORY_TYPES = {
    "Renoir": [LOCAL, VISIBLE | COHERENT, LOCAL | VISIBLE | COHERENT, VISIBLE | COHERENT | CACHED],
    "Meteor Lake": [LOCAL, LOCAL | VISIBLE | COHERENT, LOCAL | VISIBLE | CACHED],
}


@pytest.mark.parametrize(("gpu", "is_shared"), [("Renoir", True), ("Meteor Lake", False)])
def test_an_integrated_gpu_gives_results_in_cached_memory(gpu, is_shared):
    present("vulkan")
    from slang_inductor.runtime.vulkan.memory import kinds_among

    types = MEMORY_TYPES[gpu]
    kinds = kinds_among(types, unified=True)
    read = kinds.heaps if kinds.is_shared else kinds.results
    chosen = next(each for wanted in read for each in types if each & wanted == wanted)
    assert kinds.is_shared == is_shared and chosen & CACHED


def test_results_in_memory_that_is_not_coherent_are_refreshed(altered, monkeypatch):
    from slang_inductor.runtime.vulkan import memory

    kinds, refreshed = memory.kinds_among(MEMORY_TYPES["Meteor Lake"], unified=True), []

    def refresh(block, part, real=memory.VulkanBlock.refresh):
        refreshed.append(block._is_coherent or len(part))
        real(block, part)

    monkeypatch.setattr(memory, "kinds_of", lambda hardware: kinds)
    monkeypatch.setattr(memory.VulkanBlock, "refresh", refresh)
    target = altered(name="Meteor Lake")
    assert target.runtime.results is not target.runtime.staging
    refreshed.clear()
    target.check(lambda x: x * 2, whole(256))
    assert refreshed == [1024]
