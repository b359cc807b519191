"""What shows a user the compiler's work: the report's page, logs, profiles and the kernel check."""

import re
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from support import counting, run_python, whole
from torch._inductor.utils import fresh_cache

import slang_inductor as si
from slang_inductor import graph_breaks
from slang_inductor.codegen.printing import expressions
from slang_inductor.report.summary import Report
from slang_inductor.testing import snapshots


def stepped(x, total):
    total.add_(x[None].kthvalue(1, 0).values.sum(0) * len("</pre><script>alert(1)</script>"))
    return x.softmax(1)


def test_the_page_on_a_cold_and_a_warm_cache(target, tmp_path):
    pages = []
    for _ in range(2):
        torch.compiler.reset()
        x, total = target.copy([whole(6, 50), torch.zeros(50)])
        with counting() as counted:
            report = si.explain(stepped, x, total, options={"target": target.name})
        assert torch.equal(total, x[None].kthvalue(1, 0).values.sum(0) * 31)
        assert counted["launches"] == sum(kernel.calls for kernel in report.kernels)
        assert all(kernel.seconds > 0 and kernel.bytes >= x.nbytes for kernel in report.kernels)
        report.save(tmp_path / "page.html")
        pages.append((tmp_path / "page.html").read_text())
    assert len({re.sub(r'"number">[\d,.]*', "", page) for page in pages}) == 1

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(pages[0])
    assert not tags & {"script", "src", "href", "link"} and ("rect" in tags) == bool(report.regions)
    shown = "".join(texts)
    for text in ("<script>alert(1)", report.kernels[0].source, report.fallbacks[0].reason):
        assert text in shown
    assert report._repr_html_() in pages[1]


def test_buffers_that_live_together_do_not_overlap_in_the_picture(vulkan):
    x = vulkan.copy(torch.randn(20, 20))
    [graph] = si.explain(lambda x: (x @ x @ x).softmax(0), x, options={"target": "vulkan"}).graphs
    assert [sum(b.copied_in for b in graph.buffers), sum(b.copied_back for b in graph.buffers)] == [
        1,
        1,
    ]
    assert graph.planned_bytes == 3 * x.nbytes
    for step in graph.regions[0].steps:
        live = sorted((b.offset, b.offset + b.bytes) for b in graph.buffers if step in b.steps)
        edges = [edge for pair in live for edge in pair]
        assert edges == sorted(edges) and edges[-1] <= graph.heap_bytes


def test_the_output_code_log_has_the_wrapper_and_the_slang(cpu):
    code = "import torch; torch.compile(torch.sin, backend='slang')(torch.ones(3))"
    output = run_python("-c", code, TORCH_LOGS="output_code")
    assert "def call(" in output and "void slang_sin(" in output


def test_kernels_have_their_names_in_a_profile(target):
    compiled, x = target.compile(lambda x: x.sin() + 1), target.copy(torch.ones(5))
    compiled(x)
    with torch.profiler.profile() as profile:
        compiled(x).cpu()
    assert "slang_sin_add" in {event.name for event in profile.events()}


def varied(x, y, indices):
    x[1:].mul_(2)
    summed = torch.zeros_like(y).index_add(0, indices, F.pad(x, (1, -1)).half().float())
    scattered = y.index_put((indices,), x[:1].expand_as(x))
    return F.layer_norm(x @ y.T, [12]), summed, scattered, x.cummax(1), (y // 3).long().argmin(0)


def test_right_kernels_pass_their_check(target, caplog):
    args = whole(12, 40), whole(12, 40), torch.randint(12, (12,))
    target.check(varied, *args, check_kernels=True, dynamic=True, fallbacks=["mm"])
    assert "not checked" not in caplog.text


def test_the_check_follows_bags_float8_and_products_that_are_scattered(gpu, caplog):
    def fn(table, indices, offsets, packed, x):
        bags = [F.embedding_bag(indices, table, offsets, mode=mode) for mode in ("max", "sum")]
        scattered = x.new_zeros(3, 8).index_add(0, indices[: len(x)] % 3, x @ table)
        return bags, scattered, F.linear(x[:1], packed.float())

    offsets = torch.arange(0, 2400, 4).index_fill(0, torch.tensor(1), 0)
    packed = whole(8, 64).to(torch.float8_e4m3fn)
    args = whole(64, 8), torch.randint(1, 64, (2400,)), offsets, packed, whole(20, 64)
    gpu.check(fn, *args, check_kernels=True, fallbacks=[] if gpu.copies else ["mm"])
    assert "not checked" not in caplog.text


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float32], ids=str)
def test_the_check_allows_for_rounding_on_the_way_to_a_wide_result(target, narrow):
    def fn(x):
        return (x * x.sum(1, keepdim=True)).to(narrow).double()

    x = target.copy(torch.rand(512, 1000))
    actual = target.run(fn, x, check_kernels=True)
    torch.testing.assert_close(actual.to(narrow), fn(x).to(narrow))


