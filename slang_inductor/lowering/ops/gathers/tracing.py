"""Keeps this folder's ops whole while a graph is traced, or takes them apart into its own.

None of it applies on the CPU, where ATen's kernels and Inductor's decompositions are the faster.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import guard_or_true

from slang_inductor.lowering.context import Request
from slang_inductor.lowering.ops import cumprod
from slang_inductor.lowering.ops.gathers import bags, grids, resizing

aten = torch.ops.aten

Function = Callable[..., Any]

_PLAIN_TENSORS = Tensor, torch.nn.Parameter, FunctionalTensor, FakeTensor


def _kernels_take(request: Request, x: Tensor) -> bool:
    floats = [torch.float32, torch.float16, torch.bfloat16]
    device = request.description
    floats += [torch.float64] if device.has_float64 and device.adds_doubles else []
    return type(x) in _PLAIN_TENSORS and x.device == request.main and x.dtype in floats


def _where_taken(
    request: Request, ours: Function, theirs: Function, *args: Any, **named: Any
) -> Any:
    return (ours if _kernels_take(request, args[0]) else theirs)(*args, **named)


def _left_whole(*_: Any, **__: Any) -> Any:
    return NotImplemented


def _checked_grid(rank: int, x: Tensor, grid: Tensor, mode: int, padding: int, _: bool) -> Any:
    grids.check(x, grid, mode, padding, rank)
    return NotImplemented


def _trained_bag(*args: Any, **named: Any) -> Any:
    """Under deterministic algorithms the gradient is ATen's, which wants its own forward."""
    if torch.are_deterministic_algorithms_enabled():
        return NotImplemented
    return bags.embedding_bag(*args, **named)


def _resize_gradient(op: Any, filter: str, *args: Any, **named: Any) -> Any:
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | named
    gradient, space = given["grad_output"], given["input_size"][2:]
    names = (each.name for each in op._schema.arguments if each.name.startswith("scale"))
    factors = [max(given.get(name) or 0.0, 0.0) for name in names]
    aligned = given.get("align_corners", False)
    expected = [*given["input_size"][:2], *given["output_size"]]
    torch._check(
        [*gradient.shape] == expected,
        lambda: f"{op.name()} takes a gradient of shape {expected}, not {[*gradient.shape]}.",
    )
    for inputs, outputs, factor in zip(space, gradient.shape[2:], factors, strict=True):
        # `interpolate` never asks for outputs that lie past the input's end.
        if factor and not aligned and not guard_or_true(outputs <= torch.sym_int(inputs * factor)):
            return NotImplemented
    return resizing.gradient_op(gradient, space, filter, aligned, factors)


def table(request: Request) -> dict[Any, Function]:
    """Decompositions."""
    if request.description.serial:
        return {}
    chosen: dict[Any, Function] = {
        aten.grid_sampler_2d.default: functools.partial(_checked_grid, 2),
        aten.grid_sampler_3d.default: functools.partial(_checked_grid, 3),
        aten._embedding_bag.default: _trained_bag,
        aten._embedding_bag_forward_only.default: bags.embedding_bag,
        aten._embedding_bag_backward.default: bags.table_gradient,
        aten._embedding_bag_per_sample_weights_backward.default: bags.weights_gradient,
    }
    for name, filter in resizing.FILTERS.items():
        backward = getattr(aten, f"{name}_backward").default
        chosen[backward] = functools.partial(_resize_gradient, backward, filter)
        if "nearest" not in filter:
            chosen[getattr(aten, name).default] = _left_whole
    inductors = select_decomp_table()
    return {
        op: functools.partial(_where_taken, request, ours, inductors.get(op, _left_whole))
        for op, ours in chosen.items()
    }


def _sample_without_cudnn(x: Tensor, *args: Any) -> Tensor:
    return (aten.grid_sampler_2d if x.dim() == 4 else aten.grid_sampler_3d).default(x, *args)


def _resize_by_factors(op: Any, x: Tensor, size: Any, *args: Any) -> Tensor:
    *aligned, factors = args
    size = upsample_compute_output_size(x.shape, size, factors)
    return op(x, size, *aligned, *(factors or [None] * len(size)))


def stand_ins(request: Request) -> Iterator[tuple[Any, Sequence[DispatchKey], Function]]:
    """What `composites.replaced` takes, for the ops that would be taken apart above autograd."""
    composite, autograd = DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd

    def where_taken(ours: Function) -> Function:
        return functools.partial(_where_taken, request, ours)

    def cumprod_gradient(original: Function, *args: Any) -> Any:
        return _where_taken(request, functools.partial(cumprod.stand_in, original), original, *args)

    yield aten.cumprod_backward.default, [composite], cumprod_gradient
    if request.description.serial:
        return
    yield aten.grid_sampler.default, [composite], where_taken(_sample_without_cudnn)
    for packet in (getattr(aten, name) for name in resizing.FILTERS):
        op = packet.default
        yield (
            packet.vec,
            [autograd, composite],
            where_taken(functools.partial(_resize_by_factors, op)),
        )
        if autograd in op.py_kernels:
            yield op, [autograd], where_taken(functools.partial(op._op_dk, autograd))
