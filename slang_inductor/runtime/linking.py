"""Makes a Python function of a program's steps. Interpreting them would cost each call more."""

import linecache
import math
from collections.abc import Callable
from typing import Any

import torch

from slang_inductor.errors import UnsupportedError
from slang_inductor.program import text
from slang_inductor.program.model import Program
from slang_inductor.runtime.lazy_signs import resolved
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.toolchain.cache import digest

_guards: Any = torch._C._dynamo.guards


def _assert_tensor_metadata(tensor: Any, shape: Any, strides: Any, dtype: Any, op: str) -> None:
    if tensor is not None:
        if tensor.dtype is not dtype:
            raise RuntimeError(f"{op} gave {tensor.dtype}, and its fake kernel promised {dtype}.")
        _guards.assert_size_stride(tensor, shape, strides, op)


# What the text of a step may name, beside its program's own variables. Those are named after
# ops, so no name here may be an op's.
_NAMES = {
    "torch": torch,
    "math": math,
    "reinterpret_tensor": _guards._reinterpret_tensor,
    "allocate_cpu": _guards._empty_strided_cpu,
    "allocate_cuda": _guards._empty_strided_cuda,
    "assert_alignment": _guards.assert_alignment,
    "assert_size_stride": _guards.assert_size_stride,
    "assert_tensor_metadata": _assert_tensor_metadata,
    "resolved": resolved,
    # Only the releases of torch that have these write them.
    "assert_size_stride_grouped": getattr(_guards, "assert_size_stride_grouped", None),
    "copy_if_misaligned": getattr(_guards, "copy_if_misaligned", None),
}


def link(program: Program, namespace: dict[str, Any]) -> Callable[[list[Any]], tuple[Any, ...]]:
    """The function finds the program's constants, kernels and segments in `namespace`."""
    for code in program.foreign_code[:1]:
        raise UnsupportedError(
            f"This program runs only under torch.compile, since it has no step for: {code}"
        )
    source = text.function(program)
    file = f"<slang program {digest(source)[:12]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Tracebacks.
    namespace.update(_NAMES)
    for device in streamed.opened:
        namespace["allocate_slang"] = device.memory.empty
    exec(compile(source, file, "exec"), namespace)
    return namespace["call"]
