"""What the commands share: the options that say what to compile, reading it, and JSON output."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import refcomp
from refcomp.frontend.files import read_text
from refcomp.spec.expr import Var
from refcomp.spec.graph import Program
from refcomp.spec.ir import Func
from refcomp.support import progress
from refcomp.support.errors import Error

if TYPE_CHECKING:
    from refcomp.schedule import Schedule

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
    parser.set_defaults(threads=None, check=False)  # for the commands that lack these options


def keywords(options: argparse.Namespace, names: str = "") -> dict[str, object]:
    """The level of arithmetic and some other options, as keywords for the public functions, which share their names."""
    return {name: getattr(options, name) for name in ("target", "strict", "fast_math", *names.split())}


@progress.doing("reading")
def read_program(path: str, function: str | None, tensors: list[str] | None = None) -> Func | Program:
    """The func, graph or model in a file."""
    program = refcomp.load(path, tensors)
    functions = program if isinstance(program, dict) else {getattr(program, "name", "main"): program}
    if function is None and len(functions) == 1:
        return program
    if function not in functions:
        raise Error(f"choose a function of {path} with --function: {', '.join(functions)}")
    return functions[function]


@progress.doing("taking the steps")
def with_trace(program: Func | Program, options: argparse.Namespace) -> Func | Program | Schedule:
    """A Schedule of a func after the steps of --trace, or else the program itself."""
    if not options.trace:
        return program
    if options.work_dir:
        raise Error("--trace and --work-dir each take the place of the default rules; give one of them")
    if not isinstance(program, Func):
        raise Error("--trace applies to a func, and this is a graph")
    schedule = refcomp.Schedule(program, strict=options.strict)
    if not (text := read_text(Path(options.trace))).strip():
        raise Error(f"the trace {options.trace} is empty")
    schedule.run(text)
    return schedule


def with_steps(program: Func | Program, options: argparse.Namespace) -> Func | Program | Schedule:
    """For the debugger, which takes no records: `with_trace`, or else the Schedule that --work-dir holds for a func."""
    if not isinstance(subject := with_trace(program, options), Func) or not options.work_dir:
        return subject
    return refcomp.tuner.recorded(subject, **keywords(options, "work_dir threads")) or subject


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


def print_json(**fields: object) -> None:
    print(json.dumps({"version": JSON_VERSION, **fields}, allow_nan=False, default=str))
