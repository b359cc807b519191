"""The command line."""

import argparse
import importlib
import sys

_COMMANDS = {
    "demo": "train a small transformer on each target that is present",
    "doctor": "show versions, devices, and what to install for a missing target",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m slang_inductor")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary)
    commands.choices["doctor"].add_argument(
        "--check", action="store_true", help="also compare each target's results with eager's"
    )
    # On Windows a pipe has a code page, which cannot spell every path or device.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    flags = vars(parser.parse_args())
    command = importlib.import_module(f"slang_inductor.commands.{flags.pop('command')}")
    return int(command.run(**flags))


if __name__ == "__main__":
    sys.exit(main())
