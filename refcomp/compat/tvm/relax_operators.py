"""Relax's operators that the Relay reader has no counterpart of, or none for sizes that are formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

import numpy as np

from refcomp import ops
from refcomp.compat.tvm.calls import call_tir
from refcomp.compat.tvm.expressions import scalar_tensor
from refcomp.frontend import networks
from refcomp.frontend.layers import need
from refcomp.ops.base import Axes, axes_of, axis_of, wide
from refcomp.spec.dtypes import DTypeLike
from refcomp.spec.limits import MAX_BYTES
from refcomp.spec.scalar import Dim, Undecided, as_dim, ceil_div, greatest_of, largest, smallest, surely
from refcomp.spec.tensor import Tensor

Dims = Sequence[Dim]
_PLAIN = "tan asin acos atan sinh cosh asinh acosh atanh trunc"
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round": ops.rint,
    "floor": lambda x: ops.floor(x + 1e-5),  # TVM's allowance for a product that falls just short
    "ceil": lambda x: ops.ceil(x - 1e-5),
    "round_prefer_floor": lambda x: ops.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5),
}
_REDUCTIONS = {"update": "none", "add": "add", "mul": "mul", "max": "max", "min": "min"}


def _from_front(at: Dim, extent: Dim) -> Dim:
    """An index that counts from the end if it is negative. `n - 1` is so only for an empty axis, where it is moot."""
    at = max(min(at, MAX_BYTES // 2), -MAX_BYTES // 2) if isinstance(at, int) else at
    if surely(at >= 0) or surely(at >= extent - 1):
        return at
    return as_dim(at + extent * smallest(largest(-at, 0), 1))


def _strided_slice(
    x: Tensor,
    axes: Sequence[int],
    begin: Dims,
    end: Dims,
    strides: Sequence[int] | None = None,
    assume_inbound: bool = False,
) -> Tensor:
    steps = strides or [1] * len(axes)
    need(len(axes) == len(begin) == len(end) == len(steps), "strided_slice: it needs a begin and an end for each axis")
    need(all(steps), "strided_slice: a stride cannot be 0")
    for axis, start, stop, step in zip(axes_of(axes, x.ndim), begin, end, steps, strict=True):
        n = x.shape[axis]
        trusted = [at if assume_inbound and not isinstance(at, int) else None for at in (start, stop)]
        low, high = (0, n) if step > 0 else (-1, n - 1)
        first, last = (
            smallest(largest(_from_front(at, n), low), high) if given is None else given
            for at, given in zip((start, stop), trusted, strict=True)
        )
        count = largest(ceil_div(as_dim(last - first if step > 0 else first - last), abs(step)), 0)
        try:
            x = ops.take_range(x, axis, first, count, step)
        except Undecided:  # then each index is checked as it is used
            x = ops.gather(x, ops.arange(count, first, step), axis)
    return x


def _arange(
    start: Dim | float, end: Dim | float | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> Tensor:
    start, end = (0, start) if end is None else (start, end)
    start, end, step = getattr(start, "value", start), getattr(end, "value", end), getattr(step, "value", step)
    need(step != 0, "arange: the step cannot be 0")
    if any(isinstance(n, float) for n in (start, end, step)):
        return ops.arange(max(math.ceil((end - start) / step), 0), start, step, dtype or "float32")
    count = ceil_div(as_dim(end - start if step > 0 else start - end), abs(int(step)))
    return ops.arange(largest(count, 0), as_dim(start), step, dtype or "int64")


def _full(shape: Dims, fill_value: Tensor | float, dtype: DTypeLike | None = None) -> Tensor:
    value = scalar_tensor(fill_value, dtype or ("int64" if isinstance(fill_value, int) else "float32"))
    need(not value.ndim, f"full: the value {value} is not a scalar")
    return ops.expand(value.astype(dtype or value.dtype), shape)


def _flat(x: Tensor, axis: int | None) -> Tensor:
    return ops.reshape(x, [-1]) if axis is None else x


def _running(
    combine: str, data: Tensor, axis: int | None = None, dtype: DTypeLike | None = None, exclusive: bool = False
) -> Tensor:
    return ops.accumulate(_flat(data, axis).astype(dtype or data.dtype), axis or 0, combine, bool(exclusive))


def _variance(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    axes = axes_of(axis, x.ndim)
    found = ops.moments(x, axes)[1].astype(x.dtype)
    return found if keepdims else ops.squeeze(found, axes)


def _repeat(data: Tensor, repeats: int, axis: int | None = None) -> Tensor:
    return ops.upsample(_flat(data, axis), axis or 0, repeats)


def _tile(data: Tensor, repeats: int | Sequence[int]) -> Tensor:
    counts = [repeats] if isinstance(repeats, int) else list(repeats)
    data = ops.reshape(data, [*[1] * (len(counts) - data.ndim), *data.shape])
    return ops.tile(data, [1] * (data.ndim - len(counts)) + counts)


def _one_hot(indices: Tensor, on_value: float, off_value: float, depth: int, axis: int = -1) -> Tensor:
    hot = ops.equal(ops.expand_dims(indices.astype("int64"), -1), ops.arange(depth))
    dtype = getattr(on_value, "dtype", "int64" if isinstance(on_value, int) else "float64")
    return ops.moveaxis(ops.where(hot, scalar_tensor(on_value, dtype), scalar_tensor(off_value, dtype)), -1, axis)


def _topk(
    data: Tensor, k: int = 1, axis: int = -1, ret_type: str = "both", largest: bool = True, dtype: DTypeLike = "int32"
) -> object:
    order = ops.argsort(data, axis, k if k > 0 else None, largest)
    both = ops.gather_elements(data, order, axis), order.astype(dtype)
    need(ret_type in ("both", "values", "indices"), f"topk: it returns both, values or indices, not {ret_type!r}")
    return both if ret_type == "both" else both[ret_type == "indices"]


def _count(mask: Tensor) -> Dim:
    """How many are true, as a size."""
    total = ops.reduce_sum(mask.astype("int64"))
    return ops.data_size(total, max(greatest_of(mask.shape[0]), 1), f"count{total.serial}")


def _unique(
    x: Tensor,
    sorted: bool = True,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> object:
    flat = ops.reshape(x, [-1])
    values, firsts, kinds, counts = ops.unique(flat, _count(ops.sorted_kinds(flat)[1]), 0, bool(sorted))
    asked = list(compress((firsts, ops.reshape(kinds, x.shape), counts), (return_index, return_inverse, return_counts)))
    return (values, *asked) if asked else values


def _nonzero(x: Tensor) -> Tensor:
    mask = ops.not_equal(ops.reshape(x, [-1]), 0)
    at, rows = ops.true_positions(mask, _count(mask)), list[Tensor]()
    for extent in x.shape[::-1] or [1]:
        n = scalar_tensor(extent, "int64")
        at, rows = at // n, [ops.expand_dims(at % n, 0), *rows]
    return ops.concat(rows, 0)


def _softplus(data: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return ops.where(data * beta > threshold, data, ops.softplus(data * beta) / beta)


def _along(values: Tensor, axes: Sequence[int], x: Tensor) -> Tensor:
    """Weights that have one axis for each of some axes of `x`, widened and shaped to broadcast."""
    need(
        list(map(str, values.shape)) == [str(x.shape[at]) for at in axes],
        f"{values} does not fit the axes {axes} of {x}",
    )
    return ops.reshape(wide(values), [n if at in axes else 1 for at, n in enumerate(x.shape)])


def _rms_norm(data: Tensor, weight: Tensor, axes: Axes = -1, epsilon: float = 1e-5) -> Tensor:
    x, axes = wide(data), sorted(axes_of(axes, data.ndim))
    return (x * (1 / ops.sqrt(ops.reduce_mean(x * x, axes, True) + epsilon)) * _along(weight, axes, x)).astype(
        data.dtype
    )


def _group_norm(
    data: Tensor, gamma: Tensor, beta: Tensor, num_groups: int, channel_axis: int, axes: Axes, epsilon: float = 1e-5,
    center: bool = True, scale: bool = True,
) -> Tensor:  # fmt: skip
    at = axis_of(channel_axis, data.ndim)
    grouped = ops.reshape(
        wide(data), [*data.shape[:at], num_groups, data.shape[at] // num_groups, *data.shape[at + 1 :]]
    )
    y = ops.layer_norm(grouped, 1, 0, [at + 1, *(axis + (axis > at) for axis in axes_of(axes, data.ndim))], epsilon)
    y = ops.reshape(y, data.shape) * (_along(gamma, [at], data) if scale else 1)
    return (y + _along(beta, [at], data) if center else y).astype(data.dtype)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    scale: float | None = None,
    causal_mask: str | None = None,
    window_size: int | None = None,
) -> Tensor:
    """Operands and result are (batch, token, head, feature)."""
    need(window_size is None, "attention: a window is not supported")
    need(causal_mask in (None, "TopLeft", "BottomRight"), f"attention: there is no causal mask {causal_mask!r}")
    q, k, v = (ops.transpose(x, (0, 2, 1, 3)) for x in (query, key, value))
    k, v = (networks.repeated_heads(x, q.shape[1]) for x in (k, v))
    scores = ops.matmul(q, ops.moveaxis(k, -2, -1)) * (q.shape[-1] ** -0.5 if scale is None else float(scale))
    scores = scores if bias is None else scores + bias
    if causal_mask:
        queries, keys = scores.shape[-2:]
        reach = largest(keys - queries, queries - keys) if causal_mask == "BottomRight" else 0
        scores = ops.where(ops.arange(keys) > ops.expand_dims(ops.arange(queries, reach), 1), -math.inf, scores)
    return ops.transpose(ops.matmul(ops.softmax(scores), v), (0, 2, 1, 3))


def _conv_transpose(
    data: Tensor, weight: Tensor, strides: Axes = 1, padding: Axes = 0, output_padding: Axes = 0, dilation: Axes = 1,
    groups: int = 1, data_layout: str = "", kernel_layout: str = "", out_layout: str | None = None,
    out_dtype: DTypeLike | None = None,
) -> Tensor:  # fmt: skip
    space = "DHW"[2 - data.ndim :]
    usual = {data_layout, out_layout or ""} <= {"", f"NC{space}"} and kernel_layout in ("", f"IO{space}")
    need(usual, f"a transposed convolution takes only the layouts NC{space} and IO{space}")
    steps, more, gaps = (np.broadcast_to(np.array(n), len(space)).tolist() for n in (strides, output_padding, dilation))
    before, after = np.resize(np.array(padding), (2, len(space))).tolist()
    pads = [(a, b - extra) for a, b, extra in zip(before, after, more, strict=True)]
    x, filters = networks.channels_last(data), networks.kernel_first(weight)
    return networks.channels_first(ops.conv_transpose(x, filters, steps, pads, gaps, groups, out_dtype))


def _resize2d(
    data: Tensor, size: Dims | int, roi: object = None, layout: str = "NCHW", method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel", rounding_method: str = "round", cubic_alpha: float = -0.75,
    cubic_exclude: int = 0, extrapolation_value: float = 0, out_dtype: DTypeLike | None = None,
) -> Tensor:  # fmt: skip
    """`roi` and `extrapolation_value` belong to the mode that crops, which is refused."""
    mode, y = coordinate_transformation_mode, data
    need(mode in ("half_pixel", "asymmetric", "align_corners"), f"resize2d: the mode {mode!r} is not supported")
    need(
        method in ("nearest_neighbor", "linear") and sorted(layout) == sorted("NCHW"),
        "resize2d: it must be linear or nearest_neighbor, in a layout of NCHW's axes",
    )
    rounding = _ROUNDINGS.get(rounding_method or ("round" if mode == "align_corners" else "floor"))
    need(
        rounding and (method != "linear" or data.dtype.is_float),
        "resize2d: it needs a known rounding, and floats to be linear",
    )
    for axis, new in zip(map(layout.index, "HW"), [size] * 2 if isinstance(size, int) else size, strict=True):
        at, ends = ops.arange(new, dtype="float32"), int(mode == "align_corners")
        old, count = (scalar_tensor(n, "float32") for n in (data.shape[axis] - ends, largest(new - ends, 1)))
        places = (at + 0.5) * (old / count) - 0.5 if mode == "half_pixel" else at * (old / count)
        if rounding and method == "nearest_neighbor":
            last = scalar_tensor(data.shape[axis] - 1, "int64")
            y = ops.gather(y, ops.clip(rounding(places).astype("int64"), 0, last), axis)
        else:
            y = ops.interpolate(wide(y), places, axis)
    return y.astype(out_dtype or data.dtype)


def _logical(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(*operands: Tensor) -> Tensor:
        need(all(x.dtype == "bool" for x in operands), f"a logical operator takes bools, not {operands}")
        return operator(*operands)

    return apply


OPERATORS: dict[str, Callable[..., object]] = {
    **{name: ops.OPERATORS[name] for name in _PLAIN.split()},
    **{f"logical_{name}": _logical(ops.OPERATORS[f"bitwise_{name}"]) for name in ("and", "or", "xor", "not")},
    **dict(strided_slice=_strided_slice, arange=_arange, full=_full, repeat=_repeat, tile=_tile, one_hot=_one_hot),
    **dict(topk=_topk, unique=_unique, nonzero=_nonzero, variance=_variance, call_dps_packed=call_tir),
    **dict(cumsum=partial(_running, "add"), cumprod=partial(_running, "mul"), shape_to_tensor=ops.extents),
    "mod": lambda x1, x2: ops.fmod(x1, x2),
    "floor_mod": lambda x1, x2: ops.remainder(x1, x2),
    "ewise_fma": lambda x1, x2, x3: x1 * x2 + x3,
    "isnan": lambda x: ops.not_equal(x, x),
    "isinf": lambda x: ops.equal(ops.absolute(x), math.inf),
    "isfinite": lambda x: ops.absolute(x) < math.inf,
    "prod": lambda x, axis=None, keepdims=False: ops.reduce_prod(x, axis, keepdims),
    "std": lambda x, axis=None, keepdims=False: ops.sqrt(_variance(x, axis, keepdims)),
    "stack": lambda tensors, axis=0: ops.concat([ops.expand_dims(x, axis) for x in tensors], axis),
    "flip": lambda data, axis: ops.flip(data, axis),
    "tril": lambda x, k=0: ops.triangle(x, k, upper=False),
    "triu": lambda x, k=0: ops.triangle(x, k),
    "full_like": lambda x, fill_value, dtype=None: _full(x.shape, fill_value, dtype or x.dtype),
    "zeros_like": lambda x, dtype=None: ops.full(x.shape, 0, dtype or x.dtype),
    "ones_like": lambda x, dtype=None: ops.full(x.shape, 1, dtype or x.dtype),
    "gather_elements": lambda data, indices, axis=0: ops.gather_elements(data, indices, axis),
    "scatter_elements": lambda data, indices, updates, axis=0, reduction="update": ops.scatter_elements(
        data, indices, updates, axis, _REDUCTIONS.get(reduction, reduction)
    ),
    "scatter_nd": lambda data, indices, updates, reduction="update": ops.scatter_nd(
        data, indices, updates, _REDUCTIONS.get(reduction, reduction)
    ),
    "einsum": lambda operands, subscripts: ops.einsum(subscripts, operands),
    "sort": lambda x, axis=-1, descending=False: _topk(x, 0, axis, "values", descending),
    "argsort": lambda data, axis=-1, descending=False, dtype="int32": _topk(
        data, 0, axis, "indices", descending, dtype
    ),
    "shape_of": lambda expr: tuple(expr.shape),
    "image.resize2d": _resize2d,
    "nn.relu6": lambda data: ops.clip(data, 0, 6),
    "nn.gelu_tanh": lambda data: ops.gelu(data, "tanh"),
    **{
        "nn.softplus": _softplus,
        "nn.rms_norm": _rms_norm,
        "nn.group_norm": _group_norm,
        "nn.attention": _attention,
        "nn.attention_bias": _attention,
    },
    **dict.fromkeys(("nn.conv1d_transpose", "nn.conv2d_transpose"), _conv_transpose),
}
