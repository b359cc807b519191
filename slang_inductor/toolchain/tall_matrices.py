"""Lets Slang's C++ and CUDA output build matrices of more than four rows."""

import re
from pathlib import Path

_HEADER = Path(__file__).with_suffix(".h")
_CONSTRUCTOR = re.compile(rb"\b(?:make)?Matrix(?=<\w+, (?:[5-9]|\d\d+), \d> ?\()")


def repaired(code: bytes) -> bytes:
    code, found = _CONSTRUCTOR.subn(b"tallMatrix", code)
    return _HEADER.read_bytes() + code if found else code
