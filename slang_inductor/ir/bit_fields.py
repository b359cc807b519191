"""Recognises an integer that is a few bits of a loaded one, as a quantised weight is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from slang_inductor.ir.dtype import DType
from slang_inductor.ir.ops import Apply, Constant, Load, Value


@dataclass(frozen=True)
class BitField:
    """`width` bits of the value `source` from bit `position` on, times 2**`shift`, plus `offset`.

    >>> field = BitField(source=0, position=4, width=4, signed=False, offset=-8)
    >>> field.low, field.high
    (-8, 7)
    """

    source: int
    position: int
    width: int
    signed: bool
    shift: int = 0
    offset: int = 0

    @property
    def low(self) -> int:
        return (-(1 << self.width - 1 + self.shift) if self.signed else 0) + self.offset

    @property
    def high(self) -> int:
        return self.low + ((1 << self.width) - 1 << self.shift)


def bit_field(values: Sequence[Value], at: int) -> BitField | None:
    value = values[at]
    if not (isinstance(value, Load | Apply) and value.dtype.is_integer):
        return None
    if isinstance(value, Load) or value.op == "element":
        return BitField(at, 0, 8 * value.dtype.itemsize, not value.dtype.is_unsigned)
    others = [values[each] for each in value.operands[1:]]
    if value.op in ("cast", "bitcast"):
        field = bit_field(values, value.operands[0])
    elif len(others) == 1 and isinstance(number := others[0], Constant):
        field = bit_field(values, value.operands[0])
        field = field and _applied(field, value.op, int(number.value))
    else:
        return None
    return field and _wrapped(field, value.dtype)


def _applied(field: BitField, op: str, number: int) -> BitField | None:
    """With integers of any width."""
    if op in ("add", "sub"):
        return replace(field, offset=field.offset + (number if op == "add" else -number))
    if field.offset or number <= 0:
        return None
    if op in ("floordiv", "remainder") and number & (number - 1) == 0 and number > 1:
        if op == "remainder":
            return _applied(field, "bitwise_and", number - 1)
        return _applied(field, "bitwise_right_shift", number.bit_length() - 1)
    if op == "bitwise_left_shift" and number < 32:
        return replace(field, shift=field.shift + number)
    if op == "bitwise_right_shift":
        return _without_low_bits(field, number, put_back=0)
    lowest = (number & -number).bit_length() - 1
    if op != "bitwise_and" or number + (1 << lowest) != 1 << number.bit_length():
        return None
    upper = _without_low_bits(field, lowest, put_back=lowest)
    return upper and _low_bits(upper, number.bit_length(), signed=False)


def _without_low_bits(field: BitField, count: int, put_back: int) -> BitField | None:
    lost = max(count - field.shift, 0)
    shift = field.shift + lost - count + put_back
    kept = replace(field, position=field.position + lost, width=field.width - lost, shift=shift)
    return kept if kept.width > 0 else None


def _low_bits(field: BitField, count: int, signed: bool) -> BitField | None:
    width = count - field.shift
    if width > field.width:  # The bits above it are zeros, or copies of its sign.
        return field if signed or not field.signed else None
    return replace(field, width=width, signed=signed) if width > 0 else None


def _wrapped(field: BitField, dtype: DType) -> BitField | None:
    if all(dtype.wrap(end) == end for end in (field.low, field.high)):
        return field
    return None if field.offset else _low_bits(field, 8 * dtype.itemsize, not dtype.is_unsigned)
