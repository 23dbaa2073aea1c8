"""Families of models with one operator, or one spelled out. Each gives its output, by the operator's stable formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from conformance import bounds
from conformance.bounds import Bounded
from conformance.hostile_data import Draft, Value

LONGEST = 3_000_000
erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x: Bounded) -> Bounded:
    return x.through(lambda v: np.exp(-np.logaddexp(0, -v)))


def _softplus(x: Bounded) -> Bounded:
    return x.through(lambda v: np.logaddexp(0, v))


def _elu(x: Bounded, alpha: float, width: float = 1) -> Bounded:
    return bounds.where(x.value < 0, (x / width).through(np.expm1) * alpha, x)


def _hard_sigmoid(x: Bounded, slope: float) -> Bounded:
    return (x * float(np.float32(slope)) + 0.5).monotone(lambda v: np.clip(v, 0, 1))


ACTIVATIONS: dict[str, tuple[Callable[[Bounded], Bounded], dict[str, float]]] = {
    "Celu": (lambda x: _elu(x, 2, 2), {"alpha": 2.0}),
    "Elu": (lambda x: _elu(x, 1), {}),
    "Gelu": (lambda x: x * 0.5 * ((x * math.sqrt(0.5)).through(erf) + 1), {}),
    "HardSigmoid": (lambda x: _hard_sigmoid(x, 0.2), {}),
    "HardSwish": (lambda x: x * _hard_sigmoid(x, 1 / 6), {}),
    "LeakyRelu": (lambda x: bounds.where(x.value < 0, x * float(np.float32(1e-4)), x), {"alpha": 1e-4}),
    "Mish": (lambda x: x * _softplus(x).through(np.tanh), {}),
    "Selu": (lambda x: _elu(x, 1.6732632423543772) * 1.0507009873554805, {}),
    "Sigmoid": (_sigmoid, {}),
    "Softplus": (_softplus, {}),
    "Softsign": (lambda x: x / (abs(x) + 1), {}),
    "Swish": (lambda x: x * _sigmoid(x), {}),
    "Tanh": (lambda x: x.through(np.tanh), {}),
}


def activation(m: Draft) -> Value:
    x, name = m.input(m.hostile((m.extent(1, 8), m.extent(20, 300)))), m.pick(*ACTIVATIONS)
    formula, attributes = ACTIVATIONS[name]
    return m.node(name, [x], formula(x), **attributes)


def variadic(m: Draft) -> Value:
    shape, count = (m.extent(20, 300),), m.extent(2, 9)
    terms = [m.input(x) for x in m.hostile((count, *shape))]
    if m.chance(0.5):
        return m.node("Sum", terms, reduce(Bounded.__add__, terms))
    return m.node("Mean", terms, reduce(Bounded.__add__, (term / count for term in terms)))


def _lines(m: Draft, longest: int = LONGEST) -> tuple[tuple[int, ...], int]:
    """A shape of rank 3, and one of its axes, which is very long in a third of the draws."""
    length = m.extent(longest // 100, longest) if m.chance(0.3) else m.extent(2, 3000)
    room = max(min(longest // 4 // length, 40), 1)
    shape, axis = [m.extent(1, min(room, 3)), m.extent(1, max(room // 3, 1))], m.pick(0, 1, 2, 2)
    return (*shape[:axis], length, *shape[axis:]), axis


def _logsumexp(x: Bounded, axes: bounds.Axes) -> Bounded:
    weights, peak = bounds.exponentials(x, axes)
    return weights.sum(axes).through(np.log) + peak


REDUCTIONS: dict[str, Callable[[Bounded, bounds.Axes], Bounded]] = {
    "ReduceSum": Bounded.sum,
    "ReduceMean": Bounded.mean,
    "ReduceL1": lambda x, axes: abs(x).sum(axes),
    "ReduceL2": lambda x, axes: (x * x).sum(axes).sqrt(),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes),
    "ReduceLogSum": lambda x, axes: x.sum(axes).through(np.log),
    "ReduceLogSumExp": _logsumexp,
}


def reduced(m: Draft, name: str, x: Value, axes: tuple[int, ...]) -> Value:
    return m.node(name, [x, m.constant(axes, "int64")], REDUCTIONS[name](x, axes))


def reduction(m: Draft) -> Value:
    (shape, axis), name = _lines(m), m.pick(*REDUCTIONS, "ReduceSum", "ReduceMean")
    x = m.input(np.abs(m.hostile(shape)) if name == "ReduceLogSum" else m.hostile(shape))
    return reduced(m, name, x, m.pick((axis,), (axis,), tuple({axis, 1}), (0, 1, 2)))


def running_sum(m: Draft) -> Value:
    shape, axis = _lines(m, LONGEST // 4)
    x, step = m.input(m.hostile(shape)), m.pick(1, -1)
    turned = (*[slice(None)] * axis, slice(None, None, step))
    total = x.moved(lambda v: v[turned]).cumsum(axis).moved(lambda v: v[turned])
    return m.node("CumSum", [x, m.constant(axis, "int64")], total, reverse=int(step < 0))


def softmax(m: Draft) -> Value:
    shape, axis = _lines(m, LONGEST // 8)
    scores = m.hostile(shape)
    if m.chance(0.5):
        hidden = np.moveaxis(scores, axis, 0)[m.extent(1, shape[axis]) :]
        hidden[:] = m.pick(-np.inf, -m.largest, -1e4)
    x, (name, formula) = m.input(scores), m.pick(("Softmax", bounds.softmax), ("LogSoftmax", bounds.log_softmax))
    return m.node(name, [x], formula(x, axis), axis=axis)


def cross_entropy(m: Draft) -> Value:
    rows, classes = m.extent(4, 30000), m.extent(2, 12)
    x, labels = m.input(m.hostile((rows, classes))), m.rng.integers(-1, classes, rows)
    losses = -bounds.log_softmax(x, 1).moved(lambda v: v[np.arange(rows), labels] * (labels >= 0))
    mean = (losses.sum(0) / (labels >= 0).sum()).moved(np.squeeze)
    return m.node("SoftmaxCrossEntropyLoss", [x, m.input(labels, "int64")], mean, ignore_index=-1)


def _image(m: Draft, channels: int) -> tuple[int, ...]:
    """A batch of small images, or now and then one large one."""
    side = math.isqrt(LONGEST // 4 // channels)
    if m.chance(0.15):
        return 1, channels, m.extent(side // 2, side), m.extent(side // 2, side)
    return m.extent(1, 3), channels, m.extent(4, 40), m.extent(4, 40)


def _affine(m: Draft, extent: int) -> tuple[Value, Value]:
    return m.constant(m.rng.uniform(0.5, 2, extent)), m.constant(m.rng.normal(size=extent) * m.pick(0, 1))


def _standard(x: Bounded, axes: bounds.Axes, epsilon: float) -> Bounded:
    centred, variance = bounds.moments(x, axes)
    return centred / (variance + epsilon).sqrt()


def image_norm(m: Draft) -> Value:
    groups, epsilon = m.pick(1, 2, 4), m.pick(1e-5, 1e-6, 1e-12)
    shape = _image(m, groups * m.pick(1, 2, 8))
    x, name = m.input(m.hostile(shape)), m.pick("Instance", "Group", "MeanVariance") + "Normalization"
    if name == "MeanVarianceNormalization":
        centred, variance = bounds.moments(x, (0, 2, 3))
        return m.node(name, [x], centred / (variance.sqrt() + 1e-9))
    named = {"num_groups": groups} if name == "GroupNormalization" else {}
    rows = x.moved(lambda v: v.reshape(shape[0], named.get("num_groups", shape[1]), -1))
    unit, (scale, bias) = _standard(rows, 2, epsilon).moved(lambda v: v.reshape(shape)), _affine(m, shape[1])
    y = unit * scale.value[:, None, None] + bias.value[:, None, None]
    return m.node(name, [x, scale, bias], y, epsilon=epsilon, **named)


def _rows(m: Draft) -> Value:
    return m.input(
        m.hostile((m.extent(1, 3), m.extent(20000, 200000)) if m.chance(0.1) else (m.extent(1, 20), m.extent(8, 2000)))
    )


def row_norm(m: Draft) -> Value:
    x, epsilon = _rows(m), m.pick(1e-5, 1e-6, 1e-12)
    match m.pick("layer", "rms", "lp"):
        case "layer":
            scale, bias = _affine(m, x.value.shape[1])
            y = _standard(x, 1, epsilon) * scale + bias
            return m.node("LayerNormalization", [x, scale, bias], y, epsilon=epsilon)
        case "rms":
            scale, _ = _affine(m, x.value.shape[1])
            return m.node(
                "RMSNormalization", [x, scale], x / ((x * x).mean(1) + epsilon).sqrt() * scale, epsilon=epsilon
            )
    p, unit = m.pick(1, 2), x / np.abs(x.value).max(1, keepdims=True)  # whose squares cannot overflow
    scaled = unit / REDUCTIONS[f"ReduceL{p}"](unit, 1)
    return m.node("LpNormalization", [x], bounds.where(x.value.any(1, keepdims=True), scaled, 0), p=p)  # as ONNX says


def spelled_out_norm(m: Draft) -> Value:
    """A layer norm or an RMS norm as exporters write it for old opsets."""
    x = _rows(m)
    if m.chance(0.6):
        mean = reduced(m, "ReduceMean", x, (1,))
        x = m.node("Sub", [x, mean], x - mean)
    square = m.node("Pow", [x, m.constant(2)], x * x) if m.chance(0.5) else m.node("Mul", [x, x], x * x)
    variance, epsilon = reduced(m, "ReduceMean", square, (1,)), m.constant(m.pick(1e-5, 1e-6))
    padded = m.node("Add", [variance, epsilon], variance + epsilon)
    deviation = m.node("Sqrt", [padded], padded.sqrt())
    unit, (scale, _) = m.node("Div", [x, deviation], x / deviation), _affine(m, x.value.shape[1])
    return m.node("Mul", [unit, scale], unit * scale)


def windows(x: np.ndarray, kernel: int, stride: int, pad: int, fill: float = 0) -> np.ndarray:
    """(batch, channels, rows, columns, kernel, kernel)."""
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    return sliding_window_view(padded, (kernel, kernel), (2, 3))[:, :, ::stride, ::stride]


def pool(m: Draft) -> Value:
    shape, name = _image(m, m.pick(1, 3, 16)), m.pick("AveragePool", "LpPool", "MaxPool", "GlobalAveragePool")
    x, side = m.input(m.poisoned(m.hostile(shape))), min(shape[2:])
    if name == "GlobalAveragePool":
        return m.node(name, [x], x.mean((2, 3)))
    kernel = m.extent(side // 2, side) if side > 40 else m.pick(2, 3, 4)
    stride, pad = kernel if side > 40 else m.pick(1, 2), m.pick(0, 1)
    each = Bounded.of(windows(x.value, kernel, stride, pad, -np.inf if name == "MaxPool" else 0))
    if name == "AveragePool":
        y = each.sum((4, 5)) / windows(np.ones((1, 1, *shape[2:])), kernel, stride, pad).sum((4, 5), keepdims=True)
    else:
        y = each.max((4, 5)) if name == "MaxPool" else REDUCTIONS["ReduceL2"](each, (4, 5))
    y = y.moved(lambda v: v[..., 0, 0])
    return m.node(name, [x], y, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[pad] * 4)


def _blend(x: Bounded, above: np.ndarray, below: int) -> Bounded:
    """The last axis at the positions `above / below`, where a weight may be off by a rounding of 1."""
    n = x.value.shape[-1]
    left, rest = np.divmod(np.clip(above, 0, (n - 1) * below), below)
    first, second = (x.moved(lambda v, at=at: v[..., at]) for at in (left, np.minimum(left + 1, n - 1)))
    share = Bounded(rest / below, bounds.ULP * (above % below > 0))
    return first * Bounded(1 - share.value, share.error) + second * share


def resize(m: Draft) -> Value:
    n = m.extent(3, 300000)
    size, x = m.extent(max(n // 4, 2), 2 * n), m.input(m.hostile((1, 1, n)))
    at, sizes = np.arange(size), m.constant([1, 1, size], "int64")
    transform, above, below = m.pick(
        ("half_pixel", (2 * at + 1) * n - size, 2 * size),
        ("asymmetric", at * n, size),
        ("align_corners", at * (n - 1), size - 1),
    )
    if m.chance(0.5):
        y, mode = _blend(x, above, below), {"mode": "linear"}
    else:
        rounding, place = m.pick(("floor", above // below), ("round_prefer_ceil", (2 * above + below) // (2 * below)))
        y, mode = x.moved(lambda v: v[..., np.clip(place, 0, n - 1)]), {"nearest_mode": rounding}
    return m.node("Resize", [x, None, None, sizes], y, coordinate_transformation_mode=transform, **mode)


FAMILIES = (
    *(activation, variadic, reduction, running_sum, softmax, cross_entropy),
    *(image_norm, row_norm, spelled_out_norm, pool, resize),
)
