"""The operators of Relay, Relax and TOPI.

Most are the Relay reader's, which calls `refcomp.ops`. What is here is where TVM's Python interfaces differ from that:
the names and order of arguments, the defaults, and the corners in which TVM has another answer or none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from refcomp import ops
from refcomp.compat.tvm import relax_operators
from refcomp.compat.tvm.arrays import NDArray, Values, to_host
from refcomp.compat.tvm.calls import assume, call_tir, call_tir_inplace
from refcomp.compat.tvm.expressions import for_tvm, promoting, recording, scalar_tensor
from refcomp.compat.tvm.names import SEE_GUIDE, export_all, namespace
from refcomp.frontend.relay import relay_operators
from refcomp.ops.base import Axes, axes_of
from refcomp.spec.dtypes import DTypeLike, as_dtype
from refcomp.spec.graph import leaves, mapped
from refcomp.spec.scalar import Dim, Undecided, as_dim, largest, smallest, surely
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import InvalidProgram

Operator = Callable[..., Tensor]
Table = dict[str, Callable[..., object]]
Ints = Sequence[int]

_TENSORS = ("data", "x", "x1", "lhs", "x2", "rhs", "weight", "bias", "gamma", "beta", "moving_mean", "moving_var")
_RELAX_CONV = "strides padding dilation groups data_layout kernel_layout out_layout out_dtype"
_RELAY_CONV = _RELAX_CONV.replace("groups", "groups channels kernel_size")
_POOL = "pool_size strides padding dilation ceil_mode count_include_pad layout out_layout"
_NARROWED = {"int64": "int32", "float64": "float32"}


def _relay(name: str, order: str = "", *faults: Callable[..., str | None]) -> Operator:
    """The reader's operator. Tensors may be named, and `order` has the other arguments, if the reader's differs.

    Each of `faults` gets the result and the arguments, and may give a reason to refuse the call.
    """

    def apply(*args: object, **named: object) -> Tensor:
        args += tuple(named.pop(key) for key in _TENSORS if key in named)
        count = sum(isinstance(arg, Tensor) for arg in args) if order else len(args)
        if len(args) - count > len(order.split()):
            raise InvalidProgram(f"{name}: after its tensors it takes only {order}; name any other argument")
        attributes = dict(**dict(zip(order.split(), args[count:], strict=False)), **named)
        result = relay_operators[name](*args[:count], **attributes)
        for reason in filter(None, (fault(result, *args[:count], **attributes) for fault in faults)):
            raise InvalidProgram(f"{name}: {reason}; {SEE_GUIDE}")
        return result

    return apply


def _of_integers(result: Tensor, *tensors: object, **attributes: object) -> str | None:
    """TVM's average of integers wraps its sum, and may not have the dtype that it declares."""
    return None if result.dtype.is_float else f"it takes only floats, so cast the {result.dtype} first"


def _only_padding(result: Tensor, data: Tensor, layout: str = "", **window: Ints | int) -> str | None:
    """Where a window holds only padding, TVM's average is 0, and refcomp's has no value."""
    space = [at for at, axis in enumerate(layout or f"NC{'W' * (data.ndim - 2)}") if axis not in "NC"]
    size, step = (np.broadcast_to(window.get(key, 1), len(space)) for key in ("pool_size", "dilation"))
    pads = np.resize(window.get("padding", 0), (2, len(space))).max(0)
    # A window fits within the padding, or its dilation steps over all of a short axis.
    skips = (n > 1 and pad and not surely(data.shape[at] >= n) for at, n, pad in zip(space, step, pads, strict=True))
    empty = any(pads > (size - 1) * step) or any(skips)
    return "a window may hold only padding" if empty and not window.get("count_include_pad") else None


def _permuted_space(*tensors: object, **attributes: object) -> str | None:
    """TVM's convolution takes the spatial axes by name for the shape, but by position for the values."""
    for layout in (value for value in attributes.values() if isinstance(value, str) and value.isupper()):
        if not "DHW".endswith("".join(axis for axis in layout if axis in "DHW")):
            return f"the layout {layout} must have its spatial axes in the order DHW"
    return None


