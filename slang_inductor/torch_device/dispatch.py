"""Gives torch's dispatcher our Python kernels."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._ops import OpOverload

_Function = TypeVar("_Function", bound=Callable[..., Any])

OpKernel = Callable[..., Any]
"""Takes an op's arguments. It raises `Declined` to leave them to the next way of running the op."""


class Declined(Exception):
    """Its text says why, to the user whose op then runs on the CPU."""


def unseen_by_dynamo(function: _Function) -> _Function:
    """After a graph break, Dynamo would compile any Python that an eager op calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def overloads(*names: str) -> Iterator[OpOverload]:
    """Those that reach a device. Autograd takes a composite op apart before that."""
    for name in names:
        for op in every_overload(name):
            if not has_kernel(op, "CompositeImplicitAutograd"):
                yield op


def every_overload(name: str) -> list[OpOverload]:
    """A name that this torch lacks has none. TorchScript's builtins are left out."""
    packet = getattr(torch.ops.aten, name, None)
    found = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())]


def result_names(op: OpOverload) -> list[str]:
    """Of the arguments that take results, such as `out`."""
    return [each.name for each in op._schema.arguments if each.is_out]


def is_in_place(op: OpOverload) -> bool:
    first = op._schema.arguments[0]
    return first.is_write and not first.is_out
