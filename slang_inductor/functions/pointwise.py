"""The shader that calls a function, or its derivative, at each point of a batch."""

import functools
from typing import NamedTuple

from slang_inductor.codegen.arguments import Argument
from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.codegen.shader import Shader
from slang_inductor.functions import entries
from slang_inductor.functions.adapters import Adapter, Slot

THREADS = 128

EACH, SUMMED, UNWANTED = range(3)
"""What is needed of a result: its value at each point, their sum into its operand's shape, or
nothing."""


class Manner(NamedTuple):
    threads: int = THREADS
    whole_subgroups: bool = True
    places_threads: bool = False
    """Whether a point is a thread that knows its group, also on a serial device."""
    has_needs: bool = False
    sums_in_groups: bool = False
    reports_faults: bool = True


def _offset(name: str, rank: int) -> str:
    return " + ".join(f"axis{axis} * args.{name}_{axis}" for axis in range(rank))


def _numbers(adapter: Adapter, rank: int, manner: Manner) -> list[str]:
    """The count of points, a group's share of them, and the sizes of all but the first dimension.
    Then each tensor's strides: an operand's in those dimensions and in its own, a view's in bytes.
    """
    names = ["points", "share", *(f"size{axis}" for axis in range(1, rank))]
    for at, slot in enumerate(adapter.inputs):
        names += [f"stride{at}_{axis}" for axis in range(rank + len(slot.numbers.shape))]
    for at, slot in enumerate(adapter.views):
        names += [f"step{at}_{axis}" for axis in range(rank) if slot.own_rank is not None]
    for at in range(len(adapter.outputs) * manner.has_needs):
        names += [*(f"outStride{at}_{axis}" for axis in range(rank)), f"need{at}"]
    for tensor in _summable(adapter, manner):
        names += [f"{tensor}Slot", f"{tensor}Count"]
    return [*names, "sums"]


def _summable(adapter: Adapter, manner: Manner) -> list[str]:
    """The addresses of the results, and of the views' gradients."""
    results = [f"out{at}" for at in range(len(adapter.outputs))]
    views = [f"address{at}" for at, slot in enumerate(adapter.views) if slot.derivative]
    return [*results, *views] if manner.sums_in_groups else []


@functools.cache
def for_points(
    adapter: Adapter, rank: int, serial: bool, wide: bool, manner: Manner | None = None
) -> Shader:
    """A result of which each value is needed is contiguous."""
    manner = manner or Manner()
    addresses = [
        Argument("address", f"in{at}", f"Input<{entries.element_of(slot)}>")
        for at, slot in enumerate(adapter.inputs)
    ]
    for at, slot in enumerate(adapter.outputs):
        kind = "uint64_t" if manner.has_needs else f"Output<{entries.element_of(slot)}>"
        addresses.append(Argument("address", f"out{at}", kind))
    numbers = [Argument("size", each, "int64_t", "q") for each in _numbers(adapter, rank, manner)]
    entry = entries.EntryPoint(adapter, addresses, numbers)
    out, threads = entry.out, 1 if serial else manner.threads
    if manner.sums_in_groups:
        out.line("export static const bool SUMS_IN_GROUPS_ = true;")
    if not manner.reports_faults:
        out.line("export static const bool REPORTS_FAULTS_ = false;")

    with out.block(
        entry.head(threads, "" if manner.whole_subgroups else ", uint local : SV_GroupIndex")
    ):
        out.line("let args = passed.get();")
        out.line("let first = int64_t(groupIndex(id)) * args.share;")
        out.line("let end = min(first + args.share, args.points);")
        out.line(f"let lane = {'uint(threadIndex())' if manner.whole_subgroups else 'local'};")
        if manner.sums_in_groups:
            out.line(f"clearSums_(args.sums, lane, {threads});")
        loop = "if (point < end)"
        if serial and manner.places_threads:
            loop = entries.loop_over_threads(adapter, "uint(end - first)")
        else:
            out.line("var point = first + lane;")
            if serial or manner.sums_in_groups:
                loop = f"for (; point < end; point += {threads})"
        with out.block(loop):
            if manner.places_threads:
                out.line("let point = first + thread;" if serial else "let thread = lane;")
                block, grid = f"uint3({manner.threads}, 1, 1)", "uint3(1u << 31, 1, 1)"
                out.line(f"#ifndef CUDA\nplaceThread_(thread, {block}, groupIndex(id), {grid});")
                out.line("#endif")
            _print_point(out, adapter, rank, "uint64_t" if wide else "uint", manner)
        for each in _summable(adapter, manner):
            where = f"args.{each}, args.{each}Slot, args.{each}Count"
            out.line(f"deliverSums_({where}, lane, {threads});")
    return entry.shader(threads)


def _print_point(out: Writer, adapter: Adapter, rank: int, integer: str, manner: Manner) -> None:
    def address(name: str) -> str:
        is_summable = name in _summable(adapter, manner)
        return f"placeOfSums_(args.{name}, args.{name}Slot)" if is_summable else f"args.{name}"

    out.line(f"var rest = {integer}(point);")
    for axis in range(rank - 1, 0, -1):
        out.line(f"let axis{axis} = int64_t(rest % {integer}(args.size{axis}));")
        out.line(f"rest /= {integer}(args.size{axis});")
    out.line("let axis0 = int64_t(rest);")
    scalars = []
    for at, slot in enumerate(adapter.inputs):
        for component in slot.components():
            own = (f" + {n} * args.stride{at}_{rank + axis}" for axis, n in enumerate(component))
            scalars.append(f"args.in{at}.load({_offset(f'stride{at}', rank)}{''.join(own)})")
    views = [
        address(f"address{at}")
        + ("" if slot.own_rank is None else f" + uint64_t({_offset(f'step{at}', rank)})")
        for at, slot in enumerate(adapter.views)
    ]
    out.line(f"let results = {entries.call_of(adapter, scalars, views)};")
    for at, (slot, names) in enumerate(adapter.outputs.items()):
        values = [f"results.{name}" for name in names]
        if manner.has_needs:
            offset = f"sizeof({slot.numbers.carrier}) * uint64_t({_offset(f'outStride{at}', rank)})"
            _print_as_needed(
                out, slot, values, f"{address(f'out{at}')} + {offset}", f"args.need{at}"
            )
        for n, value in enumerate([] if manner.has_needs else values):
            out.line(f"args.out{at}.store(point * {slot.width} + {n}, {value});")


def _print_as_needed(out: Writer, slot: Slot, values: list[str], place: str, need: str) -> None:
    kind = slot.numbers.carrier
    with out.block(f"if ({need} != {UNWANTED})"):
        out.line(f"{kind} values[{slot.width}] = {{ {', '.join(values)} }};")
        with out.block(f"for (uint n = 0; n < {slot.width}; n++)"):
            out.line(f"let place = {place} + sizeof({kind}) * n;")
            if kind == "float":
                out.line(f"if ({need} == {SUMMED}) accumulate_(place, values[n]);")
            out.line(f"if ({need} == {EACH}) storeAt_(place, values[n]);")
