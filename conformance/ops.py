"""PyTorch's OpInfo samples: float32 forward and backward, and five more dtypes forward.

The tolerances are those of Inductor's own OpInfo test, without its looser ones for single ops. As
there, a 16-bit result may match eager's in float32 instead, and here a float32 one eager's in
float64. Random ops draw through ATen, so that they can be compared.
"""

import contextlib
import copy
import dataclasses
import functools
import random
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._inductor import config, metrics
from torch._inductor.graph import GraphLowering
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils import _pytree as pytree

import slang_inductor as si
from conformance import exceptions
from conformance.settings import FAMILIES, OUTCOMES, Settings, Verdict, first_line

DTYPES = ("float32", "float16", "bfloat16", "float64", "int64", "bool")
WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}
_FLOAT32_TOLERANCE = {"rtol": 1.3e-5, "atol": 1.5e-5}
OPS = {op.full_name: op for op in op_db}


def cases(settings: Settings) -> list[str]:
    """Each is an op and a dtype, and in a run of families the number of one sample too."""
    pairs = [
        (name, dtype)
        for name, op in OPS.items()
        for dtype in DTYPES
        if getattr(torch, dtype) in op.supported_dtypes(settings.device)
    ]
    if not settings.families:
        return [f"{name} {dtype}" for name, dtype in pairs]
    return [
        f"{name} {dtype} {number}"
        for name, dtype in pairs
        if any(re.search(FAMILIES[family], name) for family in settings.families)
        for number in range(len(samples_of(name, getattr(torch, dtype), settings)))
    ]


def samples_of(name: str, dtype: torch.dtype, settings: Settings) -> list[Any]:
    op = OPS[name]
    trains = dtype is torch.float32 and dtype in op.supported_backward_dtypes(settings.device)
    torch.manual_seed(settings.seed)
    samples = [*op.sample_inputs(settings.device, dtype, requires_grad=trains)]
    draws = random.Random(f"{settings.seed} {name} {dtype}")
    return [_laid_out_anew(each, draws) for each in samples] if settings.dynamic else samples


def _laid_out_anew(sample: Any, draws: random.Random) -> Any:
    """Each tensor keeps its strides, gets gaps, or has its dimensions shuffled in memory."""

    def one(leaf: Any) -> Any:
        if not (torch.is_tensor(leaf) and leaf.layout == torch.strided and leaf.dim()):
            return leaf
        order = draws.sample(range(leaf.dim()), leaf.dim())
        shuffled = torch.empty_permuted(leaf.shape, order, dtype=leaf.dtype, device=leaf.device)
        values = leaf.detach()
        forms = values, noncontiguous_like(values), shuffled.copy_(values)
        return draws.choice(forms).requires_grad_(leaf.requires_grad)

    given = sample.input, sample.args, sample.kwargs
    sample.input, sample.args, sample.kwargs = pytree.tree_map(one, given)
    return sample


# Some ops have over a thousand samples, which would be made anew for each one's case.
_remembered_samples = functools.cache(samples_of)


def outcomes(function: Callable[..., Any], arguments: Any) -> list[Any]:
    """The results, the arguments as it left them, and their gradients."""
    torch.manual_seed(0)
    results = pytree.tree_leaves(function(*arguments))
    tensors = [each for each in pytree.tree_leaves(arguments) if torch.is_tensor(each)]
    inputs = [each for each in tensors if each.requires_grad]
    outputs = [each for each in results if getattr(each, "requires_grad", False)]
    gradients: Any = ()
    if inputs and outputs:
        draws = torch.Generator().manual_seed(0)
        weights = [torch.randn(each.shape, generator=draws).to(each) for each in outputs]
        weights = [w / w.norm() for w in weights]
        gradients = torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)
    return [*results, *tensors, *gradients]


def copied(arguments: Any, dtypes: dict[torch.dtype, torch.dtype]) -> Any:
    def one(leaf: Any) -> Any:
        if not torch.is_tensor(leaf):
            return dtypes.get(leaf, leaf) if isinstance(leaf, torch.dtype) else leaf
        twin = (
            copy.deepcopy(leaf.detach()) if leaf.layout == torch.strided else leaf.detach().clone()
        )
        return twin.to(dtypes.get(leaf.dtype, leaf.dtype)).requires_grad_(leaf.requires_grad)

    return pytree.tree_map(one, arguments)


def compare(actual: list[Any], expected: list[Any], exact: Callable[[], list[Any]]) -> None:
    assert len(actual) == len(expected), "another number of results"
    for at, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if not torch.is_tensor(wanted):
            assert got == wanted or (got != got and wanted != wanted), f"{got} for {wanted}"
            continue
        tolerance = _FLOAT32_TOLERANCE if wanted.dtype.to_real() == torch.float32 else {}
        close = functools.partial(torch.testing.assert_close, got, equal_nan=True, **tolerance)
        try:
            close(wanted)
        except AssertionError as difference:
            try:
                close(exact()[at].to(wanted.dtype))
            except Exception:
                raise difference from None


