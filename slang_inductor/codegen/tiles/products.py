"""Finds the matrices in a kernel's axes, and cuts a long sum into parts."""

from slang_inductor.codegen.flatten import flatten
from slang_inductor.codegen.split import Scratch, Split
from slang_inductor.ir import Axis, DType, Index, Kernel, Load, Reduce, Rewriter, Scope, Store


def coordinates(kernel: Kernel) -> dict[str, list[str]]:
    """Sorts a product's parallel axes. The columns get the one along which the result is stored."""
    names = [axis.name for axis in kernel.parallel]
    first, second = (kernel.dependence[at] for at in kernel.factors)
    own = [name for name in names if (name in first) != (name in second)]
    left, right = (second, first) if own and own[-1] in first else (first, second)
    return {
        "batch": [name for name in names if name in left and name in right],
        "row": [name for name in names if name not in right],
        "column": [name for name in names if name in right and name not in left],
    }


def in_coordinates(kernel: Kernel) -> Kernel:
    if kernel.attention:
        heads = [axis.name for axis in kernel.parallel]
        return flatten(kernel, {"batch": heads}, {a.name: [a.name] for a in kernel.reduced})
    return flatten(kernel, coordinates(kernel), {"depth": [axis.name for axis in kernel.reduced]})


def split(flat: Kernel, length: int) -> Split:
    """The first kernel sums each part, and the second adds those and does the rest."""
    [(at, total)] = flat.reductions.items()
    parts = Axis("part", flat.row_size.ceil_div(length))
    scratch = Scratch("scratch0", DType.FLOAT32, parts.size * flat.rows)
    slot = Index.of("part")
    for axis in flat.parallel:
        slot = slot * axis.size + axis.name

    partial = Rewriter(flat)
    [value] = partial.fields(partial.translate(total))
    partial.effects.append(Store(scratch.dtype, scratch.name, slot, value, None, Scope.ROW))
    merging = Rewriter(flat)
    operand = merging.add(Load(scratch.dtype, scratch.name, slot))
    merging.replace_state(at, merging.fields(Reduce(total.dtypes, "sum", (operand,))))
    merging.copy_effects(flat.effects)
    kernels = [
        partial.finish(f"{flat.name}_part", (parts, *flat.parallel), flat.reduced),
        merging.finish(f"{flat.name}_merge", flat.parallel, [parts]),
    ]
    return Split(kernels, [scratch])
