"""Which gradients a backward kernel sums by itself, and which it need not make at all."""

import math
from collections.abc import Sequence

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import statically_known_true

from slang_inductor.functions import eager
from slang_inductor.functions.adapters import Adapter
from slang_inductor.functions.pointwise import EACH, SUMMED, UNWANTED

# Fewer gradients than this take little memory, and torch sums them in a fixed order.
_WORTH_SUMMING = 2**16


def needs_of(
    backward: Adapter,
    tensors: Sequence[torch.Tensor],
    sources: Sequence[int],
    wanted: Sequence[bool],
) -> dict[str, list[int]]:
    """The op's keywords. For each result, `sources` has its place among the function's operands.

    Dynamo may trace this.
    """
    is_traced = torch.compiler.is_compiling() or any(
        type(each) is not torch.Tensor and is_fake(each) for each in tensors
    )
    is_inlined = is_traced and len(backward.views) == 0 and not backward.is_wide
    is_plain = all(wanted) and all(each.is_view for each in backward.results)
    if is_inlined or is_plain or torch._C._are_functorch_transforms_active():
        return {}
    leading = {
        slot.label: each.shape[: each.dim() - slot.own_rank]
        for slot, each in zip(backward.operands, tensors, strict=False)
        if slot.own_rank is not None
    }
    points, needs = math.prod(eager.broadcast(backward.signature.name, leading)), []
    for at, is_wanted in zip(sources, wanted, strict=True):
        slot = backward.operands[at]
        if slot.is_view:
            is_written = slot.label in backward.signature.usage.written
            needs.append(EACH if is_wanted or is_written else UNWANTED)
        elif statically_known_true(points * slot.width < _WORTH_SUMMING):
            needs.append(EACH)
        elif not is_wanted:
            needs.append(UNWANTED)
        else:
            is_shared = not statically_known_true(math.prod(leading[slot.label]) == points)
            can_sum = slot.numbers.carrier == "float"
            can_sum &= not torch.are_deterministic_algorithms_enabled()
            needs.append(SUMMED if is_shared and can_sum else EACH)
    return {"needs": needs} if any(needs) else {}
