"""What a user's compiled code does: which views it reads and writes, and whether threads talk.

The code is compiled to optimised SPIR-V, with a recognisable constant in each view's address, and
those are followed to the loads and stores. What cannot be told counts as read and written.
"""

import array
import collections
import functools
import re
from dataclasses import dataclass

from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import CompileError
from slang_inductor.functions import entries
from slang_inductor.functions.adapters import Adapter
from slang_inductor.toolchain import slang
from slang_inductor.toolchain.base import COMMON_FLAGS, Toolchain
from slang_inductor.toolchain.spirv_module import instructions

# The top 16 bits of the first view's address. Folding an offset into it leaves them.
_MARK = 0x5A00

# Numbers from the SPIR-V specification.
_INTEGER, _ARRAY, _STRUCT, _POINTER, _VECTOR = 21, 28, 30, 32, 23
_TYPES, _CONSTANT, _VARIABLE, _PHYSICAL = range(19, 39), 43, 59, 5349
_SAME_MEMORY = {65, 66, 67, 70, 83}  # access chains, and a copy of a pointer
_LOADS, _STORES = {61, 227, 4457}, {62, 228, 4458}  # plain, atomic, and of cooperative matrices
_UPDATES = {*range(229, 243), 5614, 5615, 6035}
_NOT_FOLLOWED = {57, 63, 64}  # a call, and copies of memory

_VIEWS_IN_SLANG = r"TensorView|\.(store|Interlocked|data_ptr)|\][\w.\s]*[-+*/|&^]?=[^=]"
_TALK_IN_SLANG = r"Wave|Quad|groupshared|Barrier|cuda(Thread|Block)|__intrinsic_asm"
_TALK_IN_CUDA = rb"[wW]ave|__(shfl|ballot|any|all|match|sync|activemask|shared__)|(thread|block)Idx"


@dataclass(frozen=True)
class Access:
    """Positions among the adapter's views."""

    reads: frozenset[int]
    writes: frozenset[int]
    known: bool = True


class _Analyser(Toolchain):
    target = identity = "analysis"

    def _compile(self, shader: Shader) -> bytes:
        defines = ("-DVULKAN", "-DSUBGROUP_SIZE=32", "-DFLOAT32_ATOMICS", "-DANALYSIS")
        # Asked to keep denormals, the optimiser folds no floats. It would take `x * 0` for 0.
        flags = ("-target", "spirv", "-O3", "-denorm-mode-fp32", "preserve", *defines)
        try:
            return slang.translate(shader.source, (*flags, *COMMON_FLAGS))
        except CompileError:  # It may be for CUDA alone. If not, its launch will say what is wrong.
            return b"none"


class _Untraceable(Exception):
    pass


def _may_write_unseen(code: str) -> bool:
    """Of code that differs between targets, only SPIR-V's is analysed."""
    return "__target_switch" in code and bool(re.search(_VIEWS_IN_SLANG, code))


@functools.cache
def access_of(adapter: Adapter) -> Access:
    everything = frozenset(range(len(adapter.views)))
    if any(map(_may_write_unseen, adapter.sources.code_behind(adapter.signature.call))):
        return Access(everything, everything, known=False)
    address = f"(({_MARK}ull + {{0}} << 48) + args.address{{0}})"
    module = _Analyser().build(entries.for_analysis(adapter, address))
    try:
        reads, writes = _Flow(module).accesses()
    except _Untraceable:
        return Access(everything, everything, known=False)
    return Access(everything & reads, everything & writes)


@functools.cache
def threads_talk(adapter: Adapter) -> bool:
    """Whether its result may depend on which threads run beside it."""
    if not re.search(_TALK_IN_SLANG, adapter.sources.code):
        return False
    flags = ("-target", "cuda", "-DCUDA", "-DSUBGROUP_SIZE=32", *COMMON_FLAGS)
    try:
        code = slang.translate(entries.for_analysis(adapter, "0").source, flags)
    except CompileError:
        return True
    return bool(re.search(_TALK_IN_CUDA, code.partition(b"__global__")[0]))


class _Flow:
    """For each id, the views that it may point into. Order and conditions are ignored."""

    def __init__(self, module: bytes) -> None:
        self._code = [*instructions(array.array("I", module))]
        if not self._code or any(opcode in _NOT_FOLLOWED for opcode, *_ in self._code):
            raise _Untraceable
        self._views: dict[int, set[int]] = collections.defaultdict(set)
        self._physical: set[int] = set()
        self._variables: dict[int, int] = {}
        flows = self._flows()
        while growing := [(a, b) for a, b in flows if not self._views[a] <= self._views[b]]:
            for source, target in growing:
                self._views[target] |= self._views[source]

    def _flows(self) -> list[tuple[int, int]]:
        """An operand that is really a literal can only add a needless flow."""
        carriers, physical_types, flows = set[int](), set[int](), []
        for opcode, *operands in self._code:
            if opcode in _TYPES:
                kind, *parts = operands
                holds = opcode in (_ARRAY, _STRUCT, _VECTOR) and not carriers.isdisjoint(parts)
                if holds or opcode == _POINTER or (opcode == _INTEGER and parts[0] == 64):
                    carriers.add(kind)
                if opcode == _POINTER and parts[0] == _PHYSICAL:
                    physical_types.add(kind)
            elif opcode in _STORES and operands[0] not in self._physical:
                flows.append((operands[1], self._variable(operands[0])))
            elif len(operands) > 2 and operands[0] in carriers:
                kind, result, first, *_ = operands
                if kind in physical_types:
                    self._physical.add(result)
                if opcode == _CONSTANT:
                    self._views[result] = {
                        n for n in [(operands[-1] >> 16) - _MARK] if 0 <= n < 256
                    }
                elif opcode in _LOADS | _UPDATES:
                    flows += [] if first in self._physical else [(self._variable(first), result)]
                elif opcode == _VARIABLE:
                    self._variables[result] = result
                    flows += [(initial, result) for initial in operands[3:]]
                elif opcode in _SAME_MEMORY and first in self._variables:
                    self._variables[result] = self._variables[first]
                else:
                    flows += [(operand, result) for operand in operands[2:]]
        return flows

    def _variable(self, pointer: int) -> int:
        if pointer not in self._variables:
            raise _Untraceable
        return self._variables[pointer]

    def accesses(self) -> tuple[set[int], set[int]]:
        reads, writes = set[int](), set[int]()
        for opcode, *operands in self._code:
            if opcode not in _LOADS | _STORES | _UPDATES:
                continue
            pointer = operands[0 if opcode in _STORES else 2]
            if pointer not in self._physical:
                continue
            # An address that is stored may come back through a load.
            escaped = self._views[operands[1]] if opcode in _STORES else set()
            if escaped or not (opcode in _LOADS or self._views[pointer]):
                raise _Untraceable
            reads |= set() if opcode in _STORES else self._views[pointer]
            writes |= set() if opcode in _LOADS else self._views[pointer]
        return reads, writes
