"""Matmul, convolution and attention on Vulkan: drawn shapes and tiles, against float64."""

import contextlib
import dataclasses
import itertools
import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, assume, given, seed, settings
from hypothesis import strategies as st
from support import INF, NAN, assert_same, counting, outcome, present
from torch import nn
from torch._inductor.utils import fresh_cache
from torch.utils import _pytree as pytree

import slang_inductor as si
from slang_inductor.codegen.tiles import choice
from slang_inductor.codegen.tiles.schedule import Tiles
from slang_inductor.description import Heuristics, nominal_heuristics
from slang_inductor.lowering.ops.matrices import sdpa

EXAMPLES = int(os.environ.get("MATRIX_EXAMPLES", "1"))
# A few roundings, as a share of the largest element or of the inputs' scale.
ERRORS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# Float16 takes cooperative matrices on lavapipe, and bfloat16 plain arithmetic.
dtypes = pytest.mark.parametrize("dtype", ERRORS, ids=str)
_SOME = torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.swept)
some_dtypes = pytest.mark.parametrize("dtype", _SOME, ids=str)
attend = F.scaled_dot_product_attention


def drawing(dtype):
    """Each dtype draws its own examples. Hypothesis starts with its simplest, whatever the seed, so
    one dtype alone runs that.
    """

    def decorate(run):
        examples, check = itertools.count(), run.hypothesis.inner_test

        def after_the_simplest(*args, **named):
            if next(examples) or dtype is torch.float32:
                check(*args, **named)

        run.hypothesis.inner_test = after_the_simplest
        # An example takes seconds, so a failing one is not shrunk.
        return seed(str(dtype))(settings(max_examples=1 + EXAMPLES, phases=[Phase.generate])(run))

    return decorate


def widened(tensor):
    wide = tensor.detach().double() if tensor.is_floating_point() else tensor
    return wide.requires_grad_(tensor.requires_grad)


def check(target, fn, *args, tiled=True, **how):
    """Nothing may go to ATen, and each graph is one submit."""
    expected = outcome(fn, [*map(widened, args)])
    with target.proving() as report:
        actual = outcome(target.compile(fn, **how), target.copy(args))
    for part in ("result", "gradients"):
        for got, wanted in zip(
            *(pytree.tree_leaves(x[part]) for x in (actual, expected)), strict=True
        ):
            if wanted is not None:
                largest = wanted.detach().abs().nan_to_num(0, 0).max().clamp(min=1).item()
                close = {"rtol": 0, "atol": ERRORS[got.dtype] * largest, "equal_nan": True}
                torch.testing.assert_close(got.double().cpu(), wanted, **close)
    assert target.name == "cuda" or all(len(graph.regions) == 1 for graph in report.graphs)
    assert not tiled or any("tiles" in kernel.schedule for kernel in report.kernels)
    return report


