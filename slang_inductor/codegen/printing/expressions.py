"""The Slang for one type, constant or elementwise op."""

import math
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.errors import UnsupportedError
from slang_inductor.ir import Apply, Constant, DType, Value, dtype_of

# For each dtype: its name in elements.slang, the type that holds it, and a literal's suffix.
_TYPES = {
    DType.BOOL: ("Bool8", "bool", ""),
    DType.UINT8: ("UInt8", "int", ""),
    DType.UINT16: ("UInt16", "int", ""),
    DType.UINT32: ("UInt32", "uint", "u"),
    DType.UINT64: ("UInt64", "uint64_t", "ull"),
    DType.INT8: ("Int8", "int", ""),
    DType.INT16: ("Int16", "int", ""),
    DType.INT32: ("Int32", "int", ""),
    DType.INT64: ("Int64", "int64_t", "ll"),
    DType.FLOAT16: ("Float16", "float", "f"),
    DType.BFLOAT16: ("BFloat", "float", "f"),
    DType.FLOAT32: ("Float32", "float", "f"),
    DType.FLOAT64: ("Float64", "double", "l"),
}


class Spelling(NamedTuple):
    template: str
    module: str | None = None
    """The one in `shaders/` that it needs, beside those that every shader imports."""


def _calls(namespace: str, names: str, module: str = "", **renamed: str) -> dict[str, Spelling]:
    functions = {**{name: name for name in names.split()}, **renamed}
    return {
        op: Spelling(f"{namespace}.{function}({{all}})", module or namespace)
        for op, function in functions.items()
    }


def _infix(**symbols: str) -> dict[str, Spelling]:
    return {op: Spelling(f"{{0}} {symbol} {{1}}") for op, symbol in symbols.items()}


_ANY_TYPE = {
    **_infix(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">="),
    **_calls("random", "rand randn randint64"),
    "where": Spelling("{0} ? {1} : {2}"),
}
_FLOAT = {
    **_ANY_TYPE,
    **_infix(add="+", mul="*", dot="*"),
    "sub": Spelling("minus({all})"),
    "neg": Spelling("-({0})"),
    **_calls(
        "math",
        """abs sign signbit copysign isnan isinf minimum maximum floor ceil trunc round fmod
        remainder fma sqrt rsqrt exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan
        atan2 sinh cosh tanh asinh acosh atanh sigmoid erf erfc erfcx erfinv lgamma hypot nextafter
        ldexp hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p
        chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w
        shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u
        shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w
        digamma ndtri i0 i0e i1 i1e spherical_bessel_j0""",
        modified_bessel_i0="i0",
        modified_bessel_i1="i1",
        truediv="divide",
        floordiv="floorDivide",
        frexp_mantissa="frexpMantissa",
        frexp_exponent="frexpExponent",
    ),
    **_calls(
        "higher",
        """bessel_j0 bessel_j1 bessel_y0 bessel_y1 modified_bessel_k0 modified_bessel_k1
        scaled_modified_bessel_k0 scaled_modified_bessel_k1 airy_ai zeta igamma igammac""",
        gammainc="igamma",
        gammaincc="igammac",
    ),
    **{
        f"quick_{op}": spelling
        for op, spelling in _calls(
            "quick", "exp exp2 log sqrt rsqrt tanh sigmoid erf", module="math", truediv="divide"
        ).items()
    },
}
_INTEGER = {
    **_ANY_TYPE,
    **_infix(bitwise_and="&", bitwise_or="|", bitwise_xor="^"),
    "bitwise_not": Spelling("~{0}"),
    "bit_field": Spelling("bitField({all})"),
    "row_length": Spelling("{1}"),
    **_calls(
        "integer",
        "add sub mul neg abs sign minimum maximum fmod remainder",
        floordiv="floorDivide",
        truncdiv="truncDivide",
        bitwise_left_shift="shiftLeft",
        bitwise_right_shift="shiftRight",
    ),
}
_BOOL = {
    **_ANY_TYPE,
    **_infix(bitwise_and="&&", bitwise_or="||", bitwise_xor="!="),
    "bitwise_not": Spelling("!{0}"),
}


