"""Edits to the C++ and CUDA of a kernel that has users' code, so that no input makes it trap.

`safe_spirv.py` gives the same results on Vulkan.
"""

import functools
import re
from pathlib import Path

from slang_inductor.toolchain import refusals, slang, workspace

_HEADER = Path(__file__).with_suffix(".h")

# Strings, comments and directives come first, so that what is in them stays as it is.
_DIVISION = re.compile(
    rb'"(?:\\.|[^"\\\n])*"|//.*|/\*(?s:.*?)\*/|^[ \t]*#.*|(?<!operator) (?P<sign>[/%]) ', re.M
)
_ACCUMULATE = re.compile(rb"^(?:__device__ |static )?void accumulate_\d+\(\w+ place", re.M)
_PARAMETER = re.compile(rb"\bglobalParams_\d+->(\w+)_\d+")
# The head of an adapter that can reach a `static`. Slang keeps those in the context.
_ADAPTER = re.compile(
    rb"\b(%b)_Results_\d+ \1_\d+\(.*\b(KernelContext_\d+) \* (\w+)\)\s*\{"
    % workspace.ADAPTER.pattern.encode()
)

# The subscripts of vectors and matrices, for which Slang's preludes have no switch. Each comes with
# its count of items.
_SUBSCRIPTS = {
    rb"\*\(\(T\*\)\(this\) \+ (index)\)": b"sizeof(*this) / sizeof(T)",
    rb"return rows\[(index)\]": b"ROWS",
    rb"\(&x\)\[(idx)\]": b"sizeof(*this)",
    rb"\(\(T\*\)\(&x\)\)\[(index)\]": b"sizeof(x) / sizeof(T)",
    rb"\(\(T\*\)\(x\)\) \+ (index)": b"sizeof(*x) / sizeof(T)",
}


@functools.cache
def prelude(language: str) -> bytes:
    """Slang's, where an index out of range counts as 0. Ours may follow it."""

    def checked(count: bytes, access: re.Match[bytes]) -> bytes:
        index = access[1]
        return access[0].replace(index, b"(size_t(%b) < %b ? %b : 0)" % (index, count, index))

    text = slang.prelude(language)
    for pattern, count in _SUBSCRIPTS.items():
        text = re.sub(pattern, functools.partial(checked, count), text)
    text = text.replace(b"index == 0 ? x : y", b"index == 1 ? y : x")
    switch = b"#define SLANG_ENABLE_BOUND_ZERO_INDEX\n"
    return switch + text + b"\n#define AFTER_SLANGS_PRELUDE\n" + _HEADER.read_bytes()


def made_safe(code: bytes) -> bytes:
    refusals.refuse_parameters(name.decode() for name in _PARAMETER.findall(code))
    code = _DIVISION.sub(
        lambda found: found.expand(rb" \1 CheckedDivision() \1 ") if found["sign"] else found[0],
        code,
    )
    code = code.replace(b"->rows + (", b"->rows + CheckedRow() + (").replace(b".rows[", b"[")
    # A network has thousands of these. Inlined, they take minutes to compile.
    code = _ACCUMULATE.sub(rb"__attribute__((noinline)) \g<0>", code)
    # A thread makes many calls. Each works on a copy, so the next finds the statics as they began.
    return _ADAPTER.sub(rb"\g<0> \2 fresh = *\3; \3 = &fresh;", code)
