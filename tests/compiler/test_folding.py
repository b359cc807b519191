"""What the compiler proves of indices and of bit fields holds at every point."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slang_inductor import ir
from slang_inductor.debugging.reference import Evaluation
from slang_inductor.dtypes import to_torch
from slang_inductor.ir.bit_fields import bit_field
from slang_inductor.ir.folding import simplified

FACTS = {"a": ir.Range(0, 11), "b": ir.Range(0, 3), "c": ir.Range(-2, 2)}
numbers = st.sampled_from([1, 2, 3, 4, 6, 8, 16, 32])
indices = st.recursive(
    st.sampled_from([*FACTS, -3, 1, 5]).map(ir.Index.of),
    lambda inner: st.one_of(
        st.builds(lambda x, n, y: x * n + y, inner, numbers | st.just(-2), inner),
        st.builds(lambda x, n: x // n, inner, numbers),
        st.builds(lambda x, n: x % n, inner, numbers),
        st.builds(lambda x, n, m: x // n * m + x % n, inner, numbers, numbers),
    ),
    max_leaves=5,
)


@settings(max_examples=150)
@given(indices)
def test_a_simplified_index_has_the_same_values(index):
    forms = [each.evaluator([*FACTS]) for each in (index, simplified(index, FACTS))]
    for point in itertools.product(*(range(r.low, r.high + 1) for r in FACTS.values())):
        assert forms[0](*point) == forms[1](*point)


dtypes = st.sampled_from([ir.DType.UINT8, ir.DType.INT8, ir.DType.INT16, ir.DType.INT32])
steps = st.one_of(
    st.tuples(st.just("cast"), dtypes),
    st.tuples(st.sampled_from(["bitwise_left_shift", "bitwise_right_shift"]), st.integers(1, 7)),
    st.tuples(st.just("bitwise_and"), st.sampled_from([3, 15, 0x70, 0xF0, 0x5A, 0xFFF])),
    st.tuples(st.sampled_from(["floordiv", "remainder", "add", "sub"]), numbers),
)


@settings(max_examples=400)
@given(dtypes, st.lists(steps, min_size=1, max_size=4))
def test_a_bit_field_is_the_value_that_its_ops_give(dtype, chain):
    new, draws = ir.Builder(), torch.Generator().manual_seed(0)
    words = torch.randint(-(2**31), 2**31, [256], generator=draws).to(to_torch(dtype))
    at = new.add(ir.Load(dtype, "words", ir.Index.of("x")))
    for op, operand in chain:
        is_cast = op == "cast"
        at = (
            new.cast(at, operand)
            if is_cast
            else new.apply(op, at, new.constant(new.dtype(at), operand))
        )
    kernel = ir.Kernel("k", (ir.Axis("x", ir.Index.of(256)),), (), (*new.values,), ())
    expected = Evaluation(kernel, {}, lambda _, places: words[places]).values[at].flatten()
    if field := bit_field(kernel.values, at):
        bits = words.long() >> field.position & 2**field.width - 1
        number = bits - (bits >> field.width - 1 << field.width) * field.signed
        assert torch.equal((number << field.shift) + field.offset, expected.long())
        assert field.low <= expected.min().item() <= expected.max().item() <= field.high
