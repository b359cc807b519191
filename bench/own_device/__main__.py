"""Chat, training and eager ops on the slang device, beside llama.cpp and Inductor on CUDA.

Each trial has a process of its own, since the device breaks CUDA's backward in its process. They
compile side by side, and are then timed one at a time. Times are medians of wall time.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import re
import sys

from bench.own_device.trials import TRIALS, run


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.own_device", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a pattern for the trials' names")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the script")
    flags = parser.parse_args()
    if not (names := [name for name in TRIALS if re.search(flags.filter, name)]):
        parser.error(f"no trial matches {flags.filter!r}; there are: {'; '.join(TRIALS)}")
    context = multiprocessing.get_context("spawn")
    shared = flags.small, context.Barrier(len(names)), context.Lock()
    workers = [context.Process(target=run, args=(name, *shared)) for name in names]
    for worker in workers:
        worker.start()
    while running := [each.sentinel for each in workers if each.is_alive()]:
        multiprocessing.connection.wait(running)
        if any((each.exitcode or 0) < 0 for each in workers):
            shared[1].abort()  # One has crashed, and the others would wait for it.
    return int(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    sys.exit(main())
