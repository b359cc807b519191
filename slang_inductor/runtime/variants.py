"""One kernel's programs. Sizes fall into a few classes, each with its own schedule."""

import dataclasses
import functools
from collections.abc import Sequence

from slang_inductor.codegen.program import AnySchedule, Program, choose, generate
from slang_inductor.ir import Kernel, Range, Store, describe, range_of
from slang_inductor.planning.intervals import hull, within
from slang_inductor.runtime.device import Device
from slang_inductor.stats import uncounted
from slang_inductor.toolchain.cache import digest
from slang_inductor.tuning import records
from slang_inductor.tuning.candidates import candidates
from slang_inductor.tuning.search import Outcome, search
from slang_inductor.tuning.site import Site

# Enough for a 16-byte access to 16-bit floats.
_USEFUL_DIVISOR = 8
ALIGNED: frozenset[str] = frozenset()


def size_class(size: int) -> Range:
    """Everything up to the next power of two, and whether wide accesses divide it."""
    bound = 1 << max(abs(size) - 1, 0).bit_length()
    return Range(-bound if size < 0 else 0, bound, 1 if size % _USEFUL_DIVISOR else _USEFUL_DIVISOR)


@dataclasses.dataclass(frozen=True)
class Policy:
    tunes: bool = False
    """Whether a first launch searches for a schedule."""
    deterministic: bool = False
    checks: bool = False
    """Whether every launch is compared with a reference."""


class Variant:
    """The kernel for one class of sizes, and one set of misaligned buffers."""

    def __init__(
        self, owner: "Variants", classes: Sequence[Range], misaligned: frozenset[str]
    ) -> None:
        self._kernel, self._device, self._misaligned = owner.kernel, owner.device, misaligned
        self._sizes = dict(zip(self._kernel.sizes, classes, strict=True))
        usable = self._device.capabilities
        if owner.policy.deterministic:  # How far a chained scan looks back depends on timing.
            usable = dataclasses.replace(usable, forward_progress=False)
        self._default = choose(self._kernel, self._sizes, usable)
        # A schedule decides the order in which a reduction rounds.
        fixed = owner.policy.deterministic and bool(self._kernel.reduced)
        self.tunable = not (fixed or self._device.capabilities.serial)
        self.outcome: Outcome | None = None
        if self.tunable and (known := records.current()):
            self.outcome = known.find(self._key, self._kernel, self._device.capabilities)
        self._built: dict[AnySchedule, Program] = {}

    @property
    def _key(self) -> records.Key:
        text = describe(dataclasses.replace(self._kernel, name=""))
        classes = [dataclasses.astuple(each) for each in self._sizes.values()]
        kernel = digest(
            text, [*map(str, self._kernel.buffers.values())], classes, sorted(self._misaligned)
        )
        return records.Key(kernel[:32], self._device.model, self._device.toolchain.version)

    @property
    def program(self) -> Program:
        return self.build(self.outcome.schedule if self.outcome else self._default)

    @property
    def untuned(self) -> bool:
        return self.tunable and self.outcome is None

    def build(self, schedule: AnySchedule) -> Program:
        if (program := self._built.get(schedule)) is None:
            capabilities = self._device.capabilities
            program = generate(self._kernel, self._sizes, capabilities, self._misaligned, schedule)
            self._built[schedule] = program
        return program

    def candidates(self) -> list[AnySchedule]:
        return candidates(self._kernel, self._sizes, self._device.capabilities, self._default)

    def tune(self, site: Site) -> Outcome:
        others = self.candidates()
        self._device.precompile([shader for each in others for shader in self.build(each).shaders])
        with uncounted():
            self.outcome = search(site, self.build(self._default), others, self.build)
        self._built = {self.outcome.schedule: self.program}
        records.store(self._key, self._kernel.name, self.outcome)
        return self.outcome


class Variants:
    def __init__(
        self, device: Device, hints: tuple[int, ...], kernel: Kernel, policy: Policy
    ) -> None:
        """`hints` are the sizes of the call that the graph was compiled for."""
        self.device, self.hints, self.kernel, self.policy = device, hints, kernel, policy
        self._variants: dict[object, Variant] = {}
        self.spans = functools.lru_cache(maxsize=16)(self._spans)

    def variant(self, sizes: Sequence[int], misaligned: frozenset[str] = ALIGNED) -> Variant:
        key = tuple(map(size_class, sizes)), misaligned
        return self._variants.get(key) or self._variants.setdefault(key, Variant(self, *key))

    def expected_programs(self, with_candidates: bool) -> list[Program]:
        variant = self.variant(self.hints)
        others = variant.candidates() if with_candidates and variant.untuned else []
        return [variant.program, *map(variant.build, others)]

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
