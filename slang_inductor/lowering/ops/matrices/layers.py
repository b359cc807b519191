"""The two ops that stand for a chain of narrow layers, when to use them, and their kernels.

A weight has a row for each of its layer's inputs. Activations and slopes are `formulas`. The
forward has an activation after each layer, and the backward after all but the last.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import dependencies, ir, lowering
from torch._inductor.sizevars import SimplifyIndexing
from torch._inductor.virtualized import V, ops

from slang_inductor.codegen.counts import ceil_div
from slang_inductor.codegen.tiles.layers import GRADIENT, SUM
from slang_inductor.codegen.tiles.network import STRETCH, WIDEST, Network
from slang_inductor.description import Description
from slang_inductor.dtypes import from_torch
from slang_inductor.ir import Algorithm, Apply, Axis, DType, Scope
from slang_inductor.lowering import context
from slang_inductor.lowering.memory.overlaps import contents
from slang_inductor.lowering.ops.algorithm_node import AlgorithmNode
from slang_inductor.lowering.ops.matrices import formulas
from slang_inductor.lowering.ops.matrices.operands import DTYPES, Position
from slang_inductor.lowering.tracing.axes import NamedAxes
from slang_inductor.lowering.tracing.elementwise import Ref
from slang_inductor.lowering.tracing.handler import KernelHandler

_FEWEST_ROWS = 1024
_ROWS_FOR_A_PROCESSOR = 32
_MOST_ROWS = 2**30  # Coordinates have 32 bits.

_library = torch.library.Library("slang_vulkan", "FRAGMENT")
_SHARED = "Tensor input, Tensor[] weights, Tensor?[] biases, str[] activations, bool exact"
_library.define(f"layers({_SHARED}) -> Tensor")
# Gradient 0 is the input's. Then come each layer's: its weight's, transposed, and its bias's.
_library.define(
    f"layers_backward({_SHARED}, str[] slopes, Tensor gradient, int[] wanted) -> Tensor[]"
)
forward_op = torch.ops.slang_vulkan.layers.default
backward_op = torch.ops.slang_vulkan.layers_backward.default


@torch.library.register_fake(forward_op, lib=_library)
def _(input: Tensor, weights: Sequence[Tensor], *_: Any) -> Tensor:
    return input.new_empty(input.size(0), weights[-1].size(1))


@torch.library.register_fake(backward_op, lib=_library)
def _(input: Tensor, weights: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    shapes = _gradients_shapes(input.shape, [each.size(1) for each in weights])
    return [input.new_empty(shapes[at]) for at in rest[-1]]


def _gradients_shapes(input: Sequence[Any], outputs: Sequence[Any]) -> list[list[Any]]:
    layers = itertools.pairwise([input[1], *outputs])
    return [[*input], *(shape for into, out in layers for shape in ([out, into], [out]))]


def is_exact(device: torch.device) -> bool:
    """Whether torch's setting asks for all of float32's precision in a product."""
    return device.type == "cpu" or torch.backends.cuda.matmul.fp32_precision != "tf32"


def is_narrow(device: Description, input: Tensor, weight: Tensor) -> bool:
    """Whether a product may be a layer. With few rows, loading the weights would take the time."""
    rows: Any = input.size(0)
    usual = rows.node.hint if isinstance(rows, torch.SymInt) else rows
    return (
        input.dtype is weight.dtype
        and input.dtype in DTYPES
        and all(type(n) is int and 0 < n <= WIDEST for n in weight.shape)
        and (usual or 0) >= max(_FEWEST_ROWS, _ROWS_FOR_A_PROCESSOR * device.processors)
        and bool(rows <= _MOST_ROWS)
    )


def pays(
    device: Description,
    weights: Sequence[Tensor],
    activations: Sequence[str],
    slopes: Sequence[str],
) -> bool:
    """With slopes, it is for the forward and the backward together."""
    widths = weights[0].size(0), *(each.size(1) for each in weights)
    evaluated = [activations, activations, slopes] if slopes else [activations]
    pairs = (pair for texts in evaluated for pair in zip(widths[1:], texts, strict=False))
    functions = sum(width * formulas.functions_in(text) for width, text in pairs)
    dtype, exact = from_torch(weights[0].dtype), is_exact(weights[0].device)
    return Network(device, dtype, widths, bool(slopes), exact).pays(functions)


class _Function:
    """A formula of the kernel's values."""

    def __init__(self, text: str, count: int, like: Any) -> None:
        self._given: Sequence[Any] = ()
        kind = {"device": like.get_device(), "dtype": like.get_dtype(), "ranges": []}
        loaders = (functools.partial(self._argument, at) for at in range(count))
        arguments = [ir.Pointwise.create(inner_fn=each, **kind) for each in loaders]
        self._load = formulas.lowered(text, arguments).make_loader()

    def _argument(self, at: int, _: Position) -> Any:
        """Inductor also runs a value while it lowers, to count its ops."""
        return self._given[at] if self._given else ops.constant(0, torch.float32)

    def __call__(self, *given: Any) -> Any:
        self._given = given
        return self._load([])


def _loader(tensor: Any) -> Callable[[Position], Any]:
    """What is still to be computed, as an encoding or a loss's gradient, is computed in the kernel.

    Not so a user's function, whose one call gives several elements.
    """
    if isinstance(loops := contents(tensor), ir.Loops):
        is_call = "inline_asm_elementwise" in loops.inner_fn_opcount().used_ops
        if is_call or not isinstance(loops, ir.Pointwise):
            tensor.realize()
    return tensor.make_loader()


