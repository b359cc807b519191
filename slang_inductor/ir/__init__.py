"""A small typed kernel IR: immutable, printable, and checked by a verifier."""

from slang_inductor.ir.algorithms import as_reduction, with_product
from slang_inductor.ir.builder import Builder, Rewriter
from slang_inductor.ir.dtype import DType, promote
from slang_inductor.ir.index import Call, Computed, Index, Var
from slang_inductor.ir.kernel import Kernel
from slang_inductor.ir.ops import (
    Algorithm,
    Apply,
    Axis,
    Chain,
    Check,
    ColumnSum,
    Combiner,
    Constant,
    Effect,
    Field,
    Indexed,
    IndexValue,
    Invoke,
    IsNegative,
    Load,
    Reduce,
    Scalar,
    Scan,
    Scope,
    Store,
    Value,
    dtype_of,
)
from slang_inductor.ir.ranges import Facts, Range, range_of
from slang_inductor.ir.text import describe
from slang_inductor.ir.verifier import verified

__all__ = [
    "Algorithm",
    "Apply",
    "Axis",
    "Builder",
    "Call",
    "Chain",
    "Check",
    "ColumnSum",
    "Combiner",
    "Computed",
    "Constant",
    "DType",
    "Effect",
    "Facts",
    "Field",
    "Index",
    "IndexValue",
    "Indexed",
    "Invoke",
    "IsNegative",
    "Kernel",
    "Load",
    "Range",
    "Reduce",
    "Rewriter",
    "Scalar",
    "Scan",
    "Scope",
    "Store",
    "Value",
    "Var",
    "as_reduction",
    "describe",
    "dtype_of",
    "promote",
    "range_of",
    "verified",
    "with_product",
]
