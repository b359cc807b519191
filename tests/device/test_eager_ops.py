"""Uncompiled ops on the slang device."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from on_device import SLANG, check, staying_on_the_device, to_cpu
from support import NAN, assert_same, counting, outcome, whole

import slang_inductor as si
from slang_inductor.torch_device.kernels.launcher import EagerLauncher


def grad(*shape):
    return torch.randn(shape, requires_grad=True)


OPS = {
    "broadcast": (lambda x, y: (x * y + 2).tanh(), lambda: (grad(3, 5), grad(5))),
    "transposed": (lambda x: x.t().contiguous() - x.t(), lambda: (torch.randn(40, 24),)),
    "promotion": (lambda i, h: (i / 2, i * h, i > 0.5), lambda: (whole(6).long(), whole(6).half())),
    "in place": (lambda x, y: x[1:].addcmul_(y, y, value=3), lambda: (whole(8), whole(7))),
    "cat": (lambda x, y: torch.cat([x, y.long()], 1), lambda: (grad(3, 2), whole(3, 5))),
    "reductions": (lambda x: (x.sum(1), x.argmax(-1), x.softmax(1)), lambda: (grad(4, 9),)),
    "indexing": (lambda x, i: (x[i], F.embedding(i, x)), lambda: (grad(5, 3), torch.arange(3))),
    "indexed write": (
        lambda x, i: x.index_copy_(0, i, x[:2] + 1),
        lambda: (whole(5, 3), torch.tensor([4, 2])),
    ),
    "linear": (F.linear, lambda: (grad(6, 5), grad(7, 5), grad(7))),
    "convolution": (F.conv2d, lambda: (grad(2, 3, 6, 6), grad(4, 3, 3, 3), grad(4))),
    "attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True),
        lambda: (grad(2, 4, 6, 8), grad(2, 2, 6, 8)),
    ),
    "arange": (lambda x: x + torch.arange(7, 1, -2, device=x.device), lambda: (whole(3),)),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_runs_on_the_device(name):
    fn, make = OPS[name]
    check(fn, *make())


def test_volumes_are_pooled_in_16_bits_which_the_cpu_cannot_do(device):
    x = whole(1, 2, 4, 4, 6)
    with staying_on_the_device():
        pooled = F.avg_pool3d(x.bfloat16().to(device), 2)
    assert_same(pooled.cpu(), F.avg_pool3d(x, 2).bfloat16())


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer(kind):
    layer = kind(3, 3)
    check(lambda x: layer.to(x.device)(x)[0], grad(2, 2, 3))


def test_the_gradient_of_upsampling_follows_a_fractional_scale():
    def upsample(x):
        return F.interpolate(x, scale_factor=1.7)

    x = grad(1, 1, 4, 4)
    assert_same(to_cpu(outcome(upsample, SLANG.copy([x]))), outcome(upsample, [x]))


@st.composite
def views(draw, shape):
    order = draw(st.permutations(range(len(shape))))
    step, start = draw(st.integers(1, 2)), draw(st.integers(0, 1))
    sizes = [shape[at] for at in order]
    base = whole(*sizes[:-1], start + step * sizes[-1])[..., start::step]
    return base.permute([order.index(at) for at in range(len(shape))])


@settings(max_examples=12)
@given(st.data())
def test_a_map_keeps_eagers_values_and_strides_for_any_layout(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 8, 9]), min_size=1, max_size=3))
    x, y = data.draw(views(shape)), data.draw(views(shape[data.draw(st.integers(-1, 0)) :]))
    result = torch.add(*SLANG.copy((x, y)))
    assert_same(result.cpu(), x + y, exact=True)
    long = [at for at, size in enumerate(shape) if size > 1]
    assert [result.stride(at) for at in long] == [(x + y).stride(at) for at in long]


def test_one_kernel_serves_every_size_and_number(device):
    def step(size, number):
        x = torch.full((size,), 1.0, device=device)
        return (x * number).view(1, 1, -1).exp().cpu()

    step(3, 0.5)
    with counting() as counted:
        for size in (1, 2, 64, 1001, 70_000):
            assert_same(step(size, 1 / size), torch.full((1, 1, size), math.exp(1 / size)))
    assert not counted["kernels_compiled"]


def test_a_reduction_is_traced_once_for_many_sizes(device, monkeypatch):
    from slang_inductor.torch_device.kernels import tracing

    torch.ones(3, 5, device=device).amax(1)
    monkeypatch.delattr(tracing, "lower")
    with staying_on_the_device() as counted:
        for rows, columns in ((2, 2), (7, 3), (40, 63)):
            x = torch.randn(rows, columns)
            assert_same(x.to(device).amax(1).cpu(), x.amax(1), exact=True)
    assert not counted["kernels_compiled"]


@pytest.mark.quick
def test_ops_are_gathered_into_few_submits(device):
    x = torch.zeros(4, device=device)
    with counting() as counted:
        for _ in range(500):
            x += 1
        assert x.tolist() == [500] * 4
    assert counted["launches"] == 500 and counted["submits"] < 15


def test_an_op_may_read_what_it_writes(device):
    x = torch.arange(5000.0, device=device)
    x[1:] += x[:-1]
    assert_same(x.cpu(), (2 * torch.arange(5000.0) - 1).clamp(min=0), exact=True)


@pytest.mark.quick
def test_any_other_op_runs_on_the_cpu_and_is_named_once(device, monkeypatch):
    monkeypatch.setattr("slang_inductor.torch_device.fallback._named", set())
    x, out = torch.randn(4, 4), torch.empty(0, device=device)
    with warnings.catch_warnings(record=True) as seen, counting() as counted:
        warnings.simplefilter("always")
        first = torch.special.bessel_j0(x.to(device))
        torch.special.bessel_j0(x.to(device), out=out)
    assert_same(to_cpu((first, out)), (torch.special.bessel_j0(x),) * 2)
    assert first.device == device and counted["cpu_fallbacks"] == 2
    assert ["aten.special_bessel_j0" in str(each.message) for each in seen] == [True]


@pytest.mark.filterwarnings("ignore::slang_inductor.errors.CpuFallbackWarning")
def test_the_gradient_of_a_factored_matrix_with_gaps_is_not_transposed():
    def fn(*matrices):
        a, b, c = ((each * 2)[:, ::2] for each in matrices)
        return a.det(), b.slogdet()[1], torch.linalg.solve(c, c[0] + 1)

    args = [(torch.rand(3, 6) + 2 * torch.eye(3).repeat_interleave(2, 1)) for _ in range(3)]
    args = [each.requires_grad_() for each in args]
    assert_same(to_cpu(outcome(fn, SLANG.copy(args))), outcome(fn, args))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.complex128])
def test_copies_keep_any_dtype(device, dtype):
    x = torch.randn(6, 50).to(dtype)
    target = torch.zeros(6, 100, dtype=dtype, device=device)
    target[:, ::2] = x
    for got, wanted in ((target[:, ::2].clone(), x), (target[:, 0], x[:, 0])):
        assert torch.equal(got.cpu().to(torch.complex128), wanted.to(torch.complex128))


def test_lazy_signs_count(device):
    z = torch.randn(4, dtype=torch.complex64)
    assert_same((z.to(device).conj().imag + 1).cpu(), z.conj().imag + 1)
    assert_same(z.conj().to(device).cpu(), z.conj())


def test_resize_keeps_the_elements(device):
    x = torch.arange(4, device=device).resize_(2, 300)
    assert x.shape == (2, 300) and x[0, :4].tolist() == [0, 1, 2, 3]


def test_random_numbers_have_their_distributions(device):
    with staying_on_the_device():
        uniform, normal = torch.rand(20_000, device=device), torch.randn(20_000, device=device)
        dice = torch.randint(1, 7, (20_000,), device=device)
        dropped = F.dropout(torch.ones(20_000, device=device), 0.25)
        weights = torch.tensor([1.0, 0.0, 3.0], device=device).expand(20_000, 3)
        chosen = torch.multinomial(weights, 1)
    uniform, normal, dice, dropped, chosen = to_cpu((uniform, normal, dice, dropped, chosen))
    found = (
        uniform.mean(),
        normal.mean(),
        normal.std(),
        dropped.mean(),
        (chosen == 2).float().mean(),
    )
    assert [*map(float, found)] == pytest.approx([0.5, 0, 1, 1, 0.75], abs=0.03)
    assert dice.unique().tolist() == [1, 2, 3, 4, 5, 6] and not (chosen == 1).any()


@pytest.mark.parametrize("draw", [torch.randn, torch.randperm])
def test_manual_seed_repeats_the_draws_and_spares_the_cpus(device, draw):
    torch.manual_seed(3)
    before = torch.get_rng_state()
    first, second = draw(50, device=device), draw(50, device=device)
    assert torch.equal(torch.get_rng_state(), before) and not torch.equal(first, second)
    torch.manual_seed(3)
    assert torch.equal(draw(50, device=device), first)


OPTIMIZERS = {
    "foreach AdamW": lambda p: torch.optim.AdamW(p, 0.1),
    "fused AdamW": lambda p: torch.optim.AdamW(p, 0.1, fused=True),
    "fused Adam": lambda p: torch.optim.Adam(
        p, 0.1, weight_decay=0.3, amsgrad=True, maximize=True, fused=True
    ),
    "fused SGD": lambda p: torch.optim.SGD(p, 0.1, 0.9, 0, 0.2, nesterov=True, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_with_clipping(device, name):
    starts, gradients = [torch.randn(5), torch.randn(3, 4)], torch.randn(3, 17)

    def train(where):
        parameters = [torch.nn.Parameter(each.to(where, copy=True)) for each in starts]
        optimizer = OPTIMIZERS[name](parameters)
        for row in gradients:
            for parameter, part in zip(parameters, row.split([5, 12]), strict=True):
                parameter.grad = part.view_as(parameter).to(where, copy=True)
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
        return [each.detach() for each in parameters]

    with staying_on_the_device() as counted:
        actual = train(device)
    assert not counted["bytes_from_device"]
    assert_same(to_cpu(actual), train("cpu"))


@pytest.mark.quick
def test_autocast_covers_the_ops_that_it_does_on_cuda():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    missing = {*names} - {
        *torch._C._dispatch_get_registrations_for_dispatch_key("AutocastPrivateUse1")
    }
    assert len(names) > 100
    assert not {name for name in missing if name.startswith("aten::") and "cudnn" not in name} - {
        "aten::_thnn_fused_gru_cell",
        "aten::_thnn_fused_lstm_cell",
        "aten::_scaled_dot_product_flash_attention",
    }


def test_grad_scaler_skips_a_step_that_overflows(device):
    weight = torch.nn.Parameter(torch.ones(8, 8, device=device))
    optimizer, scaler = torch.optim.SGD([weight], 0.5), torch.amp.GradScaler("slang", 2.0**17)
    seen = []
    with staying_on_the_device():
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("slang", torch.float16):
                product = torch.eye(8).to(device) @ weight
                loss = product.sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            seen.append((scaler.get_scale(), weight[0, 0].item()))
    assert (product.dtype, loss.dtype) == (torch.float16, torch.float32)
    assert seen == [(2**16, 1), (2**15, 1), (2**15, 0.5)]


def test_printing_runs_no_kernel(device):
    x = torch.tensor([[1.5, NAN]], device=device)
    with counting() as counted:
        assert repr(x) == "tensor([[1.5000,    nan]], device='slang:0')"
    assert not counted["launches"] and not counted["cpu_fallbacks"]


REFUSED = {
    "same device": [
        lambda x: x + torch.ones(3),
        lambda x: torch.ones(3).add_(x),
        lambda x: x[None] @ torch.ones(3, 2),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.linalg.cross(x, torch.ones(3)),
    ],
    "must match the size": [lambda x: x + x[:2]],
    "can't be cast": [lambda x: x.long().add_(x)],
    "more than one element": [lambda x: x[:1].expand(3).add_(x)],
    "cannot be multiplied": [lambda x: x[None] @ x[None]],
    "source tensor shape": [lambda x: x.expand(2, 3).index_add(0, x[:2].long(), x[:2, None])],
    "no device slang:1": [lambda x: x.to("slang:1")],
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_operands_are_refused(device, message):
    for fn in REFUSED[message]:
        with pytest.raises(RuntimeError, match=message):
            fn(torch.ones(3, device=device))


def test_a_bad_index_is_raised_by_the_next_read_and_only_by_that(device):
    x = torch.ones(4, device=device)
    picked = x[torch.tensor([1, 9], device=device)]
    with pytest.raises(IndexError, match="out of bounds") as raised:
        picked.cpu()
    assert isinstance(raised.value, si.SlangError) and x.sum().item() == 4


def test_no_op_loses_its_derivative_to_a_kernel_of_ours():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")
    composite = {
        *torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    }
    assert composite & {*names} == {"aten::scaled_dot_product_attention"}


def test_indices_have_64_bits_only_where_the_sizes_need_them(device, monkeypatch):
    sources = []

    def note(launcher, scheduled, sizes):
        sources.append(scheduled.shaders[0].source)
        return lambda *_: None

    monkeypatch.setattr(EagerLauncher, "bind", note)
    monkeypatch.setattr(EagerLauncher, "_remember", lambda *_: None)
    for side in (65, 2000):
        one = torch.empty(side, side, device=device)
        one.expand(side, side, side).sum(1)
        one[None].expand(65, side, side).amax(2)
    assert ["int64_t(args.size" in source for source in sources] == [False, False, True, False]
