"""What all splits share: several kernels that pass partial results through scratch buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slang_inductor.ir import Builder, DType, Index, Kernel, Load, Reduce, Scope, Store


@dataclass(frozen=True)
class Scratch:
    name: str
    dtype: DType
    size: Index


class Piece(NamedTuple):
    kernel: Kernel
    is_helper: bool = False
    """A helper is small, and gets a schedule of its own. The others follow the one that split."""


@dataclass
class Split:
    """The pieces run in order."""

    pieces: list[Piece] = field(default_factory=list)
    scratch: list[Scratch] = field(default_factory=list)

    def allocate(self, dtypes: Sequence[DType], size: Index) -> list[Scratch]:
        """One buffer for each field of a state."""
        first = len(self.scratch)
        self.scratch += [
            Scratch(f"scratch{first + n}", each, size) for n, each in enumerate(dtypes)
        ]
        return self.scratch[first:]

    def reduce_in_parts(
        self,
        total: Reduce,
        size: Index,
        partial: tuple[Builder, Sequence[int], Index, Scope],
        merging: tuple[Builder, Index],
    ) -> tuple[int, ...]:
        """Has one kernel store each part's state, and another merge them. Returns its fields.

        `partial` is the first kernel, the state's fields in it, and where and how often it stores
        them. `merging` is the second, and where it finds them.
        """
        (writer, fields, stored_at, scope), (reader, loaded_at) = partial, merging
        buffers = self.allocate(total.dtypes, size)
        store(writer, buffers, stored_at, fields, scope)
        return reader.fields(Reduce(total.dtypes, total.kind, load(reader, buffers, loaded_at)))


def load(
    new: Builder, buffers: Sequence[Scratch], index: Index, mask: int | None = None
) -> tuple[int, ...]:
    return tuple(new.add(Load(buffer.dtype, buffer.name, index, mask)) for buffer in buffers)


def store(
    new: Builder,
    buffers: Sequence[Scratch],
    index: Index,
    values: Sequence[int],
    scope: Scope = Scope.ROW,
    mask: int | None = None,
) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        new.effects.append(Store(buffer.dtype, buffer.name, index, value, mask, scope))
