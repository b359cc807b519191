"""Rewrites the expressions in HLSL that Slang has printed, and leaves all else as it is.

Slang gives every name once, and spells out each conversion. So the type of an expression's
components follows from its names, with no scopes.
"""

import abc
import re
from collections.abc import Callable
from typing import NamedTuple

_SCALAR = r"bool|half|float|double|u?int(?:(?:8|16|64)_t)?"
_TYPE = rf"(?:(?:vector|matrix)<(?:{_SCALAR})(?:, ?\d+)+ ?>|(?:{_SCALAR})(?:\d+x\d|\d)?\b)"
TALL_MATRIX = re.compile(r"\b(float|half|double|u?int)([5-9]|\d\d+)x([1-4])\b")
_DECLARATION = re.compile(rf"\b({_TYPE}) +(\w+)")
_TOKEN = re.compile(
    rf"""((?:\s|//.*|^\#.*)*)
    ({_TYPE.replace(" ", "[ ]")}|"(?:\\.|[^"\\])*"|\d[\w.]*(?:(?<=e)[-+]\w+)?|\w+
    |<<|>>|[<>=!]=|&&|\|\||\+\+|--|.|\Z)""",
    re.VERBOSE | re.MULTILINE,
)
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}
_GIVE_BOOLS = {"||", "&&", "==", "!=", "<", ">", "<=", ">="}
_KEYWORDS = {"return", "case", "else", "do", "if", "switch", "for", "while"}
_SUFFIXES = {"u": "uint", "ull": "uint64_t", "ll": "int64_t", "f": "float"}
# Built-in functions whose result is not of their arguments' type.
_GIVING = {
    "bool": "any all isnan isinf isfinite WaveActiveAllEqual",
    "uint": """asuint f32tof16 countbits firstbithigh firstbitlow WaveGetLaneCount WaveGetLaneIndex
        WaveActiveBallot WaveActiveCountBits WavePrefixCountBits""",
    "int": "asint sign",
    "float": "asfloat f16tof32",
    "half": "asfloat16",
    "int16_t": "asint16",
    "uint16_t": "asuint16",
    "double": "asdouble",
}
_RESULTS = {name: scalar for scalar, names in _GIVING.items() for name in names.split()}


class Expression(NamedTuple):
    text: str
    scalar: str = ""
    """The type of its components. It is empty for a struct, and for a literal of no type. A matrix
    of more than four rows, which HLSL lacks, has its own type here."""


def _scalar_in(type_name: str) -> str:
    if TALL_MATRIX.fullmatch(type_name):
        return type_name
    is_type = re.fullmatch(_TYPE, type_name)
    return re.findall(_SCALAR, type_name)[0] if is_type else ""


class ExpressionRewriter(abc.ABC):
    """Each hook gets operands that are rewritten already, and returns the text for the whole."""

    @abc.abstractmethod
    def binary(self, left: Expression, sign: str, right: Expression, scalar: str) -> str: ...

    @abc.abstractmethod
    def subscript(self, base: str, index: str) -> str: ...

    @abc.abstractmethod
    def built_in(self, name: str, scalar: str) -> str:
        """The function to call, for arguments of that type."""

    @abc.abstractmethod
    def computed(self, result: Expression) -> str:
        """For the result of any operator, conversion or built-in function."""

    def rewrite(self, code: str) -> str:
        self._scalars = {name: _scalar_in(kind) for kind, name in _DECLARATION.findall(code)}
        self._own_functions = set(re.findall(r"^\w.* (\w+)\(.*\)$", code, re.MULTILINE))
        self._tokens: list[tuple[str, str]] = [("", ""), *reversed(_TOKEN.findall(code))]
        return self._until("")[0]

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[-1 - ahead][1] if ahead < len(self._tokens) else ""

    def _take(self) -> str:
        return self._tokens.pop()[1]

    def _until(self, closer: str) -> tuple[str, list[Expression]]:
        """Any text, and the expressions that stand in it."""
        parts, found = list[str](), list[Expression]()
        while True:
            space, token = self._tokens[-1]
            parts.append(space)
            if token in (closer, ""):
                self._take()
                return "".join(parts), found
            if token in _KEYWORDS or not re.match(r"\w|[-+!~(]$", token):
                parts.append(self._take())
                if token == "[":
                    parts += self._until("]")[0], "]"
            else:
                found.append(self._binary(0))
                parts.append(found[-1].text)

    def _result(self, text: str, scalar: str) -> Expression:
        return Expression(self.computed(Expression(text, scalar)), scalar)

    def _binary(self, lowest: int) -> Expression:
        left = self._unary()
        while (level := _PRECEDENCE.get(self._peek(), -1)) >= lowest and self._peek(1) != "=":
            sign, right = self._take(), self._binary(level + 1)
            scalar = "bool" if sign in _GIVE_BOOLS else left.scalar or right.scalar
            left = self._result(self.binary(left, sign, right, scalar), scalar)
        return left

    def _unary(self) -> Expression:
        if self._peek() in ("-", "+", "!", "~"):
            sign, operand = self._take(), self._unary()
            return self._result(f"{sign} {operand.text}", "bool" if sign == "!" else operand.scalar)
        if self._peek() == "(" and self._peek(2) == ")" and (scalar := _scalar_in(self._peek(1))):
            cast = "".join(self._take() for _ in range(3))
            return self._result(cast + self._unary().text, scalar)
        value = self._primary()
        steps: dict[str, Callable[[Expression], Expression]] = {".": self._member, "[": self._item}
        while self._peek() in steps and "\n" not in self._tokens[-1][0]:
            value = steps[self._take()](value)
        return value

    def _member(self, owner: Expression) -> Expression:
        name = self._take()
        call = f"{self._take()}{self._until(')')[0]})" if self._peek() == "(" else ""
        scalar = "uint" if call else self._scalars.get(name, owner.scalar)
        return Expression(f"{owner.text}.{name}{call}", scalar)

    def _item(self, base: Expression) -> Expression:
        scalar = TALL_MATRIX.sub(r"\1", base.scalar)
        return Expression(self.subscript(base.text, self._until("]")[0]), scalar)

    def _primary(self) -> Expression:
        if self._peek() in (")", "]", ";", ""):  # As after the `>` of a template.
            return Expression("")
        name = self._take()
        if name == "(":
            text, inner = self._until(")")
            return Expression(f"({text})", inner[-1].scalar if inner else "")
        if name[:1].isdigit():
            return Expression(name, _SUFFIXES.get(name.lower().lstrip("0123456789.e+-"), ""))
        if self._peek() != "(":
            return Expression(name, self._scalars.get(name, ""))
        self._take()
        text, arguments = self._until(")")
        if scalar := _scalar_in(name):
            return self._result(f"{name}({text})", scalar)
        if name in self._own_functions:
            return Expression(f"{name}({text})", self._scalars.get(name, ""))
        scalar = next((x.scalar for x in arguments[name == "select" :] if x.scalar), "")
        return self._result(f"{self.built_in(name, scalar)}({text})", _RESULTS.get(name, scalar))
