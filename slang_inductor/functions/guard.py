"""Checks a function's reverse derivative once on each target, and replaces one that is wrong."""

import collections
import logging
import math
import re
from collections.abc import Iterator, Sequence

import torch

from slang_inductor.errors import CompileError, SlangError, UnsupportedError
from slang_inductor.functions import comparison, eager, points, sweeps, writes
from slang_inductor.functions.access import threads_talk
from slang_inductor.functions.adapters import ITS_VALUES, Adapter, Slot
from slang_inductor.functions.comparison import Finding, Subject, Tensors
from slang_inductor.functions.statements import BRANCHES
from slang_inductor.functions.tokens import Tokens

_log = logging.getLogger(__name__)

_POINTS, _MOST_ROWS = 16, 2048
_LEAST_ERROR = 1e-2
TRIES = 3
"""How many calls may show nothing, before a derivative is left unchecked."""
# What `updates.py` steers around may remain where a part of a variable is written.
_WRITES_A_PART = re.compile(r"(\.\s*\w+|\])\s*[-+*/]?=(?!=)|\bmutating\b")


def has_halves(adapter: Adapter) -> bool:
    return adapter.mentions(r"\b(half\d?(x\d)?|float16_t)\b")


def refusal(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"Slang's bwd_diff of {name} is wrong: at these arguments, forward mode and finite "
        "differences agree with each other and not with it. See that no loop runs longer than its "
        "[MaxIters]. If none does, mark the loops [ForceUnroll], move each into a function of its "
        "own, or write a [BackwardDerivative]."
    )


class Guard:
    def __init__(self, value: Adapter, forward: Adapter, backward: Adapter) -> None:
        self.value, self.forward, self.backward = value, forward, backward
        # A view's elements are not known until it is passed.
        has_diff_views = any(slot.is_view for slot in backward.results)
        self.sweeps = None if has_diff_views else sweeps.SweepingAdapter(forward)
        # Both are by target and device.
        self._findings: dict[tuple[str, torch.device], Finding] = {}
        self._tries = collections.Counter[tuple[str, torch.device]]()

    def has_settled(self, target: str, device: torch.device) -> bool:
        return (target, device) in self._findings

    def finding(self, target: str, operands: Tensors) -> Finding:
        """The operands begin with those of the function itself."""
        key = target, operands[0].device
        if key not in self._findings and comparison.can_wait_for(key[1]):
            finding = self._check(target, operands[: len(self.value.operands)])
            self._tries[key] += 1
            if finding is not Finding.UNKNOWN or self._tries[key] >= TRIES:
                self._settle(key, finding)
        return self._known(key)

    def _known(self, key: tuple[str, torch.device]) -> Finding:
        if (finding := self._findings.get(key, Finding.UNKNOWN)) is Finding.MISCOMPILED:
            raise UnsupportedError(
                f"Slang's derivatives of {self.value.signature.name} are wrong: they compute other "
                "values than the function does. Where it writes a part of a variable near a branch "
                "or a loop, assign the whole variable instead, or write a [BackwardDerivative]."
            )
        return finding

    def run_backward(
        self,
        *tensors: torch.Tensor,
        target: str = "auto",
        debug: bool = False,
        needs: Sequence[int] = (),
    ) -> list[torch.Tensor]:
        writes.refuse_side_effects(self.backward)
        finding = self.finding(target, tensors)
        if not self.sweeps and self._calls_for_forward_mode(finding):
            if sweeps.can_launch(self.forward, tensors):
                results = sweeps.by_launches(self.forward, self.backward, tensors, target)
                return eager.as_needed(self.backward, tensors, results, needs)
            if finding is Finding.WRONG:
                raise refusal(self.value.signature.name)
        adapter = self._adapter_for(finding)
        return eager.run(adapter, *tensors, target=target, debug=debug, needs=needs)

    def to_inline(self, target: str, device: torch.device) -> Adapter:
        """If no real points could be had, it is checked at drawn ones. They settle only a fault."""
        key = target, device
        if key not in self._findings and comparison.can_wait_for(device):
            with comparison.unobserved():
                finding = self._check(target, _drawn(self.value, device))
            if self._calls_for_forward_mode(finding) or finding is Finding.MISCOMPILED:
                self._settle(key, finding)
        return self._adapter_for(self._known(key))

    def _calls_for_forward_mode(self, finding: Finding) -> bool:
        """A suspicion is enough where that costs little."""
        is_certain = finding in (Finding.WRONG, Finding.BROKEN)
        return is_certain or (finding is Finding.SUSPECT and self.sweeps is not None)

    def _adapter_for(self, finding: Finding) -> Adapter:
        is_replaced = self._calls_for_forward_mode(finding)
        return self.sweeps if self.sweeps and is_replaced else self.backward

    def _settle(self, key: tuple[str, torch.device], finding: Finding) -> None:
        self._findings[key] = finding
        if self._calls_for_forward_mode(finding):
            _log.warning(
                "Slang's bwd_diff of %s %s. Its gradient needs forward mode instead, with one pass "
                "for each component of its arguments.",
                self.value.signature.name,
                "does not compile for this device" if finding is Finding.BROKEN else "is faulty",
            )

    def _check(self, target: str, operands: Tensors) -> Finding:
        has_slopes = self.backward.results and self.forward.results
        if not (has_slopes and self.value.is_slangs_own) or threads_talk(self.value):
            return Finding.SOUND
        # A few of the calls alone would not do what they do among all.
        if self.value.signature.usage.rewritten or self.value.mentions(points.GROUPS):
            return Finding.SOUND
        with comparison.unobserved():
            try:
                if not math.prod(eager.batch_shape(self.value, operands)):
                    return Finding.UNKNOWN
                calls = _Calls(self, target, operands)
                return Finding.MISCOMPILED if calls.loses_its_values() else calls.finding()
            except _ReverseFailed:
                return Finding.BROKEN
            except (SlangError, torch.OutOfMemoryError):
                # Forward mode is not to be had. If the backward is not either, it will say why.
                return Finding.UNKNOWN


