"""Where Slang finds users' modules: a folder of this process, filled as kernels import them.

A module's name holds a digest of all that went into it, so the source of a kernel that imports it
is still a whole key for the cache.
"""

import functools
import re
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

RENAMED = re.compile(r"\bsi_(?:fast_|cpu_)?")
"""What is put before the built-in names that `users.slang` replaces."""
ADAPTER = re.compile(r"\w+_[0-9a-f]{12}")
"""The name of a function through which a kernel enters users' code."""


@dataclass(frozen=True)
class Flags:
    slang: tuple[str, ...] = ()
    nvrtc: tuple[str, ...] = ()


@dataclass(frozen=True)
class File:
    text: str
    origin: str
    """What to call it in an error."""


_offered: dict[str, tuple[Callable[[], Mapping[str, File]], Flags]] = {}
_written: dict[str, File] = {}
_lock = threading.Lock()


@functools.cache
def _folder() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="slang-inductor-")


def offer(module: str, files: Callable[[], Mapping[str, File]], flags: Flags) -> None:
    _offered[module] = files, flags


def _used_by(source: str) -> list[tuple[Callable[[], Mapping[str, File]], Flags]]:
    return [_offered[m] for m in re.findall(r"^import (\w+);", source, re.M) if m in _offered]


def imported_by(source: str) -> dict[str, File]:
    """The files of the users' modules that it imports, by name."""
    return {name: file for files, _ in _used_by(source) for name, file in files().items()}


def prepare(source: str) -> Flags | None:
    """Writes the users' modules that the source imports. Returns None if there are none."""
    if not (used := _used_by(source)):
        return None
    # Outside the lock, since a module may try another out before it settles on its own text.
    wanted = imported_by(source)
    with _lock:
        folder = _folder().name
        for name, file in wanted.items():
            if name not in _written:
                Path(folder, name).write_text(file.text, encoding="utf-8", newline="")
            _written[name] = file
    distinct = dict.fromkeys(flags for _, flags in used)
    return Flags(
        ("-I", folder, *(word for flags in distinct for word in flags.slang)),
        (f"-I{folder}", *(word for flags in distinct for word in flags.nvrtc)),
    )


def in_users_terms(diagnostics: str) -> str:
    def origin(path: re.Match[str]) -> str:
        return _written[path[1]].origin if path[1] in _written else path[0]

    # The folder may have a drive and spaces, and compilers spell it with either slash.
    given = Path(_folder().name)
    spellings = {text for each in (given, given.resolve()) for text in (str(each), each.as_posix())}
    folders = "|".join([*map(re.escape, spellings), r"/[^\s'\"]*"])
    file = rf"(?:(?:{folders})[/\\])?(\w+\.\w+)"
    return re.sub(file, origin, RENAMED.sub("", diagnostics))
