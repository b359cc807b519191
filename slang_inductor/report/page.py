"""A report as HTML, with no script and nothing to fetch. Every text passes through `escape`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from slang_inductor.report.model import GraphReport, KernelReport

_WIDTH, _HEIGHT = 1000, 260
# By whether a buffer is copied in, and back.
_KINDS = {
    (False, False): ("kept", "stays on the device"),
    (True, False): ("in", "copied in"),
    (False, True): ("out", "copied back"),
    (True, True): ("both", "copied both ways"),
}


def document(body: str) -> str:
    head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark">'
    return f'<!doctype html><html lang="en">{head}<title>Compiled graphs</title>{body}'


def fragment(notes: Sequence[str], graphs: Sequence[GraphReport]) -> str:
    parts = [f"<p>{escape(note)}</p>" for note in notes]
    for number, graph in enumerate(graphs, 1):
        parts += [f"<h2>Graph {number}, {escape(graph.kind)}</h2>", *_graph(graph)]
    style = Path(__file__).with_suffix(".css").read_text("utf-8")
    return f'<style>{style}</style><div class="slang-report">{"".join(parts)}</div>'


def _table(texts: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already. Those of `numbers` come last."""
    kinds = [""] * len(texts) + [' class="number"'] * len(numbers)

    def line(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(kinds, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{cell}</{tag}>' for kind, cell in pairs)}</tr>"

    body = "".join(line("td", cells) for cells in rows)
    return f"<table>{line('th', [*texts, *numbers])}{body}</table>" if body else ""


def _block(lines: Iterable[str]) -> str:
    text = "\n".join(lines)
    return f"<pre>{escape(text)}</pre>" if text else ""


def _kernel(kernel: KernelReport) -> list[str]:
    details = (
        f"<details><summary>{escape(kernel.name)}</summary>"
        f"<p>{escape(', '.join(kernel.ops))}</p>{_block(kernel.lines)}{_block([kernel.source])}"
        "</details>"
    )
    figures = ["", ""]
    if kernel.seconds and kernel.bytes:
        figures = [f"{kernel.seconds * 1e6:,.1f}", f"{kernel.bytes / kernel.seconds / 1e9:,.1f}"]
    return [details, escape(f"{kernel.target}: {kernel.schedule}"), str(kernel.calls), *figures]


def _graph(graph: GraphReport) -> list[str]:
    fallbacks = Counter((each.op, each.reason, each.lines) for each in graph.fallbacks)
    return [
        _table(["Kernel", "Schedule"], ["Calls", "µs each", "GB/s"], map(_kernel, graph.kernels)),
        _table(
            ["Fallback", "Reason"],
            ["Calls"],
            (
                [escape(op) + _block(lines), escape(reason), str(calls)]
                for (op, reason, lines), calls in fallbacks.items()
            ),
        ),
        _table(
            ["Region"],
            ["Kernels", "Bytes copied in", "Bytes copied back"],
            (
                [
                    str(n),
                    str(each.kernels),
                    f"{each.bytes_to_device:,}",
                    f"{each.bytes_from_device:,}",
                ]
                for n, each in enumerate(graph.regions, 1)
            ),
        ),
        _lifetimes(graph) if graph.buffers else "",
    ]


def _lifetimes(graph: GraphReport) -> str:
    across = _WIDTH / max(each.steps.stop for each in graph.buffers)
    up = _HEIGHT / max(max(each.offset + each.bytes for each in graph.buffers), 1)
    shapes = []
    for each in graph.buffers:
        kind, meaning = _KINDS[each.copied_in, each.copied_back]
        height = max(each.bytes * up, 1)
        shapes.append(
            f'<rect class="{kind}" x="{each.steps.start * across:.1f}" '
            f'y="{_HEIGHT - each.offset * up - height:.1f}" width="{len(each.steps) * across:.1f}" '
            f'height="{height:.1f}"><title>{escape(each.name)}: {each.bytes:,} bytes, {meaning}'
            "</title></rect>"
        )
    for edge in {n * across for each in graph.regions for n in (each.steps.start, each.steps.stop)}:
        shapes.append(f'<line x1="{edge:.1f}" x2="{edge:.1f}" y1="0" y2="{_HEIGHT}"/>')
    key = " ".join(
        f'<span class="{kind}">■</span>&nbsp;{meaning}' for kind, meaning in _KINDS.values()
    )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Lifetimes of buffers">'
        f"{''.join(shapes)}</svg><p>The heap of {graph.heap_bytes:,} bytes runs upwards, and the "
        f"graph's steps to the right. Dashes bound the regions. {key}</p>"
    )
