"""Slang text as tokens, with its brackets matched. Macros are not expanded."""

import re

_STRING = r'R"(?P<fence>\w*)\((?s:.*?)\)(?P=fence)"|"(?:\\(?s:.)|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\''
_COMMENT = r"//(?:\\\r?\n|.)*|/\*(?s:.*?)\*/"
# A directive is one token, to the end of its last line.
_TOKEN = re.compile(
    rf"(?P<comment>{_COMMENT})|{_STRING}|#(?:\\\r?\n|/\*(?s:.*?)\*/|.)*"
    r"|\d[\w.]*|\w+|\+\+|--|::|->|<<=?|&&|\|\||[-+*/%&|^<>=!]=|\S"
)
_NOT_CODE = re.compile(f"{_COMMENT}|{_STRING}")


def code_of(text: str) -> str:
    """Without comments and strings."""
    return _NOT_CODE.sub(" ", text)


class Tokens(list[str]):
    def __init__(self, text: str) -> None:
        super().__init__()
        self.starts: list[int] = []
        self.partner: dict[int, int] = {}
        """For each bracket that has one."""
        self.around: list[int | None] = []
        """For each token, the innermost bracket that is open."""
        opened: list[int] = []
        for at, found in enumerate(each for each in _TOKEN.finditer(text) if not each["comment"]):
            self.append(found[0])
            self.starts.append(found.start())
            self.around.append(opened[-1] if opened else None)
            if found[0] in ("(", "[", "{"):
                opened.append(at)
            elif opened and self[opened[-1]] + found[0] in ("()", "[]", "{}"):
                first = opened.pop()
                self.partner |= {first: at, at: first}

    def at(self, position: int) -> str:
        """Empty outside the text."""
        return self[position] if 0 <= position < len(self) else ""

    def end(self, position: int) -> int:
        """Where in the text that token ends."""
        return self.starts[position] + len(self[position])

    def level(self, start: int, stop: int) -> list[int]:
        """The positions in that range, without what lies within brackets or closes them."""
        positions = []
        while start < stop:
            positions.append(start)
            start = max(start, self.partner.get(start, start)) + 1
        return positions

    def next_of(self, start: int, *wanted: str) -> int:
        """The first of those that is not within further brackets, or else the last token."""
        while start < len(self) - 1 and self[start] not in wanted:
            start = max(start, self.partner.get(start, start)) + 1
        return min(start, len(self) - 1)
