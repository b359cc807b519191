"""A reverse derivative that is made of forward ones, for where Slang's own is wrong."""

import math
from collections.abc import Sequence

import torch

from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.functions import eager
from slang_inductor.functions.adapters import Adapter, Slot
from slang_inductor.toolchain import workspace

_MOST_LAUNCHES = 256


class SweepingAdapter(Adapter):
    """Has the backward adapter's operands and results, and calls `forward` once for each result."""

    def __init__(self, forward: Adapter) -> None:
        super().__init__(forward.sources, forward.signature, "backward", variant="sweeps")
        self._forward = forward

    def files(self) -> dict[str, workspace.File]:
        forward, inputs = self._forward, self.inputs
        values = [name for slot in inputs if not slot.derivative for name in inputs[slot]]
        cotangents = [name for slot in inputs if slot.derivative for name in inputs[slot]]
        wanted = [(slot.numbers.carrier, n) for slot, names in self.outputs.items() for n in names]
        tangents = [f"{kind}(sweep == {at} ? 1 : 0)" for at, (kind, _) in enumerate(wanted)]
        views = [f"view{at}" for at in range(len(self.views))]

        body = Writer()
        with body.block(f"for (int sweep = 0; sweep < {len(wanted)}; sweep++)"):
            body.line(f"let slopes = {forward.name}({', '.join([*values, *tangents, *views])});")
            terms = (f"{name} * slopes.r{at}" for at, name in enumerate(cotangents))
            body.line(f"let sum = {' + '.join(terms)};")
            for at, (kind, name) in enumerate(wanted):
                body.line(f"if (sweep == {at}) results.{name} = {kind}(sum);")
        return forward.files() | self.outer_module(forward.name, body.text())


def _moved(forward: Adapter, values: Sequence[torch.Tensor]) -> dict[Slot, tuple[int, ...]]:
    """The shape of each tangent, at one point."""
    own = dict(zip(forward.operands, values, strict=False))
    tangents = (slot for slot in forward.operands if slot.derivative)
    return {s: tuple(own[Slot(s.leaf)].shape) if s.is_view else s.numbers.shape for s in tangents}


def can_launch(forward: Adapter, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether `by_launches` will do."""
    launches = sum(map(math.prod, _moved(forward, tensors).values()))
    return launches <= _MOST_LAUNCHES and not forward.signature.usage.written


def by_launches(
    forward: Adapter, backward: Adapter, tensors: Sequence[torch.Tensor], target: str
) -> list[torch.Tensor]:
    """The backward of a function of views, with a launch for each of their elements."""
    count, device = len(tensors) - len(forward.results), tensors[0].device
    values, cotangents = tensors[:count], tensors[count:]
    batch, results = eager.batch_shape(backward, tensors), eager.new_results(backward, tensors)
    tangents = [
        torch.zeros(shape, dtype=eager.derivative_dtype(slot), device=device)
        for slot, shape in _moved(forward, values).items()
    ]
    for slot, tangent, result in zip(backward.results, tangents, results, strict=True):
        for at in range(tangent.numel()):
            tangent.view(-1)[at].fill_(1)
            slopes = eager.run(forward, *values, *tangents, target=target)
            tangent.zero_()
            terms = (a * b for a, b in zip(slopes, cotangents, strict=True))
            sums = sum(each[..., None].flatten(len(batch)).sum(-1) for each in terms)
            column = result.view(-1) if slot.is_view else result.view(*batch, tangent.numel())
            column[..., at] = torch.as_tensor(sums).sum() if slot.is_view else sums
    return results
