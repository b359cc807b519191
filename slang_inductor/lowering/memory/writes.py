"""Keeps each write to an existing buffer behind the reads of what it replaces."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils import _pytree as pytree

from slang_inductor.lowering.memory.overlaps import Overlaps, are_one_view, contents, written_by
from slang_inductor.lowering.passes import sharing

_WRITE_ELEMENTS = (
    torch.ops.aten.copy_,
    torch.ops.aten.index_put_,
    torch.ops.prims._unsafe_index_put_,
)


def _memory(value: Any) -> list[str]:
    buffer = contents(value)
    return Overlaps.current().names(buffer.get_name()) if isinstance(buffer, ir.Buffer) else []


def compute_readers(node: Node, values: Mapping[Node, Any]) -> None:
    """Inductor inlines a value into its users, which may be this write or come after it."""
    for destination in sharing.written(node):
        names = _memory(values[destination])
        if names and "_foreach_" in str(node.target):  # It sees to these itself, one at a time.
            names.remove(contents(values[destination]).get_name())
        for name in names:
            for reader in V.graph.name_to_users.get(name, ()):
                reader.realize()


def lower(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Lowers an ATen op that writes its first argument. Returns None for any other."""
    if getattr(op, "overloadpacket", None) not in _WRITE_ELEMENTS:
        return None
    destination, *operands = args
    is_copy = op is torch.ops.aten.copy_.default
    if is_copy and are_one_view(destination, operands[0]):
        return destination
    destination.realize()
    memory = _memory(destination)

    def apart(operand: Any) -> Any:
        """One thread could write an element of it before another has read that."""
        if isinstance(buffer := contents(operand), ir.Buffer) and buffer.get_name() in memory:
            operand = lowering.clone(operand)
            operand.realize()
        return operand

    operands = pytree.tree_map_only(ir.TensorBox, apart, operands)
    target = destination
    if is_copy and isinstance(box := destination.data, ir.StorageBox) and not box.is_input_buffer():
        # Given no view, Inductor rebinds the tensor, and with it the views that were read before.
        target = lowering.permute(destination, [*range(len(destination.get_size()))])
    lowering.lowerings[op](target, *operands, **kwargs)
    return destination


def pad_in_place(original: Callable[..., Any], padded: Any, *args: Any) -> Any:
    """Inductor fills the gaps between a buffer's rows, and lets the buffer stand for its padding.

    That holds only until the buffer is written, or padded again. None asks for a copy.
    """
    source = sharing.root(V.graph.current_node.all_input_nodes[0])
    is_padded = any(name in V.graph.buffer_to_padded_size for name in _memory(padded))
    is_written = any(map(sharing.written, sharing.uses(source)))
    return None if is_padded or is_written else original(padded, *args)


def wait_for_readers(operations: Sequence[Any]) -> None:
    """The scheduler orders a write only behind those that read the buffer under the same name."""
    readers: dict[str, list[str]] = collections.defaultdict(list)
    for operation in operations if any(map(written_by, operations)) else ():
        for name in written_by(operation):
            others = (each for each in Overlaps.current().names(name) if each != name)
            waited_for = (output for other in others for output in readers[other])
            V.graph.additional_buffer_deps[operation.get_operation_name()].update(waited_for)
        for name in (*_read_by(operation), *written_by(operation)):
            readers[name] += [output.get_name() for output in operation.get_outputs()]


def _read_by(operation: Any) -> Iterable[str]:
    """Asked what it reads, any operation but loops gives its own name, if it has one."""
    if isinstance(operation, ir.ComputedBuffer):
        return operation.get_read_names()
    own = (output.get_name() for output in operation.get_outputs())
    return [*(dependency.name for dependency in operation.get_reads()), *own]


def reads_of(node: BaseSchedulerNode) -> Iterable[tuple[str, Any]]:
    """Each with the name that the buffer had before any write."""
    first_names = node.scheduler.mutation_real_name
    reads = (dep for dep in node.read_writes.reads if not isinstance(dep, WeakDep))
    return ((first_names.get(dep.name, dep.name), dep) for dep in reads)


def race(members: Sequence[BaseSchedulerNode]) -> tuple[BaseSchedulerNode, str] | None:
    """A member that would read, in one kernel, what another thread may have written, and where."""
    writers = collections.defaultdict(list)
    for member in members:
        for name in written_by(member.node):
            for alias in Overlaps.current().names(name):
                writers[alias].append((member, name))
    for member in members if writers else ():
        for name, read in reads_of(member):
            for writer, written in writers.get(name, ()) if isinstance(read, MemoryDep) else ():
                [write] = writer.read_writes.writes
                # A read of the new value comes from a register, and Inductor has matched its index.
                if read.name != write.name and not (name == written and _is_own(read, write)):
                    return member, name
    return None


def _is_own(read: MemoryDep, write: Any) -> bool:
    """Whether each thread reads only the element that it alone writes."""
    is_direct = isinstance(write, MemoryDep) and not write.is_indirect()
    is_exclusive = is_direct and {*write.var_names} <= write.index.free_symbols
    return is_exclusive and (read.index, read.size) == (write.index, write.size)
