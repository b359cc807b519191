"""Computes a quad of a factor that is not simply loaded, such as quantised weights."""

from slang_inductor.codegen.passes import packets
from slang_inductor.codegen.schedules.geometry import Geometry
from slang_inductor.codegen.schedules.lanes import Lanes
from slang_inductor.ir import (
    Apply,
    Axis,
    Constant,
    DType,
    Index,
    IsNegative,
    Kernel,
    Load,
    Range,
    Scope,
    Store,
)
from slang_inductor.ir.folding import Folding
from slang_inductor.ir.index import call


def quad_of(geometry: Geometry, factor: int, position: str, count: int) -> Kernel:
    """A kernel that stores the factor at `position = count * quad + lane`, and makes its checks.

    The stores only name the values, which are zero past the end, and not yet rounded.
    """
    kernel, value = geometry.kernel, geometry.kernel.values[factor]
    [size] = (axis.size for axis in kernel.axes if axis.name == position)
    if isinstance(value, Apply) and value.op == "cast" and value.dtype.is_half:
        factor = value.operands[0]
    needed = {at for at in kernel.closure([factor]) if isinstance(kernel.values[at], Load)}
    checks = [each for each in kernel.checks if each.scope is Scope.ELEMENT]
    checks = [each for each in checks if not needed.isdisjoint(kernel.closure(each.inputs()))]
    axes = *kernel.parallel, Axis("quad", size.ceil_div(count))
    facts = geometry.facts | {"quad": Range(0, geometry.facts[position].high // count)}
    new = Folding(kernel, facts)
    for lane in range(count):
        place = Index.of("quad") * count + lane
        is_ragged = lane and not geometry.divides(count, size)
        inside = new.add(IsNegative(place - size) if is_ragged else Constant(DType.BOOL, True))
        # A lane past the end repeats the last, so that it touches nothing else.
        new.restart({position: call("min", place, size - 1) if is_ragged else place})
        number = new.cast(new.copy(factor), DType.FLOAT32)
        number = new.apply("where", inside, number, new.constant(DType.FLOAT32, 0))
        new.effects.append(Store(DType.FLOAT32, "numbers", Index.of(lane), number))
        new.copy_effects(checks)
    quad = new.finish(kernel.name, axes, kernel.reduced)
    quad = packets.gathered(quad, Lanes(quad, facts, "quad", 1), geometry.misaligned)
    return packets.with_fields_as_floats(quad)
