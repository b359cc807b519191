"""Builds the benchmarks' kernels with AMD's and Intel's own compilers. Nothing runs.

The cases are the probes, and the kernel suite and the five models in float32, float16 and bfloat16.
A run skips what its folder has as built. The exit status is 1 if a build crashed or took over 5 s,
if a product or attention spills, or if more than 5% of a GPU's shaders do.
"""

import argparse
import gc
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conformance.drivers import gpus, log, table

_ROOT = Path(__file__).parents[2]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m conformance drivers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--gpus", nargs="+", choices=gpus.GPUS, default=[*gpus.GPUS])
    add("--filter", default="", metavar="REGEX", help="run the cases whose name it is found in")
    add("--jobs", type=int, default=1, help="how many GPUs' compilers run at once")
    add("--folder", type=Path, default=Path("build/conformance/drivers"), help="for the results")
    return parser


def build(gpu: str, cases: Sequence[str], folder: Path) -> log.Results:
    """Takes the cases to be lowered. After a crash, a new process goes on with the next."""
    file = folder.resolve() / f"{gpu}.jsonl"
    results = log.read(file)
    pending = [case for case in cases if results.get(case) is None]
    while pending:
        done = subprocess.run(
            [sys.executable, "-m", "conformance.drivers.builder", file, *pending],
            env={**os.environ, **gpus.environment(gpu)},
            cwd=_ROOT,
            stderr=subprocess.PIPE,  # The shims remark on each request that they do not know.
            text=True,
        )
        if not file.with_suffix(".json").exists():
            sys.exit(f"The driver for {gpu} did not start.\n{done.stderr}")
        results = log.read(file)
        pending = [case for case in pending if results.get(case) is None]
        if pending:
            print(f"{gpu}, {pending.pop(0)}:\n{done.stderr[-2000:]}", file=sys.stderr)
    return {case: results.get(case) for case in cases}


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    flags = parser.parse_args(arguments)
    if problem := gpus.problem():
        parser.error(problem)
    if flags.jobs < 1:
        parser.error("--jobs must be positive")
    try:
        selects = re.compile(flags.filter).search
    except re.error as error:
        parser.error(f"--filter is not a regular expression: {error}")

    from conformance.drivers import corpus

    if not (cases := [*filter(selects, [log.PROBES, *corpus.cases()])]):
        parser.error(f"no case matches {flags.filter!r}")
    flags.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for case in (each for each in cases if each != log.PROBES):
        try:
            corpus.lower(flags.folder, case)
        except ModuleNotFoundError as error:
            parser.error(f"{case} needs {error.name}. Install the `models` extra, or use --filter.")
        gc.freeze()  # Inductor keeps every module, and each collection would walk them all.
    with ThreadPoolExecutor(flags.jobs) as pool:
        results = pool.map(lambda gpu: build(gpu, cases, flags.folder), flags.gpus)
        by_gpu = dict(zip(flags.gpus, results, strict=True))
    faults = [f"{gpu}: {each}" for gpu in by_gpu for each in table.faults(by_gpu[gpu])]
    print(table.render(by_gpu), *faults, sep="\n")
    return int(bool(faults))
