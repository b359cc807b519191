"""Trains a small transformer on each target that is present, beside eager."""

import copy
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

from slang_inductor.backend import backend
from slang_inductor.commands.doctor import Availability, examine_all
from slang_inductor.report.collect import Collector
from slang_inductor.runtime.observer import observing
from slang_inductor.torch_device import registration

_VOCABULARY, _WIDTH, _HEADS, _LENGTH, _BATCH = 64, 64, 4, 32, 8
_STEPS = 10
_ERROR_BOUND = 1e-4


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.project = nn.Linear(_WIDTH, _WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.mix(x).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(_VOCABULARY, _WIDTH)
        self.layers = nn.Sequential(
            _Block(), _Block(), nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.layers(self.embed(tokens[:, :-1]))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def _train(
    model: nn.Module, loss_of: Callable[[Tensor], Tensor], tokens: Tensor
) -> tuple[Tensor, list[float]]:
    """Returns each step's loss and seconds."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses, seconds = [], []
    for _ in range(_STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return torch.tensor(losses), seconds


def _compare(finding: Availability, console: Console, table: Table) -> bool:
    """Adds a row, and returns whether the target matched eager."""
    torch.manual_seed(0)
    model = _Transformer().to(finding.tensors)
    # Eager ops on the slang device are our kernels too, so there the reference is the CPU.
    reference = "cuda" if finding.tensors == "cuda" else "cpu"
    twin = copy.deepcopy(model).to(reference)
    # Each row counts upwards, which is quick to learn.
    tokens = (torch.randint(_VOCABULARY, (_BATCH, 1)) + torch.arange(_LENGTH + 1)) % _VOCABULARY
    expected, eager_seconds = _train(twin, twin, tokens.to(reference))
    tokens = tokens.to(finding.tensors)
    compiled = torch.compile(model, backend=backend, options={"target": finding.target})
    losses, seconds = _train(model, compiled, tokens)
    with observing(Collector()) as collector:
        compiled(tokens).backward()

    kernels = collector.report.kernels
    if not table.row_count:
        console.print("The kernels of one training step:")
        console.print(*(f"  {each.calls} x {each.name}" for each in kernels), sep="\n")
    error = float(((losses - expected) / expected).abs().max())
    table.add_row(
        str(finding),
        str(sum(each.calls for each in kernels)),
        f"{losses[0]:.2f} to {losses[-1]:.2f}",
        f"{error:.0e}",
        f"{seconds[0]:.1f}",
        f"{min(seconds) * 1e3:.1f}",
        f"{min(eager_seconds) * 1e3:.1f}",
    )
    return bool(kernels) and error < _ERROR_BOUND


def _with_the_own_device(findings: list[Availability]) -> Iterator[Availability]:
    """It comes last, since no backward runs on CUDA once it is registered."""
    yield from findings
    for finding in findings:
        if finding.device and (finding.target, finding.tensors) == ("vulkan", "cpu"):
            with warnings.catch_warnings(action="ignore"):
                own = registration.device()
            yield dataclasses.replace(finding, tensors=own.type)


def run() -> bool:
    """Fails if no target is present, or if one differs from eager."""
    console = Console(markup=False, highlight=False)
    table = Table(
        "target", "kernels", "loss", "error against eager", "first step s", "step ms", "eager ms"
    )
    matched = []
    for finding in _with_the_own_device([*examine_all()]):
        if finding.device:
            console.print(f"{finding}: compiling for {finding.device.name}")
            matched.append(_compare(finding, console, table))
        else:
            console.print(f"{finding}: skipped. {finding.problem}")
    console.print(table)
    return not (matched and all(matched))
