"""The log of verdicts, one JSON object on each line, and the worker that fills it."""

import contextlib
import dataclasses
import faulthandler
import gc
import json
import logging
import warnings
from pathlib import Path

from conformance.settings import Settings, Verdict

# Compiled graphs pile up in a process, so it makes way for another.
_CASES_FOR_A_PROCESS = 400


def read(log: Path) -> dict[str, Verdict]:
    """A later line replaces an earlier one. One that a crash cut short is passed over."""
    verdicts = {}
    for line in log.read_text().splitlines() if log.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):
            fields = json.loads(line)
            case = fields.pop("case")
            verdicts[case] = Verdict(**fields)
    return verdicts


def pending(log: Path, cases: list[str]) -> list[str]:
    done = read(log)
    return [case for case in cases if case not in done or done[case].outcome == "interrupted"]


def _append(log: Path, case: str, verdict: Verdict) -> None:
    with log.open("a") as file:
        file.write("\n" + json.dumps({"case": case, **dataclasses.asdict(verdict)}))


def work(settings: Settings, cases: list[str]) -> None:
    if settings.schedules_of is None:
        return _judge_each(settings, cases)
    from conformance.borrowing import schedules_of
    from slang_inductor.commands.doctor import examine
    from slang_inductor.description import Description
    from slang_inductor.program import saving

    other = saving.loads(settings.schedules_of.read_text(), Description)
    with schedules_of(other, examine(settings.target, settings.device).device):
        return _judge_each(settings, cases)


def _judge_each(settings: Settings, cases: list[str]) -> None:
    import torch

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    judge = settings.module.judge
    for case in cases[:_CASES_FOR_A_PROCESS]:
        _append(settings.log, case, Verdict("crashed"))
        faulthandler.dump_traceback_later(settings.timeout_seconds, exit=True)
        try:
            _append(settings.log, case, judge(case, settings))
        except KeyboardInterrupt:
            _append(settings.log, case, Verdict("interrupted"))
            raise
        # Inductor keeps every module, and each full collection would walk them all again.
        gc.collect()
        gc.freeze()
        if settings.device == "cuda":
            torch.cuda.synchronize()  # After a device-side assertion, this ends the process.
