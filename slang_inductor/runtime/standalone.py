"""Launches a shader outside any graph. Its arguments are some tensors' addresses, then numbers."""

from collections.abc import Sequence
from typing import Any

import torch

from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import TargetError
from slang_inductor.options import GRAPHICS_APIS, Options
from slang_inductor.runtime.buffers import BoundShader, Buffer
from slang_inductor.runtime.device import Device
from slang_inductor.runtime.devices import open_device, own_device
from slang_inductor.runtime.direct.device import DirectDevice
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.single import SingleLaunch
from slang_inductor.runtime.streamed.device import DEVICE_TYPE


def device_for(place: str, tensors: torch.device) -> Device:
    """`place` is an `Options.place`."""
    target, _, choice = place.partition(":")
    if tensors.type == DEVICE_TYPE and target in ("auto", *GRAPHICS_APIS):
        chosen: dict[str, Any] = {f"{target}_device": choice} if choice else {}
        return own_device(Options(target, **chosen))
    if tensors.type not in ("cpu", "cuda") or target not in ("auto", *GRAPHICS_APIS, tensors.type):
        raise TargetError(
            f"The {target} target does not fit tensors on {tensors}. Move them, or load the module "
            "with another target."
        )
    return open_device(tensors.type if target == "auto" else target, tensors.index, choice or None)


def bind(
    device: Device, shader: Shader, grid: Sequence[int], block: Sequence[int], elements: int
) -> BoundShader:
    """`elements` is about how much work it is."""
    if isinstance(device, PlannedDevice):
        return SingleLaunch(device, shader, grid)
    assert isinstance(device, DirectDevice)
    [function] = device.load([shader])
    run, pack = device.bind_packed(function, grid, block, elements), shader.arguments.packing.pack

    def launch(buffers: Sequence[Buffer], numbers: Sequence[Any]) -> None:
        run(pack(*[each.tensor.data_ptr() for each in buffers], *numbers))

    return launch
