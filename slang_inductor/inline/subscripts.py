"""Finds the formula behind a list of positions."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class Irregular(Exception):
    """There is none, so each element needs a statement of its own."""


def subscript(positions: Tensor, counters: Sequence[str]) -> str:
    """In the loops' counters, of which there is one for each dimension.

    >>> subscript(torch.tensor([8, 8, 8, 10, 10, 10]), "i")
    '8 + 2 * (i / 3)'
    >>> subscript(torch.tensor([[3, 2, 3, 2], [7, 6, 7, 6]]), "ik")
    '3 + 4 * i - k % 2'
    """
    first = int(positions.flatten()[0])
    terms, rest = [(first, "")], positions - first
    for axis, counter in enumerate(counters):
        along = rest[tuple(slice(None if each == axis else 1) for each in range(rest.dim()))]
        terms += reversed([*_digits(along.flatten(), counter)])
        rest = rest - along
    if rest.any():
        raise Irregular
    text = ""
    for factor, digit in (term for term in terms if term[0]):
        if digit and abs(factor) > 1:
            digit = f"{abs(factor)} * {digit if digit.isalpha() else f'({digit})'}"
        text += f" {'+' if factor > 0 else '-'} {digit or factor}"
    return text.removeprefix(" + ") or "0"


def _digits(offsets: Tensor, counter: str) -> Iterator[tuple[int, str]]:
    """Reads the counter in mixed radix, from its last digit. Each has a stride."""
    unit = 1
    while (count := len(offsets)) > 1:
        stride = int(offsets[1])
        for radix in (each for each in range(count, 1, -1) if count % each == 0):
            runs = offsets.reshape(-1, radix)
            if (runs - runs[:, :1] == stride * torch.arange(radix, device="cpu")).all():
                break
        else:
            raise Irregular
        digit = counter if unit == 1 else f"{counter} / {unit}"
        yield stride, digit if radix == count else f"{digit} % {radix}"
        offsets, unit = offsets[::radix], unit * radix