def test_the_check_names_the_first_wrong_kernel(target, monkeypatch):
    monkeypatch.setitem(
        expressions._FLOAT, "sinh", expressions.Spelling("math.cosh({all})", "math")
    )
    compiled = target.compile(lambda x: x.sum(0).sinh().cumsum(0).flip(0) + x, check_kernels=True)
    with fresh_cache(), pytest.raises(si.SlangError, match=r"Kernel slang_\w*sinh\w* differs"):
        compiled(target.copy(torch.rand(20, 30) / 20))


@pytest.mark.parametrize("fold", [torch.sum, torch.amax, torch.cumsum])
def test_a_huge_element_hides_no_fault_from_the_check(cpu, monkeypatch, fold):
    monkeypatch.setitem(
        expressions._FLOAT, "sinh", expressions.Spelling("(1.01f * math.sinh({all}))", "math")
    )
    x, mask = torch.rand(20, 30), torch.zeros(20, 30)
    mask[1:, -1] = torch.finfo(torch.float32).min
    compiled = cpu.compile(lambda x, mask: fold(x.sinh() + mask, 1), check_kernels=True)
    with fresh_cache(), pytest.raises(si.SlangError, match="differs from its reference"):
        compiled(x, mask)


def test_the_check_allows_for_sums_that_cancel_in_every_element(target, caplog):
    def fn(x, slots):
        centred = x - x.mean(1, keepdim=True)
        scattered = x.new_zeros(3).index_add(0, slots, centred[0])
        return centred.sum(1) * 1000, centred.cumsum(1), scattered, (x + 100).var(1) - x.var(1)

    args = target.copy([torch.randn(4, 5000), torch.zeros(5000).long()])
    target.run(fn, *args, check_kernels=True)
    assert "not checked" not in caplog.text


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.GRU(4, 4)

    def forward(self, x):
        return self.layer(x.sin())[0]


def breaks_in_a_loop(x):
    for _ in range(2):
        x = x.sin()
        torch._dynamo.graph_break()
    return x


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (Recurrent(), "GRU"),
        (torch.nn.Sequential(torch.nn.GRU(4, 4)), "GRU"),
        (breaks_in_a_loop, "graph_break"),
    ],
)
def test_explain_says_why_dynamo_left_a_function_to_eager(cpu, fn, reason):
    for _ in range(2):
        report = si.explain(fn, torch.ones(3, 2, 4))
        assert len(report.graph_breaks) == 1 and reason in repr(report)
        assert reason in report._repr_html_()


def test_a_delayed_break_has_its_cause_but_not_in_a_snapshot():
    title = "Unsupported function call (delayed)"
    line = graph_breaks.in_one_line(f"{title}\n  Explanation: f. Reason: GRU\n  Hint")
    assert line == f"{title}: GRU"
    assert snapshots.describe(Report(graph_breaks=[line]))[1:] == [f"graph break: {title}"]


def test_a_kernel_without_a_reference_is_reported(cpu, caplog):
    cpu.run(F.dropout, torch.ones(50), check_kernels=True, fallbacks=["seeds", "randint"])
    assert "no reference for random numbers" in caplog.text
