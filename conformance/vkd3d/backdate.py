"""Lets vkd3d's libraries load beside an older C library than they were built with.

They ask for four functions in versions that differ only in details which vkd3d does not use.
"""

import re
import struct
import sys
from pathlib import Path

_OLDEST, _NEWEST = "GLIBC_2.2.5", (2, 34)


def _hashed(name: str) -> bytes:
    """As an ELF file's table of needed versions starts an entry."""
    total = 0
    for byte in name.encode():
        total = (total << 4) + byte
        total = (total ^ total >> 24 & 0xF0) & 0x0FFFFFFF
    return struct.pack("<IH", total, 0)


for path in map(Path, sys.argv[1:]):
    code = bytearray(path.read_bytes())
    old = code.index(_hashed(_OLDEST))
    for minor in {int(each) for each in re.findall(rb"GLIBC_2\.(\d+)\0", code)}:
        if (2, minor) > _NEWEST:
            at = code.index(_hashed(f"GLIBC_2.{minor}"))
            code[at : at + 4], code[at + 8 : at + 12] = (
                code[old : old + 4],
                code[old + 8 : old + 12],
            )
    path.write_bytes(
        re.sub(rb"__isoc23_(\w+)", lambda name: name[1].ljust(len(name[0]), b"\0"), code)
    )
