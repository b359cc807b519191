"""Which declarations of a user's files a function needs, judged by the names that each mentions.

It errs on the side of need: overloads count as one, and what it cannot read is always needed.
"""

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from slang_inductor.functions.tokens import Tokens, code_of

_TYPES = {"struct", "class", "interface", "enum"}
# Slang finds these without a mention of their name.
_IMPLICIT = {"operator", "export", "extern", "__extern_cpp", "__func_extension", "="}
_MACRO = re.compile(r"#\s*define\s+(\w+)(.*)", re.DOTALL)
_ATTACHED = re.compile(r"(?:Derivative|Substitute)Of\s*\(([^\]]*)\]")


@dataclass(frozen=True, eq=False)
class Declaration:
    file: int
    span: slice
    names: frozenset[str]
    """A mention of one of these leads to it. With none, everything does."""
    words: frozenset[str]
    is_plain_function: bool = False
    """Whether Slang can do without it where nothing leads to it."""


class Outline:
    def __init__(self, texts: Sequence[str]) -> None:
        files = [*map(Tokens, texts)]
        macros = (_MACRO.match(code_of(each)) for file in files for each in file if each[0] == "#")
        definitions = [found.groups() for found in macros if found]
        self.macros = {name for name, _ in definitions}
        # Before a function's name, these may stand for more than its attributes and its type.
        self._unreadable = {
            name
            for name, body in definitions
            if re.search(r"[;{}]|Of\b", body) or _words(body) & (self.macros | _IMPLICIT)
        }
        self.declarations = [
            self._declaration(number, texts[number], tokens, part)
            for number, tokens in enumerate(files)
            for part in _split(tokens)
        ]
        self._named = collections.defaultdict[str, list[Declaration]](list)
        for each in self.declarations:
            for name in each.names or [""]:
                self._named[name].append(each)

    def reached_from(self, words: Iterable[str]) -> set[Declaration]:
        found, seen = set[Declaration](), {"", *words}
        pending = list(seen)
        while pending:
            for each in set(self._named.get(pending.pop(), ())) - found:
                found.add(each)
                pending += each.words - seen
                seen |= each.words
        # A macro that pastes tokens can make any name.
        return set(self.declarations) if "##" in seen else found

    def needless_for(self, words: Iterable[str]) -> list[Declaration]:
        kept = self.reached_from({*words, *self._always_mentioned})
        return [each for each in self.declarations if each.is_plain_function and each not in kept]

    @functools.cached_property
    def _always_mentioned(self) -> set[str]:
        staying = (each for each in self.declarations if not each.is_plain_function)
        return {word for each in staying for word in each.words}

    def _declaration(self, file: int, text: str, tokens: Tokens, part: range) -> Declaration:
        span = slice(tokens.starts[part[0]], tokens.end(part[-1]))
        code = code_of(text[span])
        words = _words(code)
        make = functools.partial(Declaration, file, span, words=words)
        if macro := _MACRO.match(code):
            return make(frozenset() if "Of" in macro[2] else frozenset([macro[1]]))
        head = [tokens[at] for at in tokens.level(part.start, part.stop)]
        if head[-1] != "{" or _IMPLICIT.intersection(head):
            return make(frozenset())
        if kinds := [at for at, word in enumerate(head) if word in _TYPES]:
            is_readable = "(" not in head and not _ATTACHED.search(code)
            return make(frozenset(head[kinds[0] + 1 : kinds[-1] + 2] if is_readable else []))
        if head.count("(") != 1:
            return make(frozenset())
        *before, name = _without_generics(head[: head.index("(")]) or [""]
        if not before or name in self.macros or self._unreadable.intersection(before):
            return make(frozenset())
        primals = _words(" ".join(_ATTACHED.findall(code)))
        return make(primals | {name}, is_plain_function="#" not in code)


def _words(code: str) -> frozenset[str]:
    return frozenset(re.findall(r"\b[^\W\d]\w*|##", code))


def _without_generics(words: list[str]) -> list[str]:
    """`float3 f<T : A<B>>` becomes `float3 f`."""
    depth = 0
    for at in reversed(range(len(words))):
        if not depth and words[at] != ">":
            return words[: at + 1]
        depth += (words[at] == ">") - (words[at] == "<")
    return []


def _split(tokens: Tokens) -> Iterator[range]:
    """A declaration ends with its `;` or its block. A namespace's are listed one by one."""
    start = 0
    while start < len(tokens):
        last = start
        if tokens[start][0] not in "#}":
            last = tokens.next_of(start, ";", "{")
            if tokens[last] == "{" and "namespace" not in tokens[start:last]:
                last = tokens.partner.get(last, len(tokens) - 1)
        yield range(start, last + 1)
        start = last + 1
