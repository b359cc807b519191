"""A small typed kernel IR: immutable, printable, and the same as its `repr` evaluated here."""

from slang_inductor.ir.builder import Builder, Rewriter
from slang_inductor.ir.dtype import DType, promote
from slang_inductor.ir.index import Call, Computed, Index, Var
from slang_inductor.ir.kernel import Axis, Kernel
from slang_inductor.ir.ops import (
    Apply,
    Attention,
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

__all__ = [
    "Apply",
    "Attention",
    "Axis",
    "Builder",
    "Call",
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
    "describe",
    "dtype_of",
    "promote",
    "range_of",
]
