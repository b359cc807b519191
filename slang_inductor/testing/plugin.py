"""The pytest plugin. Pytest imports it in every run, so torch waits until a test asks for it."""

import itertools
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

_LONGEST_NAME = 120


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("slang").addoption(
        "--slang-update", action="store_true", help="write the snapshots of compiled graphs anew"
    )


def _stem(request: pytest.FixtureRequest) -> str:
    """A parameter's text may be anything, and must neither leave the folder nor collide."""
    name = request.node.nodeid.partition("::")[2].replace("::", ".")
    safe = re.sub(r"[^\w.\[\]-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    return safe if safe == name else f"{safe}-{zlib.crc32(ascii(name).encode()):08x}"


@pytest.fixture
def slang_snapshot(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """Checks `fn(*args, **kwargs)` against eager, and its compiled graph against a stored file."""
    from slang_inductor.testing import snapshots, twins

    folder: Path = request.path.parent / "slang_snapshots" / request.path.stem
    numbers = itertools.count(1)

    def check(
        fn: Callable[..., Any],
        /,
        *args: Any,
        options: dict[str, Any] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        **kwargs: Any,
    ) -> Any:
        __tracebackhide__ = True
        number = next(numbers)
        suffix = f"+{number}" if number > 1 else ""
        path = folder / f"{_stem(request)}{suffix}.txt"
        report, problem = twins.run(fn, args, kwargs, options, rtol, atol)
        update = request.config.getoption("--slang-update")
        if problem := problem or snapshots.compare(path, report, update):
            pytest.fail(problem, pytrace=False)
        return report

    return check
