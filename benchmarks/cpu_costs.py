"""What refcomp costs besides its kernels: a call, a build, a load, an import and memory. Needs Linux's /proc.

Usage: python benchmarks/cpu_costs.py [calls loads imports scaling leaks] [--seeded]

Whatever depends on a fresh process gets one. That has its bytecode compiled, as after `pip install`, and a kernel cache
of its own. A load is timed from the model's path to the end of its first call, at one thread; imports are not in it.
A build uses every core, and its workers' memory is not in the peak.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

Cost = tuple[str, str, str]
"""What was measured, refcomp's figure, and how it compares."""
MIB = 1 << 20
TITLES = {"resnet18": "ResNet-18", "minilm": "MiniLM, 128 tokens"}


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_bytes() -> int:
    """The most that this process has had resident. `getrusage` would count its parent's memory before the exec."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def python(folder: Path, *arguments: Any, cache: str = "cache") -> Any:
    """What a fresh process prints, as JSON."""
    settings = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    settings |= {"PYTHONPYCACHEPREFIX": str(folder / "bytecode"), "REFCOMP_CACHE_DIR": str(folder / cache)}
    return json.loads(subprocess.check_output([sys.executable, *map(str, arguments)], env=settings))


def load_here(engine: str, path: str) -> dict[str, float]:
    """Load a model and call it once. The process has imported nothing else that is large."""
    feeds = pickle.loads(Path(f"{path}.feeds").read_bytes())
    module = __import__(engine, fromlist=["InferenceSession"])
    options = module.SessionOptions()
    options.intra_op_num_threads, start = 1, time.perf_counter()
    session = module.InferenceSession(path, options, ["CPUExecutionProvider"])
    session.run(None, feeds)
    figures = {"seconds": time.perf_counter() - start, "resident": resident_bytes(), "peak": peak_bytes()}
    if engine != "onnxruntime":
        figures["weights"] = sum(data.array.nbytes for _, data in session.kernel.program.constants)
    return figures


def dense_layers(widths: list[int]) -> bytes:
    """Three nodes for each width after the first."""
    from models import FLOAT, Net

    net, x = Net(17), "x"
    for ins, outs in pairwise(widths):
        x = net.Relu(net.dense(x, ins, outs))
    return net.model([("x", FLOAT, ["rows", widths[0]])], [(x, FLOAT, ["rows", widths[-1]])])


def build_here(layers: str, kinds: str) -> float:
    """The seconds to build layers of so many kinds, after a first build has paid for the imports."""
    import numpy as np

    from refcomp.onnx import InferenceSession

    for widths in ([200, 300, 200], [32 + 37 * at % int(kinds) for at in range(int(layers) + 1)]):
        model, start = dense_layers(widths), time.perf_counter()
        InferenceSession(model, threads=1).run(None, {"x": np.ones((1, widths[0]), np.float32)})
    return time.perf_counter() - start


def calls(folder: Path, seeded: bool) -> Iterator[Cost]:
    import numpy as np

    import refcomp
    from refcomp import te

    x, y = te.placeholder((16,), name="A"), te.placeholder((16,), name="B")
    kernel = refcomp.build(te.create_prim_func([x, y, te.compute((16,), lambda i: x[i] + y[i], "C")]))
    a, b, c = (np.random.default_rng(seed).random(16, np.float32) for seed in range(3))
    for title, arguments in (("into an array", "a, b, c"), ("into a new array", "a, b")):
        timers = [timeit.Timer(f"f({arguments})", globals={"f": f, "a": a, "b": b, "c": c}) for f in (kernel, np.add)]
        ours, numpys = map(min, zip(*([t.timeit(10_000) / 10_000 for t in timers] for _ in range(20)), strict=True))
        if not all(np.array_equal(kernel(a, b, *out), a + b) for out in ([], [], [c], [c])):
            raise SystemExit("the sum is wrong")
        yield f"adding 16 floats {title}", f"{ours * 1e6:.2f} us", f"{ours / numpys:.2f} times `np.add`'s time"


def loads(folder: Path, seeded: bool) -> Iterator[Cost]:
    import models
    import onnx

    def saved(name: str, source: bytes | str, feeds: Any) -> Path:
        (path := folder / f"{name}.onnx").write_bytes(
            source if isinstance(source, bytes) else Path(source).read_bytes()
        )
        Path(f"{path}.feeds").write_bytes(pickle.dumps(feeds))
        return path

    small = saved("small", models.bert(1, 24, 2), models.feeds("bert", 19))
    for engine in ("refcomp.onnx", "onnxruntime"):
        python(folder, __file__, "--here", "load_here", engine, small)  # for the bytecode
    for name, title in TITLES.items():
        path = saved(name, models.model(name, seeded), models.feeds(name))
        stored = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in onnx.load(path).graph.initializer)
        engines = ["refcomp.onnx", *["refcomp.onnx", "onnxruntime"] * 3]
        cold, *warm = (python(folder, __file__, "--here", "load_here", each, path, cache=name) for each in engines)
        ours, peer = ({key: median(run[key] for run in warm[at::2]) for key in warm[at]} for at in (0, 1))
        growth = max(ours["weights"] - stored, 0)
        yield f"{title}: load with an empty cache", f"{cold['seconds']:.1f} s", ""
        yield (
            f"{title}: load with a warm cache",
            f"{ours['seconds']:.2f} s",
            f"onnxruntime takes {peer['seconds']:.2f} s",
        )
        yield (
            f"{title}: resident after that",
            f"{ours['resident'] / MIB:.0f} MiB, of which weights grew by {growth / MIB:.0f}",
            f"less the growth, {(ours['resident'] - growth) / peer['resident']:.2f} times onnxruntime's",
        )
        for cache, peak in (("an empty", cold["peak"]), ("a warm", ours["peak"])):
            ratio = f"{peak / peer['peak']:.2f} times onnxruntime's"
            yield f"{title}: peak memory with {cache} cache", f"{peak / MIB:.0f} MiB", ratio


def imports(folder: Path, seeded: bool) -> Iterator[Cost]:
    script = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"
    modules = ("numpy", "refcomp", "onnx", "refcomp.onnx")
    rounds = [[python(folder, "-c", script.format(module)) for module in modules] for _ in range(3)]
    best = dict(zip(modules, map(min, zip(*rounds, strict=True)), strict=True))
    for peer, own in zip(modules[::2], modules[1::2], strict=True):
        yield f"`import {own}`", f"{best[own] * 1e3:.0f} ms", f"{best[own] / best[peer]:.2f} times `import {peer}`"


def scaling(folder: Path, seeded: bool) -> Iterator[Cost]:
    for title, layers, kinds in (("all alike", 100, 1), ("no two alike", 10, 101)):
        few, many = (
            python(folder, __file__, "--here", "build_here", count, kinds, cache=f"{count} of {kinds}")
            for count in (layers, 10 * layers)
        )
        yield (
            f"building {10 * layers:,} dense layers, {title}",
            f"{many:.1f} s",
            f"{many / few:.1f} times {layers} layers",
        )


def leaks(folder: Path, seeded: bool) -> Iterator[Cost]:
    """Each size comes four times in a row, so calls are checked both in Python and by generated code."""
    import numpy as np

    from refcomp.onnx import InferenceSession

    session, marks = InferenceSession(dense_layers([16, 32, 8])), []
    feeds = [{"x": np.ones((2 + at // 4, 16), np.float32)} for at in range(20)]
    for count in (5_000, 100_000):
        for at in range(count):
            session.run(None, feeds[at % len(feeds)])
        gc.collect()
        marks.append((resident_bytes(), sys.getallocatedblocks()))
    grown, blocks = (after - before for before, after in zip(*marks, strict=True))
    yield "100,000 calls of a model, at five sizes", f"{grown // 1024:+} KiB resident", f"{blocks:+} blocks of Python's"


COSTS: dict[str, Callable[[Path, bool], Iterator[Cost]]] = {
    f.__name__: f for f in (calls, loads, imports, scaling, leaks)
}


def measure(names: list[str], seeded: bool) -> Iterator[Cost]:
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            yield from COSTS[name](Path(folder), seeded)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(COSTS))
    parser.add_argument("--seeded", action="store_true", help="seeded weights, which need no download")
    parser.add_argument("--here", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(json.dumps({"load_here": load_here, "build_here": build_here}[options.here[0]](*options.here[1:])))
    elif unknown := set(options.names) - set(COSTS):
        parser.error(f"there is no {min(unknown)}; choose from {', '.join(COSTS)}")
    else:
        for cost in measure(options.names, options.seeded):
            print(*filter(None, cost), sep="; ", flush=True)
