"""Exports models, and runs them from C beside the compiled Python call on `si.device()`.

Each model is exported by a process that can see no GPU, and the C runner's results are compared
with eager's on the CPU. Then, one at a time:

  run     a call, and the wait for it, with the inputs on the device. C records each call anew
  first   from the start of the C program to its end, after one result, with a warm driver cache
  load    from the end of `import torch` until `load_exported` returns, with warm caches

A length that is dynamic in the export is so for torch.compile too. A model that generates is timed
on single tokens. The weights are seeded, unless `--published`.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

import slang_inductor as si
from bench.export_models import MODELS, TOKENS, Exportable, distilgpt2

_ROUNDS = 5
_LOAD = """
import sys, time, torch
start = time.perf_counter()
import slang_inductor as si
si.load_exported(sys.argv[1])
print(time.perf_counter() - start)
"""
_FAMILIES = "best", "portable"
# Of a process that runs one model from Python.
_models: dict[str, Callable[..., Any]] = {}
_arguments: list[torch.Tensor] = []


def _write(file: Path, tensor: torch.Tensor) -> Path:
    file.write_bytes(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return file


@torch.no_grad()
def prepare(case: Exportable, place: Path, families: Any = None) -> list[list[str]]:
    """Exports to `place`/model. Returns the runner's arguments for each call, and keeps eager's."""
    place.mkdir(exist_ok=True)
    si.export(
        case.model, case.calls[0], place / "model", case.dynamic_shapes, {"families": families}
    )
    calls, runs, expected = [*case.calls], list[list[str]](), {}
    for at, call in enumerate(calls):
        results = pytree.tree_leaves(case.model(*call))
        inputs = [_write(place / f"in{at}-{n}.bin", each) for n, each in enumerate(call)]
        if case.generates:
            calls += [(results[0],)] if at < TOKENS - 1 else []
            inputs = [place / f"out{at - 1}-0.bin"] if at else inputs
        outputs = {place / f"out{at}-{n}.bin": each for n, each in enumerate(results)}
        sizes = ["--sizes", call[0].size(1)] if case.dynamic_shapes else []
        runs.append([*map(str, [*sizes, *inputs, *outputs])])
        expected |= {file.name: each for file, each in outputs.items()}
    torch.save(expected, place / "expected.pt")
    return runs


def worst_error(place: Path) -> float:
    """The largest difference from eager's, over that result's largest magnitude."""
    errors = []
    for name, wanted in torch.load(place / "expected.pt").items():
        got = torch.frombuffer(bytearray((place / name).read_bytes()), dtype=wanted.dtype)
        errors.append((got.double() - wanted.flatten()).abs().max() / wanted.abs().max())
    return float(torch.stack(errors).max())


def _output(*command: Any, **variables: str) -> str:
    return subprocess.check_output([*map(str, command)], env=os.environ | variables, text=True)


def _export(name: str, flags: argparse.Namespace, place: Path) -> tuple[list[list[str]], float]:
    os.environ.update(VK_DRIVER_FILES="/no/driver.json", CUDA_VISIBLE_DEVICES="")
    torch.manual_seed(0)
    case, start = MODELS[name](flags.published), time.perf_counter()
    return prepare(case, place, flags.families), time.perf_counter() - start


@torch.no_grad()
def _compile(name: str, published: bool) -> None:
    device = si.device()
    case = distilgpt2(published, device) if name == "distilgpt2" else MODELS[name](published)
    _arguments[:] = [
        (x[:, :1] if case.generates else x).contiguous().to(device) for x in case.calls[0]
    ]
    for each in _arguments if case.dynamic_shapes and not case.generates else ():
        torch._dynamo.mark_dynamic(each, 1)
    model = torch.compile(case.model.to(device), backend="slang", fullgraph=True)
    _models["torch.compile"] = model
    model(*_arguments)


def _load(folder: Path) -> None:
    _models["load_exported"] = model = si.load_exported(folder)
    model(*_arguments)
    torch.slang.synchronize()


@torch.no_grad()
def _milliseconds(which: str, count: int) -> float:
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(count):
            _models[which](*_arguments)
            torch.slang.synchronize()
        rounds.append((time.perf_counter() - start) / count * 1e3)
    return statistics.median(rounds)


class _Trial:
    """Making one does all that is not timed, which several can do at once."""

    def __init__(self, name: str, flags: argparse.Namespace, place: Path) -> None:
        spawn, self._name, self._place = multiprocessing.get_context("spawn"), name, place
        self._python, folder = ProcessPoolExecutor(1, spawn), place / "model"
        compiled = self._python.submit(_compile, name, flags.published)
        with ProcessPoolExecutor(1, spawn) as exporter:
            self._runs, seconds = exporter.submit(_export, name, flags, place).result()
        loaded = self._python.submit(_load, folder)
        _output("cc", *folder.glob("*.c"), "-lvulkan", "-lm", "-o", place / "run")
        sizes = [each.stat().st_size for each in (folder / "kernels").iterdir()]
        print(
            f"{name}: exported in {seconds:.0f} s, with {len(sizes)} kernels of "
            f"{sum(sizes) / 1e6:.1f} MB. The runner has {(place / 'run').stat().st_size:,} bytes"
        )
        with ThreadPoolExecutor() as pool:
            self._titles = dict(zip(_FAMILIES, pool.map(self._from_c, _FAMILIES), strict=True))
        for family, listing in self._titles.items():
            self._from_c(family, *(word for run in self._runs for word in run))
            print(f"{name}: {listing.splitlines()[0]} err by {worst_error(place):.1e}")
        for each in (compiled, loaded):
            each.result()

    def _from_c(self, family: str, *arguments: Any) -> str:
        """Processes that run at once must not share the driver's cache."""
        flags = ["--family", family] if family != "best" else []
        (cache := self._place / f"{family}-cache").mkdir(exist_ok=True)
        command = self._place / "run", self._place / "model", *flags, *arguments
        return _output(*command, XDG_CACHE_HOME=str(cache))

    def time_c(self, family: str, count: int) -> None:
        timed = self._runs[1 if self._name == "distilgpt2" else 0]
        lines = self._from_c(family, *["--time", count, *timed] * _ROUNDS).splitlines()
        run = statistics.median(float(each.split()[0]) for each in lines)
        start = time.perf_counter()
        self._from_c(family, *self._runs[0])
        first, title = time.perf_counter() - start, self._titles[family].split()[0]
        print(f"{self._name}: C, {title}: run {run:.3f} ms, first {first:.2f} s")

    def time_python(self, count: int) -> None:
        for which in ("torch.compile", "load_exported"):
            run = self._python.submit(_milliseconds, which, count).result()
            print(f"{self._name}: {which}: run {run:.3f} ms")

    def time_loading(self) -> None:
        seconds = float(_output(sys.executable, "-c", _LOAD, self._place / "model"))
        print(f"{self._name}: load {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.export", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=[*MODELS], help=", ".join(MODELS))
    parser.add_argument("--published", action="store_true", help="download the weights")
    parser.add_argument("--families", nargs="+", help="to export, with portable; default: all")
    parser.add_argument("--count", type=int, default=40, help=f"runs in each of {_ROUNDS} rounds")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        with ThreadPoolExecutor() as pool:
            made = [pool.submit(_Trial, name, flags, Path(root, name)) for name in flags.models]
        trials = [each.result() for each in made if not each.exception()]
        for trial in trials:
            trial.time_c("best", flags.count)
            trial.time_python(flags.count)
        for trial in trials:
            trial.time_loading()
            trial.time_c("portable", flags.count)
        for each in made:
            each.result()


if __name__ == "__main__":
    main()
