"""Slang to SPIR-V, with edits for the guarantees that Slang does not ask for."""

import array
from dataclasses import dataclass

from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import UnsupportedError
from slang_inductor.toolchain import safe_spirv, slang, validation, workspace
from slang_inductor.toolchain.base import COMMON_FLAGS, Toolchain
from slang_inductor.toolchain.spirv_module import ID_BOUND, assembled, instructions

# Numbers from the SPIR-V specification.
_OP_ENTRY_POINT, _OP_EXECUTION_MODE, _OP_CAPABILITY, _OP_TYPE_FLOAT = 15, 16, 17, 22
_OP_DECORATE, _NO_CONTRACTION = 71, 42
_FLOAT_ARITHMETIC = {127, 129, 131, 133, 136}  # negate, add, subtract, multiply, divide
_PRESERVE_SPECIALS = (4466, 4461)  # SignedZeroInfNanPreserve: the capability and the mode
_PRESERVE_DENORMALS = (4464, 4459)  # DenormPreserve
_OP_TYPE_POINTER, _OP_CONSTANT, _OP_CONTROL_BARRIER = 32, 43, 224
_OP_TYPE_INT, _OP_TYPE_MATRIX, _OP_TYPE_ARRAY = 21, 24, 28
_MATRIX_PRODUCTS = {143, 146}  # by a scalar, and by a matrix
_MAKE_POINTERS = {55, 59, 65, 66}  # a parameter, a variable, and access chains
_VULKAN_MEMORY_MODEL, _GROUP_SCOPE, _GROUP_STORAGE = 5345, 2, 4
_VISIBLE, _AVAILABLE = 0x30, 0x28  # MakePointer..., each with NonPrivatePointer
# Loads and stores, plain and of matrices: where the pointer and the flags are, and those to set.
_ACCESSES = {
    61: (3, 4, _VISIBLE),
    62: (1, 3, _AVAILABLE),
    4457: (3, 6, _VISIBLE),
    4458: (1, 5, _AVAILABLE),
}


@dataclass(frozen=True)
class FloatControls:
    """The float widths, in bits, for which a device offers each execution mode."""

    specials: tuple[int, ...] = ()
    denormals: tuple[int, ...] = ()


def capabilities(module: bytes) -> set[int]:
    code = instructions(array.array("I", module))
    return {each[1] for each in code if each[0] == _OP_CAPABILITY}


def with_ieee_arithmetic(module: bytes, controls: FloatControls) -> bytes:
    """Forbids the driver to fuse or reorder float ops, or to assume that values are finite.

    Slang's precise mode does neither, and `spirv_asm` would turn every `a * b` into a call.
    """
    words = array.array("I", module)
    code = list(instructions(words))
    entry = next(each[2] for each in code if each[0] == _OP_ENTRY_POINT)
    widths = {each[2] for each in code if each[0] == _OP_TYPE_FLOAT}
    # Keyed by the opcode of the section that they join.
    additions: dict[int, list[list[int]]] = {
        _OP_CAPABILITY: [],
        _OP_EXECUTION_MODE: [],
        _OP_DECORATE: [[each[2], _NO_CONTRACTION] for each in code if each[0] in _FLOAT_ARITHMETIC],
    }
    for (capability, mode), wanted in (
        (_PRESERVE_SPECIALS, sorted(widths.intersection(controls.specials))),
        # Even for widths that it does not use, since a device may tie their modes together.
        (_PRESERVE_DENORMALS, controls.denormals),
    ):
        if wanted:
            additions[_OP_CAPABILITY].append([capability])
            additions[_OP_EXECUTION_MODE] += [[entry, mode, width] for width in wanted]

    sections = ((op, each) for op, *own in code for each in (*additions.pop(op, ()), own))
    return assembled(words, ([opcode, *operands] for opcode, operands in sections))


def with_shared_memory_coherent(module: bytes) -> bytes:
    """Cooperative matrices bring Vulkan's memory model. Under it a barrier orders only the accesses
    that ask for it, and Slang's do not.
    """
    if _VULKAN_MEMORY_MODEL not in capabilities(module):
        return module
    words = array.array("I", module)
    code = list(instructions(words))
    scopes = {each[1] for each in code if each[0] == _OP_CONTROL_BARRIER}
    group = [c[2] for c in code if c[0] == _OP_CONSTANT and c[2] in scopes and c[3] == _GROUP_SCOPE]
    types = {each[1] for each in code if each[0] == _OP_TYPE_POINTER and each[2] == _GROUP_STORAGE}
    pointers = {each[2] for each in code if each[0] in _MAKE_POINTERS and each[1] in types}
    for each in code if group else ():
        pointer, flags, wanted = _ACCESSES.get(each[0], (0, 0, 0))
        if wanted and each[pointer] in pointers:
            if len(each) == flags:
                each.append(0)
            if not each[flags] & wanted:
                each[flags] |= wanted
                each.append(group[0])
    return assembled(words, code)


def with_tall_matrices_as_arrays(module: bytes) -> bytes:
    """Slang passes on any number of rows, but Vulkan's matrices end at four."""
    words = array.array("I", module)
    code = list(instructions(words))
    tall = {each[1] for each in code if each[0] == _OP_TYPE_MATRIX and each[3] > 4}
    if any(each[0] in _MATRIX_PRODUCTS and each[1] in tall for each in code):
        raise UnsupportedError("Vulkan cannot multiply a matrix of more than 4 rows. Use a loop.")
    if not tall:
        return module
    # An array's length is a constant, whose type must be declared before it.
    integer = next(each for each in code if each[0] == _OP_TYPE_INT and each[2] == 32)
    first = next(at for at, each in enumerate(code) if each is integer or each[0] == _OP_TYPE_FLOAT)
    code.remove(integer)
    code.insert(first, integer)
    edited = []
    for each in code:
        if each[0] == _OP_TYPE_MATRIX and each[1] in tall:
            length = words[ID_BOUND]
            words[ID_BOUND] += 1
            edited.append([_OP_CONSTANT, integer[1], length, each[3]])
            edited.append([_OP_TYPE_ARRAY, each[1], each[2], length])
        else:
            edited.append(each)
    return assembled(words, edited)


@dataclass(frozen=True)
class SpirvToolchain(Toolchain):
    """`defines` tell the shader library what the device has."""

    target = "vulkan"
    defines: tuple[str, ...] = ()
    controls: FloatControls = FloatControls()

    @property
    def identity(self) -> object:
        return self

    @property
    def flags(self) -> tuple[str, ...]:
        defines = (f"-D{name}" for name in ("VULKAN", *self.defines))
        # The driver optimises anyway, and Slang's optimiser would fold floats before our edit.
        flags = ("-target", "spirv", "-O0", *defines, *COMMON_FLAGS)
        # A driver may ignore the hint to unroll, and then keeps a thread's arrays in memory.
        return (*flags, "-Dunroll=ForceUnroll")

    def _compile(self, shader: Shader) -> bytes:
        module = with_tall_matrices_as_arrays(slang.translate(shader.source, self.flags))
        module = with_ieee_arithmetic(with_shared_memory_coherent(module), self.controls)
        if workspace.prepare(shader.source):
            validation.check(module := safe_spirv.made_safe(module))
        return module
