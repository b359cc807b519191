"""The slang device's memory, and what happens when its use goes wrong."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE_TARGET, run_python

import slang_inductor as si
from slang_inductor.runtime.streamed.device import current
from slang_inductor.runtime.vulkan import api

MB = 1 << 20


def test_memory_is_counted_reused_and_given_back(device):
    gc.collect()
    torch.slang.empty_cache()
    torch.slang.reset_peak_memory_stats()
    allocated, reserved = torch.slang.memory_allocated(), torch.slang.memory_reserved()
    view = torch.empty(64 * MB, dtype=torch.uint8, device=device)[5:]
    address = view.data_ptr() - 5
    assert torch.slang.memory_allocated() == allocated + 64 * MB
    del view
    assert torch.slang.memory_allocated() == allocated
    assert torch.empty(64 * MB, dtype=torch.uint8, device=device).data_ptr() == address
    assert torch.slang.max_memory_allocated() == allocated + 64 * MB
    torch.slang.empty_cache()
    assert torch.slang.memory_reserved() <= reserved


def test_memory_that_is_dropped_keeps_its_content_for_the_work_before(device):
    totals = []
    for value in range(100):
        x = torch.full((MB // 2,), float(value)).to(device)
        totals.append(x[-1] + 1)
        if value == 50:
            del x
            torch.slang.empty_cache()
    assert torch.stack(totals).tolist() == [*range(1, 101)]


def test_a_large_copy_goes_in_pieces(device):
    x = torch.arange(5_000_001)
    assert torch.equal(x.to(device).cpu(), x)


def test_a_smaller_call_works_after_one_that_ran_out_of_memory(device):
    x = torch.ones(3, device=device) + 1
    with pytest.raises(torch.OutOfMemoryError, match="bytes"):
        torch.empty(1 << 42, device=device)
    assert (x + 1).tolist() == [3] * 3


def test_many_steps_hold_no_more_than_a_few(device):
    def held(steps):
        for size in steps:
            (torch.ones(size % 700 + 1, device=device) * 2)[0].item()
        gc.collect()
        return torch.slang.memory_allocated(), current().planned.reserved

    assert held(range(700)) == held(range(700, 2000))


def test_threads_keep_their_own_results_and_errors(device):
    x, ready = torch.arange(4.0, device=device), threading.Barrier(3)

    def work(position):
        ready.wait()
        outcomes = set()
        for _ in range(40):
            try:
                outcomes.add((x[torch.tensor([position, 0], device=device)] + 1)[0].item())
            except IndexError:
                outcomes.add("raised")
        return outcomes

    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(work, (1, 9, 3))] == [{2}, {"raised"}, {4}]


def test_an_interrupt_neither_loses_nor_repeats_a_launch(device):
    def interrupted_at(line, action):
        def trace(frame, event, _):
            nonlocal line
            if event == "line" and "slang_inductor/runtime" in frame.f_code.co_filename:
                line -= 1
                if not line:
                    raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            action()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    x, line = torch.zeros(3, device=device), 0
    while line == 0 or interrupted_at(line, x.cpu):
        assert x.tolist() == [line] * 3
        x += 1
        line += 1
    assert line > 100


def test_a_second_gpu_is_refused(device, monkeypatch):
    option = f"{DEVICE_TARGET}_device"
    assert si.device() == si.device(**{option: current().description.name}) == device
    other = type("Other", (), {"name": "Another GPU"})
    monkeypatch.setattr("slang_inductor.runtime.devices.open_device", lambda *_: other)
    with pytest.raises(si.SlangError, match=r"Another GPU.*another process"):
        si.device(**{option: "Another"})


def test_a_lost_device_is_named_by_every_use(device, monkeypatch):
    x = torch.ones(3, device=device)
    with monkeypatch.context() as patch:
        patch.setattr(current().planned.queue, "lost", api.DeviceLost("The device was lost."))
        for use in (x.cpu, lambda: x.add_(0), torch.slang.synchronize):
            with pytest.raises(si.SlangError, match="device was lost"):
                use()


def test_registering_comes_late_and_does_not_survive_a_fork():
    script = """
        import os, torch, warnings, slang_inductor as si
        si.device
        print(hasattr(torch, "slang"), torch._C._get_privateuse1_backend_name())
        torch.ones(1, requires_grad=True).backward()  # Autograd now has all the threads it will.
        torch.cuda.is_available = lambda: True
        x = torch.ones(3).to(si.device()).add_(1)
        (x.detach().requires_grad_() * 2).backward(x)
        if not (child := os.fork()):
            for use in (x.cpu, lambda: x.add_(1), lambda: x + 1, si.device):
                try:
                    use()
                except si.SlangError as error:
                    print(error, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        print(x.tolist())
    """
    output = run_python("-u", "-c", script)
    assert "False privateuseone" in output and "no backward on CUDA tensors" in output
    assert output.count("does not survive a fork") == 4 and "[2.0, 2.0, 2.0]" in output
