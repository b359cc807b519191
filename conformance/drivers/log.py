"""The files of a run. A GPU's results have one case on each line, once it has been built."""

import contextlib
import json
import re
from pathlib import Path
from typing import NamedTuple

PROBES = "probes"
"""The case that builds the kernels which test a new device."""


class Built(NamedTuple):
    """One shader."""

    digest: str
    name: str
    schedule: str
    tiled: bool
    """Whether it is a product or attention."""
    gave_way: bool
    spills: int
    seconds: float
    """Of the processor's time, in the driver."""


Results = dict[str, list[Built] | None]
"""For each case. None stands for one that took its process down, or raised."""


def programs_file(folder: Path, case: str) -> Path:
    return folder / "programs" / (re.sub(r"\W", "-", case) + ".jsonl")


def append(file: Path, case: str, shaders: list[Built]) -> None:
    with file.open("a") as opened:
        opened.write("\n" + json.dumps({"case": case, "shaders": shaders}))


def read(file: Path) -> Results:
    results: Results = {}
    for line in file.read_text().splitlines() if file.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):
            case, shaders = json.loads(line).values()
            results[case] = [Built(*each) for each in shaders]
    return results
