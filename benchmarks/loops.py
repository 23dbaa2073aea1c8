"""ONNX loops of 10,000 trips over small bodies, against onnxruntime on one thread.

Usage: python benchmarks/loops.py [--trips 10000] [--rounds 9]
"""

from __future__ import annotations

import argparse
from functools import partial

import numpy as np
import onnx
from cpu_matmul import best_seconds

from refcomp.onnx import InferenceSession
from refcomp.tools.cli.bench import difference, peer_session

BRANCH = """
  rest = Mod(i, two)
  even = Equal(rest, zero)
  next = If<then_branch = a () => (float[16] p) { p = Add(state, x) },
    else_branch = b () => (float[16] q) { q = Mul(state, half) }>(even)
"""
CONSTANTS = "<int64 zero = {0}, int64 two = {2}, float half = {0.5}, bool yes = {1}>"
MODELS = {
    "Loop with an If": f"""f (int64 trips, float[16] x) => (float[16] y) {CONSTANTS} {{
      y = Loop<body = g (int64 i, bool c, float[16] state) => (bool more, float[16] next) {{
        {BRANCH} more = Identity(c) }}>(trips, yes, x) }}""",
    "the same, with a scan output": f"""f (int64 trips, float[16] x) => (float[16] y, float[?, 16] all) {CONSTANTS} {{
      y, all = Loop<body = g (int64 i, bool c, float[16] state) => (bool more, float[16] next, float[16] row) {{
        {BRANCH} more = Identity(c) row = Identity(next) }}>(trips, yes, x) }}""",
    "Scan of a recurrent cell": """f (float[n, 1, 16] xs, float[1, 16] h, float[16, 16] w) => (last, all) {
      last, all = Scan<num_scan_inputs = 1, body = g (float[1, 16] state, float[1, 16] x) => (next, row) {
        mixed = MatMul(state, w) sum = Add(mixed, x) next = Tanh(sum) row = Identity(next) }>(h, xs) }""",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trips", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    values = {"trips": np.array(args.trips), "x": draw(16), "xs": draw((args.trips, 1, 16)), "h": draw((1, 16))}
    values["w"] = draw((16, 16)) / 8
    print(f"{'':30} {'ms':>8} {'speed / onnxruntime':>20}")
    for name, text in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}')
        feeds = {port.name: values[port.name] for port in model.graph.input}
        peer = peer_session(model.SerializeToString(), 1)
        calls = [partial(x.run, None, feeds) for x in (InferenceSession(model, threads=1), peer)]
        if not difference(*(call() for call in calls)) <= 1e-5:
            raise SystemExit(f"{name} differs from onnxruntime")
        ours, theirs = best_seconds(calls, args.rounds)
        print(f"{name:30} {ours * 1e3:8.3f} {theirs / ours:20.1f}")


if __name__ == "__main__":
    main()
