"""Compares all that a caller could see of a call: results, arguments, sharing and gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from conformance.settings import first_line


def writable(leaves: Sequence[Tensor]) -> list[Tensor]:
    """Autograd lets nothing write to a leaf."""
    return [leaf.clone() if leaf.requires_grad else leaf for leaf in leaves]


def observe(function: Callable[..., Any], leaves: Sequence[Tensor]) -> dict[str, Any]:
    arguments, wanted = writable(leaves), [leaf for leaf in leaves if leaf.requires_grad]
    results = [each for each in pytree.tree_leaves(function(*arguments)) if each is not None]
    values = [*arguments, *results]
    memories = [value.untyped_storage() for value in values]
    seen = {
        "results": [value.detach() for value in results],
        "arguments": [value.detach() for value in arguments],
        # For each result, the first argument or result whose memory it is.
        "sharing": [memories.index(memory) for memory in memories[len(arguments) :]],
    }
    if outputs := [value for value in values if value.requires_grad]:
        weights = [torch.arange(x.numel()).remainder(3).sub(1).view(x.shape).to(x) for x in outputs]
        seen["gradients"] = torch.autograd.grad(outputs, wanted, weights, materialize_grads=True)
    return seen


def difference(actual: dict[str, Any], expected: dict[str, Any], rounding: float = 0) -> str | None:
    """Takes two observations. Each element must be within the rounding, relative and absolute."""
    for part, wanted in expected.items():
        bound = 0 if part == "sharing" else rounding
        try:
            got = actual.get(part)
            torch.testing.assert_close(got, wanted, rtol=bound, atol=bound, equal_nan=True)
        except (AssertionError, TypeError) as error:
            return f"{part}: {first_line(error)}"
    return None
