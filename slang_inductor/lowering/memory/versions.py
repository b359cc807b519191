"""Checks, on every compile, that each kernel reads the version of a buffer that the graph means.

A node of the functional graph names one value, but a buffer holds several in turn. The check has
two steps, and neither trusts the code that put the writes in order:

1. While the graph is lowered, no value may be read once the memory that it needs was written.
2. In the final schedule, each read must follow as many writes as it did when it was lowered.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V
from torch.fx import Node

from slang_inductor.errors import OrderError
from slang_inductor.lowering import context
from slang_inductor.lowering.memory import writes
from slang_inductor.lowering.memory.overlaps import Overlaps, contents, written_by
from slang_inductor.lowering.passes import sharing
from slang_inductor.lowering.passes.in_place import AFTER_WRITE


def _refusal(readers: Iterable[Node], name: str, when: str) -> OrderError:
    nodes = [node for node in readers if node.op != "placeholder"]
    trace = next((node.stack_trace for node in nodes if node.stack_trace), "")
    return OrderError(
        f"The compiled graph would read {name} {when}, in {', '.join(n.name for n in nodes)}. "
        "This is a fault of the compiler, so the graph was not run. Call "
        f"torch._dynamo.graph_break() before the in-place op, and please report it.\n{trace}"
    )


class Versions:
    """Time is counted in operations, in the order in which lowering makes them."""

    def __init__(self) -> None:
        self._births: dict[Node, int] = {}
        self._pending: dict[int, tuple[ir.Loops, int]] = {}
        """By identity, the values that are still to be computed, each with its birth."""
        self._last_writes: dict[str, int] = {}
        self._expected: dict[str, dict[str, int]] | None = None
        self._written: collections.Counter[str] = collections.Counter()

    @classmethod
    def current(cls) -> "Versions":
        return context.ledger(cls, V.graph)

    def _require_unwritten(self, names: Iterable[str], since: int, readers: Iterable[Node]) -> None:
        for name in names if self._last_writes else ():
            if any(
                self._last_writes.get(each, -1) >= since for each in Overlaps.current().names(name)
            ):
                raise _refusal(readers, name, "after a write that should follow the read")

    def check_operands(self, node: Node, values: Mapping[Node, Any]) -> None:
        is_functional = node.graph in context.current().functional_graphs
        for operand in sharing.operands(node) if self._last_writes else ():
            held = contents(values[operand])
            if isinstance(held, ir.Loops):
                self._require_unwritten(held.get_read_names(), self._births[operand], [node])
            # An input that is returned stands for the caller's tensor, and not for a value.
            source = sharing.root(operand)
            is_unchanged = (
                sharing.is_input(source) and self._births[operand] == self._births[source]
            )
            is_argument = node.op == "output" and is_unchanged
            if isinstance(held, ir.Buffer) and is_functional and not is_argument:
                self._require_unwritten([held.get_name()], self._births[operand], [node])

    def record(self, node: Node, result: Any, first_operation: int) -> None:
        """Takes a node that was just lowered to the operations from the given one on."""
        # A collective counts as a write of its operand only so that it is kept in order.
        is_collective = getattr(node.target, "namespace", None) == "_c10d_functional"
        # Padding in place fills only the gaps between rows, which no earlier value holds.
        changes_nothing = is_collective or node.target is torch.ops.aten.constant_pad_nd.default
        is_older = sharing.is_view(node) and not node.meta.get(AFTER_WRITE)
        for at, operation in enumerate(V.graph.operations[first_operation:], first_operation):
            if pending := self._pending.pop(id(getattr(operation, "data", None)), None):
                self._require_unwritten(pending[0].get_read_names(), pending[1], operation.origins)
            elif is_older and isinstance(operation, ir.ComputedBuffer):  # A view became a copy.
                since = self._births[node.all_input_nodes[0]]
                self._require_unwritten(operation.get_read_names(), since, [node])
            self._last_writes.update(
                dict.fromkeys(() if changes_nothing else written_by(operation), at)
            )
        birth = self._births[node.all_input_nodes[0]] if is_older else len(V.graph.operations)
        self._births[node] = birth
        if isinstance(held := contents(result), ir.Loops):
            self._pending.setdefault(id(held), (held, birth))

    def check_schedule(self, nodes: Sequence[BaseSchedulerNode]) -> None:
        """Takes the scheduler's nodes in the order in which they will run, in one or more parts."""
        if self._expected is None:
            self._expected = _versions_as_lowered(V.graph.scheduler)
        for node in nodes if self._expected else ():
            if not node.is_extern() and (racing := writes.race(node.get_nodes())):
                member, name = racing
                raise _refusal(member.node.origins, name, "while the same kernel writes it")
            for member in node.get_nodes():
                expected = self._expected[member.get_name()]
                for name, version in _step(member, self._written).items():
                    if version != expected.get(name, version):
                        raise _refusal(member.node.origins, name, "on the wrong side of a write")


def _step(node: BaseSchedulerNode, written: collections.Counter[str]) -> dict[str, int]:
    """Returns how many writes each of the node's reads follows, and then counts its own."""
    versions = {name: written[name] for name, _ in writes.reads_of(node)}
    for name in written_by(node.node):
        written.update(Overlaps.current().names(name))
    return versions


def _versions_as_lowered(scheduler: Any) -> dict[str, dict[str, int]]:
    """Empty if the graph writes to no buffer twice."""
    members = {each.get_name(): each for node in scheduler.nodes for each in node.get_nodes()}
    names = (operation.get_operation_name() for operation in V.graph.operations)
    nodes = [members[name] for name in names if name in members]
    if not any(written_by(node.node) for node in nodes):
        return {}
    written: collections.Counter[str] = collections.Counter()
    return {node.get_name(): _step(node, written) for node in nodes}
