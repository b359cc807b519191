"""Compares two runs of one suite: `python -m bench.compare before.json after.json`.

Only speeds over Inductor's in the same run are compared, so the two may be from different days. The
exit status is 1 if one got worse by more than the noise, or if a case no longer passes. A case's
noise is the root of the summed squares of its four timings' spreads, and at least --floor.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from bench.harness.results import FORMAT_VERSION
from bench.harness.settings import OURS

_SAME_SETTINGS = ("suite", "device", "mode", "small")


def regressions(before: dict[str, Any], after: dict[str, Any], floor: float) -> list[str]:
    found, compared = [], 0
    for case in (case for case in before["cases"] if case in after["cases"]):
        rows = before["cases"][case], after["cases"][case]
        for compiler in (name for name in OURS if all(name in row for row in rows)):
            old, new = (row[compiler].get("speed_vs_inductor") for row in rows)
            if old is None:
                continue
            compared += 1
            if new is None:
                found.append(f"{case}, {compiler}: {rows[1][compiler].get('failure', 'no ratio')}")
                continue
            spreads = (
                row[name].get("spread", 0) for row in rows for name in (compiler, "inductor")
            )
            noise = max(math.hypot(*spreads), floor)
            if new * (1 + noise) < old:
                found.append(
                    f"{case}, {compiler}: {old:.2f} to {new:.2f}, with noise of {noise:.0%}"
                )
    if not compared:
        raise ValueError("no case has a speed over Inductor's in both")
    return found


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.compare", description=__doc__)
    parser.add_argument("runs", type=Path, nargs=2, metavar="JSON")
    parser.add_argument("--floor", type=float, default=0.03, help="default: %(default)s")
    flags = parser.parse_args()
    try:
        before, after = (json.loads(path.read_bytes()) for path in flags.runs)
        if {before["format_version"], after["format_version"]} != {FORMAT_VERSION}:
            raise ValueError(f"their format is not {FORMAT_VERSION}")
        for name in _SAME_SETTINGS:
            if before["settings"][name] != after["settings"][name]:
                raise ValueError(f"they differ in {name}")
        found = regressions(before, after, flags.floor)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot compare these runs of `python -m bench`: {error!r}")
    print("\n".join(found) or "No ratio to Inductor got worse by more than the noise.")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
