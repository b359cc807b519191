"""What each tensor of a running model stands for. Views share a storage, so they need no more."""

from collections.abc import Mapping

import torch
from torch import Tensor

from slang_inductor.inline.provenance import Onlooker, Provenance
from slang_inductor.inline.quantities import (
    Assembled,
    Elements,
    Fixed,
    assembled,
    kind_of,
    positions_of,
)

_UNKNOWN = -1


def _seen_as(storage: Tensor, tensor: Tensor) -> Tensor:
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _place(tensor: Tensor) -> tuple[torch.UntypedStorage, torch.dtype]:
    return tensor.untyped_storage(), tensor.dtype


def _length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


class SymbolicMemory:
    def __init__(self, state: Mapping[str, Tensor], onlooker: Onlooker) -> None:
        self._onlooker = onlooker
        self._keys = {id(tensor): key for key, tensor in reversed([*state.items()])}
        self._contents: dict[tuple[torch.UntypedStorage, torch.dtype], Elements] = {}
        self._own: set[torch.UntypedStorage] = set()

    def is_own(self, tensor: Tensor) -> bool:
        """Whether it was made during the call."""
        return tensor.untyped_storage() in self._own

    def varies(self, tensor: Tensor) -> bool:
        return tensor.numel() > 0 and not isinstance(self.read(tensor).of, Fixed)

    def define(self, tensor: Tensor, value: Elements) -> None:
        self._own.add(tensor.untyped_storage())
        self._fill(tensor, value)

    def _fill(self, tensor: Tensor, value: Elements) -> None:
        positions = torch.full([_length(tensor)], _UNKNOWN, device="cpu")
        places = _seen_as(positions_of(len(positions)), tensor)
        positions[places] = value.positions.reshape(tensor.shape)
        self._contents[_place(tensor)] = Elements(value.of, positions)

    def read(self, tensor: Tensor) -> Elements:
        contents = self._contents.get(_place(tensor))
        if contents is None or _UNKNOWN in _seen_as(contents.positions, tensor):
            contents = self._adopt(tensor)
        return _narrowed(contents.moved(lambda storage: _seen_as(storage, tensor)))

    def _adopt(self, tensor: Tensor) -> Elements:
        """A tensor that the model had before the call."""
        key = self._keys.get(id(tensor))
        is_state = key is not None or tensor.requires_grad
        key = key or self._onlooker.name_of(tensor)
        sources = frozenset([key or "a parameter"] if is_state else [])
        self._fill(
            tensor, Fixed.of(tensor, self._onlooker.provenance(), "table", sources, key).whole(-1)
        )
        return self._contents[_place(tensor)]

    def write(self, tensor: Tensor, value: Elements, provenance: Provenance) -> None:
        """The rest of its storage stays as it is."""
        old, length = self._contents[_place(tensor)], _length(tensor)
        places = _seen_as(positions_of(length), tensor)
        stays = old.positions != _UNKNOWN
        stays[places] = False
        pieces = [(positions_of(length), old)]
        if isinstance(old.of, Assembled) and old.is_whole:
            pieces = [*zip(old.of.places, old.of.operands, strict=True)]
        pieces = [(at[stays[at]], Elements(x.of, x.positions[stays[at]])) for at, x in pieces]
        new = assembled([*pieces, (places, value)], length, kind_of(tensor.dtype), provenance)
        self._contents[_place(tensor)] = new


def _narrowed(elements: Elements) -> Elements:
    """What lies within one piece of an assembly is read from that piece."""
    if isinstance(whole := elements.of, Assembled):
        for places, piece in zip(whole.places, whole.operands, strict=True):
            sources = torch.full([whole.size], _UNKNOWN, device="cpu")
            sources[places] = piece.positions
            if _UNKNOWN not in (found := sources[elements.positions]):
                return _narrowed(Elements(piece.of, found))
    return elements
