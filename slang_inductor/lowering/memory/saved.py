"""Keeps the strides of saved tensors symbolic, so that one backward serves all sizes.

AOTAutograd fixes all of a saved tensor's strides at the first call's if the forward gave it
another, even for a dimension of one element. Other sizes would then fail, or compile again.
"""

from collections.abc import Sequence
from typing import Any

from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true


def result_names(forward: GraphModule) -> list[str]:
    """Saved tensors have the same in the backward. Passes may change them."""
    results: Any = forward.graph.output_node().args[0]
    return [getattr(each, "name", "") for each in results]


class SavedStrides:
    """Takes them from a forward to its backward, past AOTAutograd."""

    def __init__(self) -> None:
        self._formulas: dict[str, Sequence[str]] = {}

    def withhold(self, names: Sequence[str], strides: Sequence[Any], first_saved: int) -> None:
        reported = TracingContext.get().output_strides or []
        for at in range(first_saved, len(reported)):
            if not all(map(str.isdigit, strides[at] or ())):
                self._formulas[names[at]], reported[at] = strides[at], None

    def restore(self, backward: GraphModule, examples: Sequence[Any]) -> list[Any]:
        names = (each.name for each in backward.graph.find_nodes(op="placeholder"))
        by_name = dict(zip(names, examples, strict=True))
        by_name |= {name: _with(by_name[name], each) for name, each in self._formulas.items()}
        return [*by_name.values()]


def _with(traced: Any, formulas: Sequence[str]) -> Any:
    strides = [*map(traced.fake_mode.shape_env.deserialize_symexpr, formulas)]
    axes = zip(traced.shape, traced.stride(), strides, strict=True)
    if all(statically_known_true(n == 1) or statically_known_true(a == b) for n, a, b in axes):
        return traced
    with traced.fake_mode:
        return traced.new_empty_strided(traced.shape, strides)
