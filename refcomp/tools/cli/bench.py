"""Time a program: each kernel, its share of the machine's peak, and the whole against onnxruntime."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import numpy as np

import refcomp
from refcomp.spec.ir import Func
from refcomp.support import progress
from refcomp.support.cores import usable_cores
from refcomp.support.errors import Error
from refcomp.tools.cli import common
from refcomp.tools.cli.inputs import configure_inputs, gather_inputs


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_program(parser)
    configure_inputs(parser)
    parser.add_argument("--threads", type=int, help="how many CPU threads to use")
    parser.add_argument("--seconds", type=float, default=2.0, metavar="S", help="how long to time for")
    parser.add_argument("--no-peer", action="store_true", help="leave onnxruntime out")
    common.add_json(parser)


@progress.doing("loading onnxruntime")
def peer_session(source: bytes | str, threads: int | None, on_gpu: bool = False) -> Any:
    """onnxruntime with all its optimisations, on the same kind of device."""
    import onnxruntime

    provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise Error(f"onnxruntime has no {provider}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its workers spin through our turn
    return onnxruntime.InferenceSession(source, options, [provider])


def _arrays(value: Any) -> list[Any]:
    return [x for part in value for x in _arrays(part)] if isinstance(value, list | tuple) else [value]


def difference(ours: Any, theirs: Any) -> float:
    """The largest difference, as a share of the largest element of its output. NaN if shapes differ, or with a NaN."""
    ours, theirs = _arrays(ours), _arrays(theirs)
    if [np.shape(y) for y in ours] != [np.shape(y) for y in theirs]:
        return math.nan
    pairs = [(np.asarray(a, np.float64), np.asarray(b, np.float64)) for a, b in zip(ours, theirs, strict=True)]
    return float(np.max([np.abs(a - b).max(initial=0) / (np.abs(b).max(initial=0) or 1) for a, b in pairs] or 0))


def warm_seconds(call: Callable[[], Any]) -> float:
    """The time of a call that follows one of its own, and so finds the caches and threads as a loop would."""
    call()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class Bench:
    """Everything that is timed, built and warm. `peer` runs the same inputs elsewhere."""

    @progress.doing("warming up")
    def __init__(self, kernel: Any, inputs: Mapping[str, Any], peer: Callable[[], Any] | None = None) -> None:
        from refcomp.tools.profile import Peak, Profile

        self._calls: list[Callable[[], Any]] = [partial(kernel, **inputs), *([peer] if peer else [])]
        ours, *theirs = (call() for call in self._calls)
        self._difference = difference(ours, theirs[0]) if theirs else math.nan
        self._profile, self._peak = Profile(kernel, inputs), Peak(kernel.compiler)

    @progress.doing("measuring the peaks")
    def measure(self, seconds: float) -> dict[str, Any]:
        """The figures from taking turns for about this long, and at least three times."""
        for _ in range(3):
            self._peak.sample()
        rounds, end = list[list[float]](), time.perf_counter() + seconds
        while len(rounds) < 3 or (time.perf_counter() < end and len(rounds) < 1000):
            progress.rename(f"timing, round {len(rounds) + 1}")
            ours = warm_seconds(self._calls[0])
            self._profile.sample()
            rounds.append([ours, *map(warm_seconds, self._calls[1:])])
        ours, *theirs = map(median, zip(*rounds, strict=True))
        peak = {"flops": self._peak.flops, "bytes": self._peak.bytes}
        kernels = [asdict(row) for row in self._profile.rows()]
        for row in kernels:
            row["of_peak"] = max(row[kind] / rate for kind, rate in peak.items()) / max(row["seconds"], 1e-9)
        error = self._difference if math.isfinite(self._difference) else None
        peer = {"seconds": theirs[0], "ratio": theirs[0] / ours, "difference": error} if theirs else None
        return {"seconds": ours, "peer": peer, "peak": peak, "kernels": kernels}


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def print_figures(figures: Mapping[str, Any]) -> None:
    """What `Bench.measure` returned, as a table."""
    total, peak, peer = sum(row["seconds"] for row in figures["kernels"]), figures["peak"], figures["peer"]
    rows = []
    for row in figures["kernels"]:
        seconds = max(row["seconds"], 1e-9)
        rates = [f"{row[kind] / seconds / 1e9:.1f}" if row[kind] else "" for kind in ("flops", "bytes")]
        times = [row["calls"], _duration(seconds), f"{seconds / max(total, 1e-9):.1%}"]
        rows.append([row["name"], row["shapes"], *times, *rates, f"{row['of_peak']:.0%}"])
    common.print_table(("kernel", "operands", "calls", "time", "share", "GFLOP/s", "GB/s", "of peak"), rows)
    print(f"\nA call takes {_duration(figures['seconds'])}, and its kernels {_duration(total)}.")
    print(f"The machine's peaks are {peak['flops'] / 1e9:.1f} GFLOP/s and {peak['bytes'] / 1e9:.1f} GB/s.")
    if peer:
        gap = (
            "cannot be compared" if peer["difference"] is None else f"differ by {peer['difference']:.1e} of the largest"
        )
        print(f"onnxruntime takes {_duration(peer['seconds'])}: refcomp has {peer['ratio']:.2f} times its speed.")
        print(f"Their outputs {gap}.")


def main(options: argparse.Namespace) -> int:
    if not 0 <= options.seconds <= 3600:
        raise Error(f"--seconds must be from 0 to 3600, not {options.seconds}")
    program = common.read_program(options.program, options.function, options.tensor)
    params, inputs, _, sizes = gather_inputs(program, options)
    unsolved = {name: size for name, size in sizes.items() if isinstance(program, Func) and name not in params}
    subject = common.read_schedule(program, options)
    kernel = refcomp.build(
        subject, options.target, options.threads, work_dir=options.work_dir, **common.arithmetic(options)
    )
    target, peer, note = kernel.compiler.target, None, ""
    if options.program.lower().endswith(".onnx") and not options.no_peer and find_spec("onnxruntime"):
        try:
            session = peer_session(options.program, kernel.compiler.threads or usable_cores(), target.name == "cuda")
            session.run(None, inputs)
            peer = partial(session.run, None, inputs)
        except Exception as error:  # onnxruntime's errors share no narrower class
            note = f"There is no peer: {str(error)[:200]}"
    figures = Bench(kernel, inputs | unsolved, peer).measure(options.seconds)
    if options.json:
        common.print_json(sizes=sizes, **figures)
    else:
        print_figures(figures)
        print(note, end="\n" * bool(note))
    return 0