def _finite(extreme: Operator, largest: bool = True) -> Operator:
    """A maximum or minimum that starts from the dtype's last finite value, as TVM's do."""

    def apply(*args: object, **named: object) -> Tensor:
        if not (y := extreme(*args, **named)).dtype.is_float:
            return y
        limit = y.dtype.finite_range[1]
        return ops.maximum(y, -limit) if largest else ops.minimum(y, limit)

    return apply


@for_tvm
def const(value: Values, dtype: DTypeLike | None = None) -> Tensor:
    """A constant tensor. As in TVM, 64-bit numbers become 32-bit unless `dtype` says, and an NDArray stays as it is."""
    data = to_host(value)
    if isinstance(value, NDArray):
        return ops.constant(data)
    return ops.constant(data.astype(as_dtype(dtype or _NARROWED.get(data.dtype.name, data.dtype)).numpy))


def _clip(x: Tensor, min: float, max: float) -> Tensor:
    """TVM lowers first and raises last, which shows when the bounds cross."""
    return ops.maximum(ops.minimum(x, max), min) if surely(min > max) else ops.clip(x, min, max)


def _pad(data: Tensor, widths: Sequence[Ints], mode: str, value: Tensor | float, modes: str) -> Tensor:
    if mode not in modes.split():
        raise InvalidProgram(f"pad: the mode is one of {modes}, not {mode!r}")
    if mode != "constant" and any(width < 0 for pair in widths for width in pair):
        raise InvalidProgram("pad: only constant padding takes a negative width")
    widest = zip(map(max, widths), data.shape, strict=False)
    if mode == "reflect" and not all(surely(width < n) or not width for width, n in widest):
        raise InvalidProgram(f"pad: a reflection must be narrower than its axis of {data}")
    return ops.pad(data, widths, {"replicate": "edge", "circular": "wrap"}.get(mode, mode), value)


def _layer_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    axes: Axes,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    """Gamma and beta have one axis for each of `axes`, in the order of the data's."""
    axes = sorted(axes_of(axes, data.ndim))
    shape = [n if at in axes else 1 for at, n in enumerate(data.shape)][min(axes, default=0) :]
    for x in (gamma, beta):
        if list(map(str, x.shape)) != [str(data.shape[at]) for at in axes]:
            raise InvalidProgram(f"layer_norm: {x} does not have the shape of the axes {axes} of {data}")
    gamma, beta = ops.reshape(gamma, shape), ops.reshape(beta, shape)
    return ops.layer_norm(data, gamma if scale else 1, beta if center else 0, axes, epsilon)


