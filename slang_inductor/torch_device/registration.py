"""Makes a graphics device torch's `slang` device. That is for good, and for the whole process."""

import threading
import warnings

import torch

from slang_inductor.errors import OptionError, TargetError
from slang_inductor.options import parse
from slang_inductor.runtime.devices import open_device, own_device
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.torch_device import installation

_UNNAMED = "privateuseone"
_registering = threading.Lock()


def device(target: str = "vulkan", *, vulkan_device: str | int | None = None) -> torch.device:
    """Returns `torch.device("slang", 0)`, whose tensors live on the best Vulkan device.

    `vulkan_device` picks another, by its number or a part of its name. A process has one.
    """
    if target != "vulkan":
        raise OptionError(f"A slang device runs on 'vulkan', not on {target!r}.")
    with _registering:
        if streamed.opened:
            own_device(
                None if vulkan_device is None else str(vulkan_device)
            ).planned.check_process()
        else:
            given = {} if vulkan_device is None else {"vulkan_device": vulkan_device}
            _register(parse(None, {"target": target, **given}, ())[0].vulkan_device)
    return torch.device(streamed.DEVICE_TYPE, 0)


def _register(choice: str | None) -> None:
    if (taken := torch._C._get_privateuse1_backend_name()) not in (_UNNAMED, streamed.DEVICE_TYPE):
        raise TargetError(
            f"Torch has room for one device from outside, and {taken!r} has taken it. Keep the "
            "tensors on the CPU and pass options={'target': 'vulkan'}."
        )
    planned = open_device("vulkan", None, choice)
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
