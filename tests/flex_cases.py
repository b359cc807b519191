"""Uses of `flex_attention`, and the same attention written out."""

import math

import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention


def _alibi(score, b, h, q, k, slopes):
    return score + slopes[h] * (k - q)


def _relative(score, b, h, q, k, table):
    return score * table[h, 0].exp() + table[h, (q - k).clamp(-4, 4) + 4]


def _capped(score, b, h, q, k, cap):
    return cap * torch.tanh(score / cap)


def _documents(b, h, q, k, ids):
    return (ids[q] == ids[k]) & (q >= k) & (q % 50 != 7)


def _window(b, h, q, k, ids):
    return (q >= k) & (q - k < 40 + 8 * b)


# Each has a function of scores, the shape of the tensor that it captures, a mask, and its blocks.
CASES = {
    "plain": (None, (), None, None),
    "ALiBi in a window": (_alibi, (4,), _window, 128),
    "a table over documents": (_relative, (4, 9), _documents, 64),
    "capped, in odd blocks": (_capped, (), _window, 24),
}
QUERIES, KEYS = 140, 150


def operands(name, dtype, head=16, grad=False):
    shapes = (2, 4, QUERIES, head), (2, 2, KEYS, head), (2, 2, KEYS, head)
    tensors = *(torch.randn(each, dtype=dtype) for each in shapes), torch.rand(CASES[name][1]) + 0.5
    return [each.requires_grad_(grad) for each in tensors]


def _functions(name, captured):
    modify, _, mask, _ = CASES[name]
    ids = torch.arange(KEYS, device=captured.device) // 37
    return (
        modify and (lambda *place: modify(*place, captured)),
        mask and (lambda b, h, q, k: mask(b, h, q, k, ids)),
    )


def flexible(name, device):
    """Gives the result, and each row's log sum and peak. Torch refuses the last on the CPU."""
    _, mask = _functions(name, torch.zeros((), device=device))
    blocks = mask and create_block_mask(mask, 2, None, QUERIES, KEYS, device, CASES[name][3])

    def attend(q, k, v, captured):
        modify = CASES[name][0]
        score_mod = modify and (lambda score, b, h, m, n: modify(score, b, h, m, n, captured))
        wanted = AuxRequest(lse=True, max_scores=device != "cpu")
        result, more = flex_attention(
            q, k, v, score_mod, blocks, enable_gqa=True, return_aux=wanted
        )
        return result, more.lse.clamp(min=-99), more.max_scores

    return attend


def written_out(name, q, k, v, captured):
    modify, mask = _functions(name, captured)
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (each.to(wide).repeat_interleave(2, 1) for each in (k, v))
    scores = q.to(wide) @ k.mT / math.sqrt(q.size(-1))
    place = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = modify(scores, *place) if modify else scores
    scores = scores.masked_fill(~mask(*place), -math.inf) if mask else scores
    peaks = scores.detach().amax(-1)
    is_hidden = peaks == -math.inf
    safe = scores.masked_fill(is_hidden[..., None], 0)
    result = (safe.softmax(-1) @ v).masked_fill(is_hidden[..., None], 0).to(q.dtype)
    return result, safe.logsumexp(-1).masked_fill(is_hidden, -99), peaks


def assert_close(found, expected, dtype):
    """A sum that cancels rounds as its largest terms do."""
    share = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is not None:
            bound = share[dtype] * theirs.detach().nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=bound)


def check_with_gradients(target, compile, name, dtype, head=16):
    def outcome(fn, args):
        results = fn(*args)
        weights = [torch.linspace(-1, 2, x.numel()).view(x.shape).cos().to(x) for x in results[:2]]
        torch.autograd.backward(results[:2], weights)
        return *results, *(each.grad for each in args)

    args = operands(name, dtype, head, grad=True)
    attend, moved = compile(flexible(name, target.device)), target.copy(args)
    with target.proving():
        found = outcome(attend, moved)
    assert_close(found, outcome(lambda *each: written_out(name, *each), args), dtype)
