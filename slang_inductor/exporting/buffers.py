"""The buffers that a runner binds, and where each input, output and weight lies in them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from slang_inductor.dtypes import name_of
from slang_inductor.errors import UnsupportedError
from slang_inductor.exported import trees
from slang_inductor.exported.numbers import Number
from slang_inductor.exporting import weights
from slang_inductor.exporting.capture import Port, symbolic
from slang_inductor.exporting.formulas import Formulas
from slang_inductor.exporting.launches import AnyLaunch, KernelLaunch, Storage

WORKSPACE, STATUS = 0, 1


class BufferList:
    def __init__(self, launches: Sequence[AnyLaunch], formulas: Formulas) -> None:
        self._formulas = formulas
        self._used = {operand.storage for each in launches for operand in each.operands}
        self._written = {storage for each in launches for storage in each.written}
        self.listed: list[dict[str, Any]] = []
        self.places: dict[Storage, tuple[int, Number]] = {}
        for role in ("workspace", "status"):
            self._add({}, role=role, name=role, bytes=0)

    def _add(self, offsets: Mapping[Storage, int], **fields: Any) -> None:
        self.places |= {name: (len(self.listed), offset) for name, offset in offsets.items()}
        self.listed.append(fields)

    def grow(self, buffer: int, size: Number) -> None:
        before = self.listed[buffer]["bytes"]
        self.listed[buffer]["bytes"] = self._formulas.apply("max", before, size) if before else size

    def add_ports(
        self, role: Literal["input", "output"], ports: Sequence[Port]
    ) -> list[trees.Tree]:
        """Returns each as a leaf of the call."""
        leaves, integer, tensors = list[trees.Tree](), self._formulas.integer, 0
        for name, example in ports:
            if isinstance(example, torch.SymInt):
                leaves.append({"number": integer(symbolic(example))})
            elif torch.is_tensor(example):
                leaves.append({"buffer": len(self.listed)})
                storage, shape = Storage(role, tensors), [*map(symbolic, example.shape)]
                tensors += 1
                self._add(
                    {storage: 0},
                    role=role,
                    name=name,
                    bytes=integer(math.prod(shape) * example.itemsize),
                    dtype=name_of(example.dtype),
                    shape=[*map(integer, shape)],
                    written=storage in self._written,
                )
            else:
                leaves.append(trees.constant(name, example))
        return leaves

    def add_weights(self, given: Mapping[str, torch.Tensor], folder: Path) -> list[KernelLaunch]:
        """Writes their files. Returns the launches that reset those that are state."""
        named = ((Storage("weight", name), each) for name, each in given.items())
        tensors = {name: each for name, each in named if name in self._used}
        state = {name: each for name, each in tensors.items() if name in self._written}
        _refuse_shared(state, tensors)
        stored = {name: each for name, each in tensors.items() if name not in state}
        resets = []
        for name, each in state.items():
            initial = None if weights.is_zero(each) else name._replace(kind="initial")
            stored |= {initial: each} if initial else {}
            resets.append(weights.reset(name, initial, each.nbytes))
        for role, group in (("weights", stored), ("state", state)):
            for at, (offsets, size) in enumerate(weights.shards(group)):
                title = f"{role}-{at}" if at else role
                content = weights.write(folder, title, offsets, stored) if group is stored else {}
                self._add(offsets, role=role, name=title, bytes=size, **content)
        return resets


def _refuse_shared(
    state: Mapping[Storage, torch.Tensor], tensors: Mapping[Storage, torch.Tensor]
) -> None:
    """Each tensor gets a place of its own, so a write would not show through another."""
    ends = {name: (x.data_ptr(), x.data_ptr() + x.nbytes) for name, x in tensors.items()}
    for name in state:
        for other, (start, stop) in ends.items():
            if other != name and max(start, ends[name][0]) < min(stop, ends[name][1]):
                raise UnsupportedError(
                    f"The model writes {name.name}, which shares memory with {other.name}. Keep "
                    "one tensor, and take the other as a view of it in `forward`."
                )
