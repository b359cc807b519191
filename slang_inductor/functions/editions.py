"""The text of a user's files that Slang is given for one function."""

import re
from collections.abc import Iterable, Sequence

from slang_inductor.functions import loops, updates
from slang_inductor.functions.outline import Declaration, Outline

# Slang takes about a millisecond and 100 KB for each function, whether it is called or not.
_WORTH_LEAVING_OUT = 50

_ATTRIBUTES = re.compile(r'//.*|"(?:\\.|[^"\\\n])*"|(?P<list>\[[^\[\]]*\])')
_OF_AN_ENTRY_POINT = re.compile(
    r'\b(?:[Ss]hader(?=\s*\(\s*")|numthreads|NumThreads)\s*\((?:[^()]|\([^()]*\))*\)'
)


def without_entry_points(text: str) -> str:
    """Slang checks each against the target, though none is ever called here."""

    def demoted(found: re.Match[str]) -> str:
        return _OF_AN_ENTRY_POINT.sub(harmless, found[0]) if found["list"] else found[0]

    def harmless(found: re.Match[str]) -> str:
        return "NotAnEntryPoint_" + "\n" * found[0].count("\n")

    return _ATTRIBUTES.sub(demoted, text) if _OF_AN_ENTRY_POINT.search(text) else text


def tailored(texts: Sequence[str], outline: Outline, words: Iterable[str], mode: str) -> list[str]:
    """Without the functions that those words do not lead to. Lines keep their numbers."""
    words = set(words)
    needless = outline.needless_for(words)
    edits: dict[Declaration, str] = {}
    if len(needless) >= _WORTH_LEAVING_OUT:
        edits = {each: "\n" * texts[each.file][each.span].count("\n") for each in needless}
    writers = set() if mode == "value" else updates.writing_functions(texts)
    for each in () if mode == "value" else outline.reached_from(words):
        if any("Differentiable" in word or word in outline.macros for word in each.words):
            text = updates.settled(texts[each.file][each.span], writers)
            edits[each] = loops.repaired(text) if mode == "backward" else text

    pieces: list[list[str]] = [[] for _ in texts]
    done = [0] * len(texts)
    for each in sorted(edits, key=lambda each: each.span.start):
        pieces[each.file] += [texts[each.file][done[each.file] : each.span.start], edits[each]]
        done[each.file] = each.span.stop
    return ["".join([*own, text[at:]]) for own, text, at in zip(pieces, texts, done, strict=True)]
