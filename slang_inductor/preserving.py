"""Lets a tool call the user's model, and then puts its tensors and attributes back."""

import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

from slang_inductor.runtime.buffers import distinct_elements
from slang_inductor.runtime.planned import weights

_CONTAINERS = (dict, list, tuple, set)


def _items(container: Any) -> list[Any]:
    return [*(container.values() if isinstance(container, dict) else container)]


def _reachable(roots: Iterable[Any], into_objects: bool) -> Iterator[Any]:
    """Follows containers, modules, and what functions refer to. Yields each thing once."""
    pending, seen = [(each, into_objects) for each in roots], {}
    while pending:
        value, into_objects = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, torch.nn.Module):
            # Its other objects, such as a trainer or a logger, lead everywhere.
            pending.append((vars(value), False))
        elif isinstance(value, _CONTAINERS):
            pending += [(each, into_objects) for each in _items(value)]
        elif isinstance(value, torch.Tensor | type | types.ModuleType) or not into_objects:
            continue
        elif inspect.ismethod(value):
            pending.append((value.__self__, True))
        elif _is_function(value):
            pending += [(each, _is_function(each)) for each in _used_by(value)]
        elif hasattr(value, "__dict__"):
            pending.append((vars(value), True))


def _is_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType | types.MethodType | functools.partial)


def _used_by(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    function = inspect.unwrap(function)  # Past decorators, such as `torch.compile`.
    if not inspect.isfunction(function):
        return [function]
    used = [*(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        try:
            used.append(cell.cell_contents)
        except ValueError:  # The variable is not bound yet.
            continue
    known = function.__globals__
    for each in (known.get(name) for name in function.__code__.co_names):
        # Functions of other files belong to libraries, whose state is not the model's.
        if not inspect.isfunction(each) or each.__globals__ is known:
            used.append(each)
    return used


def _holds_tensors(container: Any) -> bool:
    return any(isinstance(each, torch.Tensor) for each in _reachable(_items(container), False))


def _refill(container: Any, content: Any) -> None:
    same_keys = not isinstance(container, dict) or [*container] == [*content]
    if same_keys and [*map(id, _items(container))] == [*map(id, _items(content))]:
        return
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike values, they equal themselves if they are NaN, and tell the two zeros apart."""
    plain = tensor.cpu().resolve_conj().resolve_neg()
    return plain.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


class _Content:
    """A tensor's elements. The copy is on the CPU, to leave the device's memory to the model."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # It keeps the memory and the shape, which `t.data = ...` and `t.t_()` would change.
        self._alias = tensor.data
        is_special = tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested
        self._elements = None if is_special else distinct_elements(self._alias)
        elements = self._alias if self._elements is None else self._elements
        self._copy = elements.to("cpu", copy=True)

    def restore(self, tensor: torch.Tensor) -> None:
        with torch.inference_mode(self._alias.is_inference()):
            if self._elements is None:
                tensor.data = self._copy.to(self._alias.device)
                return
            # What is unchanged is not written: it may be a file that is mapped only for reading.
            if not torch.equal(_bits(self._elements), _bits(self._copy)):
                self._elements.copy_(self._copy)
            if not (tensor.is_set_to(self._alias) and tensor.dtype == self._alias.dtype):
                tensor.data = self._alias


class _TensorState:
    def __init__(self, tensor: torch.Tensor, is_wrapper: bool) -> None:
        self._content = None if is_wrapper or tensor.is_meta else _Content(tensor)
        self._version = None if tensor.is_inference() else tensor._version
        self._is_leaf, self._requires_grad = tensor.is_leaf, tensor.requires_grad
        self.gradient = tensor.grad if tensor.is_leaf else None

    def restore(self, tensor: torch.Tensor) -> None:
        if self._content:
            self._content.restore(tensor)
        if self._is_leaf:
            if not tensor.is_leaf:  # It was written with a value that requires gradients.
                (tensor if tensor._base is None else tensor._base).detach_()
            if tensor.is_leaf and tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
            if tensor.is_leaf and tensor.grad is not self.gradient:
                tensor.grad = self.gradient
        # Otherwise a backward that the user has yet to run would refuse it.
        if self._version is not None and tensor._version != self._version:
            torch._C._autograd._unsafe_set_version_counter((tensor,), (self._version,))


class Snapshot:
    """Of what a model and its inputs reach: tensors, and the containers and objects with any."""

    def __init__(self, model: Any, inputs: Any) -> None:
        self._tensors = WeakTensorKeyDictionary()
        reached = [*_reachable([model, inputs], into_objects=True)]
        modules = [each for each in reached if isinstance(each, torch.nn.Module)]
        # A lazy module keeps what its first call makes of it, as it cannot go back.
        lazy = {id(vars(each)) for each in modules if hasattr(each, "_initialize_hook")}
        self._attributes = {id(vars(each)) for each in modules}
        self._containers = [
            (each, dict(each) if isinstance(each, dict) else [*each])
            for each in reached
            if isinstance(each, dict | list | set) and id(each) not in lazy
        ]
        self.add(each for each in reached if isinstance(each, torch.Tensor))

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self._tensors and not torch.nn.parameter.is_lazy(tensor):
                parts = [each for each in weights.plain_parts(tensor) if each is not tensor]
                self._tensors[tensor] = state = _TensorState(tensor, is_wrapper=bool(parts))
                self.add(parts if state.gradient is None else [*parts, state.gradient])

    def cut_histories(self, inputs: Any) -> Any:
        """Until `restore`, tensors that autograd computed have stand-ins. Returns the new inputs.

        A write would add to the user's history, and a backward would free what that has saved.
        """
        stand_in = functools.partial(_stand_in, known={})
        with torch.enable_grad():
            for container, content in self._containers:
                entries = content.items() if isinstance(content, dict) else enumerate(content)
                for key, value in entries:
                    if _has_history(value) and not isinstance(container, set):
                        container[key] = stand_in(value)
            if pytree.tree_any(_has_history, inputs):
                return pytree.tree_map_only(_has_history, stand_in, inputs)
        return inputs

    def restore(self) -> None:
        # A module's numbers go back with its tensors: one may be the length of a cache.
        to_refill = [
            (container, content)
            for container, content in self._containers
            if id(container) in self._attributes or any(map(_holds_tensors, (container, content)))
        ]
        for container, content in to_refill:
            _refill(container, content)
        # Where tensors overlap, the one that was seen first has the oldest content.
        for tensor, state in reversed([*self._tensors.items()]):
            state.restore(tensor)
        weights.mark_written([*self._tensors])


class _Continuing(torch.autograd.Function):
    """Makes a tensor require gradients without being a leaf, so that it may be written."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, _leaf: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(_context: Any, _gradient: torch.Tensor) -> tuple[None, None]:
        return None, None


def _has_history(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_leaf


def _stand_in(tensor: torch.Tensor, known: dict[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """The same memory with a new history. Views of one tensor stay views of one."""
    base = tensor._base
    if base is not None and base.is_leaf:  # A view saves nothing, and this one may not be written.
        return tensor
    if tensor not in known:
        if base is not None and base.dtype == tensor.dtype:
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            known[tensor] = _stand_in(base, known).as_strided(*layout)
        else:
            known[tensor] = _Continuing.apply(tensor.data, torch.empty(0, requires_grad=True))
        vars(known[tensor]).update(vars(tensor))  # The marks of `mark_dynamic`.
        known[known[tensor]] = known[tensor]  # It may be met again, in its container.
    return known[tensor]
