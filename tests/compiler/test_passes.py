"""Each pass and pattern that is allowed: a program that it rewrites, and near misses of it."""

import collections

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, present, whole
from torch._dynamo.utils import counters
from torch._inductor.fx_passes import joint_graph, post_grad
from torch._inductor.pattern_matcher import Arg, CallFunction, register_graph_pattern

from conformance import comparison
from conformance.statements import negate_
from slang_inductor.lowering.passes import patterns

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("uncached")


@pytest.fixture
def allowed(monkeypatch):
    """Counts the matches that each pattern's guard lets through."""
    counts = collections.Counter()

    def counting(name, guard):
        def counted(match):
            counts[name] += (verdict := bool(guard(match)))
            return verdict

        return counted

    spies = {name: counting(name, guard) for name, guard in patterns.ALLOWED.items()}
    monkeypatch.setattr(patterns, "ALLOWED", spies)
    return counts


def agrees(target, fn, *args, rounding=0, **options):
    """Also in which results share memory."""
    expected = comparison.observe(fn, target.copy(args))
    with target.proving([""]):
        actual = comparison.observe(target.compile(fn, **options), target.copy(args))
    assert not comparison.difference(actual, expected, rounding)


def full(x, number, **keywords):
    return torch.full(x.shape, number, device=x.device, **keywords)


def tall(x):
    """An odd number of rows, and too many for a thin product, which is never padded."""
    return x.repeat(4, 1)[:21]


def pieces(x, axis):
    return x.split([2, 4], axis)


def shifted(y, axis=1, keepdim=True, **keywords):
    return torch.sub(y, y.amax(axis, keepdim), **keywords)


def picked(x):
    return x[:, 0].abs().long()


# Each takes two 6 x 6 matrices. Its first result is the pattern, and the others are near misses.
REWRITES = {
    "pointless_view": lambda x, y: (x.view(-1, 6) + 1, y.view(-1, 4) + 1),
    "pointless_view_pair": lambda x, y: (x.view(36).view(6, 6) + 1, y.view(36).view(4, 9) + 1),
    "pointless_permute_pair": lambda x, y: (
        x.t().t() + 1,
        y.view(4, 3, 3).permute(1, 2, 0).permute(1, 2, 0) + 1,
    ),
    "pointless_convert": lambda x, y: (
        x.double().half(),
        (y * 2049).half().float(),
        (y.double() * 1.0000001).float().double(),
        (y * 257.01).half().bfloat16(),
    ),
    "scatter_upon_const_tensor": lambda x, y: (
        F.nll_loss(x, picked(y), reduction="sum"),
        full(x, 0.1, dtype=torch.float64).scatter(1, picked(y)[:, None], 0.3),
    ),
    "mul_softmax_pattern": lambda x, y: (
        shifted(x * -0.5),
        shifted(y * 2e38),
        shifted(y * 0.5, alpha=2),
        shifted(y * y[:, :1], keepdim=False),
        shifted(y.to(torch.int8) * 100),
    ),
    "div_softmax_pattern": lambda x, y: (
        shifted(x / 2),
        shifted(y / 0.0),
        shifted(y / 2, 0, False),
    ),
    "pointless_cumsum_replacement": lambda x, y: (
        full(x, 2).cumsum(1) + x,
        full(y, 3).cumsum(0),
        full(y, 0.5).cumsum(0, dtype=torch.int32) + y,
        full(y, 2.5, dtype=torch.int64).cumsum(1) + y,
        full(y, 100, dtype=torch.int8).cumsum(1) + y,
        full(y[0, 0], 4).cumsum(0) + y,
    ),
    "cat_slice_cat": lambda x, y: (
        torch.cat([joined := torch.cat([x, y], 1), joined[:, :3]], 1),
        torch.cat([wider := torch.cat([y, x], 1), wider[:, :9]], 1),
        torch.cat([cut := torch.cat([y, -x], 1), cut[:, :-2]], 1),
    ),
    "splitwithsizes_cat_replace": lambda x, y: (
        torch.cat(pieces(x, 1), 1) + 1,
        torch.cat(pieces(y, 1), 1),
        torch.cat(pieces(-y, 1)[::-1], 1) + 1,
        negate_(torch.cat(pieces(y.detach().t(), 1), 1)) + y.detach(),
    ),
    "cat_splitwithsizes_replace": lambda x, y: (
        pieces(torch.cat([x[:, :2], y[:, :4]], 1), 1)[0] + 1,
        pieces(torch.cat([y[:, :2], x[:, :4]], 1), 1)[1],
        pieces(torch.cat([y[:, :4], x[:, :2]], 1), 1)[1] + 1,
        pieces(torch.cat([y[:, :2].int(), x[:, :4]], 1), 1)[0] * 1000000000,
    ),
    "addmm": lambda x, y: (
        x @ y + y,
        torch.add(y @ x, y, alpha=2),
        torch.add(x, y @ y, alpha=2),
        x @ x + y.double(),
    ),
    "reuse_partial": lambda x, y: (
        (wide := x.repeat(11, 11)).amax(1, keepdim=True) - wide.amax(),
        (other := y.repeat(11, 11)).amax(1, keepdim=True) - other.amin(),
    ),
}
ON_CUDA = {
    "fix_iota_device": lambda x, y: (x[torch.arange(3)] + 1, y[torch.arange(2) * 2] + 1),
    "bmm_to_mm": lambda x, y: (x[None] @ y[None] + 1, x.view(2, 3, 6) @ y.view(2, 6, 3)),
    "unfuse_bias_add_to_pointwise": lambda x, y: (
        torch.addmm(x, x, y, beta=2, alpha=3).relu(),
        torch.addmm(full(y, NAN), y, x, beta=0.0).relu(),
    ),
    "mm_pattern": lambda x, y: (tall(x) @ y, (tall(y) @ x).as_strided((4,), (7,)) + 1),
    "bmm_pattern": lambda x, y: (x.view(4, 3, 3) @ y.view(4, 3, 3).permute(0, 2, 1) + 1,),
    "addmm_pattern": lambda x, y: (torch.addmm(x[0], tall(x), y, beta=2), x + 1),
}
DRAWS = {"replace_random", "replace_randint"}


