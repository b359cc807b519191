"""Which layer or line of the user's an op came from. It names variables, and places errors."""

import ast
import functools
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import nn

from slang_inductor.exporting.refusals import LIBRARIES

_TARGET = re.compile(r"\(?(\w+)(?:\.append\(|\.\w+_\(|\[|[\w, *)]* [-+*/]?= )")


@dataclass(frozen=True)
class Provenance:
    """One call of a layer of `torch.nn`, or one statement in one call of the user's code."""

    name: str
    text: str = ""
    frame: FrameType | None = None
    place: str = field(default="", compare=False)


class Onlooker:
    def __init__(self, model: object) -> None:
        """It sees the frames below its maker's."""
        modules = model.named_modules() if isinstance(model, nn.Module) else ()
        self._paths = {id(each): path.replace("_orig_mod.", "") for path, each in modules}
        self._outer = {frame for frame, _ in traceback.walk_stack(sys._getframe())}

    def _frames(self) -> Iterator[FrameType]:
        stack = traceback.walk_stack(sys._getframe())
        return (frame for frame, _ in stack if frame not in self._outer)

    def provenance(self) -> Provenance:
        users = next((each for each in self._frames() if _is_users(each)), None)
        place = f"{users.f_code.co_filename}:{users.f_lineno}" if users else ""
        for frame in self._frames():
            owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
            path = self._paths.get(id(owner))
            if frame is users:
                text, target = _statement(frame.f_code.co_filename, frame.f_lineno)
                return Provenance(target or path or frame.f_code.co_name, text, frame, place)
            if isinstance(owner, nn.Module):
                kind = type(owner).__name__
                name = f"layer{path}" if path and path[0].isdigit() else path or kind.lower()
                text = f"{path}: " if path else ""
                return Provenance(name, f"{text}{kind}({owner.extra_repr()})", frame, place)
        return Provenance("value")

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """Of a variable or an attribute that holds it."""
        for frame in filter(_is_users, self._frames()):
            attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
            for scope in (frame.f_locals, attributes, frame.f_globals):
                if names := [name for name, value in scope.items() if value is tensor]:
                    return names[0]
        return None


def _is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(LIBRARIES)


@functools.lru_cache(16)
def _statements(source: str) -> list[ast.stmt]:
    try:
        return [each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.stmt)]
    except SyntaxError:  # The file has been edited since it ran.
        return []


def _statement(path: str, line: int) -> tuple[str, str | None]:
    """The innermost one around that line, and the name that it assigns or adds to."""
    statements = _statements("".join(linecache.getlines(path)))
    around = [each for each in statements if each.lineno <= line <= (each.end_lineno or 0)]
    if not around:
        return "", None
    statement = around[-1]
    text = ast.unparse(statement).splitlines()[0]
    target = _TARGET.match(text)
    return text, target[1] if target else None
