"""A device as plain data: all that lowering, the code generator and the toolchains know of it.

They ask a description for a trait, never for a target's name, so a graph compiles for a device that
is not there. The runtime makes one for each device that it opens.
"""

from dataclasses import dataclass
from typing import Literal

from slang_inductor.ir import DType

# Without subgroups each thread needs a place in shared memory.
THREADS_WITHOUT_SUBGROUPS = 256

# What a driver gets wrong. Each is also a switch in `shaders/`, under the same name in capitals.
DriverFault = Literal[
    "loose_division",  # Quotients and square roots are approximate, which Vulkan allows.
    "folds_zero_quotients",  # A quotient with a constant zero on either side is wrong.
    "misuses_long_quotients",  # Its optimiser breaks the arithmetic that follows a 64-bit division.
    "no_matrices_in_structs",  # Its compiler crashes on a cooperative matrix in a struct.
    "no_subgroup_barrier",  # A subgroup's barrier counts as the whole group's.
    "unfused_fma",  # A multiply-add rounds its product.
    "reorders_floats",  # Range reduction in floats loses the digits that it is meant to keep.
    "loose_half_widening",  # Its own conversion from float16 is not exact.
    "loose_half_rounding",  # Its own conversion to float16 truncates, or flushes small numbers.
]


@dataclass(frozen=True)
class Fragment:
    """A subgroup multiplies (m, k) by (k, n) 16-bit floats, and sums in float32."""

    dtype: DType
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class TileCosts:
    """The terms of the estimate that ranks a product's tiles. Times are one processor's cycles.

    The defaults were fitted on an H100. `python -m bench.tile_costs` fits them to a device.
    """

    lean: bool = False
    """Whether tiles are lean, and held to an estimate of their registers."""
    cooperative_registers: int = 60
    plain_registers: int = 120
    """What a thread needs beside its sums and its loads, with and without fragments."""
    most_threads: int = 256
    cooperative_rate: float = 1200
    plain_rate: float = 105
    """Products in a cycle."""
    staging: float = 0.4
    """To bring 16 bytes into shared memory."""
    division: float = 0.02
    """On top of that, for each division that finds an element of a convolution's window."""
    fragment_load: float = 0.03
    """To read 16 bytes from shared memory."""
    step: float = 60
    latency: float = 1000
    division_latency: float = 15
    busy_threads: int = 128
    """With fewer, a group that is alone leaves arithmetic units idle."""
    unhidden_share: float = 0.6
    """Of a step's work, the part that the wait for its loads does not hide."""
    storing_threads: int = 256
    ending: float = 800
    merge: float = 5000
    merge_for_a_result: float = 0.6


@dataclass(frozen=True)
class Heuristics:
    """The numbers from which schedules are chosen. The defaults were fitted on an H100."""

    group_threads: int = 256
    most_lanes: int = 8
    threads_to_fill: int = 1024
    """How many keep one processor's memory traffic at its limit."""
    bytes_in_flight: int = 64
    """How much a thread should load before it uses any."""
    row_registers: int = 32
    """How many a thread can spare to hold a row, beside those that the arithmetic needs."""
    most_row_steps: int = 8
    resident_threads: int = 512
    """How many stay on a processor to sum columns."""
    resident_registers: int = 112
    """For each of those, beside addresses and counters."""
    transpose_threads: int = 16
    """Along each side of a tile that is staged in shared memory."""
    shortest_peeled_row: int = 64
    most_thin_rows: int = 4
    """Up to so many, a product runs in plain arithmetic at the speed of memory."""
    thin_outputs: int = 4
    """How many of its results share a thread, and the loads of the few rows."""
    thin_threads_to_fill: int = 4096
    """More than fit at once, since each iteration of a thread waits for memory anew."""
    memory_rate: int = 14
    """The bytes that memory moves for each processor in a cycle."""
    tiles: TileCosts = TileCosts()


