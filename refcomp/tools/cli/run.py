"""Compile a program, run it once, and summarise its outputs."""

from __future__ import annotations

import argparse
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

import refcomp
from refcomp.spec.dtypes import BF16
from refcomp.support import progress
from refcomp.support.errors import Error
from refcomp.support.tables import table
from refcomp.tools.cli import common
from refcomp.tools.cli.inputs import Workload, add_workload, draw, read_workload
from refcomp.tools.cli.outputs import require_place, save_arrays

if TYPE_CHECKING:
    from refcomp.gate import Verdict


def configure(parser: argparse.ArgumentParser) -> None:
    add_workload(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="save the outputs as .npz, or one as .npy, .pb or .bin")
    parser.add_argument("--check", action="store_true", help="hold every step, pass and kernel to the interpreter")
    group = parser.add_argument_group("debugging, in the interpreter")
    one = group.add_mutually_exclusive_group()
    one.add_argument("--watch", metavar="ELEMENT", help="list every store to an element, such as 'C[3, 5]'")
    one.add_argument("--stop", metavar="BLOCK", help="print the buffers on entry to a block")
    one.add_argument("--bisect", action="store_true", help="find the first step or pass that changes the result")
    group.add_argument("--when", metavar="CONDITION", help="stop only where this holds; without --stop, after a store")
    group.add_argument("--hit", type=int, default=1, metavar="N", help="stop the Nth time, not the first")
    group.add_argument("--lowered", action="store_true", help="watch or stop the program as lowered for the target")


def main(options: argparse.Namespace) -> int:
    inspects = any(value is not None for value in (options.watch, options.stop, options.when))
    if (options.lowered and not inspects) or (options.hit != 1 and not (options.stop or options.when)):
        raise Error("--hit needs --stop or --when, and --lowered needs one of those or --watch")
    require_place(options, options.output)
    work = read_workload(options)
    if options.bisect or inspects:
        return _debug(work, options)
    start, subject = time.perf_counter(), common.with_trace(work.program, options)
    with progress.doing("building"):
        kernel = refcomp.build(subject, **common.keywords(options, "threads check work_dir"))
        progress.rename("running")
        results = kernel(**work.arrays, **work.named_sizes)
    seconds, names = time.perf_counter() - start, work.interface.outputs
    outputs = _arrays(names, results if isinstance(results, tuple) else [results] * len(names))
    summary = [_summary(name, array) for name, array in outputs.items()]
    if options.output:
        save_arrays(options.output, outputs)
    matched, sampled = len(kernel.verdicts), sum(verdict.sampled for verdict in kernel.verdicts)
    if options.json:
        figures = {"matched": matched, "sampled": sampled, "seconds": seconds, "instructions": kernel.instructions}
        common.print_json(outputs=summary, drawn=work.drawn, sizes=work.sizes, **figures)
        return 0
    rows = ([*map(_cell, x.values())] for x in summary)
    print(table(("output", "dtype", "shape", "min", "max", "first values"), rows))
    print(f"Built and ran on {options.target} in {seconds:.2f} s.")
    if kernel.instructions:
        print(f"The last native call took {kernel.instructions:,} instructions, which are not cycles.")
    if work.drawn:
        chosen = "".join(f", {name}={size}" for name, size in work.sizes.items())
        print(f"Random inputs (seed {options.seed}{chosen}): {', '.join(work.drawn)}.")
    if matched:
        print(table(("kernel", "calls", "rules and passes", "code"), _checks(kernel.verdicts)), end="")
        share = f", {sampled} of them on a sample" if sampled else ""
        print(f"Checked: {matched} kernel{'s' * (matched > 1)} gave the interpreter's bits{share}.")
    return 0


def _checks(verdicts: Sequence[Verdict]) -> list[list[str]]:
    """A row for each kernel: how far its replays went, and how far its matches."""
    words = {"": "unchanged", "whole": "tested whole"}
    calls = Counter((verdict.kernel, verdict.replayed, verdict.extent) for verdict in verdicts)
    return [[name, str(count), *(words.get(x, x) for x in extents)] for (name, *extents), count in calls.items()]


def _arrays(names: Sequence[str], results: Sequence[np.ndarray | list[np.ndarray] | None]) -> dict[str, np.ndarray]:
    """The arrays among the outputs. A sequence `y` gives `y[0]`, `y[1]` and so on, and an empty optional none."""
    arrays: dict[str, np.ndarray] = {}
    for name, result in zip(names, results, strict=True):
        if isinstance(result, list):
            arrays |= {f"{name}[{at}]": part for at, part in enumerate(result)}
        elif result is not None:
            arrays[name] = result
    return arrays


def _debug(work: Workload, options: argparse.Namespace) -> int:
    """Watch, stop or bisect. A trap fails, and so does a change that no rounding step explains."""
    if options.json or options.output or (options.when is not None and (options.bisect or options.watch)):
        raise Error("--watch, --bisect and --when do not go together, or with --json or --output")
    if options.check or (options.threads is not None and not options.work_dir):
        raise Error("the debugger takes no --check, and --threads only to choose among the records of --work-dir")
    compiles = options.bisect or options.lowered
    if not compiles and (options.target not in ("cpu", "interp") or options.work_dir):
        raise Error("--watch, --stop and --when interpret the program as written; add --lowered to use the target")
    subject, level, sizes = common.with_steps(work.program, options), common.keywords(options), work.named_sizes
    params = work.interface.params
    arrays = [work.arrays[name] if name in work.arrays else draw(x, work.sizes, None) for name, x in params.items()]
    if options.bisect:
        bisect = partial(refcomp.debug.bisect, subject, *arrays, **level, **sizes)
        print((change := bisect()) or "no step or pass changes the result")
        if change and not change.stage.exact:
            print(f"Rounding aside, {(change := bisect(rounding=False)) or 'nothing changes it.'}")
        return int(change is not None)
    subject = refcomp.lower(subject, **level) if options.lowered else subject
    if options.watch is not None:
        print(watched := refcomp.debug.watch(subject, options.watch, *arrays, **sizes))
        return int(watched.trap is not None)
    stopped = refcomp.debug.stop(subject, *arrays, block=options.stop, when=options.when, hit=options.hit, **sizes)
    print(stopped or "never stopped")
    return 0


def _summary(name: str, array: np.ndarray) -> dict[str, object]:
    def plain(value: np.generic) -> object:
        return value.item() if np.isfinite(value) else str(value)  # JSON has no NaN or infinity

    values = array.reshape(-1).astype(np.float32) if array.dtype == BF16.numpy else array.reshape(-1)
    low, high = (plain(values.min()), plain(values.max())) if values.size else (None, None)
    first = list(map(plain, values[:4]))
    return {"name": name, "dtype": str(array.dtype), "shape": array.shape, "min": low, "max": high, "first": first}


def _cell(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_cell, value))
    return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
