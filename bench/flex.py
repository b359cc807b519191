"""`flex_attention` beside Inductor's Triton: 4 rows of 4,096 tokens with 16 heads, in bfloat16.

Times are the GPU's. The backward's is that of both passes, less the forward's.
"""

import sys
from functools import partial

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from bench.decoding.common import device_for, gpu_seconds
from bench.harness import trials


def _causal(b, h, q, k):
    return q >= k


def _functions(name: str, length: int, heads: int, device: torch.device):
    slopes = (2 ** (-8 * torch.arange(1, heads + 1) / heads)).to(device)
    documents = (torch.arange(length) * 7 // length).int().to(device)
    return {
        "causal": (None, _causal),
        "sliding window": (None, lambda b, h, q, k: (q >= k) & (q - k < length // 4)),
        "ALiBi": (lambda score, b, h, q, k: score + slopes[h] * (k - q), _causal),
        "soft-capping": (lambda score, b, h, q, k: 20 * torch.tanh(score / 20), _causal),
        "documents": (None, lambda b, h, q, k: (documents[q] == documents[k]) & (q >= k)),
    }[name]


def attention(name: str, how: str, small: bool) -> trials.Trial:
    device, (batch, heads, length) = device_for(how), (1, 1, 128) if small else (4, 16, 4096)
    score_mod, mask_mod = _functions(name, length, heads, device)
    _, on_the_host = _functions(name, length, heads, torch.device("cpu"))
    blocks = create_block_mask(on_the_host, None, None, length, length, "cpu").to(device)
    blocks.mask_mod = mask_mod
    backend = "inductor" if how == "Inductor" else "slang"
    attend = torch.compile(flex_attention, backend=backend, dynamic=False)
    calls, figures = {}, {}
    for head in (64, 128):
        *operands, gradient = torch.randn(4, batch, heads, length, head).bfloat16().to(device)
        forward = partial(attend, *(each.requires_grad_() for each in operands), score_mod, blocks)

        def both(forward=forward, operands=operands, gradient=gradient):
            return torch.autograd.grad(forward(), operands, gradient)

        calls[head] = forward, both
        # Every compiler gets the same numbers, so these must agree.
        norms = (f"{each.float().norm().item():.4g}" for each in (forward().detach(), *both()))
        figures[f"norms of the result and the gradients, {head}"] = ", ".join(norms)
    yield None
    for head, passes in calls.items():
        first, whole = (gpu_seconds(each, device) * 1e3 for each in passes)
        figures |= {f"forward ms, {head}": first, f"backward ms, {head}": whole - first}
    yield figures


TRIALS = {
    f"{name}, {how}": partial(attention, name, how)
    for name in ("causal", "sliding window", "ALiBi", "soft-capping", "documents")
    for how in ("cuda", "Inductor", "device")
}

if __name__ == "__main__":
    sys.exit(trials.main("bench.flex", __doc__, TRIALS))
