"""What differs between the torch releases that we support."""

from collections.abc import Mapping
from typing import Any

import sympy
from torch._inductor import config
from torch._inductor.virtualized import V

_TYPICAL_SIZE = 8192


def size_hint(size: sympy.Expr) -> int:
    """The size in the call that is being compiled, or a guess if it depends on data."""
    sizevars = V.graph.sizevars
    hint = getattr(sizevars, "optimization_hint", None) or sizevars.size_hint
    return int(hint(size, fallback=_TYPICAL_SIZE))


def known_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the settings that this release does not have."""
    return {name: value for name, value in settings.items() if name in config._config}
