"""The backend that Inductor's scheduler talks to."""

from collections.abc import Sequence

import sympy
import torch
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.scheduler import BaseSchedulerNode, BaseScheduling
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from slang_inductor.errors import UnsupportedError
from slang_inductor.lowering import context
from slang_inductor.lowering.fusion import batching, rules
from slang_inductor.lowering.graph import regions, reuse
from slang_inductor.lowering.graph.builder import ProgramBuilder
from slang_inductor.lowering.ops.algorithm_node import AlgorithmNode
from slang_inductor.lowering.tracing import kernels
from slang_inductor.lowering.tracing.origins import origin_of

_FEATURES = (
    # Without it, Inductor reorders the loops of an argmax and its position comes out wrong.
    "PREFER_STORE_LOOP_ORDER",
    "SCAN",
    "TUPLE_REDUCTION",
    "MASKED_SCATTER_WITH_INDEX",
    "INDIRECT_INDEXING",
)


class SlangScheduling(BaseScheduling):
    def get_backend_features(self, device: torch.device) -> OrderedSet[BackendFeature]:
        return OrderedSet(feature for feature in BackendFeature if feature.name in _FEATURES)

    def group_fn(self, sizes: Sequence[Sequence[sympy.Expr]]) -> tuple[sympy.Expr, ...]:
        return tuple(V.graph.sizevars.simplify(sympy_product(loops)) for loops in sizes)

    def can_fuse_vertical(self, node1: BaseSchedulerNode, node2: BaseSchedulerNode) -> bool:
        return rules.can_fuse(node1, node2)

    can_fuse_horizontal = can_fuse_vertical

    def codegen_node(self, node: BaseSchedulerNode) -> None:
        if context.current().describe(node.get_device()).owns_memory:
            regions.write_node(self.scheduler, node)
            return
        batch = context.current().batches.get(node)
        launches = [*filter(None, map(kernels.lower, batch or [node]))]
        V.graph.removed_buffers.update(name for launch in launches for name in launch.internal)
        if batch:
            launches = [*map(batching.generalised, launches)]
        else:
            launches = [reuse.in_place(node, launch) for launch in launches]
        for member in node.get_nodes():
            member.mark_run()
        if launches:
            ProgramBuilder.current().launch(launches, node.get_device())
        self.free_buffers_in_scheduler()

    def codegen_template(self, template_node: BaseSchedulerNode, *_: object) -> None:
        if isinstance(template_node.node, AlgorithmNode):
            self.codegen_node(template_node)
            return
        raise UnsupportedError(
            f"{', '.join(origin_of([template_node]).ops)} needs one of Inductor's own "
            "kernel templates. Compile that part with backend='inductor'."
        )

    def ready_to_flush(self) -> bool:
        """The scheduler asks after every node, which is our one sight of those that go to ATen."""
        if self.scheduler.current_node.is_extern():
            ProgramBuilder.current().fallback(self.scheduler.current_node)
        return False

    def flush(self) -> None:
        """Nothing is held back."""

    def codegen_sync(self) -> None:
        if V.graph.device_type == "cuda":
            V.graph.wrapper_code.writeline("torch.cuda.synchronize()")
