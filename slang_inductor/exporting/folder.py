"""Puts an export in its folder, all or nothing, and beside whatever else the user keeps there."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from slang_inductor.errors import ArgumentError, ProgramError
from slang_inductor.exported import files
from slang_inductor.toolchain.cache import staging_folder

# A person may have worked on these. The others can only be damaged.
_SOURCES = (".c", ".h", ".slang", ".hlsl")


def paths_in(folder: Path) -> list[str]:
    return sorted(x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())


def _ours(folder: Path) -> set[str]:
    """The files that an earlier export left, as it left them."""
    try:
        listed = files.read_plan(folder)["files"]
    except (ProgramError, KeyError):
        return set()

    def is_ours(entry: dict[str, object]) -> bool:
        file = folder / str(entry["path"])
        if not (files.is_inside(str(entry["path"])) and file.is_file() and _is_plain(folder, file)):
            return False
        return file.suffix not in _SOURCES or files.listing(folder, str(entry["path"])) == entry

    return {files.PLAN, *(each["path"] for each in listed if is_ours(each))}


def _is_plain(folder: Path, file: Path) -> bool:
    """A link leads to files of the user's."""
    return file.resolve() == folder.resolve() / file.relative_to(folder)


def check_room(folder: Path, paths: Iterable[str]) -> set[str]:
    """Raises if something of the user's is in the way. Returns the files to be replaced."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise ArgumentError(f"{folder} is not a folder.")
    ours, taken = _ours(folder), set()
    for path in paths:
        taken |= {path} if os.path.lexists(folder / path) and path not in ours else set()
        for parent in Path(path).parents[:-1]:
            if (place := folder / parent).is_symlink() or place.is_file():
                taken.add(parent.as_posix())
    if taken:
        raise ArgumentError(
            f"{folder} has {', '.join(sorted(taken))}, which no export wrote or which was edited "
            "since. Move that away, or choose another folder."
        )
    return ours


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files replace the earlier export's if the block succeeds."""
    nearest = next(each for each in (folder, *folder.parents) if each.is_dir())
    # Within one file system, a file moves in one step.
    with staging_folder(nearest) as spare:
        new, old = Path(spare, "new"), Path(spare, "old")
        new.mkdir()
        yield new
        paths = paths_in(new)
        ours = sorted(check_room(folder, paths))
        moves = [(folder / x, old / x) for x in ours] + [(new / x, folder / x) for x in paths]
        started = []
        try:
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                started.append((source, target))
                source.replace(target)
        except BaseException:
            for source, target in reversed(started):
                if not source.exists():
                    target.replace(source)
            raise
