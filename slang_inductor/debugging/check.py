"""Compares what one launch wrote with the reference."""

import contextlib
import functools
import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from slang_inductor.debugging.reference import Evaluation, NoReference
from slang_inductor.errors import SlangError
from slang_inductor.stats import uncounted
from slang_inductor.tuning.agreement import close_elements, tolerance_for
from slang_inductor.tuning.site import Site

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def checking(site: Site, schedule: object) -> Iterator[None]:
    """Surrounds the launch. Raises if a buffer then differs from the reference's."""
    kernel = site.kernel
    with uncounted():
        buffers = {name: site.copy_of(name).cpu() for name in kernel.buffers}
    yield

    def read(name: str, indices: Tensor) -> Tensor:
        return buffers[name][indices - site.first(name)]

    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            stores = Evaluation(kernel, site.numbers, read).stores()
    except NoReference as lack:
        _log.warning("Kernel %s was not checked: there is no reference for %s.", kernel.name, lack)
        return
    for name in sorted(kernel.writes):
        with uncounted():
            actual = site.copy_of(name).cpu()
        close = functools.partial(close_elements, tolerance=tolerance_for(kernel, name))
        expected = buffers[name].double() if actual.is_floating_point() else buffers[name].clone()
        # Where only some rows were evaluated, the rest is taken on trust.
        expected = actual.to(expected, copy=True) if kernel.factors else expected
        for store, indices, values in (each for each in stores if each[0].buffer == name):
            places, values = indices - site.first(name), values.to(actual).to(expected)
            expected.index_put_((places,), values, accumulate=store.atomic)
            # Of several stores to one place, any may be the last.
            won = places[close(actual[places], values.to(actual)) & (not store.atomic)]
            expected[won] = actual[won].to(expected)
        if len(wrong := (~close(actual, expected.to(actual))).nonzero()):
            at = int(wrong[0])
            raise SlangError(
                f"Kernel {kernel.name} differs from its reference in {len(wrong)} of {len(actual)} "
                f"elements of {name}. Element {at + site.first(name)} is {actual[at].item()}, not "
                f"{expected[at].item()}. Its schedule is {schedule}, and si.explain has its source."
            )
