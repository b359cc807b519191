"""Whole shaders around an adapter: what they share, and those of a kernel's launch."""

import functools
from collections.abc import Sequence

from slang_inductor.codegen.arguments import Argument, Arguments
from slang_inductor.codegen.printing.expressions import element_type
from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.codegen.shader import Shader
from slang_inductor.dtypes import from_torch
from slang_inductor.functions import views
from slang_inductor.functions.adapters import Adapter, Slot

_FORMATS = {"float": "f4x", "double": "d"}


def element_of(slot: Slot) -> str:
    return element_type(from_torch(slot.numbers.dtype))


class EntryPoint:
    """A shader in the making. Each view adds an address, and words that describe it."""

    def __init__(
        self, adapter: Adapter, addresses: list[Argument], numbers: list[Argument]
    ) -> None:
        places = range(len(adapter.views))
        addresses = addresses + [Argument("address", f"address{at}", "uint64_t") for at in places]
        if adapter.views:
            addresses.append(Argument("address", "spare", "uint64_t"))
        words = [Argument("size", f"view{at}", "uint64_t", length=views.WORDS) for at in places]
        self._name, self._arguments = (
            f"slang_{adapter.title}",
            Arguments((*addresses, *words, *numbers)),
        )
        self.out = Writer.for_shader("users", adapter.name)
        self._arguments.declare(self.out)

    def head(self, threads: int, more: str = "") -> str:
        parameters = f"{self._arguments.parameter}, uint3 id : SV_GroupID{more}"
        return f'[shader("compute")] [numthreads({threads}, 1, 1)]\nvoid {self._name}({parameters})'

    def shader(self, threads: int) -> Shader:
        return Shader(self._name, self.out.text(), threads, arguments=self._arguments)


def call_of(adapter: Adapter, scalars: list[str], addresses: Sequence[str] = ()) -> str:
    addresses = addresses or [f"args.address{at}" for at in range(len(adapter.views))]
    made = (f"View_({each}, args.spare, args.view{at})" for at, each in enumerate(addresses))
    return f"{adapter.name}({', '.join([*scalars, *made])})"


def loop_over_threads(adapter: Adapter, count: str) -> str:
    """For a serial device. A thread that waits at a barrier leaves the rest to another fiber."""
    if adapter.mentions("WithGroupSync"):
        return f"for (uint thread; takeThread_({count}, thread);)"
    return f"for (uint thread = 0; thread < {count}; thread++)"


def _components(adapter: Adapter) -> list[Slot]:
    return [slot for slot in adapter.operands if not slot.is_view for _ in range(slot.width)]


def _scalars(adapter: Adapter) -> list[Argument]:
    """One for each component. Integers of any type come through torch as signed ones."""
    return [
        Argument("scalar", f"number{at}", "uint64_t", _FORMATS.get(slot.numbers.carrier, "q"))
        for at, slot in enumerate(_components(adapter))
    ]


def _decoded(adapter: Adapter) -> list[str]:
    slots = enumerate(_components(adapter))
    return [f"{element_of(slot)}.decode(args.number{at})" for at, slot in slots]


@functools.cache
def for_launch(adapter: Adapter, threads: int, whole_subgroups: bool) -> Shader:
    """Calls a kernel in each thread. `threads` is 0 where a block's size is given at the launch.

    The numbers are the block's and the grid's sizes, and then the bits of each component.
    """
    scalars = _decoded(adapter)
    sizes = [Argument("size", name, "uint", "I", length=3) for name in ("block", "grid")]
    entry = EntryPoint(adapter, [], sizes + _scalars(adapter))
    out, local = entry.out, ", uint local : SV_GroupIndex" if threads else ""
    with out.block(entry.head(threads or 1, local)):
        out.line("let args = passed.get();")
        out.line("#ifndef CUDA")
        for name in ("block", "grid"):
            out.line(f"let {name} = uint3(args.{name}[0], args.{name}[1], args.{name}[2]);")
        out.line("if (isSurplus(groupIndex(id), grid.x * grid.y * grid.z)) return;")
        if threads:
            # Waves must be runs of threads, as on CUDA.
            out.line(f"let thread = {'uint(threadIndex())' if whole_subgroups else 'local'};")
        else:
            out.line(loop_over_threads(adapter, "block.x * block.y * block.z"))
        out.line("#endif")
        with out.block(""):
            out.line("#ifndef CUDA\nplaceThread_(thread, block, groupIndex(id), grid);\n#endif")
            out.line(f"{call_of(adapter, scalars)};")
    return entry.shader(threads)


def for_analysis(adapter: Adapter, address: str) -> Shader:
    """Calls it once, on unknown numbers. `address` makes a view's address from its position."""
    scalars = _decoded(adapter)
    sizes = [Argument("size", name, "uint3", "3I") for name in ("block", "grid")]
    entry = EntryPoint(
        adapter, [], [Argument("size", "place", "uint64_t"), *sizes, *_scalars(adapter)]
    )
    out = entry.out
    with out.block(entry.head(1)):
        out.line("let args = passed.get();")
        out.line("#ifndef CUDA")
        out.line("placeThread_(id.x, args.block, id.y, args.grid);")
        out.line("#endif")
        addresses = [address.format(at) for at in range(len(adapter.views))]
        out.line(f"let results = {call_of(adapter, scalars, addresses)};")
        out.line("#ifdef CUDA")
        out.line(f"*({adapter.name}_Results*)args.place = results;")
        out.line("#endif")
    return entry.shader(1)
