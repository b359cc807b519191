"""Lets Inductor reach this backend. Each hook defers to the original unless we are compiling.

Inductor has no way to pick a backend for one compile. Swapping its tables around ours would let
a lazily compiled backward, or another thread, see the wrong ones.
"""

import functools
from typing import Any

from torch._inductor import config, scheduler
from torch._inductor.codegen import common
from torch._inductor.graph import GraphLowering

from slang_inductor.lowering import (
    batching,
    calls,
    context,
    corrections,
    late_fusion,
    overrides,
    unrolling,
)
from slang_inductor.lowering.scheduling import SlangScheduling


def _scheduling(original: Any, owner: Any) -> Any:
    # Decompositions ask for the backend's features while AOTAutograd traces, before we compile.
    ours = context.active() or config.cpu_backend == "slang"
    return (SlangScheduling if ours else original)(owner)


@functools.cache
def install() -> None:
    corrections.install()
    calls.let_backward_recompute()
    common.init_backend_registration()
    for device in ("cpu", "cuda"):
        entry = common.device_codegens[device]
        entry.scheduling = functools.partial(_scheduling, entry.scheduling)

    has_triton = scheduler.has_triton
    scheduler.has_triton = lambda *args, **kwargs: context.active() or has_triton(*args, **kwargs)

    fuse_nodes = scheduler.Scheduler.fuse_nodes

    @functools.wraps(fuse_nodes)
    def fuse_further(self: scheduler.Scheduler, nodes: list[Any]) -> list[Any]:
        nodes = fuse_nodes(self, nodes)
        for step in (unrolling.fuse, late_fusion.fuse, batching.gather) if context.active() else ():
            nodes = step(self, nodes)
        return nodes

    scheduler.Scheduler.fuse_nodes = fuse_further

    original = GraphLowering.call_function

    @functools.wraps(original)
    def call_function(self: GraphLowering, target: Any, args: Any, kwargs: Any) -> Any:
        if not context.active():
            return original(self, target, args, kwargs)
        kwargs = calls.on_graphs_target(target, kwargs)
        ours = overrides.lower(target, args, kwargs)
        return original(self, target, args, kwargs) if ours is None else ours

    GraphLowering.call_function = call_function
