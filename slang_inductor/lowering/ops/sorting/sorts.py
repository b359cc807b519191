"""`sort` and `topk` as one kernel. Both are stable: of equal elements, the earlier comes first."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import OpsValue, V, ops
from torch._prims_common import canonicalize_dim

from slang_inductor.dtypes import from_torch
from slang_inductor.ir import Algorithm, Axis, DType
from slang_inductor.lowering import context
from slang_inductor.lowering.ops.algorithm_node import AlgorithmNode
from slang_inductor.lowering.ops.matrices.operands import Operand
from slang_inductor.lowering.ops.sorting.keys import SortKeys
from slang_inductor.lowering.tracing.axes import NamedAxes
from slang_inductor.lowering.tracing.elementwise import Ref
from slang_inductor.lowering.tracing.handler import KernelHandler

aten = torch.ops.aten

_FOLLOWERS = (aten.gather, aten.scatter, aten.scatter_)
_MOST_IN_A_DIMENSION = 2**30  # Rows and positions have 32 bits.


class _SortNode(AlgorithmNode):
    def __init__(
        self, source: Operand, dim: int, keys: SortKeys, layouts: list[ir.FixedLayout]
    ) -> None:
        others = [size for at, size in enumerate(source.size) if at != dim]
        axes = NamedAxes(
            {f"axis{at}": size for at, size in enumerate(others)},
            {"position": source.size[dim], "rank": layouts[0].size[dim]},
        )
        super().__init__(axes, [source.name], dict(enumerate(layouts)))
        self._source, self._dim, self._keys = source, dim, keys

    def _place(self, along: sympy.Expr) -> list[sympy.Expr]:
        return [*self.axes.parallel[: self._dim], along, *self.axes.parallel[self._dim :]]

    def trace(self, handler: KernelHandler) -> None:
        keys, (position, rank) = self._keys, self.axes.own
        given = keys.of(self._source.load(self._place(position))).value.at
        axes = (Axis(a.name, handler.symbols.index(self.axes.sizes[a])) for a in self.axes.own)
        algorithm = Algorithm("sort", ("key",), (given,), (f"{keys.bits} bits",), (*axes,))
        state = handler.new.add(algorithm)
        key, origin = (
            OpsValue(Ref(handler.new.field(state, dtype, at)))
            for at, dtype in enumerate((from_torch(keys.dtype), DType.UINT32))
        )
        for at, buffer in self.used_results():
            index = buffer.get_layout().make_indexer()(self._place(rank))
            ops.store(buffer.get_name(), index, origin if at else self._element(key, origin))

    def _element(self, key: Any, origin: Any) -> Any:
        """A zero or a NaN is read again, since its key has lost its sign."""
        element = self._keys.element(key)
        if not self.get_dtype().is_floating_point:
            return element

        def load() -> Any:
            at = ops.indirect_indexing(origin, self._source.size[self._dim], False, False)
            return self._source.load(self._place(at)).value

        is_shared = self._keys.is_shared(key)
        return ops.where(is_shared, ops.masked(is_shared, load, 0.0), element)


def _reason_to_fall_back(x: Any, dim: int) -> str | None:
    if context.current().describe(x.get_device()).serial:
        return "on the CPU, sorting is left to ATen"
    if x.get_dtype().is_complex:
        return "complex numbers have no order"
    sizes = x.get_size()
    for count in (sizes[dim], sympy_product(sizes[:dim] + sizes[dim + 1 :])) if sizes else ():
        if V.graph.sizevars.guard_or_false(sympy.Gt(count, _MOST_IN_A_DIMENSION)):
            return "ours takes up to 2^30 rows, of up to 2^30 elements"
    return None


def _sorted(x: Any, dim: int, descending: bool) -> Any:
    """The current op's results, which may hold only the first few of each row."""
    node, dim = V.graph.current_node, canonicalize_dim(len(x.get_size()), dim)
    if reason := _reason_to_fall_back(x, dim):
        context.current().fallback_reasons[node.target.overloadpacket] = reason
        return None
    layouts = [ir.FallbackKernel.tensor_to_layout(each) for each in node.meta["val"]]
    if not layouts[0].size or 0 in layouts[0].size:
        values, positions = (
            lowering.full(each.size, 0, dtype=each.dtype, device=each.device) for each in layouts
        )
        return values if layouts[0].size else lowering.clone(x), positions
    if _are_only_followed(node):
        layouts[1].dtype = torch.int32
    sort = _SortNode(Operand(x), dim, SortKeys(x.get_dtype(), descending), layouts)
    values, positions = map(ir.TensorBox.create, sort.get_outputs())
    return values, lowering.to_dtype(positions, torch.int64)


def _are_only_followed(sort: torch.fx.Node) -> bool:
    """Whether its positions are nothing but indices, whose kernels can widen them as they load."""
    taken = [each for each in sort.users if each.args[1:] == (1,)]
    uses = [(use, each) for each in taken for use in each.users]
    return bool(uses) and all(
        getattr(use.target, "overloadpacket", None) in _FOLLOWERS and use.args[2] is each
        for use, each in uses
    )


def _sort(x: Any, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    return _sorted(x, dim, descending)


def _top(x: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _sorted(x, dim, largest)


LOWERINGS: dict[object, Callable[..., Any]] = {
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.topk.default: _top,
}
