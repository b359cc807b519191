"""The ops whose results cannot be compared, or may differ from eager's, each with its reason.

A key is a reason, and its value holds ops or single cases. Those that differ count against the
share that matches.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from slang_inductor.tuning.agreement import rounding_scale, within

_UNINITIALISED = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided"

NOT_COMPARABLE = dict.fromkeys(_UNINITIALISED.split(), "its result is uninitialised memory")

_UNDEFINED = {
    "besides its answer it returns uninitialised memory": [
        "torch.ops.aten._efficient_attention_forward",
        "torch.ops.aten._flash_attention_forward",
    ],
    "torch 2.11's samples divide integers by zero, which is undefined on a GPU": ["__rmod__ int64"],
}

_EAGERS_NAN = {
    "torch 2.11's vectorised remainder is NaN where the quotient overflows, and ours is exact": [
        "fmod bfloat16",
        "remainder bfloat16",
    ],
}

_EAGERS_ERROR = {
    "eager is off by up to 1e-6, and ours is within 1e-14 of mpmath's value": [
        f"special.bessel_{kind} float64" for kind in ("j0", "j1", "y0", "y1")
    ],
}

_ROUNDING = {
    "a long sum that cancels rounds differently in another order": [
        "nn.functional.conv_transpose3d float32",
    ],
    "its gradient subtracts large logarithms, which magnifies their rounding": [
        "logcumsumexp float32",
    ],
    "it cancels a term that is rounded to 16 bits against one that is not; eager rounds both": [
        "nn.functional.binary_cross_entropy_with_logits bfloat16",
        "nn.functional.binary_cross_entropy_with_logits float16",
    ],
    "it has several steps, and fusion rounds only some of them to 16 bits; eager rounds each": [
        "addr bfloat16",
        "addr float16",
        "diff bfloat16",
        "diff float16",
        "nn.functional.conv1d bfloat16",
        "nn.functional.conv_transpose2d bfloat16",
        "nn.functional.conv_transpose2d float16",
        "nn.functional.conv_transpose3d bfloat16",
        "nn.functional.cosine_similarity bfloat16",
        "nn.functional.kl_div bfloat16",
        "nn.functional.kl_div float16",
        "nn.functional.triplet_margin_loss float16",
        "nn.functional.triplet_margin_with_distance_loss float16",
    ],
    "ATen's grouped kernel adds the bias before it rounds, and a fused bias comes after that": [
        "nn.functional.conv2d bfloat16",
        "nn.functional.conv2d float16",
    ],
    "matrix units take its weights rounded to 16 bits, and eager's plain form does not": [
        "nn.functional.scaled_dot_product_attention bfloat16",
        "nn.functional.scaled_dot_product_attention float16",
    ],
    "on a GPU its 16-bit atomic adds, each of which rounds, come in no fixed order": [
        "_unsafe_masked_index_put_accumulate bfloat16",
        "_unsafe_masked_index_put_accumulate float16",
        "index_reduce.mean float16",
    ],
}
# What rounding can explain, as a share of each element's scale.
_MOST_ROUNDING = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def _is_rounding(actual: Any, expected: Any) -> bool:
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        return type(actual) is type(expected) and actual == expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    share = _MOST_ROUNDING.get(expected.dtype)
    bound = share * rounding_scale(actual, expected) if share else 0
    return bool(within(actual, expected, bound).all())


def _differ_in_ties(actual: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Whether the values are eager's, and the positions those that a stable sort begins with."""
    values, positions, operand, *_ = actual
    ways = itertools.product(range(operand.dim()), (False, True))
    return torch.equal(values, expected[0]) and any(
        operand.argsort(dim=dim, descending=falls, stable=True)
        .narrow(dim, 0, positions.size(dim))
        .equal(positions)
        for dim, falls in ways
    )


def reason(
    name: str, dtype: torch.dtype, actual: Sequence[Any], expected: Sequence[Any]
) -> str | None:
    names = {name, f"{name} {str(dtype).removeprefix('torch.')}"}

    def listed(reasons: dict[str, list[str]]) -> str | None:
        return next((why for why, cases in reasons.items() if names.intersection(cases)), None)

    complete = len(actual) == len(expected)
    if (why := listed(_ROUNDING)) and complete and all(map(_is_rounding, actual, expected)):
        return why
    if (why := listed(_EAGERS_NAN)) and complete:
        masked = (a.where(~e.isnan(), e) for a, e in zip(actual, expected, strict=True))
        return why if all(map(_is_rounding, masked, expected)) else None
    if (why := listed(_EAGERS_ERROR)) and complete:
        pairs = zip(actual, expected, strict=True)
        return why if all(within(a, e, 1e-6).all() for a, e in pairs) else None
    if name in ("sort", "topk") and len(actual) == 3 and _differ_in_ties(actual, expected):
        return "the order of equal elements is not promised, and ours is stable"
    return listed(_UNDEFINED)
