"""Every family of ONNX operators against onnxruntime, one node at a time at seeded, real sizes: a search for cliffs.

Usage: python benchmarks/cpu_sweep.py [FAMILY or CASE ...] [--count 1] [--seed 0] [--threads 1] [--named] [--report]
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from random import Random
from statistics import geometric_mean

from cpu_matmul import best_seconds
from sweep_cases import FAMILIES, Layer

from refcomp.onnx import InferenceSession
from refcomp.tools.cli.bench import difference, peer_session

TOLERANCE = 2e-4
"""How far a result may be from onnxruntime's, as a share of its largest element."""


def compare(name: str, draw: Callable[[Layer], object], random: Random, args: argparse.Namespace) -> float:
    """Print a line, and return our speed as a multiple of onnxruntime's."""
    draw(layer := Layer(random))
    # One thread's own clock leaves out the time that other programs take from it.
    model, clock = layer.finished(args.named), time.thread_time if args.threads == 1 else time.perf_counter
    start = clock()
    sessions = InferenceSession(model, threads=args.threads), peer_session(model, args.threads)
    ours, peer = (partial(session.run, None, layer.feeds) for session in sessions)
    results, build = ours(), clock() - start
    title = f"{name} of {', '.join('x'.join(map(str, x.shape)) or '1' for x in layer.feeds.values())}"
    if not (error := difference(results, peer())) <= TOLERANCE:
        raise SystemExit(f"{title} differs from onnxruntime by {error:.2g}")
    mine, peers = best_seconds([ours, peer], 3, clock)
    print(f"{peers / mine:6.2f} {mine * 1e6:9.1f} us {build:4.1f} s  {title}", flush=True)
    if args.report:
        print(sessions[0].kernel.report)
    return peers / mine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(FAMILIES), metavar="NAME", help=" ".join(FAMILIES))
    parser.add_argument("--count", type=int, default=1, help="how many sizes of each case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--named", action="store_true", help="give the models named dimensions, not fixed ones")
    parser.add_argument("--report", action="store_true", help="also say which rules each case took")
    args = parser.parse_args()
    if unknown := set(args.names).difference(FAMILIES, *FAMILIES.values()):
        parser.error(f"there is no family or case {min(unknown)!r}")
    print(" speed      a call  build")
    found: list[tuple[float, str]] = []
    for family, cases in FAMILIES.items():
        chosen = [(name, at) for name in cases if {family, name} & {*args.names} for at in range(args.count)]
        ratios = [(compare(name, cases[name], Random(f"{name} {args.seed} {at}"), args), name) for name, at in chosen]
        if family in args.names:
            print(f"{geometric_mean(ratio for ratio, _ in ratios):6.2f} is the geometric mean for {family}\n")
        found += ratios
    print(f"{geometric_mean(ratio for ratio, _ in found):6.2f} is the geometric mean of all {len(found)}. The slowest:")
    print(*(f"{ratio:6.2f} {name}" for ratio, name in sorted(found)[:5]), sep="\n")


if __name__ == "__main__":
    main()
