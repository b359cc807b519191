"""Hands torch the device's module, hooks, kernels and patches."""

import os
from typing import Any

import torch
from torch._ops import OpOverload

from slang_inductor import patching
from slang_inductor.runtime.streamed.device import DEVICE_TYPE
from slang_inductor.torch_device import (
    attention,
    autocast,
    collectives,
    fallback,
    module,
    patches,
    recurrent,
)
from slang_inductor.torch_device.dispatch import Declined, OpKernel, unseen_by_dynamo
from slang_inductor.torch_device.ops import copies, draws, memory, optimizers, pointwise, traced

_KEY = "PrivateUse1"
# Where two tables have an op, the later one runs it.
_TABLES = traced, pointwise, draws, optimizers, copies, memory

# A registration lasts as long as its library.
_aten, _every_op = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    def is_available(self) -> bool:
        return True

    is_built = is_available

    def has_primary_context(self, device_index: int) -> bool:
        return True


class _Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        return torch._C._autograd.DeviceType.PrivateUse1


_hooks, _guard = _Hooks(), _Guard()


def _or_on_the_cpu(op: OpOverload, kernel: OpKernel) -> OpKernel:
    @unseen_by_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return kernel(*args, **kwargs)
        except Declined as declined:
            reason = str(declined)
        return fallback.run(op, args, kwargs, reason)

    return run


def install() -> None:
    patching.apply(patches.PATCHES)
    torch.utils.rename_privateuse1_backend(DEVICE_TYPE)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch._register_device_module(DEVICE_TYPE, module)
    torch._C._acc.register_python_privateuseone_hook(_hooks)
    torch._C._acc.register_python_privateuseone_device_guard(_guard)
    kernels = {op: kernel for table in _TABLES for op, kernel in table.KERNELS.items()}
    kernels.update(dict.fromkeys(fallback.REFUSING_OTHER_DEVICES, fallback.decline))
    for op, kernel in kernels.items():
        _aten.impl(op, _or_on_the_cpu(op, kernel), _KEY)
    _every_op.fallback(fallback.for_any_op, _KEY)
    # Every copy goes through the device's own staging memory, so pinning would gain nothing.
    _aten.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    collectives.install()
    # Without it, Hugging Face's Trainer moves the model to the CPU, and the batches here.
    os.environ.setdefault("ACCELERATE_TORCH_DEVICE", f"{DEVICE_TYPE}:0")
    # Transformers would look for its hub's kernels in `train()`, and refuse a device new to it.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    for key in (f"Autograd{_KEY}", _KEY):
        for op, kernel in {attention.OP: attention.attend, **recurrent.KERNELS}.items():
            _aten.impl(op, kernel, key)
    for op, kernel in autocast.KERNELS.items():
        _aten.impl(op, kernel, autocast.KEY)
    _every_op.fallback(torch.library.fallthrough_kernel, autocast.KEY)
    autocast.install_for_flex_attention()
