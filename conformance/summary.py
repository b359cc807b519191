"""A run's counts, and every case that did not match."""

import collections
from collections.abc import Mapping

from conformance.settings import OUTCOMES, Settings, Verdict


def render(verdicts: Mapping[str, Verdict], settings: Settings) -> str:
    counts = collections.Counter(verdict.outcome for verdict in verdicts.values())
    lines = [
        f"{verdict.outcome}: {case}: {verdict.detail}"
        for outcome in ("skipped", "excepted", "raised", "crashed", "wrong")
        for case, verdict in verdicts.items()
        if verdict.outcome == outcome
    ]
    if rivalled := {case: each for case, each in verdicts.items() if each.inductors}:
        lines += ["", "| Program | Inductor | Slang |", "|---|---|---|"]
        for case, verdict in rivalled.items():
            ours = "right" if verdict.outcome in ("kernel", "fallback") else verdict.outcome
            lines.append(f"| {case} | {verdict.inductors} | {ours} |")
    tensors = "slang" if settings.suite == "eager" else settings.device
    lines += ["", f"{settings.suite} on {settings.target}, with {tensors} tensors"]
    lines += [f"{counts[outcome]:6} {meaning}" for outcome, meaning in OUTCOMES.items()]
    compared, matched = len(verdicts) - counts["skipped"], counts["kernel"] + counts["fallback"]
    lines.append(f"{matched / max(compared, 1):.2%} of {compared} matched")
    if wanted := {case: each for case, each in verdicts.items() if each.inductor_generates}:
        lacking = [case for case, verdict in wanted.items() if not verdict.launched]
        share = 1 - len(lacking) / len(wanted)
        lines.append(
            f"A kernel for {share:.1%} of the {len(wanted)} ops for which Inductor has one"
        )
        if lacking:
            lines.append(f"None for {', '.join(lacking)}")
    return "\n".join(lines)
