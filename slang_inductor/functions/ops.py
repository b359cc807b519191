"""A function and its two derivatives as `torch.library` ops, tied together for autograd."""

import functools
import itertools
import logging
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from slang_inductor.errors import UnsupportedError
from slang_inductor.functions import eager, sharing, views
from slang_inductor.functions.adapters import Adapter, Slot
from slang_inductor.functions.guard import Guard
from slang_inductor.functions.sources import Sources
from slang_inductor.functions.types import Resource, Signature, structs
from slang_inductor.toolchain.workspace import RENAMED

_log = logging.getLogger(__name__)

library = torch.library.Library("slang_inductor", "FRAGMENT")

adapters: dict[OpOverload, Adapter] = {}
"""Of each op that runs Slang."""
adapters_by_name: dict[str, Adapter] = {}
guards: dict[object, Guard] = {}
"""By the op of a function, and by that of its backward."""

_defined: dict[tuple[str, Signature], "Ops"] = {}
_lock = threading.RLock()
_BACKENDS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)


def _keys(*names: str) -> torch.DispatchKeySet:
    sets = (torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets)


_USUAL_KEYS = _keys("BackendSelect", "ADInplaceOrView")
_BARE_KEYS = [_keys(x, f"Autograd{x}", f"Autocast{x}", "ADInplaceOrView") for x in ("CPU", "CUDA")]


class Ops:
    def __init__(self, sources: Sources, signature: Signature) -> None:
        self.adapter = Adapter(sources, signature, "value")
        self._runs: dict[OpOverload, Callable[..., Any]] = {}
        self.value = self._define(self.adapter, None)
        self._has_derivatives = False

    def define_derivatives(self) -> None:
        """At the first call, real or traced. Most functions of a large file never get one."""
        sources, signature = self.adapter.sources, self.adapter.signature
        with _lock:
            if self._has_derivatives:
                return
            problem = self.problem = _why_not_differentiable(sources, signature)
            self.forward_adapter = Adapter(sources, signature, "forward")
            self.backward_adapter = Adapter(sources, signature, "backward")
            operands, results = self.adapter.operands, self.backward_adapter.results
            self.sources = [operands.index(Slot(slot.leaf)) for slot in results]
            """For each result of the backward, the position of its operand."""
            guard = Guard(self.adapter, self.forward_adapter, self.backward_adapter)
            self.forward = self._define(self.forward_adapter, problem)
            self.backward = self._define(self.backward_adapter, problem, guard.run_backward)
            if not problem:
                guards[self.value] = guards[self.backward] = guard
            if guard.sweeps:
                adapters_by_name[guard.sweeps.name] = guard.sweeps
            self._has_derivatives = True

    def _define(
        self, adapter: Adapter, problem: str | None, run: Callable[..., Any] | None = None
    ) -> OpOverload:
        """With a problem, it raises when it runs. Tracing a backward must not yet be an error."""

        def refuse(*_: Any, **__: Any) -> None:
            raise UnsupportedError(problem)

        name = adapter.name
        tensors = "".join(f"Tensor operand{at}, " for at in range(len(adapter.operands)))
        needs = ", int[] needs=[]" if adapter.mode == "backward" else ""
        library.define(
            f"{name}({tensors}*, str target='auto', bool debug=False{needs}) -> Tensor[]",
            tags=(torch.Tag.pt2_compliant_tag,),
        )
        op: OpOverload = getattr(torch.ops.slang_inductor, name).default
        run = refuse if problem else run or functools.partial(eager.run, adapter)
        self._runs[op] = run
        library.impl(name, run, "CompositeExplicitAutograd")
        library.impl(name, functools.partial(self._autograd, op, run), "Autograd", with_keyset=True)
        torch.library.register_fake(op, functools.partial(_fake, adapter), lib=library)
        if not adapter.views:
            torch.library.register_vmap(op, functools.partial(_vmap, op, adapter), lib=library)
        if not problem:
            adapters[op] = adapters_by_name[name] = adapter
        return op

    def _autograd(
        self, op: OpOverload, run: Any, keys: Any, *tensors: torch.Tensor, **options: Any
    ) -> Any:
        """`register_autograd` has no forward mode, and would give zeros for it."""
        if not self._has_derivatives:
            self.define_derivatives()
        keys &= torch._C._after_autograd_keyset
        if keys.highestPriorityTypeId() not in _BACKENDS:
            run = functools.partial(op.redispatch, keys)
        elif not _is_followed(tensors):
            with torch._C._AutoDispatchBelowAutograd():
                return run(*tensors, **options)
        with enable_single_level_autograd_function():
            return [*_apply((self, op, functools.partial(_recording, run), options), *tensors)]

    def call(self, op: OpOverload, tensors: Sequence[torch.Tensor], options: dict[str, Any]) -> Any:
        """A pass through the dispatcher takes longer than a launch, so it needs a reason."""
        if not (self._has_derivatives and _are_bare(tensors)):
            return op(*tensors, **options)
        if _is_followed(tensors):
            return _apply((self, op, self._runs[op], options), *tensors)
        return self._runs[op](*tensors, **options)


