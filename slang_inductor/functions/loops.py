"""Steers users' loops and branches around faults of `bwd_diff`. `users/loops.slang` describes its own part.

    [MaxIters(9)] for (int t = -reach; t <= reach; t++) total += x;

becomes

    { int t = -reach; enterLoop_(t); enterLoop_(total); begin_();
      [MaxIters(9)] for (; t <= reach; t++) total += x;
      leaveLoop_(total); }

Slang's overloads then pick the variables whose types need it. A loop within a macro is not seen.
"""

import collections
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from slang_inductor.functions.tokens import Tokens

_LOOPS = ("for", "while", "do")
_BRANCHES = {"if", "switch", "?", "&&", "||", *_LOOPS}
_NOT_TYPES = {"return", "else", "do", "case", "break", "no_diff", "is", "as", "throw", "try"}
_NOT_SCALARS = re.compile(r"(float|half|double|u?int|bool)[1-4](x\d)?|bool|\w*TensorView")
_TYPES_WITH_FIELDS = {"struct", "class", "extension", "interface"}
_CHANGES = {"=", "++", "--", "+=", "-=", "*=", "/=", "%="}
_FROM_A_LITERAL = re.compile(r"(?:\w+ )?(\w+) = (?:- )?\d\w*")
_COUNTS_UP = re.compile(r"for \( \w+ (\w+) = \d+ ; \1 (?P<sign><=?) (?P<end>\w+) ;")


@dataclass(frozen=True)
class _Variable:
    scope: range
    may_matter: bool
    """False for a constant, and for what is plainly no scalar."""
    is_counter: bool
    """Whether the head of a `for` declares it."""


_Variables = dict[str, list[_Variable]]


class _Edit(NamedTuple):
    start: int
    rank: int
    """Among those that start there."""
    stop: int
    text: str


@dataclass(frozen=True)
class _Loop:
    first: int
    """Of its attributes."""
    keyword: int
    last: int
    limit: int | None
    """The bracket after its `MaxIters`."""


def repaired(text: str) -> str:
    tokens = Tokens(text)
    variables, loops = _variables(tokens), [*_loops(tokens)]
    edits = [*_beginnings(tokens), *_equal_limits(tokens, variables, loops)]
    for loop in loops:
        edits += _edits(text, tokens, variables, loop)
    pieces, done = [], 0
    for start, _, stop, new in sorted(edits):
        pieces += [text[done:start], new]
        done = stop
    return "".join([*pieces, text[done:]])


def _beginnings(tokens: Tokens) -> Iterator[_Edit]:
    """Of the differentiable functions that branch."""
    for at, word in enumerate(tokens):
        if word in ("Differentiable", "BackwardDifferentiable") and tokens.at(at - 1) in "[,":
            opening = tokens.next_of(tokens.around[at] or 0, "{", ";")
            body = set(tokens[opening : tokens.partner.get(opening, 0)])
            if body & _BRANCHES and not body & {"__intrinsic_asm", "__target_switch"}:
                yield _Edit(tokens.end(opening), -1, tokens.end(opening), " begin_();")


def _loops(tokens: Tokens) -> Iterator[_Loop]:
    """Those that are not unrolled."""
    tails = set[int]()
    for at, word in enumerate(tokens):
        if word == "do":
            tails.add(_last_of_statement(tokens, at + 1) + 1)
        if word in _LOOPS and at not in tails:
            first, last = _first_of_attributes(tokens, at), _last_of_statement(tokens, at)
            limits = (n + 1 for n in range(first, at) if tokens[n : n + 2] == ["MaxIters", "("])
            if "ForceUnroll" not in tokens[first:at] and tokens[last] in (";", "}"):
                yield _Loop(first, at, last, next(limits, None))


def _equal_limits(tokens: Tokens, variables: _Variables, loops: list[_Loop]) -> Iterator[_Edit]:
    """Slang saves an inner loop's values in an array of [outer][inner] items, and indexes it the
    other way round. So all loops of a nest get the largest limit among them.
    """
    nests: list[list[_Loop]] = []
    for loop in loops:
        if not nests or loop.keyword > nests[-1][0].last:
            nests.append([])
        nests[-1].append(loop)
    for nest in nests:
        limits = {loop: limit for loop in nest if (limit := _limit(tokens, variables, loop))}
        if len(distinct := sorted(set(limits.values()))) < 2:
            continue
        if all(each.isdecimal() for each in distinct):
            distinct = [max(distinct, key=int)]
        largest = functools.reduce(lambda a, b: f"(({a}) > ({b}) ? ({a}) : ({b}))", distinct)
        for loop in limits:
            if loop.limit is None:
                at = tokens.starts[loop.keyword]
                yield _Edit(at, 1, at, f"[MaxIters({largest})] ")
            else:
                stop = tokens.starts[tokens.partner[loop.limit]]
                yield _Edit(tokens.end(loop.limit), 0, stop, largest)


