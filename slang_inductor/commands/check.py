"""Compares a little of everything that kernels do with eager, in float64 on the CPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slang_inductor.runtime.device import Device
from slang_inductor.runtime.planned import trust
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.stats import totals

# A few roundings, as a share of the largest element.
_ERRORS = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class DoctorsCheck(NamedTuple):
    function: Callable[..., Sequence[Tensor]]
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype = torch.float32
    differentiates: bool = False


def _functions(x: Tensor) -> list[Tensor]:
    large, whole = x * 1024, (x * 64).round()
    divisor = whole.abs().remainder(50) + 1
    exact = (whole * divisor / divisor).trunc()
    return [
        large.sin(),
        large.cos(),
        x.exp(),
        x.log(),
        x.sqrt(),
        x.tanh(),
        x.erf(),
        exact,
        1 / whole,
    ]


def _reductions(x: Tensor) -> list[Tensor]:
    return [x.sum(), x.sum(0), x.var(1), x.argmax(1), x.cumsum(1), x.flatten().cumsum(0)]


def _layers(x: Tensor, weight: Tensor) -> list[Tensor]:
    return [F.layer_norm(x, weight.shape, weight).softmax(1), F.gelu(x).t().contiguous()]


def _indices(x: Tensor) -> list[Tensor]:
    where = (x[:, 0].abs() * 64).long() % 7
    return [x[where], x[:7].index_add(0, where, x), x.to(torch.int8)[1:] * 3, x > 0]


def _products(x: Tensor, y: Tensor) -> list[Tensor]:
    return [(x @ y).relu(), x[:1] @ y]


def _convolution(x: Tensor, weight: Tensor) -> list[Tensor]:
    return [F.conv2d(x, weight, padding=1)]


def _attention(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    return [F.scaled_dot_product_attention(query, key, value, is_causal=True)]


CHECKS = {
    "functions": DoctorsCheck(_functions, ((5000,),)),
    "reductions and scans": DoctorsCheck(_reductions, ((300, 1000),)),
    "norms and transposes": DoctorsCheck(_layers, ((200, 768), (768,)), differentiates=True),
    "indices, atomics and bytes": DoctorsCheck(_indices, ((301, 33),)),
    **{
        f"{str(dtype).removeprefix('torch.')} products": DoctorsCheck(
            _products, ((72, 96), (96, 80)), dtype
        )
        for dtype in _ERRORS
    },
    "convolution": DoctorsCheck(_convolution, ((2, 8, 12, 12), (16, 8, 3, 3)), torch.float16),
    "attention": DoctorsCheck(
        _attention, ((1, 2, 40, 16),) * 3, torch.float16, differentiates=True
    ),
}


def _outcome(
    check: DoctorsCheck, function: Callable[..., Any], given: Sequence[Tensor]
) -> list[Tensor]:
    inputs = [each.detach().requires_grad_(check.differentiates) for each in given]
    results = [*function(*inputs)]
    if check.differentiates:
        results += torch.autograd.grad(results, inputs, [each.detach().cos() for each in results])
    return [each.detach().cpu().double() for each in results]


def _error(found: Tensor, wanted: Tensor) -> float:
    """It is infinite unless NaN and the infinities are where they belong."""
    gaps = (found - wanted).abs().nan_to_num(torch.inf, torch.inf)
    gaps[(found == wanted) | (found.isnan() & wanted.isnan())] = 0
    return float(gaps.max() / wanted.nan_to_num(0, 0, 0).abs().max())


def _compare(check: DoctorsCheck, device: Device) -> tuple[bool, str]:
    generator, before = torch.Generator().manual_seed(0), totals.launches
    given = [torch.randn(shape, generator=generator).to(check.dtype) for shape in check.shapes]
    wanted = _outcome(check, check.function, [each.double() for each in given])
    torch.compiler.reset()
    options: dict[str, Any] = {"target": device.description.target}
    compiled = torch.compile(check.function, backend="slang", fullgraph=True, options=options)
    found = _outcome(check, compiled, [each.to(device.torch_device) for each in given])
    error, limit = max(map(_error, found, wanted)), _ERRORS[check.dtype]
    launches = totals.launches - before
    return error <= limit, f"error {error:.1e} of at most {limit:.0e}, {launches} launches"


def _probes(device: Device) -> Iterator[tuple[bool, str]]:
    """Afresh, on the safe paths that the device has been given."""
    if isinstance(device, PlannedDevice):
        for probe in trust.probes_for(device):
            failed = trust.failures(device, probe)
            yield not failed, ": ".join([f"probe of {probe.__name__}", *failed])


def _comparisons(device: Device) -> Iterator[tuple[bool, str]]:
    for name, check in CHECKS.items():
        start = time.monotonic()
        try:
            passed, text = _compare(check, device)
        except Exception as error:  # The report should have the other checks too.
            passed, text = False, f"{type(error).__name__}: {str(error).strip()[:400]}"
        yield passed, f"{name}: {text}, {time.monotonic() - start:.0f} s"


def report(device: Device) -> bool:
    """Prints each line as soon as it is known, so that a crash shows where it struck."""
    traits = vars(device.description).items()
    print(f"    {', '.join(f'{name}={value}' for name, value in traits if name != 'heuristics')}")
    verdicts = []
    for lines in (_probes(device), _comparisons(device)):
        for passed, text in lines:
            print(f"    {'ok' if passed else 'FAILED':6} {text}", flush=True)
            verdicts.append(passed)
    return all(verdicts)
