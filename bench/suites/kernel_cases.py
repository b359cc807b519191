"""The kernel suite's functions and sizes. At full size each case moves at least 100 MB."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.harness import accuracy

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
_MIN_BYTES_MOVED = 100e6
_DROPOUT = 0.1


class Draw:
    """Random tensors. Two instances draw the same ones."""

    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self._dtype = dtype
        self._device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return self._empty(shape).normal_(mean, std, generator=self._generator)

    def uniform(self, *shape: int, low: float, high: float) -> Tensor:
        return self._empty(shape).uniform_(low, high, generator=self._generator)

    def indices(self, count: int, below: int) -> Tensor:
        return torch.randint(below, (count,), device=self._device, generator=self._generator)

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)


def _every_input(inputs: list[Tensor], backward: bool) -> int:
    return sum(tensor.nbytes for tensor in inputs)


@dataclass(frozen=True)
class Workload:
    name: str
    function: Callable[..., Tensor | None]
    inputs: Callable[[Draw], list[Tensor]]
    # Whether it is two cases: the training forward, and the backward to every float input.
    trains: bool = False
    # The positions of the inputs that it writes.
    mutates: tuple[int, ...] = ()
    # The fewest bytes of the inputs that the forward, or the backward, must read.
    input_bytes: Callable[[list[Tensor], bool], int] = _every_input
    # A random function is judged against a deterministic stand-in, by its own measure.
    reference: Callable[..., Tensor] | None = None
    error: Callable[[Tensor, Tensor], float] = accuracy.relative_error


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


def bias_gelu_dropout(x: Tensor, bias: Tensor) -> Tensor:
    return F.dropout(bias_gelu(x, bias), _DROPOUT)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def adamw(parameter: Tensor, gradient: Tensor, mean: Tensor, square: Tensor) -> None:
    rate, decay, beta1, beta2, step = 1e-2, 0.1, 0.9, 0.999, 1000
    parameter.mul_(1 - rate * decay)
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    denominator = square.sqrt() / math.sqrt(1 - beta2**step) + 1e-8
    parameter.addcdiv_(mean, denominator, value=-rate / (1 - beta1**step))


def transpose_add(x: Tensor, y: Tensor) -> Tensor:
    return x + y.t()


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def rmsnorm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps=1e-6)


def layernorm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels)


def batchnorm_relu(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Tensor:
    return F.batch_norm(x, mean, var, weight, bias, training=True).relu()


def groupnorm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.group_norm(x, 32, weight, bias)


def column_sum(x: Tensor) -> Tensor:
    return x.sum(0)


def full_sum(x: Tensor) -> Tensor:
    return x.sum()


def argmax(x: Tensor) -> Tensor:
    return x.argmax(-1)


def cumsum(x: Tensor) -> Tensor:
    return x.cumsum(-1)


def embedding(table: Tensor, indices: Tensor) -> Tensor:
    return F.embedding(indices, table)


def _embedding_input_bytes(inputs: list[Tensor], backward: bool) -> int:
    table, indices = inputs
    rows_read = 0 if backward else indices.unique().numel()
    return indices.nbytes + rows_read * table[0].nbytes


def _normal(*shapes: tuple[int, ...], mean: float = 0.0) -> Callable[[Draw], list[Tensor]]:
    return lambda draw: [draw.normal(*shape, mean=mean) for shape in shapes]


def _adamw_inputs(size: int, draw: Draw) -> list[Tensor]:
    # Scaled so that one step changes every tensor by far more than bfloat16's rounding.
    return [
        draw.normal(size, std=0.02),
        draw.normal(size),
        draw.normal(size, std=0.1),
        draw.uniform(size, low=0.005, high=0.015),
    ]


def _cross_entropy_inputs(rows: int, classes: int, draw: Draw) -> list[Tensor]:
    # With flat logits the softmax would be too small a part of the gradient to be checked.
    return [draw.normal(rows, classes, std=4), draw.indices(rows, below=classes)]


def _batchnorm_inputs(batch: int, layout: torch.memory_format, draw: Draw) -> list[Tensor]:
    x = draw.normal(batch, 256, 56, 56, mean=0.5).contiguous(memory_format=layout)
    running = [draw.normal(256, std=0.1), draw.uniform(256, low=0.1, high=0.2)]
    return [x, draw.normal(256), draw.normal(256), *running]


def _pointwise(elements: int) -> Iterator[Workload]:
    matrix = (elements // 4096, 4096)
    yield Workload("swiglu", swiglu, _normal(matrix, matrix))
    yield Workload(
        "bias_gelu_dropout",
        bias_gelu_dropout,
        _normal(matrix, (4096,)),
        reference=bias_gelu,
        error=partial(accuracy.dropout_error, probability=_DROPOUT),
    )
    angles = (elements // (8 * 32 * 128), 128)
    yield Workload("rope", rope, _normal((8, 32, *angles), angles, angles))
    yield Workload("adamw", adamw, partial(_adamw_inputs, elements // 2), mutates=(0, 2, 3))
    yield Workload("transpose_add", transpose_add, _normal(matrix, matrix[::-1]))


def _row_norms(elements: int, dtype: torch.dtype, small: bool) -> Iterator[Workload]:
    for function, parameters in ((rmsnorm, 1), (layernorm, 2)):
        for width in (768, 4096, 8192):
            tall = elements // width
            square = tall // 4
            if not small:
                tall = max(1024 * round(tall / 1024), 4 * width)
                fewest_rows = _MIN_BYTES_MOVED / (2 * width * dtype.itemsize)
                square = max(1024 * math.ceil(fewest_rows / 1024), width)
            for form, rows in (("tall", tall), ("square", square)):
                inputs = _normal((rows, width), *[(width,)] * parameters, mean=0.5)
                yield Workload(f"{function.__name__}_{width}_{form}", function, inputs, trains=True)


def _image_norms(small: bool) -> Iterator[Workload]:
    batch = 4 if small else 64
    for name, layout in (("nchw", torch.contiguous_format), ("nhwc", torch.channels_last)):
        inputs = partial(_batchnorm_inputs, batch, layout)
        yield Workload(f"batchnorm_relu_{name}", batchnorm_relu, inputs, mutates=(3, 4))
    image = (batch // 2, 512, 64, 64)
    yield Workload("groupnorm", groupnorm, _normal(image, (512,), (512,), mean=0.5))


def workloads(dtype: torch.dtype, small: bool) -> Iterator[Workload]:
    elements = 2**22 if small else 2**26
    yield from _pointwise(elements)
    for width in (128, 1000, 4096, 16384, 131072):
        yield Workload(f"softmax_{width}", softmax, _normal((elements // width, width)))
    yield from _row_norms(elements, dtype, small)
    for classes in (50257, 128256):
        inputs = partial(_cross_entropy_inputs, 32 if small else 2048, classes)
        yield Workload(f"cross_entropy_{classes}", cross_entropy, inputs, trains=True)
    yield from _image_norms(small)

    # These only read, so they get twice the elements.
    matrix = (2 * elements // 4096, 4096)
    yield Workload("column_sum", column_sum, _normal(matrix))
    # A sum near zero would have no meaningful relative error.
    yield Workload("full_sum", full_sum, _normal(matrix, mean=0.5))
    yield Workload("argmax", argmax, _normal(matrix))
    yield Workload("cumsum", cumsum, _normal((elements // 4096, 4096)))

    rows = elements // 2048
    yield Workload(
        "embedding",
        embedding,
        lambda draw: [draw.normal(rows, 2048), draw.indices(rows, below=rows)],
        trains=True,
        input_bytes=_embedding_input_bytes,
    )


def plain_copy(small: bool) -> Workload:
    """The yardstick of bandwidth."""
    shape = (2**23 if small else 2**28,)
    return Workload(
        "copy", Tensor.copy_, _normal(shape, shape), input_bytes=lambda inputs, _: inputs[1].nbytes
    )


def by_name(small: bool) -> dict[str, tuple[Workload, torch.dtype]]:
    return {
        f"{workload.name} {dtype_name}": (workload, dtype)
        for dtype_name, dtype in DTYPES.items()
        for workload in workloads(dtype, small)
    }
