"""Readers of convolutions, normalisations and recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from refcomp import ops
from refcomp.frontend.layers import need
from refcomp.frontend.networks import along_axis, biased, channels_last, kernel_first
from refcomp.frontend.torch.call import Call, Ints, Readers, typed, viewed
from refcomp.ops.base import Shape, put, wide
from refcomp.spec.dtypes import F64
from refcomp.spec.scalar import Dim, as_dim, product
from refcomp.spec.tensor import Tensor

reads = Readers()
Optional = Tensor | None


def each_axis(values: Shape, rank: int) -> list[int]:
    """One number may stand for that on every spatial axis."""
    return [int(n) for n in values] * (rank if len(values) == 1 else 1)


@reads("convolution _convolution")
def convolution(call: Call, x: Tensor, weight: Tensor, bias: Optional, *form: Ints) -> Tensor:
    strides, pads, dilations, extra = (each_axis(form[at], x.ndim - 2) for at in (0, 1, 2, 4))
    transposed, groups = form[3], form[5]
    ends = [(n, n - extra[axis] if transposed else n) for axis, n in enumerate(pads)]
    operator = ops.conv_transpose if transposed else ops.conv
    y = operator(channels_last(x), kernel_first(weight), strides, ends, dilations, groups, wide(x).dtype)
    return biased(y, bias, x.dtype)


def _statistics(x: Tensor, axes: Ints, epsilon: float) -> list[Tensor]:
    mean, variance = ops.moments(x, axes)
    return [mean, 1 / ops.sqrt(variance + epsilon)]


@reads("native_layer_norm")
def layer_norm(call: Call, x: Tensor, shape: Shape, scale: Optional, bias: Optional, epsilon: float) -> list[Tensor]:
    axes = range(x.ndim - len(shape), x.ndim)
    y = ops.layer_norm(x, scale or 1, bias or 0, axes, epsilon)
    return [y, *_statistics(x, axes, epsilon)] if call.wants(1, 2) else [y]


@reads("native_group_norm")
def group_norm(call: Call, x: Tensor, scale: Optional, bias: Optional, *form: Dim | float) -> list[Tensor]:
    count, epsilon = int(form[3]), float(form[4])
    each = as_dim(x.shape[1] // count)
    groups = viewed(x, (x.shape[0], count, each, product(x.shape[2:])))
    scale, bias = (part and ops.reshape(part, (count, each, 1)) for part in (scale, bias))
    y = viewed(ops.layer_norm(groups, scale or 1, bias or 0, (2, 3), epsilon), x.shape)
    return [y, *_statistics(groups, (2, 3), epsilon)] if call.wants(1, 2) else [y]


@reads("_fused_rms_norm")
def rms_norm(call: Call, x: Tensor, shape: Shape, scale: Optional, epsilon: float | None) -> list[Tensor]:
    y = wide(x)
    epsilon = float(np.finfo(y.dtype.numpy).eps) if epsilon is None else epsilon
    factor = 1 / ops.sqrt(ops.reduce_mean(y * y, range(x.ndim - len(shape), x.ndim), True) + epsilon)
    return [y * factor * scale.astype(y.dtype) if scale else y * factor, factor]


def _batch_norm(call: Call, x: Tensor, given: Sequence[Optional], training: bool, epsilon: float) -> list[Optional]:
    """The result, and the batch's mean and reciprocal deviation."""
    scale, bias, *stored = (part and along_axis(part, 1, x) for part in given)
    others = put(range(x.ndim), 1)
    y = ops.normalize(x, *(ops.moments(x, others) if training else stored), scale or 1, bias or 0, epsilon)
    if training:
        return [y, *_statistics(x, others, epsilon)]
    # A CPU gives no statistics here, and a GPU the stored ones.
    saved = [stored[0], stored[1] and 1 / ops.sqrt(wide(stored[1]) + epsilon)]
    return [y, *(ops.full([0], 0) if call.is_empty(at) else part for at, part in enumerate(saved, 1))]


