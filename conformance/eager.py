"""PyTorch's OpInfo samples, uncompiled on the slang device, against eager on the CPU.

The dtypes and tolerances are those of the `ops` suite. In float32 an op's in-place and `out=` forms
run too. A case `NAME errors` has the inputs that eager refuses, each of which must raise.
"""

import contextlib
import dataclasses
import random
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

import slang_inductor as si
from conformance import exceptions, ops
from conformance.settings import OUTCOMES, Settings, Verdict, first_line

_NORMS = "native_batch_norm", "native_layer_norm", "_native_batch_norm_legit"
_DEVICES = "cpu", "slang", "cuda"  # Some samples name CUDA wherever there is such a GPU.
_Function = Callable[[Any, Any], Any]


def cases(settings: Settings) -> list[str]:
    refusing = [f"{name} errors" for name, op in ops.OPS.items() if op.error_inputs_func]
    return [*ops.cases(settings), *refusing]


def _moved(arguments: Any, device: torch.device) -> Any:
    """With their strides and offsets, and sharing what they shared."""
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def one(leaf: Any) -> Any:
        if isinstance(leaf, torch.device | str) and str(leaf).partition(":")[0] in _DEVICES:
            return device
        if not torch.is_tensor(leaf):
            return leaf
        if (source := leaf.untyped_storage()) not in storages:
            whole = torch.empty(0, dtype=torch.uint8, device=source.device).set_(source)
            storages[source] = whole.to(device, copy=True).untyped_storage()
        twin = torch.empty(0, dtype=leaf.dtype, device=device)
        twin.set_(storages[source], leaf.storage_offset(), leaf.shape, leaf.stride())
        return twin.requires_grad_(leaf.requires_grad)

    return pytree.tree_map(one, arguments)


def _on_device(arguments: Any, name: str) -> Any:
    moved = _moved(arguments, si.device())
    if name == "tensor_split":  # Eager wants its positions on the CPU.
        return (moved[0][0], *arguments[0][1:]), moved[1]
    return moved


def _forms(op: Any, sample: Any, dtype: torch.dtype) -> Iterator[_Function]:
    def plain(args: Any, kwargs: Any) -> Any:
        results = op(*args, **kwargs)
        if op.name == "native_batch_norm" and not args[5]:
            return results[0]  # In evaluation only a GPU returns statistics.
        # On a GPU the statistics that a norm saves have 32 bits, whatever its input has.
        return [each.to(dtype) for each in results] if op.name in _NORMS else results

    yield plain

    @torch.no_grad()
    def in_place(args: Any, kwargs: Any) -> Any:
        return op.inplace_variant(args[0].detach().clone(), *args[1:], **kwargs)

    def into_out(args: Any, kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.detach, (args, kwargs))
        made = op(*args, **kwargs)
        out = made.new_empty(0) if torch.is_tensor(made) else [x.new_empty(0) for x in made]
        op(*args, **kwargs, out=out)
        return out

    if dtype is torch.float32 and op.inplace_variant and torch.is_tensor(sample.input):
        yield in_place
    if dtype is torch.float32 and op.supports_out:
        yield into_out


def _judge_form(op: Any, function: _Function, arguments: Any, dtype: torch.dtype) -> Verdict:
    cpu = torch.device("cpu")
    try:
        expected = ops.outcomes(function, _moved(arguments, cpu))
    except Exception as error:
        return Verdict("skipped", f"eager raises {first_line(error)}")
    given, before = _on_device(arguments, op.name), si.counters()
    try:
        actual = ops.outcomes(function, given)
        counted = {name: total - before[name] for name, total in si.counters().items()}
        actual = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, actual)
    except Exception as error:
        return Verdict("raised", first_line(error))
    if _has_drawn():
        kinds = [
            [(x.shape, x.dtype) for x in xs if torch.is_tensor(x)] for xs in (actual, expected)
        ]
        if kinds[0] != kinds[1]:
            return Verdict("wrong", f"it gives {kinds[0]}, and eager {kinds[1]}")
        return Verdict("skipped", "it draws other random numbers than the CPU does")
    wider = {dtype: ops.WIDER.get(dtype, dtype)}
    try:
        ops.compare(actual, expected, lambda: ops.outcomes(function, ops.copied(arguments, wider)))
    except AssertionError as difference:
        reason = exceptions.reason(op.full_name, dtype, actual, expected)
        return Verdict("excepted" if reason else "wrong", reason or first_line(difference))
    is_ours = counted["launches"] and not counted["cpu_fallbacks"]
    return Verdict("kernel" if is_ours else "fallback")


def _has_drawn() -> bool:
    module = torch.get_device_module(si.device())
    state = module.get_rng_state()
    module.manual_seed(module.initial_seed())
    return not torch.equal(state, module.get_rng_state())


def _judge_errors(op: Any) -> Iterator[Verdict]:
    for number, bad in enumerate(op.error_inputs("cpu")):
        if re.search("unsupported operation|single memory location", str(bad.error_regex)):
            continue  # Where a result overlaps an operand, the device reads a copy of that.
        sample = bad.sample_input
        arguments = (sample.input, *sample.args), sample.kwargs
        try:
            args, kwargs = _on_device(arguments, op.name)
        except NotImplementedError:  # It is a sparse tensor.
            continue
        with contextlib.suppress(Exception):
            op(*arguments[0], **arguments[1])
            continue  # The CPU takes it too.
        before = si.counters()["cpu_fallbacks"]
        with contextlib.suppress(Exception):
            op(*args, **kwargs)
            torch.accelerator.synchronize()
            yield Verdict("wrong", f"bad input {number} was accepted: {bad.error_regex}")
        yield Verdict("fallback" if si.counters()["cpu_fallbacks"] > before else "kernel")


def _judge_samples(case: str, settings: Settings) -> Iterator[Verdict]:
    name, dtype_name = case.split()
    op, dtype = ops.OPS[name], getattr(torch, dtype_name)
    samples = ops.samples_of(name, dtype, settings)
    draws = random.Random(f"{settings.seed} {case}")
    for sample in draws.sample(samples, min(settings.samples, len(samples))):
        arguments = (sample.input, *sample.args), sample.kwargs
        if hasattr(options := sample.kwargs.get("options"), "acc_dtype") and dtype.itemsize == 2:
            # Left to itself, torch sums in 32 bits on the CPU and in 16 on a device new to it.
            same = dataclasses.replace(options, acc_policy="accurate", acc_dtype=torch.float32)
            sample.kwargs["options"] = same
        leaves = pytree.tree_leaves(arguments)
        if any(torch.is_tensor(each) and each.layout != torch.strided for each in leaves):
            yield Verdict("skipped", "the device has no sparse tensors")
            continue
        for function in _forms(op, sample, dtype):
            yield _judge_form(op, function, arguments, dtype)


# OpInfo's wrapper would put the generators back, and so hide that an op has drawn.
@mock.patch.object(database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
def judge(case: str, settings: Settings) -> Verdict:
    name, kind = case.split()
    si.device(settings.target)
    if kind != "errors" and (reason := exceptions.NOT_COMPARABLE.get(name)):
        return Verdict("skipped", reason)
    verdicts = _judge_errors(ops.OPS[name]) if kind == "errors" else _judge_samples(case, settings)
    return max(
        verdicts,
        key=lambda verdict: [*OUTCOMES].index(verdict.outcome),
        default=Verdict("skipped", "it has no samples"),
    )
