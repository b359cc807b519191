"""The file of tuning choices. `docs/tuning.md` describes its format."""

import dataclasses
import json
import logging
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from slang_inductor.codegen.generate import AnySchedule, check
from slang_inductor.codegen.schedules.schedule import Schedule
from slang_inductor.codegen.sorting.schedule import Sorting
from slang_inductor.codegen.tiles.schedule import Tiles
from slang_inductor.description import Description
from slang_inductor.ir import Kernel
from slang_inductor.toolchain import cache
from slang_inductor.tuning.search import Outcome

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_LARGEST_FIELD = {"lanes": 2048, "steps": 64, "resident": 64, "outputs": 64}


class Key(NamedTuple):
    kernel: str
    device: str
    compiler: str


def path() -> Path:
    return Path(os.environ.get("SLANG_INDUCTOR_TUNING_FILE") or cache.directory() / "tuning.json")


def _read(file: Path) -> list[Any]:
    """Raises ValueError if the file is not one that this release can extend."""
    if not file.exists():
        return []
    document = json.loads(file.read_bytes())
    if not isinstance(document, dict) or not isinstance(document.get("records"), list):
        raise ValueError("it has no list of records")
    if document.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"its format version is {document.get('format_version')!r}, not {FORMAT_VERSION}"
        )
    return list(document["records"])


def _key(record: Any) -> Key | None:
    parts = [record.get(name) for name in Key._fields] if isinstance(record, dict) else [None]
    return Key(*parts) if all(isinstance(part, str) for part in parts) else None


class Records:
    """One version of one file."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._by_kernel: dict[str, dict[Key, Any]] = {}
        self._warned: set[str] = set()
        try:
            records = _read(file)
        except (OSError, ValueError) as error:
            records = []
            self._warn(f"all records: {error}")
        for record in records:
            if key := _key(record):
                self._by_kernel.setdefault(key.kernel, {})[key] = record
            else:
                self._warn("a record that names no kernel, device and compiler")

    def __bool__(self) -> bool:
        return bool(self._by_kernel)

    def _warn(self, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            _log.warning("In %s, ignoring %s.", self._file, what)

    def find(self, key: Key, kernel: Kernel, device: Description) -> Outcome | None:
        known = self._by_kernel.get(key.kernel, {})
        if key not in known:
            for other in known:
                self._warn(
                    f"records for {other.device} with {other.compiler}: "
                    f"this is {key.device} with {key.compiler}"
                )
            return None
        try:
            record = known[key]
            schedule = _schedule(record["schedule"])
            check(schedule, kernel, device)
            return Outcome(schedule, float(record["seconds"]), float(record["default_seconds"]))
        except (KeyError, TypeError, ValueError) as error:
            self._warn(f"the damaged record for {kernel.name}: {error!r}")
            return None

    def of_any_device(
        self, digest: str, compiler: str, kernel: Kernel, device: Description
    ) -> Iterator[tuple[str, AnySchedule]]:
        """Those that are legal on this one, the newest first, with the devices that chose them."""
        for key, record in reversed(self._by_kernel.get(digest, {}).items()):
            try:
                check(schedule := _schedule(record["schedule"]), kernel, device)
            except (KeyError, TypeError, ValueError):
                continue
            if key.compiler == compiler:
                yield key.device, schedule


def _schedule(fields: dict[str, Any]) -> AnySchedule:
    axes: dict[str, Any] = {name: tuple(fields[name]) for name in fields if name.endswith("axes")}
    kind = Tiles if "rows" in fields else Sorting if "items" in fields else Schedule
    schedule = kind(**fields | axes)
    flags = {field.name for field in dataclasses.fields(schedule) if field.type is bool}
    # Its numbers are printed into source code.
    for name, value in dataclasses.asdict(schedule).items():
        if name in flags:
            fits = type(value) is bool
        elif name not in ("x_axes", "r_axes", "lanes_along"):
            fits = value is None or (
                type(value) is int and value <= _LARGEST_FIELD.get(name, 2**31)
            )
        else:
            fits = name != "lanes_along" or value in ("x", "r")
        if not fits:
            raise ValueError(f"{name} is {value!r}")
    return schedule


_opened: tuple[object, Records] | None = None


def current() -> Records:
    """Reads the file again only if it has changed."""
    global _opened
    file = path()
    status = file.stat() if os.path.exists(file) else None
    version = file, status and (status.st_ino, status.st_mtime_ns, status.st_size)
    if _opened is None or _opened[0] != version:
        _opened = version, Records(file)
    return _opened[1]


def store(key: Key, name: str, outcome: Outcome) -> None:
    """Keeps every other record, also those that it cannot use. An unreadable file is set aside."""
    # The file is replaced, which must not turn a link to a shared one into a private copy.
    file = Path(os.path.realpath(path()))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{file}.lock"):
            try:
                records = [record for record in _read(file) if _key(record) != key]
            except ValueError:
                records = []
                aside = file.replace(f"{file}.{cache.digest(file.read_bytes())[:8]}.unread")
                _log.warning("%s could not be read, and is now %s.", file, aside)
            records.append({"name": name, **key._asdict(), **dataclasses.asdict(outcome)})
            lines = ",\n".join(map(json.dumps, records))
            text = f'{{"format_version": {FORMAT_VERSION}, "records": [\n{lines}\n]}}\n'
            permissions = stat.S_IMODE(file.stat().st_mode) if file.exists() else None
            cache.write_atomically(file, text.encode())
            if permissions is not None:
                file.chmod(permissions)
    except OSError as error:
        _log.warning("A tuning choice was not stored (%s). Set SLANG_INDUCTOR_TUNING_FILE.", error)
