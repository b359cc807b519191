"""A user's kernel, called as slang-torch calls it. Dynamo traces the call down to the op."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from slang_inductor.errors import ArgumentError, UnsupportedError
from slang_inductor.functions import arguments, eager, launches, views
from slang_inductor.functions.access import access_of
from slang_inductor.functions.adapters import Adapter, Mode, Slot
from slang_inductor.functions.binding import THREAD_COUNT
from slang_inductor.functions.function import Function
from slang_inductor.functions.kernel_guard import KernelGuard
from slang_inductor.functions.launches import ABSENT, IGNORED, READ, WRITTEN
from slang_inductor.functions.sources import Sources
from slang_inductor.functions.types import DiffView, Resource, Signature

DiffTensorView = collections.namedtuple("DiffTensorView", ["value", "grad"], defaults=[None])

_COPIED = -1
"""Written, in a copy that nobody sees."""


@torch.compiler.assume_constant_result
def _roles(kernel: str, primal_kernel: str) -> tuple[int, ...]:
    """`bwd_diff` repeats the kernel's stores, and zeroes the gradients of what it stores."""
    adapter = launches.kernels[kernel]
    own, primal = access_of(adapter), access_of(launches.kernels[primal_kernel])
    roles = [WRITTEN if at in own.writes else READ for at in range(len(adapter.views))]
    for at, slot in enumerate(adapter.views) if adapter.mode == "backward" else ():
        of_primal = adapter.views.index(Slot(slot.leaf))
        only_written = of_primal in primal.writes - primal.reads
        if slot.derivative:
            roles[at] = _COPIED if only_written and at in own.writes else roles[at]
        elif at in primal.writes and (primal.known or isinstance(slot.leaf.type, DiffView)):
            roles[at] = _COPIED if at in own.reads else IGNORED
        elif isinstance(slot.leaf.type, DiffView):
            roles[at] = READ
    return tuple(roles)


class PendingLaunch:
    """A kernel with its arguments. Nothing runs until `launchRaw`."""

    def __init__(self, name: str, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
        self._name, self._arguments, self._options = name, arguments, options

    def launchRaw(self, blockSize: Sequence[int], gridSize: Sequence[int]) -> None:
        block = arguments.components(
            f"{self._name}: blockSize", (3,), blockSize, (int, torch.SymInt)
        )
        grid = arguments.components(f"{self._name}: gridSize", (3,), gridSize, (int, torch.SymInt))
        if any(
            guard_or_false(each >= 2**63) or guard_or_false(each < -(2**63))
            for each in block + grid
        ):
            launches.check_sizes(self._name, tuple(block), tuple(grid))  # The op cannot take them.
        kernel, tensors, roles, integers, floats = self._arguments
        read = [each for each, role in zip(tensors, roles, strict=True) if role in (READ, IGNORED)]
        written = [
            each.clone() if role == _COPIED else each
            for each, role in zip(tensors, roles, strict=True)
            if role in (WRITTEN, _COPIED)
        ]
        roles = [WRITTEN if role == _COPIED else role for role in roles]
        launches.op(kernel, read, written, roles, integers, floats, block, grid, **self._options)


class _Binder:
    """For the kernel itself, or for one of its derivatives."""

    def __init__(
        self, sources: Sources, signature: Signature, mode: Mode, options: Mapping[str, Any]
    ) -> None:
        adapter, primal = Adapter(sources, signature, mode), Adapter(sources, signature, "value")
        self.adapter = launches.kernels.setdefault(adapter.name, adapter)
        self._primal = launches.kernels.setdefault(primal.name, primal).name
        self._name, self._parameters, self._options = signature.name, signature.parameters, options
        self._resources = [x.label for x in adapter.views if isinstance(x.leaf.type, Resource)]
        self._possible = mode == "value" or signature.differentiable

    def __call__(self, /, *args: Any, **kwargs: Any) -> PendingLaunch:
        adapter = self.adapter
        if not self._possible:
            raise UnsupportedError(f"{self._name} has no derivative. Mark it [Differentiable].")
        if self._resources:
            raise UnsupportedError(
                f"{self._name}: {self._resources[0]} is no TensorView, so launchRaw cannot bind "
                f"it. Call the kernel with {THREAD_COUNT}."
            )
        values = arguments.flatten(self._name, self._parameters, args, kwargs)
        tensors, derivatives, integers, floats = [], [], [], []
        for slot, value in zip(adapter.operands, values, strict=False):
            where = f"{self._name}: {slot.label}"
            if isinstance(slot.leaf.type, DiffView):
                pair = value if isinstance(value, (tuple, list)) else (value,)
                if len(pair) not in (1, 2):
                    raise ArgumentError(
                        f"{where} must be a tensor, or a tensor and its derivative."
                    )
                tensors.append(pair[0])
                derivatives.append(pair[1] if len(pair) == 2 else None)
            elif slot.is_view:
                tensors.append(value)
            else:
                numbers = arguments.numbers(where, slot.numbers, value)
                if slot.numbers.is_real:
                    floats += [float(each) for each in numbers]
                else:
                    integers += [each + 0 for each in numbers]  # No bools.

        roles = [*_roles(adapter.name, self._primal)]
        tensors += derivatives
        for at, slot in enumerate(adapter.views):
            if tensors[at] is None and slot.derivative:
                roles[at] = ABSENT
            else:
                tensors[at] = self._view(slot, tensors[at], roles[at])
        present = [at for at, role in enumerate(roles) if role != ABSENT]
        eager.check_devices(
            adapter, [adapter.views[at] for at in present], [tensors[at] for at in present]
        )
        return PendingLaunch(
            self._name, (adapter.name, tensors, roles, integers, floats), self._options
        )

    def _view(self, slot: Slot, tensor: Any, role: int) -> torch.Tensor:
        where = f"{self._name}: {slot.label}"
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"{where} must be a tensor, and is a {type(tensor).__name__}.")
        eager.check_layout(self.adapter, slot, tensor)
        views.check(self.adapter, slot, tensor)
        # Autograd itself hands out gradients that are broadcast.
        if role == WRITTEN or not slot.derivative:
            views.check_not_broadcast(where, tensor)
        return tensor.detach()


class UserKernel:
    """Call it, its `fwd` or its `bwd` with the arguments, and then `launchRaw` the result.

    With a `_thread_count` it runs at once, as the `function` that it also is.
    """

    def __init__(
        self, sources: Sources, signature: Signature, function: Function, options: Mapping[str, Any]
    ) -> None:
        self._function, self.bwds = function, function.bwds
        self._value = _Binder(sources, signature, "value", options)
        self.fwd = _Binder(sources, signature, "forward", options)
        self.bwd = _Binder(sources, signature, "backward", options)
        adapters = (each.adapter for each in (self._value, self.fwd, self.bwd))
        launches.guards.setdefault(self.bwd.adapter.name, KernelGuard(*adapters))
        self.__name__ = signature.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if THREAD_COUNT in kwargs:
            return self._function(*args, **kwargs)
        return self._value(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Slang kernel {self.__name__}>"
