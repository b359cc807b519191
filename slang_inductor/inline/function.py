"""`si.export_function`: its checks, and its steps in order."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from slang_inductor.errors import ArgumentError, CompileError, OptionError, UnsupportedError
from slang_inductor.inline import files, spelling
from slang_inductor.inline.recording import record
from slang_inductor.inline.text import FunctionText
from slang_inductor.toolchain import isolation, slang

_LONGEST_CONSTANT = 65_532  # One instruction of SPIR-V lists it.
_CHECKED_ROWS = 64
_CALLER = """
RWStructuredBuffer<float> probe_;
[shader("compute")] [numthreads(1, 1, 1)] void main_() {{
    float[{count}] x;
    for (int i = 0; i < {count}; i++) x[i] = probe_[i];
    probe_[0] = {name}(x)[0];
}}
"""


def export_function(
    model: Callable[[Tensor], Tensor],
    example: Tensor | tuple[Tensor],
    path: str | os.PathLike[str],
    name: str = "evaluate",
    weights: Literal["constants", "buffer"] = "constants",
) -> None:
    """Writes a Slang file with no imports, whose `float[M] name(float[N] x)` evaluates one sample.

    The last dimension of `example` is a sample, and any others are a batch. With `weights="buffer"`
    the weights go to a `.bin` file beside `path`, and their layout to a `.json`.
    """
    if not (isinstance(name, str) and spelling.is_free(name)):
        raise OptionError(f"name is an identifier that is no keyword of Slang, and not {name!r}.")
    if weights not in ("constants", "buffer"):
        raise OptionError(f'weights is "constants" or "buffer", and not {weights!r}.')
    if not (isinstance(path, str | os.PathLike) and Path(path).suffix == ".slang"):
        raise OptionError(f"path is that of a file whose name ends in .slang, and not {path!r}.")
    path, model, batch = Path(path), getattr(model, "_orig_mod", model), _batch(example)
    _check_model(model)
    files.check_room(path, weights == "buffer")

    sample = batch[(slice(1),) * (batch.dim() - 1)]
    with torch.compiler.set_stance("force_eager"):
        argument, result = record(model, sample, _argument_name(model))
        _check_independence(model, batch, sample)
    title = getattr(model, "__name__", type(model).__name__)
    function = FunctionText(name, title, argument, result)
    with_buffer = function.text(path.stem)
    _check_slang(with_buffer + _CALLER.format(count=argument.size, name=name))
    if weights == "constants":
        _check_sizes(function)
        files.write(path, function.text(None))
        return
    layout = {"buffer": function.buffer, "count": function.count, "tensors": [*function.layout()]}
    files.write(path, with_buffer, layout, function.values())


def _batch(example: Any) -> Tensor:
    if isinstance(example, tuple | list) and len(example) == 1:
        (example,) = example
    if not isinstance(example, Tensor):
        raise ArgumentError(
            f"example is one tensor, and not a {type(example).__name__}. If the model takes "
            "several, export a function that splits one tensor and calls the model."
        )
    if not (example.is_floating_point() and example.dim() and example.numel()) or example.is_meta:
        raise ArgumentError(
            "example holds floats, with a sample along its last dimension. This one is "
            f"{example.dtype}{[*example.shape]}, on {example.device}."
        )
    return example.detach()


def _check_model(model: Any) -> None:
    if not callable(model):
        raise ArgumentError(f"model is a module or a function, and not a {type(model).__name__}.")
    for path, each in model.named_modules() if isinstance(model, nn.Module) else ():
        if each.training and getattr(each, "track_running_stats", False):
            raise UnsupportedError(
                f"{path or 'The model'} is a {type(each).__name__} in training mode, which keeps "
                "statistics of its batches. Call model.eval()."
            )


def _argument_name(model: Callable[..., Any]) -> str:
    function = model.forward if isinstance(model, nn.Module) else model
    is_own = not (getattr(function, "__module__", None) or "torch").startswith("torch")
    return next(iter(inspect.signature(function).parameters), "x") if is_own else "x"


def _check_independence(model: Callable[[Tensor], Tensor], batch: Tensor, sample: Tensor) -> None:
    if batch.shape == sample.shape:
        return
    batch = batch[(slice(_CHECKED_ROWS),) * (batch.dim() - 1)]
    alone, together = model(sample.clone()).detach().flatten(), model(batch.clone()).detach()
    rows = batch.shape[:-1].numel()
    if together.numel() != rows * len(alone):
        raise UnsupportedError(
            f"The model gives {len(alone)} values for one sample, and {together.numel()} for "
            f"{rows}. A sample is the last dimension of the example, so flatten it to that."
        )
    # A product of many rows may be rounded more coarsely than one of a single row.
    slack = max(1e-2, 8 * torch.finfo(alone.dtype).eps) * alone.nan_to_num(0, 0, 0).abs().max()
    if ((together.reshape(rows, -1)[0] - alone).abs() > slack + 1e-5).any():
        raise UnsupportedError(
            "The model's result for a sample depends on the other samples of the example, or on "
            "their number. A shader has only its own."
        )


def _check_sizes(function: FunctionText) -> None:
    if large := [name for each, name in function.weights.items() if each.size > _LONGEST_CONSTANT]:
        raise UnsupportedError(
            f"A constant array has at most {_LONGEST_CONSTANT:,} elements in SPIR-V, and there are "
            f'more in {", ".join(large)}. Pass weights="buffer".'
        )


def _check_slang(source: str) -> None:
    """In another process, since users' code can crash the compiler."""
    try:
        isolation.call(slang.translate, source, ("-target", "spirv"))
    except CompileError as error:
        raise CompileError(
            f"Slang rejected the function, so nothing was written. The model's own Slang must "
            f"compile with nothing but Slang's library.\n{error}"
        ) from None
