"""One kernel's programs. Sizes fall into a few classes, each with its own schedule."""

import logging
from collections.abc import Sequence

from slang_inductor.codegen.program import Program, generate
from slang_inductor.ir import Kernel, Range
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

    def program(self, sizes: Sequence[int], misaligned: frozenset[str] = frozenset()) -> Program:
        classes = tuple(map(size_class, sizes))
        if (program := self.programs.get((classes, misaligned))) is None:
            facts = dict(zip(self.kernel.sizes, classes, strict=True))
            program = generate(self.kernel, facts, self.device.capabilities, misaligned)
            self.programs[classes, misaligned] = program
            for dispatch in program.dispatches:
                _log.debug("%s\n%s", program.schedule, dispatch.shader.source)
        return program
