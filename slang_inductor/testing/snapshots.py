"""The text of a snapshot, and its comparison with the stored one."""

import collections
import difflib
import re
from pathlib import Path

from slang_inductor.graph_breaks import for_a_snapshot
from slang_inductor.report.model import GraphReport
from slang_inductor.report.summary import Report

# Format 1 named a kernel by Inductor's list of its origins. Format 2 has only the ops that it runs.
FORMAT_VERSION = 2
_HEAD = "slang-inductor snapshot, format {}"
_LONGEST_DIFF = 40  # lines
_CURE = "If that is intended, run pytest with --slang-update."


def _graph(graph: GraphReport, version: int) -> list[str]:
    """Nothing here may depend on a schedule, which timing can change."""
    kernels = collections.Counter[tuple[str, str]]()
    for kernel in graph.kernels:
        ops = kernel._lineage if version == 1 else kernel.ops
        kernels[kernel.target, ", ".join(ops) or "copy"] += kernel.calls
    fallbacks = collections.Counter(each.op for each in graph.fallbacks)
    lines = [f"{calls} x kernel on {target}: {ops}" for (target, ops), calls in kernels.items()]
    lines += [f"{calls} x fallback: {op}" for op, calls in fallbacks.items()]
    lines += [
        f"region: {each.kernels} kernels, {each.bytes_to_device} bytes in, "
        f"{each.bytes_from_device} bytes out"
        for each in graph.regions
    ]
    return [*lines, f"planned memory: {graph.planned_bytes} bytes"] if graph.regions else lines


def describe(report: Report, version: int = FORMAT_VERSION) -> list[str]:
    lines = [_HEAD.format(version)]
    lines += [f"graph break: {for_a_snapshot(why)}" for why in report.graph_breaks]
    for graph in report.graphs:
        lines += [f"{graph.kind} graph", *(f"  {line}" for line in _graph(graph, version))]
    return lines


def compare(path: Path, report: Report, update: bool) -> str | None:
    """Returns what is wrong, if anything is."""
    stored = path.read_text("utf-8-sig", "replace").splitlines() if path.exists() else None
    head = re.fullmatch(_HEAD.format(r"(\d+)"), stored[0]) if stored else None
    if head and int(head[1]) > FORMAT_VERSION:
        return f"{path} has format {head[1]}, from a later release. Upgrade slang-inductor."
    lines = describe(report, 1 if head and int(head[1]) == 1 else FORMAT_VERSION)
    if stored == lines:
        return None
    if update:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(describe(report)) + "\n", "utf-8")
        return None
    if stored is None:
        return f"There is no snapshot at {path}. Run pytest with --slang-update, and commit it."
    diff = [*difflib.unified_diff(stored, lines, "stored", "compiled", n=1, lineterm="")]
    if len(diff) > _LONGEST_DIFF:
        diff[_LONGEST_DIFF:] = [f"... and {len(diff) - _LONGEST_DIFF} more lines"]
    return "\n".join([f"The compiled graph differs from {path}.", *diff, _CURE])
