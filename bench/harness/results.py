"""A run's figures, and their JSON file, which is whole and current after every step."""

import dataclasses
import importlib.metadata
import itertools
import json
import math
import os
import platform
import shlex
import statistics
import sys
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from bench.harness.settings import Figures, Settings

FORMAT_VERSION = 1
# Measured with the kernel suite, but not one of its cases.
COPY_CASE = "copy"

_LIBRARIES = ("torch", "triton", "slang-inductor", "slangpy", "transformers", "timm")


class Results:
    def __init__(self, settings: Settings, cases: list[str], method: str, path: Path) -> None:
        self.settings = settings
        self.method = method
        self.path = path
        self.device_name = _device_name(settings.device)
        self.cases: dict[str, dict[str, Figures]] = {
            case: {compiler: {} for compiler in settings.compilers} for case in cases
        }
        self.copy: Figures = {}
        self._start = time.perf_counter()
        self._header = {
            "format_version": FORMAT_VERSION,
            "command": shlex.join(["python", "-m", "bench", *sys.argv[1:]]),
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "device": self.device_name,
            "cpu_cores": os.cpu_count(),
            "versions": _versions(),
            "settings": dataclasses.asdict(settings),
            "method": method,
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        self.save()

    def update(self, case: str, compiler: str, figures: Figures) -> None:
        known = self.copy if case == COPY_CASE else self.cases[case][compiler]
        # A stage that failed its check still runs beside the other, but its time must not count.
        if "failure" not in known:
            known.update(figures)

    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start

    def all_passed(self) -> bool:
        return "failure" not in self.copy and all(
            passed(figures) for row in self.cases.values() for figures in row.values()
        )

    def copy_bandwidth(self) -> float | None:
        """Bytes read and written each second."""
        return self.copy["bytes"] / self.copy["seconds"] if passed(self.copy) else None

    def bandwidth_share(self, case: str, compiler: str) -> float | None:
        figures, bandwidth = self.cases[case][compiler], self.copy_bandwidth()
        if bandwidth is None or not passed(figures):
            return None
        return figures["bytes"] / figures["seconds"] / bandwidth

    def speed(self, case: str, compiler: str, rival: str = "inductor") -> float | None:
        """As a multiple of the rival's."""
        row = self.cases[case]
        if not (passed(row.get(compiler, {})) and passed(row.get(rival, {}))):
            return None
        return row[rival]["seconds"] / row[compiler]["seconds"]

    def summary(self) -> dict[str, Figures]:
        """Each compiler's speed against those before it, over the cases that both passed."""
        summary = {}
        for rival, compiler in itertools.combinations(self.settings.compilers, 2):
            if speeds := {
                c: speed for c in self.cases if (speed := self.speed(c, compiler, rival))
            }:
                summary[f"{compiler} against {rival}"] = {
                    "geometric_mean": statistics.geometric_mean(speeds.values()),
                    "minimum": min(speeds.values()),
                    "slowest_case": min(speeds, key=speeds.__getitem__),
                    "cases": len(speeds),
                    "first_calls": self._first_calls(speeds, compiler)
                    / self._first_calls(speeds, rival),
                }
        return summary

    def _first_calls(self, cases: Iterable[str], compiler: str) -> float:
        return sum(self.cases[case][compiler]["first_call_seconds"] for case in cases)

    def save(self) -> None:
        document = {
            **self._header,
            "elapsed_seconds": self.elapsed_seconds(),
            "all_passed": self.all_passed(),
            "speeds": self.summary(),
            "copy_bytes_per_second": self.copy_bandwidth(),
            "copy": self.copy,
            "cases": {
                case: {compiler: self._entry(case, compiler) for compiler in row}
                for case, row in self.cases.items()
            },
        }
        staged = self.path.with_name(f"{self.path.name}.partial")
        staged.write_text(json.dumps(document, allow_nan=False) + "\n")
        staged.replace(self.path)

    def _entry(self, case: str, compiler: str) -> Figures:
        entry = {
            "speed_vs_inductor": self.speed(case, compiler),
            "bandwidth_share": self.bandwidth_share(case, compiler),
            **self.cases[case][compiler],
        }
        return {name: _as_json(value) for name, value in entry.items() if value is not None}


def passed(figures: Figures) -> bool:
    return "seconds" in figures and "failure" not in figures


def _as_json(value: Any) -> Any:
    """JSON has no infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpu_info = Path("/proc/cpuinfo")
    for line in cpu_info.read_text().splitlines() if cpu_info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _versions() -> dict[str, str | None]:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for library in _LIBRARIES:
        try:
            versions[library] = importlib.metadata.version(library)
        except importlib.metadata.PackageNotFoundError:
            versions[library] = None
    return versions
