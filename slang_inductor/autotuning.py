"""Tuning ahead of time."""

import contextlib
import io
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from slang_inductor import calling, preserving
from slang_inductor.runtime import draws
from slang_inductor.runtime.device import DeviceKernel
from slang_inductor.runtime.observer import Observer, OpenProgram, observing
from slang_inductor.tuning.site import Site
from slang_inductor.tuning.variants import Variant


@dataclass
class TunedKernel:
    """The times are for one launch, with the heuristic's schedule and with the chosen one."""

    name: str
    schedule: str
    default_seconds: float
    seconds: float
    calls: int = 0


@dataclass(repr=False)
class TuningTable:
    kernels: list[TunedKernel] = field(default_factory=list)

    @property
    def speedup(self) -> float:
        """Of all tuned launches together."""
        after = sum(each.calls * each.seconds for each in self.kernels)
        return (
            sum(each.calls * each.default_seconds for each in self.kernels) / after
            if after
            else 1.0
        )

    def __repr__(self) -> str:
        numbers = (Column(name, justify="right") for name in ("calls", "default µs", "tuned µs"))
        table = Table("kernel", *numbers, "schedule", box=None, pad_edge=False)
        for each in self.kernels:
            times = (f"{seconds * 1e6:.1f}" for seconds in (each.default_seconds, each.seconds))
            table.add_row(each.name[:40], str(each.calls), *times, each.schedule)
        Console(
            file=(text := io.StringIO()), width=200, force_jupyter=False, color_system=None
        ).print(table)
        total = f"{len(self.kernels)} kernels, together {self.speedup:.2f} times as fast"
        return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), total])


class _Tuner(Observer):
    inspects = tunes = True

    def __init__(self, progress: Progress, snapshot: preserving.Snapshot) -> None:
        self.rows: dict[Variant, TunedKernel] = {}
        self._progress, self._task = progress, progress.add_task("Tuning", total=None)
        self._expected: set[DeviceKernel] = set()
        self._seen: set[DeviceKernel] = set()
        self._snapshot, self._thread = snapshot, threading.get_ident()

    def call(self, arguments: Sequence[Any], graph_break: str | None) -> None:
        # What other threads write meanwhile is not ours to undo.
        if threading.get_ident() == self._thread:
            self._snapshot.add(calling.tensors_in(arguments))

    def graph(self, graph: OpenProgram) -> None:
        self._expected.update(graph.kernels)
        self._progress.update(self._task, total=len(self._expected))

    @contextlib.contextmanager
    def inspect(self, kernel: DeviceKernel, variant: Variant, site: Site) -> Iterator[None]:
        if outcome := variant.tune(site) if variant.untuned else variant.outcome:
            row = TunedKernel(
                kernel.kernel.name, str(outcome.schedule), outcome.default_seconds, outcome.seconds
            )
            self.rows.setdefault(variant, row).calls += 1
        self._seen.add(kernel)
        self._progress.update(self._task, completed=len(self._seen))
        yield


def autotune(
    model: Callable[..., Any],
    example_inputs: Sequence[Any] | Mapping[str, Any] | torch.Tensor,
    *,
    options: Mapping[str, Any] | None = None,
) -> TuningTable:
    """Tunes the kernels of one call, and of its backward, and stores the choices for every mode.

    `example_inputs` are the positional arguments, the keyword arguments, or one tensor. They,
    the model's parameters, buffers and gradients, and the random stream are left as they were.
    """
    keywords = example_inputs if isinstance(example_inputs, Mapping) else {}
    positional = (
        [example_inputs]
        if isinstance(example_inputs, torch.Tensor)
        else []
        if keywords
        else example_inputs
    )
    compiled = calling.compiled(model, options)
    with (
        Progress(console=Console(stderr=True), transient=True) as progress,
        draws.undone(),
    ):
        snapshot = preserving.Snapshot(calling.original(model), example_inputs)
        tuner = _Tuner(progress, snapshot)
        try:
            positional, keywords = snapshot.cut_histories(([*positional], {**keywords}))
            with observing(tuner):
                calling.backward(compiled(*positional, **keywords))
        finally:
            snapshot.restore()
    return TuningTable([*tuner.rows.values()])