def _updated(x: Tensor, stored: Sequence[Tensor], momentum: float) -> list[Tensor]:
    """The running mean and variance after a batch. The latter takes the unbiased estimate."""
    mean, variance = ops.moments(x, put(range(x.ndim), 1))
    count = typed(product(put(x.shape, 1)), F64)
    pairs = zip(stored, (mean, variance * (count / (count - 1)).astype(variance.dtype)), strict=True)
    return [ops.reshape(new, old.shape) * momentum + old.astype(new.dtype) * (1 - momentum) for old, new in pairs]


@reads("_native_batch_norm_legit_no_training _batch_norm_no_update")
def fixed_batch_norm(call: Call, x: Tensor, *given: Optional | float) -> list[Optional]:
    return [*_batch_norm(call, x, given[:4], False, given[5]), ops.full([0], 0)]  # type: ignore[arg-type]


@reads("_native_batch_norm_legit.no_stats")
def batch_norm_alone(
    call: Call, x: Tensor, scale: Optional, bias: Optional, training: bool, _: float, epsilon: float
) -> list[Optional]:
    return _batch_norm(call, x, [scale, bias], True, epsilon)


@reads("_native_batch_norm_legit_functional")
def batch_norm(
    call: Call, x: Tensor, scale: Optional, bias: Optional, mean: Tensor, variance: Tensor, *form: float
) -> list[Optional]:
    training, momentum, epsilon = form
    running = _updated(x, [mean, variance], momentum) if training else [mean, variance]
    return [*_batch_norm(call, x, [scale, bias, mean, variance], bool(training), epsilon), *running]


@reads("_batch_norm_with_update_functional")
def updating_batch_norm(
    call: Call, x: Tensor, scale: Optional, bias: Optional, mean: Tensor, variance: Tensor, *form: float
) -> list[Optional]:
    results = batch_norm(call, x, scale, bias, mean, variance, True, *form)
    return [*results[:3], ops.full([0], 0), *results[3:]]


@reads("native_dropout")
def dropout(call: Call, x: Tensor, share: float, training: bool | None) -> tuple[Tensor, Tensor]:
    need(training is False or share == 0, "it draws from torch's generator")
    return x, ops.full(x.shape, 1, "bool")


_CELLS = {
    "lstm": ("lstm", (0, 3, 1, 2), ("sigmoid", "tanh", "tanh")),
    "gru": ("gru_reset_after", (1, 0, 2), ("sigmoid", "tanh")),
    "rnn_tanh": ("rnn", (0,), ("tanh",)),
    "rnn_relu": ("rnn", (0,), ("relu",)),
}
"""For each of torch's layers: the cell, torch's gates in that cell's order, and the activations."""


def _recurrent(
    name: str, call: Call, x: Tensor, start: Tensor | Sequence[Tensor], params: Sequence[Tensor], *form: int
) -> list[Tensor]:
    has_biases, layers, dropping, training, both_ways, batch_first = form
    kind, order, activations = _CELLS[name]
    states, ways, each = [start] if isinstance(start, Tensor) else start, 1 + both_ways, 2 + 2 * has_biases
    need(not (training and dropping), "dropout draws from torch's generator")
    need(len(params) == layers * ways * each, "projections are not supported")

    def regated(weight: Tensor) -> Tensor:
        gates = ops.split(weight, 0, [states[0].shape[-1]] * len(order))
        return ops.concat([gates[at] for at in order])

    y, finals = ops.moveaxis(x, 0, 1) if batch_first else x, []
    for layer in range(layers):
        histories = []
        for at in range(layer * ways, (layer + 1) * ways):
            w, r, *biases = map(regated, params[at * each :][:each])
            w_bias, r_bias = biases or [ops.full(w.shape[:1], 0, w.dtype)] * 2
            first = [ops.squeeze(ops.take_range(state, 0, at, 1), 0) for state in states]
            functions = [(function,) for function in activations]
            history, *last = ops.recurrent(kind, y, [w, w_bias, r, r_bias], first, functions, reverse=at % ways == 1)
            histories.append(history)
            finals.append([ops.expand_dims(state, 0) for state in last])
        y = ops.concat(histories, -1)
    return [ops.moveaxis(y, 0, 1) if batch_first else y, *map(ops.concat, zip(*finals, strict=True))]


for _name in _CELLS:
    reads(f"{_name}.input")(partial(_recurrent, _name))
