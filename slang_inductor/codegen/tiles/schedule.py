"""The schedule of an algorithm that multiplies matrices."""

from dataclasses import dataclass

from slang_inductor.codegen.counts import ceil_div
from slang_inductor.codegen.schedules.schedule import IllegalSchedule
from slang_inductor.description import Description
from slang_inductor.ir import DType

QUAD = 16  # bytes
_LARGEST_SIDE = 512


@dataclass(frozen=True)
class Unit:
    """How a team of threads multiplies: the constants of an `IUnit`, in tiles/unit.slang.

    It takes fragments of (m, k) and (k, n). Shared memory is counted in quads of 16 bytes, each
    with `lanes` elements. Every four lines get `padding` more, to fall in different banks.
    So 16 lines of 32 floats take 16 * 8 quads, and 4 of padding:

    >>> Unit().size(16, 32)
    132
    """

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

    @property
    def sum_registers(self) -> int:
        """What each thread needs for one fragment of sums."""
        return self.m * self.n // self.team

    @property
    def operand_registers(self) -> int:
        """Likewise for an operand. A thread has a block of floats, or at least one packed line."""
        return 16 if self.lanes == 4 else max(self.m * self.k // self.team, self.k) // 2

    def padded(self, length: int) -> int:
        side = max(self.n, self.k)
        return max(ceil_div(length, side), 1) * side


def unit_for(dtype: DType, device: Description, cooperative: bool, height: int = 4) -> Unit | None:
    if not cooperative:
        return Unit(team=64 // height)
    for each in device.fragments:
        if each.dtype is dtype:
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

    >>> str(Tiles(64, 64, 32, down=2, across=2))
    '64x64x32 tiles, 2x2 plain teams'
    """

    rows: int
    columns: int
    depth: int = 0
    down: int = 1
    across: int = 1
    cooperative: bool = False
    """Whether a team is a subgroup with cooperative matrices, or threads that use float32."""
    part: int | None = None
    """Cuts the sum into parts of this length, each for its own group, and adds them up later."""
    height: int = 4
    """The rows that a plain team's thread has in each fragment. The team is 64 / height threads."""
    lean: bool = False
    """Loads a fragment only when it is needed, to save registers."""
    joined: bool = False
    """Lets several teams multiply as one, where the device can."""

    def __str__(self) -> str:
        words = [
            "x".join(str(side) for side in (self.rows, self.columns, self.depth) if side)
            + " tiles",
            f"{self.down}x{self.across} {'cooperative' if self.cooperative else 'plain'} teams",
        ]
        if self.lean or self.joined:
            words[-1] = words[-1].replace(" ", " lean " if self.lean else " joined ", 1)
        if self.height != 4:
            words[-1] += f" of {64 // self.height}"
        return ", ".join([*words, f"parts of {self.part}"] if self.part else words)

    def __post_init__(self) -> None:
        counts = self.rows, self.columns, self.down, self.across, self.depth or 1
        self.require(
            all(0 < n <= _LARGEST_SIDE and n & (n - 1) == 0 for n in counts),
            f"counts are powers of two, up to {_LARGEST_SIDE}",
        )
        self.require(
            self.height in ((4,) if self.cooperative else (1, 2, 4)),
            "only plain teams have lower blocks, of one or two rows",
        )
        self.require(
            not self.joined or (self.cooperative and not self.lean),
            "joined teams are cooperative, and not lean",
        )
        if self.part is not None:
            whole = self.depth and self.part > 0 and self.part % self.depth == 0
            self.require(bool(whole), "a part is whole steps")

    def require(self, condition: bool, rule: str) -> None:
        if not condition:
            raise IllegalSchedule(f"{self!r} breaks the rule that {rule}")
