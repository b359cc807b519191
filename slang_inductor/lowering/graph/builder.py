"""Gathers a graph's program while Inductor's scheduler walks its nodes."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V

from slang_inductor import ir
from slang_inductor.dtypes import name_of
from slang_inductor.lowering import context
from slang_inductor.lowering.graph import statements
from slang_inductor.lowering.inductor import compat
from slang_inductor.lowering.tracing.kernels import BoundKernel
from slang_inductor.lowering.tracing.origins import origin_of
from slang_inductor.program import steps, text
from slang_inductor.program.model import Fallback, Input, KernelEntry, Policy, Program, Target
from slang_inductor.program.segments import Segment

_USUAL_REASONS = {
    r"inductor_seeds|^aten\.randint\.low_out": "torch's generator draws the seeds",
    r"^(aten|extern_kernels)\.(\w*mm|\w*(convolution|attention)\w*)\b": "a vendor library has it",
    r"^(aten|prims|extern_kernels)\.": "Inductor does not express it as a loop",
    r"": "a custom op is opaque",
}
_ENTER = "slang_graph.enter()"


def numbers(sources: Iterable[sympy.Basic | str]) -> tuple[steps.Expression, ...]:
    """Each is a size or a scalar, or the name of a CPU tensor with one element."""
    return tuple(map(_number, sources))


def _number(source: sympy.Basic | str) -> steps.Expression:
    if isinstance(source, str):
        return steps.TorchCall("torch.Tensor.item", (steps.Name(source),))
    if isinstance(source, int | sympy.Integer):
        return int(source)
    return statements.read_size(V.graph.wrapper_code.codegen_python_sizevar(source, simplify=False))


class ProgramBuilder:
    """One for a graph and its subgraphs, which share kernels."""

    def __init__(self) -> None:
        self._targets: list[Target] = []
        self._kernels: dict[ir.Kernel, ir.Kernel] = {}
        self._entries: dict[KernelEntry, KernelEntry] = {}
        self._fallbacks: list[Fallback] = []
        self._written: dict[str, steps.Step | None] = {_ENTER: None}
        self._entered: set[object] = set()
        self._segments: list[Segment] = []

    @classmethod
    def current(cls) -> "ProgramBuilder":
        root = wrapper = V.graph.wrapper_code
        while getattr(root, "parent_wrapper", None) is not None:
            root = root.parent_wrapper
        builder = context.ledger(cls, root)
        if wrapper not in builder._entered:
            builder._entered.add(wrapper)
            wrapper.writeline(_ENTER)
        return builder

    def write(self, step: steps.Step) -> None:
        """Puts it among Inductor's own statements, whose order only the wrapper knows."""
        line = text.statement(step)
        self._written[line] = step
        V.graph.wrapper_code.writeline(line)

    def target(self, device: torch.device) -> int:
        target = context.current().request.targets[device]
        if target not in self._targets:
            self._targets.append(target)
        return self._targets.index(target)

    def kernel(self, launches: Sequence[BoundKernel], device: torch.device) -> str:
        """Returns the name of their one kernel, and records these uses of it."""
        # Kernels that differ only in the names of the ops that they came from are compiled once.
        kernel = launches[0].kernel
        kernel = self._kernels.setdefault(dataclasses.replace(kernel, name=""), kernel)
        hints = tuple(compat.size_hint(size) for launch in launches for size in launch.sizes)
        key = KernelEntry(
            "", ir.verified(kernel), self.target(device), hints, batched=len(launches) > 1
        )
        name = f"{kernel.name}_{len(self._entries)}"
        entry = self._entries.get(key) or dataclasses.replace(key, name=name)
        origins = dict.fromkeys((*entry.origins, *(launch.origin for launch in launches)))
        self._entries[key] = dataclasses.replace(entry, origins=tuple(origins))
        return entry.name

    def segment(self, segment: Segment) -> str:
        """Returns the name that it is given."""
        self._segments.append(dataclasses.replace(segment, name=f"segment{len(self._segments)}"))
        return self._segments[-1].name

    def launch(self, launches: Sequence[BoundKernel], device: torch.device) -> None:
        self.write(
            steps.Launch(
                self.kernel(launches, device),
                tuple(name for launch in launches for name in launch.buffers),
                numbers(size for launch in launches for size in launch.sizes),
                numbers(scalar for launch in launches for scalar in launch.scalars),
            )
        )

    def fallback(self, node: BaseSchedulerNode) -> None:
        op = getattr(node.node, "op_overload", None)
        name = str(op or getattr(node.node, "python_kernel_name", None) or "")
        if not name:  # Bookkeeping, such as taking one result of several.
            return
        known = context.current().fallback_reasons
        reason = known.get(op) or known.get(getattr(op, "overloadpacket", op))
        self._fallbacks.append(Fallback(name, reason or _usual_reason(name), origin_of([node])))

    def finish(self, module: str) -> Program:
        """Takes the module as Inductor has written it."""
        compilation, graph = context.current(), V.graph
        options = compilation.request.options
        tunes = options.mode.startswith("max-autotune")
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return Program(
            compilation.kind,
            Policy(tunes, is_deterministic, options.check_kernels, overlaps=compilation.decodes),
            tuple(self._targets),
            tuple(_input(name, graph.graph_inputs.get(name)) for name in graph.graph_input_names),
            tuple(_input(name, graph.get_buffer(name)) for name in graph.constants),
            tuple(self._entries.values()),
            tuple(self._segments),
            tuple(self._fallbacks),
            statements.read_call(module, graph.constants, self._written),
        )


def _input(name: str, value: Any) -> Input:
    if not (hasattr(value, "has_tensor_output") and value.has_tensor_output()):
        return Input(name)
    layout = numbers(value.get_size()), numbers(value.get_stride())
    return Input(name, name_of(value.get_dtype()), str(value.get_device()), *layout)


def _usual_reason(name: str) -> str:
    return next(reason for pattern, reason in _USUAL_REASONS.items() if re.search(pattern, name))
