"""Torch's dtypes as the IR's."""

import torch

from slang_inductor.errors import UnsupportedError
from slang_inductor.ir import DType

DTYPES = {getattr(torch, str(dtype)): dtype for dtype in DType}


def from_torch(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise UnsupportedError(
            f"Kernels do not handle {dtype}, and this use of it cannot go to ATen. "
            "Move it out of the compiled function, or under torch.compiler.disable."
        )
    return DTYPES[dtype]
