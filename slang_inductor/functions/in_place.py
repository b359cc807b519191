"""The op that calls a function on the caller's own tensors, and writes to them."""

from collections.abc import Sequence
from typing import Any

import torch

from slang_inductor.functions import points, writes
from slang_inductor.functions.adapters import Adapter
from slang_inductor.functions.launches import ABSENT, READ, WRITTEN, by_role, resolving_negation
from slang_inductor.functions.ops import library

adapters: dict[str, Adapter] = {}

library.define(
    "call(str function, Tensor[] read, Tensor(a!)[] written, int[] roles, SymInt[] batch, *, "
    "str target, bool debug) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
op = torch.ops.slang_inductor.call.default


@torch.compiler.assume_constant_result
def written_by(function: str) -> tuple[bool, ...]:
    return writes.written_by(adapters[function])


def call(
    adapter: Adapter,
    ins: Sequence[torch.Tensor],
    views: Sequence[torch.Tensor | None],
    batch: Sequence[int],
    device: Any,
    options: dict[str, Any],
) -> list[torch.Tensor]:
    """Returns the results that are no views. Dynamo traces this."""
    outs = [
        torch.empty((*batch, *slot.numbers.shape), dtype=slot.numbers.dtype, device=device)
        for slot in adapter.results
        if not slot.is_view
    ]
    roles = [READ] * len(ins) + [WRITTEN] * len(outs)
    for view, is_written in zip(views, written_by(adapter.name), strict=True):
        roles.append(ABSENT if view is None else WRITTEN if is_written else READ)
    pairs = [
        (x.detach(), role)
        for x, role in zip([*ins, *outs, *views], roles, strict=True)
        if x is not None
    ]
    read = [each for each, role in pairs if role == READ]
    op(
        adapter.name,
        read,
        [each for each, role in pairs if role == WRITTEN],
        roles,
        batch,
        **options,
    )
    return outs


def _call(
    function: str,
    read: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor],
    roles: Sequence[int],
    batch: Sequence[int],
    *,
    target: str,
    debug: bool,
) -> None:
    adapter, given = adapters[function], by_role(read, written, roles)
    results, views = len(adapter.inputs), len(adapter.inputs) + len(adapter.outputs)
    assert all(each.is_contiguous() for each in given[results:views])
    parts = given[:results], given[results:views], given[views:]
    is_written = [role == WRITTEN for role in roles[views:]]
    points.PointLauncher(adapter, tuple(batch), tuple(is_written), target, debug)(*parts)
    torch.autograd.graph.increment_version([each for each in written if not each.is_inference()])


library.impl("call", _call, "CompositeExplicitAutograd")
library.impl("call", resolving_negation(op), "Negative")
torch.library.register_fake(op, lambda *_, **__: None, lib=library)
