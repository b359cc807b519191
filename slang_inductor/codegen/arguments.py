"""The layout of a shader's arguments. Its Slang struct, and each host's packing, follow from it."""

import itertools
import struct
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from slang_inductor.codegen.printing.expressions import element_type
from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.ir import DType, Kernel

_SCALAR_FORMATS = {DType.FLOAT32: "f4x", DType.FLOAT64: "d", DType.UINT64: "Q"}


@dataclass(frozen=True)
class Argument:
    kind: Literal["address", "status", "size", "scalar"]
    """A status is the address of the word in which a kernel reports a failed check."""
    name: str
    slang_type: str
    format: str = "Q"
    """For `struct`. A scalar of any type fills 8 bytes, which the shader decodes."""
    length: int | None = None
    """Set for an array."""


@dataclass(frozen=True)
class Arguments:
    """Addresses come first, so that a host can pass them apart from the numbers.

    >>> arguments = Arguments((
    ...     Argument("address", "in0", "Input<Float32>"),
    ...     Argument("size", "size0", "int64_t", "q"),
    ...     Argument("scalar", "scalar0", "int64_t", "f4x"),
    ... ))
    >>> arguments.offsets, arguments.packing.format
    ((0, 8, 16), 'Qqf4x')

    A batch serves several launches with one grid. It has each one's first group, and then each
    one's arguments:

    >>> Arguments(arguments.fields, batch=2).packing.format
    'QQQqf4xQqf4x'
    """

    fields: tuple[Argument, ...] = ()
    batch: int = 0

    def names(self, *kinds: str) -> list[str]:
        return [field.name for field in self.fields if field.kind in kinds]

    @cached_property
    def _formats(self) -> list[str]:
        return [field.format * (field.length or 1) for field in self.fields]

    @property
    def offsets(self) -> tuple[int, ...]:
        """Of each field, in bytes."""
        return tuple(itertools.accumulate(map(struct.calcsize, self._formats), initial=0))[:-1]

    @property
    def packing(self) -> struct.Struct:
        return struct.Struct("Q" * self.batch + "".join(self._formats) * (self.batch or 1))

    @property
    def parameter(self) -> str:
        """The entry point's, whose types are in `launch.slang`."""
        passed = f"Batch<Arguments, {self.batch}>" if self.batch else "Passed<Arguments>"
        return f"uniform {passed} passed"

    def declare(self, out: Writer) -> None:
        with out.block("struct Arguments"):
            for field in self.fields:
                shape = f"[{field.length}]" if field.length else ""
                out.line(f"{field.slang_type} {field.name}{shape};")
        out.line()


def arguments_of(
    kernel: Kernel, streamed: Container[str] = (), batch: int = 0, overlaps: bool = False
) -> Arguments:
    """The `streamed` buffers are read once, so their lines need not stay in the cache."""
    # CUDA's assembler would move a load of constant memory before the wait for earlier kernels.
    streamed = kernel.buffers if overlaps else streamed
    fields = []
    for name, dtype in kernel.buffers.items():
        storage = "Output" if name in kernel.writes else "Stream" if name in streamed else "Input"
        fields.append(Argument("address", name, f"{storage}<{element_type(dtype)}>"))
    if kernel.checks:
        fields.append(Argument("status", "status", "Status"))
    fields += [Argument("size", name, "int64_t", "q") for name in kernel.sizes]
    fields += [
        Argument("scalar", scalar.name, "int64_t", _SCALAR_FORMATS.get(scalar.dtype, "q"))
        for scalar in kernel.scalars
    ]
    return Arguments(tuple(fields), batch)
