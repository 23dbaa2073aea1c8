"""Seeded ONNX models with awkward shapes, and their answers worked out in NumPy.

The data are small integers, so every sum is exact in any order. An operator that rounds ends its model.
"""

import math
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

SMALL = (1, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8)
LARGE = (*SMALL, 11, 13, 16, 17, 24, 31, 32, 37, 48, 64, 67, 96, 127, 128, 131)
DTYPES = (*[np.float32] * 12, *[np.float16] * 4, ml_dtypes.bfloat16, np.float64, np.int32, np.int8)
MOST_WORK = 600_000
"""The most multiplications in one operator, which keeps the interpreter quick."""


@dataclass
class Case:
    """A model, its inputs, and its one output. That is `exact`, or else comes from one operator that rounds."""

    model: onnx.ModelProto
    feeds: dict
    want: np.ndarray
    exact: bool


class _Unfit(Exception):
    """The random choices do not make a valid operator of a moderate size."""


def _need(condition):
    if not condition:
        raise _Unfit


def _windows(x, kernel, strides, pads, dilations, fill, ceil_mode=0, beyond=None):
    """`x` (batch, channels, *space) as (batch, channels, *places, offset within the window)."""
    rank, counts = len(kernel), []
    for n, size, stride, before, after, gap in zip(
        x.shape[2:], kernel, strides, pads, pads[rank:], dilations, strict=False
    ):
        room = n + before + after - (size - 1) * gap - 1
        _need(room >= 0)
        count = (math.ceil(room / stride) if ceil_mode else room // stride) + 1
        counts.append(count - (ceil_mode and (count - 1) * stride >= n + before))
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads, pads[rank:], strict=False)], constant_values=fill)
    x = np.pad(
        x, [(0, 0), (0, 0), *((0, stride) for stride in strides)], constant_values=fill if beyond is None else beyond
    )
    axes = list(zip(strides, dilations, counts, strict=True))
    picks = [
        [r * gap + stride * np.arange(n) for r, (stride, gap, n) in zip(at, axes, strict=True)]
        for at in np.ndindex(*kernel)
    ]
    return np.stack([x[(..., *np.ix_(*pick))] for pick in picks], -1)


