"""Rewrites writes to a part of a variable, so that they miss a fault in both kinds of derivative.

    if (near) { shade = light; position.x = 0; }

becomes

    if (near) { shade = light; position.x = 0; settle_(position); }

Where branches meet, Slang may keep the updated `position` in the variable that it then gives
`shade`, and overwrite it before it is read. It never keeps the result of a call there.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from slang_inductor.functions import statements
from slang_inductor.functions.tokens import Tokens, code_of

_WITH_RESULTS = re.compile(r"(\w+)\s*(?:<[^(){};]*>)?\s*\([^(){};]*\b(?:in)?out\b")
_CONTROL = {"if", "for", "while", "switch"}
_WRITES = {*statements.CHANGES, "|=", "&=", "^="}


def writing_functions(texts: Iterable[str]) -> set[str]:
    """The names of those that have `out` or `inout` parameters."""
    own = (name for text in texts for name in _WITH_RESULTS.findall(code_of(text)))
    return {*own, "sincos", "modf"}


def settled(text: str, writers: Collection[str]) -> str:
    tokens = Tokens(text)
    if statements.BRANCHES.isdisjoint(tokens):
        return text
    loops = [range(loop.keyword, loop.last + 1) for loop in statements.loops(tokens)]
    variables = statements.variables(tokens, with_arrays=True)
    calls: dict[tuple[int, int], dict[str, None]] = {}
    for at in _updated(tokens, writers):
        name = tokens[at]
        visible = [each for each in variables.get(name, ()) if at in each.scope[1:]]
        if visible and visible[-1].has_derivative and (statement := _statement(tokens, at)):
            # A loop that fills an array would copy all of it each time.
            may_be_long = tokens[at + 1] == "[" and any(at in loop for loop in loops)
            call = f" {'settleVector_' if may_be_long else 'settle_'}({name});"
            calls.setdefault(statement, {})[call] = None
    insertions = []
    for (first, last), added in calls.items():
        is_in_a_block = tokens.at(first - 1)[:1] in ("{", "}", ";", ":", "#")
        insertions.append((tokens.end(last), "".join(added) + ("" if is_in_a_block else " }")))
        insertions += [] if is_in_a_block else [(tokens.starts[first], "{ ")]
    for place, new in sorted(insertions, reverse=True):
        text = text[:place] + new + text[place:]
    return text


def _updated(tokens: Tokens, writers: Collection[str]) -> Iterator[int]:
    """The names before a field or an index that is assigned, or passed to one of `writers`."""
    for at, word in enumerate(tokens):
        if not word.isidentifier() or tokens.at(at - 1) in (".", "->", "::"):
            continue
        end = at + 1
        while tokens.at(end) == "." or (tokens.at(end) == "[" and end in tokens.partner):
            end = end + 2 if tokens[end] == "." else tokens.partner[end] + 1
        is_assigned = tokens.at(end) in _WRITES or tokens.at(at - 1) in ("++", "--")
        is_argument = tokens.at(at - 1) in ("(", ",") and tokens.at(end) in (",", ")")
        is_passed = is_argument and tokens.at((tokens.around[at] or 0) - 1) in writers
        if end > at + 1 and (is_assigned or is_passed):
            yield at


def _statement(tokens: Tokens, at: int) -> tuple[int, int] | None:
    """Its first and last token. Nothing can follow the head of a loop or a branch, or a return."""
    while (opening := tokens.around[at]) is not None and tokens[opening] != "{":
        if tokens.at(opening - 1) in _CONTROL:
            return None
        at = opening
    first = at
    while (before := tokens.at(first - 1)) not in ("", "{", "}", ";", "else", "do"):
        opening = tokens.partner.get(first - 1, first - 1)
        if before.startswith("#") or (before == ")" and tokens.at(opening - 1) in _CONTROL):
            break
        first = opening
    while tokens[first] in ("case", "default"):
        first = tokens.next_of(first, ":") + 1
    last = tokens.next_of(at, ";", "}")
    return (first, last) if tokens[last] == ";" and tokens[first] != "return" else None
