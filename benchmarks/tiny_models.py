"""Holds TFLite models to reference answers, byte for byte, on each target.

Usage: python benchmarks/tiny_models.py FOLDER [--target T ...]

Beside each NAME.tflite, NAME.npz has `inputs` and `outputs`, one example to a row. It may also have `logits`, the input
of the model's last operator. Instructions are counted in an emulator, and are not cycles. A difference exits with 1.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np
import tflite

import refcomp


def agrees(path: Path, target: str) -> bool:
    answers, graph = np.load(path.with_suffix(".npz")), tflite.Model.GetRootAs(path.read_bytes()).Subgraphs(0)
    tensors = {"outputs": graph.Outputs(0), "logits": graph.Operators(graph.OperatorsLength() - 1).Inputs(0)}
    tensors = {name: number for name, number in tensors.items() if name in answers}
    start = time.perf_counter()
    kernel = refcomp.build(refcomp.load(path, list(tensors.values())), target)
    seconds = time.perf_counter() - start
    results = [kernel.run({kernel.input_names[0]: x}) for x in answers["inputs"]]
    wrong = {name: int(np.sum(answers[name] != [y[at] for y in results])) for at, name in enumerate(tensors)}
    verdicts = ", ".join(f"{count} of {answers[name].size} {name} differ" for name, count in wrong.items())
    counted = f", {count:,} instructions a call" if (count := getattr(kernel, "instructions", None)) else ""
    print(f"{path.stem:10} {target:10} {verdicts}; built in {seconds:.1f} s{counted}", flush=True)
    return not any(wrong.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", action="append")
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob("*.tflite"))):
        parser.error(f"{options.folder} has no .tflite file")
    targets = options.target or ["interp", "cpu", "cortex-m7", "aarch64"]
    raise SystemExit(not all([agrees(path, target) for path in paths for target in targets]))


if __name__ == "__main__":
    main()
