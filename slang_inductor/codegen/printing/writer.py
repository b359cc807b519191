"""Indented lines of Slang, under the imports that they need."""

import contextlib
from collections.abc import Iterator


class Writer:
    def __init__(self) -> None:
        self.modules: set[str] = set()
        """To import. Slang's time grows with what it links, so each is added where it is used."""
        self.shared: dict[str, int] = {}
        """The bytes of each array in shared memory. Calls with the same arguments use one."""
        self._lines: list[str] = []
        self._depth = 0

    @classmethod
    def for_shader(cls, *modules: str) -> "Writer":
        out = cls()
        out.modules.update(("elements", "launch", "storage", *modules))
        return out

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
        imports = [f"import {module};" for module in sorted(self.modules)]
        return "\n".join([*imports, "", *self._lines] if imports else self._lines) + "\n"
