"""One kernel of a program under its schedules. It needs a device's description, not the device.

Sizes fall into a few classes. Each class is a variant, whose schedule comes from a tuning record or
else from the heuristics, and whose Slang is generated once.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from slang_inductor.codegen.generate import AnySchedule, ScheduledKernel, choose, generate, smaller
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.tiles.schedule import Tiles
from slang_inductor.description import Description
from slang_inductor.ir import Facts, Kernel, Range, Store, range_of
from slang_inductor.planning.intervals import hull, within
from slang_inductor.program.model import KernelEntry, Policy
from slang_inductor.stats import uncounted
from slang_inductor.toolchain.choice import toolchain_for
from slang_inductor.tuning import records
from slang_inductor.tuning.candidates import candidates
from slang_inductor.tuning.keys import kernel_key
from slang_inductor.tuning.search import Outcome, search
from slang_inductor.tuning.site import Site

# Enough for a 16-byte access to 16-bit floats.
USEFUL_DIVISOR = 8
ALIGNED: frozenset[str] = frozenset()
# A few spills cost less than a schedule with more passes would. Tiles' would be in their loop.
_BEARABLE_SPILLS = 4
_MOST_RETREATS = 4


@functools.lru_cache(maxsize=1024)
def size_class(size: int) -> Range:
    """Everything up to the next power of two, and whether wide accesses divide it.

    >>> size_class(1000), size_class(1001)
    (Range(low=0, high=1024, divisor=8), Range(low=0, high=1024, divisor=1))
    """
    bound = 1 << max(abs(size) - 1, 0).bit_length()
    return Range(-bound if size < 0 else 0, bound, 1 if size % USEFUL_DIVISOR else USEFUL_DIVISOR)


class Variant:
    """The kernel for one class of sizes, and one set of misaligned buffers."""

    def __init__(
        self,
        kernel: Kernel,
        device: Description,
        policy: Policy,
        sizes: Facts,
        misaligned: frozenset[str],
    ) -> None:
        self._kernel, self._device, self._misaligned = kernel, device, misaligned
        self._sizes = sizes
        usable = device
        if policy.deterministic:  # How far a chained scan looks back depends on timing.
            usable = dataclasses.replace(device, forward_progress=False)
        self._default = choose(kernel, self._sizes, usable)
        # A schedule decides the order in which a sum rounds.
        is_fixed = policy.deterministic and bool(kernel.reduced or kernel.algorithm)
        self.tunable = not (is_fixed or device.serial)
        self.outcome: Outcome | None = None
        if self.tunable and (known := records.current()):
            self.outcome = known.find(self._key, kernel, device)
        self._built: dict[AnySchedule, ScheduledKernel] = {}
        self._has_given_way = False

    @property
    def _key(self) -> records.Key:
        kernel = kernel_key(self._kernel, self._sizes.values(), self._misaligned)
        return records.Key(kernel, self._device.model, toolchain_for(self._device).version)

    @property
    def scheduled(self) -> ScheduledKernel:
        return self.build(self.outcome.schedule if self.outcome else self._default)

    @property
    def untuned(self) -> bool:
        return self.tunable and self.outcome is None

    @property
    def built(self) -> list[ScheduledKernel]:
        return [*self._built.values()]

    def build(self, schedule: AnySchedule) -> ScheduledKernel:
        if (scheduled := self._built.get(schedule)) is None:
            scheduled = generate(
                self._kernel, self._sizes, self._device, self._misaligned, schedule
            )
            self._built[schedule] = scheduled
        return scheduled

    def give_way(self, spills: Callable[[Shader], int]) -> None:
        """Replaces the heuristic's schedule with a smaller one, if that spills less.

        `spills` builds a shader, and asks the driver. A schedule that was tuned has been timed.
        """
        if self._has_given_way or self.outcome:
            return
        schedule: AnySchedule | None = self._default
        bearable = 0 if isinstance(schedule, Tiles) else _BEARABLE_SPILLS
        tried: dict[AnySchedule, int] = {}
        while schedule and len(tried) <= _MOST_RETREATS:
            tried[schedule] = max(map(spills, self.build(schedule).shaders))
            if tried[schedule] <= bearable:
                break
            schedule = smaller(schedule, self._kernel, self._sizes, self._device)
        self._default, self._has_given_way = min(tried, key=tried.__getitem__), True

    def candidates(self) -> list[AnySchedule]:
        return candidates(self._kernel, self._sizes, self._device, self._default)

    def tune(self, site: Site) -> Outcome:
        others = self.candidates()
        site.precompile([shader for each in others for shader in self.build(each).shaders])
        with uncounted():
            self.outcome = search(site, self.build(self._default), others, self.build)
        self._built = {self.outcome.schedule: self.scheduled}
        records.store(self._key, self._kernel.name, self.outcome)
        return self.outcome


class Variants:
    def __init__(self, entry: KernelEntry, description: Description, policy: Policy) -> None:
        if not policy.overlaps:
            description = dataclasses.replace(description, overlaps_launches=False)
        self.entry, self.kernel, self.description = entry, entry.kernel, description
        # The launches of a batch differ in size, so there is no one site to tune it on.
        self.policy = Policy(checks=policy.checks) if entry.batched else policy
        self._variants: dict[object, Variant] = {}
        self.spans = functools.lru_cache(maxsize=16)(self._spans)
        self.for_batch = functools.cache(self._for_batch)

    def variant(self, sizes: Sequence[int], misaligned: frozenset[str] = ALIGNED) -> Variant:
        return self.as_chosen(sizes, misaligned)

    def as_chosen(self, sizes: Sequence[int], misaligned: frozenset[str] = ALIGNED) -> Variant:
        """Waits for no compiler, so its schedule may yet give way."""
        key = self.classes(sizes), misaligned
        return self._variants.get(key) or self._variants.setdefault(
            key, Variant(self.kernel, self.description, self.policy, dict(key[0]), misaligned)
        )

    def classes(self, sizes: Sequence[int]) -> tuple[tuple[str, Range], ...]:
        return tuple(zip(self.kernel.sizes, map(size_class, sizes), strict=True))

    def expected_shaders(self, with_candidates: bool = False) -> list[Shader]:
        """For the sizes of the call that was traced."""
        if self.entry.batched:
            return self.for_batch(ALIGNED).shaders
        variant = self.as_chosen(self.entry.hints)
        others = variant.candidates() if with_candidates and variant.untuned else []
        everything = variant.scheduled, *map(variant.build, others)
        return [shader for each in everything for shader in each.shaders]

    def shaders_so_far(self) -> list[Shader]:
        built = (each for variant in self._variants.values() for each in variant.built)
        return [*self.expected_shaders(), *(shader for each in built for shader in each.shaders)]

    def _for_batch(self, misaligned: frozenset[str]) -> ScheduledKernel:
        """One shader for all sizes of the batch, which takes as many launches as arguments fit."""
        classes = [*map(size_class, self.entry.hints)]
        sizes = {
            name: Range(0, max(c.high for c in classes), min(c.divisor for c in classes))
            for name in self.kernel.sizes
        }
        fitting = self.description.argument_bytes // (8 * (len(self.kernel.parameters) + 1))
        capacity = 1 << max(fitting, 1).bit_length() - 1
        return generate(self.kernel, sizes, self.description, misaligned, batch=capacity)

    def _spans(self, sizes: tuple[int, ...]) -> list[tuple[str, bool, range]]:
        """For each access: its buffer, whether it stores, and bytes that include all it touches."""
        kernel = self.kernel
        known = dict(zip(kernel.sizes, sizes, strict=True))
        facts = kernel.with_axes({name: Range.exactly(size) for name, size in known.items()})
        spans = []
        for access in kernel.accesses if kernel.rows.evaluate(known) or kernel.column_sums else ():
            reach, size = range_of(access.index, facts), access.dtype.itemsize
            part = range(reach.low * size, (reach.high + 1) * size)
            spans.append((access.buffer, isinstance(access, Store), part))
        return spans

    def reach(self, buffer: str, sizes: tuple[int, ...], bounds: range) -> range:
        """The bytes of a buffer that the kernel may touch."""
        parts = (part for name, _, part in self.spans(sizes) if name == buffer)
        return within(functools.reduce(hull, parts, range(0)), bounds)
