"""How a model's arguments and results nest, as plain data. No class is named, so none is imported.

>>> tree = described(pytree.tree_structure((0, {"mask": 0})), [{"buffer": 2}, {"buffer": 3}])
>>> tree
{'tuple': [{'buffer': 2}, {'dict': [{'buffer': 3}], 'keys': ['mask']}]}
>>> built(tree, lambda leaf: leaf["buffer"])
(2, {'mask': 3})
"""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils import _pytree as pytree

from slang_inductor.errors import ArgumentError, UnsupportedError

Tree = Mapping[str, Any]
_KINDS = ("tuple", "list", "dict", "record")


def constant(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, float):
        return {"float": repr(value)}  # A plan's numbers are integers.
    if (
        value is None
        or isinstance(value, bool | str)
        or (isinstance(value, int) and abs(value) < 2**63)
    ):
        return {"constant": value}
    raise UnsupportedError(f"{name} is {value!r}, which an exported model cannot take or return.")


def described(structure: pytree.TreeSpec, leaves: Sequence[Tree]) -> Tree:
    """Any other class that torch can take apart becomes a record, with the names of its parts."""
    remaining = iter(leaves)

    def walk(part: Any) -> Tree:
        if part.is_leaf():
            return next(remaining)
        children = [walk(part.child(at)) for at in range(part.num_children)]
        if part.type in (tuple, list):
            return {part.type.__name__: children}
        whole = pytree.tree_unflatten([*range(part.num_leaves)], part)
        keys = [getattr(key, "key", getattr(key, "name", None)) for key, _ in _parts(whole)]
        is_dict = part.type in (dict, collections.OrderedDict, collections.defaultdict)
        keys = [each if isinstance(each, str | int) else str(each) for each in keys]
        return {"dict" if is_dict else "record": children, "keys": keys}

    return walk(structure)


def _parts(whole: Any) -> list[tuple[Any, Any]]:
    """Each with its key. What cannot be taken apart has none."""
    found = pytree.tree_leaves_with_path(whole, is_leaf=lambda each: each is not whole)
    return [(path[0], part) for path, part in found if path]


@functools.cache
def _record(keys: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", keys, rename=True)


def built(tree: Tree, leaf: Callable[[Tree], Any]) -> Any:
    kind = next((each for each in _KINDS if each in tree), None)
    if kind is None:
        return leaf(tree)
    parts = [built(each, leaf) for each in tree[kind]]
    if kind == "dict":
        return dict(zip(tree["keys"], parts, strict=True))
    if kind == "record":
        return _record(tuple(tree["keys"]))(*parts)
    return tuple(parts) if kind == "tuple" else parts


def matched(tree: Tree, given: Any, where: str) -> Iterator[tuple[Tree, Any]]:
    """Each leaf, with what the caller gave for it."""
    kind = next((each for each in _KINDS if each in tree), None)
    if kind is None:
        yield tree, given
        return
    keys = tree.get("keys", ())
    parts: Sequence[Any] | None = None
    if kind == "dict":
        if isinstance(given, Mapping) and given.keys() == {*keys}:
            parts = [given[key] for key in keys]
    else:
        parts = given if isinstance(given, tuple | list) else [part for _, part in _parts(given)]
    if parts is None or len(parts) != len(tree[kind]):
        wanted = f"the keys {keys}" if kind == "dict" else f"{len(tree[kind])} items"
        raise ArgumentError(f"The exported model's {where} must have {wanted}.")
    for key, child, part in zip(keys or range(len(parts)), tree[kind], parts, strict=True):
        yield from matched(child, part, f"{where}[{key!r}]")
