"""Sums down columns, in a kernel that works along rows.

Each group adds up the rows that it takes, and a small second kernel adds up the groups.
"""

import dataclasses

from slang_inductor.codegen.split import Scratch, Split
from slang_inductor.ir import Axis, Index, Kernel, Load, Reduce, Rewriter, Scope, Store, Var


def split_columns(kernel: Kernel, groups: Index) -> Split:
    """In the first kernel, a store for a column takes a group's sum, and x is the group."""
    x, r = Index.of("x"), Index.of("r")

    def transposed(index: Index) -> Index:
        return index.substitute(lambda atom: x if atom == Var("r") else atom)

    rows, merging, scratch = Rewriter(kernel), Rewriter(kernel, transposed), list[Scratch]()
    rows.copy_effects(effect for effect in kernel.effects if effect.scope is not Scope.COLUMN)
    for at, total in kernel.column_sums.items():
        name, dtype = f"scratch{len(scratch)}", total.dtype
        scratch.append(Scratch(name, dtype, groups * kernel.row_size))
        slot = x * kernel.row_size + r
        rows.effects.append(Store(dtype, name, slot, rows.copy(total.operand), scope=Scope.COLUMN))
        partial = merging.add(Load(dtype, name, kernel.row_size * "part" + x))
        [merging.replaced[at]] = merging.fields(Reduce((dtype,), "sum", (partial,)))
    by_column = (effect for effect in kernel.effects if effect.scope is Scope.COLUMN)
    merging.copy_effects(dataclasses.replace(effect, scope=Scope.ROW) for effect in by_column)
    first = rows.finish(kernel.name, kernel.parallel, kernel.reduced)
    second = merging.finish(
        kernel.name + "_merge", [Axis("x", kernel.row_size)], [Axis("part", groups)]
    )
    return Split([first, second], scratch)
