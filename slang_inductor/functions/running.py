"""Runs a bound call, and writes what it gives into the caller's tensors.

Where autograd must follow, a pure op makes new tensors and torch copies them. Otherwise the kernel
writes in place. Dynamo traces this, so it keeps to plain control flow.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from slang_inductor.errors import ArgumentError
from slang_inductor.functions import arguments, eager, in_place, sharing, views
from slang_inductor.functions.adapters import Slot
from slang_inductor.functions.binding import Binding
from slang_inductor.functions.forms import Form
from slang_inductor.runtime.buffers import span


def rebuilt(
    form: Form, tensors: Sequence[torch.Tensor], floats: torch.dtype, kept: Sequence[Any] = ()
) -> list[Any]:
    """A value for each output. `kept` are the caller's own tensors, or None."""
    dtypes, flat = {"half": torch.float16, "float": floats}, []
    for at, scalar in enumerate(form.scalars):
        tensor, dtype = tensors[at], dtypes.get(scalar, tensors[at].dtype)
        if kept and kept[at] is not None:
            flat.append(kept[at])
        else:
            flat.append(tensor if dtype == tensor.dtype else tensor.to(dtype))
    remaining = iter(flat)
    return [arguments.rebuild(each.type, remaining, form.classes) for each in form.outputs]


