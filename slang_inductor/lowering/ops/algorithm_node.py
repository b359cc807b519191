"""A node of Inductor's scheduler that is one kernel, around one `ir.Algorithm`."""

from collections.abc import Iterable, Iterator, Sequence

from torch._inductor import dependencies, ir
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from slang_inductor.lowering.ops.matrices.operands import credit_current_op
from slang_inductor.lowering.tracing.axes import NamedAxes
from slang_inductor.lowering.tracing.handler import KernelHandler


class _FurtherResult(ir.TemplateBuffer):
    """Inductor takes only a few classes for buffers in memory. This one is no operation."""

    def __init__(self, owner: "AlgorithmNode", layout: ir.FixedLayout) -> None:
        ir.OperationBuffer.__init__(self, name=None, layout=layout)
        self._owner, self.name, self.inputs = owner, V.graph.register_buffer(self), ()
        self.operation_name = owner.get_operation_name()

    def get_defining_op(self) -> ir.Operation:
        return self._owner


class AlgorithmNode(ir.TemplateBuffer):
    def __init__(
        self,
        axes: NamedAxes,
        reads: Iterable[str],
        layouts: dict[int, ir.FixedLayout],
        added_to: Sequence[ir.TensorBox] = (),
    ) -> None:
        """`layouts` has one or more of the results, by their place among the IR's fields."""
        (first, layout), *more = layouts.items()
        self.axes, self._reads = axes, [*reads, *(each.get_name() for each in added_to)]
        super().__init__(layout, [], None)
        credit_current_op(self)
        self._results = {first: self} | {at: _FurtherResult(self, each) for at, each in more}
        nothing = ir.NoneLayout(device=layout.device)
        self._writes = [ir.MutationOutput(nothing, each, self) for each in added_to]

    def get_outputs(self) -> list[ir.Buffer]:
        return [*self._results.values(), *self._writes]

    def used_results(self) -> Iterator[tuple[int, ir.Buffer]]:
        for at, buffer in self._results.items():
            if buffer.get_name() not in V.graph.removed_buffers:
                yield at, buffer

    def extract_read_writes(self, normalize: bool = False) -> dependencies.ReadWrites:
        written = (each.get_name() for each in self.get_outputs())
        sides = (OrderedSet(map(dependencies.StarDep, names)) for names in (self._reads, written))
        return dependencies.ReadWrites(*sides, OrderedSet())

    def trace(self, handler: KernelHandler) -> None:
        raise NotImplementedError
