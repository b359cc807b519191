"""Products with a few rows, quantised weights, and attention for a few queries."""

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, assert_same, present, whole

HALF, BFLOAT = torch.float16, torch.bfloat16


def launches(report):
    return sum(kernel.calls for kernel in report.kernels)


def rms_norm(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotate_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotate_pairs(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def weights(*shape, dtype=torch.float32):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(dtype)


@pytest.mark.parametrize(
    "rows, norm, rotate",
    [
        (1, rms_norm, rotate_halves),
        (3, lambda x, gain: F.layer_norm(x, gain.shape, gain, gain), rotate_pairs),
    ],
)
def test_a_norm_three_products_rotations_and_cache_writes_are_one_launch(gpu, rows, norm, rotate):
    def project(x, gain, matrices, bias, cos, sin, keys, values, position):
        x = norm(x, gain)
        q, k, v = (F.linear(x, w, bias[: len(w)]).view(rows, -1, 1, 16) for w in matrices)
        keys.index_copy_(2, position, rotate(k, cos, sin))
        values.index_copy_(2, position, v)
        return rotate(q, cos, sin)

    matrices = [weights(outputs, 96) for outputs in (64, 32, 32)]
    small = (torch.randn(size) for size in (64, 16, 16))
    caches = torch.randn(2, rows, 2, 5, 16).unbind()
    args = torch.randn(rows, 96), torch.randn(96), matrices, *small, *map(torch.clone, caches)
    assert launches(gpu.check(project, *args, torch.tensor([3]))) == 1


def test_a_gated_layer_with_its_residual_is_two_launches(gpu):
    def layers(x, gain, gate, up, down):
        for _ in range(2):
            normed = rms_norm(x, gain)
            x = x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)
        return x

    matrices = (weights(*shape, dtype=HALF) for shape in ((192, 128), (192, 128), (128, 192)))
    x, gain = torch.randn(2, 128, dtype=HALF) / 4, torch.full([128], 0.5, dtype=HALF)
    assert launches(gpu.check(layers, x, gain, *matrices)) == 4


def test_what_belongs_to_another_point_is_not_fused(gpu):
    def fn(x, gain, first, second, state):
        normed = rms_norm(x, gain)
        a, b = F.linear(normed, first), F.linear(normed, second)
        x += a  # Every group reads all of x.
        state.add_(b)
        return a.flip(-1) * b, a.roll(1, -1)

    args = torch.randn(1, 256), torch.randn(256), weights(256, 256), weights(256, 256)
    gpu.check(fn, *args, torch.randn(1, 256))


def test_a_norm_that_has_another_use_is_stored(gpu):
    def fn(x, gain, w):
        return F.linear(normed := rms_norm(x, gain), w), normed

    assert launches(gpu.check(fn, torch.randn(2, 64), torch.randn(64), weights(7, 64))) == 2


def test_the_counters_of_all_layers_are_one_launch(gpu):
    def fn(x, w, counters):
        for counter in counters:
            x = F.linear(x, w) + counter
            counter.add_(1)
        return x

    counters = [torch.tensor([n]) for n in range(3)]
    assert launches(gpu.check(fn, torch.randn(1, 64), weights(64, 64), counters)) == 4


def codes(*shape, dtype=torch.uint8):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize)).byte().view(dtype)


def by_group(numbers, scales):
    return (numbers.unflatten(-1, (scales.size(-1), -1)) * scales[..., None]).flatten(-2)


def neighbours(packed, scales):
    numbers = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return by_group(numbers.to(scales.dtype) - 8, scales)