def test_every_allowed_pattern_is_tried_here():
    assert patterns.ALLOWED.keys() == {*REWRITES, *ON_CUDA, *DRAWS}


@pytest.mark.parametrize("name", [*REWRITES, *ON_CUDA])
def test_a_pattern_and_its_near_misses(name, allowed):
    target, fn = present("cuda" if name in ON_CUDA else "cpu"), (REWRITES | ON_CUDA)[name]
    x, y = whole(6, 6).requires_grad_(name == "scatter_upon_const_tensor"), whole(6, 6)
    agrees(target, fn, x, y, force_shape_pad=True)
    if not allowed[name]:  # A near miss, such as `as_strided`, can rule out all of its graph.
        agrees(target, lambda x, y: (fn(x, y)[0], x + 1), x, y, force_shape_pad=True)
    assert allowed[name]


def test_draws_keep_their_dtype_and_their_range(cpu, allowed):
    def fn(x):
        return torch.rand(x.shape), torch.rand_like(x), torch.randint(3, 5, x.shape)

    torch.set_default_dtype(torch.float64)
    try:
        wide, narrow, steps = cpu.run(fn, torch.ones(50000).half(), fallbacks=["seeds", "randint"])
    finally:
        torch.set_default_dtype(torch.float32)
    assert wide.dtype is torch.float64 and 0.99 < narrow.max() < 1
    assert {*steps.tolist()} == {3, 4} and all(allowed[name] for name in DRAWS)


def test_a_scatter_onto_a_constant_checks_its_indices(cpu):
    compiled = cpu.compile(lambda at: torch.zeros(2, 4).scatter(1, at, 1.0))
    with pytest.raises(IndexError):
        compiled(torch.tensor([[1], [4]]))


def attend(q, k, v, mask, axis=-1, scale=0.25, alpha=1, keys=(0, 1, 3, 2)):
    scores = q @ k.permute(keys) * scale if mask is None else q @ k.permute(keys) / 8**0.5
    return (scores if mask is None else torch.add(scores, mask, alpha=alpha)).softmax(axis) @ v


@pytest.mark.parametrize(
    ("changes", "mask", "trains", "fuses"),
    [
        ({}, None, False, True),
        ({"axis": 3}, None, True, True),
        ({}, -INF, False, True),
        ({}, -1e9, True, False),
        ({"axis": -2}, None, True, False),
        ({"keys": (0, 2, 3, 1)}, None, False, False),
        ({"scale": -0.25}, None, False, False),
        ({"alpha": 2}, -3, False, False),
    ],
    ids=str,
)
def test_attention_is_fused_only_where_it_is_the_same(cpu, changes, mask, trains, fuses):
    def fn(q, k, v, bias):
        return attend(q + 1, k, v, None if mask is None else bias, **changes), bias + 1

    operands = [torch.randn(2, 4, 4, 8, requires_grad=trains) for _ in "qkv"]
    counters["inductor"].pop("fuse_attention", None)
    agrees(cpu, fn, *operands, torch.full((4, 4), float(mask or 0)).triu(), rounding=1e-4)
    assert bool(counters["inductor"]["fuse_attention"]) == fuses


