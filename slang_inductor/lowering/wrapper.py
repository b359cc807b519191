"""What we add to the Python module that Inductor writes.

A hit in Inductor's cache runs only that module, so it holds the whole program as data.
"""

import dataclasses
import re
import weakref
from collections.abc import Iterable, Sequence

import sympy
import torch
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V

from slang_inductor import ir
from slang_inductor.lowering import compat, context
from slang_inductor.lowering.kernels import Launch, origin_of
from slang_inductor.runtime.graph import Graph, open_device
from slang_inductor.runtime.variants import Policy

_USUAL_REASONS = {
    r"inductor_seeds|^aten\.randint\.low_out": "torch's generator draws the seeds",
    r"^(aten|extern_kernels)\.(\w*mm|\w*(convolution|attention)\w*)\b": "a vendor library has it",
    r"^(aten|prims|extern_kernels)\.": "Inductor does not express it as a loop",
    r"": "a custom op is opaque",
}

_PREAMBLE = f"""
from slang_inductor.ir import {", ".join(name for name in ir.__all__ if name[0].isupper())}
from slang_inductor.planning.copies import Plan, Region
from slang_inductor.runtime import graph as slang
from slang_inductor.runtime.vulkan.segment import Extent, Segment, Step, View
"""


def as_tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).removesuffix(' ')})"


def python(source: sympy.Basic | str) -> str:
    """The code for a size or a scalar."""
    if isinstance(source, str):
        return f"{source}.item()"
    return str(V.graph.wrapper_code.codegen_python_sizevar(source, simplify=False))


_modules: weakref.WeakKeyDictionary[PythonWrapperCodegen, "Module"] = weakref.WeakKeyDictionary()


class Module:
    """The definitions at the top of one wrapper module, which its subgraphs share."""

    def __init__(self, root: PythonWrapperCodegen) -> None:
        self._header = root.header
        self._header.splice(_PREAMBLE)
        compilation = context.current()
        tunes = compilation.options.mode.startswith("max-autotune")
        deterministic = torch.are_deterministic_algorithms_enabled()
        policy = Policy(tunes, deterministic, compilation.options.check_kernels)
        self._header.writeline(f"slang_graph = slang.Graph({compilation.kind!r}, slang.{policy!r})")
        self._twin = Graph(compilation.kind, policy)
        self._names: dict[str, str] = {}
        self._kernels: dict[ir.Kernel, ir.Kernel] = {}
        self._entered: weakref.WeakSet[PythonWrapperCodegen] = weakref.WeakSet()

    @classmethod
    def current(cls) -> "Module":
        root = wrapper = V.graph.wrapper_code
        while getattr(root, "parent_wrapper", None) is not None:
            root = root.parent_wrapper
        if root not in _modules:
            _modules[root] = cls(root)
        module = _modules[root]
        if wrapper not in module._entered:
            module._entered.add(wrapper)
            wrapper.writeline("slang_graph.enter()")
        return module

    def define(self, stem: str, expression: str, comment: str = "") -> str:
        """Returns a variable that holds the expression's value."""
        if expression not in self._names:
            self._names[expression] = name = f"{stem}_{len(self._names)}"
            self._header.writelines(["", *(f"# {line}" for line in comment.splitlines())])
            self._header.writeline(f"{name} = {expression}")
        return self._names[expression]

    def device(self, device: torch.device) -> str:
        return self.define("slang_device", f"slang.open_device{_address(device)!a}")

    def kernel(self, launches: Sequence[Launch], device: torch.device) -> str:
        """Returns the variable that holds their one kernel, and records these uses of it."""
        # Kernels that differ only in the names of the ops that they came from are compiled once.
        kernel = launches[0].kernel
        kernel = self._kernels.setdefault(dataclasses.replace(kernel, name=""), kernel)
        hints = tuple(compat.size_hint(size) for launch in launches for size in launch.sizes)
        kind = "batch" if len(launches) > 1 else "kernel"
        definition = f"slang_graph.{kind}({self.device(device)}, {hints}, {kernel!a})"
        if definition not in self._names:
            # It compiles while the rest of the graph is written, loaded and guarded.
            place = open_device(*_address(device))
            programs = getattr(self._twin, kind)(place, hints, kernel).expected_programs(False)
            place.start_loading(shader for program in programs for shader in program.shaders)
        name = self.define(kernel.name, definition, ir.describe(kernel))
        for origin in dict.fromkeys(launch.origin for launch in launches):
            self._header.writeline(f"slang_graph.uses({name}, slang.{origin!a})")
        return name

    def call(self, launches: Sequence[Launch], device: torch.device) -> None:
        arguments = (
            (name for launch in launches for name in launch.buffers),
            (python(size) for launch in launches for size in launch.sizes),
            (python(scalar) for launch in launches for scalar in launch.scalars),
        )
        call = f"{self.kernel(launches, device)}.launch({', '.join(map(as_tuple, arguments))})"
        V.graph.wrapper_code.writeline(call)

    def fallback(self, node: BaseSchedulerNode) -> None:
        op = getattr(node.node, "op_overload", None)
        name = str(op or getattr(node.node, "python_kernel_name", None) or "")
        if not name:  # Bookkeeping, such as taking one result of several.
            return
        known = context.current().fallback_reasons
        reason = (
            known.get(op) or known.get(getattr(op, "overloadpacket", op)) or _usual_reason(name)
        )
        self._header.writeline(
            f"slang_graph.falls_back({name!a}, {reason!a}, slang.{origin_of([node])!a})"
        )


def _address(device: torch.device) -> tuple[str, int | None, str | None]:
    compilation = context.current()
    if device == compilation.vulkan_for:
        return "vulkan", device.index, compilation.options.vulkan_device
    return device.type, device.index, None


def _usual_reason(name: str) -> str:
    return next(reason for pattern, reason in _USUAL_REASONS.items() if re.search(pattern, name))
