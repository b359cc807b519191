"""What an exported model cannot do, all in one error, with the lines of the user's code."""

import os
import re
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from slang_inductor.errors import UnsupportedError
from slang_inductor.program.model import Program

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n\s*(.*)')
LIBRARIES = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parent.parent}{os.sep}"
"""How the paths begin of lines that are not the user's."""
_CONTROL_FLOW = {"cond", "switch", "while_loop", "scan", "map_impl"}
_READS = {"__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy", "__array__"}
_READ_BY_PYTHON = "Python reads a tensor's value"
_SEEDS = re.compile(r"inductor_seeds|^aten\.randint\.low_out")
_RANDOM = "random numbers need torch's generator. Call eval(), or pass them in"
_RULE = "An exported model runs only kernels, whose sizes follow from those of its inputs."
# The plan has these without ATen.
_PLANNED = re.compile(r"slang_inductor\.|aten\.(view|as_strided)\b")


class Refusal(NamedTuple):
    what: str
    line: str = ""


def users_line(trace: str | None) -> str:
    """The innermost frame that is neither torch's nor ours."""
    frames = _FRAME.findall(trace or "")
    own = [frame for frame in frames if not frame[0].startswith((*LIBRARIES, "<"))] or frames
    return "{}:{}: {}".format(*own[-1]) if own else ""


def of_tracing(error: Exception) -> Refusal:
    summary = str(error).strip().partition("\n")[0]
    line = users_line("".join(traceback.format_tb(error.__traceback__)))
    return Refusal(f"torch.export cannot trace this: {summary}", line)


def in_graph(module: GraphModule) -> Iterator[Refusal]:
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if node.op == "call_function"):
        line = users_line(node.stack_trace)
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            if node.target.name() in _CONTROL_FLOW:
                yield Refusal(f"{node.target.name()}: the host would have to decide", line)
        elif node.meta.get("unbacked_bindings"):
            is_tensor = not isinstance(
                node.meta["val"], torch.SymInt | torch.SymFloat | torch.SymBool
            )
            why = f"{node.target}: its shape depends on data" if is_tensor else _READ_BY_PYTHON
            yield Refusal(why, line)


def in_program(program: Program, module: GraphModule) -> Iterator[Refusal]:
    # An op's origin names the innermost frame, which may be in one of torch's layers.
    innermost = {
        "{}:{}: {}".format(*frame): users_line(node.stack_trace)
        for node in module.graph.nodes
        for frame in _FRAME.findall(node.stack_trace or "")[-1:]
    }
    for each in program.fallbacks:
        if _SEEDS.search(each.op):  # One op draws them for the whole graph.
            lines = [users_line(x.stack_trace) for x in module.graph.nodes if _draws(x)] or [""]
            yield from (Refusal(_RANDOM, line) for line in lines)
        elif not _PLANNED.match(each.op):
            for line in each.origin.lines or ("",):
                yield Refusal(f"{each.op} has no kernel: {each.reason}", innermost.get(line, line))


def _draws(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    names = (each.name for each in node.target._schema.arguments)  # type: ignore[union-attr]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    is_attention = "attention" in str(node.target)
    return bool(given.get("dropout_p") if is_attention else given.get("train", True))


class Guessing(TorchFunctionMode):
    """Notes where Python reads a tensor, and makes up the answer so that tracing goes on."""

    def __init__(self) -> None:
        super().__init__()
        self.refused: list[Refusal] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (
            name not in _READS
            or not is_fake(args[0])
            or getattr(args[0], "constant", None) is not None
        ):
            return func(*args, **kwargs or {})
        refusal = Refusal(_READ_BY_PYTHON, users_line("".join(traceback.format_stack())))
        is_new = refusal not in self.refused  # A loop must end.
        self.refused.append(refusal)
        guess = np.full(
            [*map(int, args[0].shape)], is_new, "f" if args[0].is_floating_point() else "l"
        )
        return guess if name in ("numpy", "__array__") else getattr(guess, name)()


def error_for(found: Iterable[Refusal], rule: str = _RULE) -> UnsupportedError:
    listed = (f"- {what}" + (f"\n    {line}" if line else "") for what, line in found)
    return UnsupportedError(
        "\n".join(["The model cannot be exported:", *dict.fromkeys(listed), rule])
    )


def raise_any(found: Iterable[Refusal]) -> None:
    if listed := [*found]:
        raise error_for(listed)