def _axes(input: Any, weights: Sequence[Any], is_backward: bool, exact: bool) -> NamedAxes:
    rows, device = (
        sympy.sympify(input.get_size()[0]),
        context.current().describe(input.get_device()),
    )
    sizes = weights[0].get_size()[0], *(each.get_size()[1] for each in weights)
    widths = tuple(map(int, sizes))
    count = Network(device, from_torch(input.get_dtype()), widths, is_backward, exact).stretches()
    if rows.is_number:  # None need be empty.
        count = ceil_div(int(rows), ceil_div(int(rows), count * STRETCH) * STRETCH)
    own = {"row": rows} | {f"width{at}": size for at, size in enumerate(sizes)}
    return NamedAxes({"batch": sympy.Integer(count)}, own)


class _LayersNode(AlgorithmNode):
    """It takes the arguments of either op."""

    def __init__(
        self,
        input: Any,
        weights: Sequence[Any],
        biases: Sequence[Any],
        activations: Sequence[str],
        exact: bool,
        slopes: Sequence[str] = (),
        gradient: Any = None,
        wanted: Sequence[int] = (0,),
    ) -> None:
        flags = {"exact": exact, "backward": gradient is not None}
        self._options = tuple(name for name, is_set in flags.items() if is_set)
        axes = _axes(input, weights, flags["backward"], exact)
        row, *columns = axes.own
        operands = {f"weight{at}": (w, columns[at : at + 2]) for at, w in enumerate(weights)}
        for at, bias in enumerate(biases):
            if bias is not None:
                operands[f"bias{at}"] = lowering.view(bias, [-1]), [columns[at + 1]]
        operands["input"], self._places = (input, [row, columns[0]]), [[row, columns[-1]]]
        if gradient is not None:
            operands["gradient"] = gradient, [row, columns[-1]]
            first, *rest = _gradients_shapes([row, columns[0]], columns[1:])
            self._places = [first, *([*axes.parallel, *each] for each in rest)]
        self._operands = {
            role: functools.partial(_loader(tensor), place)
            for role, (tensor, place) in operands.items()
        }
        functions = [_Function(each, 1, input) for each in activations]
        self._ending = functions.pop() if gradient is None else lambda result: result
        self._activations, self._slopes = functions, [_Function(each, 2, input) for each in slopes]
        self._dtype = input.get_dtype()

        def layout(at: int) -> ir.FixedLayout:
            size = [axes.sizes[axis] for axis in self._places[at]]
            return ir.FixedLayout(input.get_device(), torch.float32 if at else self._dtype, size)

        super().__init__(axes, (), {at: layout(at) for at in wanted})

    def extract_read_writes(self, normalize: bool = False) -> dependencies.ReadWrites:
        """What an operand reads can change until the whole graph is lowered."""
        reads = (dependencies.extract_read_writes(each).reads for each in self._operands.values())
        self._reads = [access.name for each in reads for access in each]
        return super().extract_read_writes(normalize)

    def trace(self, handler: KernelHandler) -> None:
        values: dict[str, int] = {}

        def note(role: str, load: Callable[[], Any]) -> None:
            with V.set_ops_handler(SimplifyIndexing(handler, self.axes.sizes)):
                values[role] = ops._unwrap(load()).at

        for role, load in self._operands.items():
            handler.run(functools.partial(note, role, load), Scope.ELEMENT)
        # One that is computed is not yet rounded.
        dtype = from_torch(self._dtype)
        values = {role: handler.new.cast(at, dtype) for role, at in values.items()}
        handler.run(functools.partial(self._trace_algorithm, handler, values), Scope.ELEMENT)

    def _trace_algorithm(self, handler: KernelHandler, values: dict[str, int]) -> None:
        sums, gradient = (
            ops._wrap(Ref(handler.new.add(Apply(DType.FLOAT32, op, ())))) for op in (SUM, GRADIENT)
        )
        functions = {f"activation{at}": each(sums) for at, each in enumerate(self._activations)}
        functions |= {f"slope{at}": each(sums, gradient) for at, each in enumerate(self._slopes)}
        values |= {role: ops._unwrap(each).at for role, each in functions.items()}
        axes = (Axis(a.name, handler.symbols.index(self.axes.sizes[a])) for a in self.axes.own)
        algorithm = Algorithm("layers", (*values,), (*values.values(),), self._options, (*axes,))
        state = handler.new.add(algorithm)
        for at, buffer in self.used_results():
            result = ops._wrap(Ref(handler.new.field(state, DType.FLOAT32, at)))
            index = buffer.get_layout().make_indexer()(self._places[at])
            ops.store(buffer.get_name(), index, self._ending(result))


def let_operands_fuse(list_ops: Callable[[], Any]) -> Any:
    """Tells the partitioner, which may then save an encoding's input in the place of its result."""
    kinds = list_ops()
    kinds.fusible_ops.update((forward_op.overloadpacket, backward_op.overloadpacket))
    return kinds


def forward(*arguments: Any) -> Any:
    return ir.TensorBox.create(_LayersNode(*arguments))


def backward(input: Any, *arguments: Any) -> list[Any]:
    results = map(ir.TensorBox.create, _LayersNode(input, *arguments).get_outputs())
    return [
        lowering.to_dtype(lowering.sum_(each, [0]), input.get_dtype()) if at else each
        for at, each in zip(arguments[-1], results, strict=True)
    ]


LOWERINGS: dict[object, Callable[..., Any]] = {forward_op: forward, backward_op: backward}
