"""Dynamo's reason for a graph break, in one line."""

import re

# It stands for any cause that Dynamo found before the call, which only the explanation names.
_DELAYED = "Unsupported function call (delayed)"


def in_one_line(message: str) -> str:
    title = message.partition("\n")[0]
    cause = re.search(r"Reason: (.+)", message) if title == _DELAYED else None
    return f"{title}: {cause[1]}" if cause and cause[1] != "None" else title


def for_a_snapshot(line: str) -> str:
    """Stored snapshots have the title alone, and no address."""
    return _DELAYED if line.startswith(_DELAYED) else re.sub(r"0x[0-9a-f]+", "0x", line)
