"""Writes a function's files, and replaces only those that an earlier export left as they are."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slang_inductor.errors import ArgumentError
from slang_inductor.toolchain.cache import staging_folder

_GENERATOR = "slang_inductor.export_function"


def _signed(text: bytes) -> bytes:
    checksum = hashlib.sha256(text).hexdigest()[:8]
    return f"// Written by {_GENERATOR}. Checksum {checksum}.\n".encode() + text


def _is_ours(file: Path) -> bool:
    if file.is_symlink() or not file.is_file():
        return False
    if not file.stat().st_size:
        return True
    if file.suffix == ".slang":
        text = file.read_bytes().replace(b"\r\n", b"\n")  # As git may have checked it out.
        return text == _signed(text.partition(b"\n")[2])
    layout = file.with_suffix(".json")
    return layout.is_file() and f'"generator": "{_GENERATOR}"'.encode() in layout.read_bytes()


def check_room(path: Path, has_buffer: bool) -> None:
    if not next(each for each in path.absolute().parents if os.path.lexists(each)).is_dir():
        raise ArgumentError(f"{path.parent} is not a folder.")
    for suffix in (".slang", ".json", ".bin") if has_buffer else (".slang",):
        if os.path.lexists(file := path.with_suffix(suffix)) and not _is_ours(file):
            raise ArgumentError(
                f"{file} is there, and no export wrote it or it was edited since. Move it away, or "
                "choose another path."
            )


def _json(fields: Mapping[str, Any]) -> bytes:
    """Each entry of a list has one line."""
    lines = []
    for name, value in fields.items():
        text = json.dumps(value)
        if isinstance(value, list):
            text = "[" + ",".join(f"\n    {json.dumps(each)}" for each in value) + "\n  ]"
        lines.append(f'  "{name}": {text}')
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def write(
    path: Path, text: str, layout: Mapping[str, Any] | None = None, values: bytes = b""
) -> None:
    """All are written in full before the first takes its place."""
    contents = {path: _signed(text.encode())}
    if layout:
        contents[path.with_suffix(".json")] = _json(
            {"generator": _GENERATOR, "format": 1, **layout}
        )
        contents[path.with_suffix(".bin")] = values
    path.parent.mkdir(parents=True, exist_ok=True)
    with staging_folder(path.parent) as staging:
        for file, content in contents.items():
            Path(staging, file.name).write_bytes(content)
        for file in contents:
            Path(staging, file.name).replace(file)
