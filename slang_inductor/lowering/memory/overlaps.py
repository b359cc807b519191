"""Which of Inductor's buffers are one memory under different names.

A view that ATen makes, such as a `view` to a dtype of another size, has a name of its own. So does
a piece that is computed straight into a `cat`. Inductor's own bookkeeping goes by the name alone.
"""

import collections
from collections.abc import Iterable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from slang_inductor.lowering import context


def contents(value: Any) -> Any:
    """The buffer under a lowered tensor's boxes and views, or its loops if it has no buffer yet."""
    while isinstance(value, ir.MutableBox | ir.BaseView):
        value = value.data
    return value


def are_one_view(first: Any, second: Any) -> bool:
    """Whether two lowered tensors have the same elements, each at the same address."""
    if first is second:
        return True
    if contents(first) is not contents(second):
        return False
    if not (ir.is_storage_and_layout(first) and ir.is_storage_and_layout(second)):
        return False
    layouts = (ir.as_storage_and_layout(x, freeze=False)[1] for x in (first, second))
    return len({(each.dtype, *each.size, *each.stride, each.offset) for each in layouts}) == 1


def written_by(operation: Any) -> list[str]:
    return [name for output in operation.get_outputs() for name in output.get_mutation_names()]


def _viewed(buffer: Any) -> str | None:
    maker = buffer.inputs[0] if isinstance(buffer, ir.MultiOutput) else buffer
    op = maker.op_overload if isinstance(maker, ir.FallbackKernel) else None
    is_view = isinstance(op, torch._ops.OpOverload) and op.is_view
    return maker.inputs[0].get_name() if is_view else None


class Overlaps:
    def __init__(self) -> None:
        self._bases: dict[str, str] = {}
        self._views: dict[str, list[str]] = collections.defaultdict(list)

    @classmethod
    def current(cls) -> "Overlaps":
        return context.ledger(cls, V.graph)

    def note(self, operations: Iterable[Any]) -> None:
        for operation in operations:
            if viewed := _viewed(operation):
                self._bases[operation.get_name()] = base = self._bases.get(viewed, viewed)
                self._views[base].append(operation.get_name())

    def names(self, name: str) -> list[str]:
        """Those of all buffers that may share an element with this one, itself among them."""
        base = self._bases.get(name, name)
        buffer = V.graph.name_to_buffer.get(base)
        owners = [base]
        if isinstance(buffer, ir.ConcatKernel):
            owners += [piece.get_name() for piece in buffer.inputs]
        elif isinstance(layout := getattr(buffer, "layout", None), ir.NonOwningLayout):
            owners.append(layout.view.get_name())
        return [*owners, *(view for owner in owners for view in self._views.get(owner, ()))]
