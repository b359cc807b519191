"""Indented lines of Slang."""

import contextlib
from collections.abc import Iterator


class Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def line(self, text: str = "") -> None:
        self._lines.append("    " * self._depth + text if text else "")

    @contextlib.contextmanager
    def block(self, head: str | None) -> Iterator[None]:
        """Braces under `head`. With None there is no block, and the lines stay where they are."""
        if head is None:
            yield
            return
        if head:
            self.line(head)
        self.line("{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"
