"""Sums down columns, in a kernel that works along rows.

Each group adds up the rows that it takes, and a small second kernel adds up the groups.
"""

import dataclasses

from slang_inductor.codegen.passes.scratch import Piece, Split
from slang_inductor.ir import Axis, Index, Kernel, Reduce, Rewriter, Scope, Var


def split_columns(kernel: Kernel, groups: Index) -> Split:
    """In the first kernel, a store for a column takes a group's sum, and x is the group."""
    x, r = Index.of("x"), Index.of("r")

    def transposed(index: Index) -> Index:
        return index.substitute(lambda atom: x if atom == Var("r") else atom)

    rows, merging, result = Rewriter(kernel), Rewriter(kernel, transposed), Split()
    rows.copy_effects(effect for effect in kernel.effects if effect.scope is not Scope.COLUMN)
    for at, total in kernel.column_sums.items():
        [merging.replaced[at]] = result.reduce_in_parts(
            Reduce((total.dtype,), "sum", (total.operand,)),
            groups * kernel.row_size,
            (rows, [rows.copy(total.operand)], x * kernel.row_size + r, Scope.COLUMN),
            (merging, kernel.row_size * "part" + x),
        )
    by_column = (effect for effect in kernel.effects if effect.scope is Scope.COLUMN)
    merging.copy_effects(dataclasses.replace(effect, scope=Scope.ROW) for effect in by_column)
    first = rows.finish(kernel.name, kernel.parallel, kernel.reduced)
    second = merging.finish(
        kernel.name + "_merge", [Axis("x", kernel.row_size)], [Axis("part", groups)]
    )
    result.pieces += [Piece(first), Piece(second, is_helper=True)]
    return result
