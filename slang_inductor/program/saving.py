"""Programs and descriptions as JSON. Only the release that wrote a text promises to read it."""

import json
from typing import TypeVar

from slang_inductor import description, ir, plain_data
from slang_inductor.description import Description
from slang_inductor.errors import ProgramError
from slang_inductor.planning import copies
from slang_inductor.program import model, segments, steps
from slang_inductor.program.model import Program

_Saved = TypeVar("_Saved", Program, Description)
_CLASSES = plain_data.classes_in(description, ir, copies, model, segments, steps)


def dumps(value: Program | Description, indent: int | None = None) -> str:
    return json.dumps(plain_data.encode(value), indent=indent, allow_nan=False)


def loads(text: str, kind: type[_Saved]) -> _Saved:
    try:
        value = plain_data.decode(json.loads(text), _CLASSES)
    except (KeyError, TypeError, ValueError) as error:
        raise ProgramError(f"This is not a saved {kind.__name__.lower()}: {error!r}") from None
    if not isinstance(value, kind):
        raise ProgramError(f"This is a saved {type(value).__name__}, not a {kind.__name__}.")
    return value
