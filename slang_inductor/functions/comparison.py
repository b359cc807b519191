"""Compares a reverse derivative with forward mode, which Slang derives far more simply.

For a tangent v of the inputs and a cotangent w of the results, both must give the same w·Jv. A gap
between them counts only if it stays put while the inputs are nudged: rounding does not, and nudged
points do not lie on kinks. Finite differences then say which side is wrong. A fault may also give
garbage or NaN, which counts if it is far from both forward mode and finite differences each time.
"""

import abc
import contextlib
import enum
from collections.abc import Iterator, Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes

from slang_inductor import stats

Tensors = Sequence[torch.Tensor]

# All are relative. Code that computes in halves gets coarser ones.
_TOLERANCE, _STEP, _TIMES_FOR_HALVES = 1e-3, 1e-3, 20
_OFF_KINKS, _NEGLIGIBLE, _ROUNDING = 1e-2, 1e-5, 1e-6
_REPEATS = 6


class Finding(enum.Enum):
    UNKNOWN = enum.auto()
    """All derivatives at these points are zero, or not finite."""
    SOUND = enum.auto()
    SUSPECT = enum.auto()
    """The modes differ, and finite differences back neither, as where a value is detached."""
    WRONG = enum.auto()
    BROKEN = enum.auto()
    """It does not compile, though forward mode does."""
    MISCOMPILED = enum.auto()
    """Forward mode does not even reach the function's own values, so neither mode will do."""


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For real work that is ours, in the midst of the user's program or of its tracing."""
    with (
        stats.uncounted(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.no_grad(),
    ):
        yield


def can_wait_for(device: torch.device) -> bool:
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


class Subject(abc.ABC):
    """A function of the tensors that have derivatives. It has `rows` independent cases, which lie
    along the first dimension of all tensors if there are several.
    """

    def __init__(self, inputs: Tensors, rows: int, has_halves: bool) -> None:
        self._inputs, self._rows = inputs, rows
        self._coarseness = _TIMES_FOR_HALVES if has_halves else 1
        self._random = torch.Generator().manual_seed(0)

    @abc.abstractmethod
    def values(self, inputs: Tensors) -> Tensors: ...

    @abc.abstractmethod
    def forward(self, inputs: Tensors, tangents: Tensors) -> Tensors: ...

    @abc.abstractmethod
    def reverse(self, inputs: Tensors, cotangents: Tensors) -> Tensors: ...

    def masks(self) -> Iterator[Sequence[torch.Tensor | bool]]:
        """Which inputs each direction moves. One at a time, lest a large gradient hide a small."""
        count = len(self._inputs)
        return ([at == chosen for at in range(count)] for chosen in range(count))

    def finding(self) -> Finding:
        centre = self._nudged([*map(_without_zeros, self._inputs)], _OFF_KINKS)
        findings = set()
        for mask in self.masks():
            pairs = zip(centre, mask, strict=True)
            tangents = [self._weights(x) * x.nan_to_num(0, 0, 0) * moves for x, moves in pairs]
            findings.add(self._along(centre, tangents))
        return max(findings, key=lambda each: each.value)

    def _along(self, centre: Tensors, tangents: Tensors) -> Finding:
        slopes = self.forward(centre, tangents)
        cotangents = [*map(self._weights, slopes)]
        ahead, size = self._dot(cotangents, slopes)
        gradients = self.reverse(centre, cotangents)
        back, other_size = self._dot(tangents, gradients)
        size = size.nan_to_num(0, 0, 0) + other_size.nan_to_num(0, 0, 0)
        # Among many elements, a few may be NaN by right: 0 times a slope that is not finite.
        is_lost = self._rows > 1 or _mostly_lost(gradients, tangents)
        comparable = ahead.isfinite() & (back.isfinite() | is_lost) & (size > 0)
        if not comparable.any():
            return Finding.UNKNOWN
        allowed = _TOLERANCE * self._coarseness * size + _NEGLIGIBLE * size.max()
        gap = back - ahead
        differs = comparable & ~(gap.abs() <= allowed)
        if not differs.any():
            return Finding.SOUND

        def gap_at(inputs: Tensors) -> torch.Tensor:
            back, _ = self._dot(tangents, self.reverse(inputs, cotangents))
            ahead, _ = self._dot(cotangents, self.forward(inputs, tangents))
            return torch.where(ahead.isfinite(), back - ahead, 0)

        step = _STEP * self._coarseness
        others = torch.stack([gap_at(self._nudged(centre, step)) for _ in range(_REPEATS)])
        measured, values = self._differences(centre, tangents, step)
        between, _ = self._dot(cotangents, measured)
        is_backed = _mostly_close(measured, slopes)
        is_confirmed = (between - ahead).abs() < ahead.abs() / 20
        is_steady = (others - gap).abs().amax(0) < gap.abs() / 4
        is_far = ~(others.abs() <= size / 4).any(0) & is_confirmed
        differs &= (is_steady | is_far) & ~((between - back).abs() < gap.abs() / 4)
        # Where a slope cancels to nothing, the rounding that is left may be steady too. But it is
        # small beside the function's value, or the step, or the error of a finite difference.
        step_size = self._dot(tangents, [*map(torch.ones_like, tangents)])[1]
        doubt = _ROUNDING * step_size + (between - ahead).abs() / 100
        noise = _ROUNDING * self._dot(cotangents, values)[1]
        noise += torch.where(is_confirmed | (is_backed and self._rows == 1), 0, doubt)
        differs &= noise.isfinite() & ~(gap.abs() < noise)
        if not differs.any():
            return Finding.SOUND
        # A nudge may have left the function's domain, so the user's own points must show it too.
        shows = (differs & ~(gap_at(self._inputs).abs() <= allowed)).any()
        return Finding.WRONG if shows and is_backed else Finding.SUSPECT

    def _weights(self, like: torch.Tensor) -> torch.Tensor:
        """Eighths from 1/2 to 1, of either sign. Every float type holds them exactly."""
        drawn = torch.randint(10, like.shape, generator=self._random, device="cpu")
        return ((drawn // 2 + 4) * (drawn % 2 * 2 - 1) / 8).to(like)

    def _nudged(self, inputs: Tensors, amount: float) -> Tensors:
        """Signs stay, since a loop's end may depend on one."""
        draws = (torch.rand(x.shape, generator=self._random, device="cpu") for x in inputs)
        pairs = zip(inputs, draws, strict=True)
        return [(x * (1 + amount * (2 * drawn.to(x.device) - 1))).to(x.dtype) for x, drawn in pairs]

    def _differences(
        self, centre: Tensors, tangents: Tensors, step: float
    ) -> tuple[Tensors, Tensors]:
        """Also returns the values on one side."""
        pairs = [*zip(centre, tangents, strict=True)]
        high, low = (
            self.values([(x + h * v).to(x.dtype) for x, v in pairs]) for h in (step, -step)
        )
        sides = zip(high, low, strict=True)
        return [(a.double() - b.double()) / (2 * step) for a, b in sides], high

    def _dot(self, first: Tensors, second: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """For each row, the sum of the products, and the size that its terms have together."""
        pairs = zip(first, second, strict=True)
        terms = [torch.where(a == 0, 0, a.double() * b).reshape(self._rows, -1) for a, b in pairs]
        sums = torch.stack([each.sum(1) for each in terms]).sum(0)
        return sums, torch.stack([each.norm(dim=1) for each in terms]).norm(dim=0)


def _without_zeros(x: torch.Tensor) -> torch.Tensor:
    """Zeros hide faults, and a relative nudge would leave them."""
    typical = x.nan_to_num(0, 0, 0).abs().mean(dtype=torch.float64)
    return torch.where(x == 0, torch.where(typical > 0, typical / 100, 0.1).to(x.dtype), x)


def _mostly_lost(gradients: Tensors, tangents: Tensors) -> bool:
    pairs = zip(gradients, tangents, strict=True)
    moved = [gradient[(gradient != 0) & (tangent != 0)] for gradient, tangent in pairs]
    return sum(int((~each.isfinite()).sum()) for each in moved) > 0.9 * sum(map(len, moved))


def _mostly_close(measured: Tensors, slopes: Tensors) -> bool:
    """A few steps may have crossed a kink or a jump."""
    close = moved = 0
    for own, slope in zip(measured, slopes, strict=True):
        moved += int((slope != 0).sum())
        close += int(((own - slope).abs() < slope.abs() / 20).sum())
    return close > 0.75 * moved
