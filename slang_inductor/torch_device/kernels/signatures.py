"""What one lowering of an op depends on: its arguments, with sizes and odd strides left open."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class TensorForm(NamedTuple):
    """A size is 1, or `OPEN`. A stride is 0, 1, `OPEN`, or `(d,)`: one step past dimension d.

    >>> numbers = []
    >>> form = form_of(torch.empty(6, 9)[:, :4].t()[None], numbers)
    >>> form.sizes, form.strides, numbers
    ((1, 'open', 'open'), ((1,), 1, 'open'), [4, 6, 9])
    >>> form.layout(iter([40, 60, 90]))
    ([1, 40, 60], [40, 1, 90])
    """

    dtype: torch.dtype
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]

    def layout(self, numbers: Any) -> tuple[list[Any], list[Any]]:
        """Takes what was left open from the iterator."""
        sizes = [next(numbers) if size is OPEN else size for size in self.sizes]
        strides = [next(numbers) if stride is OPEN else stride for stride in self.strides]

        def resolved(stride: Any) -> Any:
            is_past = isinstance(stride, tuple)
            return sizes[stride[0]] * resolved(strides[stride[0]]) if is_past else stride

        return sizes, [*map(resolved, strides)]


OPEN = "open"


def form_of(tensor: Tensor, numbers: list[int]) -> TensorForm:
    """Adds what it leaves open to `numbers`."""
    shape, strides = tensor.shape, tensor.stride()
    numbers += [size for size in shape if size != 1]
    past = {n * step: (d,) for d, (n, step) in enumerate(zip(shape, strides, strict=True)) if n > 1}
    kinds: list[Any] = []
    for size, stride in zip(shape, strides, strict=True):
        if stride < 2:
            kinds.append(1 if size == 1 else stride)
        elif stride in past or size == 1:
            kinds.append(past.get(stride, 1))
        else:
            kinds.append(OPEN)
            numbers.append(stride)
    return TensorForm(tensor.dtype, tuple([1 if n == 1 else OPEN for n in shape]), tuple(kinds))


class OpSignature(NamedTuple):
    """Lists have become tuples, and tensors their forms."""

    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


def signature_of(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[OpSignature, list[int]]:
    numbers: list[int] = []

    def opened(value: Any) -> Any:
        if isinstance(value, Tensor):
            return form_of(value, numbers)
        return tuple(map(opened, value)) if isinstance(value, list | tuple) else value

    named = lambda: tuple((name, opened(each)) for name, each in kwargs.items())  # noqa: E731
    return OpSignature(opened(args), named()), numbers
