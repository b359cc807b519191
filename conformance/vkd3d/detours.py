"""Rewrites valid DXIL into equal DXIL that steers vkd3d 2.1 around four of its faults.

- It gives a phi its next value before the branch, so a later reader of the old one is wrong.
- It takes conversions of one value to 32 and to 64 bits for the same.
- It limits a float to 32 bits when it converts it to 64.
- It misreads a value that is used above its definition.
"""

import re
from ctypes import byref

from slang_inductor.toolchain import dxc
from slang_inductor.toolchain.slang import Interface

# Classes and interfaces of dxcapi.h, and positions in their virtual tables.
_ASSEMBLER = "d728db68-f903-4f80-94cd-dccf76ec7151", "091f7a26-1c1f-4948-904b-e6e3a8a771d5"
_VALIDATOR = "8ca3e215-f728-4cf3-8cdd-88af917587a1", "a6e82bd2-1fd7-4826-9811-2857e797f49a"
_LIBRARY = "6245d6af-66e0-48fd-80b4-4d271796748c", "e5204dc7-d18c-4c3c-bdfb-851673980fe7"
_ASSEMBLE, _VALIDATE, _DISASSEMBLE, _COPY_TO_A_BLOB = 3, 3, 4, 7
_SIGN_IN_PLACE = 1

_PHIS = re.compile(r"(?:^  %\S+ = phi .*\n)+", re.MULTILINE)
_PHI = re.compile(r"(%\S+) = phi (\S+)")
_WIDENING = re.compile(
    r"^  (%\S+) = (\w+to\w+|\w+ext) (\S+) (\S+) (to (?:double|i64))", re.MULTILINE
)
_TO_LONG = re.compile(r"^  (%\S+) = fpto[su]i (\S+) (\S+) to i64.*", re.MULTILINE)
_IN_HALVES = r"""  \1.below = fcmp olt \2 \3, 0.0
  \1.negated = fsub \2 0.0, \3
  \1.size = select i1 \1.below, \2 \1.negated, \2 \3
  \1.scaled = fmul \2 \1.size, 0x3DF0000000000000
  \1.high = fptoui \2 \1.scaled to i32
  \1.whole = uitofp i32 \1.high to \2
  \1.upper = fmul \2 \1.whole, 0x41F0000000000000
  \1.rest = fsub \2 \1.size, \1.upper
  \1.low = fptoui \2 \1.rest to i32
  \1.longhigh = zext i32 \1.high to i64
  \1.longlow = zext i32 \1.low to i64
  \1.shifted = shl i64 \1.longhigh, 32
  \1.plus = or i64 \1.shifted, \1.longlow
  \1.minus = sub i64 0, \1.plus
  \1 = select i1 \1.below, i64 \1.minus, i64 \1.plus"""


def _copy(name: str, kind: str) -> str:
    return f"  {name} = select i1 true, {kind} {name}.raw, {kind} {name}.raw\n"


def _in_order(body: re.Match[str]) -> str:
    """Each block comes after those that lead to it, but for loops."""
    blocks = {each.partition(":")[0]: each for each in re.split(r"^(?=v\d+:)", body[0], flags=re.M)}
    finished = []

    def visit(name: str) -> None:
        if block := blocks.pop(name, None):
            for following in reversed(re.findall(r"label %(v\d+)", block)):
                visit(following)
            finished.append(block)

    visit("v0")
    return "".join(reversed(finished))


def _edited(text: str) -> str:
    # Numbers must count up without a gap, and names need not.
    text = re.sub(r"^; <label>:(\d+).*", r"v\1:", re.sub(r"%(\d+)\b", r"%v\1", text), flags=re.M)
    text = re.sub(r"^define .*\n", r"\g<0>v0:\n", text, flags=re.M)
    text = _TO_LONG.sub(_IN_HALVES, text)
    text = _WIDENING.sub(r"  \1.in = select i1 true, \3 \4, \3 \4\n  \1 = \2 \3 \1.in \5", text)

    def copied(phis: re.Match[str]) -> str:
        copies = "".join(_copy(*each) for each in _PHI.findall(phis[0]))
        return _PHI.sub(r"\1.raw = phi \2", phis[0]) + copies

    return re.sub(r"^v0:\n.*?(?=^\})", _in_order, _PHIS.sub(copied, text), flags=re.M | re.S)


def _run(tool: tuple[str, str], method: int, *arguments: object) -> Interface:
    with dxc.create(*tool) as instance:
        instance.call(method, *arguments, byref(made := Interface()))
    return made


def for_vkd3d(binary: bytes) -> bytes:
    result = _run(dxc.COMPILER, _DISASSEMBLE, dxc.buffer_of(binary, 0), dxc.RESULT)
    with dxc.output_of(result) as listing:
        text = _edited(listing.blob().rstrip(b"\0").decode()).encode()
    with (
        _run(_LIBRARY, _COPY_TO_A_BLOB, text, len(text), 0) as source,
        dxc.output_of(_run(_ASSEMBLER, _ASSEMBLE, source)) as container,
        dxc.output_of(_run(_VALIDATOR, _VALIDATE, container, _SIGN_IN_PLACE)),
    ):
        return container.blob()
