"""Top-k, top-p sampling and sorts beside Inductor's: `python -m bench.sampling`.

`GPU` is the time of a call with the gaps between its kernels: in a CUDA graph, or by Vulkan's clock
and without copies. `wall` is the time for each of many plain calls in a row, which includes the
host's. Results are first checked against eager. An argument filters by name.
"""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor.exc import InductorError

from bench.harness import timing
from bench.harness.settings import Figures
from slang_inductor.commands.doctor import examine
from slang_inductor.report.collect import Collector
from slang_inductor.runtime.observer import observing

_CALLS = 15
_VOCABULARY = 128_256
_TOP_P = 0.9
COMPILERS: dict[str, dict[str, Any]] = {
    "inductor": {},
    "cuda": {"backend": "slang", "options": {"target": "cuda"}},
    "vulkan": {"backend": "slang", "options": {"target": "vulkan"}},
}


class Case(NamedTuple):
    function: Callable[[Tensor], Any]
    is_right: Callable[[Tensor, Any], bool]
    shape: tuple[int, int]
    dtype: torch.dtype = torch.float32

    def logits(self) -> Tensor:
        return (3 * torch.randn(self.shape, device="cuda")).to(self.dtype)


def _top_k(logits: Tensor, k: int) -> Any:
    return logits.topk(k)


def _are_the_largest(logits: Tensor, result: Any) -> bool:
    values, places = result
    expected = logits.topk(values.size(-1)).values
    is_distinct = bool(places.sort().values.diff().all())
    return is_distinct and values.equal(expected) and values.equal(logits.gather(-1, places))


def _sort(logits: Tensor) -> Any:
    return logits.sort(stable=True)


def _is_sorted(logits: Tensor, result: Any) -> bool:
    return all(map(torch.equal, result, _sort(logits)))


def _top_p_by_mask(logits: Tensor, breaks: bool = False) -> Tensor:
    """As Transformers does it: the tail is masked where it lies."""
    ordered, places = logits.sort()
    probabilities = ordered.softmax(-1, dtype=torch.float32)
    if breaks:
        torch._dynamo.graph_break()
    is_tail = probabilities.cumsum(-1) <= 1 - _TOP_P
    is_tail[..., -1:] = False
    kept = logits.masked_fill(is_tail.scatter(-1, places, is_tail), -torch.inf)
    return kept.softmax(-1, dtype=torch.float32).multinomial(1)


def _top_p_in_order(logits: Tensor) -> Tensor:
    """Draws among the sorted probabilities, and looks the token up."""
    ordered, places = logits.softmax(-1, dtype=torch.float32).sort(descending=True)
    kept = ordered.masked_fill(ordered.cumsum(-1) - ordered > _TOP_P, 0)
    return places.gather(-1, (kept / kept.sum(-1, keepdim=True)).multinomial(1))


def _is_in_the_nucleus(logits: Tensor, tokens: Tensor) -> bool:
    likelier = logits.double().softmax(-1) * (logits > logits.gather(-1, tokens))
    return bool((likelier.sum(-1) <= _TOP_P + 1e-4).all())


_SAMPLERS = {
    "top 50": (functools.partial(_top_k, k=50), _are_the_largest),
    "top-p by mask": (_top_p_by_mask, _is_in_the_nucleus),
    "top-p in order": (_top_p_in_order, _is_in_the_nucleus),
}
CASES = {
    **{
        f"{name}, batch {batch}, {kind}": Case(*sampler, (batch, _VOCABULARY), getattr(torch, kind))
        for name, sampler in _SAMPLERS.items()
        for kind in ("float32", "bfloat16")
        for batch in (1, 64)
    },
    **{
        f"top {k} of {rows:,} x {length:,}": Case(
            functools.partial(_top_k, k=k), _are_the_largest, (rows, length)
        )
        for k, rows, length in ((8, 8192, 128), (1000, 64, _VOCABULARY))
    },
    **{
        f"sort {rows:,} x {length:,}": Case(_sort, _is_sorted, (rows, length))
        for rows, length in (
            (131_072, 64),
            (8192, 1024),
            (2048, 4096),
            (1, _VOCABULARY),
            (64, _VOCABULARY),
            (1, 2**24),
        )
    },
}


def prepared(name: str) -> dict[str, Callable[[], Any]]:
    """A call for each compiler, which has given a right result."""
    case, calls = CASES[name], {}
    logits = case.logits()
    for compiler, how in COMPILERS.items():
        compiled = torch.compile(case.function, dynamic=False, fullgraph=True, **how)
        calls[compiler] = functools.partial(compiled, logits)
        with observing(Collector()) as collector:
            try:
                result = calls[compiler]()
            except InductorError:
                if how or case.function is not _top_p_by_mask:
                    raise
                print(f"{name}: Inductor cannot compile it whole, and gets a break before cumsum")
                compiled = torch.compile(case.function, dynamic=False)
                calls[compiler] = functools.partial(compiled, logits, breaks=True)
                result = calls[compiler]()
        if not case.is_right(logits, result):
            sys.exit(f"{name}: {compiler} gave a wrong result")
        if how and not any("items" in each.schedule for each in collector.report.kernels):
            sys.exit(f"{name}: {compiler} sorted with no Slang kernel")
    return calls


def _replayed(call: Callable[[], Any]) -> Figures:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(_CALLS):
            call()
    return {"seconds": timing.burst_time(graph.replay, 15, 1, True)["seconds"] / _CALLS}


def measured(name: str, calls: dict[str, Callable[[], Any]]) -> str:
    theirs, ours = _replayed(calls["inductor"]), _replayed(calls["cuda"])
    [vulkan] = timing.vulkan_time([calls["vulkan"]], _CALLS, "cuda")
    walls = [timing.burst_time(calls[each], 5, 20, True) for each in ("inductor", "cuda")]
    line = f"{name:36}"
    for rival, *own in ((theirs, ours, vulkan), walls):
        line += f" {rival['seconds'] * 1e6:9.0f}"
        for each in own:
            line += f" {each['seconds'] * 1e6:6.0f} {rival['seconds'] / each['seconds']:5.2f}x"
    return line


def main() -> None:
    finding = examine("vulkan", "cuda")
    device = finding.device or sys.exit(finding.problem)
    print(f"{device.name}, torch {torch.__version__}")
    print(f"{'µs':31} GPU: Inductor {'cuda':>13} {'Vulkan':>13} wall: Ind. {'cuda':>12}")
    for name in CASES:
        if re.search("".join(sys.argv[1:]), name):
            torch.compiler.reset()
            print(measured(name, prepared(name)), flush=True)


if __name__ == "__main__":
    main()
