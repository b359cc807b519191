"""Elements as unsigned keys that rise in the order of a sort, and back."""

from typing import Any

import torch
from torch._inductor.virtualized import ops

_SIGNED = {8: torch.int8, 16: torch.int16, 32: torch.int32, 64: torch.int64}
_INFINITY = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80 << 16,
    torch.float64: 0x7FF << 52,
}


class SortKeys:
    """As in eager, both zeros are equal, and so are all NaNs, which come after infinity."""

    def __init__(self, dtype: torch.dtype, descending: bool) -> None:
        self._element, self._descending = dtype, descending
        self.bits = 8 * dtype.itemsize
        self.dtype = torch.uint64 if self.bits == 64 else torch.uint32
        self._signed = _SIGNED[self.bits]
        self._sign, self._ones = 1 << self.bits - 1, (1 << self.bits) - 1

    def _number(self, number: int) -> Any:
        return ops.constant(number, self.dtype)

    def _turned(self, key: Any) -> Any:
        return key ^ self._number(self._ones) if self._descending else key

    def of(self, element: Any) -> Any:
        is_float, sign = self._element.is_floating_point, self._number(self._sign)
        if is_float:
            element = ops.to_dtype_bitcast(element, self._signed, self._element)
        key = ops.to_dtype(element, self.dtype) & self._number(self._ones)
        if is_float:
            magnitude = key & self._number(self._sign - 1)
            key = ops.where(ops.lt(key, sign), sign + magnitude, sign - magnitude)
            is_nan = ops.gt(magnitude, self._number(_INFINITY[self._element]))
            key = ops.where(is_nan, self._number(self._ones), key)
        elif self._element.is_signed:
            key = key ^ sign
        return self._turned(key)

    def element(self, key: Any) -> Any:
        key, sign = self._turned(key), self._number(self._sign)
        if not self._element.is_floating_point:
            return ops.to_dtype(key ^ sign if self._element.is_signed else key, self._element)
        bits = ops.where(ops.lt(key, sign), (sign - key) | sign, key - sign)
        return ops.to_dtype_bitcast(ops.to_dtype(bits, self._signed), self._element, self._signed)

    def is_shared(self, key: Any) -> Any:
        """Whether floats with other bits have this key too."""
        key = self._turned(key)
        return ops.eq(key, self._number(self._sign)) | ops.eq(key, self._number(self._ones))
