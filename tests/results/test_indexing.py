"""Gathers, scatters and masked loads, and indices that are out of range."""

import pytest
import torch
import torch.nn.functional as F
from support import run_python, whole

import slang_inductor as si


@pytest.mark.quick
def test_negative_indices_count_from_the_end(target):
    def fn(table, links, first):
        return table[links[first]] - table[first, :1]

    target.check(
        fn, torch.randn(23, 5), torch.randint(-23, 23, (23,)), torch.randint(-23, 23, (90,))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_colliding_additions_all_arrive(target, dtype):
    def fn(table, rows, which):
        return table.index_add(0, which, rows), table[which] * rows

    leaves = (whole(count, 3, dtype=dtype).requires_grad_() for count in (7, 1501))
    left = target.sums_left(dtype)
    target.check(fn, *leaves, torch.randint(7, (1501,)), exact=True, fallbacks=left)


def test_scatters_keep_the_rest(target):
    def fn(x, which, values):
        put = x.index_put((which,), values)
        return (
            put,
            x.scatter(0, which[:, None].expand_as(values), values),
            x.gather(1, which[None] % 6),
        )

    target.check(fn, torch.randn(40, 6), torch.randperm(40)[:11], torch.randn(11, 6))


def test_embeddings_train(target):
    table = torch.randn(50, 24, requires_grad=True)
    target.check(
        lambda table, tokens: F.embedding(tokens, table, padding_idx=3),
        table,
        torch.randint(50, (4, 30)),
    )


def test_masks_nest(target):
    def fn(a, b):
        left = F.pad(a.sqrt(), (1, 2), value=-3.0)
        return F.pad(torch.cat([left, -b.flip(0)], 1), (2, 1, 0, 3), value=9.0) * 2

    target.check(fn, torch.rand(6, 7), torch.randn(6, 4))


def test_a_scalar_is_flipped(target):
    target.check(lambda x: x.sum().flip(0) + x, whole(5), exact=True)


def test_pooling_padding_and_resizing_train(target):
    def fn(x):
        padded = F.pad(x, (2, 1, 1, 2), mode="reflect")
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.avg_pool2d(padded, 2),
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        )

    target.check(fn, torch.randn(2, 3, 10, 12, requires_grad=True), fallbacks=["pool2d_backward"])


def test_rotary_embedding(target):
    def fn(x, angles):
        low, high = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()

    target.check(fn, torch.randn(2, 3, 9, 32), torch.randn(9, 32))


@pytest.mark.quick
def test_sums_of_dtypes_without_atomics_go_to_aten(target):
    def fn(counts, flags, one, at):
        return (
            (counts * 2).index_put((at,), at, accumulate=True),
            flags.index_put((at,), at > 0, accumulate=True),
            one.index_add(0, at[:1], one),
        )

    args = torch.arange(4), torch.zeros(4).bool(), torch.tensor(3), torch.arange(9) % 3
    assert target.check(fn, *args, fallbacks=["index_put"]).fallbacks


BAD_ACCESSES = {
    "gather": lambda x, which: x[which] + 1,
    "scatter": lambda x, which: x.index_put_((which,), torch.ones((), device=x.device)),
    "atomic": lambda x, which: x.index_put_(
        (which,), torch.ones((), device=x.device), accumulate=True
    ),
}


@pytest.mark.parametrize("access", BAD_ACCESSES)
def test_an_index_out_of_range_raises_and_touches_nothing(target, access):
    if target.name == "cuda":
        script = f"""
            import torch, test_indexing
            fn = torch.compile(test_indexing.BAD_ACCESSES[{access!r}], backend="slang")
            fn(torch.zeros(10, device="cuda"), torch.tensor([1, 10], device="cuda"))
            torch.cuda.synchronize()
        """
        output = run_python("-c", script, succeeds=False)
        assert "index out of bounds" in output and "device-side assert" in output
        return
    fn = target.compile(BAD_ACCESSES[access])
    memory = torch.zeros(48, device=target.device)
    good = torch.tensor([0, 9], device=target.device)
    for bad in (10, -11, 2**32, -(2**62)):
        with pytest.raises(IndexError, match="out of bounds for a dimension of size 10") as caught:
            fn(memory[16:26], torch.tensor([1, bad], device=target.device))
            assert target.device == "cuda"
            fn(memory[16:26], good)
        assert isinstance(caught.value, si.SlangError)
        assert not memory[:16].any() and not memory[26:].any()
    target.check(BAD_ACCESSES[access], torch.zeros(10), good, compiled=fn)


def test_integer_division_by_zero_is_as_in_eager(target):
    fn = target.compile(lambda a, b: a // b)
    args = torch.tensor([4, 5], device=target.device), torch.tensor([2, 0], device=target.device)
    if target.device == "cuda":
        assert fn(*args)[0] == 2
    else:
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            fn(*args)


def test_masked_scatter_and_its_gradient(target):
    x, source = (torch.randn(5, 6, requires_grad=True) for _ in range(2))
    target.check(torch.masked_scatter, x, torch.rand(5, 6) > 0.5, source, fallbacks=["masked"])


def test_crowded_sums_of_16_bits_are_rounded_once(target):
    """One at a time, they would stop growing at 256."""
    args = torch.zeros(3).bfloat16(), torch.arange(1536) % 3, torch.ones(1536).bfloat16()
    found = target.run(lambda x, at, terms: x.index_put([at], terms, True), *target.copy(args))
    assert found.tolist() == [512] * 3


@pytest.mark.parametrize(
    ("add", "is_atomic"),
    [
        (lambda table, at, rows: table.index_add(0, at, rows), False),
        (lambda table, at, rows: table.scatter_add(1, at[:, None].expand(-1, 70)[:9], rows), True),
    ],
    ids=["rows", "within rows"],
)
def test_the_cpu_adds_to_its_own_columns_without_atomics(cpu, add, is_atomic):
    report = cpu.check(add, whole(9, 70), torch.arange(600) % 9, whole(600, 70))
    assert any("atomicAdd" in kernel.source for kernel in report.kernels) == is_atomic


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_cpu_moves_every_pattern_of_16_bits_as_it_is(cpu, dtype):
    table = torch.arange(2**16).short().view(64, -1)
    rows = torch.randperm(64)
    assert cpu.run(F.embedding, rows, table.view(dtype)).view(torch.int16).equal(table[rows])
