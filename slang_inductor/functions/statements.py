"""The loops and the local variables in Slang text, as far as its tokens show them."""

import collections
import re
from collections.abc import Iterator
from dataclasses import dataclass

from slang_inductor.functions.tokens import Tokens

_LOOPS = ("for", "while", "do")
_NOT_TYPES = {"return", "else", "do", "case", "break", "no_diff", "is", "as", "throw", "try"}
_NOT_SCALARS = re.compile(r"(float|half|double|u?int|bool)[1-4](x\d)?|bool|\w*TensorView")
_TYPES_WITH_FIELDS = {"struct", "class", "extension", "interface"}
BRANCHES = {"if", "switch", "?", "&&", "||", "for", "while"}
CHANGES = {"=", "++", "--", "+=", "-=", "*=", "/=", "%="}


@dataclass(frozen=True)
class Variable:
    scope: range
    may_matter: bool
    """False for a constant, and for what is plainly no scalar."""
    is_counter: bool
    """Whether the head of a `for` declares it."""
    has_derivative: bool
    """False for a constant, a view, and what is marked `no_diff`."""


Variables = dict[str, list[Variable]]


@dataclass(frozen=True)
class Loop:
    first: int
    """Of its attributes."""
    keyword: int
    last: int
    limit: int | None
    """The bracket after its `MaxIters`."""


def loops(tokens: Tokens) -> Iterator[Loop]:
    """Those that are not unrolled."""
    tails = set[int]()
    for at, word in enumerate(tokens):
        if word == "do":
            tails.add(_last_of_statement(tokens, at + 1) + 1)
        if word in _LOOPS and at not in tails:
            first, last = _first_of_attributes(tokens, at), _last_of_statement(tokens, at)
            limits = (n + 1 for n in range(first, at) if tokens[n : n + 2] == ["MaxIters", "("])
            if "ForceUnroll" not in tokens[first:at] and tokens[last] in (";", "}"):
                yield Loop(first, at, last, next(limits, None))


def is_assigned(tokens: Tokens, at: int) -> bool:
    before, after = tokens.at(at - 1), tokens.at(at + 1)
    return before not in (".", "->", "::") and (after in CHANGES or before in ("++", "--"))


def is_argument(tokens: Tokens, at: int) -> bool:
    return tokens.at(at - 1) in ("(", ",") and tokens.at(at + 1) in (",", ")")


def _first_of_attributes(tokens: Tokens, at: int) -> int:
    """Labels, and macros that stand for attributes, must stay next to their loop too."""
    while True:
        word, opening = tokens.at(at - 1), tokens.partner.get(at - 1, 0)
        if word == "]":
            at = opening
        elif word == ")" and tokens.at(opening - 1) not in ("if", *_LOOPS):
            at = opening - 1
        elif word == ":" and tokens.at(at - 3) in ";{}]" and tokens.at(at - 2) != "default":
            at -= 2
        elif word.isidentifier() and word not in ("else", "do"):
            at -= 1
        else:
            return max(at, 0)


def _last_of_statement(tokens: Tokens, at: int) -> int:
    while True:
        word = tokens.at(at)
        if word == "{":
            return tokens.partner.get(at, len(tokens) - 1)
        if word == "[" or word.startswith("#"):
            at = tokens.partner.get(at, at) + 1
        elif word.isidentifier() and tokens.at(at + 1) == ":":
            at += 2
        elif word in ("for", "while", "switch"):
            at = tokens.partner.get(at + 1, at) + 1
        elif word == "if":
            last = _last_of_statement(tokens, tokens.partner.get(at + 1, at) + 1)
            if tokens.at(last + 1) != "else":
                return last
            at = last + 2
        elif word == "do":
            return tokens.next_of(_last_of_statement(tokens, at + 1) + 1, ";")
        else:
            return tokens.next_of(at, ";")


def variables(tokens: Tokens, with_arrays: bool = False) -> Variables:
    """The parameters and locals whose type is one word. An inner one comes after an outer."""
    found = collections.defaultdict(list)
    for at in range(1, len(tokens) - 1):
        kind, name, after = tokens[at - 1 : at + 2]
        ends_a_name = after in ("=", ";", ",", ")", ":") or (with_arrays and after == "[")
        is_type = kind.isidentifier() or (with_arrays and _ends_a_type(tokens, at - 1))
        if not (is_type and name.isidentifier() and ends_a_name):
            continue
        if kind in _NOT_TYPES or (opening := tokens.around[at]) not in tokens.partner:
            continue
        names, is_counter = [at], tokens.at(opening - 1) == "for"
        if tokens[opening] == "(" and not is_counter:
            body = tokens.next_of(opening, ";", "{")
            last = tokens.partner.get(body, at)
        elif _is_a_types_block(tokens, opening):
            continue
        else:
            is_block = tokens[opening] == "{"
            last = tokens.partner[opening] if is_block else _last_of_statement(tokens, opening - 1)
            names += [n + 1 for n in tokens.level(at, tokens.next_of(at, ";")) if tokens[n] == ","]
        modifiers = {*_modifiers(tokens, at)}
        is_constant = not modifiers.isdisjoint(("let", "const", "constexpr", "static"))
        has_derivative = not (is_constant or "no_diff" in modifiers or "TensorView" in kind)
        may_matter = not (is_constant or _NOT_SCALARS.fullmatch(kind))
        for each in names:
            found[tokens.at(each)].append(
                Variable(range(each, last + 1), may_matter, is_counter, has_derivative)
            )
    return found


def _ends_a_type(tokens: Tokens, at: int) -> bool:
    """As in `float[4]` and `vector<float, 3>`."""
    if tokens[at] == "]":
        return tokens.at(tokens.partner.get(at, 0) - 1).isidentifier()
    return tokens[at] == ">" and not {"vector", "matrix", "Array"}.isdisjoint(
        _modifiers(tokens, at)
    )


def _modifiers(tokens: Tokens, name: int) -> Iterator[str]:
    """The words before a name, back to the start of its declaration."""
    depth = int(tokens[name] == ">")
    while (word := tokens.at(name := name - 1)) not in ("", ";", "{", "}", "(", ")"):
        depth += (word in ("]", ">")) - (word in ("[", "<"))
        if word.isidentifier():
            yield word
        elif not depth and word not in ("[", "<"):
            return


def _is_a_types_block(tokens: Tokens, opening: int) -> bool:
    while (word := tokens.at(opening := opening - 1)) not in ("", ";", "{", "}"):
        if word in _TYPES_WITH_FIELDS:
            return True
    return False
