"""The digest under which a kernel's tuning records are stored. It is part of their format.

It covers the kernel's text as format 1 spelt it, so a change of the IR or of `ir.describe` must be
undone here. The tests hold records that the first release wrote.
"""

import dataclasses
from collections.abc import Iterable

from slang_inductor.ir import Kernel, Range, as_reduction, describe
from slang_inductor.toolchain.cache import digest


def kernel_key(kernel: Kernel, sizes: Iterable[Range], misaligned: frozenset[str]) -> str:
    classes = [dataclasses.astuple(each) for each in sizes]
    dtypes = [*map(str, kernel.buffers.values())]
    return digest(_text(kernel), dtypes, classes, sorted(misaligned))[:32]


def _text(kernel: Kernel) -> str:
    kernel = dataclasses.replace(as_reduction(kernel), name="")
    attention = kernel.algorithm
    if attention is None or attention.name != "attention":
        return describe(kernel)
    # Format 1 listed its axes as reduced ones, and its operands without their roles.
    lines = describe(dataclasses.replace(kernel, reduced=attention.axes)).splitlines()
    at = kernel.values.index(attention)
    *flags, part = attention.options
    operands = ", ".join(f"%{operand}" for operand in attention.operands)
    lines[1 + at] = f"  %{at} = {' '.join([*flags, 'attention', part])}({operands})"
    return "\n".join(lines)
