"""Every family of ONNX operators against torch in its deterministic mode: a search for cliffs. It needs a GPU.

The cases are those of `cpu_sweep.py` in batches, and some that only a GPU finds hard. Both sides are timed in CUDA
graphs, unless the size of a result depends on the data. The first result is held against torch's in float32.

Usage: python benchmarks/cuda_sweep.py [FAMILY or CASE ...] [--seed 0] [--named] [--report] [--target cuda]
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import groupby
from random import Random
from statistics import geometric_mean
from threading import Barrier, BrokenBarrierError, Lock
from typing import NamedTuple

import numpy as np
import onnx
import sweep_cases
import torch
from cuda_peers import OPERATORS, as_torch
from cuda_timing import as_graph, interleaved
from ml_dtypes import int4
from onnx import helper, numpy_helper
from sweep_cases import Layer, between, top

import refcomp
from refcomp.frontend.onnx import read
from refcomp.support.cores import usable_cores

BATCH, CALLS = 8, 5
IN_FLOAT32 = {"scatter", "scan", "sort", "resize", "signal", "float32"}
"""The families that models run in float32. The others are in float16."""
UNLIKE_TORCH = {"Resize_nearest_down", "Resize_antialias"}
"""torch breaks ties, and weighs the border, in another way."""
SIZED_BY_DATA = {"Compress", "NonZero", "NonMaxSuppression", "NonMaxSuppression_classes", "RoiAlign_adaptive", "Unique"}


class Result(NamedTuple):
    family: str
    title: str
    speed: float
    """Ours, as a multiple of torch's."""
    microseconds: float
    report: str


class Batch(Layer):
    """A layer whose pictures, features, tokens and sounds come in batches."""

    def picture(self) -> str:
        return self.batched(super().picture())

    def features(self) -> str:
        return self.batched(super().features())

    def tokens(self) -> str:
        return self.batched(super().tokens())

    def logits(self) -> str:
        return self.batched(super().logits())

    def sound(self) -> str:
        return self.batched(super().sound())

    def batched(self, x: str) -> str:
        first, *rest = self.feeds.pop(x).shape
        return self.x(BATCH * first, *rest)

    def model(self, *ends: Sequence[tuple[object, ...]]) -> bytes:
        """Protocol buffers merge when they are joined, so this adds onnxruntime's operators."""
        vendor = onnx.ModelProto(opset_import=[helper.make_opsetid("com.microsoft", 1)])
        return super().model(*ends) + vendor.SerializeToString()

    def halve(self) -> None:
        self.feeds = {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in self.feeds.items()}
        scales = {node.input[2] for node in self.nodes if node.op_type == "Resize"}
        for x in self.constants:
            if x.data_type == onnx.TensorProto.FLOAT and x.name not in scales:
                x.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(x).astype(np.float16), x.name))


def thin(rows: int, terms: int, columns: int, n: Layer) -> None:
    n.Relu(n.MatMul(n.x(rows, terms), n.weight("", (terms, columns))))


