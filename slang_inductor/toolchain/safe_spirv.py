"""Edits to the SPIR-V of a kernel that has users' code, so that no input makes it trap.

`safe_cpp.py` gives the same results on the other targets.
"""

from collections.abc import Iterator

from slang_inductor.toolchain import refusals, workspace
from slang_inductor.toolchain.spirv_module import Instruction, Opcode, SpirvModule

# Storage classes, from the SPIR-V specification.
_UNIFORM_CONSTANT, _UNIFORM, _PRIVATE, _PUSH_CONSTANT, _STORAGE_BUFFER = 0, 2, 6, 9, 12
_PARAMETERS = (_UNIFORM_CONSTANT, _UNIFORM, _PUSH_CONSTANT, _STORAGE_BUFFER)
_CHAINS = (Opcode.ACCESS_CHAIN, Opcode.IN_BOUNDS_ACCESS_CHAIN)
_PREAMBLE = (Opcode.FUNCTION, Opcode.FUNCTION_PARAMETER, Opcode.LABEL, Opcode.VARIABLE)


def made_safe(binary: bytes) -> bytes:
    module = SpirvModule(binary)
    _fill_void_members(module)
    refusals.refuse_parameters(_parameters(module))
    adapters = [f for f in module.functions if workspace.ADAPTER.fullmatch(module.names.get(f, ""))]
    _check_local_memory(module, module.called_from(adapters))
    for adapter in adapters:
        _restore_statics(module, adapter)
    # The rest of a fused kernel is ours, and stays as fast as it was.
    entry = module.functions[next(each[2] for each in module.head if each[0] == Opcode.ENTRY_POINT)]
    end = _end_of_initialisers(module, entry)
    called = {each[3] for each in entry[:end] if each[0] == Opcode.FUNCTION_CALL}
    entry[:end] = _Rewriter(module, entry[:end]).body
    for function in module.called_from({*adapters, *called}):
        module.functions[function] = _Rewriter(module, module.functions[function]).body
    return module.binary()


def _statics(module: SpirvModule) -> set[int]:
    return {each[2] for each in module.head if each[0] == Opcode.VARIABLE and each[3] == _PRIVATE}


def _end_of_initialisers(module: SpirvModule, entry: list[Instruction]) -> int:
    """An entry point begins by giving the statics their values."""
    statics = _statics(module)
    stores = (at for at, each in enumerate(entry) if each[0] == Opcode.STORE and each[1] in statics)
    return max(stores, default=0)


def _fill_void_members(module: SpirvModule) -> None:
    """Where a reverse pass has nothing to save, Slang saves a void. An empty struct does too."""
    voids = [kind for kind, each in module.types.items() if each[0] == Opcode.TYPE_VOID]
    structs = [each for each in module.head if each[0] == Opcode.TYPE_STRUCT]
    if faulty := [each for each in structs if any(kind in voids for kind in each[2:])]:
        empty = module.new_id()
        module.types[empty] = [Opcode.TYPE_STRUCT, empty]
        module.head.insert(module.head.index(faulty[0]), module.types[empty])
        for each in faulty:
            each[2:] = [empty if kind in voids else kind for kind in each[2:]]


def _parameters(module: SpirvModule) -> Iterator[str]:
    """Slang declares only those in use, but gathers all plain numbers into one block."""
    code = [each for body in module.functions.values() for each in body]
    for each in module.head:
        name = module.names.get(each[2], "") if each[0] == Opcode.VARIABLE else ""
        if not name or each[3] not in _PARAMETERS or name == "entryPointParams":
            continue
        if name != "globalParams":
            yield name
            continue
        members = [chain[4] for chain in code if chain[0] in _CHAINS and chain[3] == each[2]]
        block = module.pointee(each[2])
        yield from (module.member_names[block, module.constants[at][0]] for at in members)


def _check_local_memory(module: SpirvModule, functions: list[int]) -> None:
    code = (each for function in functions for each in module.functions[function])
    sizes = (
        module.bytes_of(module.pointee(each[2])) for each in code if each[0] == Opcode.VARIABLE
    )
    refusals.check_local_memory(max(sizes, default=0))


