"""Applies a formula at each point of some tensors, with a kernel that serves every size.

Axes that all tensors walk alike are merged first. So one kernel adds any two contiguous tensors,
and another adds a bias to rows, whatever their ranks.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from slang_inductor import ir
from slang_inductor.dtypes import from_torch
from slang_inductor.ir import DType, Index, Range
from slang_inductor.ir.index import product, total
from slang_inductor.ir.ranges import EVERY_INDEX
from slang_inductor.lowering.tracing.elementwise import ElementwiseHandler, Ref
from slang_inductor.program.model import KernelEntry, Policy
from slang_inductor.runtime.buffers import reach
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.torch_device.kernels.elements import Element
from slang_inductor.torch_device.kernels.launcher import NARROW_REACH, EagerLauncher
from slang_inductor.tuning.variants import USEFUL_DIVISOR

_WIDE_REACH = 2**40
_SHORT_ROW = 512
REMEMBERED_LAYOUTS = 4096


class Walk(NamedTuple):
    """A tensor, with a stride for each axis of the points. It is 0 where the tensor is repeated."""

    dtype: torch.dtype
    strides: tuple[int, ...]


POSITION = "position"
Source = Walk | DType | str
"""What a formula takes: an element, a number of that type, or the point's `POSITION` in memory."""


class OnlyWhere(NamedTuple):
    """A formula's result that is stored only where the condition holds."""

    condition: Element
    value: Element


Formula = Callable[..., Any]
"""Takes an `Element` for each source. Returns one, or a tuple with one for each result."""

BoundMap = Callable[[Sequence[torch.Tensor], Sequence[Any]], None]
"""Takes the results and then the other tensors; and the numbers."""

_Stride = Literal[0, 1, "dense", "given"]


class _Form(NamedTuple):
    """What a kernel knows of a tensor. A dense stride is the product of the later sizes."""

    dtype: DType
    strides: tuple[_Stride, ...]


def walk(tensor: torch.Tensor, shape: Sequence[int]) -> Walk:
    """The tensor must broadcast to the shape."""
    own = (0 if n == 1 else s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return Walk(tensor.dtype, (*[0] * (len(shape) - tensor.dim()), *own))


def merged(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, list[int]]]:
    """The fewest axes, in the first tensor's order. Each has its size, and each tensor's stride.

    >>> merged((2, 3, 4), [(12, 4, 1), (0, 0, 1)])
    [(6, [4, 0]), (4, [1, 1])]
    """
    axes: list[tuple[int, list[int]]] = []
    for at in sorted(range(len(shape)), key=strides[0].__getitem__, reverse=True):
        size, steps = shape[at], [each[at] for each in strides]
        if size == 1:
            continue
        if axes and axes[-1][1] == [step * size for step in steps]:
            size *= axes.pop()[0]
        axes.append((size, steps))
    return axes or [(1, [1] * len(strides))]


