"""Whole shaders around an adapter, for calls that are not fused into a graph's kernel."""

import functools

from slang_inductor.codegen.arguments import Argument, Arguments
from slang_inductor.codegen.printing.expressions import element_type
from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.codegen.shader import Shader
from slang_inductor.dtypes import from_torch
from slang_inductor.functions import views
from slang_inductor.functions.adapters import Adapter, Slot

POINTS_IN_A_LOOP = 2048
THREADS = 128
_FORMATS = {"float": "f4x", "double": "d"}


def _element(slot: Slot) -> str:
    return element_type(from_torch(slot.numbers.dtype))


def _size(name: str) -> Argument:
    return Argument("size", name, "int64_t", "q")


class _Entry:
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


def _call(adapter: Adapter, scalars: list[str], address: str = "args.address{}") -> str:
    made = (
        f"View_({address.format(at)}, args.spare, args.view{at})"
        for at in range(len(adapter.views))
    )
    return f"{adapter.name}({', '.join([*scalars, *made])})"


@functools.cache
def for_points(adapter: Adapter, rank: int, serial: bool, wide: bool) -> Shader:
    """Calls a function at each point. The results are contiguous.

    The numbers are the count of points; the sizes of all but the first of `rank` dimensions; and
    for each operand its strides, in those dimensions and then in its own.
    """
    operands = [slot for slot in adapter.operands if not slot.is_view]
    results = [slot for slot in adapter.results if not slot.is_view]
    addresses = [
        Argument("address", f"{name}{at}", f"{storage}<{_element(slot)}>")
        for name, storage, slots in (("in", "Input", operands), ("out", "Output", results))
        for at, slot in enumerate(slots)
    ]
    numbers = ["points", *(f"size{axis}" for axis in range(1, rank))]
    for at, slot in enumerate(operands):
        numbers += [f"stride{at}_{axis}" for axis in range(rank + len(slot.numbers.shape))]

    entry = _Entry(adapter, addresses, [*map(_size, numbers)])
    out, threads = entry.out, 1 if serial else THREADS
    integer = "uint64_t" if wide else "uint"
    with out.block(entry.head(threads)):
        out.line("let args = passed.get();")
        out.line(f"let share = {POINTS_IN_A_LOOP if serial else threads};")
        out.line("let first = int64_t(groupIndex(id)) * share;")
        out.line("let end = min(first + share, args.points);")
        out.line("var point = first + threadIndex();")
        with out.block("for (; point < end; point++)" if serial else "if (point < end)"):
            out.line(f"var rest = {integer}(point);")
            for axis in range(rank - 1, 0, -1):
                out.line(f"let axis{axis} = int64_t(rest % {integer}(args.size{axis}));")
                out.line(f"rest /= {integer}(args.size{axis});")
            out.line("let axis0 = int64_t(rest);")
            scalars = []
            for at, slot in enumerate(operands):
                for component in slot.components():
                    index = [*(f"axis{axis}" for axis in range(rank)), *component]
                    terms = (f"{each} * args.stride{at}_{axis}" for axis, each in enumerate(index))
                    scalars.append(f"args.in{at}.load({' + '.join(terms)})")
            out.line(f"let results = {_call(adapter, scalars)};")
            places = ((at, s.width, n) for at, s in enumerate(results) for n in range(s.width))
            for field, (at, count, n) in enumerate(places):
                out.line(f"args.out{at}.store(point * {count} + {n}, results.r{field});")
    return entry.shader(threads)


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
    return [f"{_element(slot)}.decode(args.number{at})" for at, slot in slots]


@functools.cache
def for_launch(adapter: Adapter, threads: int, whole_subgroups: bool) -> Shader:
    """Calls a kernel in each thread. `threads` is 0 where a block's size is given at the launch.

    The numbers are the block's and the grid's sizes, and then the bits of each component.
    """
    scalars = _decoded(adapter)
    sizes = [Argument("size", name, "uint", "I", length=3) for name in ("block", "grid")]
    entry = _Entry(adapter, [], sizes + _scalars(adapter))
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
            out.line("for (uint thread = 0; thread < block.x * block.y * block.z; thread++)")
        out.line("#endif")
        with out.block(""):
            out.line("#ifndef CUDA\nplaceThread_(thread, block, groupIndex(id), grid);\n#endif")
            out.line(f"{_call(adapter, scalars)};")
    return entry.shader(threads)


def for_analysis(adapter: Adapter, address: str) -> Shader:
    """Calls it once, on unknown numbers. `address` makes a view's address from its position."""
    scalars = _decoded(adapter)
    sizes = [Argument("size", name, "uint3", "3I") for name in ("block", "grid")]
    entry = _Entry(adapter, [], [Argument("size", "place", "uint64_t"), *sizes, *_scalars(adapter)])
    out = entry.out
    with out.block(entry.head(1)):
        out.line("let args = passed.get();")
        out.line("#ifndef CUDA")
        out.line("placeThread_(id.x, args.block, id.y, args.grid);")
        out.line("#endif")
        out.line(f"let results = {_call(adapter, scalars, address)};")
        out.line("#ifdef CUDA")
        out.line(f"*({adapter.name}_Results*)args.place = results;")
        out.line("#endif")
    return entry.shader(1)
