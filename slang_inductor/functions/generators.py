"""Arguments that are more than a tensor: each call's own position, and a value with its gradient.

Dynamo traces this, so it keeps to plain control flow.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from slang_inductor.errors import ArgumentError
from slang_inductor.functions.types import Numbers

_UNKNOWN = -1


class Position:
    """`shape` is None where it is the call's, and `is_flat` counts the calls in one row."""

    def __init__(
        self,
        shape: tuple[int, ...] | None,
        offset: Sequence[int] = (),
        stride: Sequence[int] = (),
        is_flat: bool = False,
    ) -> None:
        self.shape, self.offset, self.stride, self.is_flat = shape, offset, stride, is_flat

    def least_batch(self) -> tuple[int, ...]:
        return tuple([1 if each == _UNKNOWN else each for each in self.shape or ()])

    def values(self, where: str, kind: Numbers, batch: Sequence[int], device: Any) -> torch.Tensor:
        """A vector's x runs along the last dimension, and an array's first item along the first."""
        width, is_vector = math.prod(kind.shape), kind.name.startswith("vector<")
        if self.is_flat:
            rank, along = 1, [_steps(math.prod(batch), 0, 1, kind, device).view(batch)]
        else:
            rank = len(self.shape) if self.shape is not None else min(width, len(batch))
            sizes = [*batch][len(batch) - rank :]
            for at, size in enumerate(self.shape or ()):
                sizes[at] = sizes[at] if size == _UNKNOWN else size
            starts, steps = self.offset or [0] * rank, self.stride or [1] * rank
            along = [
                _steps(size, starts[at], steps[at], kind, device).view(size, *[1] * (rank - 1 - at))
                for at, size in enumerate(sizes)
            ]
        is_padded = is_vector and (self.is_flat or (self.shape is None and width == rank + 1))
        if (
            len(kind.shape) > 1
            or kind.scalar == "bool"
            or not rank
            or (width != rank and not is_padded)
        ):
            raise ArgumentError(
                f"{where} is a {kind.name}, and the position that it gets has {rank} dimensions. "
                "Pass a grid with one for each component, or a _result of that shape."
            )
        if not kind.shape:
            return along[0]
        along = [*along[::-1], *[along[0].new_zeros(())] * (width - rank)] if is_vector else along
        return torch.stack(torch.broadcast_tensors(*along), -1)


def _steps(count: int, start: int, step: int, kind: Numbers, device: Any) -> torch.Tensor:
    plain = torch.arange(count, dtype=kind.dtype, device=device)
    return plain if start == 0 and step == 1 else plain * step + start


class DiffPair:
    def __init__(self, primal: torch.Tensor, grad: torch.Tensor | None) -> None:
        self.primal, self.grad = primal, grad


def grid(
    shape: int | Sequence[int],
    offset: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> Position:
    """An argument that makes a call at each point of a grid, and is `offset + stride * point`.

    A size of -1 is the other arguments'. A number in place of the shape is a count of such sizes.
    """
    sizes = (_UNKNOWN,) * shape if isinstance(shape, int) else shape
    for name, each in (("shape", sizes), ("offset", offset), ("stride", stride)):
        is_listed = isinstance(each, (tuple, list)) and len(each) == len(sizes)
        if each is not None and not (is_listed and all(_is_whole(x) for x in each)):
            raise ArgumentError(f"A grid's {name} has a whole number for each of its dimensions.")
    if any(each < _UNKNOWN for each in sizes):
        raise ArgumentError(f"A grid's sizes cannot be negative, and its shape is {sizes}.")
    return Position(tuple(sizes), offset or (), stride or ())


def _is_whole(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt))


def call_id(dims: int | Sequence[int] = _UNKNOWN) -> Position:
    """An argument that is each call's position in the shape of the other arguments."""
    return Position(None) if dims == _UNKNOWN else grid(dims)


def thread_id(dims: int = _UNKNOWN) -> Position:
    """An argument that is each call's number. A vector has it in x, whatever its `dims`."""
    return Position(None, is_flat=True)


def diff_pair(primal: torch.Tensor, grad: torch.Tensor | None) -> DiffPair:
    """A tensor with its gradient, for `.bwds` and for functions that call `bwd_diff` themselves."""
    if not isinstance(primal, torch.Tensor) or not isinstance(grad, (torch.Tensor, type(None))):
        raise ArgumentError("diff_pair takes a tensor, and then its gradient or None.")
    return DiffPair(primal, grad)


def adopted(value: Any) -> Any:
    """Ours, for one of SlangPy's own positions, pairs and vectors, which Dynamo cannot trace."""
    if torch.compiler.is_compiling() or isinstance(value, torch.Tensor):
        return value
    kind = type(value).__name__ if type(value).__module__.startswith("slangpy") else ""
    if kind == "GridArg":
        return grid(*[each.as_tuple() for each in (value.shape, value.offset, value.stride)])
    if kind in ("CallIdArg", "ThreadIdArg"):
        return call_id(value.dims) if kind == "CallIdArg" else thread_id()
    if kind == "NativeTorchTensorDiffPair":
        return diff_pair(value.primal, value.grad)
    if kind and kind[-1].isdigit():
        return (
            value.to_numpy().tolist()
            if kind[-2] == "x"
            else [value[at] for at in range(int(kind[-1]))]
        )
    return value
