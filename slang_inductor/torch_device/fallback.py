"""Runs an op that has no kernel of ours on the CPU, on copies of its tensors."""

import threading
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from slang_inductor.errors import CpuFallbackWarning
from slang_inductor.runtime.buffers import distinct_elements
from slang_inductor.stats import totals
from slang_inductor.torch_device import generator, layouts
from slang_inductor.torch_device.dispatch import Declined, overloads, unseen_by_dynamo

_CPU = torch.device("cpu")
# Eager lets these take CPU tensors beside a GPU's.
TAKING_CPU_TENSORS = {
    *("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"),
    *("_ctc_loss", "_ctc_loss_backward", "_pack_padded_sequence"),
}
# Their schemas do not say that they write these.
UNDECLARED_WRITES = dict.fromkeys(
    ("native_batch_norm", "batch_norm_update_stats"), ("running_mean", "running_var")
)
# These factor a contiguous matrix's transpose, and their gradients ask again whether it was one.
_TELLING_GAPS = "_linalg_det", "_linalg_slogdet", "_linalg_solve_ex"

# ATen's kernel for any device would be chosen before the fallback, and raises.
REFUSING_OTHER_DEVICES = [*overloads("mode")]
_NO_KERNEL = "the slang device has no kernel for it"

_named: set[str] = set()
_drawing = threading.Lock()


def count(name: str, reason: str) -> None:
    totals.cpu_fallbacks += 1
    if name not in _named:
        _named.add(name)
        warnings.warn(
            f"{name} runs on the CPU, and its tensors are copied there and back: {reason}.",
            CpuFallbackWarning,
            stacklevel=1,
        )


@unseen_by_dynamo
def for_any_op(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return run(op, args, kwargs, _NO_KERNEL)


def decline(*args: Any, **kwargs: Any) -> NoReturn:
    raise Declined(_NO_KERNEL)


def run(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str | None) -> Any:
    """With no reason it is not counted, as befits an op that has next to nothing to compute."""
    name = op.overloadpacket.__name__
    originals: dict[int, Tensor] = {}
    copies: dict[int, Tensor] = {}

    def on_cpu(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == layouts.DEVICE.type:
            return _CPU
        if not isinstance(value, Tensor):
            return value
        if not layouts.is_ours(value):
            if not value.is_cpu or (value.dim() and name not in TAKING_CPU_TENSORS):
                raise layouts.mixed_devices(op, value)
            return value
        if id(value) not in copies:
            copies[id(value)] = copy = _cpu_copy(value, name.startswith(_TELLING_GAPS))
            originals[id(copy)] = value
        return copies[id(value)]

    written = [each for each in _written(op, args, kwargs) if layouts.is_ours(each)]
    cpu_args, cpu_kwargs = pytree.tree_map(on_cpu, (args, kwargs))
    results = _call(op, cpu_args, cpu_kwargs)
    for tensor in written:
        copy = copies[id(tensor)]
        if tensor.shape != copy.shape:
            tensor.resize_(0)
            layouts.resize_result(tensor, copy.shape, copy.stride())
        tensor.copy_(copy)
    if reason:
        count(str(op.overloadpacket), reason)

    def on_device(result: Tensor) -> Tensor:
        original = originals.get(id(result))
        is_written = original is not None and any(original is each for each in written)
        return original if original is not None and is_written else result.to(layouts.DEVICE)

    return pytree.tree_map_only(Tensor, on_device, results)


def _cpu_copy(tensor: Tensor, keeps_gaps: bool) -> Tensor:
    """Repeated elements cross once, and stay repeated, so that a write to them is refused."""
    distinct = distinct_elements(tensor.detach()).cpu()
    if distinct.shape != tensor.shape:
        return distinct.expand(tensor.shape)
    if keeps_gaps:
        return distinct.new_empty_strided(tensor.shape, tensor.stride()).copy_(distinct)
    return distinct


def _written(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    undeclared = UNDECLARED_WRITES.get(op.overloadpacket.__name__, ())
    for at, parameter in enumerate(op._schema.arguments):
        if parameter.is_write or parameter.name in undeclared:
            given = args[at] if at < len(args) else kwargs.get(parameter.name)
            yield from (each for each in pytree.tree_leaves(given) if isinstance(each, Tensor))


def _call(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Random numbers follow the device's generator, and leave the CPU's as it was."""
    is_given = any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values()))
    with torch.autocast("cpu", enabled=False):
        if torch.Tag.nondeterministic_seeded not in op.tags or is_given:
            return op(*args, **kwargs)
        with _drawing:
            state = torch.default_generator.get_state()
            torch.default_generator.manual_seed(generator.next_seed())
            try:
                return op(*args, **kwargs)
            finally:
                torch.default_generator.set_state(state)
