"""What we add to the Python module that Inductor writes.

A hit in Inductor's cache runs only that module, so it holds the whole program as data.
"""

import re
import weakref
from collections.abc import Iterable

import sympy
import torch
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V

from slang_inductor import ir
from slang_inductor.lowering import compat, context
from slang_inductor.lowering.kernels import Launch, origin_of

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


class Module:
    """The definitions at the top of one wrapper module, which its subgraphs share."""

    _by_root: weakref.WeakKeyDictionary[PythonWrapperCodegen, "Module"] = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self, root: PythonWrapperCodegen) -> None:
        self._header = root.header
        self._header.splice(_PREAMBLE)
        self._header.writeline(f"slang_graph = slang.Graph({context.current().kind!r})")
        self._names: dict[str, str] = {}
        self._entered: weakref.WeakSet[PythonWrapperCodegen] = weakref.WeakSet()

    @classmethod
    def current(cls) -> "Module":
        root = wrapper = V.graph.wrapper_code
        while getattr(root, "parent_wrapper", None) is not None:
            root = root.parent_wrapper
        if root not in cls._by_root:
            cls._by_root[root] = cls(root)
        module = cls._by_root[root]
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
        compilation = context.current()
        target = "vulkan" if device == compilation.vulkan_for else device.type
        choice = compilation.options.vulkan_device if target == "vulkan" else None
        return self.define(
            "slang_device", f"slang.open_device({target!r}, {device.index!r}, {choice!a})"
        )

    def kernel(self, launch: Launch, device: torch.device) -> str:
        """Returns the variable that holds the kernel, and records one more use of it."""
        hints = tuple(map(compat.size_hint, launch.sizes))
        definition = f"slang_graph.kernel({self.device(device)}, {hints}, {launch.kernel!a})"
        name = self.define(launch.kernel.name, definition, ir.describe(launch.kernel))
        self._header.writeline(f"slang_graph.uses({name}, slang.{launch.origin!a})")
        return name

    def call(self, launch: Launch, device: torch.device) -> None:
        arguments = (launch.buffers, map(python, launch.sizes), map(python, launch.scalars))
        call = f"{self.kernel(launch, device)}({', '.join(map(as_tuple, arguments))})"
        V.graph.wrapper_code.writeline(call)

    def fallback(self, node: BaseSchedulerNode) -> None:
        op = getattr(node.node, "op_overload", None)
        name = str(op or getattr(node.node, "python_kernel_name", None) or "")
        if not name:  # Bookkeeping, such as taking one result of several.
            return
        reason = context.current().fallback_reasons.get(op) or _usual_reason(name)
        self._header.writeline(
            f"slang_graph.falls_back({name!a}, {reason!a}, slang.{origin_of([node])!a})"
        )


def _usual_reason(name: str) -> str:
    return next(reason for pattern, reason in _USUAL_REASONS.items() if re.search(pattern, name))
