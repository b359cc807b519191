"""The entry point that `torch.compile(backend="slang")` finds."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch.autograd import forward_ad

from slang_inductor import patching, progress
from slang_inductor.errors import SlangError, UnsupportedError
from slang_inductor.graph_breaks import in_one_line
from slang_inductor.runtime.observer import observers

_OLDEST_TORCH = "2.11"


def check_torch_version() -> None:
    # Development builds of a release count as that release.
    if torch.__version__ < f"{_OLDEST_TORCH}.0.dev0":
        raise UnsupportedError(
            f"The slang backend needs torch {_OLDEST_TORCH} or newer, and this is "
            f"{torch.__version__}. Run `pip install --upgrade torch`."
        )


def _own_error(error: BaseException | None) -> SlangError | None:
    """Inductor wraps what we raise in errors of its own."""
    while error is not None and not isinstance(error, SlangError):
        error = error.__context__
    return error


@functools.cache
def _past_dynamo(kind: type[SlangError]) -> type[BackendCompilerFailed]:
    """Dynamo would wrap our error too. It lets this through, and users can catch it as either."""
    return type(kind.__name__, (BackendCompilerFailed, kind), {"__module__": kind.__module__})


def _refuse_tangents(args: Sequence[Any]) -> None:
    tensors = (each for each in args if isinstance(each, torch.Tensor))
    if any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise UnsupportedError(
            "A compiled graph would drop the tangent of a dual tensor. Call torch.func.jvp inside "
            "the compiled function, or leave that function eager."
        )


def _observable(compiled: Callable[..., Any], graph_break: str | None) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def call(*args: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(args)
        for observer in observers:
            observer.call(args, graph_break)
        return compiled(*args)

    return call


class _Backend:
    __name__ = "slang"

    def __call__(
        self,
        graph: torch.fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        **_: object,
    ) -> Callable[..., Any]:
        try:
            check_torch_version()
            # An older torch would fail this import with a less helpful error.
            from slang_inductor import compiling, warm_starts

            ending = getattr(graph, "compile_subgraph_reason", None)
            reason = in_one_line(ending.reason) if ending and ending.graph_break else None

            def compile_it() -> Callable[..., Any]:
                compiled = compiling.compile_graph(graph, example_inputs, mode, options or {})
                return _observable(compiled, reason)

            is_for_saving = warm_starts.is_for_saving()
            return warm_starts.savable(graph, compile_it) if is_for_saving else compile_it()
        except Exception as error:
            if (own := _own_error(error)) is None:
                raise
            failure = _past_dynamo(type(own))(self, own, inspect.currentframe())  # type: ignore[arg-type]
            raise failure.with_traceback(error.__traceback__) from None

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        if torch.cuda.is_initialized():
            from slang_inductor.lowering import driver

            driver.reset_cuda_graphs()


backend = _Backend()


def _trace_with_progress(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    names = (getattr(each, "_compiler_name", None) for each in args if callable(each))
    if backend.__name__ not in names:
        return original(*args, **kwargs)
    with progress.shown("tracing Python"):
        return original(*args, **kwargs)


if progress.is_watched():
    _why = "Dynamo traces a large model for a minute before it calls any backend."
    patching.apply(
        [patching.Patch("torch._dynamo.convert_frame:_compile", _trace_with_progress, _why)]
    )
