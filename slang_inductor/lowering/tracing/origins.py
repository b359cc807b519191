"""Which ops of the graph a kernel runs, and which lines of the user's code they came from."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode
from torch.fx import Node

from slang_inductor.functions import ops as user_ops
from slang_inductor.lowering import context
from slang_inductor.lowering.memory.overlaps import contents, written_by
from slang_inductor.lowering.memory.writes import reads_of
from slang_inductor.program.model import Origin

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n\s*(.*)')


def origin_of(members: Sequence[BaseSchedulerNode]) -> Origin:
    credited = _computations(node for each in members for node in each.node.get_origins())
    run = _computations(node for each in members for node in _run_by(each))
    frames = (frame for node in run for frame in _FRAME.findall(node.stack_trace or "")[-1:])
    return Origin(
        ops=tuple(dict.fromkeys(map(_own_name, run))),
        lines=tuple(dict.fromkeys(f"{path}:{number}: {code}" for path, number, code in frames)),
        lineage=tuple(dict.fromkeys(_name(node, _traced_op(node)) for node in credited)),
    )


def _run_by(member: BaseSchedulerNode) -> Iterator[Node]:
    """Inductor also credits it with operands that later got buffers of their own."""
    credited, run = member.node.get_origins(), set[Node]()
    reads = {name for name, _ in reads_of(member)}
    own = {*written_by(member.node), *member.get_buffer_names()}

    def is_computed_here(node: Node) -> bool:
        value = contents(context.current().lowered.get(node))
        if not isinstance(value, ir.Buffer | ir.Loops):  # Several results, or a constant.
            return not member.is_extern()
        if isinstance(value, ir.Buffer):
            if value.get_name() in own or value.get_name() in reads:
                return value.get_name() in own
            # A map that is stored for one user may be computed again by another.
            value = getattr(value, "data", None)
        return isinstance(value, ir.Pointwise) and reads >= {*value.inner_fn_opcount().read_buffers}

    for node in sorted(credited, reverse=True):
        users = [user for user in node.users if user in credited]
        if not users or (not run.isdisjoint(users) and is_computed_here(node)):
            run.add(node)
            yield node


def _computations(nodes: Iterable[Node]) -> list[Node]:
    """In the graph's order, without inputs and views."""

    def is_view(op: Any) -> bool:
        return getattr(op, "is_view", False) or op is torch.ops.aten._unsafe_view.default

    return sorted({n for n in nodes if n.op == "call_function" and not is_view(_traced_op(n))})


def _traced_op(node: Node) -> Any:
    """The op before it was decomposed."""
    return node.meta.get("original_aten") or node.target


def _name(node: Node, op: Any) -> str:
    adapter = user_ops.adapters.get(node.target)  # type: ignore[call-overload]
    return adapter.title if adapter else getattr(op, "overloadpacket", op).__name__.strip("_")


def _own_name(node: Node) -> str:
    """A forward may compute a piece of a backward op, such as the mask of `relu`, to save it."""
    name = _name(node, _traced_op(node))
    is_piece = "backward" in name and context.current().kind == "forward"
    return _name(node, node.target) if is_piece else name
