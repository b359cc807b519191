"""Matches a call's arguments with an overload, and makes a tensor of each leaf.

Dynamo traces this, so it keeps to plain control flow.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from slang_inductor.errors import ArgumentError
from slang_inductor.functions import arguments, clues, eager, generators, views
from slang_inductor.functions.adapters import Slot
from slang_inductor.functions.forms import Overload, Pairs
from slang_inductor.functions.generators import DiffPair, Position
from slang_inductor.functions.types import AnyOf, Parameter, Signature, dtype_of

OWN_KEYWORDS = RESULT, THREAD_COUNT, _INPLACE = "_result", "_thread_count", "_inplace"
_HALVES = (torch.float16, torch.bfloat16)


class Settings(NamedTuple):
    """What `.set`, `.constants` and `.map` have said."""

    target: str
    debug: bool
    variables: tuple[tuple[str, Any], ...] = ()
    constants: Pairs = ()
    maps: tuple[Any, ...] = ()
    named_maps: tuple[tuple[str, Any], ...] = ()


def _passes_outs(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the call has a place for each parameter, and not only for those that are read."""
    inputs = [each.name for each in signature.inputs]
    outs = [each.name for each in signature.parameters if each.direction == "out"]
    if len(args) + len(kwargs) > len(inputs):
        return bool(outs)
    return bool(outs) and any(name in outs or name in inputs[: len(args)] for name in kwargs)


