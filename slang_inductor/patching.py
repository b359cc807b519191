"""How a patch of torch is written down and applied."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from slang_inductor.errors import UnsupportedError


def always() -> bool:
    return True


class Patch(NamedTuple):
    target: str
    """A module, a colon, and the path to a function in it."""
    ours: Callable[..., Any]
    """Takes the original, and then its arguments."""
    why: str
    when: Callable[[], bool] = always


def instead(ours: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *args, **kwargs: ours(*args, **kwargs)


def locate(patch: Patch) -> tuple[Any, str]:
    """Returns the object that holds the target, and its name there."""
    module, _, path = patch.target.partition(":")
    *parents, name = path.split(".")
    try:
        owner = importlib.import_module(module)
        for part in parents:
            owner = owner[part] if isinstance(owner, dict) else getattr(owner, part)
        getattr(owner, name)
    except (AttributeError, ImportError, KeyError) as error:
        raise UnsupportedError(
            f"The slang backend does not know torch {torch.__version__}, which has no "
            f"{patch.target}. It needs that for this reason: {patch.why} Upgrade slang-inductor, "
            "or use an older torch."
        ) from error
    return owner, name


def _patched(original: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def either(*args: Any, **kwargs: Any) -> Any:
        return patch.ours(original, *args, **kwargs) if patch.when() else original(*args, **kwargs)

    return either


def apply(patches: Sequence[Patch]) -> None:
    """Changes nothing unless every target is there."""
    for patch, (owner, name) in zip(patches, [*map(locate, patches)], strict=True):
        setattr(owner, name, _patched(getattr(owner, name), patch))
