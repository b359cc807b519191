"""Ctrl-C may come at any line. The next call is right all the same, and nothing leaks."""

import gc
import inspect
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import present, whole
from torch import nn

import slang_inductor as si

PACKAGE = str(Path(si.__file__).parent)
SOURCE = "float twice(float x) { return 2 * x; }"


def interrupt(call, step):
    """Raises at that one of our lines, calls and returns. Returns the error, if it got so far."""
    steps = itertools.count()

    def trace(frame, event, _argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # Python also enters a generator to close it, and ignores what is raised then.
        is_closing = event != "line" and frame.f_code.co_flags & inspect.CO_GENERATOR
        if not is_closing and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # So that a backward is traced too.
            call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(before)
    assert next(steps) <= step, "The interrupt was swallowed."
    return None


def bytes_in_use(target):
    if not target.copies:
        return 0
    device = target.runtime
    gc.collect()
    device.trim()
    pools = device.heaps, device.lasting, device.staging
    for pool in pools:
        pool._merge_spares()
    return sum(pool.reserved - sum(pool._gaps.size_from.values()) for pool in pools)


def survives(target, call, check, every=1):
    """`check` makes another call, on new numbers."""
    check()
    before = bytes_in_use(target)
    check()
    with ThreadPoolExecutor(1) as other:
        for step in itertools.count(step=every):
            # A notebook keeps the error too, and with it the frames that were cut short.
            if (error := interrupt(call, step)) is None:
                break
            # Another thread would wait for ever if the device had stayed locked.
            other.submit(check).result(timeout=60) if step % 2 else check()
            del error
    assert step > 10 and bytes_in_use(target) == before


def gathers(x, weight, which):
    return (x * weight).cumsum(0)[which]


def test_a_graph_with_a_resident_weight_and_a_check(target):
    fn = target.compile(gathers, resident_weights=True)
    weight = nn.Parameter(whole(64, 64).to(target.device), requires_grad=False)
    which = torch.arange(64, device=target.device).flip(0)
    x = torch.ones_like(weight)
    # With CUDA tensors a bad index is raised by a later call, or ends the process.
    is_bad = target.device == "cpu"

    def call():
        weight[3, 5] += 1
        try:
            fn(x, weight, which + is_bad)
        except IndexError:
            assert is_bad

    def check():
        x = whole(64, 64).to(target.device)
        assert torch.equal(fn(x, weight, which), gathers(x, weight, which))

    with target.proving():
        check()
    survives(target, call, check)


def squares(x):
    return x.cumsum(0).square().sum()


def test_a_forward_and_its_backward(vulkan):
    fn = vulkan.compile(squares)

    def gradients(*functions):
        x = whole(16, 16).to(vulkan.device).requires_grad_()
        return [torch.autograd.grad(each(x), x)[0] for each in functions]

    def check():
        assert torch.equal(*gradients(fn, squares))

    with vulkan.proving():
        check()
    survives(vulkan, lambda: gradients(fn), check, every=3)


def test_a_call_that_must_record_and_allocate(monkeypatch):
    vulkan = present("vulkan")
    from slang_inductor.runtime.planned.runner import Runner

    fn, begin = vulkan.compile(squares), Runner.begin

    def begin_afresh(runner, *arguments):
        runner.forget_layouts()
        return begin(runner, *arguments)

    def check():
        assert fn(x := whole(16, 16)) == squares(x)

    monkeypatch.setattr(Runner, "begin", begin_afresh)
    with vulkan.proving():
        check()
    survives(vulkan, check, check, every=7)


def test_a_users_function_outside_a_graph(target):
    twice = target.load(SOURCE).twice

    def check():
        x = whole(4096).to(target.device)
        assert torch.equal(twice(x), 2 * x)

    with target.launching():
        check()
    survives(target, check, check)


def test_a_call_from_within_a_call_is_refused_and_does_not_hang(vulkan):
    twice, x = vulkan.load(SOURCE).twice, torch.ones(4096, device=vulkan.device)
    twice(x)
    with pytest.raises(si.SlangError, match="in the middle of another call"):
        vulkan.runtime.exclusively(twice, x)
    assert torch.equal(twice(x), 2 * x)
