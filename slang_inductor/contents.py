"""Takes a user's value apart, through containers, dataclasses and any other object."""

import enum
import numbers
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

_PLAIN = (numbers.Number, str, bytes, type(None), type, enum.Enum, torch.dtype, torch.device)


@dataclass(frozen=True)
class Opaque:
    """An object that does not show what it holds, such as a generator or a closure."""

    value: Any


def parts(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each tensor, plain value and `Opaque` in it, with a path such as `.layers[0]['keys']`."""
    seen: dict[int, Any] = {}  # Holding the objects keeps their ids from being used again.
    pending = [(path, value)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, torch.Tensor):
            yield path, value
        elif _is_numpy_numbers(value):
            yield path, torch.as_tensor(value.copy())
        elif _is_plain(value):
            yield path, value
        elif id(value) not in seen:
            if not isinstance(value, tuple):  # Equal tuples may or may not be one object.
                seen[id(value)] = value
            if (members := _members(value)) is None:
                yield path, Opaque(value)
            else:
                pending += reversed([(path + step, member) for step, member in members])


def tensors(value: Any, path: str = "") -> dict[str, torch.Tensor]:
    return {at: part for at, part in parts(value, path) if isinstance(part, torch.Tensor)}


def _is_numpy_numbers(value: Any) -> bool:
    dtype = getattr(value, "dtype", None) if type(value).__module__ == "numpy" else None
    return getattr(dtype, "kind", None) in ("b", "i", "u", "f", "c")


def _is_plain(value: Any) -> bool:
    if isinstance(value, set | frozenset):
        return all(isinstance(each, _PLAIN) for each in value)
    return isinstance(value, _PLAIN)


def _members(value: Any) -> Iterable[tuple[str, Any]] | None:
    if isinstance(value, torch.nn.Module):
        own = (*value.named_parameters(), *value.named_buffers())
        return [(f".{name}", each) for name, each in own]
    if isinstance(value, tuple):
        return [(f"[{at}]", each) for at, each in enumerate(value)]
    if isinstance(value, set | frozenset | types.MethodType | types.ModuleType | Iterator):
        return None
    try:
        # This is how `copy` and `pickle` see into an object: slots and C structs included.
        recipe = value.__reduce_ex__(4)
    except Exception:  # A class refuses with an error of its own choice.
        attributes = None if callable(value) else getattr(value, "__dict__", None)
        return _of_recipe((), attributes) if attributes else None
    return _of_recipe(*recipe[1:5]) if isinstance(recipe, tuple) else None


def _of_recipe(
    arguments: Any, state: Any = None, items: Any = None, entries: Any = None
) -> list[tuple[str, Any]]:
    found = [(f"<argument {at}>", each) for at, each in enumerate(arguments)]
    found += [(f"[{at}]", each) for at, each in enumerate(items or ())]
    found += [(f"[{_key(key, at)}]", each) for at, (key, each) in enumerate(entries or ())]
    for at, piece in enumerate(state if isinstance(state, tuple) else [state]):
        if isinstance(piece, dict) and all(isinstance(name, str) for name in piece):
            found += [(f".{name}", each) for name, each in piece.items()]
        elif piece is not None:
            found.append((f"<state {at}>", piece))
    return found


def _key(key: Any, position: int) -> str:
    """Another object's text may hold its address, which differs in a copy."""
    return repr(key) if _is_plain(key) else f"<key {position}>"
