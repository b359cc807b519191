"""The SPIR-V validator that ships with Slang. A driver may crash on a module that it rejects."""

import ctypes
import os
import tempfile

from slang_inductor.errors import CompileError
from slang_inductor.toolchain import isolation, slang


def check(module: bytes) -> None:
    if (complaint := isolation.call(_complaint, module)) is not None:
        raise CompileError(f"Slang made invalid SPIR-V of it. The validator said: {complaint}")


def _complaint(module: bytes) -> str | None:
    """The validator only prints its reason, so this runs where stderr may be borrowed."""
    validate = slang.optimiser().glslang_validateSPIRV
    validate.restype = ctypes.c_bool
    with tempfile.TemporaryFile() as printed, os.fdopen(os.dup(2)) as stderr:
        os.dup2(printed.fileno(), 2)
        is_valid = validate(module, len(module) // 4)
        os.dup2(stderr.fileno(), 2)
        printed.seek(0)
        return None if is_valid else printed.read().decode(errors="replace").strip()
