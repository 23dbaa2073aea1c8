"""Whole ONNX models against onnxruntime: the same answers, then the time of a call at equal threads.

python benchmarks/onnx_models.py resnet18 minilm [--target cpu] [--threads 1] [--seeded] [--check] [--strict]
python benchmarks/onnx_models.py minilm gpt2 --lengths      # how many variants many sequence lengths compile
"""

from __future__ import annotations

import argparse
import hashlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import models
import numpy as np

from refcomp.frontend.onnx.model import Model
from refcomp.graph.folding import split_constants
from refcomp.graph.fusion import fuse
from refcomp.graph.layout import carry_layouts
from refcomp.graph.specialize import History, Inputs
from refcomp.onnx import InferenceSession
from refcomp.tools.cli import bench
from refcomp.tools.cli.bench import difference

AGREEMENT = 1e-4
"""The most that an output may differ from the peer's, as a share of the peer's largest element."""
QUANTIZED_AGREEMENT = 0.03
"""About four steps of an 8-bit output: a sum near the edge of a step may fall on either side, in every layer."""


def peer_session(source: bytes | str, threads: int, optimised: bool = True) -> Any:
    """onnxruntime with all its optimisations, or onnx's slow reference evaluator where that is not installed."""
    try:
        return bench.peer_session(source, threads, optimised=optimised)
    except ImportError:
        from onnx.reference import ReferenceEvaluator

        print("onnxruntime is not installed, so the peer is onnx's reference evaluator")
        return ReferenceEvaluator(source)


def best_seconds(sessions: Sequence[Any], feeds: dict[str, np.ndarray], rounds: int) -> list[float]:
    """Each session's quickest call, taking turns."""
    times: list[list[float]] = [[] for _ in sessions]
    for _ in range(rounds):
        for session, own in zip(sessions, times, strict=True):
            start = time.perf_counter()
            session.run(None, feeds)
            own.append(time.perf_counter() - start)
    return list(map(min, times))


def many_lengths(name: str, ours: InferenceSession, peer: Any) -> Iterator[float]:
    """The difference at each length from 1 to 256; or, for GPT-2, at each of 64 tokens that follow a prompt of 8."""
    if name != "gpt2":
        for feeds in (models.feeds(name, tokens) for tokens in range(1, 257)):
            yield difference(ours.run(None, feeds), peer.run(None, feeds))
        return
    feeds = models.feeds(name, 1) | {"input_ids": np.array([[464, 3139, 286, 4881, 318, 257, 1748, 326]])}
    for total in range(8, 8 + 64):
        feeds["attention_mask"] = np.ones((1, total), np.int64)
        logits, *cache = ours.run(None, feeds)
        yield difference([logits, *cache], peer.run(None, feeds))
        feeds |= zip([key for key in feeds if key.startswith("past")], cache, strict=True)
        feeds["input_ids"] = logits[:, -1:].argmax(-1)


def save_kernels(source: bytes | str, feeds: dict[str, np.ndarray], folder: Path) -> None:
    """Write each distinct kernel as the default rules get it."""
    folder.mkdir(parents=True, exist_ok=True)
    graph = fuse(carry_layouts(Model(source).specialize(Inputs(feeds), History()).program))
    for node in split_constants(graph)[1].nodes:
        if not isinstance(node.callee, str):
            (folder / f"{node.callee.name}.tvmscript").write_text(f"{node.callee}\n", encoding="utf-8")


def compare(name: str, options: argparse.Namespace) -> bool:
    source, feeds = models.model(name, options.seeded), models.feeds(name, options.tokens, options.batch)
    if options.kernels:
        save_kernels(source, feeds, options.kernels / name)
        return True
    peer = judge = peer_session(source, options.threads)
    limit = AGREEMENT
    if name.endswith("int8"):  # without VNNI, onnxruntime's integer kernels saturate
        judge, limit = peer_session(source, options.threads, optimised=False), QUANTIZED_AGREEMENT
    start = time.perf_counter()
    ours = InferenceSession(
        source, target=options.target, threads=options.threads, strict=options.strict, check=options.check
    )
    if options.lengths:
        differences = list(many_lengths(name, ours, peer))
        error, facts = float(np.max(differences)), [f"{len(differences)} calls, {ours.kernel.compiled} variants"]
    else:
        outputs = ours.run(None, feeds)
        facts = [f"load, build and first call {time.perf_counter() - start:.1f} s"]
        error = difference(outputs, judge.run(None, feeds))
        if options.strict:
            facts.append(f"bits {hashlib.sha256(b''.join(y.tobytes() for y in outputs)).hexdigest()[:16]}")
        if options.check:
            sampled = sum(verdict.sampled for verdict in ours.kernel.verdicts)
            facts.append(f"{len(ours.kernel.verdicts)} kernel calls match the interpreter ({sampled} sampled)")
        elif options.rounds:
            mine, theirs = best_seconds([ours, peer], feeds, options.rounds)
            facts.append(f"{mine * 1e3:.2f} ms against {theirs * 1e3:.2f} ms: {theirs / mine:.2f} of the peer's speed")
    print(f"{name}: {'agrees' if error <= limit else 'DIFFERS'} ({error:.1e} of the largest output)", *facts, sep="; ")
    if options.report:
        print(ours.kernel.report)
    return error <= limit


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=models.SEEDED)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=10, help="timed calls; 0 only checks the answers")
    parser.add_argument("--seeded", action="store_true", help="seeded weights, which need no download")
    parser.add_argument("--check", action="store_true", help="replay every step and match every kernel")
    parser.add_argument("--strict", action="store_true", help="exact steps only; prints a digest of the outputs' bits")
    parser.add_argument("--lengths", action="store_true", help="run many sequence lengths, and count the variants")
    parser.add_argument("--report", action="store_true", help="print the rule that each kernel took")
    parser.add_argument("--kernels", type=Path, metavar="FOLDER", help="only write the unscheduled kernels there")
    arguments = parser.parse_args()
    sys.exit(not all([compare(name, arguments) for name in arguments.names]))
