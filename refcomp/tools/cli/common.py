"""What the commands share: reading a program, and printing results."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import refcomp
from refcomp.frontend.files import read_text
from refcomp.spec.expr import Var, variables
from refcomp.spec.ir import Func
from refcomp.support import progress
from refcomp.support.errors import Error

JSON_VERSION = 1


def add_program(parser: argparse.ArgumentParser) -> None:
    """The arguments that say what to compile, and for what."""
    parser.add_argument("program", help="an ONNX, TFLite or Relay model, or a TVMScript file")
    parser.add_argument("-t", "--target", default="cpu", help="cpu, cuda, interp, aarch64, cortex-m4, cortex-m7, ...")
    parser.add_argument("--function", metavar="NAME", help="the function to use, in a file that has several")
    parser.add_argument("--tensor", action="append", metavar="NAME", help="a TFLite or Relay tensor to give as output")
    parser.add_argument("--trace", metavar="FILE", help="schedule steps to apply in place of the default rules")
    parser.add_argument("--work-dir", metavar="FOLDER", help="tuning records, whose winners replace the default rules")
    level = parser.add_mutually_exclusive_group()
    level.add_argument("--strict", action="store_true", help="allow only steps that keep the bits")
    level.add_argument("--fast-math", action="store_true", help="allow rewrites that mix values or narrow the range")
    parser.add_argument("--size", action="append", default=[], metavar="NAME=N", help="a symbolic extent's value")


def arithmetic(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords that choose the level of arithmetic."""
    return {"strict": options.strict, "fast_math": options.fast_math}


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


@progress.doing("reading")
def read_program(path: str, function: str | None, tensors: list[str] | None = None) -> Any:
    """The func, graph or model in a file."""
    program = refcomp.load(path, tensors)
    functions = program if isinstance(program, dict) else {getattr(program, "name", "main"): program}
    if function is None and len(functions) == 1:
        return program
    if function not in functions:
        raise Error(f"choose a function of {path} with --function: {', '.join(functions)}")
    return functions[function]


@progress.doing("taking the steps")
def read_schedule(func: Any, options: argparse.Namespace) -> Any:
    """A Schedule of `func` after the steps of --trace, or else `func` itself."""
    if not options.trace:
        return func
    if options.work_dir:
        raise Error("--trace and --work-dir each take the place of the default rules; give one of them")
    if not isinstance(func, Func):
        raise Error("--trace applies to a func, and this is a graph")
    schedule = refcomp.Schedule(func, strict=options.strict)
    if not (text := read_text(Path(options.trace))).strip():
        raise Error(f"the trace {options.trace} is empty")
    schedule.run(text)
    return schedule


def with_winner(subject: Any, options: argparse.Namespace) -> Any:
    """For the debugger, which takes no records: the Schedule that --work-dir holds for a func, or else `subject`."""
    if not options.work_dir or not isinstance(subject, Func):
        return subject
    threads = vars(options).get("threads")
    return refcomp.tuner.recorded(subject, options.target, options.work_dir, threads, **arithmetic(options)) or subject


def sizes_of(program: Any) -> Sequence[Var]:
    """The symbolic extents of a func, or of the inputs of a graph or model."""
    if isinstance(program, Func):
        return program.sizes
    return sorted(variables([extent for x in program.inputs for extent in x.shape]), key=lambda var: var.name)


def read_sizes(options: argparse.Namespace, sizes: Sequence[Var]) -> dict[str, int]:
    """The values of --size."""
    given = {}
    for item in options.size:
        name, _, value = item.partition("=")
        if all(var.name != name for var in sizes) or not value.isdecimal() or len(value) > 18:
            known = ", ".join(var.name for var in sizes) or "none"
            raise Error(f"--size takes NAME=N, not {item!r}; this program's sizes are {known}")
        given[name] = int(value)
    return given


def print_json(**fields: Any) -> None:
    print(json.dumps({"version": JSON_VERSION, **fields}, allow_nan=False, default=str))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))  # so that a name is never read as markup
    Console().print(table)