class Binding:
    """`operands` and `gradients` go with the op's operands, and the `destinations` and
    `cotangents` with its results that are no views. Where the caller gave none, there is None.
    """

    def __init__(
        self,
        overload: Overload,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        settings: Settings,
        is_backward: bool,
    ) -> None:
        signature = overload.signature
        self.name = signature.name
        self.options = {"target": settings.target, "debug": settings.debug}
        result, count = kwargs.get(RESULT), kwargs.get(THREAD_COUNT)
        if result is torch.Tensor or (isinstance(result, str) and result == "tensor"):
            result = None  # SlangPy is told so what to allocate.
        if result is not None and signature.result is None:
            raise ArgumentError(f"{self.name} returns nothing, so it takes no {RESULT}.")
        is_inplace = bool(kwargs.get(_INPLACE))
        kwargs = {name: kwargs[name] for name in kwargs if name not in OWN_KEYWORDS}
        passes_outs = _passes_outs(signature, args, kwargs)
        listed = signature.parameters if passes_outs else signature.inputs
        given, omitted = arguments.bind(self.name, listed, signature.parameters, args, kwargs)
        maps = dict(zip([each.name for each in listed], settings.maps, strict=False))
        maps = {**maps, **dict(settings.named_maps)}
        for name in maps:
            if len(settings.maps) > len(listed) or (name not in given and name != RESULT):
                raise ArgumentError(f"{self.name}: .map names more than the call's arguments.")

        self.has_destinations = passes_outs or result is not None or is_backward or is_inplace
        # Programs rely on a plain call of a function to leave its `inout` arguments alone.
        returns_nothing = all(each.direction == "inout" for each in signature.outputs)
        is_method = signature.usage.wrapped == "method"
        self.writes_inouts = self.has_destinations or (is_method and returns_nothing)
        anys = [x for x in listed[: len(listed) - omitted] if isinstance(x.type, AnyOf)]
        chosen = [(each.name, self._struct(each, given[each.name])) for each in anys]
        variables = tuple([name for name, _ in settings.variables])
        is_counted = count is not None or len(signature.inputs) == omitted
        # Results alone can be broadcast afterwards, but not what is done to views.
        has_views = bool(overload.has_views or variables or chosen)
        is_counted |= (passes_outs or result is not None) and has_views
        self.form = overload.form(omitted, tuple(chosen), variables, settings.constants, is_counted)

        values, mappings, spans = self._leaves(given, maps, dict(settings.variables))
        ends = self._ends(values, spans, given, result)
        self.device = _device([*values, *ends], "cuda" if settings.target == "cuda" else "cpu")
        self._bind(values, mappings, ends, maps, count)

    def _struct(self, parameter: Parameter, value: Any) -> str:
        name = clues.struct_name(value)
        if not isinstance(name, str):
            raise ArgumentError(
                f"{self.name}: {parameter.name} is an {parameter.type.name}, so it must be an "
                "instance of one of the module's structs, or a dict that names one as its '_type'."
            )
        return name

    def _leaves(
        self, given: Mapping[str, Any], maps: Mapping[str, Any], variables: Mapping[str, Any]
    ) -> tuple[list[Any], list[Any], dict[str, tuple[int, int]]]:
        """Also returns the mapping of each, and where each argument's leaves start and end."""
        values: list[Any] = []
        mappings, spans = [], {}
        for each in self.form.inputs:
            if each.role == "thread":
                own = [None]
            else:
                value = variables[each.name] if each.role == "global" else given[each.name]
                own = arguments.spread(f"{self.name}: {each.name}", each.type, value)
            if each.role == "argument":
                spans[each.name] = (len(values), len(values) + len(own))
            values += [generators.adopted(value) for value in own]
            mappings += [maps.get(each.name) if each.role == "argument" else None] * len(own)
        return values, mappings, spans

    def _ends(
        self,
        values: Sequence[Any],
        spans: Mapping[str, tuple[int, int]],
        given: Mapping[str, Any],
        result: Any,
    ) -> list[Any]:
        """For each leaf of the results, where the caller wants it."""
        ends: list[Any] = []
        self.returned: list[bool] = []
        """For each output, whether the call gives it back."""
        self._owners: list[str] = []
        for at, (each, width) in enumerate(zip(self.form.outputs, self.form.widths, strict=True)):
            is_result = at == 0 and self.form.signature.result is not None
            name = RESULT if is_result else each.name
            value = result if is_result else given.get(name)
            if each.direction == "inout":
                own = [*values[spans[name][0] : spans[name][1]]]
                ends += own if self.writes_inouts else [None] * width
            elif value is None:
                ends += [None] * width
            else:
                own = arguments.spread(f"{self.name}: {name}", each.type, value)
                ends += [generators.adopted(leaf) for leaf in own]
            self._owners += [name] * width
            self.returned.append(is_result or not self.has_destinations or value is None)
        return ends

    def _bind(
        self,
        values: Sequence[Any],
        mappings: Sequence[Any],
        ends: Sequence[Any],
        maps: Mapping[str, Any],
        count: Any,
    ) -> None:
        adapter = self.form.adapter
        slots = [*adapter.operands, *adapter.results[: len(ends)]]
        mappings = [*mappings, *[maps.get(name) for name in self._owners]]
        pairs = [
            (x.primal, x.grad) if isinstance(x, DiffPair) else (x, None) for x in (*values, *ends)
        ]
        self.cost = sum(
            [_cost(slot, x) for slot, (x, _) in zip(slots, pairs[: len(values)], strict=False)]
        )
        """Of converting the tensors. Among overloads, the lowest wins."""
        tensors = [x for x, _ in pairs[: len(values)] if isinstance(x, torch.Tensor)]
        floats = {x.dtype for x in _leading(tensors) if x.dtype in (*_HALVES, torch.float32)}
        self.floats = floats.pop() if len(floats) == 1 else torch.float32
        """The dtype of results that are floats."""

        primals = [self._operand(at, pairs[at][0]) for at in range(len(values))]
        primals += [
            self._destination(slots[at], pairs[at][0]) for at in range(len(values), len(slots))
        ]
        grads = [self._gradient(slot, *pair) for slot, pair in zip(slots, pairs, strict=True)]
        if maps:
            rank = _mapped_rank(self.name, slots, primals, mappings)
            primals = [_mapped(*each, rank) for each in zip(slots, primals, mappings, strict=True)]
            grads = [_mapped(*each, rank) for each in zip(slots, grads, mappings, strict=True)]
        self.batch = self._batch(slots, primals, count)

        self.operands: list[torch.Tensor] = []
        for slot, each in zip(adapter.operands, primals, strict=False):
            if isinstance(each, Position):
                each = each.values(
                    f"{self.name}: {slot.label}", slot.numbers, self.batch, self.device
                )
            elif each is None:
                each = torch.zeros((), dtype=torch.int32, device=self.device).expand(self.batch)
            self.operands.append(each)
        eager.check_devices(adapter, adapter.operands, self.operands)
        self.gradients, self.cotangents = grads[: len(values)], grads[len(values) :]
        self.destinations = primals[len(values) :]

    def _operand(self, at: int, value: Any) -> Any:
        adapter, dtype = self.form.adapter, self.form.dtypes[at]
        slot = adapter.operands[at]
        if slot.leaf.parameter.role == "thread" or (
            isinstance(value, Position) and not slot.is_view
        ):
            return value
        where = f"{self.name}: {slot.label}"
        if not isinstance(value, torch.Tensor):
            if slot.is_view:
                raise ArgumentError(f"{where} must be a tensor, and is a {type(value).__name__}.")
            shape = slot.numbers.shape
            numbers = arguments.numbers(where, slot.numbers, value)
            if not shape:
                return torch.full((), numbers[0], dtype=dtype, device=self.device)
            return torch.tensor(numbers, dtype=dtype, device=self.device).view(shape)
        eager.check_layout(adapter, slot, value)
        if at in self.form.written:
            views.check_not_broadcast(where, value)
        elif value.dtype != dtype and _converts(value, dtype, slot):
            value = value.to(dtype)
        if value.dim() == 0 and value.device.type == "cpu" and at not in self.form.written:
            value = value.to(self.device)
        eager.check(adapter, slot, value)
        is_variable = slot.leaf.parameter.role == "global" and not slot.is_view
        if is_variable and value.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{where} is a variable of the module, and gets no gradient. Detach it, or declare "
                "it as a DiffTensor."
            )
        return value

    def _destination(self, slot: Slot, value: Any) -> torch.Tensor | None:
        if slot.leaf.parameter.direction == "inout" and not isinstance(value, torch.Tensor):
            return None
        where, kind = f"{self.name}: {slot.label}", slot.numbers
        if value is None:
            return None
        if not isinstance(value, torch.Tensor):
            raise ArgumentError(
                f"{where} is written, so it must be a tensor, and is a {type(value).__name__}."
            )
        eager.check_layout(self.form.adapter, slot, value)
        wanted = dtype_of(kind.scalar)
        if (
            value.is_floating_point() != kind.is_real
            or value.is_complex()
            or (value.dtype is torch.bool) != (wanted is torch.bool)
        ):
            raise ArgumentError(f"{where} is a {kind.name}, which {value.dtype} cannot hold.")
        eager.check_shape(self.form.adapter, slot, value)
        if value.device != self.device:
            raise ArgumentError(f"{where} is on {value.device}, and the call on {self.device}.")
        return value

    def _gradient(self, slot: Slot, primal: Any, gradient: Any) -> torch.Tensor | None:
        if gradient is None:
            return None
        where = f"{self.name}: {slot.label}"
        if not slot.leaf.differentiable:
            raise ArgumentError(f"{where} has no derivative, so it takes no diff_pair.")
        if gradient.shape != primal.shape or gradient.device != primal.device:
            raise ArgumentError(f"{where} has a gradient of another shape, or on another device.")
        if slot.is_view:
            views.check(self.form.adapter, Slot(slot.leaf, True), gradient)
        elif not gradient.is_floating_point():
            raise ArgumentError(f"{where} has a gradient of {gradient.dtype}.")
        return gradient

    def _batch(self, slots: Sequence[Slot], values: Sequence[Any], count: Any) -> tuple[Any, ...]:
        shapes = {}
        for slot, each in zip(slots, values, strict=True):
            if isinstance(each, Position):
                shapes[slot.label] = each.least_batch()
            elif each is not None and slot.own_rank is not None:
                shapes[slot.label] = tuple(each.shape[: each.dim() - slot.own_rank])
        batch = eager.broadcast(self.name, shapes)
        if count is None:
            return batch
        if batch:
            raise ArgumentError(
                f"{self.name}: the arguments' shape, {batch}, says how many calls there are. Leave "
                f"out {THREAD_COUNT}."
            )
        if isinstance(count, bool) or not isinstance(count, (int, torch.SymInt)) or count < 0:
            raise ArgumentError(f"{self.name}: {THREAD_COUNT} is a count, and not {count!r}.")
        return (count,)


