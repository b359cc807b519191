"""Introduces the slang device to Dynamo and Inductor, which treat it as a CPU that we schedule."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device
from torch._inductor.codegen import common
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.scheduler import Scheduler

from slang_inductor.errors import TargetError
from slang_inductor.lowering.inductor import hooks
from slang_inductor.lowering.inductor.scheduling import SlangScheduling


class _OnlyOurs(SlangScheduling):
    def __init__(self, scheduler: Scheduler | None) -> None:
        if not hooks.is_ours():
            raise TargetError('Inductor cannot compile for the slang device. Pass backend="slang".')
        super().__init__(scheduler)


class _Interface(DeviceInterface):
    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def current_device() -> int:
        return 0

    @staticmethod
    def is_bf16_supported(including_emulation: bool = False) -> bool:
        return True

    @classmethod
    def get_device_properties(cls, device: Any = None) -> Any:
        """Inductor asks before it would split a reduction, which we do not let it."""
        return SimpleNamespace(multi_processor_count=1)

    @staticmethod
    def get_compute_capability(device: Any = None) -> str:
        return ""

    @staticmethod
    def synchronize(device: Any = None) -> None:
        torch.get_device_module("slang").synchronize()


@functools.cache
def introduce(name: str) -> None:
    common.register_backend_for_device(name, _OnlyOurs, PythonWrapperCodegen)
    # Torch 2.11 loads those of its own devices only while none is registered.
    common.register_device_op_overrides(name, common.get_device_op_overrides("cpu"))
    register_interface_for_device(name, _Interface)
