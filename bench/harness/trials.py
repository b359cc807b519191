"""Runs trials, each in a process of its own. They compile side by side, and are timed in turn.

A trial is a generator. It yields once when it is warm, and then its figures.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from bench.harness.device import release_memory

Trial = Iterator[dict[str, Any] | None]
Maker = Callable[..., Trial]


def run(name: str, make: Maker, small: bool, all_warm: Any, turn: Any) -> None:
    trial = make(small=small)
    try:
        next(trial)
        release_memory()
    except Exception:
        sys.exit(f"{name} failed:\n{traceback.format_exc()}")
    finally:
        all_warm.wait()
    with turn:
        figures = next(trial)
        shown = (
            f"{n}: {v:.4g}" if isinstance(v, float) else f"{n}: {v}" for n, v in figures.items()
        )
        print(name, *shown, sep="\n    ", flush=True)


def main(module: str, description: str | None, trials: Mapping[str, Maker]) -> int:
    parser = argparse.ArgumentParser(f"python -m {module}", description=description)
    parser.add_argument("filter", nargs="?", default="", help="a pattern for the trials' names")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the script")
    flags = parser.parse_args()
    if not (names := [name for name in trials if re.search(flags.filter, name)]):
        parser.error(f"no trial matches {flags.filter!r}; there are: {'; '.join(trials)}")
    context = multiprocessing.get_context("spawn")
    shared = flags.small, context.Barrier(len(names)), context.Lock()
    workers = [context.Process(target=run, args=(name, trials[name], *shared)) for name in names]
    for worker in workers:
        worker.start()
    while running := [each.sentinel for each in workers if each.is_alive()]:
        multiprocessing.connection.wait(running)
        if any((each.exitcode or 0) < 0 for each in workers):
            shared[1].abort()  # One has crashed, and the others would wait for it.
    return int(any(worker.exitcode for worker in workers))