def _leading(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """As in torch, a tensor with no dimensions gives way to the others."""
    return [each for each in tensors if each.dim()] or tensors


def _device(values: Sequence[Any], default: str) -> torch.device:
    primals = [each.primal if isinstance(each, DiffPair) else each for each in values]
    devices = [x.device for x in _leading([x for x in primals if isinstance(x, torch.Tensor)])]
    if not devices:
        return torch.empty(0, device=default).device
    return ([each for each in devices if each.type != "cpu"] or devices)[0]


def _converts(tensor: torch.Tensor, dtype: torch.dtype, slot: Slot) -> bool:
    if slot.is_view and views.takes_any_dtype(slot):
        return False
    if dtype.is_floating_point:
        is_number = tensor.dim() == 0 and tensor.is_floating_point() and not slot.is_view
        return (dtype is torch.float32 and tensor.dtype in _HALVES) or (
            is_number and dtype is torch.float64
        )
    is_integer = not (
        tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool
    )
    return is_integer and dtype is not torch.bool and not slot.is_view


def _cost(slot: Slot, value: Any) -> int:
    """Nothing for the declared dtype, and more for each byte that may be lost."""
    declared = views.view_type(slot).dtype if slot.is_view else dtype_of(slot.numbers.scalar)
    if not isinstance(value, torch.Tensor) or value.dtype is declared:
        return 0
    return 1 + max(value.dtype.itemsize + 1 - declared.itemsize, 0)


def _mapped_rank(
    name: str, slots: Sequence[Slot], values: Sequence[Any], mappings: Sequence[Any]
) -> int:
    ranks = [0]
    for slot, value, mapping in zip(slots, values, mappings, strict=True):
        is_batched = isinstance(value, torch.Tensor) and slot.own_rank is not None
        own = value.dim() - (slot.own_rank or 0) if is_batched else 0
        is_listed = isinstance(mapping, tuple) and all(
            isinstance(x, int) and x >= 0 for x in mapping
        )
        if mapping is not None and not (is_listed and len({*mapping}) == len(mapping)):
            raise ArgumentError(
                f"{name}: .map takes a tuple of distinct dimensions for each argument, and got "
                f'{mapping!r}. To choose a generic\'s types, write module["{name}<...>"].'
            )
        if mapping is not None and (len(mapping) != own and (own or isinstance(value, Position))):
            raise ArgumentError(
                f"{name}: {slot.label} has {own} leading dimensions, and is mapped to {mapping}."
            )
        ranks.append(own if mapping is None else max([-1, *mapping]) + 1)
    return max(ranks)


def _mapped(slot: Slot, value: Any, mapping: Any, rank: int) -> Any:
    """The nth leading dimension goes to the call's dimension `mapping[n]`."""
    if not mapping or not isinstance(value, torch.Tensor) or value.dim() == slot.own_rank:
        return value
    if slot.own_rank is None:
        return value
    others = [each for each in range(rank) if each not in mapping]
    return value[(None,) * len(others)].movedim([*range(rank)], [*others, *mapping])
