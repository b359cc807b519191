"""`si.load_exported`: a folder's model as a function of tensors."""

import importlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.errors import ProgramError
from slang_inductor.exported import calls, files, fitting, numbers, trees
from slang_inductor.exported.sequences import Recorded, Sequencer
from slang_inductor.options import parse
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.memory import Allocation
from slang_inductor.runtime.streamed import device as streamed

_REMEMBERED_SIZES = 64

_Tensors = dict[int, torch.Tensor]
"""By their buffers."""


class _Sized(NamedTuple):
    values: list[int]
    shapes: dict[int, tuple[int, ...]]
    run: Recorded


def load_exported(folder: str | os.PathLike[str]) -> "ExportedModel":
    """Opens a folder that `export` wrote. It traces nothing, and runs no code from the folder.

    The model runs on the slang device if there is one, and otherwise on the best Vulkan device.
    A folder with kernels for Direct3D alone takes the best adapter of that.
    """
    plan = files.read_plan(Path(folder))
    try:
        with ThreadPoolExecutor(1) as pool:  # Opening a GPU takes as long as checking the weights.
            contents = pool.submit(files.read_all, Path(folder), plan)
            return ExportedModel(_device(plan), plan, contents.result())
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ProgramError(f"{Path(folder, files.PLAN)} is not a valid plan: {error!r}") from error


def _device(plan: files.Plan) -> PlannedDevice:
    if streamed.opened:
        return streamed.opened[0].planned
    target = "d3d12" if {each["api"] for each in plan["families"]} == {"d3d12"} else "vulkan"
    api = importlib.import_module(f"slang_inductor.runtime.{target}.device")
    device: PlannedDevice = api.open_unprobed(parse(None, {"target": target}, ())[0].choice(target))
    return device