def four_bits(rows: int, terms: int, columns: int, n: Layer, **form: int) -> None:
    codes, scales = n.random.integers(0, 256, (columns, terms // 32, 16), np.uint8), [columns * terms // 32]
    form |= {"K": terms, "N": columns, "block_size": 32}
    n.MatMulNBits(n.x(rows, terms), codes, n.weight("", scales), domain="com.microsoft", **form)


def dequantized(rows: int, terms: int, columns: int, n: Layer) -> None:
    codes, scales = n.random.integers(-8, 8, (terms, columns), np.int8).astype(int4), (terms // 32, columns)
    n.MatMul(n.x(rows, terms), n.DequantizeLinear(codes, n.weight("", scales), axis=0, block_size=32))


def recurrent(kind: str, gates: int, batch: int, hidden: int, n: Layer, **form: int) -> None:
    w, r = (n.weight("", (1, gates * hidden, hidden), 0.05) for _ in range(2))
    getattr(n, kind)(n.x(64, batch, hidden), w, r, n.weight("", (1, 2 * gates * hidden)), hidden_size=hidden, **form)


def rows_into(n: Layer, **form: str) -> None:
    n.ScatterND(n.x(4096, 64), n.indices(4096, 16384, 1), n.x(16384, 64), **form)


def messages(n: Layer) -> None:
    """`scatter_add` as graph networks call it."""
    targets = n.Expand(n.indices(4096, 16384, 1), [16384, 64])
    n.ScatterElements(n.x(4096, 64), targets, n.x(16384, 64), axis=0, reduction="add")


def over_channels(n: Layer, x: str, channels: int) -> str:
    y = n.LayerNormalization(n.Transpose(x, perm=[0, 2, 3, 1]), n.weight("", [channels]), n.weight("", [channels]))
    return n.Transpose(y, perm=[0, 3, 1, 2])


def in_unet(middle: Callable[[Layer, str, int], str], n: Layer) -> None:
    x = n.Conv(n.x(2, 32, 64, 64), n.weight("", (320, 32, 1, 1)))
    n.Conv(middle(n, x, 320), n.weight("", (32, 320, 1, 1)))


THIN = [
    (1, 768, 768),
    (1, 4096, 14336),
    (1, 2048, 5632),
    (2, 5632, 2048),
    (4, 1024, 512),
    (8, 2048, 2048),
    (16, 4096, 4096),
]
PACKED = [(1, 4096, 14336), (1, 2048, 2048), (4, 4096, 4096), (16, 2048, 2048), (512, 2048, 5632)]
MORE: dict[str, dict[str, Callable[[Layer], object]]] = {
    "reduce": {
        "ReduceSum_long": lambda n: n.ReduceMean(n.x(1 << 24, low=0), [0]),
        "ReduceSum_columns": lambda n: n.ReduceSum(n.x(65536, 96), [0]),
        "ReduceMean_batch": lambda n: n.ReduceMean(n.features(), [0, 2, 3]),
        "ArgMax_one_row": lambda n: n.ArgMax(n.x(1, 128256), axis=-1),
    },
    "norm": {
        "LayerNorm_channels": lambda n: over_channels(n, x := n.features(), n.shape(x)[1]),
        "GroupNorm_large": lambda n: n.GroupNormalization(
            x := n.x(1, 128, 256, 256), n.like(x, 1), n.like(x, 1), num_groups=32
        ),
        "Softmax_tokens": lambda n: n.Softmax(n.tokens(), axis=1),
        "Softmax_one_row": lambda n: n.Softmax(n.x(1, 128256)),
        "Softmax_short": lambda n: n.Softmax(n.x(8, 8400, 4, 16)),
    },
    "between": {
        "LayerNorm_between": partial(between, over_channels),
        **{f"{name}_unet": partial(in_unet, sweep_cases.MIDDLES[name]) for name in ("GroupNorm", "InstanceNorm")},
    },
    "movement": {"Transpose_large": lambda n: n.Transpose(n.x(4096, 4096), perm=[1, 0])},
    "scatter": {
        "ScatterND_rows": rows_into,
        "ScatterND_rows_add": partial(rows_into, reduction="add"),
        "ScatterElements_messages": messages,
        "ScatterND_pooling": lambda n: n.ScatterND(
            n.x(32, 64), n.indices(32, 50_000, 1), n.x(50_000, 64), reduction="add"
        ),
    },
    "scan": {
        "CumSum_vocabulary": lambda n: n.CumSum(n.x(32, 32000, low=0), -1),
        "CumSum_million": lambda n: n.CumSum(n.x(1 << 20, low=0), 0),
    },
    "sort": {
        "TopK_rows": lambda n: top(n, n.x(64, 4096), 4096),
        "TopK_million": lambda n: top(n, n.x(1 << 20), 1 << 20),
        "TopK_one_row": lambda n: top(n, n.x(1, 128256), 50),
    },
    "resize": {
        "GridSample": lambda n: n.GridSample(x := n.features(), n.x(BATCH, *n.shape(x)[2:], 2)),
        "GridSample_picture": lambda n: n.GridSample(x := n.picture(), n.x(BATCH, *n.shape(x)[2:], 2), align_corners=1),
    },
    "recurrent": {
        "LSTM_1x256": partial(recurrent, "LSTM", 4, 1, 256),
        "LSTM_32x512": partial(recurrent, "LSTM", 4, 32, 512),
        "GRU_32x512": partial(recurrent, "GRU", 3, 32, 512, linear_before_reset=1),
    },
    "thin": {"MatMul_{}x{}x{}".format(*sizes): partial(thin, *sizes) for sizes in THIN},
    "float32": {
        **{"MatMul_{}x{}x{}_f32".format(*sizes): partial(thin, *sizes) for sizes in THIN},
        "LSTM_1x256_f32": partial(recurrent, "LSTM", 4, 1, 256),
        "LSTM_32x512_f32": partial(recurrent, "LSTM", 4, 32, 512),
    },
    "packed": {
        **{"MatMulNBits_{}x{}x{}".format(*sizes): partial(four_bits, *sizes) for sizes in PACKED},
        **{"MatMulNBits_{}x{}x{}_level4".format(*n): partial(four_bits, *n, accuracy_level=4) for n in PACKED[::2]},
        **{"DequantizeLinear_{}x{}x{}".format(*sizes): partial(dequantized, *sizes) for sizes in PACKED[::2]},
    },
}
FAMILIES = {name: sweep_cases.FAMILIES.get(name, {}) | MORE.get(name, {}) for name in sweep_cases.FAMILIES | MORE}


def drawn(family: str, name: str, args: argparse.Namespace) -> tuple[onnx.ModelProto, list[np.ndarray]] | None:
    """A case's model and inputs, if torch has its operators."""
    FAMILIES[family][name](layer := Batch(Random(f"{name} {args.seed}")))
    if name in UNLIKE_TORCH or any(node.op_type not in OPERATORS for node in layer.nodes):
        return None
    if family not in IN_FLOAT32:
        layer.halve()
    return onnx.load_from_string(layer.finished(args.named)), list(layer.feeds.values())


class Race:
    """A case that is built, checked and captured."""

    def __init__(self, family: str, name: str, model: onnx.ModelProto, feeds: list[np.ndarray], target: str) -> None:
        self.family, self.title = family, f"{name} of {', '.join('x'.join(map(str, x.shape)) for x in feeds)}"
        self.kernel, inputs = refcomp.build(read(model), target), [torch.from_numpy(x).cuda() for x in feeds]
        got = got[0] if isinstance(got := self.kernel(*inputs), tuple) else got
        want = as_torch(model, torch.float32)(*(x.float() if x.is_floating_point() else x for x in inputs))[0].double()
        tolerance = 0 if not got.is_floating_point() else 2e-4 if family in IN_FLOAT32 else 1e-2
        if got.shape != want.shape or not (got.double() - want).norm() <= tolerance * want.norm():
            raise ValueError(f"{self.title} differs from torch")
        peer = as_torch(model, torch.float32 if family in IN_FLOAT32 else torch.float16)
        self.calls = [partial(self.kernel, *inputs), partial(peer, *inputs)]  # the graphs need their arrays kept
        self.repeats = CALLS if name not in SIZED_BY_DATA else 1
        self.runs = [as_graph(call, CALLS) for call in self.calls] if self.repeats > 1 else self.calls

    def result(self) -> Result:
        mine, peers = (1e3 * time / self.repeats for time in interleaved(*self.runs, rounds=3, calls=2))
        return Result(self.family, self.title, peers / mine, mine, self.kernel.report)


def run_share(cases: list[tuple[str, str]], args: argparse.Namespace, ready: Barrier, card: Lock) -> list[Result]:
    """One process's cases. All processes prepare theirs at once, and then each has the card to itself."""
    set_up_torch()
    try:
        races = [Race(*case, *found, args.target) for case in cases if (found := drawn(*case, args))]
        torch.cuda.synchronize()
        ready.wait()
        with card:
            results = [race.result() for race in races]
        ready.wait()  # a process that ends takes the card for a while
    except BrokenBarrierError:  # another process failed, and says why
        return []
    except BaseException:
        ready.abort()
        raise
    return results


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(FAMILIES), metavar="NAME", help=" ".join(FAMILIES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--named", action="store_true", help="give the models named dimensions, not fixed ones")
    parser.add_argument("--report", action="store_true", help="also say which rules each case took")
    parser.add_argument("--target", default="cuda", help="such as 'cuda -no-wgmma', for the rules of older cards")
    args = parser.parse_args()
    if unknown := set(args.names).difference(FAMILIES, *FAMILIES.values()):
        parser.error(f"there is no family or case {min(unknown)!r}")
    return args


def set_up_torch() -> None:
    """Deterministic wherever torch can be. Filling new memory with NaN would slow both sides."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    warnings.filterwarnings("ignore", ".*does not have a deterministic implementation")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)


def main() -> None:
    args, context, cores = arguments(), multiprocessing.get_context("fork"), min(usable_cores(), 16)
    # The processes fork before anything here touches the card.
    cases = [(family, name) for family, names in FAMILIES.items() for name in names if {family, name} & {*args.names}]
    shares = [cases[first::cores] for first in range(min(cores, len(cases)))]
    with context.Manager() as manager, ProcessPoolExecutor(len(shares), context) as pool:
        run = partial(run_share, args=args, ready=manager.Barrier(len(shares)), card=manager.Lock())
        results = sorted(result for share in pool.map(run, shares) for result in share)
    print(f" speed      a call  on {torch.cuda.get_device_name()}")
    for family, members in groupby(results, lambda result: result.family):
        for x in (found := list(members)):
            print(f"{x.speed:6.2f} {x.microseconds:9.1f} us  {x.title}" + f"\n{x.report}" * args.report)
        print(f"{geometric_mean(x.speed for x in found):6.2f} is the geometric mean for {family}\n")
    print(f"{geometric_mean(x.speed for x in results):6.2f} is the geometric mean of all {len(results)}. The slowest:")
    print(*(f"{x.speed:6.2f} {x.title}" for x in sorted(results, key=lambda x: x.speed)[:5]), sep="\n")


if __name__ == "__main__":
    main()
