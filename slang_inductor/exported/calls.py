"""Holds a call's arguments to the plan, and finds its sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from slang_inductor.errors import ArgumentError
from slang_inductor.exported import numbers, trees
from slang_inductor.exported.files import Plan

DTYPES = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}

Given = Sequence[tuple[trees.Tree, Any]]
"""Each leaf of the arguments, with what the caller gave for it."""


def sizes_in(plan: Plan, given: Given) -> tuple[int, ...]:
    """Each is the first length, or int, that stands for it."""
    found: dict[numbers.Number, Any] = {}
    for leaf, each in given:
        if "number" in leaf:
            found.setdefault(leaf["number"], each)
        elif "buffer" in leaf:
            wanted = plan["buffers"][leaf["buffer"]]
            dtype, rank = DTYPES[wanted["dtype"]], len(wanted["shape"])
            if not (torch.is_tensor(each) and each.dtype is dtype and each.dim() == rank):
                kind = f"{each.dtype} with {each.dim()}" if torch.is_tensor(each) else type(each)
                raise ArgumentError(
                    f"{wanted['name']} must be a tensor of {dtype} with {rank} dimensions, and is "
                    f"{kind}."
                )
            for number, length in zip(wanted["shape"], each.shape, strict=True):
                found.setdefault(number, length)
    return tuple(found[f"${at}"] for at in range(len(plan["sizes"])))


def values_at(plan: Plan, sizes: tuple[int, ...]) -> list[int]:
    for size, each in zip(sizes, plan["sizes"], strict=True):
        low, high, step = each["low"], each["high"], each["step"]
        if not isinstance(size, int) or size not in range(low, high + 1, step):
            raise ArgumentError(
                f"{each['name']} is {size!r}, which is out of range. The model was exported for "
                f"{low} to {high}, in steps of {step}."
            )
    values = numbers.values_of(sizes, plan["formulas"])
    for each in plan["conditions"]:
        if not numbers.value(each["holds"], values):
            raise ArgumentError(f"The model does not take the sizes {sizes}: {each['text']}.")
    return values


def plain_value(leaf: trees.Tree, values: Sequence[int]) -> Any:
    """Of a leaf that is no tensor."""
    if "number" in leaf:
        return numbers.value(leaf["number"], values)
    return float(leaf["float"]) if "float" in leaf else leaf["constant"]


def check(
    plan: Plan,
    given: Given,
    values: Sequence[int],
    shapes: Mapping[int, tuple[int, ...]],
    resident: torch.device | None,
) -> None:
    """Tensors may be on the CPU, or on the `resident` device."""
    for leaf, each in given:
        if "buffer" not in leaf:
            wanted = plain_value(leaf, values)
            is_plain = isinstance(each, int | float | str | None)
            if not (is_plain and (each == wanted or repr(each) == repr(wanted))):  # It may be NaN.
                raise ArgumentError(f"The model was exported for {wanted!r} where it got {each!r}.")
            continue
        name, shape = plan["buffers"][leaf["buffer"]]["name"], shapes[leaf["buffer"]]
        if each.shape != shape:
            raise ArgumentError(f"{name} must have shape {shape}, and has {tuple(each.shape)}.")
        if each.layout is not torch.strided or not (each.is_cpu or each.device == resident):
            raise ArgumentError(
                f"{name} must be a dense tensor on the CPU, or on the slang device that the model "
                f"was loaded on. It is on {each.device}."
            )
