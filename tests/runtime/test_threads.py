"""A failed check reaches the thread whose call it was, and no other."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import present


def look_up(x, which):
    return x[which] * 2


def on_a_new_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def arguments(target, last):
    return torch.arange(10.0, device=target.device), torch.tensor([1, last], device=target.device)


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_each_of_many_calls_raises_its_own_error(name):
    target = present(name)
    # In torch 2.11, overlapping calls with `fullgraph` stop Dynamo resuming after later breaks.
    fn = target.compile(look_up, fullgraph=False)

    def raises(last):
        try:
            assert fn(*arguments(target, last)).tolist() == [2, 2 * last]
        except IndexError:
            return True
        return False

    with target.proving():
        assert not raises(2)
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(raises, [2, 99] * 300)] == [False, True] * 300


def test_a_call_between_a_submit_and_its_check_gets_no_error(monkeypatch):
    vulkan = present("vulkan")
    fn, device = vulkan.compile(look_up), vulkan.runtime
    fn(*arguments(vulkan, 2))
    run, others = device.run, []

    def run_and_give_way(*work):
        monkeypatch.undo()
        run(*work)
        others.append(on_a_new_thread(lambda: fn(*arguments(vulkan, 2)).tolist()))

    monkeypatch.setattr(device, "run", run_and_give_way)
    with pytest.raises(IndexError, match="out of bounds"):
        fn(*arguments(vulkan, 99))
    assert others == [[2, 4]]


def test_a_finalizer_does_not_wait_for_a_turn_that_waits_for_it(vulkan):
    device = vulkan.runtime
    size = device.heaps.reserved + 2**20  # It needs a new block, which is idle at once.
    device.exclusively(device.heaps.allocate, size)
    before = device.reserved
    with ThreadPoolExecutor(1) as pool:
        device.exclusively(lambda: pool.submit(device.trim).result(timeout=30))
    assert device.reserved <= before - size


def test_a_deferred_error_waits_for_its_own_thread(deferring):
    fn, good, bad = deferring.compile(look_up), arguments(deferring, 2), arguments(deferring, 99)
    with deferring.proving():
        fn(*good)
    deferring.runtime.raise_failure(*caught_up(deferring))
    fn(*bad)
    assert on_a_new_thread(lambda: [fn(*good).tolist() for _ in range(3)]) == [[2, 4]] * 3
    with pytest.raises(IndexError, match="out of bounds"):
        fn(*good)
    assert fn(*good).tolist() == [2, 4]


def caught_up(target):
    """A call that has an earlier one to wait for may learn of its own error at once."""
    from slang_inductor.runtime.planned.failures import this_thread

    failures = this_thread.caller.failures_on(target.runtime)
    return failures, failures.awaited


def test_a_deferred_error_whose_thread_has_ended_is_logged(deferring, caplog):
    fn, good, bad = deferring.compile(look_up), arguments(deferring, 2), arguments(deferring, 99)
    fn(*good)
    on_a_new_thread(lambda: fn(*bad).cpu())
    assert fn(*good).tolist() == [2, 4]
    gc.collect()
    assert "out of bounds" in caplog.text


def test_a_backward_on_another_thread_raises_its_forwards_error(deferring):
    fn = deferring.compile(look_up)
    x, good = arguments(deferring, 2)
    fn(x.requires_grad_(), good).sum().backward()
    deferring.runtime.raise_failure(*caught_up(deferring))
    loss = fn(x, good + 50).sum()
    with pytest.raises(IndexError, match="out of bounds"):
        on_a_new_thread(loss.backward)
