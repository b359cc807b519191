"""The patches that a device in Python needs, where torch would ask a C++ hook that it lacks.

They come with `device()`, and leave the tensors of other devices as they were.
"""

from collections.abc import Callable
from typing import Any

import torch

from slang_inductor.patching import Patch
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.torch_device import module
from slang_inductor.torch_device.ops.memory import check_index

Original = Callable[..., Any]


def _new_storage(original: Original, kind: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != streamed.DEVICE_TYPE:
        return original(kind, *args, **kwargs)
    check_index(torch.device(device))
    content = args[0] if args else 0
    if isinstance(content, int):
        return torch.empty(content, dtype=torch.uint8, device=device).untyped_storage()
    return torch.tensor(content, dtype=torch.uint8, device=device).untyped_storage()


def _on_ours(ours: Original) -> Original:
    def either(original: Original, subject: Any, *args: Any, **kwargs: Any) -> Any:
        if subject.device.type != streamed.DEVICE_TYPE:
            return original(subject, *args, **kwargs)
        return ours(original, subject, *args, **kwargs)

    return either


def _empty_storage(_: Original, storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return streamed.current().memory.storage(0)


def _through_the_cpu(original: Original, subject: Any, *args: Any) -> Any:
    return original(subject.cpu(), *args)


def _print_values(original: Original, tensor: torch.Tensor, indent: int) -> str:
    return original(
        tensor
        if type(tensor) is not torch.Tensor and not isinstance(tensor, torch.nn.Parameter)
        else tensor.detach().cpu(),
        indent,
    )


def _synchronize(_: Original, *args: Any) -> None:
    module.synchronize()


PATCHES = [
    Patch(
        "torch:UntypedStorage.__new__",
        _new_storage,
        "With no C++ allocator it would crash, and `torch.load` and `deepcopy` go through it.",
    ),
    Patch("torch:UntypedStorage.new", _on_ours(_empty_storage), "It would crash likewise."),
    Patch(
        "torch._tensor_str:_tensor_str",
        _on_ours(_print_values),
        "Printing would run a dozen ops on the device, and read each element on its own.",
    ),
    Patch(
        "torch._C:_accelerator_synchronizeDevice",
        _synchronize,
        "`torch.accelerator.synchronize()` would not wait.",
    ),
]
