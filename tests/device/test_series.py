"""Long runs of launches, which the slang device records once."""

import pytest
import torch
from on_device import check, compiled, staying_on_the_device, to_cpu
from support import assert_same, counting, whole

import slang_inductor as si
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.runtime.streamed import replay


def layers(x, count=16):
    for _ in range(count):
        x = x.cumsum(1).remainder(5).t()
    return x


def branches(x, state, index, scale):
    """Two chains that meet in a `cat`, with a write, a checked index and a number from the host."""
    joined = torch.cat([layers(x, 8), layers(x + 1, 8)[index] * scale])
    state.add_(joined.sum())
    return joined.cumsum(0).amax(1)


def arguments(side):
    return whole(side, side), torch.zeros(()), torch.arange(3), 2.0


@pytest.mark.quick
def test_a_series_is_one_submit_and_makes_no_tensor_for_itself(device, monkeypatch):
    fn, x, memory = compiled(layers), whole(9, 9).to(device), streamed.current().memory
    assert_same(fn(x).cpu(), layers(x.cpu()))
    sizes, allocate = [], memory._allocate
    monkeypatch.setattr(memory, "_allocate", lambda size: sizes.append(size) or allocate(size))
    with staying_on_the_device() as counted:
        fn(x)
    assert counted["launches"] >= 16 and counted["submits"] == 1
    assert len(sizes) == 2  # The result and the heap.


def test_one_plan_serves_near_sizes_and_any_addresses(device, monkeypatch):
    fn, plans, plan = compiled(branches, dynamic=True), [], replay._planned
    monkeypatch.setattr(replay, "_planned", lambda *args: plans.append(1) or plan(*args))
    for side in (46, 47, 45, 46):
        check(branches, *arguments(side), ours=fn)
    assert len(plans) <= 2
    x, *rest = arguments(46)
    check(branches, torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x), *rest, ours=fn)

    x, state, index, scale = (
        each.to(device) if torch.is_tensor(each) else each for each in arguments(46)
    )
    with pytest.raises(IndexError, match="out of bounds"):
        fn(x, state, index + 44, scale).cpu()
    assert si.explain(fn, x, state, index, scale).kernels


def test_only_launches_that_conflict_wait_for_each_other(device, monkeypatch):
    found, place = [], replay._barriers
    monkeypatch.setattr(replay, "_barriers", lambda *a: found.append(place(*a)) or found[-1])
    tensors = [whole(5, side) for side in range(3, 19)]

    def fn(*tensors):
        return [x.cumsum(0) for x in tensors], tensors[0].cumsum(0).cumsum(1)

    check(fn, *tensors, ours=compiled(fn))
    assert len(found[0]) > 16 and 1 <= sum(found[0]) <= 2


def test_a_call_of_aten_parts_two_series_and_may_return_a_view(device):
    def fn(x):
        first = layers(x).contiguous()
        halves = first.view(torch.int16)
        halves[0].zero_()
        return layers(first), halves + 1

    x = whole(8, 8)
    assert_same(to_cpu(compiled(fn)(x.to(device))), fn(x))


def test_a_long_series_is_cut_into_submits(device, monkeypatch):
    x = whole(12, 12)
    monkeypatch.setattr(type(streamed.current().planned), "most_work", 4 * x.numel())
    fn, moved = compiled(layers), x.to(device)
    with counting() as counted:
        result = fn(moved)
    assert counted["submits"] >= 4
    assert_same(result.cpu(), layers(x))
