"""The `refcomp` command. It exits with 0 if all is well, 1 if a check failed, and 2 if the input was bad."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from refcomp import CompilerBug, Error, Trap, __version__
from refcomp.cli import bench, build, doctor, run, show, tune, verify
from refcomp.cli.common import print_json

_COMMANDS = {"run": run, "show": show, "verify": verify, "tune": tune, "build": build, "bench": bench, "doctor": doctor}
"""Each has a docstring, `configure(parser)` and `main(options)`, which returns the exit status."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="refcomp", description="A tensor compiler that checks its own work.")
    parser.add_argument("--version", action="version", version=f"refcomp {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.configure(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    options = parser.parse_args(arguments)
    # Python's own handler would print a traceback, and could not stop native code at all.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            status = _COMMANDS[options.command].main(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Error, OSError, MemoryError) as error:
        kind = type(error).__name__ if isinstance(error, Error) else "Error"
        if getattr(options, "json", False):
            print_json(error=kind, message=str(error))
        print(f"{kind}: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1 if isinstance(error, Trap | CompilerBug) else 2
    finally:
        signal.signal(signal.SIGINT, handler)
