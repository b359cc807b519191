"""Draws programs of views, mutations, broadcasts, casts, reductions and indexing.

Every value is a small whole number, NaN or an infinity. Each dtype holds those exactly, and they
sum to the same in any order. So a result must equal eager's, and no tolerance can hide a fault.
"""

import dataclasses
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from conformance import statements as drawn
from conformance.comparison import writable

_WIDE_DTYPES = ["float32"] * 3 + ["float64", "int64", "int32"]
_DTYPES = [*_WIDE_DTYPES, "float16", "bfloat16", "int8", "bool"]
_SIDES = [2, 3, 4, 5, 7, 8, 16, 33, 130]
_LARGEST = 200_000  # elements
_LARGEST_VALUE = 32
_KINDS = [
    *[drawn.VIEWS, drawn.MAPS, drawn.REDUCTIONS, drawn.MUTATIONS] * 2,
    *(drawn.MAPS, drawn.INDEXING, drawn.NEUTRAL, drawn.NEAR_PATTERNS, drawn.SEQUENCES),
]
# A gradient that ties share is a fraction such as a third, and a custom op has none.
_NO_EXACT_GRADIENT = re.compile(r"amax|amin|\.max\(|negate_|half|float16|2049")


@dataclass(frozen=True)
class Input:
    dtype: str
    axes: tuple[int, ...]
    """For each dimension, which of the call's sizes it has. With -1 it has one element."""
    reversed: bool
    offset: int
    special: bool = False
    """Whether it has NaN and infinities among its numbers, if it is a float."""
    negated: bool = False
    """Whether it has torch's negative bit, as `z.conj().imag` does."""
    frozen: bool = False
    """Whether it goes without a gradient in a program that trains."""

    def make(self, sizes: tuple[int, ...], device: str) -> torch.Tensor:
        shape = [(*sizes, 1)[axis] for axis in self.axes][:: -1 if self.reversed else 1]
        memory = torch.randint(-3, 4, (torch.Size(shape).numel() + self.offset,))
        memory = memory.to(getattr(torch, self.dtype))
        if self.special and memory.is_floating_point():
            places = torch.randint(len(memory), (3,)).tolist()
            for place, number in zip(places, (torch.inf, -torch.inf, torch.nan), strict=True):
                memory[place] = number
        tensor = memory.to(device)[self.offset :].view(shape)
        tensor = tensor._neg_view() if self.negated and tensor.is_floating_point() else tensor
        return tensor.permute(*range(len(shape))[::-1]) if self.reversed and shape else tensor


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    calls: tuple[tuple[int, ...], ...]
    """The sizes of each. With several, shapes are dynamic."""
    statements: tuple[tuple[str, str], ...] = ()
    results: tuple[str, ...] = ()
    trains: bool = False

    @property
    def source(self) -> str:
        parameters = ", ".join(f"x{at}" for at in range(len(self.inputs)))
        body = "".join(f"    {name} = {value}\n" for name, value in self.statements)
        return f"def program({parameters}):\n{body}    return [{', '.join(self.results)}]\n"

    @property
    def rounds(self) -> bool:
        return "softmax" in self.source

    def function(self) -> Callable[..., list[torch.Tensor]]:
        names: dict[str, Any] = {**drawn.NAMES, "__name__": __name__}
        exec(self.source, names)
        return names["program"]

    def leaves(self, sizes: tuple[int, ...], device: str) -> list[torch.Tensor]:
        torch.manual_seed(0)
        made = [each.make(sizes, device) for each in self.inputs]
        learnt = [self.trains and not each.frozen for each in self.inputs]
        return [
            x.requires_grad_(y and x.is_floating_point()) for x, y in zip(made, learnt, strict=True)
        ]


class Defined(TorchDispatchMode):
    """Raises where eager's own result is undefined, or is too large to draw."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op._schema.is_mutable and _may_overlap(args[0]):
            raise ValueError("a write to elements that overlap")
        if op.is_view and op.name() == "aten::view.dtype" and args[0].is_floating_point():
            raise ValueError("the bits of a zero or a NaN")
        tensors = [x for x in pytree.tree_leaves(args) if torch.is_tensor(x)]
        if len({x.shape for x in tensors}) > 1 and _size(op, args, kwargs) > _LARGEST:
            raise ValueError("too many elements")
        result = op(*args, **(kwargs or {}))
        is_whole = torch.is_tensor(result) and not result.is_floating_point()
        is_cast = is_whole and result.dtype is not torch.bool and "argmax" not in op.name()
        if is_cast and not all(x.isfinite().all() for x in tensors):
            raise ValueError("NaN or an infinity as an integer")
        return result


class Hidden(TorchDispatchMode):
    """Makes a score -inf where `hiding` masks it, whatever it was, as fused attention does."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is not torch.ops.aten.add.Tensor or not torch.is_tensor(mask := args[1]):
            return result
        is_mask = mask.equal(drawn.hiding(mask))
        return result.masked_fill(mask.isinf(), -torch.inf) if is_mask else result


