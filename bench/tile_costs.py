"""Fits the estimate that ranks a product's tiles to a Vulkan device: `python -m bench.tile_costs`.

It times the best-ranked tiles and a random sample of the others, on products and convolutions of
several shapes. It then fits the terms of `TileCosts` to the logarithms of those times. A loss is
how much slower the tiles that an estimate picks are than the fastest that were timed.
"""

import argparse
import contextlib
import dataclasses
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slang_inductor.codegen.tiles import choice
from slang_inductor.codegen.tiles.schedule import Tiles
from slang_inductor.commands.doctor import examine
from slang_inductor.description import Description, TileCosts
from slang_inductor.ir import Kernel
from slang_inductor.runtime.device import DeviceKernel
from slang_inductor.runtime.observer import Observer, observing
from slang_inductor.tuning.site import Site
from slang_inductor.tuning.variants import Variant

# Rows, depth and columns. Then a batch, channels and an image's side.
_PRODUCTS = (
    (4096, 4096, 4096),
    (8192, 768, 768),
    (768, 8192, 3072),
    (256, 8192, 256),
    (8, 4096, 8192),
)
_IMAGES = (64, 64, 56), (64, 256, 14)
_SMALL_PRODUCTS, _SMALL_IMAGES = ((64, 300, 48),), ((2, 8, 8),)
_REPEATS = 7
# The counts of registers and threads are facts, and are not fitted.
_TERMS = [field.name for field in dataclasses.fields(TileCosts) if field.type is float]
# Keeps a term that the times say nothing about where it was, and so fixes the unit of time.
_STIFFNESS = 0.3


class Timed(NamedTuple):
    kernel: Kernel
    seconds: dict[Tiles, float]


class _Timer(Observer):
    inspects = True

    def __init__(self, samples: int) -> None:
        self.samples, self.timed = samples, list[Timed]()

    @contextlib.contextmanager
    def inspect(self, kernel: DeviceKernel, variant: Variant, site: Site) -> Iterator[None]:
        if ranked := choice.ranked(kernel.kernel, {}, kernel.description):
            best, others = ranked[: self.samples // 2], ranked[self.samples // 2 :]
            drawn = random.Random(0).sample(others, min(self.samples - len(best), len(others)))
            built = {tiles: variant.build(tiles) for tiles in best + drawn}
            site.precompile([shader for each in built.values() for shader in each.shaders])
            seconds = {
                tiles: statistics.median(site.seconds(each, lambda: None, _REPEATS))
                for tiles, each in built.items()
            }
            self.timed.append(Timed(kernel.kernel, seconds))
        yield


def _calls(small: bool, device: str) -> Iterator[tuple[Callable[..., Tensor], list[Tensor]]]:
    for dtype in (torch.float16, torch.float32):
        like = {"dtype": dtype, "device": device}
        for rows, depth, columns in _SMALL_PRODUCTS if small else _PRODUCTS:
            yield torch.mm, [torch.randn(rows, depth, **like), torch.randn(depth, columns, **like)]
        for batch, channels, side in _SMALL_IMAGES if small else _IMAGES:
            shapes = (batch, side, side, channels), (channels, 3, 3, channels)
            operands = [torch.randn(shape, **like).movedim(-1, 1) for shape in shapes]
            yield (lambda x, weight: F.conv2d(x, weight, padding=1)), operands


def _with_costs(device: Description, costs: TileCosts) -> Description:
    heuristics = dataclasses.replace(device.heuristics, tiles=costs)
    return dataclasses.replace(device, heuristics=heuristics)


def _estimates(timed: Timed, device: Description) -> list[float]:
    algorithm = choice.algorithm_of(timed.kernel, device)
    extents = {axis.name: axis.size.constant for axis in algorithm.in_coordinates().axes}
    return [algorithm.cost(tiles, extents) for tiles in timed.seconds]


def fit(timings: Sequence[Timed], device: Description) -> TileCosts:
    """Gauss-Newton on the terms' logarithms, from the device's own."""
    start = device.heuristics.tiles
    measured = np.log([each for timed in timings for each in timed.seconds.values()])

    def costs(shifts: np.ndarray) -> TileCosts:
        terms = zip(_TERMS, np.exp(shifts).tolist(), strict=True)
        return dataclasses.replace(start, **{name: getattr(start, name) * x for name, x in terms})

    def residuals(shifts: np.ndarray) -> np.ndarray:
        changed = _with_costs(device, costs(shifts))
        errors = np.log([x for timed in timings for x in _estimates(timed, changed)]) - measured
        return np.concatenate([errors - errors.mean(), _STIFFNESS * shifts])

    shifts, nudge = np.zeros(len(_TERMS)), 1e-3
    for _ in range(12):
        here = residuals(shifts)
        slopes = [(residuals(shifts + each) - here) / nudge for each in nudge * np.eye(len(shifts))]
        step = np.linalg.lstsq(np.transpose(slopes), -here, rcond=None)[0]
        tries = (shifts + share * step for share in (0, 0.1, 0.3, 1))
        shifts = min(tries, key=lambda each: np.square(residuals(each)).sum())
    return costs(shifts)


def losses(timings: Sequence[Timed], device: Description) -> list[float]:
    picked = (np.argmin(_estimates(timed, device)) for timed in timings)
    times = ([*timed.seconds.values()] for timed in timings)
    return [seconds[at] / min(seconds) - 1 for at, seconds in zip(picked, times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.tile_costs", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try it out")
    parser.add_argument("--samples", type=int, default=24, help="tiles for each shape")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of the tensors")
    flags = parser.parse_args()
    if flags.samples < 2:
        parser.error("--samples must be at least 2")
    finding = examine("vulkan", flags.device)
    device = finding.device or sys.exit(finding.problem)
    with observing(_Timer(flags.samples)) as timer:
        for function, operands in _calls(flags.small, flags.device):
            torch.compiler.reset()
            options = {"target": "vulkan"}
            torch.compile(function, backend="slang", dynamic=False, options=options)(*operands)

    present = device.description
    fitted = fit(timer.timed, present)
    print(f"{device.name}: {sum(len(each.seconds) for each in timer.timed)} tiles timed")
    print(f"{'':20} {'present':>9} {'fitted':>9}")
    for name in _TERMS:
        print(
            f"{name:20} {getattr(present.heuristics.tiles, name):9.4g} {getattr(fitted, name):9.4g}"
        )
    both = [losses(timer.timed, each) for each in (present, _with_costs(present, fitted))]
    for name, summarise in (("mean loss", statistics.mean), ("worst loss", max)):
        print(f"{name:20}", *(f"{summarise(each):9.1%}" for each in both))


if __name__ == "__main__":
    main()
