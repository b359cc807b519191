"""Each rule of the IR, broken."""

import dataclasses

import pytest

import slang_inductor as si
from slang_inductor import ir
from slang_inductor.ir import Apply, Axis, DType, Field, Index, Load, Reduce, Scope, Store

F32, ROW, COLUMN = DType.FLOAT32, Index.of("row"), Index.of("column")
ROW_SUM = ir.Kernel(
    "row_sum",
    (Axis("row", Index.of(4)),),
    (Axis("column", Index.of(8)),),
    (Load(F32, "in0", ROW * 8 + COLUMN), Reduce((F32,), "sum", (0,)), Field(F32, 1, 0)),
    (Store(F32, "out0", ROW, 2, scope=Scope.ROW),),
)


def with_value(*values, stored=2):
    effect = dataclasses.replace(ROW_SUM.effects[0], value=stored)
    return dataclasses.replace(ROW_SUM, values=(*ROW_SUM.values, *values), effects=(effect,))


BROKEN = {
    "does not come before it": with_value(Apply(F32, "neg", (3,))),
    "two axes have one name": dataclasses.replace(ROW_SUM, reduced=ROW_SUM.parallel),
    "rows have a length": dataclasses.replace(ROW_SUM, reduced=(), length=Index.of(3)),
    "shares its kernel": with_value(ir.Algorithm("product", ("term",), (0,))),
    "takes a state for a number": with_value(stored=1),
    "not a bool": with_value(Load(F32, "in0", ROW, mask=2)),
    "a float in its index": with_value(Load(F32, "in0", Index.of(ir.Computed(2)))),
    "accessed as two types": with_value(Load(DType.INT32, "in0", ROW)),
    "mixes types": with_value(ir.Constant(DType.INT32, 1), Apply(F32, "add", (2, 3))),
    "not a field": with_value(Field(F32, 1, 1)),
    "changes along it": with_value(stored=0),
    "before all rows are done": dataclasses.replace(
        with_value(ir.ColumnSum(F32, 0)), effects=(Store(F32, "out0", COLUMN, 3),)
    ),
}


def test_a_valid_kernel_passes():
    assert ir.verified(ROW_SUM) is ROW_SUM


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_rule_is_named(rule):
    with pytest.raises(si.SlangError, match=rule):
        ir.verified(BROKEN[rule])
