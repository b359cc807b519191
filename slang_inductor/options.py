"""The options of one `torch.compile` call, checked once."""

import dataclasses
import difflib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from slang_inductor.errors import OptionError

TARGETS = ("auto", "cuda", "vulkan", "cpu")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    mode: str = "default"
    vulkan_device: str | None = None
    resident_weights: bool = False
    check_kernels: bool = False

    @property
    def place(self) -> str:
        """The target and its device as one string, for an op's argument."""
        chosen = self.target == "vulkan" and self.vulkan_device is not None
        return f"{self.target}:{self.vulkan_device}" if chosen else self.target


def _reject(what: str, given: object, allowed: Collection[str], cure: str) -> OptionError:
    close = difflib.get_close_matches(str(given), allowed, n=1)
    return OptionError(
        f"Unknown {what} {given!r}. {f'Did you mean {close[0]!r}? ' if close else ''}{cure}"
    )


def parse(
    mode: str | None, given: Mapping[str, Any], inductor_names: Collection[str]
) -> tuple[Options, dict[str, Any]]:
    """Returns our options, with their defaults from the environment, and those for Inductor."""
    own_names = [field.name for field in dataclasses.fields(Options)]
    chosen: dict[str, Any] = {
        "target": os.environ.get("SLANG_INDUCTOR_TARGET") or "auto",
        "mode": mode or "default",
        "vulkan_device": os.environ.get("SLANG_INDUCTOR_VULKAN_DEVICE") or None,
    }
    for_inductor = {}
    for spelling, value in given.items():
        name = str(spelling).replace("-", "_")
        if name in own_names:
            chosen[name] = value
        elif name in inductor_names:
            for_inductor[name] = value
        else:
            cure = f"The options are {', '.join(own_names)}, and torch._inductor.list_options()."
            raise _reject("option", spelling, [*own_names, *inductor_names], cure)

    for name, allowed in (("target", TARGETS), ("mode", MODES)):
        if chosen[name] not in allowed:
            source = " in SLANG_INDUCTOR_TARGET" if name == "target" and name not in given else ""
            raise _reject(name, chosen[name], allowed, f"Use one of {', '.join(allowed)}{source}.")
    for name in ("resident_weights", "check_kernels"):
        if not isinstance(chosen.get(name, False), bool):
            raise OptionError(f"{name} is True or False, not {chosen[name]!r}.")
    if chosen["vulkan_device"] is not None:
        chosen["vulkan_device"] = str(chosen["vulkan_device"])
    return Options(**chosen), for_inductor
