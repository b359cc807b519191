"""Loads neighbouring elements as one packet, and makes floats of bit fields without converting."""

import collections
import dataclasses
from collections.abc import Container

from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS, Lanes
from slang_inductor.ir import Apply, Constant, DType, Index, Kernel, Load, Rewriter
from slang_inductor.ir.bit_fields import BitField, bit_field

_SPANS = (32, 16, 8, 4, 2)
# Any such integer is exact in each float type.
_WIDEST_FIELD, _LARGEST_EXACT = 8, 256


def gathered(kernel: Kernel, lanes: Lanes, misaligned: Container[str]) -> Kernel:
    """For loads at `span * lane`, `span * lane + 1` and so on, which are wide only together."""
    runs: dict[Load, set[int]] = collections.defaultdict(set)
    loads = {at: value for at, value in enumerate(kernel.values) if isinstance(value, Load)}
    for load in loads.values():
        runs[_start(load)].add(_offset(load))

    def span_of(load: Load) -> int:
        if load.buffer in misaligned or load.mask in lanes.varying:
            return 1
        for span in _SPANS:
            first = _offset(load) // span * span
            alignment = min(span * lanes.count, WIDEST_ACCESS // load.dtype.itemsize)
            is_whole = runs[_start(load)].issuperset(range(first, first + span))
            follows = lanes.count == 1 or lanes.step(load.index) == span
            if is_whole and follows and lanes.divides(alignment, _start(load).index + first):
                return span
        return 1

    new = Rewriter(kernel)
    for at, load in loads.items():
        if (span := span_of(load)) > 1:
            own, place = new.translate(load), _offset(load) % span
            packet = new.add(dataclasses.replace(own, index=own.index - place, span=span))
            position = new.constant(DType.INT32, place)
            new.replaced[at] = new.apply("element", packet, position, dtype=load.dtype)
    return new.finish_in_place()


def _offset(load: Load) -> int:
    return dict(load.index.terms).get((), 0)


def _start(load: Load) -> Load:
    return dataclasses.replace(load, index=load.index - Index.of(_offset(load)))


def with_fields_as_floats(kernel: Kernel) -> Kernel:
    """A GPU converts an integer at a fraction of the rate at which it multiplies."""
    new = Rewriter(kernel)
    for at in range(len(kernel.values)):
        if field := _float_field(kernel, at):
            word, start = _word(new, new.copy(field.source))
            shape = start + field.position, field.width, int(field.signed), field.offset
            numbers = (new.constant(DType.INT32, each) for each in shape)
            new.replaced[at] = new.apply("bit_field", word, *numbers, dtype=DType.FLOAT32)
    return new.finish_in_place()


def _float_field(kernel: Kernel, at: int) -> BitField | None:
    match kernel.values[at]:
        case Apply(dtype, "cast", [operand]) if dtype.computed is DType.FLOAT32:
            field = bit_field(kernel.values, operand) or _float_field(kernel, operand)
        case Apply(DType.FLOAT32, "add" | "sub" as op, [operand, other]):
            number, field = kernel.values[other], _float_field(kernel, operand)
            if not (field and isinstance(number, Constant) and float(number.value).is_integer()):
                return None
            added = int(number.value if op == "add" else -number.value)
            field = dataclasses.replace(field, offset=field.offset + added)
        case _:
            return None
    if field is None or field.shift or max(-field.low, field.high) > _LARGEST_EXACT:
        return None
    return field if field.width <= _WIDEST_FIELD and field.position + field.width <= 32 else None


def _word(new: Rewriter, source: int) -> tuple[int, int]:
    """The 32 bits that hold an integer, and the bit at which it starts."""
    value = new.values[source]
    if isinstance(value, Apply):
        packet, place = (new.values[at] for at in value.operands)
        assert isinstance(packet, Load) and isinstance(place, Constant)
        if packet.dtype.itemsize < 4 <= packet.span * packet.dtype.itemsize:
            word, byte = divmod(int(place.value) * packet.dtype.itemsize, 4)
            position = new.constant(DType.INT32, word)
            return new.apply("word", value.operands[0], position, dtype=DType.UINT32), 8 * byte
    return new.cast(source, DType.UINT32), 0
