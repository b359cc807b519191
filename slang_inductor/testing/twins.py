"""Runs a function in eager mode and compiled, each on its own copy of the arguments."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from slang_inductor import calling
from slang_inductor.report.collect import Collector
from slang_inductor.report.model import Report
from slang_inductor.runtime.observer import observing

# A whole model's rounding, as a share of each element and of the tensor's largest.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def _outcome(
    fn: Callable[..., Any],
    arguments: tuple[Sequence[Any], Mapping[str, Any]],
    prepare: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> dict[str, Any]:
    # Only a leaf can be copied, so a tensor with a history gives way to one without.
    known = {
        id(each): copy.deepcopy(each.detach()).requires_grad_()
        for each in calling.tensors_in(arguments)
        if not each.is_leaf
    }
    fn, (args, kwargs) = copy.deepcopy((fn, arguments), known)
    given = pytree.tree_leaves_with_path({"args": args, "kwargs": kwargs})
    tensors = {pytree.keystr(path): each for path, each in given if torch.is_tensor(each)}
    owner = getattr(fn, "__self__", fn)
    for module in (owner, *(each for _, each in given)):
        if isinstance(module, torch.nn.Module):
            state = (*module.named_parameters(), *module.named_buffers())
            tensors |= {f"{type(module).__name__}.{name}": each for name, each in state}
    with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
        result = prepare(fn)(*args, **kwargs)
        leaves = calling.leaves_behind(result)
        gradients = calling.backward(result, _cotangent)
    found = {f"result{pytree.keystr(p)}": x for p, x in pytree.tree_leaves_with_path(result)}
    found |= {f"{name} after the call": each for name, each in tensors.items()}
    # What a function only refers to is not copied, so both runs have the same tensor.
    names = {each: name for name, each in tensors.items()}
    for leaf, gradient in zip(leaves, gradients, strict=True):
        name = names.get(leaf) or f"the {tuple(leaf.shape)} tensor at {id(leaf):#x}"
        found[f"the gradient of {name}"] = gradient
    return found


def _cotangent(output: torch.Tensor) -> torch.Tensor:
    """With ones, the gradient through a softmax or a norm would be zero and prove nothing."""
    return torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(
        output
    )


def _difference(actual: Any, expected: Any, rtol: float | None, atol: float | None) -> str | None:
    if actual is None and torch.is_tensor(expected):
        actual = torch.zeros_like(expected)
    if expected is None and torch.is_tensor(actual):
        expected = torch.zeros_like(actual)
    if not isinstance(expected, torch.Tensor | int | float):
        return None
    expected = torch.as_tensor(expected).detach()
    share = _TOLERANCES.get(expected.dtype.to_real(), 0)
    largest = expected.abs().nan_to_num(0, 0).max().item() if share and expected.numel() else 0
    try:
        torch.testing.assert_close(
            torch.as_tensor(actual),
            expected,
            rtol=share if rtol is None else rtol,
            atol=share * max(largest, 0.1) if atol is None else atol,
            equal_nan=True,
        )
    except AssertionError as error:
        return str(error)
    return None


def run(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any] | None,
    rtol: float | None,
    atol: float | None,
) -> tuple[Report, str | None]:
    """Returns what was compiled, and the first difference from eager if there is one."""
    fn = calling.original(fn)
    expected = _outcome(fn, (args, kwargs), lambda own: own)
    # Dynamo makes a size dynamic once it has seen another, perhaps in another test.
    torch.compiler.reset()
    chosen = {"fallback_random": True, **(options or {})}
    with observing(Collector()) as collector:
        actual = _outcome(fn, (args, kwargs), lambda own: calling.compiled(own, chosen))
    for name in {**expected, **actual}:
        if difference := _difference(actual.get(name), expected.get(name), rtol, atol):
            return collector.report, f"Compiled, {name} differs from eager's. {difference}"
    return collector.report, None
