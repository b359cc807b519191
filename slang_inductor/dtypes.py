"""Between torch's dtypes and the IR's."""

import torch

from slang_inductor.errors import UnsupportedError
from slang_inductor.ir import DType

DTYPES: dict[torch.dtype, DType] = {getattr(torch, str(dtype)): dtype for dtype in DType}
_TORCHS = {ours: theirs for theirs, ours in DTYPES.items()}

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
"""A product reads these as bytes, and widens them."""


def from_torch(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise UnsupportedError(
            f"Kernels do not handle {dtype}, and this use of it cannot go to ATen. "
            "Move it out of the compiled function, or under torch.compiler.disable."
        )
    return DTYPES[dtype]


def to_torch(dtype: DType) -> torch.dtype:
    return _TORCHS[dtype]


def name_of(dtype: torch.dtype) -> str:
    """As an attribute of `torch`."""
    return str(dtype).removeprefix("torch.")
