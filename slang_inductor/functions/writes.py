"""Which of its views a function writes."""

import dataclasses
import functools

from slang_inductor.errors import UnsupportedError
from slang_inductor.functions.access import access_of
from slang_inductor.functions.adapters import Adapter, Slot
from slang_inductor.functions.sources import Sources
from slang_inductor.functions.types import Resource, Signature


def _may_write(slot: Slot) -> bool:
    kind = slot.leaf.type
    return slot.derivative or not isinstance(kind, Resource) or kind.writes


@functools.cache
def written_by(adapter: Adapter) -> tuple[bool, ...]:
    """For each view. Where the code does not tell, the types do."""
    if not any(_may_write(slot) for slot in adapter.views if not slot.derivative):
        return tuple(slot.derivative for slot in adapter.views)
    access = access_of(adapter)
    return tuple(
        at in access.writes and _may_write(slot) and (access.known or _is_meant_to(adapter, slot))
        for at, slot in enumerate(adapter.views)
    )


def _is_meant_to(adapter: Adapter, slot: Slot) -> bool:
    """A TensorView's type says nothing. A function with results is taken to have no others."""
    return slot.derivative or isinstance(slot.leaf.type, Resource) or not adapter.signature.outputs


def with_writes(sources: Sources, signature: Signature) -> Signature:
    adapter = Adapter(sources, signature, "value")
    written = [at for at, is_written in enumerate(written_by(adapter)) if is_written]
    if not written:
        return signature
    # The analysis drops the results, and with them the loads that only they need.
    read = [at for at in written if signature.outputs or at in access_of(adapter).reads]
    read = [at for at in read if getattr(adapter.views[at].leaf.type, "reads", True)]
    labels = (tuple(adapter.views[at].label for at in each) for each in (written, read))
    usage = dataclasses.replace(signature.usage, written=next(labels), rewritten=next(labels))
    return dataclasses.replace(signature, usage=usage)


@functools.cache
def refuse_side_effects(backward: Adapter) -> None:
    """Autograd's backward is a pure op, which may be repeated, moved or dropped."""
    if backward.is_slangs_own:
        return
    for slot, is_written in zip(backward.views, written_by(backward), strict=True):
        if (
            is_written
            and not slot.derivative
            and slot.label not in backward.signature.usage.written
        ):
            raise UnsupportedError(
                f"The derivative of {backward.signature.name} writes to {slot.label}, which "
                "autograd does not know of. Call .bwds yourself, or take a DiffTensor."
            )
