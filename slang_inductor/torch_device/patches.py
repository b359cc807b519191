"""The patches that a device in Python needs, where torch would ask a C++ hook that it lacks.

They come with `device()`, which makes it torch's accelerator.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from slang_inductor.errors import UnsupportedError
from slang_inductor.patching import Patch, instead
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


def _print_values(original: Original, tensor: torch.Tensor, indent: int) -> str:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return original(tensor.detach().cpu() if is_plain else tensor, indent)


def _on_this_thread(original: Original, *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.set_multithreading_enabled(False):
        return original(*args, **kwargs)


def _memory_statistics(device: int) -> dict[str, Any]:
    allocated = {"current": module.memory_allocated(), "peak": module.max_memory_allocated()}
    reserved = {"current": module.memory_reserved()}
    return {"allocated_bytes": {"all": allocated}, "reserved_bytes": {"all": reserved}}


def _refuse_memory_info(device: int) -> NoReturn:
    raise UnsupportedError(
        "The slang device cannot tell how much of its GPU's memory is free. "
        "torch.slang.memory_reserved() says how much it holds."
    )


def _swap_bytes(original: Original, storage: torch.UntypedStorage, itemsize: int) -> None:
    original(copy := storage.cpu(), itemsize)
    storage.copy_(copy)


class _Stream(torch.Stream):
    def synchronize(self) -> None:
        module.synchronize()

    def query(self) -> bool:
        module.synchronize()
        return True


def _current_stream(original: Original, index: int) -> torch.Stream:
    plain = original(index)
    return _Stream(
        stream_id=plain.stream_id, device_index=plain.device_index, device_type=plain.device_type
    )


_OF_THE_ACCELERATOR: dict[str, Original] = {
    "synchronizeDevice": module.synchronize,
    "isAllocatorInitialized": module.is_initialized,
    "emptyCache": module.empty_cache,
    "getDeviceStats": _memory_statistics,
    "getMemoryInfo": _refuse_memory_info,
    "setDeviceIndex": module.set_device,
    "resetPeakStats": module.reset_peak_memory_stats,
}
PATCHES = [
    Patch(
        "torch:UntypedStorage.__new__",
        _new_storage,
        "With no C++ allocator it would crash, and `torch.load` and `deepcopy` go through it.",
    ),
    Patch("torch:UntypedStorage.new", _on_ours(_empty_storage), "It would crash likewise."),
    Patch(
        "torch:UntypedStorage._byteswap",
        _on_ours(_swap_bytes),
        "It would take the device's address for one of the host's.",
    ),
    Patch(
        "torch._tensor_str:_tensor_str",
        _on_ours(_print_values),
        "Printing would run a dozen ops on the device, and read each element on its own.",
    ),
    Patch(
        "torch.nn.attention.flex_attention:_validate_device",
        _on_ours(instead(lambda *_: None)),
        "`flex_attention` refuses a device that it does not know.",
    ),
    Patch("torch._C:_accelerator_getStream", _current_stream, "Its `synchronize` would not wait."),
    *(
        Patch(
            f"{home}:_engine_run_backward",
            _on_this_thread,
            "Autograd has no thread for a device that was registered after its first backward.",
        )
        for home in ("torch.autograd", "torch.autograd.graph")
    ),
    *(
        Patch(
            f"torch._C:_accelerator_{name}",
            instead(ours),
            "`torch.accelerator` would do nothing, or fail an internal assertion.",
        )
        for name, ours in _OF_THE_ACCELERATOR.items()
    ),
]
