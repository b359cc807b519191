"""A pointwise stretch of a graph as text, so that it can be an argument of one op.

The text is a JSON list of steps, each an op with its arguments. `{"at": n}` stands for a value:
first come the formula's own arguments, and then each step's result. The last is the formula's.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.codegen.common import pointwise_overrides_data
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from slang_inductor.codegen.printing.expressions import supports
from slang_inductor.ir import DType
from slang_inductor.lowering.passes import sharing

aten = torch.ops.aten

_DTYPES = (torch.bool, torch.float32, torch.float16, torch.bfloat16)
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_COPIES = (aten.alias.default, aten.clone.default, aten.detach.default)
_FILLS = {aten.full.default: 1, aten.scalar_tensor.default: 0}
_FUNCTIONS = re.compile(r"exp|log(?!ical)|sin|cos|tan|erf|sigmoid|sqrt|div|reciprocal")
_MOST_OPS = 256
_CAST = torch.ops.prims.convert_element_type.default
# These have no Slang, or a lowering of ours that a formula would miss.
_UNFIT = {"nextafter"} | {
    data.name for op, data in pointwise_overrides_data.items() if not supports(op, DType.FLOAT32)
}


def is_renaming(node: Node) -> bool:
    """Whether it has its operand's elements, in rows of the same length."""
    if node.target not in RESHAPES:
        return node.target in _COPIES
    lengths = [each.meta["val"].shape[-1:] for each in (node, node.all_input_nodes[0])]
    return all(len(n) == 1 and type(n[0]) is int for n in lengths) and lengths[0] == lengths[1]


def unnamed(node: Node) -> Node:
    while is_renaming(node):
        node = node.all_input_nodes[0]
    return node


def is_step(node: Node) -> bool:
    """Whether it is a pointwise op that broadcasts nothing but single numbers."""
    op, example = node.target, node.meta.get("val")
    if not (isinstance(op, torch._ops.OpOverload) and torch.is_tensor(example)):
        return False
    is_plain = op is _CAST or (torch.Tag.pointwise in op.tags and not op._schema.is_mutable)
    is_lowered = op in lowering.lowerings and op not in lowering.fallbacks
    is_fit = op.overloadpacket.__name__ not in _UNFIT and not node.kwargs.get("rounding_mode")
    if not (is_plain and is_lowered and is_fit and example.dtype in _DTYPES):
        return False
    operands = (each.meta["val"] for each in node.all_input_nodes)
    shapes = (x.shape for x in operands if torch.is_tensor(x) and x.dim())
    return all(statically_known_true(sym_eq(shape, example.shape)) for shape in shapes)


def _filling(node: Node) -> bool | int | float | None:
    number = node.args[_FILLS[node.target]] if node.target in _FILLS else None
    return number if isinstance(number, int | float) else None


def _parts(result: Node, is_source: Callable[[Node], bool]) -> tuple[set[Node], set[Node]]:
    """Its steps and constants, and what they start from."""
    steps, found, pending = set[Node](), set[Node](), [result]
    while pending:
        node = unnamed(pending.pop())
        if is_source(node) or not (is_step(node) or _filling(node) is not None):
            found.add(node)
        elif node not in steps:
            steps.add(node)
            pending += node.all_input_nodes if is_step(node) else []
    return steps, found


def sources(result: Node, is_source: Callable[[Node], bool]) -> set[Node]:
    """What it is a pointwise function of, apart from constants."""
    return _parts(result, is_source)[1]


def text_of(result: Node, arguments: Sequence[Node]) -> str | None:
    """None unless it is a short pointwise function of just these."""
    steps, found = _parts(result, arguments.__contains__)
    places, ops, listed = [*arguments, *sorted(steps)], dict[Node, int](), list[Any]()
    if not found <= {*arguments}:
        return None
    for node in sorted(steps):
        # Inductor evaluates a step again for each use.
        operands = map(unnamed, sharing.nodes_in((node.args, node.kwargs)))
        ops[node] = 1 + sum(ops.get(each, 0) for each in operands)
        if ops[node] > _MOST_OPS:
            return None
        if (number := _filling(node)) is None:
            listed.append([str(node.target), node.args, node.kwargs])
        else:  # Among numbers, a float64 would no longer give way in type promotion.
            dtype = node.meta["val"].dtype
            listed.append([None, [number, torch.float32 if dtype is torch.float64 else dtype], {}])

    def written(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        return {"at": places.index(unnamed(value))}

    return json.dumps([*listed, [str(aten.alias.default), [result], {}]], default=written)


def functions_in(text: str) -> int:
    """How many of its steps take many instructions."""
    return sum(bool(_FUNCTIONS.search(name or "")) for name, *_ in json.loads(text))


def lowered(text: str, arguments: Sequence[Any]) -> Any:
    """Takes and returns Inductor's tensors, of no dimensions."""
    values = [*arguments]

    def read(given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return values[given["at"]] if "at" in given else getattr(torch, given["dtype"])

    for name, args, kwargs in json.loads(text):
        args, kwargs = [*map(read, args)], {key: read(each) for key, each in kwargs.items()}
        if name is None:
            values.append(lowering._full(args[0], values[0].get_device(), args[1], []))
        else:
            space, packet, overload = name.split(".")
            op = getattr(getattr(getattr(torch.ops, space), packet), overload)
            values.append(lowering.lowerings[op](*args, **kwargs))
    return values[-1]