def test_ops_that_change_nothing_still_give_new_tensors(target):
    def fn(x, n):
        y = x + 1
        same = x.clone(), x.pow(1), x.repeat(1, 1), F.pad(x, (0, 0)), torch.cat([x]), n.round()
        scaled = x / full(x, 1.0), n + full(n, 0), full(n, 1) * n
        return *same, *scaled, y.clone(), y.clone(), F.pad(y, (1, -1)), (y / 3).round()

    agrees(target, fn, whole(3, 5), whole(3, 5, dtype=torch.int32))


def test_a_copy_of_a_slice_starts_its_own_storage(cpu):
    agrees(cpu, lambda x: (x + 1)[3:].clone().as_strided((2, 2), (1, 2), 1) * 2, whole(12))


def test_a_copy_is_kept_for_the_backward_when_its_source_is_written(cpu):
    def fn(x, w):
        y = x.clone() * w
        x.add_(1)
        return y

    agrees(cpu, fn, whole(5).requires_grad_(), whole(5).requires_grad_())
    agrees(cpu, fn, whole(5), whole(5).requires_grad_())


def test_constants_fold_as_eager_computes_them(cpu):
    def fn(x):
        narrow, scalar = torch.full((4,), 100, dtype=torch.int8), torch.tensor(100)
        halves = torch.full((4,), 2048.0).half() + torch.tensor(1.0, dtype=torch.float64)
        return x + (narrow + scalar), x + halves, x * 0, x + (torch.full((4,), 3.0) / 0).isinf()

    agrees(cpu, fn, torch.tensor([NAN, INF, 1, 2]))


def test_arithmetic_on_positions_wraps_and_rounds(target):
    def fn(x):
        steps = torch.arange(-5, len(x) - 5, device=x.device)
        wrapped = (steps.int() * 1103515245) // 7
        return x + steps.fmod(3), wrapped, (steps * 1001).half().float(), 1 / -steps.float()

    agrees(target, fn, whole(60), rounding=1e-7)


def test_a_pointwise_op_sinks_only_into_a_cat_of_one_dtype(cpu):
    agrees(cpu, lambda x, y: torch.cat([x, y]).view(2, -1).relu(), whole(6), whole(6))
    agrees(cpu, lambda x, y: torch.cat([x, y]).view(torch.int8).relu(), *whole(2, 6).int() * 100)


def test_a_pattern_of_torchs_is_off_until_it_is_listed(cpu, monkeypatch):
    def doubled(match, x):
        match.replace_by_example(lambda x: x * 2, [x])

    group = post_grad.pass_patterns[0]
    monkeypatch.setattr(group, "patterns", collections.defaultdict(list))
    register_graph_pattern(CallFunction(aten.neg.default, Arg()), pass_dict=group)(doubled)
    assert cpu.run(lambda x: -x, torch.ones(3)).tolist() == [2] * 3  # A user's own.
    doubled.__module__ = joint_graph.__name__
    assert cpu.run(lambda x: -x, torch.ones(4)).tolist() == [-1] * 4


def test_a_pass_of_torchs_runs_for_inductor_alone(cpu, monkeypatch):
    class Ran(Exception):
        pass

    def new_pass(*_):
        raise Ran

    monkeypatch.setattr(post_grad, "remove_noop_ops", new_pass)
    cpu.check(lambda x: x + 1, whole(3))
    with pytest.raises(Exception, match="Ran"):
        torch.compile(lambda x: x + 2)(whole(3))


def test_users_passes_run_and_an_unread_one_is_named(cpu):
    seen = []
    stages = "pre_grad_custom", "joint_custom_pre", "joint_custom_post", "post_grad_custom_pre"
    passes = {f"{each}_pass": lambda _, each=each: seen.append(each) for each in stages}
    with pytest.warns(UserWarning, match="b2b_gemm_pass has no effect"):
        cpu.check(lambda x: x + 1, whole(3), b2b_gemm_pass=True, **passes)
    assert seen == [*stages]


@pytest.mark.parametrize("trains", [False, True])
def test_fused_attention_keeps_a_row_of_nan(cpu, trains):
    def attend(query, key, value):
        return (query @ key.transpose(-2, -1) / 4.0).softmax(-1) @ value

    query, key, value = (torch.randn(2, 2, 4, 8) for _ in range(3))
    query[0, 0, 1, 2], key[1, 1, :, 0] = float("nan"), float("nan")
    with cpu.proving(["attention"]) as report:
        actual = cpu.compile(attend)(*(x.requires_grad_(trains) for x in (query, key, value)))
    assert report.fallbacks
    torch.testing.assert_close(actual, attend(query, key, value), equal_nan=True)
