"""A matrix product has two forms: an `Algorithm` that runs in tiles, and a plain sum."""

import dataclasses

from slang_inductor.ir.kernel import Kernel
from slang_inductor.ir.ops import Algorithm, Apply, Check, Field, Reduce, Scope, Value


def with_product(kernel: Kernel) -> Kernel:
    """Makes an algorithm of a kernel's one sum, if that is of `dot(a, b)`.

    A product with gaps, such as a padded convolution, sums `where(present, dot(a, b), 0)`.
    """
    stores = (effect for effect in kernel.effects if not isinstance(effect, Check))
    if len(kernel.reductions) != 1 or any(store.scope is not Scope.ROW for store in stores):
        return kernel
    [(at, total)] = kernel.reductions.items()
    term = kernel.values[total.operands[0]]
    if isinstance(term, Apply) and term.op == "where":
        term = kernel.values[term.operands[1]]
    if not (isinstance(term, Apply) and term.op == "dot"):
        return kernel
    operands = (*term.operands, *total.operands)
    return _replaced(kernel, at, Algorithm("product", ("first", "second", "term"), operands))


def as_reduction(kernel: Kernel) -> Kernel:
    """Undoes `with_product`, for any schedule but tiles. Other kernels stay as they are."""
    product = kernel.algorithm
    if product is None or product.name != "product":
        return kernel
    at = kernel.values.index(product)
    [dtype] = (v.dtype for v in kernel.values if isinstance(v, Field) and v.state == at)
    return _replaced(kernel, at, Reduce((dtype,), "sum", (product["term"],)))


def _replaced(kernel: Kernel, at: int, value: Value) -> Kernel:
    values = (*kernel.values[:at], value, *kernel.values[at + 1 :])
    return dataclasses.replace(kernel, values=values)
