"""What no edit can make safe in users' code, in the same words on every target."""

from collections.abc import Iterable

from slang_inductor.errors import UnsupportedError
from slang_inductor.toolchain.workspace import RENAMED

# CUDA's limit. A Vulkan driver that runs on the CPU keeps this much for each lane on its stack.
_MOST_LOCAL_BYTES = 512 * 1024


def refuse_parameters(used: Iterable[str]) -> None:
    if names := ", ".join(dict.fromkeys(RENAMED.sub("", name) for name in used)):
        raise UnsupportedError(
            f"It uses {names}. A variable of a module that is not static is a shader parameter, "
            "which a function gets from `.set`. Or pass it as an argument, or declare it "
            "`static const`."
        )


def check_local_memory(size: int, limit: int = _MOST_LOCAL_BYTES) -> None:
    if size > limit:
        raise UnsupportedError(
            f"A thread needs {size:,} bytes for local arrays, and may have {limit:,}. Use a view, "
            "or a lower [MaxIters]: a derivative keeps values of each iteration in arrays."
        )