class _Builder:
    """A chain of nodes. `x` is the value of the last, in float64, and `name` is its name."""

    def __init__(self, rng):
        self.rng, self.dtype = rng, np.dtype(rng.choice(DTYPES))
        self.numbers = np.random.default_rng(rng.getrandbits(32))
        self.nodes, self.feeds, self.weights, self.exact = [], {}, {}, True

    @property
    def floats(self):
        return self.dtype.kind != "i"

    def extent(self, choices=LARGE):
        return 0 if self.rng.random() < 0.025 else self.rng.choice(choices)

    def stored(self, values, dtype=None, fed=False):
        name = f"v{len(self.feeds) + len(self.weights)}"
        (self.feeds if fed else self.weights)[name] = np.asarray(values).astype(dtype or self.dtype)
        return name

    def operand(self, shape, fed=None):
        """The name and value of a new input or weight."""
        _need(math.prod(shape) <= MOST_WORK // 8)
        values = self.numbers.integers(-3, 4, shape).astype(np.float64)
        return self.stored(values, fed=self.rng.random() < 0.4 if fed is None else fed), values

    def emit(self, kind, value, *inputs, **attributes):
        self.nodes.append(helper.make_node(kind, [self.name, *inputs], [f"t{len(self.nodes)}"], **attributes))
        self.name, self.x = self.nodes[-1].output[0], np.asarray(value).astype(self.dtype).astype(np.float64)

    def product(self, kind, value, *inputs, **attributes):
        """A product of 8-bit integers has an operator of its own, and gives int32."""
        if self.dtype == np.int8:
            kind, self.dtype = f"{kind}Integer", np.dtype(np.int32)
        self.emit(kind, value, *inputs, **attributes)

    def window(self, pooling=False):
        """A kernel, and its strides, pads and dilations."""
        _need(3 <= self.x.ndim <= 5)
        rank, choose = self.x.ndim - 2, self.rng.choices
        kernel = choose((1, 1, 2, 3, 3, 3, 4, 5, 7), k=rank)
        pads = [self.rng.randrange(size if pooling else size + 1) * self.rng.choice((0, 1, 1)) for size in kernel * 2]
        _need(self.x.size * math.prod(kernel) <= MOST_WORK)
        return kernel, {
            "strides": choose((1, 1, 1, 2, 2, 3), k=rank),
            "pads": pads,
            "dilations": choose((1, 1, 1, 2, 3), k=rank),
        }

    def groups(self):
        """A number of groups, the input channels in each, and the output channels in each."""
        channels = self.x.shape[1]
        divisors = [n for n in range(1, channels + 1) if channels % n == 0] or [1]
        groups = self.rng.choice((1, 1, divisors[-1], self.rng.choice(divisors)))
        return groups, channels // groups, self.extent(LARGE if groups == 1 else SMALL)

    def conv(self):
        _need(self.dtype != np.int32)
        (kernel, steps), (groups, depth, each) = self.window(), self.groups()
        windows = _windows(self.x, kernel, **steps, fill=0)
        _need(windows.size * each <= MOST_WORK)
        name, w = self.operand((groups * each, depth, *kernel))
        batch, _, *places, size = windows.shape
        grouped = windows.reshape(batch, groups, depth, math.prod(places), size), w.reshape(groups, each, depth, size)
        y = np.einsum("ngcpk,gock->ngop", *grouped).reshape(batch, groups * each, *places)
        names = [name]
        if self.floats and self.rng.random() < 0.5:
            name, bias = self.operand((groups * each,))
            names, y = [*names, name], y + bias.reshape(-1, *[1] * len(places))
        self.product("Conv", y, *names, group=groups, **steps)

    def conv_transpose(self):
        (kernel, steps), (groups, depth, each) = self.window(pooling=True), self.groups()
        batch, channels, *space = self.x.shape
        _need(self.floats and 0 not in space and self.x.size * each * math.prod(kernel) <= MOST_WORK)
        name, w = self.operand((channels, each, *kernel))
        axes = list(zip(space, steps["strides"], steps["dilations"], strict=True))
        whole = [(n - 1) * stride + (size - 1) * gap + 1 for size, (n, stride, gap) in zip(kernel, axes, strict=True)]
        _need(batch * groups * each * math.prod(whole) * math.prod(kernel) <= MOST_WORK)
        y, x = np.zeros((batch, groups, each, *whole)), self.x.reshape(batch, groups, depth, *space)
        for at in np.ndindex(*kernel):
            places = np.ix_(*(r * gap + stride * np.arange(n) for r, (n, stride, gap) in zip(at, axes, strict=True)))
            y[(..., *places)] += np.einsum("ngc...,gco->ngo...", x, w[(..., *at)].reshape(groups, depth, each))
        kept = [slice(a, n - b) for n, a, b in zip(whole, steps["pads"], steps["pads"][len(space) :], strict=False)]
        _need(all(part.start < part.stop for part in kept))
        self.emit("ConvTranspose", y.reshape(batch, groups * each, *whole)[(..., *kept)], name, group=groups, **steps)

    def matmul(self):
        _need(self.x.ndim)
        lead = [self.rng.choice((1, n)) if n != 1 else self.extent(SMALL) for n in self.x.shape[:-2]]
        shape = self.rng.choice(
            [(self.x.shape[-1],), *[(*some, self.x.shape[-1], self.extent()) for some in ([], lead)] * 5]
        )
        name, w = self.operand(shape)
        y = self.x @ w
        _need(y.size * max(self.x.shape[-1], 1) <= MOST_WORK)
        self.product("MatMul", y, name)

    def gemm(self):
        _need(self.x.ndim == 2 and self.floats)
        turn_a, turn_b, columns = self.rng.randrange(2), self.rng.randrange(2), self.extent()
        a = self.x.T if turn_a else self.x
        _need(a.size * columns <= MOST_WORK)
        (b_name, b), (c_name, c) = self.operand((a.shape[1], columns)[:: -1 if turn_b else 1]), self.operand((columns,))
        self.emit("Gemm", 2 * a @ (b.T if turn_b else b) + c, b_name, c_name, alpha=2.0, transA=turn_a, transB=turn_b)

    def pool(self):
        _need(self.dtype != np.int32 and 0 not in self.x.shape[2:])
        kernel, steps = self.window(pooling=True)
        steps["ceil_mode"] = self.rng.choice((0, 0, 1))
        if not self.floats or self.rng.random() < 0.5:
            y = _windows(self.x, kernel, **steps, fill=-np.inf if self.floats else -128).max(-1)
            return self.emit("MaxPool", y, kernel_shape=kernel, **steps)
        counted = 0 if steps["ceil_mode"] and max(steps["dilations"]) > 1 else self.rng.randrange(2)
        count = _windows(np.ones_like(self.x), kernel, **steps, fill=counted, beyond=0).sum(-1)
        y, self.exact = _windows(self.x, kernel, **steps, fill=0).sum(-1) / count, False
        self.emit("AveragePool", y, kernel_shape=kernel, count_include_pad=counted, **steps)

    def reduce(self):
        _need(self.x.ndim and self.dtype != np.int8)
        axes = tuple(self.rng.sample(range(-self.x.ndim, 0), self.rng.randint(1, self.x.ndim)))
        keep, top = self.rng.randrange(2), np.inf if self.floats else np.iinfo(self.dtype).max
        total = self.x.sum(axes, keepdims=bool(keep))
        results = {
            "ReduceSum": total,
            "ReduceL1": abs(self.x).sum(axes, keepdims=bool(keep)),
            "ReduceMax": self.x.max(axes, keepdims=bool(keep), initial=-top - 1),
            "ReduceMin": self.x.min(axes, keepdims=bool(keep), initial=top),
        }
        if self.floats:
            results["ReduceMean"] = total / math.prod(self.x.shape[axis] for axis in axes)
            results["ReduceL2"] = np.sqrt((self.x**2).sum(axes, keepdims=bool(keep)))
        kind = self.rng.choice(list(results))
        self.exact = kind not in ("ReduceMean", "ReduceL2")
        self.emit(kind, results[kind], self.stored(axes, np.int64), keepdims=keep)

    def normalize(self):
        _need(self.x.ndim and self.floats)
        axis, self.exact = self.rng.choice((-1, self.rng.randrange(self.x.ndim))), False
        if self.rng.random() < 0.5:
            weights = np.exp(self.x - self.x.max(axis, keepdims=True, initial=-np.inf))
            return self.emit("Softmax", weights / weights.sum(axis, keepdims=True), axis=axis)
        axes, count = tuple(range(axis % self.x.ndim, self.x.ndim)), math.prod(self.x.shape[axis:])
        _need(count <= 200)
        centred = self.x - self.x.sum(axes, keepdims=True) / count
        y = centred / np.sqrt((centred**2).sum(axes, keepdims=True) / count + 0.5)
        self.emit("LayerNormalization", y, self.stored(np.ones(self.x.shape[axis:])), axis=axis, epsilon=0.5)

    def between(self):
        """An operator that a kernel may absorb."""
        kind = self.rng.choice(("Relu", "Add", "Mul", "Transpose", "Flatten", "Concat", "Residual"))
        axis = self.rng.randrange(self.x.ndim or 1)
        if kind in ("Add", "Mul"):
            name, other = self.operand([self.rng.choice((1, n, n)) for n in self.x.shape[axis:]])
            self.emit(kind, self.x + other if kind == "Add" else self.x * other, name)
        elif kind == "Relu" or not self.x.ndim:
            self.emit("Relu", np.maximum(self.x, 0))
        elif kind == "Transpose":
            order = self.rng.sample(range(self.x.ndim), self.x.ndim)
            self.emit(kind, self.x.transpose(order), perm=order)
        elif kind == "Flatten":
            self.emit(kind, self.x.reshape(math.prod(self.x.shape[:axis]), math.prod(self.x.shape[axis:])), axis=axis)
        else:
            name, other = self.name, self.x
            self.emit("Abs", abs(other))
            if kind == "Concat":
                self.emit(kind, np.concatenate([self.x, other], axis), name, axis=axis)
            else:
                self.emit("Add", self.x + other, name)

    def chain(self, first, length):
        """Starts from an input that suits the operator `first`, and goes on with any that fit."""
        if first in ("conv", "conv_transpose", "pool"):
            rank = self.rng.choice((1, 2, 2, 2, 3))
            space = [self.extent(LARGE[: 36 // rank + 1]) for _ in range(rank)]
            shape = [self.extent(SMALL[:7]), self.extent(LARGE[:21]), *space]
        else:
            rank = 2 if first == "gemm" else self.rng.choice((1, 2, 2, 2, 3, 3, 4))
            shape = [self.extent(SMALL if axis < rank - 2 else LARGE) for axis in range(rank)]
        self.name, self.x = self.operand(shape, fed=True)
        getattr(self, first)()
        for _ in range(length - 1):
            if not self.exact or not np.isfinite(self.x).all():
                break
            if self.x.size and abs(self.x).max() > 12:
                self.emit("Clip", np.clip(self.x, -9, 11), self.stored(-9), self.stored(11))
            getattr(self, self.rng.choice((*HEAVY, *["between"] * len(HEAVY))))()


HEAVY = ("conv", "conv", "conv", "conv", "matmul", "matmul", "matmul", "pool", "pool", "reduce", "reduce")
HEAVY += ("conv_transpose", "gemm", "normalize")


def _port(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


@np.errstate(all="ignore")
def generate(seed, symbolic=True):
    """The case for a seed. If `symbolic`, some models leave one dimension of their first input open."""
    rng = random.Random(seed)
    first, length = rng.choice(HEAVY), rng.choice((1, 1, 1, 2, 3, 4, 5))
    while True:
        builder = _Builder(rng)
        try:
            builder.chain(first, length)
            break
        except _Unfit:
            continue
    shapes = {name: list(array.shape) for name, array in builder.feeds.items()}
    if rng.random() < 0.2 and symbolic:
        shapes["v0"][rng.randrange(len(shapes["v0"]))] = "n"
    inputs = [_port(name, array.dtype, shapes[name]) for name, array in builder.feeds.items()]
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in builder.weights.items()]
    output = _port(builder.name, builder.dtype, [None] * builder.x.ndim)
    graph = helper.make_graph(builder.nodes, f"seed_{seed}", inputs, [output], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])
    return Case(model, builder.feeds, builder.x.astype(builder.dtype), builder.exact)
