"""What the code generator hands to a toolchain."""

from dataclasses import dataclass, field

from slang_inductor.codegen.arguments import Arguments


@dataclass(frozen=True)
class Shader:
    """Slang source with one entry point, called `name`, for groups of `threads` threads."""

    name: str
    source: str
    threads: int
    """It is 0 if the launch decides."""
    resident: int | None = None
    """How many groups must fit on one processor at once, if that matters."""
    cluster: int = 1
    arguments: Arguments = field(default_factory=Arguments)
    shared_bytes: int = 0
    """The most that a group takes, where the code generator wrote all of the source."""
    overlaps: bool = False
    """Whether it may start early, since it waits for the kernel before it."""
    has_tiles: bool = False
    """Whether its shared memory is that of `tiles.slang`, for which CUDA is asked at the launch."""
