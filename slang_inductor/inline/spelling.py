"""Text that is safe and tidy in Slang: identifiers, comments and long lines."""

import itertools
import re
import textwrap
from collections.abc import Iterable

WIDTH = 100

# Slang's keywords and modifiers, and the types and attributes that generated code may need.
_RESERVED = """as associatedtype break case catch cbuffer centroid class coherent column_major
    const continue default defer detach discard do dyn each else enum expand export extension
    extern false for func functype get globallycoherent groupshared if implementing import in
    indices inline inout interface internal is let line lineadj linear module namespace new
    no_diff nointerpolation none noperspective nullptr operator out override packoffset param
    payload point precise primitives private property public readonly ref register require
    restrict return row_major sample set shared sizeof snorm some static struct switch syntax
    tbuffer this This throw throws triangle triangleadj true try typealias typedef uniform unorm
    using var vertices void volatile where while writeonly alignof countof bwd_diff fwd_diff
    vector matrix string Array Differentiable DifferentialPair ForceUnroll StructuredBuffer"""
_NUMERIC = re.compile(r"(bool|half|float|double|u?int(\d+_t)?)([1-4](x[1-4])?)?")


def is_free(name: str) -> bool:
    """Whether it is an identifier that means nothing to Slang's parser."""
    is_identifier = bool(re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name))
    return is_identifier and name not in _RESERVED.split() and not _NUMERIC.fullmatch(name)


class Identifiers:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    def new(self, *wishes: str) -> str:
        """The first wish that can be had, or else the last with a number.

        >>> names = Identifiers(["sin"])
        >>> names.new("net.0"), names.new("net_0"), names.new("sin", "a*/b"), names.new("0")
        ('net_0', 'net_0_2', 'a_b', 'layer0')
        """
        stems = ["_".join(re.findall(r"[A-Za-z0-9]+", each))[:48] or "value" for each in wishes]
        stems = [each if each[0].isalpha() else f"layer{each}" for each in stems]
        numbered = (f"{stems[-1].rstrip('_')}_{number}" for number in itertools.count(2))
        name = next(x for x in itertools.chain(stems, numbered) if self._can_have(x))
        self._taken.add(name)
        return name

    def _can_have(self, name: str) -> bool:
        return is_free(name) and name not in self._taken


def comment(text: str, width: int = WIDTH, lines: int = 2) -> list[str]:
    r"""A backslash would carry a comment into the next line.

    >>> comment("a\nb\\")
    ['// a b/']
    """
    plain = re.sub(r"[^ -~]", "?", " ".join(text.split())).replace("\\", "/")
    return [f"// {x}" for x in textwrap.wrap(plain, width - 3, max_lines=lines, placeholder=" ...")]


def wrapped(statement: str, width: int) -> list[str]:
    """It is broken within as few brackets as may be.

    >>> wrapped("let y = f(a, g(b, c));", 19)
    ['let y = f(a,', '    g(b, c));']
    """
    lines: list[str] = []
    indent = statement.removesuffix(statement.lstrip()) + "    "
    while len(statement) > width:
        depths = [*itertools.accumulate((x in "([") - (x in ")]") for x in statement)]
        spaces = [x.start() for x in re.finditer(r"(?<=[,+*/-]) ", statement[: width + 1])]
        if not (spaces := [at for at in spaces if at > width // 3]):
            break
        cut = max(spaces, key=lambda at: (-depths[at], statement[at - 1] not in "*/", at))
        lines.append(statement[:cut])
        statement = indent + statement[cut + 1 :]
    return [*lines, statement]
