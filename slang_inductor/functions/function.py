"""A user's function, as Python calls it. Dynamo traces the call down to the op."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from slang_inductor.errors import ArgumentError
from slang_inductor.functions import arguments, eager, views
from slang_inductor.functions.adapters import Slot
from slang_inductor.functions.ops import Ops

_HALVES = (torch.float16, torch.bfloat16)


class _Overload:
    def __init__(self, ops: Ops, classes: Mapping[str, Any]) -> None:
        self.op, self.adapter, self._classes = ops.value, ops.adapter, classes
        signature = ops.adapter.signature
        self._name, self._inputs, self._outputs = (
            signature.name,
            signature.inputs,
            signature.outputs,
        )
        self._dtypes = [
            views.view_type(slot).dtype if slot.is_view else slot.numbers.dtype
            for slot in self.adapter.operands
        ]
        is_flat = all(not slot.leaf.path for slot in self.adapter.operands)
        self.exact_dtypes = tuple(self._dtypes) if is_flat else None
        self._scalars = [slot.numbers.scalar for slot in self.adapter.results]

    def operands(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], default_device: str
    ) -> tuple[list[torch.Tensor], torch.dtype]:
        """Also returns the dtype for results that are floats."""
        values = arguments.flatten(self._name, self._inputs, args, kwargs)
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        # As in torch, a tensor with no dimensions gives way to the others.
        leading = [each for each in tensors if each.dim()] or tensors
        devices: list[Any] = [each.device for each in leading]
        device = ([each for each in devices if each.type != "cpu"] or devices or [default_device])[
            0
        ]
        floats = {each.dtype for each in leading if each.dtype in (*_HALVES, torch.float32)}
        operands = [
            self._operand(slot, dtype, value, device)
            for slot, dtype, value in zip(self.adapter.operands, self._dtypes, values, strict=True)
        ]
        eager.check_devices(self.adapter, self.adapter.operands, operands)
        return operands, floats.pop() if len(floats) == 1 else torch.float32

    def _operand(self, slot: Slot, dtype: torch.dtype, value: Any, device: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            where = f"{self._name}: {slot.label}"
            if slot.is_view:
                raise ArgumentError(f"{where} must be a tensor, and is a {type(value).__name__}.")
            shape = slot.numbers.shape
            numbers = arguments.numbers(where, slot.numbers, value)
            if not shape:
                return torch.full((), numbers[0], dtype=dtype, device=device)
            return torch.tensor(numbers, dtype=dtype, device=device).view(shape)
        eager.check_layout(self.adapter, slot, value)
        if value.dtype != dtype and _converts(value, dtype, slot):
            value = value.to(dtype)
        if value.dim() == 0 and value.device.type == "cpu":
            value = value.to(device)
        eager.check(self.adapter, slot, value)
        return value

    def results(self, tensors: Sequence[torch.Tensor], floats: torch.dtype) -> Any:
        dtypes = {"half": torch.float16, "float": floats}
        flat = iter(
            [
                tensor.to(dtypes[scalar])
                if dtypes.get(scalar, tensor.dtype) != tensor.dtype
                else tensor
                for tensor, scalar in zip(tensors, self._scalars, strict=True)
            ]
        )
        results = [arguments.rebuild(each.type, flat, self._classes) for each in self._outputs]
        return results[0] if len(results) == 1 else tuple(results)


def _converts(tensor: torch.Tensor, dtype: torch.dtype, slot: Slot) -> bool:
    if dtype.is_floating_point:
        is_number = tensor.dim() == 0 and tensor.is_floating_point() and not slot.is_view
        return (dtype is torch.float32 and tensor.dtype in _HALVES) or (
            is_number and dtype is torch.float64
        )
    is_integer = not (
        tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool
    )
    return is_integer and dtype is not torch.bool and not slot.is_view


class Function:
    """Call it with tensors or numbers. Its first overload that fits them runs."""

    def __init__(
        self, overloads: Sequence[Ops], classes: Mapping[str, Any], target: str, debug: bool
    ) -> None:
        self._overloads = [_Overload(ops, classes) for ops in overloads]
        self._target, self._debug = target, debug
        keys = [each.exact_dtypes for each in self._overloads]
        self._by_dtypes: dict[object, _Overload] = {
            key: each
            for key, each in zip(keys, self._overloads, strict=True)
            if keys.count(key) == 1
        }
        self.__name__ = overloads[0].adapter.signature.name

    @property
    def op(self) -> OpOverload:
        """The first overload's. It takes a tensor of the exact dtype for each leaf."""
        return self._overloads[0].op

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs or torch.compiler.is_compiling()):
            # Tensors that need no conversion go straight to the op, which remembers its checks.
            exact = self._by_dtypes.get(tuple([getattr(each, "dtype", None) for each in args]))
            if exact and eager.are_plain(args):
                results = exact.op(*args, target=self._target, debug=self._debug)
                return exact.results(results, torch.float32)
        problems = []
        default_device = "cuda" if self._target == "cuda" else "cpu"
        for overload in self._overloads:
            try:
                operands, floats = overload.operands(args, kwargs, default_device)
            except ArgumentError as error:
                problems.append(error.args[0])
                continue
            results = overload.op(*operands, target=self._target, debug=self._debug)
            return overload.results(results, floats)
        raise ArgumentError(" Or: ".join(dict.fromkeys(problems)))

    def __repr__(self) -> str:
        return f"<Slang function {self.__name__}>"
