"""Makes a graphics device torch's `slang` device. That is for good, and for the whole process."""

import threading
import warnings
from typing import Any

import torch

from slang_inductor.errors import OptionError, TargetError
from slang_inductor.options import GRAPHICS_APIS, Options, parse
from slang_inductor.runtime.devices import open_device, own_device
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.torch_device import installation

_UNNAMED = "privateuseone"
_registering = threading.Lock()


def device(
    target: str | None = None,
    *,
    vulkan_device: str | int | None = None,
    d3d12_device: str | int | None = None,
) -> torch.device:
    """Returns `torch.device("slang", 0)`, whose tensors live on the best device of that API.

    `target` is "vulkan" or "d3d12". The default is the one that is open, or else Vulkan. The other
    arguments pick a device, by its number or a part of its name. A process has one.
    """
    if target is not None and target not in GRAPHICS_APIS:
        raise OptionError(f"A slang device runs on 'vulkan' or 'd3d12', not on {target!r}.")
    choices = {"vulkan_device": vulkan_device, "d3d12_device": d3d12_device}
    given: dict[str, Any] = {name: str(each) for name, each in choices.items() if each is not None}
    with _registering:
        if streamed.opened:
            own_device(Options(target or "auto", **given)).planned.check_process()
        else:
            _register(parse(None, {"target": target or "vulkan", **given}, ())[0])
    return torch.device(streamed.DEVICE_TYPE, 0)


def _register(options: Options) -> None:
    if (taken := torch._C._get_privateuse1_backend_name()) not in (_UNNAMED, streamed.DEVICE_TYPE):
        raise TargetError(
            f"Torch has room for one device from outside, and {taken!r} has taken it. Keep the "
            f"tensors on the CPU and pass options={{'target': {options.target!r}}}."
        )
    planned = open_device(options.target, None, options.choice(options.target))
    assert isinstance(planned, PlannedDevice)
    if torch.cuda.is_available():
        warnings.warn(
            "slang_inductor.device() becomes torch's accelerator, and torch can then run no "
            "backward on CUDA tensors in this process.",
            stacklevel=3,
        )
    opened = streamed.StreamedDevice(planned)
    installation.install()
    streamed.opened.append(opened)
