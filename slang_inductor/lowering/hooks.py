"""Lets Inductor reach this backend. Each hook defers to the original unless we are compiling.

Inductor has no way to pick a backend for one compile. Swapping its tables around ours would let
a lazily compiled backward, or another thread, see the wrong ones.
"""

import functools
from typing import Any

from torch._inductor import scheduler
from torch._inductor.codegen import common
from torch._inductor.graph import GraphLowering

from slang_inductor.lowering import context, overrides
from slang_inductor.lowering.scheduling import SlangScheduling


def _scheduling(original: Any, owner: Any) -> Any:
    return (SlangScheduling if context.active() else original)(owner)


@functools.cache
def install() -> None:
    common.init_backend_registration()
    for device in ("cpu", "cuda"):
        entry = common.device_codegens[device]
        entry.scheduling = functools.partial(_scheduling, entry.scheduling)

    has_triton = scheduler.has_triton
    scheduler.has_triton = lambda *args, **kwargs: context.active() or has_triton(*args, **kwargs)

    original = GraphLowering.call_function

    @functools.wraps(original)
    def call_function(self: GraphLowering, target: Any, args: Any, kwargs: Any) -> Any:
        ours = overrides.lower(target, args, kwargs) if context.active() else None
        return original(self, target, args, kwargs) if ours is None else ours

    GraphLowering.call_function = call_function
