"""A SPIR-V module that is being edited. Numbers are from the SPIR-V specification."""

import array
import enum
import struct
from collections.abc import Iterable, Iterator

HEADER_WORDS, ID_BOUND = 5, 3

Instruction = list[int]
"""Its opcode, followed by its operands."""


class Opcode(enum.IntEnum):
    NAME = 5
    MEMBER_NAME = 6
    ENTRY_POINT = 15
    TYPE_VOID = 19
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_MATRIX = 24
    TYPE_ARRAY = 28
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    CONSTANT = 43
    CONSTANT_COMPOSITE = 44
    FUNCTION = 54
    FUNCTION_PARAMETER = 55
    FUNCTION_CALL = 57
    VARIABLE = 59
    LOAD = 61
    STORE = 62
    ACCESS_CHAIN = 65
    IN_BOUNDS_ACCESS_CHAIN = 66
    VECTOR_EXTRACT_DYNAMIC = 77
    VECTOR_INSERT_DYNAMIC = 78
    I_ADD = 128
    I_SUB = 130
    I_MUL = 132
    U_DIV = 134
    S_DIV = 135
    U_MOD = 137
    S_REM = 138
    SELECT = 169
    U_LESS_THAN = 176
    LABEL = 248
    RETURN_VALUE = 254


_TYPES = {*range(Opcode.TYPE_VOID, 39), 4456}  # The last is a cooperative matrix.


def instructions(words: "array.array[int]") -> Iterator[Instruction]:
    at = HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield [opcode, *words[at + 1 : at + length]]
        at += length


def assembled(original: "array.array[int]", code: Iterable[Instruction]) -> bytes:
    result = original[:HEADER_WORDS]
    for opcode, *operands in code:
        result.extend(((len(operands) + 1) << 16 | opcode, *operands))
    return result.tobytes()


def _text(words: list[int]) -> str:
    return struct.pack(f"{len(words)}I", *words).partition(b"\0")[0].decode(errors="replace")


class SpirvModule:
    def __init__(self, binary: bytes) -> None:
        self._words = array.array("I", binary)
        self.head: list[Instruction] = []
        """All that comes before the functions."""
        self.functions: dict[int, list[Instruction]] = {}
        self.types: dict[int, Instruction] = {}
        self.type_of: dict[int, int] = {}
        section = self.head
        for each in instructions(self._words):
            if each[0] == Opcode.FUNCTION:
                section = self.functions[each[2]] = []
            section.append(each)
            if each[0] in _TYPES:
                self.types[each[1]] = each
            elif len(each) > 2 and each[1] in self.types:  # Only a result's type comes first.
                self.type_of[each[2]] = each[1]
        self.constants = {each[2]: each[3:] for each in self.head if each[0] == Opcode.CONSTANT}
        self.names = {each[1]: _text(each[2:]) for each in self.head if each[0] == Opcode.NAME}
        self.member_names = {
            (each[1], each[2]): _text(each[3:])
            for each in self.head
            if each[0] == Opcode.MEMBER_NAME
        }
        # SPIR-V allows only one declaration of a scalar or a vector.
        self._declared = {(each[0], *each[2:]): kind for kind, each in self.types.items()}

    def binary(self) -> bytes:
        bodies = (each for body in self.functions.values() for each in body)
        return assembled(self._words, [*self.head, *bodies])

    def new_id(self) -> int:
        self._words[ID_BOUND] += 1
        return self._words[ID_BOUND] - 1

    def type(self, opcode: int, *operands: int) -> int:
        if (key := (opcode, *operands)) not in self._declared:
            kind = self._declared[key] = self.new_id()
            self.types[kind] = [opcode, kind, *operands]
            self.head.append(self.types[kind])
        return self._declared[key]

    def integer(self, kind: int, value: int) -> int:
        """A constant that is not negative. A vector has it in each component."""
        if (key := (Opcode.CONSTANT, kind, value)) not in self._declared:
            form, _, first, second = self.types[kind]
            if form == Opcode.TYPE_VECTOR:
                opcode, parts = Opcode.CONSTANT_COMPOSITE, [self.integer(first, value)] * second
            else:
                opcode, parts = Opcode.CONSTANT, [value, 0] if first == 64 else [value]
            self._declared[key] = self.new_id()
            self.head.append([opcode, kind, self._declared[key], *parts])
        return self._declared[key]

    def value_of(self, constant: int) -> int | None:
        """Its bits, or None if it is no constant."""
        words = self.constants.get(constant)
        return None if words is None else sum(word << 32 * at for at, word in enumerate(words))

    def booleans_like(self, kind: int) -> int:
        boolean = self.type(Opcode.TYPE_BOOL)
        form, *_, count = self.types[kind]
        return (
            self.type(Opcode.TYPE_VECTOR, boolean, count) if form == Opcode.TYPE_VECTOR else boolean
        )

    def count_of(self, kind: int) -> int | None:
        """The items of a vector, a matrix or a fixed array."""
        form, *_, last = self.types[kind]
        if form in (Opcode.TYPE_VECTOR, Opcode.TYPE_MATRIX):
            return last
        return self.value_of(last) if form == Opcode.TYPE_ARRAY else None

    def bytes_of(self, kind: int) -> int:
        """Without padding."""
        form, _, *parts = self.types[kind]
        if form == Opcode.TYPE_STRUCT:
            return sum(map(self.bytes_of, parts))
        if count := self.count_of(kind):
            return count * self.bytes_of(parts[0])
        return parts[0] // 8 if form in (Opcode.TYPE_INT, Opcode.TYPE_FLOAT) else 4

    def pointee(self, pointer: int) -> int:
        return self.types[self.type_of[pointer]][3]

    def called_from(self, roots: Iterable[int]) -> list[int]:
        """Those functions, and all that they lead to."""
        found = list(roots)
        seen = set(found)
        for function in found:
            callees = {
                each[3] for each in self.functions[function] if each[0] == Opcode.FUNCTION_CALL
            }
            found += sorted(callees - seen)
            seen |= callees
        return found
