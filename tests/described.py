"""Compiling for GPUs that are not there."""

import dataclasses

from support import ROOT, absent

import slang_inductor as si
from slang_inductor import ahead_of_time
from slang_inductor.codegen.generate import generate
from slang_inductor.codegen.schedules import heuristics
from slang_inductor.description import Description
from slang_inductor.program import saving
from slang_inductor.toolchain.choice import toolchain_for


def saved_file(name, target="vulkan"):
    return ROOT / f"tests/data/devices/{name}-{target}.json"


def saved(name, target="vulkan"):
    return saving.loads(saved_file(name, target).read_text(), Description)


def h100(target):
    return saved("h100", target)


def toolchain(device):
    try:
        return toolchain_for(device)
    except si.SlangError as error:
        absent("nvrtc", error)


def compile_for_cuda(device, fn, *args, **changes):
    """Returns the Slang of the function's kernels, under the heuristic's schedules, changed."""
    build, shaders = toolchain(device).build, []
    for program in ahead_of_time.programs(fn, args, device):
        for entry in program.kernels:
            schedule = dataclasses.replace(heuristics.choose(entry.kernel, {}, device), **changes)
            shaders += generate(entry.kernel, {}, device, schedule=schedule).shaders
    assert all(build(shader).startswith(b"\x7fELF") for shader in shaders)
    return [shader.source for shader in shaders]
