"""Exports models, and runs them from C beside the compiled Python call on `si.device()`.

Each model is exported by a process that can see no GPU, and the C runner's results are compared
with eager's on the CPU. Then, one at a time:

  run     a call, and the wait for it, with the inputs on the device. C records each call anew
  first   from the start of the C program to its end, after one result, with a warm driver cache
  load    from the end of `import torch` until `load_exported` returns, with warm caches

A model that generates is timed on single tokens. The weights are seeded, unless `--published`.
"""

import argparse
import multiprocessing
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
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
_calls: dict[str, Callable[[], Any]] = {}


def _write(file: Path, tensor: torch.Tensor) -> Path:
    file.write_bytes(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return file


@torch.no_grad()
def prepare(case: Exportable, place: Path) -> list[list[str]]:
    """Exports to `place`/model. Returns the runner's arguments for each call, and keeps eager's."""
    place.mkdir(exist_ok=True)
    si.export(case.model, case.calls[0], place / "model", case.dynamic_shapes)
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


def _output(*command: Any) -> str:
    return subprocess.run(
        [*map(str, command)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def _export(name: str, published: bool, place: Path) -> tuple[list[list[str]], float]:
    os.environ.update(VK_DRIVER_FILES="/no/driver.json", CUDA_VISIBLE_DEVICES="")
    torch.manual_seed(0)
    case, start = MODELS[name](published), time.perf_counter()
    return prepare(case, place), time.perf_counter() - start


@torch.no_grad()
def _compile(name: str, published: bool) -> None:
    device = si.device()
    case = distilgpt2(published, device) if name == "distilgpt2" else MODELS[name](published)
    args = [(x[:, :1] if case.generates else x).contiguous().to(device) for x in case.calls[0]]
    model = torch.compile(case.model.to(device), backend="slang", dynamic=False, fullgraph=True)
    _calls["compiled"] = lambda: model(*args)
    _calls["arguments"] = lambda: args
    model(*args)


@torch.no_grad()
def _milliseconds(folder: Path | None, count: int) -> float:
    call = _calls["compiled"]
    if folder:
        loaded, args = si.load_exported(folder), _calls["arguments"]()
        call = lambda: loaded(*args)  # noqa: E731
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(count):
            call()
            torch.slang.synchronize()
        rounds.append((time.perf_counter() - start) / count * 1e3)
    return statistics.median(rounds)


def _measure(name: str, place: Path, runs: list[list[str]], python: Any, count: int) -> None:
    folder, runner = place / "model", place.parent / "run"
    timed = runs[1] if name == "distilgpt2" else runs[0]
    for flags in ([], ["--family", "portable"]):
        _output(runner, folder, *flags, *(word for run in runs for word in run))
        error = worst_error(place)
        family = _output(runner, folder, *flags).partition("\n")[0]
        lines = _output(runner, folder, *flags, *["--time", count, *timed] * _ROUNDS).splitlines()
        run = statistics.median(float(each.split()[0]) for each in lines)
        start = time.perf_counter()
        _output(runner, folder, *flags, *runs[0])
        first = time.perf_counter() - start
        print(f"  C, {family}: error {error:.1e}, run {run:.3f} ms, first {first:.2f} s")
    print(f"  torch.compile: run {python.submit(_milliseconds, None, count).result():.3f} ms")
    loaded = python.submit(_milliseconds, folder, count).result()
    load = float(_output(sys.executable, "-c", _LOAD, folder))
    print(f"  load_exported: run {loaded:.3f} ms, load {load:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.export", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=[*MODELS], help=", ".join(MODELS))
    parser.add_argument("--published", action="store_true", help="download the weights")
    parser.add_argument("--count", type=int, default=40, help=f"runs in each of {_ROUNDS} rounds")
    parser.add_argument("--folder", type=Path, help="keep the exports there")
    flags = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as temporary:
        root, exports, pythons = flags.folder or Path(temporary), {}, {}
        root.mkdir(exist_ok=True)
        for name in flags.models:
            exports[name] = ProcessPoolExecutor(1, spawn).submit(
                _export, name, flags.published, root / name
            )
            pythons[name] = ProcessPoolExecutor(1, spawn)
        compiles = [each.submit(_compile, name, flags.published) for name, each in pythons.items()]
        for each in (*exports.values(), *compiles):
            each.exception()
        sources = sorted((root / flags.models[0] / "model").glob("*.c"))
        compiler = shlex.split(os.environ.get("CC", "cc"))
        _output(*compiler, *sources, "-lvulkan", "-lm", "-o", root / "run")
        print(f"The runner has {(root / 'run').stat().st_size:,} bytes.")
        for name, future in exports.items():
            runs, seconds = future.result()
            kernels = [*(root / name / "model/kernels").iterdir()]
            size = sum(each.stat().st_size for each in kernels) / 1e6
            print(f"{name}: {len(kernels)} kernels of {size:.1f} MB, exported in {seconds:.0f} s")
            _measure(name, root / name, runs, pythons[name], flags.count)


if __name__ == "__main__":
    main()
