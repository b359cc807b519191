"""What Inductor's own passes get wrong, and the check of each kernel's reads that backs them up."""

import pytest
import torch
import torch.nn.functional as F
from support import whole

import slang_inductor as si
from conformance import comparison
from conformance.faults import FAULTS
from conformance.statements import negate_
from slang_inductor.lowering.fusion import rules
from slang_inductor.lowering.memory import writes
from slang_inductor.lowering.passes import in_place, sharing

TO_ATEN = ("mm", "kth", "view", "negate", "randperm", "seeds", "randint", "attention", "copy")


@pytest.mark.dealt
@pytest.mark.parametrize("name", FAULTS)
def test_it_is_right_here(target, name):
    case = FAULTS[name]
    expected = case.observe(case.function, target.device)
    with target.proving(TO_ATEN):
        actual = case.observe(target.compile(case.function), target.device)
    assert not comparison.difference(actual, expected, case.rounding)


def run(target, name):
    case = FAULTS[name]
    case.observe(target.compile(case.function), target.device)


@pytest.fixture
def refused(uncached):
    return lambda when: pytest.raises(si.SlangError, match=f"would read .* {when}")


def test_a_copy_that_is_wrongly_removed_is_caught(target, monkeypatch, refused):
    monkeypatch.setattr(sharing.Sharing, "allows", lambda *_: True)
    with refused("after a write"):
        run(target, "A swap through `clone`")


def test_a_write_that_is_wrongly_in_place_is_caught(target, monkeypatch, refused):
    monkeypatch.setattr(in_place.Lifetimes, "can_overwrite", lambda *_: True)
    with refused("after a write"):
        run(target, "A scatter into an argument that is then reset")


def test_a_read_that_is_put_off_is_caught(target, monkeypatch, refused):
    monkeypatch.setattr(writes, "compute_readers", lambda *_: None)
    # Torch 2.16 finds these readers itself.
    monkeypatch.setattr(
        "torch._inductor.graph.GraphLowering.mark_buffer_mutated",
        lambda graph, name: graph.mutated_buffers.add(name),
    )
    with refused("after a write"):
        run(target, "A read through a dtype view, then a write")


def test_a_fusion_that_races_is_caught(target, monkeypatch, refused):
    monkeypatch.setattr(rules, "writes", type("Careless", (), {"race": lambda _: None}))
    monkeypatch.setattr("torch._inductor.scheduler.Scheduler.fusable_weak_dep", lambda *_: True)
    with refused("while the same kernel writes it"):
        run(target, "An indexed write, then a permuted read")


def test_a_schedule_in_the_wrong_order_is_caught(cpu, refused):
    def fn(x):
        total = x.sum(0)
        x.zero_()
        return total

    backwards = {"_post_fusion_custom_pass": lambda nodes: nodes[::-1]}
    compiled = cpu.compile(fn, reorder_for_peak_memory=False, **backwards)
    with refused("on the wrong side of a write"):
        compiled(whole(40, 5))


def test_a_cache_is_still_written_in_place(target):
    def fn(cache, at, new):
        cache[at] = new
        return cache

    args = whole(1000, 16), torch.tensor([3]), whole(1, 16)
    target.check(fn, *args, exact=True)
    report = si.explain(fn, *target.copy(args), options={"target": target.name})
    assert sum(kernel.bytes for kernel in report.kernels) < 1.5 * args[0].nbytes


def test_a_gradient_with_the_negative_bit(target):
    x = whole(4, 6).to(target.device).requires_grad_()
    gradient = whole(4, 6).to(target.device)._neg_view()
    with target.proving():
        [got] = torch.autograd.grad(target.compile(lambda x: x * x)(x), x, gradient)
    assert torch.equal(got, 2 * x * gradient)


def test_a_saved_view_keeps_dynamic_strides(target):
    def fn(x):
        return F.avg_pool2d(x.float()[None], 2, 1)

    compiled = target.compile(fn, dynamic=True)
    for shape in ((5, 8, 2), (2, 3, 7)):
        x = whole(*shape, dtype=torch.float64).permute(2, 1, 0).requires_grad_()
        target.check(fn, x, compiled=compiled, exact=True)


def test_a_write_through_strides_to_an_offset_argument(target):
    def fn(x):
        before = x.clone()
        x.diagonal().add_(1)
        x.unfold(1, 2, 2).mul_(2)
        return before, negate_(x[1]) + 1

    target.check(fn, whole(5, 6)[1:], exact=True, fallbacks=["negate"])


def test_the_extremes_of_negated_integers(target):
    def fn(x, y, z):
        least = torch.minimum(torch.minimum(-x, y * -1), 0 - z)
        return least, torch.maximum(torch.maximum(-x, -y), -z), (-x).view(-1, 8).amax(1)

    target.check(fn, *(whole(4096, dtype=torch.int32) for _ in "xyz"), exact=True)


def test_a_long_sum_is_cut_into_kernels_of_bounded_size(cpu, monkeypatch, uncached):
    monkeypatch.setattr(rules, "MOST_BUFFERS", 30)
    report = cpu.check(lambda *terms: sum(terms), *(whole(8) for _ in range(70)), exact=True)
    assert sum(kernel.calls for kernel in report.kernels) >= 3


def padded_once(x, y, rows):
    return F.pad(x := x * 2, (0, 5, 0, 0), value=1) @ y, x.sum(0)


def padded_twice(x, y, rows):
    ones, twos = (F.pad(doubled, (0, 5, 0, 0), value=n) for doubled in [x * 2] for n in (1, 2))
    return ones @ y, twos @ y


def padded_then_written(x, y, rows):
    padded = F.pad(x := x * 2, (0, 5, 0, 0), value=1)
    x[rows] = 7
    return padded @ (y + x.sum())


@pytest.mark.parametrize("fn", [padded_once, padded_twice, padded_then_written])
def test_padding_uses_the_gaps_between_rows_only_where_that_holds(target, uncached, fn):
    compiled, before = target.compile(fn, disable_padding_cpu=False), paddings_in_place()
    args = whole(6, 1027).sign(), whole(1032, 4).sign(), torch.tensor([1])
    target.check(fn, *args, compiled=compiled, exact=True, fallbacks=["mm"])
    assert paddings_in_place() - before == (fn is not padded_then_written)


def paddings_in_place():
    return torch._dynamo.utils.counters["inductor"]["inplace_padding"]


def test_a_column_that_lies_outside_one_piece_of_a_cat(target):
    def fn(x):
        twice = torch.cat([x, x], 1)
        return torch.cat([twice, twice[:, :1]], 1)[:, 0].add_(1)

    compiled = target.compile(fn, force_pointwise_cat=True)
    target.check(fn, whole(4, 3).t(), compiled=compiled, exact=True)


def test_a_pool_refuses_a_divisor_of_zero(target):
    pool = torch.nn.AvgPool3d(2, divisor_override=0)
    with pytest.raises(RuntimeError, match=r"divisor.* zero"):
        target.compile(pool)(torch.ones(1, 1, 2, 2, 2, device=target.device))


def test_a_result_keeps_its_strides_when_a_cat_of_a_split_is_removed(target):
    def fn(x):
        joined = torch.cat(x.split([1, 2], 1), 1)
        return joined, joined[1:].copy_(joined[:-1].clone())

    target.check(fn, whole(100)[1:].view(3, 33).t(), exact=True)
