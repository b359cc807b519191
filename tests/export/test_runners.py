"""Both runners on a stored export of format 1, whole and damaged. Nothing is compiled by Slang."""

import dataclasses
import random
import re
import shutil
import subprocess
from pathlib import Path

import exports
import pytest
import torch
from exports import SOURCES, STORED, STRICT, Tally, compile_c, replanned, run, sanitized_runner
from support import absent, counting, present, run_python

import slang_inductor as si
from slang_inductor.exported import numbers

CALLS = [torch.tensor(each) for each in ([1, 2, 9], [0, 3], [4, 4, 4, 5, 6, -1])]
NO_LAYERS = {"VK_LOADER_LAYERS_ENABLE": ""}


@pytest.fixture(autouse=True)
def _needs_vulkan():
    present("vulkan")


@pytest.mark.quick
def test_an_export_of_format_1_still_runs(tmp_path):
    eager, loaded = Tally(), si.load_exported(STORED)
    expected = [[eager(each).clone()] for each in CALLS] + [[Tally()(CALLS[0])]]
    with counting() as counted:
        results = [[loaded(each)] for each in CALLS]
        loaded.reset()
        torch.testing.assert_close([*results, [loaded(CALLS[0])]], expected)
    assert counted["launches"] and not counted["kernels_compiled"]
    calls = [CALLS[:1], *(("--sizes", len(each), each) for each in CALLS[1:])]
    calls.append(("--reset", "--sizes", 3, CALLS[0]))
    torch.testing.assert_close(exports.from_c(STORED, tmp_path, calls, expected), expected)


def test_a_run_whose_arguments_take_several_updates(tmp_path):
    def repeat(plan):
        plan["families"][0]["run"] *= 1500

    folder, expected = replanned(STORED, tmp_path, repeat), 1500 * (Tally()(CALLS[0]) - 1) + 1
    assert si.load_exported(folder)(CALLS[0]).equal(expected)
    assert exports.from_c(folder, tmp_path, [CALLS[:1]], [[expected]])[0][0].equal(expected)


def test_loading_imports_no_compiler_and_serves_the_slang_device():
    script = f"""
        import sys, torch, slang_inductor as si
        model = si.load_exported({str(STORED)!r})
        print(model(torch.tensor([1, 2]))[0].item())
        heavy = "torch._dynamo", "torch._inductor", "sympy", "slangpy", "safetensors"
        print([name for name in heavy if name in sys.modules], si.counters()["kernels_compiled"])
        indices = torch.tensor([7, 0, 1, 2, 3]).to(si.device())
        for given in (indices[:2], indices[1:3], indices[::2]):
            before = si.counters()["bytes_from_device"]
            result = model(given)
            print(result.device, si.counters()["bytes_from_device"] - before, result[0].item())
    """
    lines = run_python("-W", "ignore", "-c", script).splitlines()
    assert lines[-5:] == ["13.0", "[] 0", "slang:0 0 41.0", "slang:0 0 45.0", "slang:0 0 89.0"]


def test_the_runner_is_a_small_guest_in_c_and_in_cpp(tmp_path):
    library = [*SOURCES.glob("si_*.c")]
    compile_c(
        *STRICT, "-std=c++11", "-fsyntax-only", "-x", "c++", *SOURCES.glob("*.c"), compiler="c++"
    )
    compile_c("-r", *library, "-o", tmp_path / "si.o")
    listed = subprocess.run(["objdump", "-t", tmp_path / "si.o"], capture_output=True, text=True)
    assert "vkCmdDispatch" in listed.stdout
    assert not re.findall(r" O \.(?:data|bss)\s.*", listed.stdout)
    assert not re.findall(
        r"\b(?:exit|abort|vkAllocate|vkCreateBuffer|vkWait|vkQueue)\w*", listed.stdout
    )

    watched = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=fopen"
    sources = Path(__file__).with_name("guest.c"), SOURCES / "sample_host.c", tmp_path / "si.o"
    compile_c(f"-I{SOURCES}", *sources, watched, "-lvulkan", "-lm", "-o", tmp_path / "guest")
    *errors, results = run(tmp_path / "guest", STORED).splitlines()
    assert results.split() == ["5", "45", "9", "53"]
    wanted = (
        "Call si_attach first",
        "portable kernels need bufferDeviceAddress to be enabled",
        "workspace needs .* and 0 are bound",
        "indices needs an address that is a multiple of 16",
        r"indices.shape\[0\] is 7, which is out of range",
        "indices needs 48 bytes at these sizes, and 32 are bound",
        "result is written, and overlaps indices",
    )
    assert all(re.search(*pair) for pair in zip(wanted, errors, strict=True))


def refused_by_both(folder, message):
    with pytest.raises(si.SlangError, match=message):
        si.load_exported(folder)
    assert re.search(message, run(sanitized_runner(), folder, succeeds=False, **NO_LAYERS))


DAMAGE = {
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "longer": lambda content: content + bytes(4),
    "one bit": lambda content: content[:-60] + bytes([content[-60] ^ 1]) + content[-59:],
}


@pytest.mark.parametrize("pattern", ["plan.json", "weights.safetensors", "kernels/*.spv"])
def test_a_damaged_file_is_named(pattern, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "model")
    content = (file := min(folder.glob(pattern))).read_bytes()
    for damage in DAMAGE.values():
        file.write_bytes(damage(content))
        refused_by_both(folder, f"{file.name} is truncated or edited")
    file.unlink()
    refused_by_both(folder, f"{file.name}.*No such file|No such file.*{file.name}")


