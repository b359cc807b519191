"""A `torch.compile` backend that runs fused Slang kernels on CUDA, Vulkan, Direct3D and the CPU.

What `__all__` lists is public. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from slang_inductor.errors import SlangError
from slang_inductor.stats import counters

if TYPE_CHECKING:
    from slang_inductor.autotuning import autotune
    from slang_inductor.exported.loading import load_exported
    from slang_inductor.exporting.export import export
    from slang_inductor.functions.generators import call_id, diff_pair, grid, thread_id
    from slang_inductor.functions.module import load, load_source
    from slang_inductor.inline.function import export_function
    from slang_inductor.report.collect import explain
    from slang_inductor.torch_device.registration import device

__all__ = ["SlangError", "autotune", "counters", "device", "explain", "load", "load_source"]
__all__ += ["call_id", "diff_pair", "grid", "thread_id"]
__all__ += ["export", "export_function", "load_exported"]

# These import torch, which takes seconds.
_HOMES = {
    "autotune": "autotuning",
    "device": "torch_device.registration",
    "explain": "report.collect",
    "export": "exporting.export",
    "export_function": "inline.function",
    "load_exported": "exported.loading",
    "load": "functions.module",
    "load_source": "functions.module",
} | dict.fromkeys(("call_id", "diff_pair", "grid", "thread_id"), "functions.generators")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
