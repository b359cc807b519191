"""Compares eager, Inductor and Slang in one run, and checks results before it times them.

suites:
  kernels    GPU time of memory-bound fused kernels, and their share of the copy bandwidth
  models     step time, first-call time and peak memory of five models, in inference and training
  optimizer  time of a compiled AdamW step over GPT-2's parameters
  host       host time per call, for graphs of 1 and 100 kernels on tiny tensors

Worker processes compile and check in parallel, each with empty caches. Then they are timed one at
a time. A case that fails or crashes is marked in the table, and makes the exit status 1. Each
suite's module describes its method.
"""

import argparse
import importlib
import os
import re
import signal
import sys
from pathlib import Path
from typing import cast

import torch

from bench.harness import runner, table
from bench.harness.results import Results
from bench.harness.settings import COMPILERS, Settings, Suite

_TIMEOUT_SECONDS = {"kernels": 90, "models": 360, "optimizer": 360, "host": 120}
# GPU time leaves out launch gaps anyway, and CUDA graphs would add a copy of every input to it.
_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", choices=list(_TIMEOUT_SECONDS))
    add("--filter", default="", metavar="REGEX", help="run the cases whose name it is found in")
    add("--list", action="store_true", help="print the selected cases and stop")
    add("--compilers", default=",".join(COMPILERS[:3]), help="default: %(default)s; also: vulkan")
    add("--resident-weights", action="store_true", help="for vulkan")
    add("--device", choices=["cuda", "cpu"], help="of the tensors; default: cuda if there is one")
    add(
        "--mode",
        choices=["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"],
        default="default",
        help="for both compilers; the kernel suite drops a mode's CUDA graphs",
    )
    add("--small", action=argparse.BooleanOptionalAction, help="sizes; default: small on the CPU")
    add("--jobs", type=int, metavar="N", help="compilations at once; default: cores less two")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"for one step of one case; default: {_TIMEOUT_SECONDS}, times 5 when autotuning",
    )
    add("--json", type=Path, metavar="PATH", help="default: build/bench/SUITE.json")
    return parser


def _settings(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Settings:
    compilers = arguments.compilers.split(",")
    if unknown := set(compilers) - set(COMPILERS):
        parser.error(f"unknown compilers {sorted(unknown)}: choose from {', '.join(COMPILERS)}")
    try:
        re.compile(arguments.filter)
    except re.error as error:
        parser.error(f"--filter is not a regular expression: {error}")

    has_cuda = torch.cuda.is_available()
    device = arguments.device or ("cuda" if has_cuda else "cpu")
    if device == "cuda" and not has_cuda:
        parser.error("torch finds no CUDA device: use --device cpu")

    jobs = max(1, (os.cpu_count() or 1) - 2) if arguments.jobs is None else arguments.jobs
    if jobs < 1 or (arguments.timeout is not None and arguments.timeout <= 0):
        parser.error("--jobs and --timeout must be positive")
    mode = arguments.mode
    if arguments.suite == "kernels":
        mode = _WITHOUT_CUDA_GRAPHS.get(mode, mode)
    # A pool of compile processes pays only where one graph has many kernels.
    compile_threads = {"models": 4 if jobs > 1 else None, "optimizer": None}.get(arguments.suite, 1)
    timeout = _TIMEOUT_SECONDS[arguments.suite] * (5 if "autotune" in mode else 1)
    return Settings(
        suite=arguments.suite,
        filter=arguments.filter,
        compilers=tuple(compiler for compiler in COMPILERS if compiler in compilers),
        resident_weights=arguments.resident_weights,
        device=device,
        mode=mode,
        small=device == "cpu" if arguments.small is None else arguments.small,
        jobs=jobs,
        timeout_seconds=arguments.timeout or timeout,
        inductor_compile_threads=compile_threads,
    )


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    settings = _settings(parser, arguments)
    suite = cast(Suite, importlib.import_module(f"bench.suites.{settings.suite}"))
    cases = suite.cases(settings)
    if not cases:
        parser.error(f"no case matches {settings.filter!r}: see --list")
    if arguments.list:
        print("\n".join(cases))
        return 0

    path = arguments.json or Path("build", "bench", f"{settings.suite}.json")
    results = Results(settings, cases, suite.method(settings), path)
    # A run that is cut short still prints what it has.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        runner.run(suite.tasks(settings), suite.PROCESS_PER_TASK, settings, results)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    results.save()
    print(table.render(results), flush=True)
    return 0 if results.all_passed() else 1


if __name__ == "__main__":
    sys.exit(main())