def _are_bare(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether no mode, transform, tracer or profiler would see an op of theirs."""
    return (
        not torch.compiler.is_compiling()
        and torch._C._dispatch_tls_local_include_set() == _USUAL_KEYS
        and forward_ad._current_level < 0
        and not (torch._C._has_torch_function(tensors) or torch.autograd._profiler_enabled())
        and all(torch._C._dispatch_keys(each) in _BARE_KEYS for each in tensors)
    )


def _recording(run: Callable[..., Any], *tensors: torch.Tensor, **options: Any) -> Any:
    """The levels below a node record for themselves."""
    with (
        torch.enable_grad(),
        forward_ad._set_fwd_grad_enabled(True),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        return run(*tensors, **options)


def _is_followed(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether any kind of differentiation may be under way."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return True
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def ops_of(sources: Sources, signature: Signature) -> Ops:
    with _lock:
        if (key := (sources.digest, signature)) not in _defined:
            _defined[key] = Ops(sources, signature)
        return _defined[key]


def _why_not_differentiable(sources: Sources, signature: Signature) -> str | None:
    name = signature.name
    has_own = name.rpartition(".")[2] in sources.given_derivatives
    if not (signature.differentiable or has_own):
        return (
            f"A derivative of {name} is needed, and it has none. Mark it [Differentiable], or "
            "detach its arguments."
        )
    for parameter in (*signature.inputs, *signature.outputs):
        for struct in structs(parameter.type):
            if not struct.mirrored or struct.short_name == "DiffTensorView":
                return (
                    f"A derivative of {name} is needed, and its {parameter.name} has a "
                    f"{struct.short_name} with a derivative of the user's own form. Let Slang "
                    "derive the form."
                )
    return None


def _fake(
    adapter: Adapter, *tensors: torch.Tensor, needs: Sequence[int] = (), **_: Any
) -> list[torch.Tensor]:
    return eager.new_results(adapter, tensors, needs)


def _vmap(
    op: OpOverload, adapter: Adapter, _: Any, axes: Any, *tensors: torch.Tensor, **options: Any
) -> Any:
    """The mapped dimension is one more that broadcasts."""
    pairs = zip(tensors, axes, strict=True)
    moved = [each[None] if axis is None else each.movedim(axis, 0) for each, axis in pairs]
    ranks = [x.dim() - len(s.numbers.shape) for x, s in zip(moved, adapter.operands, strict=True)]
    aligned = (x[:, *[None] * (max(ranks) - n)] for x, n in zip(moved, ranks, strict=True))
    return op(*aligned, **options), [0] * len(adapter.results)


class _Node(_SingleLevelFunction):
    """Records at one level of torch.func's transforms, as the formula of an ATen op does."""

    @staticmethod
    def forward(context: Any, how: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.ops, context.op, below, context.options = how
        results = below(*tensors, **context.options)
        if context.op is context.ops.value:
            pairs = zip(context.ops.adapter.results, results, strict=True)
            context.mark_non_differentiable(
                *(x for slot, x in pairs if not slot.leaf.differentiable)
            )
            context.save_for_backward(*tensors)
            context.save_for_forward(*tensors)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ops = _first_derivative(context)
        tensors, pairs = context.saved_tensors, zip(ops.adapter.results, gradients, strict=True)
        given = (gradient for slot, gradient in pairs if slot.leaf.differentiable)
        wanted = context.needs_input_grad[1:]
        for slot in itertools.compress(ops.adapter.operands, wanted):
            if not slot.leaf.differentiable:
                _warn_if_gradient_is_lost(ops.adapter, slot)
        of_results = [wanted[at] for at in ops.sources]
        needs = sharing.needs_of(ops.backward_adapter, tensors, ops.sources, of_results)
        results = ops.call(ops.backward, (*tensors, *given), context.options | needs)
        found = {at: each for at, each in zip(ops.sources, results, strict=True) if wanted[at]}
        # Autograd sums each over the dimensions that were broadcast, unless the kernel has.
        return None, *map(found.get, range(len(tensors)))

    @staticmethod
    def jvp(context: Any, _: None, *tangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ops = _first_derivative(context)
        given = (
            tangent.to(views.dtypes(Slot(slot.leaf, True))[0]) if slot.is_view else tangent
            for slot, tangent in zip(ops.adapter.operands, tangents, strict=True)
            if slot.leaf.differentiable
        )
        results = ops.forward(*context.saved_tensors, *given, **context.options)
        found = dict(zip(ops.forward_adapter.results, results, strict=True))
        return tuple(found.get(Slot(slot.leaf, True)) for slot in ops.adapter.results)


_apply: Any = _Node.apply  # type: ignore[attr-defined]


@functools.cache
def _warn_if_gradient_is_lost(adapter: Adapter, slot: Slot) -> None:
    kind = slot.leaf.type
    if isinstance(kind, Resource) and kind.derivatives == "none" and kind.reads:
        _log.warning(
            "%s: %s requires a gradient, and a %s gets none. Take a DiffTensor, or detach it.",
            *(adapter.signature.name, slot.label, RENAMED.sub("", kind.name)),
        )


def _first_derivative(context: Any) -> Ops:
    ops: Ops = context.ops
    if context.op is not ops.value:
        raise UnsupportedError(
            f"A second derivative of {ops.adapter.signature.name} is needed, and only first ones "
            "exist. Take the first in Slang, with fwd_diff, and differentiate that function."
        )
    return ops