def _broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Unlike `ops.expand`, it never gives more than `shape`."""
    if list(map(str, (y := ops.expand(x, shape)).shape)) != [str(as_dim(n)) for n in shape]:
        raise InvalidProgram(f"broadcast_to: {x} does not broadcast to {shape}")
    return y


def _strided_slice(
    data: Tensor, begin: Ints, end: Ints, strides: Ints = (), axes: Ints | None = None, slice_mode: str = "end"
) -> Tensor:
    if slice_mode not in ("end", "size") or (axes is not None and not len(axes) == len(begin) == len(end)):
        raise InvalidProgram('strided_slice: it needs a begin and an end for each axis, and a mode of "end" or "size"')
    return relay_operators["strided_slice"](data, begin, end, strides or (), slice_mode, axes=axes)


def _flat_without(axis: int | None, x: Tensor) -> Tensor:
    """As in NumPy, no axis means the one axis of the flattened tensor."""
    return ops.reshape(x, [-1]) if axis is None else x


def _arg_extreme(largest: bool, x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    found = ops.arg_extreme(_flat_without(axis, x), axis or 0, keepdims, largest)
    return ops.reshape(found, [1] * x.ndim) if keepdims and axis is None else found


def _reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """An extent of 0 copies the input's. If the formulas do not show that the counts agree, each call checks it."""
    shape = [x.shape[at] if str(n) == "0" else n for at, n in enumerate(shape)]
    try:
        return ops.reshape(x, shape)
    except Undecided:
        rest = math.prod(n for n in shape if str(n) != "-1")
        shape = [as_dim(math.prod(x.shape) // largest(rest, 1)) if str(n) == "-1" else n for n in shape]
        return ops.reshape(assume(ops.reshape(x, [-1]), [as_dim(math.prod(shape))]), shape)


def _take(x: Tensor, indices: Tensor | Dim, axis: int | None = None, mode: str = "fast") -> Tensor:
    x, at = _flat_without(axis, x), scalar_tensor(indices, "int64")
    if mode not in ("fast", "wrap", "clip"):
        raise InvalidProgram(f"take: the mode is fast, wrap or clip, not {mode!r}")
    if mode != "fast":
        at, n = at.astype("int64"), scalar_tensor(x.shape[axis or 0], "int64")
        at = ops.remainder(at, n) if mode == "wrap" else ops.clip(at, 0, n - 1)
    return ops.gather(x, at, axis or 0)


def _split(x: Tensor, indices_or_sections: Sequence[Dim] | int, axis: int = 0) -> tuple[Tensor, ...]:
    """Sections that do not divide the axis are rounded up, so the last is short."""
    length, cuts = x.shape[axis], indices_or_sections
    cuts = cuts if isinstance(cuts, Sequence) else [-(-length // cuts) * part for part in range(1, cuts)]
    return tuple(
        ops.split(x, axis, [smallest(b, length) - smallest(a, length) for a, b in pairwise([0, *cuts, length])])
    )


def _matmul(x1: Tensor, x2: Tensor, out_dtype: str | None = None) -> Tensor:
    return ops.matmul(x1, x2, None if out_dtype == "void" else out_dtype)


def _linear(data: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: str | None = None) -> Tensor:
    product = _matmul(data, ops.transpose(weight), out_dtype)
    return product if bias is None else product + bias


def _batch_norm(*args: object, training: bool = True, momentum: float = 0.1, **named: object) -> object:
    if training:
        raise InvalidProgram(f"batch_norm: only inference is supported, so pass training=False; {SEE_GUIDE}")
    return _RELAY["nn.batch_norm"](*args, **named)


def _topi_dense(data: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: str | None = None) -> Tensor:
    if weight.ndim != 2:
        raise InvalidProgram(f"dense: the weights {weight} are not a matrix")
    return _linear(data, weight, bias, out_dtype)


def _topi_conv2d(*args: object, **named: object) -> Tensor:
    """The filter's layout follows the data's, unless it is given."""
    named |= dict(zip(("strides", "padding", "dilation", "data_layout", "kernel_layout"), args[2:], strict=False))
    layout = str(named.get("data_layout", "NCHW"))
    named["kernel_layout"] = named.get("kernel_layout") or ("OIHW" if layout.find("C") < layout.find("H") else "HWIO")
    return _relay("nn.conv2d", "out_dtype", _permuted_space)(*args[:2], *args[7:], **named)


def _never_an_input(operator: Callable[..., object]) -> Callable[..., object]:
    """One of TOPI's operators. Its result is a new tensor even if it changes nothing, so that it can be an output."""

    def apply(*args: object, **named: object) -> object:
        given = leaves([*args, *named.values()], Tensor)
        return mapped(operator(*args, **named), Tensor, lambda y: ops.copy(y) if y in given else y)

    return apply


def _comparison(name: str) -> Operator:
    """One of Relax's comparisons. They promote as TOPI's do, but their operands have other names."""
    compare = promoting(ops.OPERATORS[name])
    return lambda x1, x2: compare(x1, x2)


# Relay's Python functions are the reader's operators, but for these.
_RELAY: Table = {name: _relay(name) for name in relay_operators} | {
    **{f"nn.conv{n}d": _relay(f"nn.conv{n}d", _RELAY_CONV, _permuted_space) for n in "123"},
    **{f"nn.max_pool{n}d": _finite(_relay(f"nn.max_pool{n}d", "pool_size strides")) for n in "123"},
    **{f"nn.avg_pool{n}d": _relay(f"nn.avg_pool{n}d", "pool_size strides", _only_padding) for n in "123"},
    **{name: _finite(_relay(name)) for name in ("max", "nn.global_max_pool2d", "nn.adaptive_max_pool2d")},
    "min": _finite(_relay("min"), largest=False),
    "mean": _relay("mean", "", _of_integers),
    "clip": lambda a, a_min, a_max: relay_operators["clip"](a, a_min, max(a_min, a_max)),
    "strided_slice": _strided_slice,
    "nn.leaky_relu": lambda data, alpha=0.01: ops.leaky_relu(data, alpha),
    "nn.dense": _relay("nn.dense", "units out_dtype"),
    "nn.batch_norm": _relay("nn.batch_norm", "axis epsilon center scale"),
    "nn.dropout": lambda data, rate=0.5: data,
    "nn.pad": lambda data, pad_width, pad_value=0, pad_mode="constant": _pad(
        data, pad_width, pad_mode, pad_value, "constant edge reflect"
    ),
}
_COMPARISONS = "equal not_equal less less_equal greater greater_equal"
_BINARY = (
    f"add subtract multiply divide floor_divide maximum minimum power left_shift right_shift {_COMPARISONS} "
    "bitwise_and bitwise_or bitwise_xor"
)
_SHARED = (
    f"{_BINARY} negative abs exp log sqrt rsqrt erf tanh sigmoid floor ceil sign where bitwise_not sum mean max min "
    "squeeze nn.relu nn.softmax nn.log_softmax nn.prelu"
)
# Relax and TOPI share these with Relay.
_COMMON: Table = {name: _RELAY[name] for name in _SHARED.split()} | {"sin": ops.sin, "cos": ops.cos, "split": _split}
_RELAX: Table = _COMMON | {
    **{f"nn.conv{n}d": _relay(f"nn.conv{n}d", _RELAX_CONV, _permuted_space) for n in "123"},
    **{f"nn.max_pool{n}d": _finite(_relay(f"nn.max_pool{n}d", _POOL)) for n in "123"},
    **{name: _comparison(name) for name in _COMPARISONS.split()},
    "nn.avg_pool2d": _relay("nn.avg_pool2d", _POOL, _only_padding, _of_integers),
    **dict(astype=ops.astype, permute_dims=ops.transpose, broadcast_to=_broadcast_to, linear=_linear, round=ops.rint),
    **dict(argmax=partial(_arg_extreme, True), argmin=partial(_arg_extreme, False), call_tir=call_tir),
    **dict(square=lambda x: x * x, matmul=_matmul, clip=_clip),
    "reshape": _reshape,
    "flatten": lambda x: ops.reshape(x, [-1]),
    "expand_dims": lambda x, axis: ops.expand_dims(x, axis),
    "concat": lambda tensors, axis=0: ops.concat([_flat_without(axis, x) for x in tensors], axis or 0),
    "take": _take,
    "call_tir_inplace": call_tir_inplace,
    "nn.batch_flatten": _RELAY["nn.batch_flatten"],
    **relax_operators.OPERATORS,
    "zeros": lambda shape, dtype: ops.full(shape, 0, dtype),
    "ones": lambda shape, dtype: ops.full(shape, 1, dtype),
    "nn.adaptive_avg_pool2d": _relay("nn.adaptive_avg_pool2d", "output_size layout out_layout", _of_integers),
    "nn.batch_norm": _batch_norm,
    "nn.layer_norm": _layer_norm,
    "nn.gelu": lambda data: ops.gelu(data),
    "nn.silu": lambda data: data * ops.sigmoid(data),
    "nn.leakyrelu": _RELAY["nn.leaky_relu"],
    "nn.pad": lambda data, pad_width, pad_mode="constant", pad_value=0: _pad(
        data, np.reshape(pad_width, (-1, 2)).tolist(), pad_mode, pad_value, "constant reflect replicate circular"
    ),
}
# Unlike Relay's and Relax's, TOPI's binary operators promote their operands.
_TOPI: Table = _COMMON | {
    **{name: promoting(ops.OPERATORS[name]) for name in _BINARY.split()},
    **{name: _RELAY[name] for name in ("cast", "transpose", "concatenate")},
    "clip": lambda x, a_min, a_max: _RELAY["clip"](x, a_min, a_max),
    "reshape": lambda a, newshape: ops.reshape(a, newshape),
    "matmul": lambda a, b: ops.matmul(a, b),
    "nn.dense": _topi_dense,
    "nn.conv2d": _topi_conv2d,
}
RELAX = {name: recording(name, for_tvm(operator)) for name, operator in _RELAX.items()}
export_all("relay relay.op", **{name: for_tvm(operator) for name, operator in _RELAY.items()})
export_all("relax.op", **RELAX)
export_all("topi", **{name: for_tvm(_never_an_input(operator)) for name, operator in _TOPI.items()})
export_all("relay relax", const=const)
export_all("relax", **{name: RELAX[name] for name in ("call_tir", "call_tir_inplace", "call_dps_packed")})
export_all("relax", nn=namespace("relax.op.nn"))
