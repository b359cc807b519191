"""Whole shaders around an adapter, for calls that are not fused into a graph's kernel.

Their arguments are 8 bytes each: every address, and then every number.
"""

import functools

from slang_inductor.codegen.expressions import element_type
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.writer import Writer
from slang_inductor.functions import views
from slang_inductor.functions.adapters import Adapter, Slot
from slang_inductor.ir import DType

POINTS_IN_A_LOOP = 2048
THREADS = 128


def _element(slot: Slot) -> str:
    return element_type(DType[str(slot.numbers.dtype).removeprefix("torch.").upper()])


def _begin(adapter: Adapter, addresses: list[str], numbers: list[str]) -> Writer:
    out, count = Writer(), len(adapter.views)
    for module in ("elements", "launch", "storage", "users", adapter.name):
        out.line(f"import {module};")
    with out.block("struct Arguments"):
        for field in (*addresses, *(f"uint64_t address{at}" for at in range(count))):
            out.line(f"{field};")
        out.line("uint64_t spare;" * bool(count))
        for field in (*(f"uint64_t view{at}[{views.WORDS}]" for at in range(count)), *numbers):
            out.line(f"{field};")
    return out


def _head(adapter: Adapter, threads: int, more: str = "") -> str:
    parameters = f"uniform Passed<Arguments> passed, uint3 id : SV_GroupID{more}"
    attributes = f'[shader("compute")] [numthreads({threads}, 1, 1)]'
    return f"{attributes}\nvoid slang_{adapter.title}({parameters})"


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
    addresses = [f"Input<{_element(slot)}> in{at}" for at, slot in enumerate(operands)]
    addresses += [f"Output<{_element(slot)}> out{at}" for at, slot in enumerate(results)]
    numbers = ["int64_t points", *(f"int64_t size{axis}" for axis in range(1, rank))]
    for at, slot in enumerate(operands):
        numbers += [f"int64_t stride{at}_{axis}" for axis in range(rank + len(slot.numbers.shape))]

    out, threads = _begin(adapter, addresses, numbers), 1 if serial else THREADS
    integer = "uint64_t" if wide else "uint"
    with out.block(_head(adapter, threads)):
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
    return Shader(f"slang_{adapter.title}", out.text(), threads)


def _decoded(adapter: Adapter) -> list[str]:
    slots = (slot for slot in adapter.operands if not slot.is_view)
    elements = (_element(slot) for slot in slots for _ in range(slot.width))
    return [f"{element}.decode(args.number{at})" for at, element in enumerate(elements)]


@functools.cache
def for_launch(adapter: Adapter, threads: int, whole_subgroups: bool) -> Shader:
    """Calls a kernel in each thread. `threads` is 0 where a block's size is given at the launch.

    The numbers are the block's and the grid's sizes, and then the bits of each component.
    """
    scalars = _decoded(adapter)
    numbers = [
        "uint block[3]",
        "uint grid[3]",
        *(f"uint64_t number{n}" for n in range(len(scalars))),
    ]
    out = _begin(adapter, [], numbers)
    with out.block(_head(adapter, threads or 1, ", uint local : SV_GroupIndex" * bool(threads))):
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
    return Shader(f"slang_{adapter.title}", out.text(), threads)


def for_analysis(adapter: Adapter, address: str) -> Shader:
    """Calls it once, on unknown numbers. `address` makes a view's address from its position."""
    scalars = _decoded(adapter)
    numbers = ["uint64_t place", "uint3 block", "uint3 grid"]
    out = _begin(adapter, [], [*numbers, *(f"uint64_t number{n}" for n in range(len(scalars)))])
    with out.block(_head(adapter, 1)):
        out.line("let args = passed.get();")
        out.line("#ifndef CUDA")
        out.line("placeThread_(id.x, args.block, id.y, args.grid);")
        out.line("#endif")
        out.line(f"let results = {_call(adapter, scalars, address)};")
        out.line("#ifdef CUDA")
        out.line(f"*({adapter.name}_Results*)args.place = results;")
        out.line("#endif")
    return Shader(f"slang_{adapter.title}", out.text(), 1)
