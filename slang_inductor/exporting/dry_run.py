"""Runs a program on fake tensors with symbolic sizes, and only notes each launch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._python_dispatch import TorchDispatchMode

from slang_inductor.exporting import doubles, launches, refusals, users_kernels
from slang_inductor.exporting.capture import symbolic
from slang_inductor.exporting.launches import Address, AnyLaunch, KernelLaunch, Storage, UsersLaunch
from slang_inductor.program.model import KernelEntry, Program
from slang_inductor.runtime import linking

aten = torch.ops.aten

_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided}


def _view(tensor: Tensor, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


# In the place of those names in a program's steps that would make a symbolic number concrete.
_SYMBOLIC = {
    "slang_graph": SimpleNamespace(enter=lambda: None),
    "allocate_cpu": lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
    "reinterpret_tensor": _view,
    "copy_if_misaligned": lambda tensor: tensor,
    "float": lambda number: float(number) if isinstance(number, str) else torch.sym_float(number),
    "int": torch.sym_int,
    "max": lambda *numbers: functools.reduce(torch.sym_max, numbers),
    "min": lambda *numbers: functools.reduce(torch.sym_min, numbers),
    "math": SimpleNamespace(
        ceil=math.ceil,
        floor=math.floor,
        trunc=math.trunc,
        sqrt=torch.sym_sqrt,
        log2=torch._sym_log2,  # type: ignore[attr-defined]
        pow=lambda base, exponent: torch.sym_float(base) ** exponent,
    ),
}


class DryRun(TorchDispatchMode):
    def __init__(self, given: Mapping[Storage, Tensor]) -> None:
        super().__init__()
        self.launches: list[AnyLaunch] = []
        self.private: dict[Storage, Any] = {}
        """The bytes of each."""
        self._storages = {tensor.untyped_storage(): name for name, tensor in given.items()}

    def run(self, program: Program, inputs: list[Any], constants: Mapping[str, Tensor]) -> Any:
        namespace: dict[str, Any] = {**constants}
        call = linking.link(program, namespace)
        namespace.update(_SYMBOLIC)
        for entry in program.kernels:
            namespace[entry.name] = SimpleNamespace(launch=functools.partial(self._launch, entry))
        with self:
            return call(inputs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "slang_inductor":
            return users_kernels.call(self, op, args)
        if op is aten.copy_.default and args[0].dtype is args[1].dtype:
            return self.copy(args[0], args[1].expand(args[0].shape))
        is_question = not any("Tensor" in str(each.type) for each in op._schema.returns)
        is_idle = is_question and bool(op._schema.returns) and not op._schema.is_mutable
        if not (op.is_view or is_idle or op.overloadpacket in _ALLOCATIONS):
            raise refusals.error_for([refusals.Refusal(f"{op} has no kernel")])
        return op(*args, **kwargs or {})

    def operand(self, tensor: Tensor) -> Address:
        memory = tensor.untyped_storage()
        if memory not in self._storages:
            self._storages[memory] = Storage("private", len(self.private))
            self.private[self._storages[memory]] = symbolic(memory.nbytes())
        return Address(self._storages[memory], symbolic(tensor.storage_offset() * tensor.itemsize))

    def _launch(self, entry: KernelEntry, *given: Sequence[Any]) -> None:
        """A batch is taken apart, since a recorded launch costs the host nothing."""
        kernel, (tensors, *numbers) = entry.kernel, given
        listed = [*map(self.operand, tensors)], *([*map(symbolic, each)] for each in numbers)
        widths = len(kernel.buffers), len(kernel.sizes), len(kernel.scalars)
        for at in range(len(tensors) // widths[0] if entry.batched else 1):
            own = (each[at * n : (at + 1) * n] for each, n in zip(listed, widths, strict=True))
            self.launches.append(doubles.on_the_host(KernelLaunch(kernel, *map(tuple, own))))

    def launch_users(
        self,
        shader: Callable[..., Any],
        tensors: Sequence[Tensor],
        written: Sequence[Tensor],
        numbers: Sequence[Any],
        groups: Any,
        work: Any,
    ) -> None:
        operands, storages = map(self.operand, tensors), {self.operand(x).storage for x in written}
        counts = (*map(symbolic, numbers),), symbolic(groups), symbolic(work)
        self.launches.append(UsersLaunch(shader, (*operands,), storages, *counts))

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        ends = ((self.operand(x), [*map(symbolic, x.stride())]) for x in (target, source))
        shape = [*map(symbolic, target.shape)]
        self.launches.append(launches.copy(target.itemsize, shape, next(ends), next(ends)))
        return target

    def dense_copy(self, source: Tensor) -> Tensor:
        return self.copy(torch.empty(source.shape, dtype=source.dtype), source)

    def deliver(self, results: Sequence[Tensor]) -> None:
        """A result is written straight into its output, if it is all of a memory and dense."""
        outputs: dict[Storage, Storage] = {}
        for at, result in enumerate(results):
            storage, offset = self.operand(result)
            dense = torch.empty(result.shape, dtype=result.dtype)
            layouts = ((*x.stride(), x.untyped_storage().nbytes()) for x in (result, dense))
            is_whole = offset == 0 and statically_known_true(sym_eq(*layouts))
            if not (is_whole and storage in self.private and storage not in outputs):
                storage = self.operand(self.copy(dense, result)).storage
            outputs[storage] = Storage("output", at)
        for at, launch in enumerate(self.launches):
            operands = (
                Address(outputs.get(name, name), offset) for name, offset in launch.operands
            )
            launch = dataclasses.replace(launch, operands=(*operands,))
            if isinstance(launch, UsersLaunch):
                launch = dataclasses.replace(
                    launch, written={outputs.get(x, x) for x in launch.written}
                )
            self.launches[at] = launch
