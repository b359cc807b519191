"""Chains of narrow layers: which are found, and that their two kernels are as exact as eager."""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from described import h100, toolchain
from support import INF, NAN, present
from torch._inductor.utils import fresh_cache
from torch.utils import _pytree as pytree

from slang_inductor import ahead_of_time
from slang_inductor.codegen.tiles.network import Network
from slang_inductor.ir import DType

ROWS = 4300  # Enough for an H100, and no multiple of a tile.


def layers(*widths, dtype=torch.float32, biased=True):
    def drawn(*shape):
        return (torch.randn(shape) / shape[-1] ** 0.5).to(dtype).requires_grad_()

    pairs = itertools.pairwise(widths)
    return [(drawn(out, into), drawn(out) if biased else None) for into, out in pairs]


def network(x, parts, activation=F.relu):
    for weight, bias in parts[:-1]:
        x = activation(F.linear(x, weight, bias))
    return F.linear(x, *parts[-1])


def results(fn, args):
    trained = [x for x in pytree.tree_leaves(args) if torch.is_tensor(x) and x.requires_grad]
    result = fn(*args)
    shares = torch.arange(result.numel(), device=result.device).view(result.shape) % 5 - 1
    return [result, *(torch.autograd.grad(result, trained, shares.to(result)) if trained else ())]


def check(target, fn, *args, compiled=None, kernels=2):
    """No result is much further from float64's than eager's is."""
    args = args if compiled else target.copy(args)
    wide = pytree.tree_map_only(torch.Tensor, lambda x: x.double(), args)
    with target.proving() as report:
        ours = results(compiled or target.compile(fn), args)
    for got, eager, exact in zip(ours, results(fn, args), results(fn, wide), strict=True):
        allowed = 2 * (eager - exact).norm() + 16 * torch.finfo().eps * exact.norm()
        assert (got.dtype, got.stride()) == (eager.dtype, eager.stride())
        assert (got - exact).norm() <= allowed
    chains = [each for each in report.kernels if "import layers;" in each.source]
    assert len(chains) == kernels
    return chains


def test_an_encoding_a_network_and_a_loss(gpu):
    def loss(points, wanted, frequencies, parts):
        encoded = (points[:, None] * frequencies).sin()
        return (network(encoded, parts, F.silu).sigmoid() - wanted).square().sum(1)

    given = torch.rand(ROWS), torch.rand(ROWS, 12), torch.arange(16.0)
    forward, backward = check(gpu, loss, *given, layers(16, 16, 12))
    assert "sin(" in forward.source and "sin(" in backward.source


def test_odd_widths_at_any_count_of_rows(gpu):
    def fn(x, parts):
        """Its padding would be infinite, and its slope there too."""
        return network(x, parts, lambda sums: (sums * sums + sums.abs()).log().clamp(max=9) / 8)

    parts = layers(5, 11, 3, dtype=torch.float16, biased=False)
    for each, _ in parts:
        each.detach().abs_()
    compiled, parts = gpu.compile(fn), gpu.copy(parts)
    for rows in (ROWS, ROWS + 2001):
        x = gpu.copy((torch.rand(rows, 5) + 0.5).half().requires_grad_())
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("default" if rows == ROWS else "fail_on_recompile"):
            check(gpu, fn, x, parts, compiled=compiled)


def test_an_infinity_stays_in_its_row(gpu):
    x, parts = torch.randn(ROWS, 16), pytree.tree_map(torch.detach, layers(16, 16, 16))
    x[1, 2], x[70, 0], x[-1, -1], x[9, 3] = INF, -INF, NAN, 1e37
    parts[0][0][:, 2] = 0.5  # Its smaller pieces are zero.
    report = gpu.check(lambda x, parts: network(x, parts, torch.tanh).relu(), x, parts)
    assert ["import layers;" in each.source for each in report.kernels] == [True]


def test_matrices_whose_sums_become_operands_in_memory():
    """As on AMD's and Intel's GPUs."""
    target = present("vulkan")
    own = dataclasses.replace(target.runtime.description, converts_sums=False)
    x, parts = torch.randn(8, ROWS).half().requires_grad_(), layers(8, 8, 8, dtype=torch.float16)
    with fresh_cache(), mock.patch.object(target.runtime, "description", own):
        chains = check(target, lambda x, parts: network(x.T, parts, F.softsign), x, parts)
    assert all("cooperative" in each.schedule and "false, false" in each.source for each in chains)


def found(fn, *args):
    """The widths of each chain, in the forward and then in the backward."""
    programs = ahead_of_time.programs(fn, args, h100("vulkan"))
    nodes = (entry.kernel.algorithm for program in programs for entry in program.kernels)
    chains = (node for node in nodes if node and node.name == "layers")
    return [tuple(axis.size.constant for axis in node.axes[1:]) for node in chains]


def _written_out(x, parts):
    for weight, bias in parts:
        x = torch.sin(30 * (x @ weight.T + bias))
    return x


def _shows_its_inside(x, parts):
    inside = network(x, parts[:1]).relu()
    return network(inside, parts[1:]), inside


def _overwrites_a_bias(x, parts):
    result = network(x, parts)
    parts[1][1].add_(1)
    return result


def _iterated(z):
    for _ in range(6):
        z = z * z + z
    return z


WHOLE = [(8, 16, 32, 4)] * 2
SPELLINGS = {
    "written out": (_written_out, WHOLE),
    "by columns": (lambda x, parts: network(x.T.contiguous().T.view(2, -1, 8), parts), WHOLE),
    "shows its inside": (_shows_its_inside, [(16, 32, 4)] * 2),
    "no activations": (lambda x, parts: network(x, parts, lambda z: z), WHOLE),
    "too long": (lambda x, parts: network(x, parts[:2], _iterated).detach(), []),
    "mixes columns": (lambda x, parts: network(x, parts, lambda z: z.softmax(1)), []),
    "overwrites a bias": (_overwrites_a_bias, []),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_what_is_a_chain(name):
    fn, chains = SPELLINGS[name]
    x = torch.randn(ROWS, 8).half().requires_grad_()
    parts = layers(8, 16, 32, 4, dtype=torch.float16)
    parts[1][1].requires_grad_(False)
    assert found(fn, x, parts) == chains


@pytest.mark.parametrize(
    ("target", "dtype", "widths", "pays"),
    [
        ("cuda", DType.FLOAT32, (32, 64, 64, 4), True),
        ("vulkan", DType.BFLOAT16, (32, 64, 64, 4), True),
        ("vulkan", DType.FLOAT32, (32, 64, 64, 4), False),
        ("cuda", DType.FLOAT16, (128, 128, 128, 128), False),
    ],
    ids=str,
)
def test_training_takes_a_chain_only_where_it_pays(target, dtype, widths, pays):
    assert Network(h100(target), dtype, widths, is_backward=True, is_exact=True).pays() == pays


def test_float32_compiles_for_tensor_cores():
    toolchain(device := h100("cuda"))
    args = torch.randn(ROWS, 32), layers(32, 16, 16)
    programs = ahead_of_time.programs(network, args, device)
    shaders = [shader for each in programs for shader in ahead_of_time.binaries(each)]
    assert sum("PIECES = 3" in shader.source for shader in shaders) == 2
