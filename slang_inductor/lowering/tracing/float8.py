"""Reads a float8 from its byte. Kernels have no such type, and only widen it."""

import math

import torch

from slang_inductor.ir import Builder, DType


def widened(new: Builder, byte: int, dtype: torch.dtype) -> int:
    """By way of the float16 that has the same sign and mantissa, so that subnormals are kept."""
    bits = new.cast(byte, DType.UINT32)

    def bitwise(op: str, value: int, number: int) -> int:
        return new.apply(f"bitwise_{op}", value, new.constant(DType.UINT32, number))

    def as_half(value: int) -> int:
        return new.apply("bitcast", value, dtype=DType.FLOAT16)

    if dtype is torch.float8_e5m2:
        return as_half(bitwise("left_shift", bits, 8))
    # Its exponent is a bit shorter, and has a bias that is 8 less. It has one NaN, and no infinity.
    sign, magnitude = bitwise("and", bits, 0x80), bitwise("and", bits, 0x7F)
    small = as_half(bitwise("left_shift", new.apply("add", bits, sign), 7))
    is_nan = new.apply("eq", magnitude, new.constant(DType.UINT32, 0x7F), dtype=DType.BOOL)
    nan, factor = (new.constant(DType.FLOAT32, each) for each in (math.nan, 256))
    return new.apply("mul", new.apply("where", is_nan, nan, small), factor)
