"""Results that are views of arguments, where AOTAutograd makes them wrongly.

With dynamic shapes it gives such a view the strides and offset of the tensor that the compiled code
returned. If the argument was written, or copied for alignment, those are another buffer's. In
training, a piece that `chunk` or `split` cuts from a written argument comes back as a copy.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import GraphModule
from torch.utils._sympy.printers import PythonPrinter


@dataclass(frozen=True)
class ArgumentView:
    result: int
    argument: int
    geometry: str
    """A lambda, from the graph's arguments to the offset from this one's own, and the strides."""


def _is_plain(example: Any) -> bool:
    return isinstance(example, torch._subclasses.FakeTensor) and example.layout == torch.strided


def _views(graph: GraphModule) -> Iterator[ArgumentView]:
    def examples(nodes: Any) -> list[Any]:
        return [getattr(node, "meta", {}).get("example_value") for node in nodes]

    arguments = examples(graph.graph.find_nodes(op="placeholder"))
    symbols = {
        each.node.expr: sympy.Symbol(f"args[{at}]", integer=True)
        for at, each in enumerate(arguments)
        if isinstance(each, torch.SymInt) and each.node.expr.is_Symbol
    }
    owners = {
        (each.untyped_storage(), each.dtype): at
        for at, each in enumerate(arguments)
        if _is_plain(each) and (symbols or (each.requires_grad and each._version))
    }
    for at, result in enumerate(examples(graph.graph.output_node().args[0]) if owners else ()):
        if not _is_plain(result) or (key := (result.untyped_storage(), result.dtype)) not in owners:
            continue
        offset = result.storage_offset() - arguments[owners[key]].storage_offset()
        numbers = [sympy.sympify(each) for each in (offset, *result.stride())]
        if all(each.free_symbols <= symbols.keys() for each in numbers):
            texts = (PythonPrinter().doprint(each.xreplace(symbols)) for each in numbers)
            yield ArgumentView(at, owners[key], f"lambda args: ({', '.join(texts)},)")


def views_of(graph: GraphModule) -> list[ArgumentView]:
    """Of Dynamo's graph, before Inductor changes it."""
    return [*_views(graph)]


def corrected(compiled: Callable[..., Any], views: Sequence[ArgumentView]) -> Callable[..., Any]:
    geometries = [eval(each.geometry, {"math": math, "torch": torch}) for each in views]

    @functools.wraps(compiled)
    def call(*args: Any) -> list[Any]:
        results = [*compiled(*args)]
        for view, geometry in zip(views, geometries, strict=True):
            given, base = results[view.result], args[view.argument]
            offset, *strides = geometry(args)
            offset += base.storage_offset()
            is_misplaced = given.storage_offset() != offset or [*given.stride()] != strides
            if is_misplaced or given.untyped_storage() is not base.untyped_storage():
                base = base if given.requires_grad else base.detach()
                results[view.result] = base.as_strided(given.shape, strides, offset)
        return results

    return call if views else compiled
