"""The options of one `torch.compile` call, checked once."""

import dataclasses
import difflib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from slang_inductor.errors import OptionError

TARGETS = ("auto", "cuda", "vulkan", "d3d12", "cpu")
GRAPHICS_APIS = ("vulkan", "d3d12")
"""The targets that take tensors of any device. Each has an option that chooses its own."""
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class _HasName(Protocol):
    @property
    def name(self) -> str: ...


_Named = TypeVar("_Named", bound=_HasName)


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    mode: str = "default"
    vulkan_device: str | None = None
    resident_weights: bool = False
    check_kernels: bool = False
    d3d12_device: str | None = None

    def choice(self, target: str) -> str | None:
        """Which of that target's devices to use."""
        return getattr(self, f"{target}_device", None)

    @property
    def place(self) -> str:
        """The target and its device as one string, for an op's argument."""
        choice = self.choice(self.target)
        return self.target if choice is None else f"{self.target}:{choice}"


def named_by(choice: str | None, devices: Sequence[_Named]) -> list[_Named]:
    """`choice` is a number, or a part of a name. None takes all."""
    if choice is not None and choice.isdecimal():
        return [each for at, each in enumerate(devices) if choice == str(at)]
    return [each for each in devices if (choice or "").lower() in each.name.lower()]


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
    }
    devices = [f"{api}_device" for api in GRAPHICS_APIS]
    chosen |= {name: os.environ.get(f"SLANG_INDUCTOR_{name.upper()}") or None for name in devices}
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
    chosen |= {name: str(chosen[name]) for name in devices if chosen[name] is not None}
    return Options(**chosen), for_inductor