def _size(op: Any, args: Any, kwargs: Any) -> int:
    """Of a result that broadcasting could make too large for memory."""
    if torch.Tag.pointwise not in op.tags:
        return 0
    return torch.broadcast_shapes(*(x.shape for x in args if torch.is_tensor(x))).numel()


def _may_overlap(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _draw_inputs(chance: random.Random, trains: bool) -> tuple[Input, ...]:
    special = not trains and chance.random() < 0.3
    inputs: list[Input] = []
    for _ in range(chance.randint(1, 3)):
        axes = tuple(chance.choice([axis] * 4 + [-1]) for axis in range(3))
        fresh = Input(
            chance.choice(_WIDE_DTYPES if trains else _DTYPES),
            axes[chance.choice([0, 0, 1, 2]) :],
            reversed=chance.random() < 0.3,
            offset=chance.choice([0, 0, 1]),
            special=special,
            negated=chance.random() < 0.03,
        )
        alike = inputs[-1] if inputs and chance.random() < 0.5 else fresh
        inputs.append(dataclasses.replace(alike, frozen=bool(inputs) and chance.random() < 0.5))
    return tuple(inputs)


def _draw_statements(
    chance: random.Random, template: str, scope: dict[str, torch.Tensor]
) -> tuple[tuple[str, str], ...]:
    names = [*scope]
    arguments = [name for name in names if name.startswith("x")]
    a = chance.choice(names[-2:] + names)
    x, y, *_ = chance.sample(arguments, len(arguments)) * 2
    d, e = (chance.randrange(max(scope[a].dim(), 1)) for _ in "de")
    own = [f"v{len(names) - len(arguments) + at}" for at in range(template.count(";") + 1)]
    chosen = re.sub(r"<([^<>]*\|[^<>]*)>", lambda m: chance.choice(m[1].split("|")), template)
    text = chosen.format(
        **{f"r{at}": name for at, name in enumerate(own)},
        **dict(zip("abcxyde", (a, *chance.choices(names, k=2), x, y, d, e), strict=True)),
        n=chance.randrange(4),
        t=chance.choice(_DTYPES),
        keep=chance.random() < 0.6,
    )
    return tuple(zip(own, map(str.strip, text.split(";")), strict=True))


def _scopes(program: Program) -> list[dict[str, torch.Tensor]]:
    """Every value at the end of each call. Empty unless eager accepts it, and all stay small."""
    scopes = []
    for sizes in program.calls:
        arguments = writable(program.leaves(sizes, "cpu"))
        scope = {f"x{at}": tensor for at, tensor in enumerate(arguments)}
        for name, value in program.statements:
            try:
                with Defined():
                    scope[name] = eval(value, dict(drawn.NAMES), scope)
            except (RuntimeError, IndexError, TypeError, ValueError, NotImplementedError):
                return []
            changed = scope.values() if "_(" in value else [scope[name]]
            if not all(_is_small(each, "softmax" in value) for each in changed):
                return []
        scopes.append(scope)
    return scopes


def _is_small(tensor: torch.Tensor, may_round: bool) -> bool:
    if not 0 < tensor.numel() <= _LARGEST:
        return False
    numbers = tensor.detach().double().nan_to_num(0, 0, 0)
    return may_round or bool((numbers.abs() <= _LARGEST_VALUE).all() & (numbers % 1 == 0).all())


def draw(seed: str) -> Program:
    """A drawn statement is kept if eager accepts it at the sizes of every call."""
    chance = random.Random(seed)
    calls = tuple(tuple(chance.sample(_SIDES, 3)) for _ in range(chance.choice([1, 1, 1, 3])))
    trains = chance.random() < 0.2
    program = Program(_draw_inputs(chance, trains), calls, trains=trains)
    scopes = _scopes(program)
    length, last = chance.randint(2, 10), []

    def extend(kinds: Sequence[Sequence[str]]) -> bool:
        nonlocal program, scopes
        added = _draw_statements(chance, chance.choice(chance.choice(kinds)), scopes[0])
        longer = dataclasses.replace(program, statements=program.statements + added)
        if (trains and _NO_EXACT_GRADIENT.search(str(added))) or not (found := _scopes(longer)):
            return False
        program, scopes = longer, found
        last.extend(name for name, _ in added[-2:])
        return True

    for _ in range(20 * length):
        if len(program.statements) < length:
            extend(_KINDS)
    names = [name for name, _ in program.statements] or ["x0"]
    results = [*names[-1:], *chance.choices(last or names, k=3)]
    if chance.random() < 0.1 and extend([drawn.ENDINGS]):
        results.append(last[-1])
    return dataclasses.replace(program, results=tuple(dict.fromkeys(results)))
