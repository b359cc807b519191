"""Changes what a composite ATen op does while AOTAutograd traces."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def replaced(
    op: torch._ops.OpOverload, keys: Iterable[torch._C.DispatchKey], ours: Callable[..., Any]
) -> Iterator[None]:
    """`ours` takes the kernel whose place it has, and then the op's arguments.

    Only tracing consults a Python kernel, and other threads' tracing is left as it was.
    """
    thread, kernels = threading.current_thread(), op.py_kernels

    def either(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is thread:
            return ours(original, *args, **kwargs)
        return original(*args, **kwargs)

    originals = {key: kernels.get(key) or functools.partial(op._op_dk, key) for key in keys}
    op.py_kernels = kernels | {key: functools.partial(either, originals[key]) for key in originals}
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels = kernels
        op._dispatch_cache.clear()
