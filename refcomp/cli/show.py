"""Print a program at one stage of its compilation."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import refcomp
from refcomp.cli.common import add_program, read_program, read_schedule
from refcomp.spec.errors import Error


def configure(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    parser.add_argument(
        "-s",
        "--stage",
        choices=("read", "scheduled", "lowered", "source", "report"),
        help="the default is read, or scheduled with --trace; report says which rules were taken, and why",
    )


def main(options: argparse.Namespace) -> int:
    stage = options.stage or ("scheduled" if options.trace else "read")
    text = str(_at_stage(read_program(options.program, options.function), stage, options)).rstrip("\n")
    if stage == "report" or not sys.stdout.isatty():
        print(text)
        return 0
    from rich.console import Console
    from rich.syntax import Syntax

    language = "python" if stage != "source" else "cuda" if "__global__" in text else "llvm"
    Console().print(Syntax(text, language, theme="ansi_dark").highlight(text), soft_wrap=True, end="")
    return 0


def _at_stage(program: Any, stage: str, options: argparse.Namespace) -> Any:
    from refcomp.driver.compiler import Compiler
    from refcomp.spec.ir import Func

    if stage == "read":
        return program
    subject = read_schedule(program, options) if options.trace else program
    if stage == "lowered":
        return refcomp.lower(subject, options.target, options.strict)
    if stage != "scheduled":
        return getattr(refcomp.build(subject, options.target, strict=options.strict), stage)
    if options.trace:
        return subject.func
    if not isinstance(program, Func):
        raise Error("a graph's kernels are scheduled as they are lowered; use --stage lowered")
    return Compiler.create(options.target, strict=options.strict).schedule(program).func
