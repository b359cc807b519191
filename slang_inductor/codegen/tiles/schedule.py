"""The schedule of a matrix product or of attention, and the shared memory that it takes."""

from dataclasses import dataclass

from slang_inductor.codegen.capabilities import Capabilities
from slang_inductor.codegen.rounding import ceil_div
from slang_inductor.codegen.schedule import IllegalSchedule, can_split
from slang_inductor.ir import DType, Kernel, dtype_of

QUAD = 16  # bytes
MASK_BLOCK = 32  # BLOCK in attention/scores.slang
_SLAB = 32  # columns, in tiles/sums.slang
_LARGEST_SIDE = 512


@dataclass(frozen=True)
class Unit:
    """The constants of an `IUnit`, in tiles/unit.slang."""

    m: int = 16
    n: int = 16
    k: int = 4
    team: int = 16
    lanes: int = 4
    padding: int = 1
    converts: bool = False

    def size(self, lines: int, length: int, lanes: int | None = None) -> int:
        """In quads. An operand has the unit's lanes in each, and sums have four."""
        return lines * length // (lanes or self.lanes) + lines * self.padding // 4

    def padded(self, length: int) -> int:
        side = max(self.n, self.k)
        return max(ceil_div(length, side), 1) * side


def operand_dtype(kernel: Kernel) -> DType:
    return dtype_of(
        kernel.values[kernel.attention.query if kernel.attention else kernel.factors[0]]
    )


def unit_for(kernel: Kernel, device: Capabilities, cooperative: bool) -> Unit | None:
    if not cooperative:
        return Unit()
    for each in device.fragments:
        if each.dtype is operand_dtype(kernel):
            converts = device.converts_sums and each.n == each.k
            return Unit(each.m, each.n, each.k, device.subgroup_size, 8, 4, converts)
    return None


@dataclass(frozen=True)
class Tiles:
    """A group computes `rows` by `columns` products, which `down` by `across` teams share.

    With 64 rows and columns, and two teams each way, teams a to d have 32 by 32 each:

        a b
        c d

    A matrix product takes `depth` along its sum in each step. Attention keeps its rows, takes
    `columns` in each step, and has no `depth`.
    """

    rows: int
    columns: int
    depth: int = 0
    down: int = 1
    across: int = 1
    cooperative: bool = False
    """Whether a team is a subgroup with cooperative matrices, or 16 threads that use float32."""
    part: int | None = None
    """Cuts the sum into parts of this length, each for its own group, and adds them up later."""

    def __str__(self) -> str:
        words = [
            "x".join(str(side) for side in (self.rows, self.columns, self.depth) if side)
            + " tiles",
            f"{self.down}x{self.across} {'cooperative' if self.cooperative else 'plain'} teams",
            f"parts of {self.part}" * bool(self.part),
        ]
        return ", ".join(filter(None, words))

    def __post_init__(self) -> None:
        counts = self.rows, self.columns, self.down, self.across, self.depth or 1
        self._require(
            all(0 < n <= _LARGEST_SIDE and n & (n - 1) == 0 for n in counts),
            f"counts are powers of two, up to {_LARGEST_SIDE}",
        )
        if self.part is not None:
            whole = self.depth and self.part > 0 and self.part % self.depth == 0
            self._require(bool(whole), "a part is whole steps")

    def unit(self, kernel: Kernel, device: Capabilities) -> Unit:
        unit = unit_for(kernel, device, self.cooperative)
        self._require(unit is not None, "the device has such cooperative matrices")
        assert unit is not None
        return unit

    def check(self, kernel: Kernel, device: Capabilities) -> None:
        """Raises IllegalSchedule unless this schedule can run the kernel on the device."""
        self._require(bool(kernel.attention or kernel.factors), "the kernel multiplies matrices")
        unit = self.unit(kernel, device)
        self._require(
            device.is_whole_subgroups(self.down * self.across * unit.team),
            "a group is whole subgroups, within the device's limit",
        )
        self._require(
            self.rows >= self.down * unit.m and self.columns >= self.across * unit.n,
            "a team has whole fragments",
        )
        self._require((self.depth or self.columns) >= unit.k, "a step is whole fragments")
        self._require(self.part is None or can_split(kernel), "the kernel can be split")
        if kernel.attention:
            stacked = (self.depth, self.across) == (0, 1)
            self._require(stacked, "attention has no depth, and its teams are one below another")
        else:
            self._require(self.depth > 0, "a product has a depth")
        self._require(self.quads(kernel, unit) * QUAD <= device.shared_bytes, "shared memory fits")

    def quads(self, kernel: Kernel, unit: Unit) -> int:
        """The most shared memory that it uses at once, as the Slang lays it out."""
        emitting = self.down * self.across * unit.size(unit.m, _SLAB, 4)
        if not kernel.attention:
            # Either way round, since that depends on the operands' strides.
            sides = (self.rows, self.columns)
            step = sum(max(unit.size(n, self.depth), unit.size(self.depth, n)) for n in sides)
            return max(emitting, step)
        heads = head_sizes(kernel, unit)
        loading = unit.size(self.rows, max(heads)) * self.cooperative
        step = sum(unit.size(self.columns, size) for size in heads)
        vectors = max(self.rows, self.columns) // 2 + (unit.m + unit.n) // 4
        return max(emitting, loading, step + vectors + self.down * self.scratch(unit))

    def scratch(self, unit: Unit) -> int:
        """The quads that a team has to itself in attention."""
        rows = self.rows // self.down
        weights = (
            unit.size(rows, self.columns, 4) + unit.size(rows, self.columns) * self.cooperative
        )
        return max(unit.size(unit.m, unit.n, 4) + unit.m // 4, 0 if unit.converts else weights)

    def _require(self, condition: bool, rule: str) -> None:
        if not condition:
            raise IllegalSchedule(f"{self!r} breaks the rule that {rule}")


def head_sizes(kernel: Kernel, unit: Unit) -> tuple[int, int]:
    """Of a key and of a value, in whole fragments. Lowering makes both constant."""
    *_, depth, width = (unit.padded(axis.size.constant or 0) for axis in kernel.reduced)
    return depth, width
