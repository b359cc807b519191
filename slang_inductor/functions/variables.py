"""Rewrites the declarations of a module's variables that a caller gives values to."""

import itertools
import re
from collections.abc import Mapping, Sequence

from slang_inductor.errors import ArgumentError
from slang_inductor.functions.outline import Outline
from slang_inductor.functions.tokens import Tokens
from slang_inductor.toolchain.workspace import RENAMED


def redeclared(
    texts: Sequence[str], outline: Outline, types: Mapping[str, str], constants: Mapping[str, str]
) -> list[str]:
    """Each shader parameter in `types` becomes a static. Lines keep their numbers."""
    edited, missing = [*texts], {*types, *constants}
    for each in reversed(outline.declarations) if missing else ():
        text = texts[each.file][each.span]
        tokens = Tokens(text)
        head = [tokens[at] for at in tokens.level(0, len(tokens))]
        names = declared(head)
        if names and names[0] in constants and "extern" in head:
            kind = re.sub(r"\bextern\b|(=[^;]*)?;", "", " ".join(tokens))
            new = f"{kind} = {constants[names[0]]};"
        elif names and "static" not in head and all(name in types for name in names):
            marks = "public static" if "public" in head else "static"
            new = " ".join(f"{marks} {types[name]} {name};" for name in names)
        else:
            continue
        whole, new = edited[each.file], new + "\n" * text.count("\n")
        edited[each.file] = whole[: each.span.start] + new + whole[each.span.stop :]
        missing -= set(names)
    for name in missing:
        wanted = "an `extern static const`" if name in constants else "a shader parameter"
        raise ArgumentError(
            f"{RENAMED.sub('', name)} is not {wanted} with a declaration of its own, outside any "
            "macro or cbuffer."
        )
    return edited


def declared(head: Sequence[str]) -> list[str]:
    """The variables of a declaration, from its tokens outside brackets."""
    names, depth, ended = [], 0, False
    for before, word in itertools.pairwise(head) if head[-1] == ";" else ():
        depth += (word == "<") - (word == ">")
        is_end = word in (";", ",", "=", ":", "[") and not depth
        if (
            is_end
            and not ended
            and before.isidentifier()
            and (word != "[" or _is_last(head, before))
        ):
            names.append(before)
            ended = True
        ended = ended and (word != "," or bool(depth))
    return names


def _is_last(head: Sequence[str], word: str) -> bool:
    """In `float x[3];` the brackets follow the name, and in `float[3] x;` the type."""
    after = [each for each in head[head.index(word) + 1 :] if each != "["]
    return not after[0].isidentifier()
