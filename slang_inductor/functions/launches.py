"""The op that launches a user's kernel on a grid of their choice."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from slang_inductor.errors import ArgumentError
from slang_inductor.functions import entries, views
from slang_inductor.functions.access import access_of
from slang_inductor.functions.adapters import Adapter
from slang_inductor.functions.comparison import Tensors
from slang_inductor.functions.kernel_guard import KernelGuard, Views
from slang_inductor.functions.ops import library
from slang_inductor.runtime import standalone
from slang_inductor.runtime.buffers import Buffer

# What happens to a view. `roles` has one for each, and READ and WRITTEN take the next tensor of
# their list. IGNORED is read only in name: the kernel's stores to it are dropped, as is right.
ABSENT, READ, WRITTEN, IGNORED = range(4)

# CUDA's, so that a launch is legal on all targets or on none.
_LARGEST_BLOCK, _LARGEST_GRID, _MOST_THREADS = (1024, 1024, 64), (2**31 - 1, 65535, 65535), 1024

kernels: dict[str, Adapter] = {}
guards: dict[str, KernelGuard] = {}
"""By the name of a backward."""

library.define(
    "launch(str kernel, Tensor[] read, Tensor(a!)[] written, int[] roles, SymInt[] integers, "
    "float[] floats, SymInt[] block, SymInt[] grid, *, str target, bool debug) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
op = torch.ops.slang_inductor.launch.default


def check_sizes(name: str, block: tuple[int, ...], grid: tuple[int, ...]) -> None:
    if (
        not all(0 < n <= most for n, most in zip(block, _LARGEST_BLOCK, strict=True))
        or math.prod(block) > _MOST_THREADS
    ):
        raise ArgumentError(
            f"{name}: blockSize must be positive, within {_LARGEST_BLOCK}, and have at most "
            f"{_MOST_THREADS} threads. It is {block}."
        )
    if (
        not all(0 <= n <= most for n, most in zip(grid, _LARGEST_GRID, strict=True))
        or math.prod(grid) >= 2**31
    ):
        raise ArgumentError(
            f"{name}: gridSize must be within {_LARGEST_GRID}, and have under 2^31 blocks. "
            f"It is {grid}."
        )


@functools.lru_cache(maxsize=1024)
def _bind(
    adapter: Adapter, target: str, home: torch.device, block: tuple[int, ...], grid: tuple[int, ...]
) -> standalone.BoundShader | None:
    check_sizes(adapter.signature.name, block, grid)
    threads = math.prod(block)
    if not math.prod(grid):
        return None
    device = standalone.device_for(target, home)
    fixed = threads if device.description.fixes_group_size else 0
    shader = entries.for_launch(adapter, fixed, device.description.is_whole_subgroups(fixed))
    return standalone.bind(device, shader, grid, block, 16 * threads * math.prod(grid))


def _launch(
    kernel: str,
    read: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor],
    roles: Sequence[int],
    integers: Sequence[int],
    floats: Sequence[float],
    block: Sequence[int],
    grid: Sequence[int],
    *,
    target: str,
    debug: bool,
) -> None:
    adapter, home = kernels[kernel], (written or read)[0].device
    if not _bind(adapter, target, home, tuple(block), tuple(grid)):
        return
    given, scalars = by_role(read, written, roles), in_order(adapter, integers, floats)

    def run(
        own: Adapter, tensors: Views, roles: Sequence[int] = (), debug: bool = False
    ) -> torch.Tensor:
        spare = views.new_spare(home, debug)
        buffers, words = [], list[int]()
        for at, tensor in enumerate(tensors):
            role = roles[at] if roles else WRITTEN
            if tensor is None:
                buffers.append(Buffer(spare, False, False))
                words += views.ABSENT
            else:
                views.check(own, own.views[at], tensor)
                buffers.append(Buffer(tensor, role != IGNORED, role == WRITTEN))
                words += views.words(own, at, tensor, role == WRITTEN, reports=role != IGNORED)
        launch = _bind(own, target, home, tuple(block), tuple(grid))
        assert launch
        launch([*buffers, Buffer(spare, debug, debug)], [*words, *block, *grid, *scalars])
        return spare

    if guard := guards.get(kernel):
        guard.check(target, home, given, run)
    spare = run(adapter, given, roles, debug)
    if access_of(adapter).known:
        torch.autograd.graph.increment_version(
            [each for each in written if not each.is_inference()]
        )
    if debug:
        views.raise_fault(adapter, spare, given)


def by_role(read: Tensors, written: Tensors, roles: Sequence[int]) -> list[Any]:
    unwritten, changed = iter(read), iter(written)
    return [
        None if role == ABSENT else next(changed if role == WRITTEN else unwritten)
        for role in roles
    ]


def in_order(adapter: Adapter, integers: Sequence[int], floats: Sequence[float]) -> list[float]:
    """The op takes the two kinds apart, and the kernel in the order of its parameters."""
    whole, real = iter(integers), iter(floats)
    slots = (slot for slot in adapter.operands if not slot.is_view for _ in range(slot.width))
    return [next(real if slot.numbers.carrier in ("float", "double") else whole) for slot in slots]


def resolving_negation(own: Callable[..., None]) -> Callable[..., None]:
    """Torch resolves the negative bit for other ops, but not in a list that is written."""

    def run(name: str, read: Tensors, written: Tensors, *rest: Any, **options: Any) -> None:
        plain = [each.resolve_neg() for each in written]
        own(name, [each.resolve_neg() for each in read], plain, *rest, **options)
        for given, result in zip(written, plain, strict=True):
            if given.is_neg():
                given.copy_(result)

    return run


library.impl("launch", _launch, "CompositeExplicitAutograd")
library.impl("launch", resolving_negation(op), "Negative")
torch.library.register_fake(op, lambda *_, **__: None, lib=library)
