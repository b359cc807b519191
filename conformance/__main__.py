"""Compares the backend with eager on one target.

suites:
  ops        the OpInfo database in the installed torch: each op in each of six dtypes is a case
  eager      the same uncompiled on the slang device, with in-place and `out=` forms, and bad input
  faults     programs that Inductor has been seen to get wrong, on both backends
  fuzz       drawn programs, each of which is a case; one that fails is shrunk
  functions  drawn Slang functions, whose gradients are compared with finite differences
  kernels    the benchmarks' kernel suite, untimed, for a run under compute-sanitizer
  drivers    the benchmarks' kernels, only built, for AMD and Intel; it has a --help of its own

Verdicts are appended to the log as they come, and a run skips the cases that are in it. A case that
takes its process down counts as crashed. The exit status is 1 if a case is wrong or crashed, or if
anything but an OpInfo case raised.
"""

import argparse
import multiprocessing
import random
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conformance import journal, summary
from conformance.drivers import command as drivers
from conformance.settings import FAMILIES, Settings


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m conformance",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", choices=["ops", "eager", "faults", "fuzz", "functions", "kernels"])
    add("--target", choices=["cpu", "vulkan", "d3d12", "cuda"], default="cpu")
    add("--device", choices=["cpu", "cuda"], help="of the tensors; default: cuda on cuda, else cpu")
    add("--samples", type=int, default=3, help="for each op and dtype; default: %(default)s")
    add(
        "--families",
        nargs="*",
        choices=FAMILIES,
        help="make a case of every sample of these families of ops; with no name, of all six",
    )
    add(
        "--dynamic",
        action="store_true",
        help="give the samples other strides, and in the ops suite compile for symbolic sizes",
    )
    add("--programs", type=int, default=2000, help="default: %(default)s")
    add(
        "--uncorrected",
        action="store_true",
        help="fuzz with Inductor's own passes, to see that the fuzzer finds their faults",
    )
    add(
        "--schedules-of",
        type=Path,
        metavar="FILE",
        help="run on vulkan what a saved description, as in tests/data/devices, would choose",
    )
    add("--filter", default="", metavar="REGEX", help="run the cases whose name it is found in")
    add("--slice", type=int, metavar="N", help="run only so many cases, drawn by the seed")
    add("--seed", type=int, default=0)
    add("--shard", default="1/1", metavar="I/N", help="run the Ith of N parts; logs concatenate")
    add("--jobs", type=int, default=1, help="processes")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for one case")
    add("--log", type=Path, help="default: build/conformance/SUITE-TARGET-DEVICE.jsonl")
    return parser


def _supervise(settings: Settings, cases: list[str], stop: threading.Event) -> None:
    while not stop.is_set() and (pending := journal.pending(settings.log, cases)):
        worker = multiprocessing.get_context("spawn").Process(
            target=journal.work, args=(settings, pending), daemon=True
        )
        worker.start()
        worker.join()
        if journal.pending(settings.log, cases) == pending:
            sys.exit("A worker stopped before its first case.")


def main() -> int:
    if sys.argv[1:2] == ["drivers"]:
        return drivers.main(sys.argv[2:])
    parser = _parser()
    flags = parser.parse_args()
    shard = re.fullmatch(r"([1-9]\d*)/(\d+)", flags.shard)
    if not shard or int(shard[1]) > int(shard[2]):
        parser.error("--shard is I/N, with I from 1 to N")
    if min(flags.jobs, flags.samples, flags.programs) < 1:
        parser.error("--jobs, --samples and --programs must be positive")
    if flags.families is not None and flags.suite != "ops":
        parser.error("--families is for the ops suite")
    if flags.dynamic and flags.suite not in ("ops", "eager"):
        parser.error("--dynamic is for the ops and eager suites")
    if flags.uncorrected and flags.suite != "fuzz":
        parser.error("--uncorrected is for the fuzz suite")
    if flags.schedules_of and not (flags.target == "vulkan" and flags.schedules_of.is_file()):
        parser.error("--schedules-of takes a file, and needs --target vulkan")
    try:
        selects = re.compile(flags.filter).search
    except re.error as error:
        parser.error(f"--filter is not a regular expression: {error}")
    if flags.suite == "eager":
        flags.target, flags.device = "d3d12" if flags.target == "d3d12" else "vulkan", "cpu"
    device = flags.device or ("cuda" if flags.target == "cuda" else "cpu")
    suite = f"{flags.suite}-uncorrected" if flags.uncorrected else flags.suite
    suite += "-dynamic" if flags.dynamic else ""
    suite += f"-as-{flags.schedules_of.stem}" if flags.schedules_of else ""
    log = flags.log or Path("build", "conformance", f"{suite}-{flags.target}-{device}.jsonl")
    settings = Settings(
        flags.suite,
        flags.target,
        device,
        flags.samples,
        flags.programs,
        flags.seed,
        flags.timeout,
        log,
        families=() if flags.families is None else tuple(flags.families or FAMILIES),
        dynamic=flags.dynamic,
        uncorrected=flags.uncorrected,
        schedules_of=flags.schedules_of,
    )

    from slang_inductor.commands.doctor import examine

    if problem := examine(flags.target, device).problem:
        parser.error(problem)
    cases = [*filter(selects, settings.module.cases(settings))]
    if not cases:
        parser.error(f"no case matches {flags.filter!r}")
    # Shuffled, so that any part, and a run that is cut short, is a fair sample.
    random.Random(flags.seed).shuffle(cases)
    cases = cases[: flags.slice][int(shard[1]) - 1 :: int(shard[2])]
    log.parent.mkdir(parents=True, exist_ok=True)
    stop = threading.Event()
    with ThreadPoolExecutor(flags.jobs) as pool:
        shares = (cases[at :: flags.jobs] for at in range(flags.jobs))
        try:
            [*pool.map(lambda share: _supervise(settings, share, stop), shares)]
        finally:
            stop.set()

    verdicts = journal.read(log)
    chosen = {case: verdicts[case] for case in sorted(cases)}
    print(summary.render(chosen, settings))
    faults = (
        {"wrong", "crashed"} if flags.suite in ("ops", "eager") else {"wrong", "crashed", "raised"}
    )
    return int(any(verdict.outcome in faults for verdict in chosen.values()))


if __name__ == "__main__":
    sys.exit(main())
