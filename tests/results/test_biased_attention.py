"""Attention that is written out with a bias runs in our tiles. What only looks like it does not."""

import math

import pytest
import torch
import torch.nn.functional as F
from described import h100
from support import INF, outcome
from torch._dynamo.utils import counters

from slang_inductor import ahead_of_time
from slang_inductor.lowering.context import Request
from slang_inductor.lowering.passes import biased_attention
from slang_inductor.options import Options
from slang_inductor.program.model import Target


def swin(q, k, v, learnt, window):
    scores = (q * 0.5) @ k.mT + learnt
    scores = (scores.view(-1, 2, 3, 10, 10) + window[None, :, None]).view(-1, 3, 10, 10)
    return F.dropout(scores.softmax(-1), 0.0) @ v


def t5(q, k, v, learnt, window):
    scores = torch.matmul(q, k.transpose(3, 2))
    scores += learnt.mT.expand(4, -1, -1, -1)
    scores = (0.5 * scores / 3).masked_fill(window[0] < 0, -INF)
    return torch.matmul(F.softmax(scores.float(), dim=3).type_as(scores), v)


def operands(dtype=torch.float32):
    shapes = *[(4, 3, 10, 8)] * 3, (1, 3, 10, 10)
    window = torch.where(torch.rand(2, 10, 10) < 0.3, -INF, 0).to(dtype)
    window[..., 0] = 0
    return *(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes), window


def algorithms(programs):
    nodes = (entry.kernel.algorithm for program in programs for entry in program.kernels)
    return [node.name for node in nodes if node]


def test_on_cudas_tensor_cores(cuda):
    args = operands(torch.float16)
    with cuda.proving() as report:
        actual = outcome(cuda.compile(swin), cuda.copy(args))
    expected = outcome(swin, [x.detach().double().requires_grad_(x.requires_grad) for x in args])
    loose = {"check_device": False, "check_dtype": False, "rtol": 4e-3, "atol": 2e-2}
    torch.testing.assert_close(actual, expected, **loose)
    assert sum("tiles" in kernel.schedule for kernel in report.kernels) == 3


@pytest.mark.parametrize("fn", [swin, t5])
def test_it_and_its_gradients_are_eagers(graphics, fn):
    compiled, args = graphics.compile(fn), operands()
    report = graphics.check(fn, *args, compiled=compiled)
    assert (
        sum("attention" in kernel.name and "tiles" in kernel.schedule for kernel in report.kernels)
        == 3
    )

    args[-1][0, 4] = -INF
    with graphics.proving():
        result = compiled(*graphics.copy(args)).cpu()
    assert result.isnan().any() and torch.equal(result.isnan(), fn(*args).isnan())


def plain(q, k, v):
    return (q @ k.mT).div(2.0).softmax(-1) @ v


def masked(q, k, v, mask):
    return (q @ k.mT / math.sqrt(q.size(-1)) + mask).softmax(-1) @ v


def with_an_empty_row(fn, queries=40, head=8):
    """One query's products are -inf with all the keys that it sees."""
    q, k, v = (torch.rand(2, 3, lines, head) for lines in (queries, 40, 40))
    if fn is plain:
        q[1, 2, 1, 0] = -INF
        return q, k, v
    mask = torch.zeros(queries, 40)
    mask[1, 2:] = k[1, 2, :2, 0] = -INF
    return q, k, v, mask


@pytest.mark.parametrize("fn", [plain, masked])
@pytest.mark.parametrize(("queries", "head"), [(40, 8), (2, 8), (40, 160)])
def test_a_row_of_infinite_products_is_nan(graphics, fn, queries, head):
    args = with_an_empty_row(fn, queries, head)
    assert fn(*args).isnan().any(-1).sum() == 1
    graphics.check(fn, *args)


def test_such_a_row_reaches_the_gradients(graphics):
    *learnt, mask = with_an_empty_row(masked)
    graphics.check(masked, *(each.requires_grad_() for each in learnt), mask)


