"""Rewrites users' loops and branches so that they miss known faults of `bwd_diff`.

    [MaxIters(9)] for (int t = -reach; t <= reach; t++) total += x;

becomes

    { int t = -reach; enterLoop_(t); enterLoop_(total); begin_();
      [MaxIters(9)] for (; t <= reach; t++) total += x;
      leaveLoop_(total); }

`users/loops.slang` says why. Its overloads pick the variables whose types need the calls.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slang_inductor.functions import statements
from slang_inductor.functions.statements import Loop, Variable, Variables, is_argument, is_assigned
from slang_inductor.functions.tokens import Tokens

_FROM_A_LITERAL = re.compile(r"(?:\w+ )?(\w+) = (?:- )?\d\w*")
_COUNTS_UP = re.compile(
    r"for \( \w+ (\w+) = \d+ ; \1 (?P<sign><=?) (?P<end>\w+) ; (\1 \+\+|\+\+ \1|\1 \+= \d+)"
)
_MOST_UNROLLED = 8


class _Edit(NamedTuple):
    start: int
    rank: int
    """Among those that start there."""
    stop: int
    text: str


def repaired(text: str) -> str:
    tokens = Tokens(text)
    variables, loops = statements.variables(tokens), [*statements.loops(tokens)]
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
            if body & statements.BRANCHES and not body & {"__intrinsic_asm", "__target_switch"}:
                yield _Edit(tokens.end(opening), -1, tokens.end(opening), " begin_();")


def _equal_limits(tokens: Tokens, variables: Variables, loops: list[Loop]) -> Iterator[_Edit]:
    """Slang saves an inner loop's values in an array of [outer][inner] items, and indexes it the
    other way round. So all loops of a nest get the largest limit among them.
    """
    nests: list[list[Loop]] = []
    for loop in loops:
        if not nests or loop.keyword > nests[-1][0].last:
            nests.append([])
        nests[-1].append(loop)
    for nest in nests:
        limits = {loop: limit for loop in nest if (limit := _limit(tokens, variables, loop))}
        if len(set(limits.values())) < 2:
            continue
        # That may take much memory, which unrolling the short ones saves.
        new = {loop: "ForceUnroll" for loop in limits if _is_short(tokens, loop)}
        distinct = sorted({limit for loop, limit in limits.items() if loop not in new})
        if all(each.isdecimal() for each in distinct):
            distinct = [max(distinct, key=int, default="")]
        largest = functools.reduce(lambda a, b: f"(({a}) > ({b}) ? ({a}) : ({b}))", distinct)
        for loop in limits:
            attribute, at = new.get(loop, f"MaxIters({largest})"), tokens.starts[loop.keyword]
            if loop.limit is None:
                yield _Edit(at, 1, at, f"[{attribute}] ")
            else:
                stop = tokens.end(tokens.partner[loop.limit])
                yield _Edit(tokens.starts[loop.limit - 1], 0, stop, attribute)


def _counts_up(tokens: Tokens, loop: Loop) -> re.Match[str] | None:
    closing = tokens.partner.get(loop.keyword + 1, 0)
    return _COUNTS_UP.fullmatch(" ".join(tokens[loop.keyword : closing]))


def _is_short(tokens: Tokens, loop: Loop) -> bool:
    if not ((found := _counts_up(tokens, loop)) and found["end"].isdecimal()):
        return False
    body = range(tokens.partner[loop.keyword + 1], loop.last)
    is_disturbed = any(tokens[at] == found[1] and is_assigned(tokens, at) for at in body)
    return int(found["end"]) <= _MOST_UNROLLED and not is_disturbed


def _limit(tokens: Tokens, variables: Variables, loop: Loop) -> str | None:
    """Slang works out the limit of a loop that counts up to a constant."""
    if loop.limit is not None:
        return " ".join(tokens[loop.limit + 1 : tokens.partner.get(loop.limit, 0)])
    found = _counts_up(tokens, loop) if loop.first == loop.keyword else None
    if not found or found["end"] in variables:
        return None
    return found["end"] if found["sign"] == "<" else f"{found['end']} + 1"


def _edits(text: str, tokens: Tokens, variables: Variables, loop: Loop) -> Iterator[_Edit]:
    at, within = loop.keyword, range(loop.keyword, loop.last)
    assigned = dict.fromkeys(tokens[n] for n in within if is_assigned(tokens, n))
    passed = dict.fromkeys(tokens[n] for n in within if is_argument(tokens, n))

    def visible(names: Iterable[str], place: int) -> dict[str, Variable]:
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
