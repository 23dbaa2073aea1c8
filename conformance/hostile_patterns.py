"""Families of models in the patterns that rewrites look for: products, and what stands before and after them."""

from __future__ import annotations

import math

import numpy as np

from conformance import bounds
from conformance.bounds import Bounded
from conformance.hostile_data import KINDS, Draft, Shape, Value
from conformance.hostile_operators import erf, windows

_MODERATE = tuple(kind for kind in KINDS if kind not in ("huge", "large", "masked"))


def _weights(m: Draft, shape: Shape, x: Bounded, count: int) -> np.ndarray:
    """Weights for sums of `count` terms, made smaller if the sums of `x` would overflow."""
    peak = np.abs(x.value[np.isfinite(x.value)]).max(initial=1)
    return m.rng.normal(size=shape) * min(count**-0.5, m.largest / peak / count / 8)


def _conv(m: Draft, x: Value, w: Value, stride: int = 1, pad: int = 1, groups: int = 1, bias: bool = False) -> Value:
    outputs, depth, kernel, _ = w.value.shape

    def product(image: np.ndarray, filters: np.ndarray) -> np.ndarray:
        patches = windows(image, kernel, stride, pad).transpose(0, 1, 4, 5, 2, 3)  # im2col
        y = filters.reshape(groups, outputs // groups, -1) @ patches.reshape(len(image), groups, filters[0].size, -1)
        return y.reshape(len(image), outputs, *patches.shape[-2:])

    # F(2x2, 3x3) adds a filter's taps together, so a pixel's rounding may be that of the largest. It still reads only
    # the output's own window. A filter of one sign, or with a tap of zero, gets no such room.
    suits = kernel == 3 and stride == groups == 1 and w.value.all() and w.value.min() < 0 < w.value.max()
    reach = np.broadcast_to(w.size.max((2, 3), keepdims=True), w.value.shape) if suits else None
    y, inputs = bounds.contract(product, x, w, depth * kernel**2, reach), [x, w]
    if bias:
        inputs.append(m.constant(m.rng.normal(size=outputs)))
        y = y + inputs[2].value[:, None, None]
    return m.node("Conv", inputs, y, strides=[stride] * 2, pads=[pad] * 4, group=groups)


def _relu(m: Draft, x: Value) -> Value:
    return m.node("Relu", [x], x.monotone(lambda v: np.maximum(v, 0)))


def conv_3x3(m: Draft) -> Value:
    """With the channels and pixels at which Winograd's tiles pay."""
    channels, outputs, side = m.pick(32, 48, 64), m.pick(32, 64), m.pick(12, 14, 16, 23)
    data, form = m.hostile((1, channels, side, side)), m.pick("plain", "plain", "relu", "causal", "energy")
    x = m.input(m.poisoned(data) if form == "plain" else data)
    if form == "energy":  # a local root mean square, which a negative sum would make NaN
        squares = m.node("Mul", [x, x], x * x)
        y = _conv(m, squares, m.constant(np.abs(_weights(m, (outputs, channels, 3, 3), squares, 9 * channels))))
        return m.node("Sqrt", [y], y.sqrt())
    w = _weights(m, (outputs, channels, 3, 3), x, 9 * channels)
    if form == "causal":  # PixelCNN's mask hides the pixel itself and those after it
        w *= np.arange(9).reshape(3, 3) < 4
    y = _conv(m, x, m.constant(w), pad=m.pick(1, 1, 0), bias=m.chance(0.5))
    return _relu(m, y) if form == "relu" else y


def _batch_norm(m: Draft, x: Value) -> Value:
    """Some channels are dead, with a variance near 0, and some scales are tiny or zero."""
    rng, channels, epsilon = m.rng, x.value.shape[1], m.pick(1e-3, 1e-5, 1e-12)
    variance = m.constant(np.where(rng.random(channels) < 0.3, m.pick(0, 1e-7, 1e4), rng.uniform(0.5, 2, channels)))
    scale = m.constant(np.where(rng.random(channels) < 0.2, m.pick(0, 1e-6, 300), rng.normal(size=channels)))
    mean, bias = (m.constant(rng.normal(size=channels) * m.pick(0, 1)) for _ in range(2))
    along = [1, channels, *[1] * (x.value.ndim - 2)]
    factor = (scale / (variance + epsilon).sqrt()).moved(lambda v: v.reshape(along))
    y = (x - mean.value.reshape(along)) * factor + bias.value.reshape(along)
    return m.node("BatchNormalization", [x, scale, bias, mean, variance], y, epsilon=epsilon)


def conv_layer(m: Draft) -> Value:
    """Any convolution, and then a batch norm or a global pool."""
    channels, kernel, side = m.pick(3, 8, 16), m.pick(1, 3, 5), m.extent(6, 20)
    groups, outputs = m.pick((1, 8), (1, 20), (channels, channels))
    if pooled := m.chance(0.2):
        channels, groups, outputs, kernel, side = 1, 1, 2, m.pick(1, 3), m.extent(100, 500)
    x = m.input(m.hostile((m.pick(1, 2), channels, side, side)))
    w = _weights(m, (outputs, channels // groups, kernel, kernel), x, channels // groups * kernel**2)
    w *= m.pick(1, 1, 1e-3, 100)
    y = _conv(m, x, m.constant(w), m.pick(1, 2), kernel // 2, groups, m.chance(0.5))
    if pooled:
        return m.node("GlobalAveragePool", [y], y.mean((2, 3)))
    y = _batch_norm(m, y)
    return _relu(m, y) if m.chance(0.3) else y


def _matmul(m: Draft, x: Value, y: Value) -> Value:
    return m.node("MatMul", [x, y], bounds.matmul(x, y))


def dense(m: Draft) -> Value:
    """A matmul or a Gemm, whose sums may be very long."""
    long = m.chance(0.25)
    depth, rows, columns = (
        (m.extent(20000, 400000), m.pick(1, 2), m.pick(1, 3))
        if long
        else (m.extent(4, 2000), m.extent(1, 20), m.extent(2, 40))
    )
    data, form = m.hostile((rows, depth)), m.pick("plain", "gemm", "norm", "gelu")
    x = m.input(m.poisoned(data) if form == "plain" else data)
    weights = _weights(m, (depth, columns), x, depth)
    w = m.pick(m.constant, m.constant, m.input)(
        np.full_like(weights, weights.std()) if long and m.chance(0.7) else weights
    )
    if form == "gemm":
        alpha, bias = m.pick(1.0, 2.0**-10, 3.0), m.constant(m.rng.normal(size=columns))
        return m.node("Gemm", [x, w, bias], bounds.matmul(x, w) * alpha + bias, alpha=alpha)
    y = _matmul(m, x, w)
    if form == "gelu":
        ratio = _scaled(m, y, math.sqrt(2), True)
        odd, one = m.node("Erf", [ratio], ratio.through(erf)), m.constant(1)
        gate = m.node("Add", [odd, one], odd + one)
        return _scaled(m, m.node("Mul", [y, gate], y * gate), 0.5, False)
    return _batch_norm(m, y) if form == "norm" else y


def _scaled(m: Draft, x: Value, number: float, divides: bool) -> Value:
    factor = m.constant(number)
    return m.node("Div", [x, factor], x / factor) if divides else m.node("Mul", [x, factor], x * factor)


def factors(m: Draft) -> Value:
    """Constant factors around a matmul. They may be all that keeps its sums from overflow or underflow."""
    depth, kinds = m.extent(4, 200), m.pick(KINDS, ("large",), ("huge", "narrow"), ("tiny", "narrow"))
    operands = [m.input(m.hostile(shape, kinds)) for shape in ((m.extent(2, 12), depth), (depth, m.extent(2, 20)))]
    for side in m.pick((0,), (1,), (0, 1), ()):
        peak, divides = np.abs(operands[side].value).max(), m.chance(0.3)
        factor = m.pick(0.125, depth**-0.5, 1 / depth, np.clip(1 / peak, 8 / m.largest, m.largest / 8))
        operands[side] = _scaled(m, operands[side], 1 / factor if divides else factor, divides)
    y = _matmul(m, *operands)
    return _scaled(m, y, m.pick(3, 41, 1e-3, 1e4), m.chance(0.7)) if m.chance(0.6) else y


def counts(m: Draft) -> Value:
    """A matmul counts matches, and the floor of a quotient counts whole groups. Every step is exact or rounds right."""
    group = m.pick(
        *(n for n in range(3, 200) if np.float32(n) * np.float32(1 / n) < 1)
    )  # a reciprocal would fall short
    depth = min(group * m.extent(1, 4), int(2 / m.limits.eps) // group * group)  # the dtype holds every count
    a, b = (m.input(m.rng.random(shape) < m.pick(0.9, 1, 1)) for shape in ((4, depth), (depth, 5)))
    total = m.node("MatMul", [a, b], Bounded.of(a.value @ b.value))
    share = m.node("Div", [total, m.constant(group)], Bounded.of(total.value / group))
    return m.node("Floor", [share], Bounded.of(total.value // group))


def attention(m: Draft) -> Value:
    """The operator, or two matmuls and a softmax. A key that no query sees may hold anything finite."""
    long, heads, size = m.chance(0.15), m.pick(1, 2), m.pick(8, 16, 64)
    queries, keys, size = (1, m.extent(10000, 60000), 8) if long else (m.extent(1, 24), m.extent(4, 150), size)
    shape, form = (1, heads, keys, size), m.pick("bool", "infinite", "lowest", "causal", "none")
    seen = np.tri(queries, keys, dtype=bool) if form == "causal" else np.ones((queries, keys), bool)
    if form not in ("causal", "none"):
        seen &= (np.arange(keys) < m.extent(keys // 2, keys)) & (m.rng.random(seen.shape) < 0.9)
        seen[:, 0] = True
    key_data, value_data = m.hostile(shape, ("plain", *_MODERATE)), m.hostile(shape)
    key_data[:, :, ~seen.any(0)], value_data[:, :, ~seen.any(0)] = m.pick(0, 100), m.pick(0, m.largest)
    q = m.input(m.hostile((1, heads, queries, size), ("plain", "plain", "narrow", "zeros", "constant")))
    k, v, scale = m.input(key_data), m.input(value_data), size**-0.5
    bias = np.where(seen, 0, -m.largest if form == "lowest" else -np.inf)
    turned = k.moved(lambda x: x.swapaxes(2, 3))
    if m.chance(0.5):
        mask = None if form in ("causal", "none") else m.input(seen, bool) if form == "bool" else m.input(bias)
        y = bounds.matmul(bounds.softmax(bounds.matmul(q, turned) * scale + bias, 3), v)
        return m.node("Attention", [q, k, v, mask][: 4 if mask else 3], y, is_causal=int(form == "causal"))
    turned = m.node("Transpose", [k], turned, perm=[0, 1, 3, 2])
    if m.chance(0.5):
        scores = _matmul(m, _scaled(m, q, scale, False), turned)
    else:
        scores = _scaled(m, _matmul(m, q, turned), 1 / scale, True)
    if form == "bool":
        scores = m.node(
            "Where", [m.input(seen, bool), scores, m.constant(-np.inf)], bounds.where(seen, scores, -np.inf)
        )
    elif form != "none":
        mask = (m.constant if form == "causal" else m.input)(bias)
        scores = m.node("Add", [scores, mask], scores + mask)
    return _matmul(m, m.node("Softmax", [scores], bounds.softmax(scores, 3)), v)


def _dequantized(m: Draft, steps: Value, dtype: str, zero: int, scales: np.ndarray, axis: int = 1) -> Value:
    scale, along = m.constant(scales), [-1 if at == axis else 1 for at in range(steps.value.ndim)]
    y = Bounded.of(steps.value - zero) * scale.value.reshape(along)
    return m.node("DequantizeLinear", [steps, scale, m.constant(np.full(scales.shape, zero), dtype)], y, axis=axis)


def quantized(m: Draft) -> Value:
    """A QDQ convolution or matmul. Its bytes may be at their ends, and its scales far apart."""
    rng, (dtype, low), conv = m.rng, m.pick(("uint8", 0), ("int8", -128)), m.chance(0.5)
    depth, outputs = m.pick(3, 8, 32) if conv else m.extent(8, 3000), m.pick(4, 16, 21)
    shapes = ((1, depth, 7, 7), (outputs, depth, 3, 3)) if conv else ((m.extent(1, 9), depth), (depth, outputs))
    x, w = (rng.choice(m.pick(np.arange(256), np.array([0, 255]), np.arange(250, 256)), shape) for shape in shapes)
    far = m.pick(1, 1, m.largest**0.4, m.largest**-0.4)
    x = _dequantized(m, m.input(x + low, dtype), dtype, low + m.pick(0, 128, 255), np.array(far * m.between(1e-3, 0.1)))
    scales = np.exp(rng.uniform(-9, -3, outputs)) * m.pick(1, far, 1 / far)
    w = _dequantized(m, m.constant(w - 128, "int8"), "int8", 0, scales, 0 if conv else 1)
    y = _conv(m, x, w, bias=m.chance(0.5)) if conv else _matmul(m, x, w)
    if m.chance(0.4):
        return y
    scale, zero = m.constant(np.abs(y.value).max() / m.pick(100, 400)), m.constant(low + 128, dtype)
    steps = (y / scale).rounded(m.dtype, 0.5).monotone(lambda v: np.clip(np.rint(v), -128, 127))
    packed = m.node("QuantizeLinear", [y, scale, zero], steps)
    return m.node("DequantizeLinear", [packed, scale, zero], steps * scale)


FAMILIES = (conv_3x3, conv_layer, dense, factors, counts, attention, quantized)
