"""The part of a Slang file that some names need, with its comments."""

import re
from collections.abc import Iterable

from slang_inductor.functions import variables
from slang_inductor.functions.outline import Outline
from slang_inductor.functions.tokens import Tokens


def words_of(text: str) -> set[str]:
    return set(re.findall(r"\b[^\W\d]\w*", text))


def excerpt(text: str, names: Iterable[str]) -> str:
    """
    >>> print(excerpt("uniform int a; static int b; int f() { return b; } int g() {}", ["f"]))
    static int b; int f() { return b; }
    """
    outline, names = Outline([text]), set(names)
    reached = outline.reached_from(names)
    kept, end, was_kept = [], 0, False
    for each in outline.declarations:
        tokens = Tokens(text[each.span])
        head = [tokens[at] for at in tokens.level(0, len(tokens))]
        # An outline keeps every variable, and the rest of a shader's are not wanted here.
        own = set() if "typealias" in head else {*variables.declared(head)}
        is_used = not own or own & names or any(own & x.words for x in reached if x is not each)
        was_kept = was_kept if head == [";"] else each in reached and bool(is_used)
        if was_kept and "cbuffer" not in head:
            kept.append(text[end : each.span.stop])
        end = each.span.stop
    return re.sub(r"\n\s*\n", "\n\n", "".join(kept)).strip()