def packed(results: Sequence[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None


def forward(call: Binding) -> Any:
    form = call.form
    ends = [_checked_end(call, at) for at in range(len(call.destinations))]
    targets = [*ends, *[call.operands[at] for at in form.written]]
    pairs = zip(call.gradients, form.adapter.operands, strict=True)
    is_paired = any(gradient is not None and slot.is_view for gradient, slot in pairs)
    if form.is_pure and not is_paired and all(each is None for each in targets):
        results = form.op(*call.operands, **call.options)
    elif _is_recorded(call, targets, is_paired):
        results = _recorded(call, targets)
    else:
        results = _unrecorded(call, is_paired)
        for end, result in zip(ends, results, strict=True):
            if end is not None:
                end.detach().copy_(result)
    values = rebuilt(form, results, call.floats, ends)
    return packed([each for each, wanted in zip(values, call.returned, strict=True) if wanted])


def _recorded(call: Binding, targets: Sequence[Any]) -> Sequence[torch.Tensor]:
    _check_apart(call)
    # SlangPy's programs ask for an output's gradient before it has any history.
    for target in targets:
        if target is not None and _is_tracked(target) and target.is_leaf:
            target.requires_grad_(False)
    # The backward needs what the targets hold now.
    operands = [x.clone() if _is_among(x, targets) else x for x in call.operands]
    results = call.form.op(*operands, **call.options)
    for target, result in zip(targets, results, strict=True):
        if target is not None:
            target[...].copy_(result)  # A new view sees what the last write did to its base.
    return results


def _unrecorded(call: Binding, is_paired: bool) -> Sequence[torch.Tensor]:
    form, slots = call.form, call.form.adapter.operands
    if form.is_pure and not is_paired:
        return form.op(*[each.detach() for each in call.operands], **call.options)
    ins = [x for x, slot in zip(call.operands, slots, strict=True) if not slot.is_view]
    whole: list[Any] = [x for x, slot in zip(call.operands, slots, strict=True) if slot.is_view]
    whole += _view_gradients(call) if is_paired else []
    adapter = form.paired if is_paired else form.adapter
    return in_place.call(adapter, ins, whole, call.batch, call.device, call.options)


def _is_tracked(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _is_among(tensor: torch.Tensor, others: Sequence[Any]) -> bool:
    return any(tensor is each for each in others)


def _checked_end(call: Binding, at: int) -> torch.Tensor | None:
    slot, end = call.form.adapter.results[at], call.destinations[at]
    where, shape = f"{call.name}: {slot.label}", (*call.batch, *slot.numbers.shape)
    if end is None or tuple(end.shape) != shape:
        # A method's struct that is broadcast comes back as a result.
        if slot.leaf.parameter.direction == "inout" and not call.has_destinations:
            return None
        if end is None and slot.leaf.parameter.direction == "out":
            return None
        raise ArgumentError(
            f"{where} is written by each call, so it must be a tensor of shape {shape}."
        )
    views.check_not_broadcast(where, end)
    return end


def _is_recorded(call: Binding, targets: Sequence[Any], is_paired: bool) -> bool:
    """Whether autograd follows the call. It does not follow a step of an optimizer."""
    form = call.form
    pairs = zip(form.adapter.results, targets, strict=True)
    tracked = [(slot, each) for slot, each in pairs if each is not None and _is_tracked(each)]
    is_step = not form.signature.differentiable and any(each.is_leaf for _, each in tracked)
    has_history = (
        forward_ad._current_level >= 0
        or any(_is_tracked(each) and not _is_among(each, targets) for each in call.operands)
        or any(not each.is_leaf for _, each in tracked)
    )
    is_recorded = has_history and form.has_slopes and not (is_step or is_paired)
    for slot, each in tracked:
        where = f"{call.name} writes to {slot.label}"
        if not each.is_leaf and not (is_recorded and slot.leaf.differentiable):
            raise ArgumentError(
                f"{where}, which autograd has computed, and that write has no derivative. Detach "
                "it, or use a DiffTensor in a [Differentiable] function."
            )
        is_read = (
            slot.leaf.parameter.direction == "inout" or slot.label in form.signature.usage.rewritten
        )
        is_fixed = is_read or isinstance(each, torch.nn.Parameter) or torch.compiler.is_compiling()
        if each.is_leaf and is_recorded and is_fixed:
            raise ArgumentError(
                f"{where}, a leaf that requires a gradient. Pass a .clone() of it, or call under "
                "torch.no_grad()."
            )
    return is_recorded


def _check_apart(call: Binding) -> None:
    """The pure op writes to copies, so a write would not show through another view."""
    slots = call.form.adapter.operands
    for at in call.form.written:
        for other, slot in enumerate(slots):
            if other != at and slot.is_view and _overlap(call.operands[at], call.operands[other]):
                raise ArgumentError(
                    f"{call.name} writes to {slots[at].label}, which shares memory with "
                    f"{slot.label}. Autograd cannot follow that. Pass a .clone() of one."
                )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Interleaved tensors count as apart, unless they start at the same element."""
    if first is second or torch.compiler.is_compiling():
        return first is second
    if torch._C._are_functorch_transforms_active() or is_fake(first) or is_fake(second):
        return False
    low, high = sorted([first, second], key=torch.Tensor.data_ptr)
    gap = high.data_ptr() - low.data_ptr()
    return high.numel() > 0 and gap < span(low) and (not gap or low.is_contiguous())


def _view_gradients(call: Binding) -> list[torch.Tensor | None]:
    """A store's derivative zeroes the gradient that it takes, so that one is a copy."""
    form, found = call.form, []
    for at, slot in enumerate(form.adapter.operands):
        gradient = call.gradients[at]
        if slot.is_view and slot.leaf.differentiable:
            is_taken = at in form.written and slot.label not in form.signature.usage.rewritten
            found.append(gradient.clone() if is_taken and gradient is not None else gradient)
    return found


def backward(call: Binding) -> None:
    """Adds to the gradient of each pair that is read, or replaces it if that is written too."""
    form, reverse = call.form, call.form.reverse()
    slots, operands = form.adapter.operands, [each.detach() for each in call.operands]
    cotangents = []
    for at, slot in enumerate(form.adapter.results):
        if not slot.leaf.differentiable:
            continue
        if slot.is_view:
            own = form.written[at - len(form.scalars)]
            given, shape = call.gradients[own], operands[own].shape
        else:
            given, shape = call.cotangents[at], torch.Size((*call.batch, *slot.numbers.shape))
        if given is None:
            raise ArgumentError(
                f"{call.name}.bwds needs the gradient of {slot.label}. Pass it in a diff_pair"
                f"{', as _result' if at == 0 and form.signature.result else ''}."
            )
        cotangents.append(
            given.detach().to(eager.derivative_dtype(Slot(slot.leaf, True))).expand(shape)
        )

    wanted = [call.gradients[at] is not None for at in reverse.sources]
    if reverse.is_pure:
        needs = sharing.needs_of(reverse.adapter, operands, reverse.sources, wanted)
        found = [
            *zip(
                reverse.sources,
                reverse.op(*operands, *cotangents, **call.options, **needs),
                strict=True,
            )
        ]
    else:  # The user's own derivative gets the user's own tensors.
        ins = [
            x
            for x, s in zip([*operands, *cotangents], reverse.adapter.operands, strict=True)
            if not s.is_view
        ]
        whole: list[Any] = [
            operands[at].clone() if at in form.written else operands[at]
            for at, slot in enumerate(slots)
            if slot.is_view
        ]
        gradients = _view_gradients(call)
        whole += [gradients[at] for at in reverse.gradient_order]
        results = in_place.call(reverse.adapter, ins, whole, call.batch, call.device, call.options)
        found = [
            *zip([at for at in reverse.sources if not slots[at].is_view], results, strict=True)
        ]

    for at, result in found:
        gradient, slot = call.gradients[at], slots[at]
        is_replaced = (
            slot.leaf.parameter.direction == "inout" or slot.label in form.signature.usage.rewritten
        )
        if gradient is not None and is_replaced:
            gradient.detach().copy_(result.sum_to_size(gradient.shape))
        elif gradient is not None and at not in form.written:
            gradient.detach().add_(result.sum_to_size(gradient.shape))
