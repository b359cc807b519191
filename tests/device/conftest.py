import warnings

import pytest
import torch
from support import DEVICE_TARGET, present

import slang_inductor as si
from slang_inductor.runtime.streamed import device as streamed


@pytest.fixture(autouse=True)
def _reversed_between_barriers(device, monkeypatch):
    """Lavapipe runs dispatches in order, which would hide a barrier that is missing."""
    queue = streamed.current().planned.queue

    def record(entries, *rest, real=queue.record_dispatches):
        phases = []
        for entry in entries:
            phases += [[]] if entry.after_barrier or not phases else []
            phases[-1].insert(0, entry)
        turned = (e._replace(after_barrier=not at) for p in phases for at, e in enumerate(p))
        return real([*turned], *rest)

    monkeypatch.setattr(queue, "record_dispatches", record)


@pytest.fixture(autouse=True)
def device():
    present(DEVICE_TARGET)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no backward on CUDA")
        yield si.device(DEVICE_TARGET)
    torch.slang.synchronize()
