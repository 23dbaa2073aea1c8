"""The `refcomp` command. It exits with 0 if all is well, 1 if a check failed, 2 on bad input, and 3 if undecided."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from refcomp import CompilerBug, Error, Trap, __version__
from refcomp.tools.cli.interrupts import ending_at_once

COMMANDS = ("run", "show", "verify", "tune", "build", "bench", "doctor")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. Ctrl-C ends the process."""
    with ending_at_once():  # before NumPy is imported, which takes long enough to be interrupted
        return _run(_parser().parse_args(arguments))


def _parser() -> argparse.ArgumentParser:
    """A command is a module with a docstring, `configure(parser)`, and `main(options)`, which gives the exit status."""
    from refcomp.tools.cli import bench, build, doctor, run, show, tune, verify  # these are slow to import

    parser = argparse.ArgumentParser(prog="refcomp", description="A tensor compiler that checks its own work.")
    parser.add_argument("--version", action="version", version=f"refcomp {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in zip(COMMANDS, (run, show, verify, tune, build, bench, doctor), strict=True):
        own = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.configure(own)
        own.set_defaults(main=command.main)
        if command is not show:
            own.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _run(options: argparse.Namespace) -> int:
    from refcomp.tools.cli.common import print_json  # it is slow to import

    try:
        if empty := [name for name, value in vars(options).items() if value in ("", [""])]:  # as from an unset variable
            raise Error(f"the argument {empty[0].replace('_', '-')} is empty")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            status = options.main(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`; Python would flush the rest at its exit, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Error, OSError, MemoryError) as error:
        kind = type(error).__name__ if isinstance(error, Error) else "Error"
        file = error.filename if isinstance(error, OSError) else None
        message = f"cannot use {file}: {os.strerror(error.args[0])}" if file else str(error) or "out of memory"
        if getattr(options, "json", False):
            print_json(error=kind, message=message)
        print(f"{kind}: {message}", file=sys.stderr)
        return 1 if isinstance(error, Trap | CompilerBug) else 2
