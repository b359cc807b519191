"""The ops whose results cannot be compared, or may differ from eager's, each with its reason."""

import torch

_UNINITIALISED = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided"

NOT_COMPARABLE = dict.fromkeys(_UNINITIALISED.split(), "its result is uninitialised memory")

# For each reason: ops, or single cases. They count against the share that matches.
_MAY_DIFFER = {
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
}


def reason(name: str, dtype: torch.dtype) -> str | None:
    names = {name, f"{name} {str(dtype).removeprefix('torch.')}"}
    return next((why for why, cases in _MAY_DIFFER.items() if names.intersection(cases)), None)
