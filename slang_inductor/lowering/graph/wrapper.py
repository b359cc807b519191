"""The Python module that Inductor caches and loads. A hit in its cache runs nothing else."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch._inductor.virtualized import V

from slang_inductor.lowering import context
from slang_inductor.lowering.graph.builder import ProgramBuilder
from slang_inductor.program import saving, text
from slang_inductor.program.model import Program


def embed_program(generate: Callable[..., Any], wrapper: Any, *arguments: Any) -> Any:
    """Takes the place of the step in which Inductor's wrapper returns its text."""
    module, declarations = generate(wrapper, *arguments)
    compilation = context.current()
    if (builder := compilation.ledgers.get((ProgramBuilder, wrapper))) is None:
        return module, declarations  # It is a subgraph's, or has nothing to compute.
    compilation.program = program = builder.finish(module.value)
    if program.foreign_code:
        # Inductor's own `call` stays, and launches the program's kernels.
        return dataclasses.replace(module, value=module.value + _embedded(program)), declarations
    # Inductor sets each constant after loading. Its hash keeps the modules of other weights apart.
    constants = "".join(
        f"{name} = None  # {V.graph.constant_reprs[name]}\n" for name in V.graph.constants
    )
    thin = f"{_embedded(program)}{constants}call = slang_graph.function()\n"
    return dataclasses.replace(module, value=thin, line_map=[]), declarations


def _embedded(program: Program) -> str:
    listing = "".join(f"# {line}".rstrip() + "\n" for line in text.listing(program).splitlines())
    return (
        f"\n{listing}\n"
        "from slang_inductor.runtime.graph import Graph as SlangGraph\n"
        f"slang_graph = SlangGraph.embedded(globals(), {saving.dumps(program)!a})\n"
    )
