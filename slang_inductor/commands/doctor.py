"""Shows versions, devices, and what to install for a missing target."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from slang_inductor.backend import check_torch_version
from slang_inductor.commands.check import report
from slang_inductor.errors import SlangError
from slang_inductor.runtime.d3d12 import adapters
from slang_inductor.runtime.device import Device
from slang_inductor.runtime.devices import open_device
from slang_inductor.toolchain import cache, slang, windows

_PACKAGES = ("slang-inductor", "torch", "slangpy", "vulkan", "cuda-bindings")


@dataclass(frozen=True)
class Availability:
    """A target for the tensors of one device. It works if `device` is set."""

    target: str
    tensors: str
    device: Device | None
    problem: str = ""

    def __str__(self) -> str:
        kind = self.tensors if self.tensors == "slang" else self.tensors.upper()
        return f"{self.target} ({kind} tensors)"


def examine(target: str, tensors: str) -> Availability:
    if tensors == "cuda" and not torch.cuda.is_available():
        cure = "an NVIDIA GPU and its driver" if torch.version.cuda else "a CUDA build of torch"
        return Availability(target, tensors, None, f"Torch finds no CUDA device. It needs {cure}.")
    index = torch.cuda.current_device() if tensors == "cuda" else None
    choice = os.environ.get(f"SLANG_INDUCTOR_{target.upper()}_DEVICE")
    try:
        check_torch_version()
        slang.library_path()
        return Availability(target, tensors, open_device(target, index, choice or None))
    except SlangError as error:
        return Availability(target, tensors, None, str(error))


def examine_all() -> Iterator[Availability]:
    for pair in (("cpu", "cpu"), ("vulkan", "cpu"), ("cuda", "cuda"), ("vulkan", "cuda")):
        yield examine(*pair)
    if windows.is_present():
        yield examine("d3d12", "cpu")


def _version(package: str) -> str:
    return next(
        (each.version for each in importlib.metadata.distributions(name=package)), "missing"
    )


def _list_adapters() -> None:
    """Even if none of them works. If they cannot be listed, the target's own line says why."""
    with contextlib.suppress(SlangError):
        listed = adapters.listed()
        print("\nThe option d3d12_device takes a number from here, or part of a name:")
        for number, adapter in enumerate(listed):
            lacking = f", which lacks {', '.join(adapter.missing)}" if adapter.missing else ""
            print(f"  {number}: {adapter}{lacking}")


def run(check: bool = False) -> bool:
    """Fails if no target works, or if one fails a check."""
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(", ".join(f"{package} {_version(package)}" for package in _PACKAGES))
    print(f"Cache: {cache.directory()}\n")
    findings, has_failed = list(examine_all()), False
    for finding in findings:
        if finding.device:
            notes = "; ".join([finding.device.name, *finding.device.workarounds])
            print(f"{finding}: ready, on {notes}", flush=True)
            has_failed |= check and not report(finding.device)
        else:
            print(f"{finding}: not available. {finding.problem}")
    if any(finding.device and finding.target == "vulkan" for finding in findings):
        from slang_inductor.runtime.vulkan.physical import listed

        print("\nThe option vulkan_device takes a number from here, or part of a name:")
        print(*(f"  {number}: {adapter}" for number, adapter in enumerate(listed())), sep="\n")
    if windows.is_present():
        _list_adapters()
    return has_failed or not any(finding.device for finding in findings)