def with_family(**changes):
    return lambda plan: plan["families"][0].update(changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: plan.update(format=2), "has format 2, and this r.* reads up to format 1"),
        (lambda plan: plan["files"][0].update(path="../other"), "path|outside its folder"),
        (lambda plan: plan["buffers"][4].update(bytes=16), "not a valid plan.*piece"),
        (lambda plan: plan["formulas"].append(["exec", 1]), "not a valid plan"),
        (with_family(needs=["shaderInt64", "shaderMagic"]), "portable kernels need shaderMagic"),
        (with_family(shared_bytes=2**30), "need 1073741824 bytes of shared memory"),
        (with_family(threads=4096), "need groups of 4096 threads"),
        (with_family(subgroup=256), "need subgroups of 256"),
        (with_family(matrices=[["float16", 3, 3, 3]]), "need .* matrices"),
        (with_family(vendor=1), "need another device or driver"),
        (with_family(api="metal"), "cannot run this model"),
    ],
)
def test_a_plan_that_cannot_run_here_says_why(change, message, tmp_path):
    refused_by_both(replanned(STORED, tmp_path, change), message)


def test_no_plan_makes_the_c_runner_leave_its_memory(tmp_path):
    """These are sealed, so they get past the checksum. With no driver, no kernel runs on them."""
    draws = random.Random(0)
    strange = [-1, 2**63 - 1, 2**70, 1.5, "$9999", "$-1", "", "\\", None, [], [[]], {}, [0] * 9]

    def places(part):
        keys = (
            part if isinstance(part, dict) else range(len(part)) if isinstance(part, list) else ()
        )
        return [each for key in keys for each in ((part, key), *places(part[key]))]

    def change(plan):
        owner, key = draws.choice(places(plan)[1:])
        owner[key] = draws.choice(strange)

    folders = (replanned(STORED, tmp_path, change) for _ in range(40))
    outputs = [run(sanitized_runner(), x, succeeds=False, VK_DRIVER_FILES="/none") for x in folders]
    assert sum("not a valid plan" in each for each in outputs) > 20


def test_both_runners_compute_formulas_alike(tmp_path):
    whole, reals = [-7, -2, 0, 3, 7], [*map(numbers.bits_of, (0.5, 2.5, 7.0, 1e30))]
    formulas = [
        ["real", -7],
        ["choose", 0, 1, 2],
        ["choose", -5, 1, 2],
        ["ffloor", numbers.bits_of(-0.5)],
    ]
    for op in numbers.OPS.keys() - {"choose", "real"}:
        is_unary = op in ("fsqrt", "flog2", "ffloor", "fround", "fwhole", "fsingle")
        operands = reals if op.startswith("f") else whole
        pairs = [[a] if is_unary else [a, b] for a in operands for b in operands[:3]]
        formulas += [[op, *each] for each in pairs]

    def as_a_shape(plan):
        first = len(plan["sizes"]) + len(plan["formulas"])
        plan["formulas"] += formulas
        plan["buffers"][3]["shape"] = [f"${first + at}" for at in range(len(formulas))]

    listed = run(sanitized_runner(), replanned(STORED, tmp_path, as_a_shape), **NO_LAYERS)
    shape = re.search(r"result: .* of float32, (.*)", listed)[1]
    assert [*map(int, shape.split(" x "))] == numbers.values_of([], formulas)


def test_bad_arguments_in_python():
    model, indices = si.load_exported(STORED), CALLS[0]
    for args, message in [
        ((torch.zeros(7).long(),), r"indices.shape\[0\] is 7, .* exported for 2 to 6"),
        ((indices.int(),), "indices must be a tensor of torch.int64 with 1 dimensions"),
        ((indices.to("meta"),), "indices must be a dense tensor on the CPU"),
        ((indices, indices), "args must have 1 items"),
    ]:
        with pytest.raises(si.SlangError, match=message):
            model(*args)
    with pytest.raises(IndexError, match="out of bounds for a dimension of size 10"):
        model(indices + 1)
    model.reset()
    torch.testing.assert_close(model(indices), Tally()(indices))


def test_bad_arguments_in_c(tmp_path):
    given, result = tmp_path / "in.bin", tmp_path / "out.bin"
    given.write_bytes((CALLS[0] + 1).numpy().tobytes())
    for arguments, message in [
        (("--sizes", 1, given, result), r"indices.shape\[0\] is 1, .* exported for 2 to 6"),
        (("--sizes", "2,2", given, result), "--sizes takes 1 numbers"),
        (("--sizes", 2, given, result), "in.bin is too long"),
        ((given,), "A file for result is missing"),
        (("--family", "nvidia"), "It has no nvidia kernels"),
        ((given, result), "out of bounds for a dimension of size 10, in kernel slang_"),
    ]:
        output = run(sanitized_runner(), STORED, *arguments, succeeds=False, **NO_LAYERS)
        assert re.search(message, output) and not result.exists()


def test_both_refuse_a_driver_that_cuts_loops_short(monkeypatch):
    driver = next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"), "/none")
    output = run(
        sanitized_runner(), STORED, succeeds=None, VK_DRIVER_FILES=str(driver), **NO_LAYERS
    )
    if "Mesa 22." not in output:
        absent("old-lavapipe", "Debian 12's mesa-vulkan-drivers is not installed")
    assert "may stop loops" in output
    here = present("vulkan").runtime
    old = dataclasses.replace(here.hardware, driver="llvmpipe Mesa 22.3.6 (LLVM 15.0.6)")
    monkeypatch.setattr(here, "hardware", old)
    with pytest.raises(si.SlangError, match=r"Mesa 22\.3\.6 may stop loops"):
        si.load_exported(STORED)
