"""Strides, offsets, aliasing, mutation, and tensors with no elements or no axes."""

import pytest
import torch
from support import assert_same, whole


def test_any_strides(target):
    def fn(plain, transposed, broadcast, sparse, windows):
        return plain + transposed * broadcast - sparse + windows, transposed.contiguous()

    views = (
        whole(40, 24).t(),
        whole(40).expand(24, 40),
        whole(48, 121)[::2, 1::3],
        whole(63).unfold(0, 40, 1),
    )
    target.check(fn, whole(24, 40), *views, exact=True)


@pytest.mark.parametrize("shape", [(64, 128), (37, 91)], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
def test_transposes(target, shape, dtype):
    target.check(
        lambda x, y: x + y.t(), whole(*shape).abs().to(dtype), whole(*shape[::-1]).abs().to(dtype)
    )


def test_one_compilation_serves_every_storage_offset(target):
    def fn(f, h, b):
        return f * h + b, f[3:] - 1, h.sum()

    compiled = target.compile(fn)
    buffers = whole(300), whole(300, dtype=torch.float16), whole(300).abs().byte()
    for offsets in [(0, 0, 0), (1, 5, 9), (4, 8, 3)]:
        views = (buffer[at : at + 256] for buffer, at in zip(buffers, offsets, strict=True))
        target.check(fn, *views, compiled=compiled, exact=True)


@pytest.mark.quick
def test_no_elements_and_no_axes(target):
    def fn(empty, scalar, x):
        reduced = empty.sum(1) - scalar, empty.prod(1), scalar.cos().sum(0)
        return *reduced, empty + scalar, torch.cat([x, empty], 1) * scalar

    target.check(fn, torch.ones(3, 0), torch.tensor(2.5), torch.randn(3, 5))


@pytest.mark.quick
def test_an_update_reads_all_of_the_old_values(target):
    def fn(x, y):
        old = x - y
        x.copy_(x.t() * y)
        y.add_(y.flip(0))
        return old, x + y

    target.check(fn, whole(257, 257), whole(257), exact=True)


def test_an_update_from_its_own_reduction(target):
    def fn(x, totals):
        x.sub_(x.amax(1, keepdim=True) + totals[:, None])
        totals.copy_(x.sum(1))

    target.check(fn, whole(3, 40_000), whole(3), exact=True)


def test_part_of_an_input_is_updated(target):
    def fn(x, rows):
        x[2:4] *= 2
        x[:, 1] = 7
        rows.add_(1)

    target.check(fn, whole(9, 5), whole(12, 6)[1::3, 2:], exact=True)


def test_interleaved_inputs_are_both_updated(target):
    def fn(even, odd):
        even.add_(100)
        odd.mul_(-2)

    x = whole(50, 2)
    target.check(fn, x[:, 0], x[:, 1], exact=True)


def test_overlapping_inputs_see_each_others_updates(target):
    def fn(head, tail):
        head.add_(10)
        return tail * 2

    x = whole(60)
    target.check(fn, x[:40], x[20:], exact=True)


def test_one_tensor_passed_twice(target):
    x = whole(33)
    target.check(lambda a, b: a.mul_(2) + b, x, x, exact=True)


def test_outputs_alias_as_in_eager(target):
    def fn(x):
        y = x + 1
        return y, y[1:], x.t()

    x = torch.randn(4, 4, device=target.device)
    y, rows, transposed = target.run(fn, x)
    assert rows.data_ptr() == y[1:].data_ptr() and transposed.data_ptr() == x.data_ptr()
    assert_same((y, rows, transposed), fn(x))


def test_as_strided_reaches_past_the_input(target):
    def fn(x, y):
        return x.as_strided((5, 7), (9, 1)).flatten()[::2] + 1, torch.as_strided_copy(y, [9], [5])

    target.check(fn, whole(100)[:10], whole(100)[:10], exact=True)


def test_as_strideds_offset_is_the_storages_wherever_the_input_starts(target):
    def fn(x, other):
        return x.as_strided((2, 2), (1, 2), 3) + (other * 2).as_strided((2,), (1,), 1)

    compiled = target.compile(fn)
    for start, other_start in (4, 0), (5, 0), (0, 0), (4, 8):
        args = torch.arange(20.0)[start:][:9], whole(20)[other_start:][:4]
        with torch.compiler.set_stance("fail_on_recompile" if other_start else "default"):
            target.check(fn, *args, compiled=compiled)


def test_a_gradient_is_not_read_at_its_results_offset(target):
    def fn(x, source, offset):
        return torch.as_strided_scatter(x, source, (2,), (1,), offset)

    x, source = whole(9)[1:].requires_grad_(), whole(2).requires_grad_()
    target.check(fn, x, source, 2, dynamic=True)


def test_a_complex_result_gets_eagers_strides(target):
    def fn(x):
        return torch.fft.ifft2(x, dim=(0, 2)), x * 2

    target.check(fn, whole(6, 7, 5).permute(2, 0, 1), fallbacks=[""])


def test_a_view_in_another_dtype_is_updated(target):
    def fn(x):
        y = x + 1
        y.view(torch.int32).bitwise_and_(0x7FFFFFFF)
        return y * 2

    target.check(fn, whole(30), exact=True)


def test_a_concatenation_of_kernel_and_aten_results(target):
    def fn(x, w):
        first = torch.cat([x.sin(), x @ w, x.sum(0, keepdim=True)])
        return first, torch.cat([first @ w, first.cos()]).cumsum(0)

    target.check(fn, torch.randn(5, 7), torch.randn(7, 7), fallbacks=["mm"])


@pytest.mark.quick
def test_a_read_only_input_keeps_its_version(target):
    weight = torch.randn(50, device=target.device, requires_grad=True)
    gate = weight.tanh()  # Autograd keeps this, and checks its version.
    target.run(lambda gate, weight: gate * weight, gate, weight).sum().backward()
    assert gate._version == weight._version == 0
    assert_same(weight.grad, (gate + weight * (1 - gate**2)).detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.bool], ids=str)
def test_a_cpu_scalar_joins_tensors_of_any_device(target, dtype):
    def fn(x, scalar):
        return x * scalar + (scalar + 1)

    compiled, x = target.compile(fn), torch.randn(20, device=target.device)
    for number in (0, 3):
        scalar = torch.tensor(number).to(dtype)
        with target.proving():
            assert_same(compiled(x, scalar), fn(x, scalar))


def test_a_transposed_load_that_neighbours_share(target):
    def fn(x):
        places, copies = x.argmax(2, True) % 8, x.expand(3, *x.shape)
        peaks = copies.cummax(1).values
        return peaks <= places, (peaks * copies - 1).clamp(-8, 8), places

    target.check(fn, torch.randn(8, 16, 33).permute(2, 1, 0))


def test_an_addend_is_ignored_where_beta_is_zero(target):
    args = torch.full((9, 9), float("nan")), torch.randn(9, 9)
    target.check(lambda c, x: torch.addmm(c, x, x, beta=0).sin(), *args, fallbacks=["mm"])


def test_one_number_for_both_axes_of_a_pooling(target):
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    target.check(lambda x: torch.nn.functional.avg_pool2d(x, (3,), (2,), (1,)), x)
