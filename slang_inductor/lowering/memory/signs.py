"""Makes the wrapper resolve the inputs that may have torch's negative or conjugate bit."""

from typing import Any

import torch
from torch._inductor.virtualized import V

from slang_inductor.lowering import context


def resolve_inputs(wrapper: Any) -> None:
    """Takes the finished wrapper. Dynamo guards an argument's bits, but nothing a gradient's."""
    if getattr(wrapper, "parent_wrapper", None) is not None:
        return
    first, last = [], []
    for node in V.graph.module.graph.find_nodes(op="placeholder"):
        name, example = node.target, node.meta.get("val")
        if not torch.is_tensor(example) or not node.users:
            continue
        # Only ATen reads complex tensors, and the graph counts on the bits that it saw on them.
        is_negated = example.is_neg() and not example.is_complex()
        is_gradient = context.current().kind == "backward" and name.startswith("tangents")
        if is_negated and name in V.graph.mutated_inputs:
            first.append(f"{name}_given = {name}; {name} = {name}_copy = resolved({name})")
            last.append(f"{name}_given.detach().copy_({name}_copy)")
        elif is_negated or (is_gradient and not example.is_conj()):
            first.append(f"{name} = resolved({name})")
    if first:
        wrapper.header.writeline("from slang_inductor.runtime.lazy_signs import resolved")
        wrapper.lines[:] = [*first, *wrapper.lines, *last]
