"""`multinomial` in terms of other ops. The slang device's eager op runs them too."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

_CATEGORY_BITS = 24  # Eager takes no more.
_WEIGHT_BITS = 32
_BLOCK, _LONG_ROW = 256, 16384


def multinomial(
    weights: Tensor, samples: int, replacement: bool = False, *, generator: Any = None
) -> Any:
    """The decomposition. A graph's kernels cannot draw from a generator of the user's."""
    if generator is not None:
        return NotImplemented
    check_arguments(weights, samples, replacement)
    weights = weights.detach()
    if statically_known_true(samples == 1) and statically_known_true(weights.size(-1) > _LONG_ROW):
        return _in_two_draws(weights)
    least, most = weights.amin(-1), weights.amax(-1)
    _check_weights(least, most, (least == 0) & (most == 0))
    return draw(weights, samples, replacement)


def _in_two_draws(weights: Tensor) -> Tensor:
    """A block, and then one of its categories. A random number costs far more than a sum."""
    padded = torch.nn.functional.pad(_widened(weights), (0, -weights.size(-1) % _BLOCK))
    blocks = padded.unflatten(-1, (-1, _BLOCK))
    sums = blocks.abs().sum(-1)
    _check_weights(blocks.amin(-1), blocks.amax(-1), sums.amax(-1) == 0)
    block = draw(sums, 1, False)
    members = blocks.gather(-2, block[..., None].expand(*block.shape, _BLOCK))[..., 0, :]
    return block * _BLOCK + draw(members, 1, False)


def _widened(weights: Tensor) -> Tensor:
    return weights.to(torch.promote_types(weights.dtype, torch.float32))


def _check_weights(least: Tensor, most: Tensor, is_all_zero: Tensor) -> None:
    # A NaN passes all but the first, since any one failure may be the one that is reported.
    for fails, problem in (
        (most.isnan(), "has a NaN"),
        (most == torch.inf, "has an infinity"),
        (least < 0, "has a negative element"),
        (is_all_zero, "has a row that is all zero"),
    ):
        torch.ops.aten._assert_async.msg(~fails, f"multinomial's probability tensor {problem}")


def check_arguments(weights: Tensor, samples: int, replacement: bool) -> None:
    def require(condition: Any, rule: str) -> None:
        torch._check(condition, lambda: f"multinomial takes {rule}.")

    require(weights.dim() in (1, 2), "probabilities in 1 or 2 dimensions")
    require(weights.is_floating_point(), f"floats as probabilities, not {weights.dtype}")
    require(samples > 0, "at least 1 sample")
    require(weights.size(-1) > 0, "at least 1 category")
    require(weights.size(-1) <= 2**_CATEGORY_BITS, "at most 2^24 categories")
    if not replacement:
        require(samples <= weights.size(-1), "no more samples than categories, without replacement")


def draw(weights: Tensor, samples: int, replacement: bool, **generator: Any) -> Tensor:
    """Each category waits for a time, with its weight as the rate, and the first to come win."""
    weights = _widened(weights)
    if replacement and samples != 1:
        return _with_replacement(weights, samples, **generator)
    uniform = torch.rand(weights.shape, dtype=torch.float32, device=weights.device, **generator)
    speeds = weights / -uniform.clamp(min=2.0**-25).log()
    speeds = speeds.where(weights > 0, -1.0)  # A tiny weight's may have become zero too.
    return speeds.argmax(-1, keepdim=True) if samples == 1 else speeds.topk(samples).indices


def _with_replacement(weights: Tensor, samples: int, **generator: Any) -> Tensor:
    """Searches the running sums. As integers they are exact, so a weight of zero has no width."""
    count = weights.size(-1)
    shares = weights / weights.amax(-1, keepdim=True)
    ends = (shares * 2.0**_WEIGHT_BITS).round().long().cumsum(-1)
    shape = *weights.shape[:-1], samples
    point = torch.randint(2**63 - 1, shape, device=weights.device, **generator)
    point = point % ends[..., -1:].clamp(min=1)
    chosen = torch.zeros_like(point)
    for bit in reversed(range(count.bit_length() if type(count) is int else _CATEGORY_BITS)):
        further = (chosen + 2**bit).clamp(max=count - 1)
        chosen = further.where(ends.gather(-1, (further - 1).clamp(min=0)) <= point, chosen)
    return chosen
