"""One element of a tensor, with Python's operators, so that a formula reads as its mathematics."""

from collections.abc import Callable
from typing import Any

import torch

from slang_inductor.dtypes import to_torch
from slang_inductor.lowering.tracing.elementwise import ElementwiseHandler, Ref


def _operator(op: str, reflected: bool = False) -> Callable[..., "Element"]:
    def method(self: "Element", *others: Any) -> "Element":
        return self.apply(op, *((*others, self) if reflected else (self, *others)))

    return method


class Element:
    """Any elementwise op of the IR is a method: `x.exp()`, `x.maximum(y)`, `test.where(a, b)`."""

    def __init__(self, handler: ElementwiseHandler, ref: Ref) -> None:
        self._handler, self.ref = handler, ref

    @property
    def dtype(self) -> torch.dtype:
        return to_torch(self._handler.new.dtype(self.ref.at))

    def apply(self, op: str, *operands: Any) -> "Element":
        plain = (each.ref if isinstance(each, Element) else each for each in operands)
        return Element(self._handler, getattr(self._handler, op)(*plain))

    def to(self, dtype: torch.dtype) -> "Element":
        return self.apply("to_dtype", self, dtype)

    def __getattr__(self, op: str) -> Callable[..., "Element"]:
        return lambda *others: self.apply(op, self, *others)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __and__, __or__, __invert__ = map(_operator, ("logical_and", "logical_or", "logical_not"))
    __neg__ = _operator("neg")