def normal(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


@contextlib.contextmanager
def drawn_tiles(data):
    """Any legal ones in place of the best, but no large ones, which lavapipe compiles slowly."""
    ranked, number = choice.ranked, data.draw(st.integers(0, 10**6), label="tiles")

    def drawn(kernel, sizes, device):
        # Those that NVIDIA's GPUs get, and the lean ones of all others.
        kinds = Heuristics(), nominal_heuristics(128, 65536)
        described = dataclasses.replace(device, heuristics=kinds[number % 3 == 2])
        legal = ranked(kernel, sizes, described)
        small = [each for each in legal if each.rows * each.columns <= 512 * each.down]
        return small and [small[number % len(small)]]

    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch, fresh_cache():
        patch.setattr(choice, "ranked", drawn)
        yield


def stored(draw, *shape, dtype):
    """Perhaps transposed, with padded rows, or off its alignment."""
    how = draw(st.sampled_from(["plain", "transposed", "padded", "offset"]))
    if how == "transposed":
        return normal(*shape[:-2], shape[-1], shape[-2], dtype=dtype, grad=False).mT
    # What lies beside it must not get in, even times zero.
    room = torch.full((*shape[:-1], shape[-1] + -shape[-1] % 8 + 8), NAN, dtype=dtype)
    view = room[..., how == "offset" :][..., : shape[-1]].copy_(torch.randn(shape))
    return view.contiguous() if how == "plain" else view


@dtypes
def test_drawn_products(graphics, dtype):
    sides = st.sampled_from([2, 9, 16, 40, 67, 128])

    @drawing(dtype)
    @given(st.sampled_from([(), (3,)]), sides, sides, st.sampled_from([8, 21, 64, 300]), st.data())
    def run(batch, rows, columns, depth, data):
        a = stored(data.draw, *batch, rows, depth, dtype=dtype)
        b = stored(data.draw, *batch, depth, columns, dtype=dtype)
        add = torch.baddbmm if batch else torch.addmm
        with drawn_tiles(data):
            report = check(
                graphics,
                lambda c, a, b: add(c, a, b, beta=0.5, alpha=2).relu(),
                *(normal(columns, dtype=dtype, grad=False), a, b),
                dynamic=data.draw(st.booleans()),
            )
        assert len(report.kernels) == 1

    run()


@some_dtypes
def test_drawn_convolutions(graphics, dtype):
    @drawing(dtype)
    @given(st.sampled_from([2, 1, 2, 3]), st.booleans(), st.booleans(), st.data())
    def run(rank, transposed, channels_last, data):
        def each_axis(*choices):
            return data.draw(st.tuples(*[st.sampled_from(choices)] * rank))

        channels = [(8, 16, 1), (3, 32, 1), (16, 12, 2), (6, 12, 6), (5, 7, 1)]
        inputs, outputs, groups = data.draw(st.sampled_from(channels))
        space, taps = each_axis(8, 6, 7), each_axis(3, 1, 2, 4)
        how = {"stride": each_axis(2, 1, 3), "padding": each_axis(1, 0, 2), "groups": groups}
        how["dilation"] = each_axis(1, 1, 2)
        if transposed:
            how["output_padding"] = [data.draw(st.integers(0, n - 1)) for n in how["stride"]]
        convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        first, second = (inputs, outputs) if transposed else (outputs, inputs)
        x = normal(2, *space, inputs, dtype=dtype, grad=False).movedim(-1, 1)
        x = (x if channels_last else x.contiguous()).requires_grad_()
        args = x, normal(first, second // groups, *taps, dtype=dtype), normal(outputs, dtype=dtype)
        try:
            assume(convolve(*map(widened, args), **how).numel())
        except RuntimeError:
            assume(False)
        with drawn_tiles(data):
            dynamic = data.draw(st.sampled_from([False, False, True]))
            check(graphics, lambda *a: convolve(*a, **how), *args, tiled=False, dynamic=dynamic)

    run()


def mask_of(kind, queries, keys, dtype):
    visible = torch.ones(queries, keys, dtype=torch.bool)
    return {
        "none": None,
        "causal": None,
        "window": visible.tril(-2).triu(-40),  # Its first rows are wholly masked.
        "padding": (torch.arange(keys) < torch.tensor([[keys], [keys // 2]]))[:, None, None],
        "bias": normal(4, queries, keys, dtype=dtype, grad=False).masked_fill(
            ~visible.tril(5), -INF
        ),
    }[kind]


@some_dtypes
def test_drawn_attention(graphics, dtype):
    lengths, sizes = st.sampled_from([70, 1, 17, 64, 130]), st.sampled_from([16, 8, 20, 32])
    kinds = st.sampled_from(["causal", "window", "none", "padding", "bias"])

    @drawing(dtype)
    @given(lengths, lengths, sizes, sizes, st.sampled_from([4, 2, 1]), kinds, st.data())
    def run(queries, keys, depth, width, key_heads, kind, data):
        query = normal(2, queries, 4, depth, dtype=dtype, grad=False).transpose(1, 2)
        key = stored(data.draw, 2, key_heads, keys, depth, dtype=dtype)
        args = [
            x.requires_grad_() for x in (query, key, normal(2, key_heads, keys, width, dtype=dtype))
        ]
        mask = mask_of(kind, queries, keys, dtype)
        how = {"is_causal": kind == "causal", "enable_gqa": True}
        with drawn_tiles(data):
            check(
                graphics,
                lambda *a: attend(*a, **how),
                *args + [mask] * (mask is not None),
                dynamic=data.draw(st.sampled_from([False, False, True])),
            )

    run()


def joined(rows, columns):
    return Tiles(rows, columns, down=rows // 16, cooperative=True, joined=True)


# The heads' sizes give panels of every width, and rows of every count of instructions.
@pytest.mark.parametrize(
    ("depth", "width", "kind", "dtype", "tiles"),
    [
        (16, 48, "causal", torch.float16, joined(64, 32)),
        (32, 96, "window", torch.bfloat16, joined(128, 64)),
        (128, 128, "bias", torch.float16, joined(64, 64)),
        (20, 64, "padding", torch.float16, joined(128, 128)),
        (112, 16, "none", torch.float16, joined(64, 16)),
        (64, 40, "causal", torch.float16, Tiles(128, 64, down=4, cooperative=True)),
        (128, 24, "window", torch.bfloat16, Tiles(32, 32, down=2, cooperative=True, lean=True)),
    ],
    ids=str,
)
def test_attention_on_cudas_tensor_cores(cuda, monkeypatch, depth, width, kind, dtype, tiles):
    if tiles.joined and torch.cuda.get_device_capability() != (9, 0):
        tiles = dataclasses.replace(tiles, joined=False)
    monkeypatch.setattr(sdpa, "_beats_library", lambda *_: True)
    monkeypatch.setattr(choice, "ranked", lambda kernel, *_: [tiles] * bool(kernel.algorithm))
    shapes = (2, 4, 200, depth), (2, 2, 333, depth), (2, 2, 333, width)
    args, mask = [normal(*each, dtype=dtype) for each in shapes], mask_of(kind, 200, 333, dtype)
    how = {"is_causal": kind == "causal", "enable_gqa": True}
    with fresh_cache():
        check(cuda, lambda *a: attend(*a, **how), *args + [mask] * (mask is not None))


def test_cuda_leaves_atens_fastest_attention_and_takes_the_rest(cuda):
    def fn(q, k, v, bias):
        return attend(q, k, v) + attend(q, k, v, bias.permute(2, 0, 1))

    args = [normal(2, 4, 96, 64, dtype=torch.bfloat16) for _ in "qkv"]
    with cuda.proving(["flash", "cudnn"]) as report:
        outcome(cuda.compile(fn), cuda.copy([*args, normal(96, 96, 4, dtype=torch.bfloat16)]))
    assert len(report.fallbacks) == 2
    assert sum("tiles" in kernel.schedule for kernel in report.kernels) == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_rows_that_are_partly_aligned_load_in_pieces(graphics, dtype):
    """The NaN beside each row shares its last piece."""
    a, b = torch.full((2, 24, 22), NAN, dtype=dtype)[..., :21].normal_()
    [kernel] = check(graphics, lambda a, b: a @ b.mT, a, b).kernels
    assert kernel.source.count("loadInPieces") == 2


def test_long_odd_rows_are_aligned_once_by_the_kernel_that_computes_them(graphics):
    def fn(x, right, left):
        x = x.tanh()
        return x @ right, x.t() @ left

    shapes = (24, 1027), (1027, 256), (24, 256)
    kernels = check(graphics, fn, *(normal(*each, grad=False) for each in shapes)).kernels
    assert [each.source.count("loadWide") for each in kernels[1:]] == [2, 2]


@pytest.mark.parametrize(
    ("head", "mask_shape"), [(16, (3, 40, 50)), (16, (2, 3, 40, 50)), (136, (2, 1, 1, 50))]
)
def test_a_learnt_mask_and_large_heads(graphics, head, mask_shape):
    args = normal(2, 3, 40, head), normal(2, 3, 50, head), normal(2, 3, 50, head)
    check(graphics, attend, *args, normal(*mask_shape))


def repeated(x, times=2):
    batch, heads, keys, size = x.shape
    return x[:, :, None].expand(batch, heads, times, keys, size).reshape(batch, -1, keys, size)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "mask_shape", "dynamic"),
    [
        (torch.float16, 1, 576, (1, 1, 1, 576), False),
        (torch.float32, 1, 150, None, True),
        (torch.bfloat16, 2, 150, (2, 4, 2, 150), False),
    ],
    ids=["a static cache", "a growing cache", "a bias for each head"],
)
def test_few_queries_split_their_keys_and_read_shared_ones_in_place(
    graphics, dtype, queries, keys, mask_shape, dynamic
):
    shapes = (2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 16)
    args = [normal(*shape, dtype=dtype, grad=False) for shape in shapes]
    if mask_shape and mask_shape[1] == 1:
        args.append((torch.arange(keys) < 70).view(mask_shape))
    elif mask_shape:
        bias = torch.randn(mask_shape, dtype=dtype)
        bias[0, 0, 0], bias[0, 1, :, :64], bias[1, 2, :, 100:] = -INF, -INF, -1e9
        args.append(bias)

    def fn(query, key, value, *mask):
        return attend(query, repeated(key), repeated(value), *mask)

    kernels = check(graphics, fn, *args, dynamic=dynamic).kernels
    [tiled] = (at for at, kernel in enumerate(kernels) if "tiles" in kernel.schedule)
    assert len(kernels) == tiled + 2 and not any("clone" in kernel.name for kernel in kernels)


def test_parts_of_a_row_that_a_large_number_masks_weigh_as_their_keys_do(graphics):
    query, key, value = (normal(1, 2, count, 8, grad=False) for count in (1, 70, 70))
    args = graphics.copy((query, key, value, torch.full((1, 70), -1e30)))
    assert_same(graphics.run(attend, *args).cpu(), value.mean(2, keepdim=True))


def test_heads_that_are_repeated_in_another_order_are_copied(graphics):
    def fn(query, key):
        key = key[:, None].expand(1, 2, 2, 9, 8).reshape(1, 4, 9, 8)
        return attend(query, key, key)

    check(graphics, fn, normal(1, 4, 1, 8, grad=False), normal(1, 2, 9, 8, grad=False))


@pytest.mark.quick
@dtypes
def test_a_layer_uses_the_devices_best_unit(graphics, dtype):
    args = normal(40, 32, dtype=dtype), normal(24, 32, dtype=dtype), normal(24, dtype=dtype)
    report = check(graphics, lambda *a: F.gelu(F.linear(*a)), *args)
    offered = {str(each.dtype) for each in graphics.runtime.description.fragments}
    [kernel] = report.graphs[0].kernels
    assert ("cooperative" in kernel.schedule) == (str(dtype).removeprefix("torch.") in offered)
    assert "float16" in offered or "llvmpipe" not in graphics.runtime.name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_attention_where_sums_cannot_become_operands(graphics, monkeypatch, dtype):
    lacking = dataclasses.replace(graphics.runtime.description, converts_sums=False)
    monkeypatch.setattr(graphics.runtime, "description", lacking)
    with fresh_cache():
        check(graphics, attend, *(normal(1, 2, 40, 16, dtype=dtype) for _ in "qkv"))


def test_the_largest_heads(graphics):
    args = (normal(1, 1, 20, 128, dtype=torch.bfloat16) for _ in "qkv")
    check(graphics, lambda *a: attend(*a, is_causal=True), *args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_scores_that_keep_growing_and_lowest_masks(graphics, dtype):
    key = torch.arange(100.0)[:, None].expand(100, 8).to(dtype).contiguous()[None]
    mask = torch.zeros(3, 100, dtype=dtype)
    mask[1, 50:] = torch.finfo(dtype).min
    query, value = torch.ones(1, 3, 8, dtype=dtype), normal(1, 100, 8, dtype=dtype, grad=False)
    check(graphics, lambda *a: attend(*a, scale=0.125), query, key, value, mask)


def test_dropout_draws_the_same_weights_in_both_directions(graphics):
    """With the identity for values, the result is the weights themselves."""
    query, key, value = graphics.copy([normal(2, 3, 40, 8), normal(2, 3, 32, 8), torch.eye(32)])
    value = value.expand(2, 3, 32, 32).clone().requires_grad_()
    compiled = graphics.compile(lambda *a: attend(*a, dropout_p=0.25))
    with graphics.proving(["seeds", "randint"]):
        actual = outcome(compiled, [query, key, value])
    kept = actual["result"] != 0
    assert abs(kept.float().mean() - 0.75) < 0.03 and not torch.equal(kept[0], kept[1])
    assert not torch.equal(kept, compiled(query, key, value) != 0)
    expected = outcome(
        lambda q, k, v: ((q @ k.mT / 8**0.5).softmax(-1) * kept / 0.75) @ v,
        [x.detach().requires_grad_() for x in (query, key, value)],
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_dropouts_draws_are_unrelated(gpu, monkeypatch):
    """To those of their neighbours, and to those of other heads."""
    monkeypatch.setattr(sdpa, "_beats_library", lambda *_: True)
    query, value = torch.zeros(8, 512, 16).half(), torch.eye(64).half().expand(8, 64, 64)
    args = gpu.copy([query, query[:, :64], value])
    kept = gpu.run(lambda *a: attend(*a, dropout_p=0.5), *args, fallbacks=["seeds", "randint"])
    signs = (kept != 0).float() * 2 - 1
    shifts = itertools.product(range(2), range(-4, 5), range(32))
    means = [(signs * signs.roll(shift, (0, 1, 2))).mean() for shift in shifts if any(shift)]
    assert torch.stack([signs.mean(), *means]).abs().max() < 5 / signs.numel() ** 0.5


def test_attention_takes_memory_linear_in_the_sequence(graphics):
    x = graphics.copy(normal(1, 1, 1024, 8))
    report = si.explain(lambda x: attend(x, x, x, dropout_p=0.1), x, options={"target": "vulkan"})
    assert len(report.graphs) == 2 and all(g.heap_bytes < 10 * x.nbytes for g in report.graphs)


@pytest.mark.quick
def test_torchs_own_transformer_layer_and_a_convolution(graphics):
    layers = nn.Conv1d(8, 16, 3), nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
    stem, layer = (each.to(graphics.device) for each in layers)
    report = graphics.check(lambda x: layer(stem(x).permute(2, 0, 1)), normal(2, 8, 22))
    assert [len(graph.regions) for graph in report.graphs] == [1, 1]
    assert sum("attention" in kernel.name for kernel in report.kernels) >= 3


def test_attention_in_inference_mode_and_under_autocast(graphics):
    x = graphics.copy(normal(1, 2, 20, 16, grad=False))
    with torch.inference_mode(), torch.autocast(graphics.device, torch.bfloat16):
        assert graphics.check(lambda x: attend(x, x, x) @ x.mT / 16, x).kernels


@pytest.mark.parametrize("transposed", [False, True])
def test_one_row_is_a_plain_reduction(graphics, transposed):
    weight = normal(300, 64, grad=False).T if transposed else normal(64, 300, grad=False)
    report = check(graphics, lambda x, w: (x @ w).tanh(), torch.randn(1, 64), weight, tiled=False)
    assert [k.schedule for k in report.kernels if "tiles" not in k.schedule] and len(
        report.kernels
    ) == 1


def test_a_thin_result_splits_its_sum(graphics):
    [kernel] = check(graphics, torch.mm, torch.randn(8, 8000), torch.randn(8000, 8)).kernels
    assert "parts of" in kernel.schedule


def test_products_beside_their_neighbours(graphics):
    def fn(x, w, v, nothing):
        gated = F.silu(x @ w) * (x @ v)
        addend = torch.addmm(x * NAN, x, w, beta=0)
        constant = torch.ones_like(x) @ w + nothing @ nothing.T
        x.copy_(x @ x.T)
        return gated.sum(0), addend.T + 1, constant, torch.cat([w @ v, v @ w], 1)

    check(graphics, fn, *(torch.randn(24, 24) for _ in range(3)), torch.randn(24, 0))


def test_one_graph_serves_changing_sizes(graphics):
    compiled = graphics.compile(lambda x, w: attend(*[x @ w] * 3, is_causal=True), dynamic=True)
    for batch, length in [(3, 5), (4, 40), (2, 35)]:
        x, w = graphics.copy([torch.randn(batch, 2, length, 16), torch.randn(16, 16) / 4])
        stance = "fail_on_recompile" if length > 5 else "default"
        with torch.compiler.set_stance(stance), graphics.proving():
            actual = compiled(x, w)
        torch.testing.assert_close(
            actual, attend(*[x @ w] * 3, is_causal=True), rtol=1e-4, atol=1e-4
        )


POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1),
    "average": lambda x: F.avg_pool2d(x, 2),
    "global": lambda x: F.adaptive_avg_pool2d(x, 1),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (5, 3)),
    "growing": lambda x: F.adaptive_avg_pool2d(x, (12, 29)),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "embedding": lambda x: F.embedding(torch.arange(7, device=x.device) % 3, x[0, 0]),
}


@pytest.mark.parametrize("name", POOLS)
def test_other_layers_stay_on_the_device(graphics, name):
    check(graphics, POOLS[name], normal(2, 3, 12, 12, dtype=torch.bfloat16), tiled=False)


def test_what_is_not_covered_goes_to_aten_with_its_reason(graphics):
    def fn(x, heads):
        return (x @ x).relu(), attend(heads, heads, heads) + 1

    args = torch.randn(9, 9).double(), torch.randn(1, 1, 4, 16).double()
    report = graphics.check(fn, *args, fallbacks=["mm", "attention"])
    reasons = " ".join(each.reason for each in report.fallbacks)
    assert "bfloat16" in reasons
    assert "at most 32 bits" in reasons or graphics.device == "cuda"  # ATen makes products of it.


def test_other_targets_and_backends_keep_atens_attention(cpu):
    x = normal(1, 2, 8, 8, grad=False)
    check(present("vulkan"), lambda x: attend(x, x, x) + 1, x)
    assert cpu.check(lambda x: attend(x, x, x) + 1, x, fallbacks=["attention"]).fallbacks
    assert not torch.ops.aten.scaled_dot_product_attention.default.py_kernels


def test_tiles_are_tuned_and_recorded(graphics, tmp_path, monkeypatch):
    monkeypatch.setenv("SLANG_INDUCTOR_TUNING_FILE", str(tmp_path / "tuning.json"))
    args, options = (
        graphics.copy([torch.randn(20, 24), torch.randn(24, 20)]),
        {"target": graphics.name},
    )
    with fresh_cache(), counting() as counted:
        [tuned] = si.autotune(torch.mm, args, options=options).kernels
    assert counted["tuning_trials"] > 2 and "tiles" in tuned.schedule
    torch.compiler.reset()
    with fresh_cache(), counting() as counted:
        [kernel] = check(graphics, torch.mm, *(x.cpu() for x in args), mode="max-autotune").kernels
    assert kernel.schedule == tuned.schedule and not counted["tuning_trials"]
