"""Checks a kernel's `.bwd` once on each target, on copies of the caller's tensors."""

import collections
from collections.abc import Callable, Sequence

import torch

from slang_inductor.errors import SlangError
from slang_inductor.functions import comparison, guard, views
from slang_inductor.functions.access import access_of
from slang_inductor.functions.adapters import Adapter, Slot
from slang_inductor.functions.comparison import Finding, Subject, Tensors
from slang_inductor.runtime.buffers import span

Views = Sequence[torch.Tensor | None]
Relaunch = Callable[[Adapter, Views], object]
"""Launches it with the caller's numbers and grid, and lets it write to all views."""


class KernelGuard:
    def __init__(self, value: Adapter, forward: Adapter, backward: Adapter) -> None:
        self.value, self.forward, self.backward = value, forward, backward
        self._findings: dict[tuple[str, torch.device], Finding] = {}
        self._tries = collections.Counter[tuple[str, torch.device]]()

    def check(self, target: str, device: torch.device, given: Views, launch: Relaunch) -> None:
        """`given` are the views of a launch of `.bwd`. Raises if that is wrong."""
        key = target, device
        if key not in self._findings and comparison.can_wait_for(device):
            with comparison.unobserved():
                finding = self._finding(given, launch)
            self._tries[key] += 1
            if finding is not Finding.UNKNOWN or self._tries[key] >= guard.TRIES:
                self._findings[key] = finding
        if self._findings.get(key) is Finding.WRONG:
            raise guard.refusal(self.value.signature.name)

    def _finding(self, given: Views, launch: Relaunch) -> Finding:
        # A kernel that reads what it writes is no function from some views to others.
        access = access_of(self.value)
        if access.reads & access.writes or not self.value.is_slangs_own:
            return Finding.SOUND
        slots = self.backward.views
        gradient_of = {
            slots.index(Slot(slot.leaf)): at
            for at, slot in enumerate(slots)
            if slot.derivative and given[at] is not None
        }
        inputs = {at: other for at, other in gradient_of.items() if at in access.reads}
        outputs = {at: other for at, other in gradient_of.items() if at in access.writes}
        if not (inputs and outputs):
            return Finding.UNKNOWN
        try:
            return _Launches(self, given, launch, inputs, outputs).finding()
        except (SlangError, torch.OutOfMemoryError):
            return Finding.UNKNOWN  # If the trouble is the backward's, its launch will say so.


class _Launches(Subject):
    """`inputs` and `outputs` map the position of a view to that of its derivative."""

    def __init__(
        self,
        owner: KernelGuard,
        given: Views,
        launch: Relaunch,
        inputs: dict[int, int],
        outputs: dict[int, int],
    ) -> None:
        self._owner, self._launch, self._in, self._out = owner, launch, inputs, outputs
        self._primals = [each for each in given[: len(owner.value.views)] if each is not None]
        super().__init__([self._primals[at] for at in inputs], 1, guard.has_halves(owner.value))

    def _run(
        self, adapter: Adapter, inputs: Tensors, derivatives: dict[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        """Returns the views, by position. Each keeps its strides, for code that takes pointers."""
        tensors = dict(enumerate(map(_zeros_like, self._primals)))
        values = dict(enumerate(self._primals)) | dict(zip(self._in, inputs, strict=True))
        for at, value in values.items():
            tensors[at].copy_(value)
        for primal, at in (self._in | self._out).items() if adapter.mode != "value" else ():
            dtype = views.dtypes(adapter.views[at])[0]
            tensors[at] = torch.zeros_like(tensors[primal], dtype=dtype)
            if primal in derivatives:
                tensors[at].copy_(derivatives[primal])
        self._launch(adapter, [tensors.get(at) for at in range(len(adapter.views))])
        return tensors

    def values(self, inputs: Tensors) -> Tensors:
        tensors = self._run(self._owner.value, inputs, {})
        return [tensors[at] for at in self._out]

    def forward(self, inputs: Tensors, tangents: Tensors) -> Tensors:
        tensors = self._run(self._owner.forward, inputs, dict(zip(self._in, tangents, strict=True)))
        return [tensors[at] for at in self._out.values()]

    def reverse(self, inputs: Tensors, cotangents: Tensors) -> Tensors:
        given = dict(zip(self._out, cotangents, strict=True))
        tensors = self._run(self._owner.backward, inputs, given)
        return [tensors[at] for at in self._in.values()]


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    room = tensor.new_zeros(span(tensor) // tensor.itemsize)
    return room.as_strided(tensor.shape, tensor.stride())
