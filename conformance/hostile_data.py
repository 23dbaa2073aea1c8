"""Hostile but valid arrays, and an ONNX model that is built from them together with its exact answer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from conformance.bounds import Bounded

T = TypeVar("T")
Shape = Sequence[int]
KINDS = ("outliers", "masked", "zeros", "offset", "constant", "narrow", "huge", "large", "tiny", "uneven")
OPSET = 24


@dataclass(frozen=True)
class Value(Bounded):
    """A tensor of the model."""

    name: str


class Draft:
    """A model in the making. Its nodes take and give `dtype`, and a result goes on to the next node in `kept`."""

    def __init__(self, rng: np.random.Generator, dtype: DTypeLike, kept: DTypeLike) -> None:
        self.rng, self.dtype, self.kept = rng, np.dtype(dtype), np.dtype(kept)
        self.limits = ml_dtypes.finfo(self.dtype)
        self.largest = float(self.limits.max)
        self.nodes: list[onnx.NodeProto] = []
        self.feeds: dict[str, np.ndarray] = {}
        self.weights: dict[str, np.ndarray] = {}
        self.kinds: list[str] = []

    def pick(self, *options: T) -> T:
        return options[self.rng.integers(len(options))]

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def between(self, low: float, high: float) -> float:
        """A number whose logarithm is uniform."""
        return math.exp(self.rng.uniform(math.log(low), math.log(high)))

    def extent(self, low: int, high: int) -> int:
        return round(self.between(low, high))

    def _region(self, shape: Shape) -> tuple[slice, ...]:
        """A box that spans the whole of about half the axes."""
        ends = (sorted(self.rng.choice(n + 1, 2, replace=False)) if self.chance(0.6) else (0, n) for n in shape)
        return tuple(slice(*pair) for pair in ends)

    def hostile(self, shape: Shape, kinds: Sequence[str] = KINDS) -> np.ndarray:
        """Finite numbers of one of these kinds."""
        drifts = kinds is KINDS and math.prod(shape) > 20000 and self.chance(0.4)  # a long sum of one sign drifts most
        rng, kind = self.rng, self.pick(*(("constant", "offset") if drifts else kinds))
        self.kinds.append(kind)
        x = rng.standard_normal(shape, np.float32).astype(np.float64)
        match kind:
            case "outliers":
                x.flat[rng.integers(x.size, size=3)] *= self.between(300, min(self.largest, 1e12))
            case "masked":  # as a depth map or a padded batch marks what is missing
                x[self._region(shape)] = self.pick(-9999, -1e4, -1e9, 1e6)
            case "zeros":
                x = np.maximum(x, 0) * self.between(1, 1000)
                x[self._region(shape)] = 0
            case "offset":  # a variance that is tiny beside the mean
                x = (x + self.between(10, 3000)) * self.pick(1, -1, 0.01)
            case "constant":  # every rounding of a running sum then goes the same way
                x = np.full(shape, self.pick(0.1, 0.7, 1.1, 255))
            case "narrow":  # a variance that is tiny beside a norm's epsilon
                x *= self.between(1e-5, 1e-2)
            case "huge":
                x = rng.uniform(0.3, 1, shape) * self.largest * (np.sign(x) if self.chance(0.5) else 1)
            case "large":  # squares and products are near the limit, or past that of float16
                x *= math.sqrt(self.largest) * self.between(0.01, 2)
            case "tiny":
                x *= float(self.limits.tiny) * self.between(0.5, 1000)
            case "uneven":  # each slice along one axis has a scale of its own
                axis, span = rng.integers(len(shape)), min(math.log(self.largest) / 2, 20)
                x *= np.exp(rng.uniform(-span, span, [n if at == axis else 1 for at, n in enumerate(shape)]))
        return np.clip(x, -self.largest, self.largest)

    def poisoned(self, x: np.ndarray) -> np.ndarray:
        """Now and then with one infinity or NaN, which must reach only the outputs that read it."""
        if self.chance(0.2):
            self.kinds.append("poisoned")
            x.flat[self.rng.integers(x.size)] = self.pick(np.inf, -np.inf, np.nan)
        return x

    def _tensor(self, store: dict[str, np.ndarray], stem: str, x: ArrayLike, dtype: DTypeLike) -> Value:
        name = f"{stem}{len(store)}"
        store[name] = np.asarray(x).astype(dtype or self.dtype)
        exact = Bounded.of(store[name])
        return Value(exact.value, exact.error, name)

    def input(self, x: ArrayLike, dtype: DTypeLike = None) -> Value:
        return self._tensor(self.feeds, "x", x, dtype)

    def constant(self, x: ArrayLike, dtype: DTypeLike = None) -> Value:
        return self._tensor(self.weights, "w", x, dtype)

    def node(self, operator: str, inputs: Sequence[Value | None], result: Bounded, **attributes: object) -> Value:
        """Adds a node. `result` is its formula in float32, and a node rounds that once."""
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, [x.name if x else "" for x in inputs], [name], **attributes))
        result = result if self.kept == np.float32 else result.rounded(self.kept, 0.5)
        return Value(result.value, result.error, name)

    def model(self, y: Value, dtype: DTypeLike) -> onnx.ModelProto:
        """The model whose output is `y`. An axis of a lone input may have a name in place of its extent."""
        shapes: dict[str, list[int | str]] = {name: list(x.shape) for name, x in self.feeds.items()}
        if len(shapes) == 1 and self.chance(0.15):
            shapes["x0"][self.pick(0, -1)] = "n"
        code = helper.np_dtype_to_tensor_dtype
        inputs = [helper.make_tensor_value_info(name, code(x.dtype), shapes[name]) for name, x in self.feeds.items()]
        output = helper.make_tensor_value_info(y.name, code(np.dtype(dtype)), [None] * y.value.ndim)
        weights = [numpy_helper.from_array(x, name) for name, x in self.weights.items()]
        graph = helper.make_graph(self.nodes, "hostile", inputs, [output], weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=11)
