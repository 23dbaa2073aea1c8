"""Models as they are published or exported, against onnxruntime: the same answers, speed, start and peak memory.

python benchmarks/published.py [lstm piper] [--threads 1] [--starts]

Speed is onnxruntime's least time over ours, from interleaved calls at equal threads. `--starts` adds the seconds from
the model's path to its first result, less one call, and the peak resident memory, each in a fresh process (Linux only).
The memory of processes that help with a cold build is not counted.
The files are made once, in $REFCOMP_MODELS (by default ~/.cache/refcomp/models). That needs
`pip install onnxruntime huggingface_hub safetensors torch transformers onnxscript`.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean

import numpy as np

Figures = dict[str, float]


def speed(name: str, threads: str, seconds: str) -> Figures:
    from onnx_models import QUANTIZED_AGREEMENT, peer_session
    from published_models import MODELS

    from refcomp.onnx import InferenceSession
    from refcomp.support.timing import interleaved
    from refcomp.tools.cli.bench import difference

    model = MODELS[name]
    path, feeds = model.file(), model.feeds()
    ours, peer = InferenceSession(path, threads=int(threads)), peer_session(path, int(threads))
    # Without VNNI, the integer kernels that onnxruntime's optimiser picks saturate.
    judge = peer_session(path, int(threads), optimised=False) if model.agreement == QUANTIZED_AGREEMENT else peer
    error = difference(ours.run(None, feeds), judge.run(None, feeds))
    timers = [partial(timeit.timeit, partial(session.run, None, feeds), number=1) for session in (ours, peer)]
    mine, theirs = map(min, interleaved(timers, float(seconds), 3, 200))
    return {"error": error, "ours": mine, "theirs": theirs}


def start(engine: str, path: str, inputs: str, threads: str) -> Figures:
    """The process has imported nothing else that is large."""
    module, feeds = import_module(engine), dict(np.load(inputs))
    options = module.SessionOptions()
    options.intra_op_num_threads, began = int(threads), time.perf_counter()
    call = partial(module.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None, feeds)
    call()
    first = time.perf_counter() - began
    seconds = first - timeit.timeit(call, number=1)
    # `ru_maxrss` would count the parent's peak too.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"seconds": seconds, "mib": int(peak) / 1024}


def in_a_process(*arguments: object, **environment: str) -> Figures:
    """What one of the functions above gives."""
    from models import exported

    command = [sys.executable, __file__, "--here", *map(str, arguments)]
    # Bytecode is kept, as after `pip install`, or each start would compile the modules that it imports.
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(exported("").with_name("bytecode"))}
    done = subprocess.run(command, env=os.environ | bytecode | environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def starts(path: str, feeds: dict[str, np.ndarray], threads: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(inputs := Path(folder, "feeds.npz"), **feeds)
        cold, warm, peer = (
            in_a_process("start", engine, path, inputs, threads, REFCOMP_CACHE_DIR=f"{folder}/cache")
            for engine in ("refcomp.onnx", "refcomp.onnx", "onnxruntime")
        )
    return (
        f"starts in {cold['seconds']:.1f} s cold and {warm['seconds']:.2f} s warm, against {peer['seconds']:.2f} s; "
        f"peaks at {cold['mib']:.0f} and {warm['mib']:.0f} MiB, against {peer['mib']:.0f}"
    )


def compare(name: str, options: argparse.Namespace) -> float | None:
    """Print a model's line. Returns its speed, or None if it failed or differs."""
    from published_models import MODELS

    model = MODELS[name]
    try:
        error, ours, theirs = in_a_process("speed", name, options.threads, options.seconds).values()
        more = [starts(model.file(), model.feeds(), options.threads)] if options.starts else []
    except subprocess.CalledProcessError as failure:
        print(f"{name}: FAILED with status {failure.returncode}", *failure.stderr.splitlines()[-3:], sep="\n    ")
        return None
    agrees = error <= model.agreement
    times = f"{ours * 1e3:.2f} ms against {theirs * 1e3:.2f} ms: {theirs / ours:.2f} of onnxruntime's speed"
    print(f"{name}: {'agrees' if agrees else 'DIFFERS'} ({error:.1e} of the largest output)", times, *more, sep="; ")
    return theirs / ours if agrees else None


def main() -> bool:
    from published_models import MODELS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"some of {', '.join(MODELS)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1.5, help="how long to time each model for")
    parser.add_argument("--starts", action="store_true", help="also the cold and warm start, and peak memory")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"there is no {min(unknown)}; choose from {', '.join(MODELS)}")
    sys.stdout.reconfigure(line_buffering=True)
    results = {name: compare(name, options) for name in options.names}
    if speeds := {name: ratio for name, ratio in results.items() if ratio}:
        mean, slowest = geometric_mean(speeds.values()), min(speeds, key=speeds.__getitem__)
        print(
            f"{len(speeds)} of {len(results)} agree: geometric mean {mean:.2f}, least {speeds[slowest]:.2f} ({slowest})"
        )
    return len(speeds) == len(results)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        print(json.dumps({"speed": speed, "start": start}[sys.argv[2]](*sys.argv[3:])))
    else:
        sys.exit(not main())
