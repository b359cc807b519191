"""Guards the autograd nodes of planned graphs, whose saved tensors may be only on the device.

AOTAutograd makes a class of node for each graph. In ours, every attribute that shows the saved
tensors fetches their content first. Only the graph's own backward gets them as they are.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from slang_inductor.runtime.planned import residency
from slang_inductor.runtime.planned.failures import this_thread

_SHOWING = ("saved_tensors", "saved_variables", "_raw_saved_tensors")
# Where AOTAutograd keeps the saved tensors whose versions it does not check.
_UNCHECKED = "_tensors_no_vc_check"


def _unguarded(node: Any, name: str) -> Any:
    return getattr(BackwardCFunction, name).__get__(node)


@torch.compiler.disable
def _fetch_and_show(name: str, node: Any) -> Any:
    # Unpacking would run hooks. A tensor that has any was fetched before they saw it.
    saved = _unguarded(node, "_raw_saved_tensors")
    residency.fetch(each.data for each in saved if each.unpack_hook is None)
    return _unguarded(node, name)


@torch.compiler.disable
def _fetch_and_show_unchecked(node: Any) -> Any:
    if _UNCHECKED not in vars(node):
        raise AttributeError(_UNCHECKED)
    residency.fetch(vars(node)[_UNCHECKED])
    return vars(node)[_UNCHECKED]


def _set_unchecked(node: Any, tensors: Any) -> None:
    vars(node)[_UNCHECKED] = tensors


class _OwnContext:
    """A node as its own backward sees it."""

    def __init__(self, node: Any) -> None:
        self.__dict__["_node"] = node

    def __getattr__(self, name: str) -> Any:
        if name in _SHOWING:
            return _unguarded(self._node, name)
        return vars(self._node)[name] if name == _UNCHECKED else getattr(self._node, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._node, name, value)


def _guard(kind: Any) -> None:
    function = kind._forward_cls
    forward, backward = function.forward, function.backward

    @functools.wraps(forward)
    def note_caller_and_forward(node: Any, *arguments: Any) -> Any:
        node._slang_caller = this_thread.caller
        return forward(node, *arguments)

    @torch.compiler.disable
    @functools.wraps(backward)
    def backward_for_caller(node: Any, *gradients: Any) -> Any:
        # With CUDA tensors one thread of autograd's runs the backwards of all the user's threads.
        own = this_thread.caller
        try:
            this_thread.caller = node._slang_caller
            return backward(_OwnContext(node), *gradients)
        finally:
            this_thread.caller = own

    for name in _SHOWING:
        setattr(kind, name, property(functools.partial(_fetch_and_show, name)))
    setattr(kind, _UNCHECKED, property(_fetch_and_show_unchecked, _set_unchecked))
    function.forward = staticmethod(note_caller_and_forward)
    function.backward = staticmethod(backward_for_caller)


@contextlib.contextmanager
def guarding_new() -> Iterator[None]:
    """Surrounds a compile. AOTAutograd does not hand out its classes, so we see which are new."""
    before = set(BackwardCFunction.__subclasses__())
    yield
    for kind in set(BackwardCFunction.__subclasses__()) - before:
        if hasattr(getattr(kind, "_forward_cls", None), "compiled_fw"):
            _guard(kind)


def fetching_first(backward: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """For a backward that is not one of our wrapper modules, and knows nothing of the device."""

    @functools.wraps(backward)
    def call(arguments: list[Any]) -> Any:
        residency.fetch(arguments)
        return backward(arguments)

    return call
