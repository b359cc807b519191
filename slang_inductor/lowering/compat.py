"""What differs between the torch releases that we support."""

import functools
from collections.abc import Mapping
from typing import Any

import sympy
from torch._inductor import config
from torch._inductor.fx_passes import joint_graph
from torch._inductor.virtualized import V

_TYPICAL_SIZE = 8192


def size_hint(size: sympy.Expr) -> int:
    """The size in the call that is being compiled, or a guess if it depends on data."""
    sizevars = V.graph.sizevars
    hint = getattr(sizevars, "optimization_hint", None) or sizevars.size_hint
    return int(hint(size, fallback=_TYPICAL_SIZE))


def keep_explicit_roundings() -> None:
    """Inductor merges two conversions into one, and so drops the rounding of `x.half().float()`
    in torch 2.11, and that of `x.half().bfloat16()` in all releases.
    """

    def allows(original: Any, match: Any) -> bool:
        drops_rounding = match.kwargs["dtype1"].itemsize < max(match.kwargs["dtype2"].itemsize, 4)
        return not (config.cpu_backend == "slang" and drops_rounding) and original(match)

    for entries in joint_graph.patterns.patterns.values():
        for entry in entries:
            if getattr(entry, "handler", None) is joint_graph.pointless_convert:
                entry.extra_check = functools.partial(allows, entry.extra_check)


def known_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the settings that this release does not have."""
    return {name: value for name, value in settings.items() if name in config._config}
