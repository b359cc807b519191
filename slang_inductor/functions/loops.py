"""Steers users' loops around two faults of `bwd_diff`, which `users/loops.slang` describes.

    [MaxIters(9)] for (int t = -reach; t <= reach; t++) total += x;

becomes

    { int t = -reach; enterLoop_(t); enterLoop_(total);
      [MaxIters(9)] for (; t <= reach; t++) total += x;
      leaveLoop_(total); }

Slang's overloads then pick the variables whose types need it. A loop within a macro is not seen.
"""

import collections
import re
from collections.abc import Iterator
from dataclasses import dataclass

from slang_inductor.functions.tokens import Tokens

_LOOPS = ("for", "while", "do")
_NOT_TYPES = {"return", "else", "do", "case", "break", "no_diff", "is", "as", "throw", "try"}
_NOT_SCALARS = re.compile(r"(float|half|double|u?int|bool)[1-4](x\d)?|bool|\w*TensorView")
_TYPES_WITH_FIELDS = {"struct", "class", "extension", "interface"}
_CHANGES = {"=", "++", "--", "+=", "-=", "*=", "/=", "%="}
_FROM_A_LITERAL = re.compile(r"(?:\w+ )?(\w+) = (?:- )?\d\w*")


@dataclass(frozen=True)
class _Variable:
    scope: range
    may_matter: bool
    """False for a constant, and for what is plainly no scalar."""


def repaired(text: str) -> str:
    tokens = Tokens(text)
    variables, edits, tails = _variables(tokens), list[tuple[int, int, int, str]](), set[int]()
    for at, word in enumerate(tokens):
        if word == "do":
            tails.add(_last_of_statement(tokens, at + 1) + 1)
        if word in _LOOPS and at not in tails:
            edits += _edits(text, tokens, variables, at)
    pieces, done = [], 0
    for start, _, stop, new in sorted(edits):
        pieces += [text[done:start], new]
        done = stop
    return "".join([*pieces, text[done:]])


def _edits(
    text: str, tokens: Tokens, variables: dict[str, list[_Variable]], loop: int
) -> Iterator[tuple[int, int, int, str]]:
    """Each has its start, its rank among those that start there, its stop and its text."""
    first, last = _first_of_attributes(tokens, loop), _last_of_statement(tokens, loop)
    attributes = tokens[first:loop]
    if "ForceUnroll" in attributes or tokens[last] not in (";", "}"):
        return
    changed = dict.fromkeys(tokens[at] for at in range(loop, last) if _may_change(tokens, at))

    def known_at(place: int) -> list[str]:
        visible = {n: [v for v in variables.get(n, ()) if place in v.scope] for n in changed}
        return [name for name, found in visible.items() if found and found[-1].may_matter]

    start, counters = "", known_at(loop) if "MaxIters" in attributes else []
    if "MaxIters" in attributes and tokens[loop] == "for":
        end = tokens.next_of(loop + 2, ";")
        if literal := _FROM_A_LITERAL.fullmatch(" ".join(tokens[loop + 2 : end])):
            counters = [name for name in counters if name != literal[1]]
        else:
            within = tokens.end(loop + 1), tokens.starts[end]
            start, counters = f"{text[slice(*within)]};", known_at(end)
            yield within[0], 0, within[1], ""
    before = start + "".join(f" enterLoop_({name});" for name in counters)
    after = "".join(f" leaveLoop_({name});" for name in known_at(loop))
    if before or after:
        yield tokens.starts[first], 0, tokens.starts[first], f"{{ {before} "
        # Where two loops end together, the inner one closes first.
        yield tokens.end(last), -loop - 1, tokens.end(last), f"{after} }}"


def _may_change(tokens: Tokens, at: int) -> bool:
    """A whole argument may be an `inout` one."""
    before, after = tokens.at(at - 1), tokens.at(at + 1)
    is_argument = before in ("(", ",") and after in (",", ")")
    return before not in (".", "->", "::") and (
        after in _CHANGES or before in ("++", "--") or is_argument
    )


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


def _variables(tokens: Tokens) -> dict[str, list[_Variable]]:
    """The parameters and locals whose type is one word. An inner one comes after an outer."""
    found = collections.defaultdict(list)
    for at in range(1, len(tokens) - 1):
        kind, name, after = tokens[at - 1 : at + 2]
        if not (kind.isidentifier() and name.isidentifier() and after in ("=", ";", ",", ")", ":")):
            continue
        if kind in _NOT_TYPES or (opening := tokens.around[at]) not in tokens.partner:
            continue
        names = [at]
        if tokens[opening] == "(" and tokens.at(opening - 1) != "for":
            body = tokens.next_of(opening, ";", "{")
            last = tokens.partner.get(body, at)
        elif _is_a_types_block(tokens, opening):
            continue
        else:
            is_block = tokens[opening] == "{"
            last = tokens.partner[opening] if is_block else _last_of_statement(tokens, opening - 1)
            names += [n + 1 for n in tokens.level(at, tokens.next_of(at, ";")) if tokens[n] == ","]
        is_constant = not {"let", "const", "static"}.isdisjoint(_modifiers(tokens, at))
        may_matter = not (is_constant or _NOT_SCALARS.fullmatch(kind))
        for each in names:
            found[tokens.at(each)].append(_Variable(range(each, last + 1), may_matter))
    return found


def _modifiers(tokens: Tokens, name: int) -> Iterator[str]:
    while (word := tokens.at(name := name - 1)).isidentifier():
        yield word


def _is_a_types_block(tokens: Tokens, opening: int) -> bool:
    while (word := tokens.at(opening := opening - 1)) not in ("", ";", "{", "}"):
        if word in _TYPES_WITH_FIELDS:
            return True
    return False