class _ReverseFailed(Exception):
    pass


def _drawn(adapter: Adapter, device: torch.device) -> list[torch.Tensor]:
    """Small and positive, which is within most domains."""
    random, operands = torch.Generator().manual_seed(0), []
    for slot in adapter.operands:
        kind = slot.numbers
        drawn = torch.rand(_POINTS, *kind.shape, generator=random, device="cpu")
        spread = 0.1 + 0.8 * drawn if kind.is_real else 1 + 3 * drawn
        operands.append((drawn < 0.5 if kind.scalar == "bool" else spread).to(device, kind.dtype))
    return operands


def _at_points(
    slot: Slot, tensor: torch.Tensor, batch: Sequence[int], index: tuple[torch.Tensor, ...]
) -> torch.Tensor:
    if slot.own_rank is None or (slot.is_view and tensor.dim() == slot.own_rank):
        return tensor
    return tensor.expand(1, *batch, *tensor.shape[tensor.dim() - slot.own_rank :])[index]


class _Calls(Subject):
    """The function at a few of the caller's points.

    Each row is one point with one component of its arguments. But a view's gradient is summed over
    all points, so where there is one they make a single row.
    """

    def __init__(self, guard: Guard, target: str, operands: Tensors) -> None:
        self._guard, self._target = guard, target
        slots = guard.value.operands
        self._varied = [at for at, slot in enumerate(slots) if slot.leaf.differentiable]
        self._widths = [slots[at].width for at in self._varied] if guard.sweeps else []
        components = sum(self._widths) or 1
        self._rows_in_all = min(_POINTS * components, max(_MOST_ROWS, components))

        batch, device = eager.batch_shape(guard.value, operands), operands[0].device
        random = torch.Generator().manual_seed(0)
        chosen = torch.randperm(_POINTS, generator=random, device="cpu")
        if math.prod(batch) > _POINTS:
            chosen = torch.randint(math.prod(batch), [_POINTS], generator=random, device="cpu")
        rows = torch.arange(self._rows_in_all, device="cpu") // components
        index = torch.unravel_index((chosen[rows] % math.prod(batch)).to(device), (1, *batch))
        self._operands = [
            _at_points(slot, each, batch, index) for slot, each in zip(slots, operands, strict=True)
        ]
        inputs = [self._operands[at] for at in self._varied]
        super().__init__(inputs, self._rows_in_all if guard.sweeps else 1, has_halves(guard.value))

    def loses_its_values(self) -> bool:
        value = self._guard.value
        code = " ".join(value.sources.code_behind(value.signature.call))
        branches = not BRANCHES.isdisjoint(Tokens(code)) and not value.signature.usage.written
        if not (branches and _WRITES_A_PART.search(code)) or "ForwardDerivative" in code:
            return False
        of_forward = Adapter(value.sources, value.signature, "forward", ITS_VALUES)
        own = self._run(value, self._inputs)
        found = self._run(of_forward, self._inputs, [*map(torch.zeros_like, self._inputs)])
        share = _LEAST_ERROR * self._coarseness
        return any(
            bool(((a - b).abs() > share * (a.abs() + a.nan_to_num(0, 0, 0).abs().mean())).any())
            for a, b in zip(own, found, strict=True)
            if a.is_floating_point()
        )

    def masks(self) -> Iterator[Sequence[torch.Tensor | bool]]:
        if not self._widths:
            yield from super().masks()
            return
        count, device = sum(self._widths), self._operands[0].device
        chosen = torch.arange(self._rows_in_all, device=device)[:, None] % count
        parts = (chosen == torch.arange(count, device=device)).split(self._widths, 1)
        yield [
            each.view_as(self._operands[at]) for each, at in zip(parts, self._varied, strict=True)
        ]

    def _run(self, adapter: Adapter, inputs: Tensors, derivatives: Tensors = ()) -> Tensors:
        own = dict(enumerate(self._operands)) | dict(zip(self._varied, inputs, strict=True))
        slots = adapter.operands[len(own) :]
        pairs = zip(derivatives, slots, strict=True)
        given = [each.to(eager.derivative_dtype(slot)) for each, slot in pairs]
        return eager.run(adapter, *own.values(), *given, target=self._target)

    def values(self, inputs: Tensors) -> Tensors:
        value = self._guard.value
        pairs = zip(value.results, self._run(value, inputs), strict=True)
        return [each for slot, each in pairs if slot.leaf.differentiable]

    def forward(self, inputs: Tensors, tangents: Tensors) -> Tensors:
        return self._run(self._guard.forward, inputs, tangents)

    def reverse(self, inputs: Tensors, cotangents: Tensors) -> Tensors:
        try:
            return self._run(self._guard.backward, inputs, cotangents)
        except (CompileError, UnsupportedError):
            raise _ReverseFailed from None
