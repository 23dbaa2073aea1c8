"""The debugger's options of `refcomp run` and `refcomp show`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import refcomp
from refcomp.spec.errors import Error


def add_to_run(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("debugging, in the interpreter")
    one = group.add_mutually_exclusive_group()
    one.add_argument("--watch", metavar="ELEMENT", help="list every store to an element, such as 'C[3, 5]'")
    one.add_argument("--stop", metavar="BLOCK", help="print the buffers on entry to a block")
    one.add_argument("--bisect", action="store_true", help="find the first step or pass that changes the result")
    group.add_argument("--when", metavar="CONDITION", help="stop only where this holds; without --stop, after a store")
    group.add_argument("--hit", type=int, default=1, metavar="N", help="stop the Nth time, not the first")
    group.add_argument("--lowered", action="store_true", help="watch or stop the program as lowered for the target")


def run(subject: Any, arguments: Mapping[str, Any], options: argparse.Namespace) -> int | None:
    """The exit status, or None if no debugging option was given."""
    if not options.bisect and all(value is None for value in (options.watch, options.stop, options.when)):
        return None
    from refcomp import debug

    if options.json or options.output or (options.when is not None and (options.bisect or options.watch)):
        raise Error("--watch, --bisect and --when do not go together, or with --json or --output")
    if options.bisect:
        change = debug.bisect(subject, target=options.target, strict=options.strict, **arguments)
        print(change or "no step or pass changes the result")
        if change and not change.stage.exact:
            change = debug.bisect(subject, target=options.target, strict=options.strict, rounding=False, **arguments)
            print(f"Rounding aside, {change or 'nothing changes it.'}")
        return int(change is not None)
    subject = refcomp.lower(subject, options.target, options.strict) if options.lowered else subject
    if options.watch is not None:
        print(watched := debug.watch(subject, options.watch, **arguments))
        return int(watched.trap is not None)
    print(debug.stop(subject, block=options.stop, when=options.when, hit=options.hit, **arguments) or "never stopped")
    return 0


def add_to_show(parser: argparse.ArgumentParser) -> None:
    one = parser.add_mutually_exclusive_group()
    one.add_argument("--steps", action="store_true", help="print each step and lowering pass as a coloured diff")
    one.add_argument("--html", nargs="?", const="-", metavar="FILE", help="write them as one self-contained page")


def show(subject: Any, options: argparse.Namespace) -> int:
    """Show the steps of a func or a Schedule. A terminal waits for Enter between them."""
    from rich.console import Console

    from refcomp import debug

    if options.html == "-":
        sys.stdout.buffer.write(debug.html(subject, options.target, options.strict).encode())
    elif options.html:
        Path(options.html).write_text(debug.html(subject, options.target, options.strict), encoding="utf-8")
    else:
        console = Console(soft_wrap=True)
        for position, diff in enumerate(debug.diffs(subject, options.target, options.strict)):
            if position and sys.stdin.isatty() and console.is_terminal:
                console.print("Enter for the next step, q to quit: ", style="dim", end="")
                if sys.stdin.readline().strip() == "q":
                    break
            console.print(diff, end="\n\n")
    return 0