def _restore_statics(module: SpirvModule, adapter: int) -> None:
    """A thread makes many calls. Each puts back the statics that it may change."""
    owners = {each: each for each in _statics(module)}
    changed = set[int]()
    for function in module.called_from([adapter]):
        for opcode, *operands in module.functions[function]:
            if opcode in _CHAINS and operands[2] in owners:
                owners[operands[1]] = owners[operands[2]]
            elif opcode != Opcode.LOAD:  # A literal that looks like one costs only a needless copy.
                changed.update(owners[each] for each in operands if each in owners)
    saved = {variable: module.new_id() for variable in sorted(changed)}
    body = module.functions[adapter]
    for at in reversed([at for at, each in enumerate(body) if each[0] == Opcode.RETURN_VALUE]):
        body[at:at] = ([Opcode.STORE, variable, value] for variable, value in saved.items())
    start = next(at for at, each in enumerate(body) if each[0] not in _PREAMBLE)
    body[start:start] = ([Opcode.LOAD, module.pointee(v), value, v] for v, value in saved.items())


class _Rewriter:
    """Makes a function's divisions and subscripts defined for all operands."""

    def __init__(self, module: SpirvModule, original: list[Instruction]) -> None:
        self._module = module
        self.body: list[Instruction] = []
        for each in original:
            if each[0] in (Opcode.U_DIV, Opcode.S_DIV, Opcode.U_MOD, Opcode.S_REM):
                self._divide(*each)
                continue
            if each[0] in _CHAINS:
                each[4:] = self._path(module.pointee(each[3]), each[4:])
            elif each[0] in (Opcode.VECTOR_EXTRACT_DYNAMIC, Opcode.VECTOR_INSERT_DYNAMIC):
                each[-1:] = self._path(module.type_of[each[3]], each[-1:])
            self.body.append(each)

    def _emit(self, opcode: int, kind: int, *operands: int) -> int:
        self.body.append([opcode, kind, result := self._module.new_id(), *operands])
        return result

    def _is_below(self, value: int, kind: int, bound: int) -> int:
        """As unsigned numbers, so a negative one is not."""
        booleans = self._module.booleans_like(kind)
        return self._emit(Opcode.U_LESS_THAN, booleans, value, self._module.integer(kind, bound))

    def _path(self, kind: int, indices: list[int]) -> list[int]:
        """An index out of range becomes 0."""
        module, path = self._module, []
        for index in indices:
            form, _, *parts = module.types[kind]
            count, known, own = module.count_of(kind), module.value_of(index), module.type_of[index]
            _, _, bits, signed = module.types[own]
            if count is None or (known is not None and known < count):
                path.append(index)
            elif count >= 2 ** (bits - signed) and not signed:
                path.append(index)  # It is too narrow to get out.
            else:
                inside = self._is_below(index, own, min(count, 2 ** (bits - signed) - 1))
                path.append(self._emit(Opcode.SELECT, own, inside, index, module.integer(own, 0)))
            kind = parts[known or 0] if form == Opcode.TYPE_STRUCT else parts[0]
        return path

    def _divide(self, opcode: int, kind: int, result: int, a: int, b: int) -> None:
        """By 0 and by -1, the quotient is the product."""
        module, emit = self._module, self._emit
        own, is_signed = module.type_of[b], opcode in (Opcode.S_DIV, Opcode.S_REM)
        one = module.integer(own, 1)
        if is_signed:
            is_special = self._is_below(emit(Opcode.I_ADD, own, b, one), own, 2)
        else:
            is_special = self._is_below(b, own, 1)
        divisor = emit(Opcode.SELECT, own, is_special, one, b)
        ordinary = emit(Opcode.S_DIV if is_signed else Opcode.U_DIV, kind, a, divisor)
        choice = is_special, emit(Opcode.I_MUL, kind, a, b), ordinary
        if opcode in (Opcode.S_DIV, Opcode.U_DIV):
            self.body.append([Opcode.SELECT, kind, result, *choice])
        else:  # Vulkan's own remainder is undefined for negative operands too.
            product = emit(Opcode.I_MUL, kind, emit(Opcode.SELECT, kind, *choice), b)
            self.body.append([Opcode.I_SUB, kind, result, a, product])
