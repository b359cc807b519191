"""One kernel's programs. Sizes fall into a few classes, each with its own schedule."""

import functools
import logging
from collections.abc import Sequence

from slang_inductor.codegen.program import Program, generate
from slang_inductor.ir import Kernel, Range, Store, range_of
from slang_inductor.runtime.device import Device

_log = logging.getLogger(__name__)

# Enough for a 16-byte access to 16-bit floats.
_USEFUL_DIVISOR = 8


def size_class(size: int) -> Range:
    """Everything up to the next power of two, and whether wide accesses divide it."""
    bound = 1 << max(abs(size) - 1, 0).bit_length()
    return Range(-bound if size < 0 else 0, bound, 1 if size % _USEFUL_DIVISOR else _USEFUL_DIVISOR)


class Variants:
    def __init__(self, device: Device, hints: tuple[int, ...], kernel: Kernel) -> None:
        """`hints` are the sizes of the call that the graph was compiled for."""
        self.device = device
        self.hints = hints
        self.kernel = kernel
        self.programs: dict[object, Program] = {}
        self.spans = functools.lru_cache(maxsize=16)(self._spans)

    def _spans(self, sizes: tuple[int, ...]) -> list[tuple[str, bool, range]]:
        """For each access: its buffer, whether it stores, and bytes that include all it touches."""
        kernel = self.kernel
        known = dict(zip(kernel.sizes, sizes, strict=True))
        facts = kernel.with_axes({name: Range.exactly(size) for name, size in known.items()})
        spans = []
        for access in kernel.accesses if kernel.rows.evaluate(known) else ():
            reach, size = range_of(access.index, facts), access.dtype.itemsize
            part = range(reach.low * size, (reach.high + 1) * size)
            spans.append((access.buffer, isinstance(access, Store), part))
        return spans

    def program(self, sizes: Sequence[int], misaligned: frozenset[str] = frozenset()) -> Program:
        classes = tuple(map(size_class, sizes))
        if (program := self.programs.get((classes, misaligned))) is None:
            facts = dict(zip(self.kernel.sizes, classes, strict=True))
            program = generate(self.kernel, facts, self.device.capabilities, misaligned)
            self.programs[classes, misaligned] = program
            for dispatch in program.dispatches:
                _log.debug("%s\n%s", program.schedule, dispatch.shader.source)
        return program
