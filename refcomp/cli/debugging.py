"""The debugger's options of `refcomp run`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from functools import partial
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


def wanted(options: argparse.Namespace) -> bool:
    return options.bisect or any(value is not None for value in (options.watch, options.stop, options.when))


def run(subject: Any, arrays: Sequence[Any], sizes: Mapping[str, Any], options: argparse.Namespace) -> int:
    """Watch, stop or bisect. A trap fails, and so does a change that no rounding step explains."""
    if options.json or options.output or (options.when is not None and (options.bisect or options.watch)):
        raise Error("--watch, --bisect and --when do not go together, or with --json or --output")
    if options.bisect:
        bisect = partial(refcomp.debug.bisect, subject, *arrays, target=options.target, strict=options.strict, **sizes)
        print((change := bisect()) or "no step or pass changes the result")
        if change and not change.stage.exact:
            print(f"Rounding aside, {(change := bisect(rounding=False)) or 'nothing changes it.'}")
        return int(change is not None)
    subject = refcomp.lower(subject, options.target, options.strict) if options.lowered else subject
    if options.watch is not None:
        print(watched := refcomp.debug.watch(subject, options.watch, *arrays, **sizes))
        return int(watched.trap is not None)
    stopped = refcomp.debug.stop(subject, *arrays, block=options.stop, when=options.when, hit=options.hit, **sizes)
    print(stopped or "never stopped")
    return 0