def _limit(tokens: Tokens, variables: _Variables, loop: _Loop) -> str | None:
    """Slang works out the limit of a loop that counts up to a constant."""
    if loop.limit is not None:
        return " ".join(tokens[loop.limit + 1 : tokens.partner.get(loop.limit, 0)])
    head = tokens[loop.keyword : tokens.partner.get(loop.keyword + 1, 0)]
    found = _COUNTS_UP.match(" ".join(head)) if loop.first == loop.keyword else None
    if not found or found["end"] in variables:
        return None
    return found["end"] if found["sign"] == "<" else f"{found['end']} + 1"


def _edits(text: str, tokens: Tokens, variables: _Variables, loop: _Loop) -> Iterator[_Edit]:
    at, within = loop.keyword, range(loop.keyword, loop.last)
    assigned = dict.fromkeys(tokens[n] for n in within if _is_assigned(tokens, n))
    passed = dict.fromkeys(tokens[n] for n in within if _is_argument(tokens, n))

    def visible(names: Iterable[str], place: int) -> dict[str, _Variable]:
        inmost = {n: v for n in names for v in variables.get(n, ()) if place in v.scope}
        return {name: each for name, each in inmost.items() if each.may_matter}

    before, after, counters = "", "", [*visible(assigned, at)] if loop.limit else []
    if loop.limit and tokens[at] == "for":
        end = tokens.next_of(at + 2, ";")
        if literal := _FROM_A_LITERAL.fullmatch(" ".join(tokens[at + 2 : end])):
            counters = [name for name in counters if name != literal[1]]
        else:
            start, stop = tokens.end(at + 1), tokens.starts[end]
            before, counters = f"{text[start:stop]};", [*visible(assigned, end)]
            yield _Edit(start, 0, stop, "")
    if loop.limit and (test := _test_in_the_body(tokens, at)):
        yield from test
        after = " }"
    # An argument may be `inout`. But an outer loop could not be unrolled if we wrote its counter.
    maybe = {name: each for name, each in visible(passed, at).items() if not each.is_counter}
    before += "".join(f" enterLoop_({name});" for name in counters)
    after += "".join(f" leaveLoop_({name});" for name in visible(assigned, at) | maybe)
    start, stop = tokens.starts[loop.first], tokens.end(loop.last)
    yield _Edit(start, 0, start, f"{{ {before} begin_(); ")
    # Where two loops end together, the inner one closes first.
    yield _Edit(stop, -at - 1, stop, f"{after} }}")


def _test_in_the_body(tokens: Tokens, at: int) -> list[_Edit]:
    """Slang's compiler fails on the reverse of a loop that has a branch in it and no step.

    `while (test) body` becomes `for (;;) { if (!(test)) break; body`, and the caller closes it.
    """
    if tokens[at] == "do" or (closing := tokens.partner.get(at + 1)) is None:
        return []
    if tokens[at] == "while":
        start, stop, head, last = tokens.starts[at], tokens.end(at + 1), "for (;;)", closing
    else:
        first, last = tokens.next_of(at + 2, ";"), closing - 1
        if tokens[last] != ";" or last == first + 1:
            return []
        start, stop, head = tokens.end(first), tokens.end(first), ";)"
    return [
        _Edit(start, 1, stop, f"{head} {{ if (!("),
        _Edit(tokens.starts[last], 0, tokens.end(closing), ")) break;"),
    ]


def _is_assigned(tokens: Tokens, at: int) -> bool:
    before, after = tokens.at(at - 1), tokens.at(at + 1)
    return before not in (".", "->", "::") and (after in _CHANGES or before in ("++", "--"))


def _is_argument(tokens: Tokens, at: int) -> bool:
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


def _variables(tokens: Tokens) -> _Variables:
    """The parameters and locals whose type is one word. An inner one comes after an outer."""
    found = collections.defaultdict(list)
    for at in range(1, len(tokens) - 1):
        kind, name, after = tokens[at - 1 : at + 2]
        if not (kind.isidentifier() and name.isidentifier() and after in ("=", ";", ",", ")", ":")):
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
        is_constant = not {"let", "const", "constexpr", "static"}.isdisjoint(_modifiers(tokens, at))
        may_matter = not (is_constant or _NOT_SCALARS.fullmatch(kind))
        for each in names:
            found[tokens.at(each)].append(_Variable(range(each, last + 1), may_matter, is_counter))
    return found


def _modifiers(tokens: Tokens, name: int) -> Iterator[str]:
    while (word := tokens.at(name := name - 1)).isidentifier():
        yield word


def _is_a_types_block(tokens: Tokens, opening: int) -> bool:
    while (word := tokens.at(opening := opening - 1)) not in ("", ";", "{", "}"):
        if word in _TYPES_WITH_FIELDS:
            return True
    return False