@pytest.mark.parametrize("fn", [plain, masked])
def test_such_a_row_is_nan_after_atens_kernel_for_the_cpu(cpu, fn):
    assert cpu.check(fn, *with_an_empty_row(fn), fallbacks=["attention"]).fallbacks


@pytest.mark.parametrize(("queries", "head"), [(40, 8), (2, 8), (40, 160)])
def test_a_wholly_masked_row_is_nan_whoever_attends(target, queries, head):
    """In 16 bits, since Inductor's patterns leave CUDA's float32 alone."""
    operands = [torch.rand(2, 3, lines, head).half() for lines in (queries, 40, 40)]
    mask = torch.zeros(queries, 40).half()
    mask[1] = -INF
    result = target.run(masked, *target.copy([*operands, mask]), fallbacks=["attention"])
    expected = masked(*(each.float() for each in operands), mask).half()
    torch.testing.assert_close(result.cpu(), expected, equal_nan=True)


def test_our_attention_needs_no_second_pass_for_such_rows():
    programs = ahead_of_time.programs(plain, with_an_empty_row(plain), h100("vulkan"))
    assert algorithms(programs) == ["attention"]
    assert sum(len(program.kernels) for program in programs) == 1


def test_its_graph_is_cached(graphics):
    def fn(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    args, hits = graphics.copy([each.detach() for each in operands()[:4]]), []
    for _ in range(2):
        torch.compiler.reset()
        graphics.run(fn, *args)
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits[1] == hits[0] + 1


def writes_the_query(q, k, v, bias):
    q = q + 1
    scores = q @ k.mT + bias
    return scores.softmax(-1) @ (v + q.mul_(2))


def stops_gradients(q, k, v, bias):
    with torch.no_grad():
        scores = q @ k.mT + bias
    return scores.softmax(-1) @ v


NEAR_MISSES = {
    "another axis": lambda q, k, v, bias: (q @ k.mT + bias).softmax(-2) @ v,
    "weights are used": lambda q, k, v, bias: [w := (q @ k.mT + bias).softmax(-1), w @ v],
    "added afterwards": lambda q, k, v, bias: ((q @ k.mT + bias).softmax(-1) + bias) @ v,
    "finite fill": lambda q, k, v, bias: (q @ k.mT).masked_fill(bias < 0, -1e9).softmax(-1) @ v,
    "alpha": lambda q, k, v, bias: torch.add(q @ k.mT, bias, alpha=2).softmax(-1) @ v,
    "its own bias": lambda q, k, v, bias: ((scores := q @ k.mT) + scores).softmax(-1) @ v,
    "other rows": lambda q, k, v, bias: (
        (q @ k.mT + bias).view(4, 3, 5, 20).softmax(-1).view(4, 3, 10, 10) @ v
    ),
    "writes the query": writes_the_query,
    "stops gradients": stops_gradients,
}


def found_in(fn, dtype, device):
    """Inductor's lowering is not needed to see it."""
    cpu, targets = torch.device("cpu"), []

    def backend(module, _):
        request = Request(Options(device.target), {}, cpu, {cpu: Target(device)})
        biased_attention.fuse(module.graph, request)
        targets.extend(node.target for node in module.graph.nodes)
        return lambda *_: [None] * len(module.graph.output_node().args[0])

    torch.compile(fn, backend=backend, fullgraph=True)(*operands(dtype)[:4])
    return biased_attention.attend in targets


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left(name):
    assert not found_in(NEAR_MISSES[name], torch.float32, h100("vulkan"))


@pytest.mark.parametrize(("dtype", "is_ours"), [(torch.bfloat16, True), (torch.float32, False)])
def test_cublas_keeps_float32(dtype, is_ours):
    def fn(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    assert found_in(fn, dtype, h100("cuda")) == is_ours


def test_a_dynamic_batch_is_viewed_as_windows():
    args = operands(torch.bfloat16)
    for each in args[:3]:
        torch._dynamo.maybe_mark_dynamic(each, 0)
    assert algorithms(ahead_of_time.programs(swin, args, h100("cuda"))) == ["attention"] * 3
