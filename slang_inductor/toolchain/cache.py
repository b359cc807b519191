"""The disk cache of binaries. Entries appear atomically and carry a checksum."""

import base64
import contextlib
import contextvars
import functools
import hashlib
import logging
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_CARRIED = "slang_inductor"
# Windows does not replace a file while another process reads it.
_TRIES_WHILE_OPEN = 100 if sys.platform == "win32" else 0
_noted = contextvars.ContextVar[set[str]]("noted")

used: set[str] = set()
"""The keys of all entries that this process has read or written."""


def directory() -> Path:
    if chosen := os.environ.get("SLANG_INDUCTOR_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slang-inductor"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def package_digest() -> str:
    package = Path(__file__).parent.parent
    return digest(*(path.read_bytes() for path in sorted(package.rglob("*.py"))))


def _path(key: str) -> Path:
    return directory() / "kernels" / key[:2] / key


def _checksum(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


def as_artifact(key: str, binary: bytes) -> tuple[str, str]:
    """A path in Inductor's cache, and JSON that `load_cache_artifacts` will write there."""
    return f"{_CARRIED}/{key}", base64.b64encode(_checksum(key, binary) + binary).decode()


def _copies(key: str) -> Iterator[bytes]:
    with contextlib.suppress(OSError):
        yield _path(key).read_bytes()
    if inductors := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):  # Torch sets it if the user has not.
        with contextlib.suppress(OSError, ValueError):
            yield base64.b64decode(Path(inductors, _CARRIED, key).read_bytes().strip(b'"'))


def _note(key: str) -> None:
    used.add(key)
    _noted.get(set()).add(key)


@contextlib.contextmanager
def noting(keys: set[str]) -> Iterator[None]:
    """Adds those of the entries that this thread uses meanwhile."""
    token = _noted.set(keys)
    try:
        yield
    finally:
        _noted.reset(token)


def load(key: str) -> bytes | None:
    """Returns None for an entry that is missing or damaged."""
    for entry in _copies(key):
        checksum, binary = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, binary):
            _note(key)
            return binary
    return None


def entries(keys: Iterable[str]) -> dict[str, bytes]:
    return {key: binary for key in sorted(keys) if (binary := load(key))}


def store(key: str, binary: bytes) -> None:
    """A cache that cannot be written costs time, not the result."""
    _note(key)
    try:
        write_atomically(_path(key), _checksum(key, binary) + binary)
    except OSError as error:
        _log.warning("A kernel was not cached (%s). Set SLANG_INDUCTOR_CACHE_DIR.", error)


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not in a temporary folder, whose files on Windows stay their owner's alone when they move.
    staged = path.with_name(f".{uuid.uuid4().hex}")
    try:
        staged.write_bytes(content)
        for _ in range(_TRIES_WHILE_OPEN):
            with contextlib.suppress(PermissionError):
                staged.replace(path)
                return
            time.sleep(0.02)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


@contextlib.contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """For files that will move. On Windows, those from `tempfile` stay their owner's alone."""
    (folder := parent / f".export-{uuid.uuid4().hex}").mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def write_unless_there(path: Path, content: bytes) -> None:
    """For a file that another process may write too, and then keep open."""

    def is_there() -> bool:
        return path.exists() and path.read_bytes() == content

    try:
        if not is_there():
            write_atomically(path, content)
    except PermissionError:
        if not is_there():
            raise
