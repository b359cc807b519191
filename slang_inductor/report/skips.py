"""Finds why Dynamo left a whole function to eager. Such a function ends no graph to say so."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.utils import counters

from slang_inductor.graph_breaks import in_one_line
from slang_inductor.report.summary import Report

# Dynamo calls torch's own modules from a function of its own, which it does not trace again.
_by_module = weakref.WeakKeyDictionary[torch.nn.Module, list[str]]()


def _reasons() -> Counter[str]:
    return counters["graph_break"] + counters["unimplemented"]


def _functions_given_up() -> int:
    return int(counters["frames"]["total"] - counters["frames"]["ok"])


def _forget_skips() -> None:
    """Dynamo gives a reason only when it traces. Nothing that it compiled is lost."""
    for reference in [*input_codes.seen]:
        if (code := reference()) is not None and not _debug_get_cache_entry_list(code):
            reset_code(code)


@contextlib.contextmanager
def explained(fn: Any, report: Report) -> Iterator[None]:
    """Surrounds a call of `fn`, and adds the reasons to the report's graph breaks."""
    _forget_skips()
    earlier, given_up = _reasons(), _functions_given_up()
    yield
    if report.graphs and _functions_given_up() == given_up:
        return
    reasons = [*dict.fromkeys(map(in_one_line, _reasons() - earlier))]
    if isinstance(fn, torch.nn.Module) and not report.graphs:
        reasons = _by_module[fn] = reasons or _by_module.get(fn, [])
    report.graph_breaks += [reason for reason in reasons if reason not in report.graph_breaks]