def bind(
    formula: Formula, shape: Sequence[int], results: Sequence[Walk], sources: Sequence[Source]
) -> BoundMap:
    if 0 in shape:
        return lambda tensors, numbers: None
    walks = [*results, *(each for each in sources if isinstance(each, Walk))]
    axes = merged(shape, [each.strides for each in walks])
    sizes = [size for size, _ in axes]
    known = {f"size{axis}": size for axis, size in enumerate(sizes)}
    forms, farthest = [], math.prod(sizes)
    for at, each in enumerate(walks):
        strides = [steps[at] for _, steps in axes]
        forms.append(_Form(from_torch(each.dtype), _kinds(sizes, strides)))
        known.update((f"stride{at}_{axis}", stride) for axis, stride in enumerate(strides))
        farthest = max(farthest, reach(sizes, strides))
    given = iter(forms[len(results) :])
    taken = tuple(next(given) if isinstance(each, Walk) else each for each in sources)
    kernel = _map_kernel(formula, tuple(forms[: len(results)]), taken)
    values = tuple(known[name] for name in kernel.kernel.sizes)
    launch = kernel.launcher(
        NARROW_REACH if farthest <= NARROW_REACH else _WIDE_REACH, *kernel.row_class(known)
    ).launch
    buffers, scalars = kernel.buffers, kernel.scalars

    def run(tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> None:
        launch([tensors[at] for at in buffers], values, tuple([numbers[at] for at in scalars]))

    return run


def _kinds(sizes: Sequence[int], strides: Sequence[int]) -> tuple[_Stride, ...]:
    def kind(axis: int, stride: int) -> _Stride:
        if stride < 2:
            return 1 if stride else 0
        return "dense" if stride == math.prod(sizes[axis + 1 :]) else "given"

    return tuple(kind(*each) for each in enumerate(strides))


class _MapKernel:
    def __init__(
        self, formula: Formula, results: Sequence[_Form], sources: Sequence[_Form | DType | str]
    ) -> None:
        self._rank = len(results[0].strides)
        self._handler = ElementwiseHandler(new := ir.Builder())
        self._tensors, self._numbers = len(results), 0
        made = formula(*map(self._element, sources))
        outcomes = made if type(made) is tuple else (made,)
        for at, (form, outcome) in enumerate(zip(results, outcomes, strict=True)):
            condition, value = outcome if isinstance(outcome, OnlyWhere) else (None, outcome)
            exact = self._handler.typed(value.ref, form.dtype.computed)
            mask = None if condition is None else condition.ref.at
            index = self._index(at, form.strides)
            new.effects.append(ir.Store(form.dtype, f"tensor{at}", index, exact, mask))
        axes = [ir.Axis(f"axis{at}", Index.of(f"size{at}")) for at in range(self._rank)]
        self.kernel = ir.verified(new.finish("slang_eager_map", axes, ()))
        self.buffers = [int(name.removeprefix("tensor")) for name in self.kernel.buffers]
        self.scalars = [int(each.name.removeprefix("number")) for each in self.kernel.scalars]
        forms = [*results, *(each for each in sources if isinstance(each, _Form))]
        contiguous = {f"size{at}" for f in forms for at, step in enumerate(f.strides) if step == 1}
        self._for_wide_access = [
            name for name in self.kernel.sizes if name in contiguous or name.startswith("stride")
        ]
        self.launcher = functools.cache(self._launcher)

    def _index(self, tensor: int, strides: Sequence[_Stride]) -> Index:
        def step(axis: int, kind: _Stride) -> Index:
            if kind == "dense":
                return product(f"size{later}" for later in range(axis + 1, self._rank))
            return Index.of(f"stride{tensor}_{axis}" if kind == "given" else kind)

        return total(step(axis, kind) * f"axis{axis}" for axis, kind in enumerate(strides))

    def _element(self, source: _Form | DType | str) -> Element:
        value: ir.Value
        if isinstance(source, _Form):
            index = self._index(self._tensors, source.strides)
            value = ir.Load(source.dtype, f"tensor{self._tensors}", index)
            self._tensors += 1
        elif isinstance(source, DType):
            value = ir.Scalar(source, f"number{self._numbers}")
            self._numbers += 1
        else:
            value = ir.IndexValue(DType.INT64, self._index(0, ["dense"] * self._rank))
        return Element(self._handler, Ref(self._handler.new.add(value)))

    def row_class(self, known: dict[str, int]) -> tuple[bool, bool]:
        """Whether all accesses can be wide, and if not whether rows are short. One axis is always
        peeled, which costs its two ends alone.
        """
        if self._rank == 1:
            return False, False
        if all(known[name] % USEFUL_DIVISOR == 0 for name in self._for_wide_access):
            return True, False
        return False, known[f"size{self._rank - 1}"] <= _SHORT_ROW

    def _launcher(self, farthest: int, is_wide: bool, is_short: bool) -> EagerLauncher:
        facts = dict.fromkeys((*self.kernel.sizes, EVERY_INDEX), Range(0, farthest))
        if is_wide:
            facts.update(dict.fromkeys(self._for_wide_access, Range(0, farthest, USEFUL_DIVISOR)))
        if is_short:
            facts[f"size{self._rank - 1}"] = Range(0, _SHORT_ROW)
        return _MapLauncher(self.kernel, facts)


_map_kernel = functools.cache(_MapKernel)


class _MapLauncher(EagerLauncher):
    def __init__(self, kernel: ir.Kernel, facts: dict[str, Range]) -> None:
        super().__init__(KernelEntry(kernel.name, kernel, 0), streamed.current(), Policy())
        self._facts = tuple(facts.items())

    def classes(self, sizes: Sequence[int]) -> tuple[tuple[str, Range], ...]:
        return self._facts


_bound: dict[object, BoundMap] = {}


def apply(formula: Formula, results: Sequence[torch.Tensor], *given: Any) -> None:
    """For operands that are known to fit: all broadcast to the first result, and any that
    overlaps a result is that result. Each is a tensor, `POSITION`, or a number and its type.
    """
    tensors, numbers = [*results], []
    key: list[object] = [formula, *[(each.shape, each.stride(), each.dtype) for each in results]]
    for each in given:
        if isinstance(each, torch.Tensor):
            tensors.append(each)
            key.append((each.shape, each.stride(), each.dtype))
        elif each is POSITION:
            key.append(each)
        else:
            numbers.append(each[0])
            key.append(each[1].name)
    if (run := _bound.get(frozen := tuple(key))) is None:
        shape = results[0].shape
        sources = [
            walk(x, shape) if isinstance(x, torch.Tensor) else x if x is POSITION else x[1]
            for x in given
        ]
        run = bind(formula, shape, [walk(each, shape) for each in results], sources)
        remember(_bound, frozen, run)
    run(tensors, numbers)


def remember(known: dict[Any, Any], key: object, value: object) -> None:
    if len(known) >= REMEMBERED_LAYOUTS:
        known.clear()
    known[key] = value
