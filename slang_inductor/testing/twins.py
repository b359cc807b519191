"""Runs a function in eager mode and compiled, each on its own copy of the arguments."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from slang_inductor import calling, contents
from slang_inductor.report.collect import Collector
from slang_inductor.report.summary import Report
from slang_inductor.runtime import draws
from slang_inductor.runtime.observer import Observer, observing
from slang_inductor.testing import comparison

_GRADIENT = "the gradient of"


def _outcome(
    fn: Callable[..., Any],
    arguments: tuple[Sequence[Any], Mapping[str, Any]],
    prepare: Callable[[Callable[..., Any]], Callable[..., Any]],
    watcher: Observer,
) -> dict[str, Any]:
    # Only a leaf can be copied, so a tensor with a history gives way to one without.
    known = {
        id(each): copy.deepcopy(each.detach()).requires_grad_()
        for each in contents.tensors(arguments).values()
        if not each.is_leaf
    }
    fn, (args, kwargs) = copy.deepcopy((fn, arguments), known)
    given = _tensors(fn, args, kwargs)
    with draws.undone():
        with observing(watcher):
            result = prepare(fn)(*args, **kwargs)
        leaves = calling.leaves_behind(result)
        # Stored snapshots list no backward for results that are all inside other objects.
        is_listed = any(each.grad_fn is not None for each in calling.tensors_in(result))
        with observing(watcher if is_listed else Observer()):
            gradients = calling.backward(result, _cotangent)
    found = dict(contents.parts(result, "result"))
    tensors = given | _tensors(fn, args, kwargs)
    found |= {f"{name} after the call": each for name, each in tensors.items()}
    # What a function only refers to is not copied, so both runs have the same tensor.
    names = {each: name for name, each in given.items()}
    for leaf, gradient in zip(leaves, gradients, strict=True):
        name = names.get(leaf) or f"the {tuple(leaf.shape)} tensor at {id(leaf):#x}"
        found[f"{_GRADIENT} {name}"] = gradient
    return found


def _tensors(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    owner = getattr(fn, "__self__", fn)
    found = contents.tensors(owner, type(owner).__name__)
    return found | contents.tensors(args, "args") | contents.tensors(kwargs, "kwargs")


def _cotangent(output: torch.Tensor) -> torch.Tensor:
    """With ones, the gradient through a softmax or a norm would be zero and prove nothing."""
    return torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(
        output
    )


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
    expected = _outcome(fn, (args, kwargs), lambda own: own, Observer())
    # Dynamo makes a size dynamic once it has seen another, perhaps in another test.
    torch.compiler.reset()
    chosen = {"fallback_random": True, **(options or {})}
    collector = Collector()
    actual = _outcome(fn, (args, kwargs), lambda own: calling.compiled(own, chosen), collector)
    for name in {**expected, **actual}:
        got, wanted = (each.get(name, comparison.ABSENT) for each in (actual, expected))
        if name.startswith(_GRADIENT):
            got, wanted = _or_zeros(got, wanted), _or_zeros(wanted, got)
        if difference := comparison.difference(name, got, wanted, rtol, atol):
            return collector.report, f"Compiled, {name} differs from eager's. {difference}"
    return collector.report, None


def _or_zeros(gradient: Any, other: Any) -> Any:
    """No gradient is as good as one of zeros."""
    if torch.is_tensor(gradient):
        return gradient
    return torch.zeros_like(other) if torch.is_tensor(other) else None
