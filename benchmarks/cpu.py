"""The CPU table of docs/reference/performance.md, as Markdown, and its chart. Progress goes to standard error.

Usage: python benchmarks/cpu.py [PART ...] [--threads 1 2] [--seconds 3] [--seeded] [--chart FILE]

A ratio is refcomp's speed over the peer's, from interleaved turns at equal threads, with the results checked. A model's
time is the median of calls that each follow one of its own. See also cpu_matmul.py, cpu_rows.py, cpu_costs.py.
"""

from __future__ import annotations

import cpu_matmul  # isort: skip  (it sets up NumPy's BLAS, before anything imports that)

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median

import cpu_costs
import cpu_rows
import models
import onnx_models

from refcomp.onnx import InferenceSession
from refcomp.tools.cli.bench import difference, peer_session, warm_seconds

MODELS = {
    "resnet18": ("ResNet-18", "resnet18", 0),
    "resnet50": ("ResNet-50", "resnet50", 0),
    "mobilenet": ("MobileNetV2", "mobilenet", 0),
    "minilm16": ("MiniLM, 16 tokens", "minilm", 16),
    "minilm128": ("MiniLM, 128 tokens", "minilm", 128),
    "vit": ("ViT", "vit", 0),
    "gpt2": ("GPT-2, a step after 127 tokens", "gpt2", 128),
    "int8": ("ResNet-18, int8 QDQ", "resnet18_int8", 0),
}
"""Each part's title, model and tokens."""
PARTS = [*MODELS, "matmul", "rows", *cpu_costs.COSTS]


@dataclass
class Row:
    """`ratios` has one for each number of threads, and `seconds` is refcomp's time at the first."""

    title: str
    peer: str
    ratios: Sequence[float]
    seconds: float | None = None


def time_model(part: str, options: argparse.Namespace) -> Row:
    title, name, tokens = MODELS[part]
    source, feeds = models.model(name, options.seeded), models.feeds(name, tokens)
    quantized = name.endswith("int8")  # without VNNI, onnxruntime's integer kernels saturate
    want = onnx_models.peer_session(source, 1, optimised=not quantized).run(None, feeds)
    times = []
    for threads in options.threads:
        calls = [
            partial(s.run, None, feeds)
            for s in (InferenceSession(source, threads=threads), peer_session(source, threads))
        ]
        limit = onnx_models.QUANTIZED_AGREEMENT if quantized else onnx_models.AGREEMENT
        if not all(difference(calls[0](), want) <= limit for _ in range(2)):
            raise SystemExit(f"{title} differs from onnxruntime on {threads} threads")
        rounds, end = [], time.perf_counter() + options.seconds
        while len(rounds) < 5 or time.perf_counter() < end:
            rounds.append(list(map(warm_seconds, calls)))
        times.append(list(map(median, zip(*rounds, strict=True))))
    return Row(title, "onnxruntime", [theirs / ours for ours, theirs in times], times[0][0])


def model_rows(options: argparse.Namespace) -> Iterator[Row]:
    """Each model has a process of its own, so that none inherits another's memory."""
    floats = []
    for part in (part for part in MODELS if part in options.parts):
        with ProcessPoolExecutor(1, get_context("spawn")) as worker:
            row = worker.submit(time_model, part, options).result()
        yield row
        floats += [row.ratios] * (part != "int8")
        if len(floats) == len(MODELS) - 1 and part != "int8":
            yield Row("geometric mean of those", "onnxruntime", list(map(geometric_mean, zip(*floats, strict=True))))


def kernel_rows(options: argparse.Namespace) -> Iterator[Row]:
    if "matmul" in options.parts:
        shapes = [shape for kind in cpu_matmul.SHAPES.values() for shape in kind]
        ratios = [[cpu_matmul.compare(shape, n, "cpu", options.rounds) for shape in shapes] for n in options.threads]
        yield Row(f"matmul, geometric mean of {len(shapes)} shapes", "NumPy", list(map(geometric_mean, ratios)))
        yield Row("matmul, the worst of those", "NumPy", list(map(min, ratios)))
    for name in cpu_rows.WORKLOADS if "rows" in options.parts else ():
        pairs = [
            [cpu_rows.compare(name, shape, n, options.rounds) for shape in cpu_rows.SHAPES] for n in options.threads
        ]
        title = {"chain": "five elementwise operators"}.get(name, name.replace("_", " "))
        for at, peer in enumerate(("NumPy", "onnxruntime")):
            means = [geometric_mean(pair[at] for pair in some) for some in pairs]
            yield Row(f"{title}, geometric mean of {len(cpu_rows.SHAPES)} shapes", peer, means)


def table(rows: Sequence[Row], costs: Sequence[cpu_costs.Cost], threads: Sequence[int]) -> str:
    counts = " / ".join(map(str, threads))
    lines = [("what", "refcomp", f"speed over the peer's, threads: {counts}"), ("---",) * 3]
    for row in rows:
        ratios = " / ".join(f"{ratio:.2f}" for ratio in row.ratios)
        lines.append((row.title, f"{row.seconds * 1e3:.1f} ms" if row.seconds else "", f"{ratios} of {row.peer}"))
    lines += [("**cost**", "**refcomp**", "**compared**"), *costs] if costs else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(rows: Sequence[Row], threads: Sequence[int], path: Path) -> None:
    """Bars from 1, on a scale of ratios. It leaves out NumPy where onnxruntime, the quicker peer, has a bar."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = list({row.title: row for row in rows}.values())
    axes = Figure((9, 1.2 + 0.4 * len(rows)), layout="constrained").subplots()
    height = 0.8 / len(threads)
    for at, count in enumerate(threads):
        ratios, places = [row.ratios[at] for row in rows], [n - 0.4 + (at + 0.5) * height for n in range(len(rows))]
        bars = axes.barh(places, [r - 1 for r in ratios], height, left=1, label=f"{count} thread{'s' * (count > 1)}")
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    every = [ratio for row in rows for ratio in row.ratios]
    low, high = min(*every, 1) / 1.15, max(*every, 1) * 1.2
    ticks = [tick for tick in (0.25, 0.5, 0.8, 1, 1.25, 1.5, 2, 3, 5, 10) if low <= tick <= high]
    axes.set(xscale="log", xlim=(low, high), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("speed over onnxruntime's (for matmul, NumPy's)")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.legend(loc="outside upper right", ncols=len(threads), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "refcomp"}):
        axes.figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART", help=f"some of: {' '.join(PARTS)}")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=3, help="how long to time a model for, at each thread count")
    parser.add_argument("--rounds", type=int, default=9, help="how many turns a single kernel takes")
    parser.add_argument("--seeded", action="store_true", help="seeded weights, which need no download")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios, as SVG or PNG")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    rows, costs, start = list[Row](), list[cpu_costs.Cost](), time.perf_counter()
    measured = cpu_costs.measure([part for part in cpu_costs.COSTS if part in options.parts], options.seeded)
    with redirect_stdout(sys.stderr):
        for found, source in ((rows, model_rows(options)), (rows, kernel_rows(options)), (costs, measured)):
            for item in source:
                found.append(item)
                print(f"{time.perf_counter() - start:4.0f} s: {item}", flush=True)
    print(table(rows, costs, options.threads))
    if options.chart and rows:
        draw(rows, options.threads, options.chart)


if __name__ == "__main__":
    main()
