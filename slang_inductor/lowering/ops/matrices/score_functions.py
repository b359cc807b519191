"""The graphs that `flex_attention` traces for one score, as functions that a kernel inlines."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor import ir
from torch._inductor.exc import SubgraphLoweringException
from torch._inductor.lowering import lowerings
from torch._inductor.subgraph_lowering import PointwiseSubgraphLowering
from torch._inductor.virtualized import V, ops

from slang_inductor.errors import UnsupportedError
from slang_inductor.lowering.ops.matrices.operands import Position

aten = torch.ops.aten


class Scattered(NamedTuple):
    """A term of a captured tensor's gradient, and the element that it belongs to."""

    indices: Sequence[Any]
    term: Any


def _scatter(shape: Sequence[Any], indices: Sequence[Any], term: Any) -> list[Scattered]:
    if len(indices) != len(shape) or term.get_size():
        raise SubgraphLoweringException("a tensor with a gradient needs all its indices at once")
    return [Scattered(indices, term)]


def _add(first: Any, second: Any, **alpha: Any) -> Any:
    """A tensor that is read twice has two terms."""
    if isinstance(first, list) and isinstance(second, list):
        return first + second
    return lowerings[aten.add.Tensor](first, second, **alpha)


class ScoreFunction:
    """Its arguments are numbers, and the batch, head, query and key as int32."""

    def __init__(
        self,
        name: str,
        graph: Any,
        dtypes: Sequence[torch.dtype],
        captured: Sequence[Any],
        device: Any,
    ) -> None:
        self._given: Sequence[Any] = ()
        arguments = [
            ir.Pointwise.create(
                device=device,
                dtype=dtype,
                inner_fn=functools.partial(self._argument, at, dtype),
                ranges=[],
            )
            for at, dtype in enumerate(dtypes)
        ]
        own = {torch.ops.flex_lib.zeros_and_scatter.default: _scatter, aten.add.Tensor: _add}
        lowering = PointwiseSubgraphLowering(graph.graph_module, V.graph, additional_lowerings=own)
        try:
            with V.set_graph_handler(lowering):
                lowering.run(*arguments, *captured)
        except SubgraphLoweringException as error:
            raise UnsupportedError(
                f"flex_attention's {name} may only compute on numbers and index tensors, and "
                f"this one cannot be fused: {str(error).splitlines()[0]}"
            ) from error
        outputs = lowering.graph_outputs
        self.results: list[Any] = [*outputs] if isinstance(outputs, list | tuple) else [outputs]
        self.is_identity = self.results[0] is arguments[0]

    def _argument(self, at: int, dtype: torch.dtype, _: Position) -> Any:
        """Inductor also runs a value while it lowers, to count its ops."""
        return self._given[at] if self._given else ops.constant(0, dtype)

    def value(self, result: Any, place: Position, score: Any = None, gradient: Any = None) -> Any:
        """One of the results, or of their parts."""
        indices = (ops.index_expr(at, torch.int32) for at in place)
        self._given = [each for each in (score, *indices, gradient) if each is not None]
        return result.make_loader()([])
