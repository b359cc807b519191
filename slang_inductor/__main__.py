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
    command = parser.parse_args().command
    return int(importlib.import_module(f"slang_inductor.commands.{command}").run())


if __name__ == "__main__":
    sys.exit(main())
