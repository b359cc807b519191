"""The plan's file, and the checksums that tie a folder together, as in `docs/export-format.md`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from slang_inductor.errors import ProgramError

FORMAT = 1
PLAN = "plan.json"

Plan = Mapping[str, Any]

_SEAL = b'"checksum": "%s"}\n'
_SEAL_BYTES = len(_SEAL % bytes(32))
_WORDS_AT_ONCE = 1 << 16
_LARGEST_COPY = 1 << 22
_CURE = "Copy the folder again, or export the model again."


def checksum(content: bytes | np.ndarray) -> str:
    """Fletcher's two sums, of 32-bit words. Unoptimised C takes them at gigabytes a second.

    >>> checksum(bytes([1, 0, 0, 0, 2]))
    '00000000000000030000000000000004'
    """
    octets = np.frombuffer(content, np.uint8)
    weights = np.arange(min(_WORDS_AT_ONCE, len(octets)), 0, -1, dtype=np.uint64)
    first = second = 0
    for start in range(0, len(octets), 4 * _WORDS_AT_ONCE):
        part = octets[start : start + 4 * _WORDS_AT_ONCE]
        part = np.pad(part, (0, -len(part) % 4)) if len(part) % 4 else part
        words = part.view("<u4").astype(np.uint64)
        second += first * len(words) + int(words @ weights[-len(words) :])
        first += int(words.sum())
    return f"{first % 2**64:016x}{second % 2**64:016x}"


def mapped(file: Path) -> np.ndarray:
    """A mapping keeps its file open, and a folder may have a thousand small ones."""
    is_large = file.stat().st_size > _LARGEST_COPY
    return (
        np.memmap(file, np.uint8, "r") if is_large else np.frombuffer(file.read_bytes(), np.uint8)
    )


def listing(folder: Path, path: str) -> dict[str, Any]:
    """A file's entry in the plan."""
    content = mapped(folder / path)
    return {"path": path, "bytes": len(content), "checksum": checksum(content)}


def _text(value: Any, depth: int) -> str:
    """Whatever holds no list of objects takes one line."""

    def is_table(part: Any) -> bool:
        return isinstance(part, list) and any(isinstance(x, dict) or is_table(x) for x in part)

    if is_table(value) or (isinstance(value, list) and depth == 1):
        lines = (f"\n{' ' * depth}{_text(each, depth + 1)}" for each in value)
        return f"[{','.join(lines)}]"
    if isinstance(value, dict) and any(map(is_table, value.values())):
        return f"{{{', '.join(f'{json.dumps(k)}: {_text(v, depth)}' for k, v in value.items())}}}"
    return json.dumps(value, ensure_ascii=False)


def sealed(plan: Plan) -> bytes:
    """Its last field is the checksum of all that comes before it."""
    fields = (f'"{name}": {_text(value, 1)},\n' for name, value in plan.items())
    body = ("{" + "".join(fields)).encode(errors="replace")
    return body + _SEAL % checksum(body).encode()


def read_plan(folder: Path) -> Plan:
    file = folder / PLAN
    try:
        content = file.read_bytes()
    except OSError as error:
        raise ProgramError(f"{folder} is not an exported model: {error}") from None
    # A later format may be sealed in another way, but it starts like this.
    head = re.match(rb'{"format": (\d{1,9}),', content)
    if head and int(head[1]) > FORMAT:
        raise ProgramError(
            f"{file} has format {int(head[1])}, and this release reads up to format {FORMAT}. "
            "Upgrade slang-inductor."
        )
    body = content[:-_SEAL_BYTES]
    if not head or content != body + _SEAL % checksum(body).encode():
        raise ProgramError(f"{file} is truncated or edited. {_CURE}")
    try:
        plan: dict[str, Any] = json.loads(content)
    except ValueError as error:
        raise ProgramError(f"{file} is not a valid plan: {error}") from None
    del plan["checksum"]
    return plan


def is_inside(path: str) -> bool:
    """
    >>> is_inside("kernels/a.spv"), is_inside("../a"), is_inside("/a"), is_inside("C:a")
    (True, False, False, False)
    """
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", path, re.ASCII))


def read_all(folder: Path, plan: Plan) -> dict[str, np.ndarray]:
    """The runner's own source is the user's to edit, and kernels' sources theirs to leave out."""

    def is_checked(file: Path) -> bool:
        is_optional = file.suffix == ".slang" or file.parent == folder / "hlsl"
        return file.exists() if is_optional else file.suffix not in (".c", ".h")

    return {x["path"]: _read(folder, x) for x in plan["files"] if is_checked(folder / x["path"])}


def _read(folder: Path, entry: Mapping[str, Any]) -> np.ndarray:
    """The bytes of a file that the plan lists, if they are still those that were exported."""
    if not is_inside(entry["path"]):
        raise ProgramError(f"{folder / PLAN} names {entry['path']!r}, which is outside its folder.")
    file = folder / entry["path"]
    try:
        content = mapped(file)
    except OSError as error:
        raise ProgramError(f"{file} cannot be read: {error.strerror}. {_CURE}") from None
    if len(content) != entry["bytes"] or checksum(content) != entry["checksum"]:
        raise ProgramError(f"{file} is truncated or edited. {_CURE}")
    return content
