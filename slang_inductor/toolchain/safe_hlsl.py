"""Edits to the HLSL of a kernel that has users' code, for the same results as on other targets.

Beside what `safe_spirv.py` does, they make up for the types that Shader Model 6.0 lacks. Numbers of
8 and 16 bits live in 32, and are wrapped or rounded after each operation.
"""

import math
import re
from pathlib import Path

from slang_inductor.errors import UnsupportedError
from slang_inductor.toolchain import hlsl_variables, refusals, workspace
from slang_inductor.toolchain.hlsl_expressions import TALL_MATRIX, Expression, ExpressionRewriter

_HEADER = Path(__file__).with_suffix(".h")
NO_POINTERS = "Direct3D has no pointers. Use the subscripts of a view, a tensor or a buffer."
_NARROW = {"half", "int8_t", "uint8_t", "int16_t", "uint16_t"}
_CASTS_OF_16_BITS = {
    "asuint16": ("bits_of_half", "asuint"),
    "asint16": ("signed_bits_of_half", "asint"),
    "asfloat16": ("", "f16tof32"),
}
# DXC would turn the doubles into floats for any other function, and say nothing.
_TAKE_DOUBLES = re.compile(
    r"abs|min|max|clamp|saturate|fma|mad|select|mul|any|all|transpose|as\w+|Wave\w+"
)
_FOR_DOUBLES = set(re.findall(r"\bdouble_(\w+)", _HEADER.read_text("utf-8")))
_CONSTANT = re.compile(r"(?:\w+\()?\d+U?L*\)?")
_PARAMETER = re.compile(
    r"\bglobalParams_\d+\.(\w+)_\d+|^.* (?!globalParams_|entryPointParams_|boundBuffers_)"
    r"(\w+)_\d+(?:\[.*\])? : register",
    re.MULTILINE,
)
_STATIC = re.compile(r"^static (?!const |groupshared )(\S+) +(\w+)((?:\[int\(\d+\)\])*)", re.M)
_ADAPTER = re.compile(
    rf"^({workspace.ADAPTER.pattern})_Results_\d+ \1_\d+\(.*\)\n\{{(?s:(?P<body>.*?))^\}}", re.M
)
_LOCAL_ARRAY = re.compile(r"^ +\S+ +\w+((?:\[int\(\d+\)\])+)(?: =|;)", re.MULTILINE)
_ROW_BY_ROW = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide"}


def made_safe(code: str) -> str:
    if re.search(r"\bPtr ?<", code):
        raise UnsupportedError(NO_POINTERS)
    refusals.refuse_parameters("".join(names) for names in _PARAMETER.findall(code))
    lengths = (map(int, re.findall(r"\d+", each)) for each in _LOCAL_ARRAY.findall(code))
    refusals.check_local_memory(4 * max(map(math.prod, lengths), default=0))
    code = re.sub(r"\bmatrix<(\w+), ?int\((\d+)\), ?int\((\d)\) ?>", r"\1\2x\3", code)
    code = _Edits().rewrite(hlsl_variables.cleared(_with_statics_restored(code)))
    code = _with_tall_matrices_as_arrays(code)
    return _HEADER.read_text("utf-8") + re.sub(r"\b(u?int)(?:8|16)_t(?=\b|\d)", r"\1", code)


def _with_tall_matrices_as_arrays(code: str) -> str:
    """Slang passes on any number of rows, but HLSL's matrices end at four."""
    lines = []
    for scalar, rows, columns in sorted(set(TALL_MATRIX.findall(code))):
        name, row = f"{scalar}{rows}x{columns}", f"{scalar}{columns}"
        lines.append(f"typedef {row} {name}[{rows}];")
        for kind, count in {scalar: int(rows) * int(columns), row: int(rows)}.items():
            parts = [f"part{at}" for at in range(count)]
            head = f"{name} make_{name}({', '.join(f'{kind} {part}' for part in parts)})"
            lines.append(f"{head} {{ {name} all = {{ {', '.join(parts)} }}; return all; }}")
        for sign, verb in _ROW_BY_ROW.items():
            results = ", ".join(f"a[{at}] {sign} b[{at}]" for at in range(int(rows)))
            lines.append(
                f"{name} {verb}_{name}({name} a, {name} b) {{ return make_{name}({results}); }}"
            )
    return "\n".join([*lines, re.sub(rf"{TALL_MATRIX.pattern}(?=\()", r"make_\g<0>", code)])


def _with_statics_restored(code: str) -> str:
    """A thread makes many calls. Each puts the statics back as it found them."""

    def restoring(adapter: re.Match[str]) -> str:
        statics = _STATIC.findall(code, 0, adapter.start())
        saves = "".join(
            f"\n    {kind} saved{name}{shape} = {name};" for kind, name, shape in statics
        )
        restores = "".join(f"{name} = saved{name};\n    " for _, name, _ in statics)
        body = re.sub(r"\breturn\b", f"{restores}return", adapter["body"])
        return f"{code[adapter.start() : adapter.start('body')]}{saves}{body}}}"

    return _ADAPTER.sub(restoring, code)


class _Edits(ExpressionRewriter):
    def binary(self, left: Expression, sign: str, right: Expression, scalar: str) -> str:
        if TALL_MATRIX.fullmatch(scalar) and sign in _ROW_BY_ROW:
            return f"{_ROW_BY_ROW[sign]}_{scalar}({left.text}, {right.text})"
        if sign == "%" and scalar == "double":
            return f"{self.built_in('fmod', scalar)}({left.text}, {right.text})"
        is_known = _CONSTANT.fullmatch(right.text) and not re.search(r"\b0", right.text)
        if sign not in ("/", "%") or "int" not in scalar or is_known:
            return f"{left.text} {sign} {right.text}"
        special = "IS_ZERO" if scalar.startswith("u") else "IS_ZERO_OR_MINUS_ONE"
        macro = "QUOTIENT" if sign == "/" else "REMAINDER"
        return f"{macro}(({left.text}), ({right.text}), {special})"

    def subscript(self, base: str, index: str) -> str:
        if _CONSTANT.fullmatch(index) or base.startswith("boundBuffers_"):
            return f"{base}[{index}]"
        return f"{base}[inside({index}, sizeof({base}) / sizeof({base}[0]))]"

    def built_in(self, name: str, scalar: str) -> str:
        if name in _CASTS_OF_16_BITS:
            of_half, of_integer = _CASTS_OF_16_BITS[name]
            return of_half if scalar == "half" else of_integer
        if scalar != "double" or _TAKE_DOUBLES.fullmatch(name):
            return name
        if name not in _FOR_DOUBLES:
            raise UnsupportedError(f"Direct3D has no {name} of doubles. Use floats there.")
        return f"double_{name}"

    def computed(self, result: Expression) -> str:
        return f"as_{result.scalar}({result.text})" if result.scalar in _NARROW else result.text
