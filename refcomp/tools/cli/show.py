"""Print a program at one stage of its compilation, or show every step."""

from __future__ import annotations

import argparse
import sys
from contextlib import nullcontext
from typing import Any

import refcomp
from refcomp.driver.backends import find_target
from refcomp.driver.compiler import Compiler
from refcomp.spec.ir import Func
from refcomp.support import progress
from refcomp.support.errors import Error
from refcomp.tools.cli.common import add_program, arithmetic, read_program, read_schedule, read_sizes, with_winner
from refcomp.tools.cli.interrupts import writing
from refcomp.tools.cli.outputs import require_place


def configure(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    one = parser.add_mutually_exclusive_group()
    one.add_argument(
        "-s",
        "--stage",
        choices=("read", "scheduled", "lowered", "source", "report"),
        help="the default is read, or scheduled with --trace; report says which rules were taken, and why",
    )
    one.add_argument("--steps", action="store_true", help="print each step and lowering pass as a coloured diff")
    one.add_argument("--html", nargs="?", const="-", metavar="FILE", help="write them as one self-contained page")


def main(options: argparse.Namespace) -> int:
    if options.size and not options.html:
        raise Error("show takes --size only with --html, for its pictures; a stage is printed for every size")
    require_place(options, None if options.html == "-" else options.html)
    find_target(options.target)
    program = read_program(options.program, options.function, options.tensor)
    subject, level = read_schedule(program, options), arithmetic(options)
    if options.html or options.steps:
        subject = with_winner(subject, options)
    if options.html:
        sizes = read_sizes(options, getattr(program, "sizes", ()))
        page = refcomp.debug.html(subject, options.target, sizes=sizes, **level).encode()
        with nullcontext([sys.stdout.buffer]) if options.html == "-" else writing(options.html) as (stream,):
            stream.write(page)
    elif options.steps:
        _page_through(refcomp.debug.diffs(subject, options.target, **level))
    else:
        stage = options.stage or ("scheduled" if options.trace else "read")
        _print(str(program if stage == "read" else _at_stage(subject, stage, options)).rstrip("\n"), stage)
    return 0


@progress.doing("compiling")
def _at_stage(subject: Any, stage: str, options: argparse.Namespace) -> Any:
    settings = {"work_dir": options.work_dir, **arithmetic(options)}
    if stage == "lowered":
        return refcomp.lower(subject, options.target, **settings)
    if stage != "scheduled":
        return getattr(refcomp.build(subject, options.target, **settings), stage)
    if options.trace:
        return subject.func
    if not isinstance(subject, Func):
        raise Error("a graph's kernels are scheduled as they are lowered; use --stage lowered")
    return Compiler.create(options.target, **settings).schedule(subject).func


def _print(text: str, stage: str) -> None:
    if stage == "report" or not sys.stdout.isatty():
        return print(text)
    from rich.console import Console
    from rich.syntax import Syntax

    language = "python" if stage != "source" else "cuda" if "__global__" in text else "llvm"
    return Console().print(Syntax(text, language, theme="ansi_dark").highlight(text), soft_wrap=True, end="")


def _page_through(diffs: list[Any]) -> None:
    """A terminal waits for Enter between steps."""
    from rich.console import Console

    console = Console(soft_wrap=True)
    for position, diff in enumerate(diffs):
        if position and sys.stdin.isatty() and sys.stdout.isatty():
            console.print("Enter for the next step, q to quit: ", style="dim", end="")
            if sys.stdin.readline().strip() == "q":
                break
        console.print(diff, end="\n\n")