def element_type(dtype: DType) -> str:
    return _TYPES[dtype][0]


def value_type(dtype: DType) -> str:
    return _TYPES[dtype][1]


def supports(op: str, dtype: DType) -> bool:
    """Whether there is Slang for `op` on operands of this type."""
    return op in _table(dtype)


def _table(dtype: DType) -> dict[str, Spelling]:
    return _FLOAT if dtype.is_float else _INTEGER if dtype.is_integer else _BOOL


def literal(dtype: DType, number: bool | int | float) -> str:
    _, held, suffix = _TYPES[dtype]
    if dtype is DType.BOOL:
        return "true" if number else "false"
    if dtype.is_integer:
        if number == -(2 ** (8 * dtype.itemsize - 1)):  # Its magnitude does not fit the type.
            return f"({number + 1}{suffix} - 1{suffix})"
        return f"{number}{suffix}"
    if held == "float":
        number = _shortest_float32(number)
    if not math.isfinite(number):
        name = "NAN" if math.isnan(number) else "INFINITY"
        return f"{'-' if number < 0 else ''}{name if held == 'float' else f'double({name})'}"
    return f"{number!r}{suffix}"


def string_literal(text: str) -> str:
    r"""With only what needs no escape in Slang or in C++.

    >>> print(string_literal('x is\n"odd"'))
    "x is  odd "
    """
    return '"{}"'.format(re.sub(r'[^ -~]|["\\?]', " ", text))


def _shortest_float32(number: float) -> float:
    """The shortest decimal that rounds to the same float32."""
    if not abs(number) < 2.0**128 - 2.0**103:
        return number * math.inf
    exact = struct.pack("f", number)
    (rounded,) = struct.unpack("f", exact)
    candidates = (float(f"{rounded:.{digits}g}") for digits in range(1, 18))
    return next(c for c in candidates if abs(c) <= 3.4028235e38 and struct.pack("f", c) == exact)


def convert(text: str, source: DType, target: DType) -> str:
    if source is target:
        return text
    if target is DType.BOOL:
        return f"{text} != {literal(source, 0)}"
    if source.is_float and target.is_unsigned and target.itemsize < 8:
        text, source = f"int64_t({text})", DType.INT64  # As torch does, so that -1.0 wraps.
    if value_type(source) != value_type(target):
        text = f"{value_type(target)}({text})"
    return _narrowed(text, target)


def _narrowed(text: str, dtype: DType) -> str:
    is_narrow = dtype.itemsize < 4 and dtype is not DType.BOOL
    return f"narrow<{element_type(dtype)}>({text})" if is_narrow else text


def application(out: Writer, node: Apply, values: Sequence[Value], operands: Sequence[str]) -> str:
    """`operands` is the text of each operand, and `values` is what `node` refers into."""
    inputs = [values[at] for at in node.operands]
    source = dtype_of(inputs[1 if node.op == "where" else 0])
    if node.op == "cast":
        return convert(operands[0], source, node.dtype)
    if node.op == "bitcast":
        return f"reinterpretAs<{element_type(node.dtype)}, {element_type(source)}>({operands[0]})"
    if not supports(node.op, source):
        raise UnsupportedError(f"There is no Slang for the op {node.op} on {source}.")
    if node.op == "add" and source.is_float:
        # Slang would drop the addition, and with it the change from -0 to +0.
        zeros = [isinstance(value, Constant) and value.value == 0 for value in inputs]
        operands = [f"opaque({t})" if zero else t for t, zero in zip(operands, zeros, strict=True)]
    template, module = _table(source)[node.op]
    if module:
        out.modules.add(module)
    text = template.format(*operands, all=", ".join(operands))
    return text if node.op == "where" or node.dtype.is_float else _narrowed(text, node.dtype)
