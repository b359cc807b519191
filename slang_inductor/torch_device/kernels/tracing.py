"""Lowers one op as a graph of its own, with symbolic sizes. This is what imports Inductor."""

import logging
import operator
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch
import torch._functorch.config
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from slang_inductor import compiling
from slang_inductor.lowering.context import Compilation, Request
from slang_inductor.options import Options
from slang_inductor.program import saving
from slang_inductor.runtime.devices import target_for
from slang_inductor.torch_device import dispatch, layouts
from slang_inductor.torch_device.kernels.lowered import Lowered
from slang_inductor.torch_device.kernels.signatures import OpSignature, TensorForm

_log = logging.getLogger(__name__)
_CPU = torch.device("cpu")
_SETTINGS = {"fx_graph_cache": False, "size_asserts": False, "alignment_asserts": False}
# A thread of its own has none of the modes and dispatch keys that surround a kernel. It must not
# end, since torch 2.11 frees a stand-in for CUDA with the first thread that made fake tensors.
_TRACER = "slang-tracer"
_tracer = ThreadPoolExecutor(1, _TRACER)


class _Done(BaseException):
    """Ends the compile once there is a program."""


def is_compiling_here() -> bool:
    """Inductor runs a few ops for real, and cannot start afresh in the middle of a graph."""
    is_tracer = threading.current_thread().name.startswith(_TRACER)
    return is_tracer or compile_lock._is_owned()  # type: ignore[attr-defined]


def lower(op: OpOverload, signature: OpSignature, numbers: Sequence[int]) -> Lowered:
    with compile_lock:
        lowering = _tracer.submit(_lower, op, signature, numbers)
        try:
            return lowering.result()
        finally:
            wait([lowering])  # After an interrupt, too, the lock is for as long as it runs.


def _lower(op: OpOverload, signature: OpSignature, numbers: Sequence[int]) -> Lowered:
    sizes = ShapeEnv(duck_shape=False)
    symbols = [_symbol(sizes, at, number) for at, number in enumerate(numbers)]
    mode = FakeTensorMode(shape_env=sizes, allow_fallback_kernels=False)
    with (
        tracing(TracingContext(mode)),
        torch.no_grad(),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        try:
            graph, inputs, present = _graph(op, signature, symbols, mode)
            outcome = _program(graph, inputs, present)
        except Exception as error:  # The CPU's op then tells bad arguments from a gap of ours.
            _log.debug("%s was not lowered", op, exc_info=True)
            summary = str(error).partition("\n")[0]
            outcome = Lowered(reason=f"lowering it raised {type(error).__name__}: {summary}")
            outcome.is_lasting = False
    outcome.guard = sizes.produce_guards_expression(symbols) or "True"
    return outcome


def _symbol(sizes: ShapeEnv, at: int, number: int) -> Any:
    source = ConstantSource(f"number{at}")
    symbol = sizes.create_symbol(number, source, DimDynamic.DYNAMIC)
    return sizes.create_symintnode(symbol, hint=number, source=source)


def _graph(
    op: OpOverload, signature: OpSignature, symbols: Sequence[Any], mode: FakeTensorMode
) -> tuple[torch.fx.GraphModule, list[Any], list[bool]]:
    """Also returns its inputs, and which of the op's results are tensors that it makes."""
    graph, remaining = torch.fx.Graph(), iter(symbols)
    examples = {graph.placeholder(f"number{at}"): each for at, each in enumerate(symbols)}

    def filled(value: Any) -> Any:
        if isinstance(value, TensorForm):
            layout = value.layout(remaining)
            node = graph.placeholder(f"tensor{len(examples)}")
            examples[node] = torch.empty_strided(*layout, dtype=value.dtype, device=layouts.DEVICE)
            return node
        return [*map(filled, value)] if isinstance(value, tuple) else value

    with mode, enable_python_dispatcher():
        args = tuple(filled(signature.arguments))
        kwargs = {name: filled(each) for name, each in signature.keywords}
        fake_args, fake_kwargs = pytree.tree_map_only(torch.fx.Node, examples.get, (args, kwargs))
        results = op(*fake_args, **fake_kwargs)
    call = graph.call_function(op, args, kwargs)
    if dispatch.is_in_place(op):
        nodes, present = [], []
    elif isinstance(results, torch.Tensor):
        nodes, present = [call], [True]
    else:
        present = [each is not None for each in results]
        parts = (at for at, is_present in enumerate(present) if is_present)
        nodes = [graph.call_function(operator.getitem, (call, at)) for at in parts]
    graph.output(tuple(nodes))
    return torch.fx.GraphModule(torch.nn.Module(), graph), [*examples.values()], present


def _program(graph: torch.fx.GraphModule, inputs: Sequence[Any], present: list[bool]) -> Lowered:
    def stop(_: Any, compilation: Compilation) -> None:
        raise _Done(compilation.program)

    targets = {each: target_for(Options(), each) for each in (layouts.DEVICE, _CPU)}
    request = Request(Options(), _SETTINGS, layouts.DEVICE, targets, runs_here=False)
    program = None
    try:
        compiling.lower(graph, inputs, request, stop)
    except _Done as done:
        [program] = done.args
    if program is None or program.constants or program.foreign_code:
        return Lowered(reason="it does not lower to kernels")
    for fallback in program.fallbacks:
        return Lowered(reason=f"for {fallback.op}, {fallback.reason}")
    return Lowered(program=saving.dumps(program), present=present)