def _inductor_generates(function: Callable[..., Any], arguments: Any) -> bool:
    """Stops it before its own compilers start."""

    def generate(graph: GraphLowering) -> None:
        graph.codegen()
        raise InterruptedError

    torch.compiler.reset()
    metrics.reset()
    with (
        mock.patch.object(GraphLowering, "compile_to_module", generate),
        config.patch(fallback_random=True, fx_graph_cache=False),
        contextlib.suppress(Exception),
    ):
        torch.compile(function)(*arguments)
    return metrics.generated_kernel_count > 0


def _judge_sample(
    op: Any, sample: Any, dtype: torch.dtype, settings: Settings, asks_inductor: bool
) -> Verdict:
    verdict = _try(op, sample, dtype, settings, asks_inductor, "slang")
    if not (settings.dynamic and verdict.outcome in ("wrong", "raised")):
        return verdict
    # With no code generator at all, what is left is Dynamo and AOTAutograd.
    if _try(op, sample, dtype, settings, False, "aot_eager").outcome == verdict.outcome:
        return Verdict("excepted", f"PyTorch's tracing has this fault without us. {verdict.detail}")
    return verdict


def _try(
    op: Any, sample: Any, dtype: torch.dtype, settings: Settings, asks_inductor: bool, backend: str
) -> Verdict:
    operator = op.get_op()
    # OpInfo's wrapper seeds the generator, which a graph cannot do. `outcomes` does it instead.
    unseeded = mock.patch.dict(
        getattr(operator, "__globals__", {}), wrapper_set_seed=lambda op, *a, **k: op(*a, **k)
    )

    def function(args: Any, kwargs: Any) -> Any:
        return operator(*args, **kwargs)

    arguments = (sample.input, *sample.args), sample.kwargs
    with unseeded:
        try:
            expected = outcomes(function, copied(arguments, {}))
        except Exception as error:
            return Verdict("skipped", f"eager raises {first_line(error)}")
        theirs = asks_inductor and _inductor_generates(function, copied(arguments, {}))
        verdict = functools.partial(Verdict, inductor_generates=theirs)
        torch.compiler.reset()
        # Some samples make CPU tensors wherever they run, and the cuda target would refuse them.
        target = "auto" if settings.target == "cuda" else settings.target
        options = {"target": target, "fallback_random": True} if backend == "slang" else None
        compiled = torch.compile(
            function, backend=backend, dynamic=settings.dynamic or None, options=options
        )
        launches = [si.counters()["launches"]]

        def forward(*arguments: Any) -> Any:
            result = compiled(*arguments)
            launches.append(si.counters()["launches"])
            return result

        try:
            actual = outcomes(forward, copied(arguments, {}))
        except Exception as error:
            return verdict("raised", first_line(error))
        verdict = functools.partial(verdict, launched=launches[1] > launches[0])
        wider = {dtype: WIDER.get(dtype, dtype)}
        try:
            compare(actual, expected, lambda: outcomes(function, copied(arguments, wider)))
        except AssertionError as difference:
            reason = exceptions.reason(op.full_name, dtype, actual, expected)
            return verdict("excepted" if reason else "wrong", reason or first_line(difference))
    return verdict("kernel" if si.counters()["launches"] > launches[0] else "fallback")


def judge(case: str, settings: Settings) -> Verdict:
    name, dtype_name, *number = case.split()
    op, dtype = OPS[name], getattr(torch, dtype_name)
    if reason := exceptions.NOT_COMPARABLE.get(name):
        return Verdict("skipped", reason)
    if number:
        sample = _remembered_samples(name, dtype, settings)[int(*number)]
        return _judge_sample(op, sample, dtype, settings, asks_inductor=False)
    samples = samples_of(name, dtype, settings)
    chosen = random.Random(f"{settings.seed} {case}").sample(
        samples, min(settings.samples, len(samples))
    )
    verdicts: list[Verdict] = []
    for sample in chosen:
        is_open = not (settings.dynamic or any(each.inductor_generates for each in verdicts))
        asks = is_open and dtype is torch.float32
        verdicts.append(_judge_sample(op, sample, dtype, settings, asks))
    worst = max(
        verdicts or [Verdict("skipped", "it has no samples")],
        key=lambda verdict: [*OUTCOMES].index(verdict.outcome),
    )
    return dataclasses.replace(
        worst,
        launched=any(each.launched for each in verdicts),
        inductor_generates=any(each.inductor_generates for each in verdicts),
    )
