"""Writes a folder's weights and kernels, and puts its plan together."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy

from slang_inductor.codegen.shader import Shader
from slang_inductor.description import Description
from slang_inductor.exported import files, trees
from slang_inductor.exported.numbers import Number
from slang_inductor.exporting import binaries
from slang_inductor.exporting.buffers import STATUS, BufferList
from slang_inductor.exporting.capture import Captured, Size
from slang_inductor.exporting.cases import SizeCase
from slang_inductor.exporting.families import Family
from slang_inductor.exporting.formulas import Formulas
from slang_inductor.exporting.launches import KernelLaunch
from slang_inductor.exporting.schedules import FamilyDispatch, Status
from slang_inductor.exporting.stages import Stages, staged
from slang_inductor.ir import DType

_MATRIX_FEATURES = {
    DType.FLOAT16: {"cooperativeMatrix", "shaderFloat16"},
    DType.BFLOAT16: {"cooperativeMatrix", "shaderBFloat16CooperativeMatrix"},
}


def assemble(
    captured: Captured, cases: Sequence[SizeCase], families: Sequence[Family], folder: Path
) -> dict[str, Any]:
    """Returns all of the plan but its list of files."""
    formulas = _formulas(captured, cases)
    launches = [launch for case in cases for launch in case.launches]
    kernels = [each.kernel for each in launches if isinstance(each, KernelLaunch)]
    families = [each for each in families if each.is_of_use(kernels)]
    buffers = BufferList(launches, formulas)
    arguments = trees.described(captured.structures[0], buffers.add_ports("input", captured.inputs))
    results = trees.described(captured.structures[1], buffers.add_ports("output", captured.results))
    weights = {name: each for case in cases for name, each in case.weights.items()}
    resetting = dataclasses.replace(cases[0], launches=[*buffers.add_weights(weights, folder)])

    resets = staged(resetting, 1, families, buffers, formulas)
    runs: dict[Family, Stages] = {family: [] for family in families}
    unserved: Number = 1
    for case in cases:
        holds = formulas.all(map(formulas.integer, case.conditions))
        served = formulas.all([unserved, holds])
        for family, stages in staged(case, served, families, buffers, formulas).items():
            runs[family] += stages
        unserved = formulas.all([unserved, formulas.negation(holds)])

    sequences = {family: {"reset": resets[family], "run": runs[family]} for family in families}
    wanted = ((x.shader, each.description) for each in families for x in _all(sequences[each]))
    listing = _KernelList(binaries.write(folder, dict.fromkeys(wanted)), buffers)
    listed = [listing.family(family, sequences[family]) for family in families]
    return {
        "format": files.FORMAT,
        "sizes": [*map(_size, captured.sizes)],
        "conditions": _conditions(captured, formulas, unserved),
        "buffers": buffers.listed,
        "call": {"arguments": arguments, "results": results},
        "formulas": formulas.listed,
        "kernels": listing.kernels,
        "families": listed,
    }


def _formulas(captured: Captured, cases: Sequence[SizeCase]) -> Formulas:
    """The graph and each case have symbols of their own for the sizes."""
    formulas = Formulas(len(captured.sizes))
    for symbols in ({x.symbol: x for x in captured.sizes}, *(each.symbols for each in cases)):
        for at, (symbol, size) in enumerate(symbols.items()):
            shifted = formulas.apply("add", f"${at}", -size.shift)
            value = formulas.apply("div", shifted, size.step)
            known = formulas.symbols.setdefault(symbol, value)
            assert known == value, f"{symbol} stands for two sizes"
            formulas.symbols[size.length(symbol)] = f"${at}"
    return formulas


def _size(size: Size) -> dict[str, Any]:
    low, high, example = map(size.length, (size.low, size.high, size.example))
    return {"name": size.name, "low": low, "high": high, "step": size.step, "example": example}


def _conditions(captured: Captured, formulas: Formulas, unserved: Number) -> list[dict[str, Any]]:
    named = {
        x.symbol: (sympy.Symbol(x.name, integer=True) - x.shift) / x.step for x in captured.sizes
    }
    texts = {
        formulas.integer(x): f"it was traced for {x.xreplace(named)}" for x in captured.conditions
    }
    texts[formulas.negation(unserved)] = "it has no kernels for them"
    return [{"holds": holds, "text": text} for holds, text in texts.items() if holds != 1]


def _all(sequences: Mapping[str, Stages]) -> list[FamilyDispatch]:
    return [each for stages in sequences.values() for stage in stages for each in stage]


class _KernelList:
    """Lists each kernel when a family first dispatches it."""

    def __init__(
        self, built: Mapping[tuple[Shader, Description], binaries.Binary], buffers: BufferList
    ) -> None:
        self._built, self._buffers = built, buffers
        self.kernels: list[dict[str, Any]] = []

    def family(self, family: Family, sequences: Mapping[str, Stages]) -> dict[str, Any]:
        device, shaders = family.description, {each.shader for each in _all(sequences)}
        used = [self._built[shader, device] for shader in shaders]
        needs = {name for each in used for name in each.needs}
        fragments = (each for each in device.fragments if needs >= _MATRIX_FEATURES[each.dtype])
        return {
            "name": family.name,
            "api": device.target,
            "vendor": family.vendor,
            "driver": family.driver,
            "devices": [*family.devices],
            "threads": max((each.threads for each in shaders), default=1),
            "shared_bytes": max((each.shared_bytes for each in used), default=0),
            "subgroup": max((each.subgroup for each in used), default=0),
            "matrices": [[str(each.dtype), each.m, each.n, each.k] for each in fragments],
            "needs": sorted(needs),
        } | {
            name: [[self._dispatch(each, device) for each in stage] for stage in stages]
            for name, stages in sequences.items()
        }

    def _dispatch(self, dispatch: FamilyDispatch, device: Description) -> dict[str, Any]:
        binary = self._built[dispatch.shader, device]
        kernel = {
            "name": dispatch.shader.name,
            "file": binary.path,
            "subgroup": binary.subgroup,
            "checks": [[each.failure, each.message] for each in dispatch.checks],
        }
        self.kernels += [] if kernel in self.kernels else [kernel]
        at = self.kernels.index(kernel)
        if dispatch.checks:
            self._buffers.grow(STATUS, 4 * (at + 1))
        return {
            "kernel": at,
            "waits": dispatch.waits,
            "groups": dispatch.groups,
            "work": dispatch.work,
            "arguments": [
                [STATUS, 4 * at] if isinstance(x, Status) else x for x in dispatch.arguments
            ],
        }
