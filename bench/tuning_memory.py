"""Peak memory of a model's training step while it is tuned: `python -m bench.tuning_memory`.

The bound is the plain step's peak, plus two copies of the most that one kernel writes. Scratch is
part of both peaks, since it comes from torch's allocator.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import slang_inductor as si
from bench.suites.model_cases import MODELS
from slang_inductor.runtime.device import DeviceKernel
from slang_inductor.runtime.observer import Observer, observing
from slang_inductor.tuning.site import Site
from slang_inductor.tuning.variants import Variant


class _LargestWrite(Observer):
    inspects = True
    bytes = 0

    @contextlib.contextmanager
    def inspect(self, kernel: DeviceKernel, variant: Variant, site: Site) -> Iterator[None]:
        written = sum(site.size(name) * site.dtype(name).itemsize for name in site.kernel.writes)
        self.bytes = max(self.bytes, written)
        yield


def _peak(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated()


def measure(name: str) -> bool:
    with torch.device("cuda"):
        model, inputs, labels = MODELS[name](False)
    model.bfloat16()
    inputs = inputs.bfloat16() if inputs.is_floating_point() else inputs

    @torch.compile(backend="slang")
    def loss(inputs: Tensor) -> Tensor:
        return F.cross_entropy(model(inputs).flatten(0, -2).float(), labels.flatten())

    def step() -> None:
        torch.autograd.grad(loss(inputs), [*model.parameters()])

    with observing(_LargestWrite()) as largest:
        step()
    plain, before = _peak(step), si.counters()["tuning_trials"]
    tuning = _peak(lambda: si.autotune(loss, [inputs]))
    bound, trials = plain + 2 * largest.bytes, si.counters()["tuning_trials"] - before
    print(
        f"{name}: {plain / 1e9:.2f} GB plain, {tuning / 1e9:.2f} GB over {trials} trials, "
        f"bound {bound / 1e9:.2f} GB"
    )
    return bool(trials) and tuning <= bound


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SLANG_INDUCTOR_TUNING_FILE"] = f"{folder}/tuning.json"
        results = [*map(measure, sys.argv[1:] or MODELS)]
    sys.exit(not all(results))
