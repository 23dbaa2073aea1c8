"""One sample's bits, alone and in company, on models with real weights. It fails if any differ.

Usage: python benchmarks/invariance.py [minilm] [resnet18] [--seeded] [--fast-math]

Each model runs with its sizes named and with them fixed, since the rules plan for what they know.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import models
import numpy as np
import onnx
import onnx_models

import refcomp
from refcomp.onnx import InferenceSession
from refcomp.tools.cli.bench import difference

Feeds = Mapping[str, np.ndarray]
TOKENS = 20
AVX2, AVX512 = "llvm -mcpu=haswell", "llvm -mcpu=skylake-avx512"


def with_sizes(source: bytes | str, feeds: Feeds, fixed: bool) -> bytes:
    """The model with the shapes of these feeds, or else with a batch of any size."""
    model = onnx.load(source) if isinstance(source, str) else onnx.load_from_string(source)
    for info in model.graph.input:
        dims = info.type.tensor_type.shape.dim
        if fixed:
            for dim, extent in zip(dims, feeds[info.name].shape, strict=True):
                dim.dim_value = extent
        elif not dims[0].dim_param:
            dims[0].dim_param = "batch"
    for info in model.graph.output:
        info.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    return model.SerializeToString()


def among(name: str, sample: Feeds, batch: int, tokens: int) -> Feeds:
    """A batch of other samples, which ends with this one. Its padding holds other tokens, and is masked."""
    feeds = models.feeds(name, tokens, batch)
    for key, value in sample.items():
        if "mask" in key:
            feeds[key][-1] = 0
        feeds[key][-1, : value.shape[1]] = value[0]
    return feeds


def results(name: str, source: bytes | str, sample: Feeds, **level: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The batch's last result under each condition."""

    def run(feeds: Feeds, fixed: bool, **options: Any) -> np.ndarray:
        return InferenceSession(with_sizes(source, feeds, fixed), **level, **options).run(None, feeds)[0][-1]

    for fixed in (False, True):
        sizes = "fixed" if fixed else "named"
        for threads in (1, 2):
            yield f"{sizes} sizes, alone, threads={threads}", run(sample, fixed, threads=threads)
        yield f"{sizes} sizes, built for AVX2", run(sample, fixed, target=AVX2)
        for batch, tokens in [(5, TOKENS), (1, 64), (3, 130), (1, 384)] if name == "minilm" else [(2, 0), (16, 0)]:
            padding = f", padded to {tokens}" * (tokens > TOKENS)
            yield f"{sizes} sizes, in a batch of {batch}{padding}", run(among(name, sample, batch, tokens), fixed)
    with TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(with_sizes(source, sample, True))
        wide = refcomp.lower(refcomp.load(path), AVX512, **level)
    outputs = refcomp.build(wide, "cpu").run(sample)
    yield "fixed sizes, scheduled for AVX-512", outputs[0][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["minilm", "resnet18"], metavar="MODEL")
    parser.add_argument("--seeded", action="store_true", help="seeded weights, which need no download")
    parser.add_argument("--fast-math", action="store_true", help="the level that makes no such promise")
    options, failed = parser.parse_args(), False
    for name in options.names:
        source, sample = models.model(name, options.seeded), models.feeds(name, TOKENS)
        want = InferenceSession(source, fast_math=options.fast_math).run(None, sample)[:1]
        apart = difference(want, onnx_models.peer_session(source, 1).run(None, sample)[:1])
        print(f"{name}: differs from onnxruntime by {apart:.1e} of its largest output")
        failed |= not apart <= onnx_models.AGREEMENT
        bits = want[0][0].view(np.uint32)
        for title, got in results(name, source, sample, fast_math=options.fast_math):
            changed = np.count_nonzero(got[: len(bits)].view(np.uint32) != bits)
            print(f"{name}: {title}: {changed:,} of {bits.size:,} values change", flush=True)
            failed |= changed > 0
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
