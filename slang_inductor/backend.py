"""The entry point that `torch.compile(backend="slang")` finds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from slang_inductor.errors import UnsupportedError

_OLDEST_TORCH = "2.11"


def check_torch_version() -> None:
    # Development builds of a release count as that release.
    if torch.__version__ < f"{_OLDEST_TORCH}.0.dev0":
        raise UnsupportedError(
            f"The slang backend needs torch {_OLDEST_TORCH} or newer, and this is "
            f"{torch.__version__}. Run `pip install --upgrade torch`."
        )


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
        check_torch_version()
        # An older torch would fail this import with a less helpful error.
        from slang_inductor.lowering import driver

        return driver.compile_graph(graph, example_inputs, mode, options or {})

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        if torch.cuda.is_initialized():
            from slang_inductor.lowering import driver

            driver.reset_cuda_graphs()


backend = _Backend()
