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

aten = torch.ops.aten

_DTYPES = (torch.bool, torch.float32, torch.float16, torch.bfloat16)
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_COPIES = (aten.alias.default, aten.clone.default, aten.detach.default)
_FILLS = {aten.full.default: 1, aten.scalar_tensor.default: 0}
_FUNCTIONS = re.compile(r"exp|log(?!ical)|sin|cos|tan|erf|sigmoid|sqrt|div|reciprocal")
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


def sources(result: Node, is_source: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """What it is a pointwise function of, apart from constants."""
    found, seen, pending = set(), set(), [result]
    while pending:
        if (node := unnamed(pending.pop())) in seen or _filling(node) is not None:
            continue
        seen.add(node)
        if is_step(node) and not is_source(node):
            pending += node.all_input_nodes
        else:
            found.add(node)
    return found


def text_of(result: Node, arguments: Sequence[Node]) -> str | None:
    """None unless it is a pointwise function of just these."""
    if not sources(result, arguments.__contains__) <= {*arguments}:
        return None
    places, steps = {node: at for at, node in enumerate(arguments)}, list[Any]()

    def written(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if (node := unnamed(value)) not in places:
            if (number := _filling(node)) is None:
                step: list[Any] = [str(node.target), node.args, node.kwargs]
            else:
                step = [None, [number, node.meta["val"].dtype], {}]
            steps.append(json.dumps(step, default=written))
            places[node] = len(arguments) + len(steps) - 1
        return {"at": places[node]}

    steps.append(json.dumps([str(aten.alias.default), [written(result)], {}]))
    return f"[{', '.join(steps)}]"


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
