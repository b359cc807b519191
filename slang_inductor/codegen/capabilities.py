"""What the code generator needs to know of a device."""

from dataclasses import dataclass

from slang_inductor.ir import DType


@dataclass(frozen=True)
class Fragment:
    """A subgroup multiplies (m, k) by (k, n) 16-bit floats, and sums in float32."""

    dtype: DType
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Capabilities:
    subgroup_size: int
    max_threads: int
    """In one group. It is 1 where groups are plain loops, as on the CPU."""
    processors: int
    """How many groups run side by side, counting one for each multiprocessor."""
    wide_atomics: bool = False
    """Whether one instruction adds to four neighbouring floats."""
    max_cluster: int = 1
    """How many groups can reach each other's shared memory."""
    forward_progress: bool = False
    """Whether a group may wait for those that come before it in the grid."""
    shared_bytes: int = 0
    fragments: tuple[Fragment, ...] = ()
    """The cooperative matrices, with one shape for each dtype that has any."""
    converts_sums: bool = False
    """Whether a cooperative matrix of sums can become an operand without leaving registers."""

    @property
    def serial(self) -> bool:
        return self.max_threads == 1

    def is_whole_subgroups(self, threads: int) -> bool:
        return threads % self.subgroup_size == 0 and threads <= self.max_threads


# The core count stays out, so that results do not depend on the number of threads.
SERIAL = Capabilities(subgroup_size=1, max_threads=1, processors=32)
