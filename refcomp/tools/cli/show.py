"""Print a program at one stage of its compilation, or show every step."""

from __future__ import annotations

import argparse
import sys
from contextlib import nullcontext

import refcomp
from refcomp.driver.backends import find_target
from refcomp.driver.compiler import Compiler
from refcomp.spec.graph import Program
from refcomp.spec.ir import Func
from refcomp.support import progress
from refcomp.support.drafts import writing
from refcomp.support.errors import Error
from refcomp.tools.cli.common import add_program, keywords, read_program, read_sizes, with_steps, with_trace
from refcomp.tools.cli.outputs import require_place


def configure(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    one = parser.add_mutually_exclusive_group()
    stages = "the default is read, or scheduled with --trace; report says which rules were taken, and why"
    one.add_argument("-s", "--stage", choices=("read", "scheduled", "lowered", "source", "report"), help=stages)
    one.add_argument("--steps", action="store_true", help="print each step and lowering pass as a coloured diff")
    one.add_argument("--html", nargs="?", const="-", metavar="FILE", help="write them as one self-contained page")


def main(options: argparse.Namespace) -> int:
    if options.size and not options.html:
        raise Error("show takes --size only with --html, for its pictures; a stage is printed for every size")
    require_place(options, None if options.html == "-" else options.html)
    find_target(options.target)
    program = read_program(options.program, options.function, options.tensor)
    level = keywords(options)
    if options.html:
        sizes = read_sizes(options, getattr(program, "sizes", ()))
        page = refcomp.debug.html(with_steps(program, options), sizes=sizes, **level).encode()
        with nullcontext([sys.stdout.buffer]) if options.html == "-" else writing(options.html) as (stream,):
            stream.write(page)
    elif options.steps:
        _page_through(refcomp.debug.diffs(with_steps(program, options), **level))
    else:
        stage = options.stage or ("scheduled" if options.trace else "read")
        _print(str(_at_stage(program, stage, options)).rstrip("\n"), stage)
    return 0


@progress.doing("compiling")
def _at_stage(program: Func | Program, stage: str, options: argparse.Namespace) -> object:
    subject, settings = with_trace(program, options), keywords(options, "work_dir")
    if stage == "read":
        return program
    if stage == "lowered":
        return refcomp.lower(subject, **settings)
    if stage != "scheduled":
        return getattr(refcomp.build(subject, **settings), stage)
    if isinstance(subject, Program):
        raise Error("a graph's kernels are scheduled as they are lowered; use --stage lowered")
    if not isinstance(subject, Func):
        return subject.func
    compiler = Compiler.create(options.target, None, options.strict, False, options.work_dir, options.fast_math)
    return compiler.schedule(subject).func


def _print(text: str, stage: str) -> None:
    if stage == "report" or not sys.stdout.isatty():
        return print(text)
    from rich.console import Console  # rich is slow to import
    from rich.syntax import Syntax

    language = "python" if stage != "source" else "cuda" if "__global__" in text else "llvm"
    return Console().print(Syntax(text, language, theme="ansi_dark").highlight(text), soft_wrap=True, end="")


def _page_through(diffs: list[object]) -> None:
    """A terminal waits for Enter between steps."""
    from rich.console import Console  # rich is slow to import

    console = Console(soft_wrap=True)
    for position, diff in enumerate(diffs):
        if position and sys.stdin.isatty() and sys.stdout.isatty():
            console.print("Enter for the next step, q to quit: ", style="dim", end="")
            if sys.stdin.readline().strip() == "q":
                break
        console.print(diff, end="\n\n")
