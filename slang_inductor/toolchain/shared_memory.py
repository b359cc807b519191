"""How much shared memory a SPIR-V module declares. A driver need not check that it has so much."""

import array

from slang_inductor.toolchain.spirv_module import Opcode, SpirvModule, assembled, instructions

_GROUP_STORAGE = 4


def shared_bytes(binary: bytes) -> int:
    """With each number at a multiple of its size, which is the least that a driver may take."""
    words = array.array("I", binary)
    head = []
    for each in instructions(words):  # The functions are most of a module, and have none.
        if each[0] == Opcode.FUNCTION:
            break
        head.append(each)
    module = SpirvModule(assembled(words, head))
    shared = (each for each in head if each[0] == Opcode.VARIABLE and each[3] == _GROUP_STORAGE)
    return sum(_layout(module, module.pointee(each[2]))[0] for each in shared)


def _layout(module: SpirvModule, kind: int) -> tuple[int, int]:
    """A type's size and alignment."""
    form, _, *parts = module.types[kind]
    if count := module.count_of(kind):
        size, alignment = _layout(module, parts[0])
        return count * size, alignment
    if form != Opcode.TYPE_STRUCT:
        return module.bytes_of(kind), module.bytes_of(kind)
    end, widest = 0, 1
    for size, alignment in (_layout(module, part) for part in parts):
        end, widest = end + -end % alignment + size, max(widest, alignment)
    return end + -end % widest, widest