class ExportedModel:
    """Call it as the model was called, with tensors on the CPU or on the slang device."""

    def __init__(
        self, device: PlannedDevice, plan: files.Plan, contents: Mapping[str, np.ndarray]
    ) -> None:
        self._plan, self._buffers, self._device = plan, plan["buffers"], device
        self._stream, self._memory = streamed.stream_on(device)
        self._family = fitting.family_for(device, plan["families"])
        self._lasting = {
            at: self._filled(each, contents)
            for at, each in enumerate(self._buffers)
            if each["role"] in ("weights", "state")
        }
        binaries = {each["file"]: contents[each["file"]].tobytes() for each in plan["kernels"]}
        self._sequencer, self._sized = Sequencer(plan, binaries, device), dict[object, _Sized]()
        example = self._at(tuple(each["example"] for each in plan["sizes"]))
        self._reset = self._sequencer.record(self._family["reset"], example.values)
        self.reset()

    def __repr__(self) -> str:
        return f"<exported model, with {self._family['name']} kernels on {self._device.name}>"

    def reset(self) -> None:
        """Gives its state, such as a KV cache, the content that it was exported with."""
        self._launch(self._reset, {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        positional, named = self._plan["call"]["arguments"]["tuple"]
        given = [*trees.matched(positional, args, "args"), *trees.matched(named, kwargs, "kwargs")]
        sized = self._at(calls.sizes_in(self._plan, given))
        resident = (
            streamed.DEVICE if any(x.planned is self._device for x in streamed.opened) else None
        )
        calls.check(self._plan, given, sized.values, sized.shapes, resident)
        tensors = {leaf["buffer"]: each for leaf, each in given if "buffer" in leaf}
        is_on_the_cpu = all(each.is_cpu for each in tensors.values())
        outputs = (self._from_the_cpu if is_on_the_cpu else self._on_the_device)(tensors, sized)

        def result(leaf: trees.Tree) -> Any:
            return (
                outputs[leaf["buffer"]]
                if "buffer" in leaf
                else calls.plain_value(leaf, sized.values)
            )

        return trees.built(self._plan["call"]["results"], result)

    def _filled(self, buffer: Mapping[str, Any], contents: Mapping[str, np.ndarray]) -> Allocation:
        room, stream = self._memory.allocate(buffer["bytes"]), self._stream
        for start, offset, size in buffer.get("pieces", ()):
            piece = contents[buffer["file"]][start:][:size]
            if len(piece) != size or not 0 <= offset <= buffer["bytes"] - size:
                raise ValueError(f"a piece lies outside {buffer['name']}")
            stream.upload(piece.ctypes.data, room.block, room.part.start + offset, size)
        return room

    def _at(self, sizes: tuple[int, ...]) -> _Sized:
        if sized := self._sized.get(sizes):
            return sized
        values = calls.values_at(self._plan, sizes)
        shapes = {
            at: tuple(numbers.value(length, values) for length in each["shape"])
            for at, each in enumerate(self._buffers)
            if "shape" in each
        }
        if len(self._sized) >= _REMEMBERED_SIZES:
            self._sized.clear()
        run = self._sequencer.record(self._family["run"], values)
        return self._sized.setdefault(sizes, _Sized(values, shapes, run))

    def _launch(self, recorded: Recorded, addresses: dict[int, int]) -> None:
        addresses |= {at: each.address for at, each in self._lasting.items()}
        bases = [addresses.get(at, 0) for at in range(len(self._buffers))]
        self._stream.replay(recorded.commands, recorded.table.fill(bases, (), 0), recorded.work)

    def _rooms(self, sized: _Sized, *roles: str) -> dict[int, Allocation]:
        return {
            at: self._memory.allocate(numbers.value(each["bytes"], sized.values))
            for at, each in enumerate(self._buffers)
            if each["role"] in roles
        }

    def _outputs(self, sized: _Sized, device: torch.device | str) -> _Tensors:
        return {
            at: torch.empty(sized.shapes[at], dtype=calls.DTYPES[each["dtype"]], device=device)
            for at, each in enumerate(self._buffers)
            if each["role"] == "output"
        }

    def _on_the_device(self, tensors: _Tensors, sized: _Sized) -> _Tensors:
        def usable(x: torch.Tensor) -> torch.Tensor:
            is_plain = x.is_contiguous() and not (x.is_cpu or x.is_neg() or x.is_conj())
            if is_plain and x.data_ptr() % WIDEST_ACCESS == 0:
                return x
            return torch.empty(x.shape, dtype=x.dtype, device=streamed.DEVICE).copy_(x.detach())

        inputs = {at: usable(each) for at, each in tensors.items()}
        outputs, rooms = self._outputs(sized, streamed.DEVICE), self._rooms(sized, "workspace")
        addresses = {at: each.data_ptr() for at, each in (inputs | outputs).items()}
        self._launch(sized.run, addresses | {at: each.address for at, each in rooms.items()})
        self._write_back(inputs, tensors)
        return outputs

    def _from_the_cpu(self, tensors: _Tensors, sized: _Sized) -> _Tensors:
        stream, rooms = self._stream, self._rooms(sized, "workspace", "input", "output")
        inputs = {at: x.resolve_conj().resolve_neg().contiguous() for at, x in tensors.items()}
        for at, each in inputs.items():
            stream.upload(each.data_ptr(), rooms[at].block, rooms[at].part.start, each.nbytes)
        self._launch(sized.run, {at: each.address for at, each in rooms.items()})
        outputs = self._outputs(sized, "cpu")
        for at, each in (outputs | inputs).items():
            if self._buffers[at]["written"]:
                stream.download(each.data_ptr(), rooms[at].block, rooms[at].part.start, each.nbytes)
        self._write_back(inputs, tensors)
        stream.synchronize()  # It may have read nothing, and must still raise a failed check.
        return outputs

    def _write_back(self, inputs: _Tensors, tensors: _Tensors) -> None:
        for at, each in inputs.items():
            if self._buffers[at]["written"] and each is not tensors[at]:
                tensors[at].detach().copy_(each.detach())
            elif self._buffers[at]["written"] and not each.is_inference():
                torch.autograd.graph.increment_version(each)
