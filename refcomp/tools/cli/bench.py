"""Time a program: each kernel, its share of the machine's peak, and the whole against onnxruntime."""

from __future__ import annotations

import argparse
import math
import timeit
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import TYPE_CHECKING

import numpy as np

import refcomp
from refcomp.driver.compiler import Compiler
from refcomp.support import progress
from refcomp.support.cores import usable_cores
from refcomp.support.errors import Error
from refcomp.support.tables import duration, table
from refcomp.support.timing import interleaved
from refcomp.tools.cli import common
from refcomp.tools.cli.inputs import add_workload, read_workload

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

    from refcomp.tools.profile import Peak, Profile, Row


def configure(parser: argparse.ArgumentParser) -> None:
    add_workload(parser)
    parser.add_argument("--seconds", type=float, default=2.0, metavar="S", help="how long to time for")
    parser.add_argument("--no-peer", action="store_true", help="leave onnxruntime out")


@progress.doing("loading onnxruntime")
def peer_session(
    source: bytes | str, threads: int | None, on_gpu: bool = False, optimised: bool = True
) -> InferenceSession:
    """onnxruntime with all its optimisations or none, on the same kind of device."""
    import onnxruntime  # it is optional

    provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise Error(f"onnxruntime has no {provider}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its workers spin through our turn
    return onnxruntime.InferenceSession(source, options, [provider])


def _arrays(value: object) -> list[np.ndarray]:
    if isinstance(value, list | tuple):
        return [x for part in value for x in _arrays(part)]
    return [np.asarray(value, np.float64)]


def difference(ours: object, theirs: object) -> float:
    """The largest difference, as a share of the largest element of its output. NaN if shapes differ, or with a NaN."""
    left, right = _arrays(ours), _arrays(theirs)
    if [y.shape for y in left] != [y.shape for y in right]:
        return math.nan
    pairs = zip(left, right, strict=True)
    return float(np.max([np.abs(a - b).max(initial=0) / (np.abs(b).max(initial=0) or 1) for a, b in pairs] or 0))


def warm_seconds(call: Callable[[], object]) -> float:
    """The time of a call that follows one of its own, and so finds the caches and threads as a loop would."""
    return timeit.timeit(call, setup=call, number=1)


def _median_seconds(calls: Sequence[Callable[[], object]], profile: Profile, seconds: float) -> list[float]:
    """The time of our call, and of the peer's if there is one."""

    def ours() -> float:
        whole = warm_seconds(calls[0])
        profile.sample()  # while our caches are still warm
        return whole

    return [*map(median, interleaved([ours, *(partial(warm_seconds, call) for call in calls[1:])], seconds, 3, 1000))]


def _print_kernels(rows: Sequence[Row], peak: Peak, seconds: float) -> None:
    total, cells = sum(row.seconds for row in rows), []
    for row in rows:
        own = max(row.seconds, 1e-9)
        rates = [f"{work / own / 1e9:.1f}" if work else "" for work in (row.flops, row.bytes)]
        times = [row.calls, duration(own), f"{own / max(total, 1e-9):.1%}"]
        cells.append([row.name, row.shapes, *times, *rates, f"{peak.share(row):.0%}"])
    print(table(("kernel", "operands", "calls", "time", "share", "GFLOP/s", "GB/s", "of peak"), cells))
    print(f"A call takes {duration(seconds)}, and its kernels {duration(total)}.")
    print(f"The machine's peaks are {peak.flops / 1e9:.1f} GFLOP/s and {peak.bytes / 1e9:.1f} GB/s.")


def main(options: argparse.Namespace) -> int:
    from refcomp.tools.profile import Profile, measure_peak  # the other commands need not wait for this import

    if not 0 <= options.seconds <= 3600:
        raise Error(f"--seconds must be from 0 to 3600, not {options.seconds}")
    work = read_workload(options)
    kernel = refcomp.build(common.with_trace(work.program, options), **common.keywords(options, "threads work_dir"))
    compiler, inputs = Compiler.create(options.target, options.threads), work.arrays | work.named_sizes
    calls, remark = [partial(kernel, **inputs)], ""
    if options.program.lower().endswith(".onnx") and not options.no_peer and find_spec("onnxruntime"):
        try:
            session = peer_session(options.program, compiler.threads or usable_cores(), compiler.target.name == "cuda")
            session.run(None, work.arrays)
            calls.append(partial(session.run, None, work.arrays))
        except Exception as error:  # onnxruntime's errors share no narrower class
            remark = f"There is no peer: {str(error)[:200]}\n"
    with progress.doing("warming up"):
        results, profile = [call() for call in calls], Profile(kernel, inputs)
        progress.rename("measuring the peaks")
        peak = measure_peak(compiler)
        progress.rename("timing")
        ours, *theirs = _median_seconds(calls, profile, options.seconds)
    peer = None
    if theirs:
        apart = difference(*results)
        peer = {"seconds": theirs[0], "ratio": theirs[0] / ours, "difference": apart if math.isfinite(apart) else None}
        gap = f"differ by {apart:.1e} of the largest" if math.isfinite(apart) else "cannot be compared"
        remark = f"onnxruntime takes {duration(theirs[0])}: refcomp has {theirs[0] / ours:.2f} times its speed.\n"
        remark += f"Their outputs {gap}.\n"
    if options.json:
        kernels = [asdict(row) | {"of_peak": peak.share(row)} for row in profile.rows()]
        common.print_json(sizes=work.sizes, seconds=ours, peer=peer, peak=asdict(peak), kernels=kernels)
    else:
        _print_kernels(profile.rows(), peak, ours)
        print(remark, end="")
    return 0
