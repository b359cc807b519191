"""The disk cache of binaries. Entries appear atomically and carry a checksum."""

import functools
import hashlib
import logging
import os
import tempfile
from pathlib import Path

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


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


def load(key: str) -> bytes | None:
    """Returns None for an entry that is missing or damaged."""
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    checksum, binary = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return binary if checksum == _checksum(key, binary) else None


def store(key: str, binary: bytes) -> None:
    """A cache that cannot be written costs time, not the result."""
    try:
        write_atomically(_path(key), _checksum(key, binary) + binary)
    except OSError as error:
        _log.warning("A kernel was not cached (%s). Set SLANG_INDUCTOR_CACHE_DIR.", error)


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging) / path.name
        staged.write_bytes(content)
        staged.replace(path)