def nominal_heuristics(thread_registers: int, processor_registers: int) -> Heuristics:
    """For a GPU on which nothing was timed: round numbers, and what its registers allow."""
    resident_threads = 512
    resident_registers = min(thread_registers, processor_registers // resident_threads)
    costs = TileCosts(
        lean=True,
        cooperative_registers=52,
        plain_registers=36,
        # A processor has 64 lanes, its matrix unit is four times as fast, and it reads 128 bytes of
        # shared memory in a cycle.
        cooperative_rate=256,
        plain_rate=64,
        staging=0.5,
        division=0.125,
        fragment_load=0.125,
        step=64,
        latency=512,
        division_latency=16,
        busy_threads=256,
        unhidden_share=1,
        ending=1024,
        merge=4096,
        merge_for_a_result=1,
    )
    return Heuristics(
        row_registers=min(thread_registers // 4, 32),
        resident_threads=resident_threads,
        resident_registers=resident_registers - 48,
        memory_rate=4,
        tiles=costs,
    )


@dataclass(frozen=True)
class Description:
    target: str
    """Picks the toolchain and the runtime, and is shown to users. Nothing else may test it."""
    name: str

    # Limits
    subgroup_size: int
    max_threads: int
    """In one group. It is 1 where groups are plain loops, as on the CPU."""
    processors: int
    """How many groups run side by side, counting one for each multiprocessor."""
    max_cluster: int = 1
    """How many groups can reach each other's shared memory."""
    shared_bytes: int = 49152
    """The shared memory that a group may take. The default is CUDA's limit."""
    tile_bytes: int = 0
    """What tiles may take, where a launch can ask for more than that."""
    thread_registers: int = 255
    processor_registers: int = 65536
    """In words of 32 bits: the most that one thread has, and all of one processor's."""
    argument_bytes: int = 4096
    """The most that one launch passes by value, which limits a batch."""
    architecture: tuple[int, ...] = ()
    """The version of its instruction set, where a binary is for one: (9, 0) on an H100."""

    # What stands around the kernels
    owns_memory: bool = False
    """Whether kernels run in memory of the device's own, to which tensors are copied."""
    shares_memory: bool = True
    """Whether ATen can work in the memory that kernels use."""
    has_vendor_library: bool = True
    """Whether ATen's matmul, convolution and attention run where the kernels do."""
    fixes_group_size: bool = False
    """Whether a binary holds its group's size, which then cannot be chosen at the launch."""

    # Features
    has_float64: bool = True
    has_small_storage: bool = True
    """Whether it stores 8 and 16 bits at a time."""
    has_float_atomics: bool = True
    adds_doubles: bool = True
    """Whether it can add them atomically, which takes an exchange of 64 bits."""
    wide_atomics: bool = False
    """Whether one instruction adds to four neighbouring floats."""
    overlaps_launches: bool = False
    """Whether a kernel can start, and fetch its weights, while the one before it ends."""
    forward_progress: bool = False
    """Whether a group may wait for those that come before it in the grid."""
    fragments: tuple[Fragment, ...] = ()
    """The cooperative matrices, with one shape for each dtype that has any."""
    converts_sums: bool = False
    """Whether a cooperative matrix of sums can become an operand without leaving registers."""
    copies_tiles: bool = False
    """Whether the operands of fragments can be copied to shared memory in the background."""
    joined_teams: int = 1
    """How many subgroups can multiply as one, straight from shared memory: four on Hopper."""
    preserves_specials: tuple[int, ...] = ()
    preserves_denormals: tuple[int, ...] = ()
    """The float widths for which a shader can ask to keep NaN and infinities, and denormals."""

    faults: tuple[DriverFault, ...] = ()
    heuristics: Heuristics = Heuristics()

    @property
    def model(self) -> str:
        """What machines must have in common to share tuning records."""
        return f"{self.target}: {self.name}" if self.name else self.target

    @property
    def serial(self) -> bool:
        return self.max_threads == 1

    def registers_among(self, threads: int) -> int:
        """The most that each thread has in a group of so many."""
        return min(self.thread_registers, self.processor_registers // threads)

    def is_whole_subgroups(self, threads: int) -> bool:
        return threads % self.subgroup_size == 0 and threads <= self.max_threads


# The core count stays out, so that results do not depend on the number of threads.
CPU = Description("cpu", "", subgroup_size=1, max_threads=1, processors=32, shared_bytes=0)

# What Shader Model 6.0 promises. It has no fused multiply-add of floats.
DIRECT3D_FLOOR = Description(
    "d3d12",
    "",
    subgroup_size=1,
    max_threads=THREADS_WITHOUT_SUBGROUPS,
    processors=48,
    shared_bytes=32768,
    thread_registers=128,
    owns_memory=True,
    shares_memory=False,
    has_vendor_library=False,
    fixes_group_size=True,
    has_float64=False,
    has_small_storage=False,
    has_float_atomics=False,
    adds_doubles=False,
    preserves_specials=(32, 64),
    preserves_denormals=(64,),
    faults=("loose_division", "unfused_fma", "loose_half_rounding"),
    heuristics=nominal_heuristics(128, 65536),
)
