"""Compares what one launch wrote with the reference."""

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from slang_inductor.debugging.reference import Evaluation, NoReference
from slang_inductor.debugging.rounding import Errors
from slang_inductor.errors import SlangError
from slang_inductor.ir import Store
from slang_inductor.stats import uncounted
from slang_inductor.tuning.agreement import tolerance_for, within
from slang_inductor.tuning.site import Site

_log = logging.getLogger(__name__)

# The part of a result's tolerance that one step may use: some 30 roundings of a float32.
_STEPS_SHARE = 1 / 256


@contextlib.contextmanager
def checking(site: Site, schedule: object) -> Iterator[None]:
    """Surrounds the launch. Raises if a buffer then differs from the reference's."""
    kernel = site.kernel
    with uncounted():
        buffers = {name: site.copy_of(name).cpu() for name in kernel.buffers}
    yield

    def read(name: str, indices: Tensor) -> Tensor:
        places = indices - site.first(name)
        if len(outside := indices[(places < 0) | (places >= len(buffers[name]))]):
            raise SlangError(f"Kernel {kernel.name} reads element {outside[0]}, outside {name}.")
        return buffers[name][places]

    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            reference = Evaluation(kernel, site.numbers, read)
            tolerance = max((tolerance_for(kernel, name) for name in kernel.writes), default=0)
            errors = Errors(reference, tolerance * _STEPS_SHARE)
    except NoReference as lack:
        _log.warning("Kernel %s was not checked: there is no reference for %s.", kernel.name, lack)
        return
    for name in sorted(kernel.writes):
        with uncounted():
            actual = site.copy_of(name).cpu()
        expected, bound = _expectation(site, name, buffers[name], actual, reference, errors)
        if len(wrong := (~within(actual.to(expected), expected, bound)).nonzero()):
            at = int(wrong[0])
            raise SlangError(
                f"Kernel {kernel.name} differs from its reference in {len(wrong)} of {len(actual)} "
                f"elements of {name}. Element {at + site.first(name)} is {actual[at].item()}, not "
                f"{expected[at].item()}. Its schedule is {schedule}, and si.explain has its source."
            )


def _expectation(
    site: Site, name: str, before: Tensor, actual: Tensor, reference: Evaluation, errors: Errors
) -> tuple[Tensor, Tensor]:
    """What the buffer should hold, and how far off each element may be."""
    kernel, is_float = site.kernel, actual.is_floating_point()
    tolerance = tolerance_for(kernel, name)
    # Where only some rows were evaluated, the rest is taken on trust.
    start = actual if reference.is_sampled else before
    expected = start.to(torch.float64 if is_float else start.dtype, copy=True)
    bound = torch.zeros_like(expected, dtype=torch.float64)
    for store in (e for e in kernel.effects if isinstance(e, Store) and e.buffer == name):
        error = errors.of[store.value]
        error = torch.zeros((), device="cpu") if error is None else error
        indices, values, error = reference.stored(store, reference.values[store.value], error)
        places, values = indices - site.first(name), values.to(actual).to(expected)
        if is_float:
            number = torch.finfo(actual.dtype)
            error = error + tolerance * values.abs().clamp(min=number.smallest_normal)
        if store.atomic and is_float:  # Each add rounds what the place held too.
            bound[places] = bound[places].maximum(tolerance * expected[places].abs())
        expected.index_put_((places,), values, accumulate=store.atomic)
        bound.index_put_((places,), error.double(), accumulate=store.atomic)
        # Of several stores to one place, any may be the last.
        won = places[within(actual[places].to(values), values, error) & (not store.atomic)]
        expected[won] = actual[won].to(expected)
    return expected.to(actual).to(expected), bound