def halves_of_a_block(packed, scales):
    blocks = packed.unflatten(-1, (-1, 16))
    numbers = torch.cat([blocks % 16, blocks // 16], -1).flatten(-2).to(torch.int8) - 8
    return by_group(numbers, scales)


def signed_nibbles(packed, scales):
    packed = packed.view(torch.int8)
    return by_group(torch.cat([(packed << 4) >> 4, packed >> 4], -1), scales)


def words_down_columns(packed, scales):
    shifts = torch.arange(0, 32, 4, device=packed.device, dtype=torch.int32)
    numbers = ((packed[:, None] >> shifts[:, None]) & 15).flatten(0, 1).t()
    zero_points = scales.abs().int().repeat_interleave(32, 1)
    return by_group(numbers - zero_points, scales)


def looked_up(packed, scales):
    table = scales.flatten()[:16]
    return table[torch.stack([packed >> 4, packed & 15], -1).flatten(-2).long()]


def widened(packed, scales):
    return packed.to(scales.dtype) * scales[:, :1]


def float8(dtype):
    return lambda outputs, depth: whole(outputs, depth).to(dtype)


def nibbles(outputs, depth):
    return codes(outputs, depth // 2)


FORMATS = {
    "neighbours": (neighbours, nibbles),
    "halves of a block": (halves_of_a_block, nibbles),
    "signed nibbles": (signed_nibbles, nibbles),
    "words down columns": (words_down_columns, lambda n, k: codes(k // 8, n, dtype=torch.int32)),
    "table": (looked_up, nibbles),
    "int8": (widened, lambda n, k: codes(n, k, dtype=torch.int8)),
    "float8": (widened, float8(torch.float8_e4m3fn)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_quantised_weights_are_unpacked_by_their_product(gpu, name):
    """Small whole numbers make every sum exact, so a wrong bit shows."""
    unpack, make = FORMATS[name]
    heights = (2, 24) if gpu.copies else (2, 16)

    def fn(xs, packed, scales):
        return [F.linear(x, unpack(packed, scales)) for x in xs]

    xs = [whole(rows, 128, dtype=HALF).sign() for rows in heights]
    args = xs, make(24, 128), whole(24, 4, dtype=HALF).sign()
    with gpu.proving() as report:
        found = gpu.compile(fn)(*gpu.copy(args))
    assert_same([each.cpu() for each in found], fn(*args), exact=True)
    assert launches(report) == 2


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_float8_is_widened_exactly(gpu, dtype):
    packed = torch.zeros(256, 64, dtype=torch.uint8)
    packed[:, 0] = torch.arange(256)
    gpu.check(lambda x, w: F.linear(x, w.float()), torch.ones(1, 64), packed.view(dtype))


def test_packed_weights_at_odd_addresses_and_lengths(gpu):
    def fn(xs, packed):
        return [F.linear(x, packed.to(x.dtype)) for x in xs]

    heights = (1, 20) if gpu.copies else (1, 5)
    packed = codes(9 * 77 + 1, dtype=torch.int8)[1:].view(9, 77)
    gpu.check(fn, [whole(rows, 77) for rows in heights], packed, exact=True)


@pytest.mark.parametrize("rows", [1, 24])
def test_a_code_outside_its_table_raises(rows):
    packed = torch.zeros(32, 64, dtype=torch.uint8)
    packed[5, 7] = 9
    fn = present("vulkan").compile(lambda x, table, w: F.linear(x, table[w.int()]))
    with pytest.raises(IndexError, match="index out of bounds"):
        fn(whole(rows, 64), whole(9), packed)


def test_atens_product_with_int8_weights(gpu):
    args = whole(3, 64, dtype=BFLOAT), whole(32, 64, dtype=torch.int8), whole(32, dtype=BFLOAT)
    assert launches(gpu.check(torch._weight_int8pack_mm, *args)) == 1


def test_a_product_of_int8_is_exact_past_24_bits():
    a, b = torch.full((24, 2500), 127, dtype=torch.int8), codes(2500, 16, dtype=torch.int8) | 97
    present("vulkan").check(torch._int_mm, a, b.abs(), exact=True)


@pytest.mark.parametrize(
    "dtype, heads, shared, queries, keys, size",
    [(HALF, 7, 1, 1, 200, 64), (torch.float32, 2, 2, 3, 64, 20)],
)
def test_few_queries_do_not_read_what_the_mask_hides(
    gpu, dtype, heads, shared, queries, keys, size
):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    q = torch.randn(2, heads, queries, size, dtype=dtype)
    k, v = torch.randn(2, 2, shared, keys, size, dtype=dtype)
    mask = torch.arange(keys) < torch.tensor([keys // 3, 0]).view(2, 1, 1, 1)
    expected = attend(q, k, v, mask)
    k[:, :, keys // 3 :], v[:, :, keys // 3 :] = NAN, INF
    found = gpu.run(attend, *gpu.copy((q, k, v, mask)))
    torch.testing.assert_close(found.cpu(), expected, rtol=2e-3, atol=1e-3)
