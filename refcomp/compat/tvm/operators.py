"""The operators of Relay, Relax and TOPI, with their own arguments, as calls of refcomp's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import ml_dtypes
import numpy as np

from refcomp import Graph, InvalidProgram, ops
from refcomp.compat.tvm.arrays import NDArray, to_host
from refcomp.compat.tvm.expressions import operator, promoting
from refcomp.compat.tvm.names import PAGE, fill, namespace
from refcomp.frontend.relay import relay_operators
from refcomp.ops import te
from refcomp.ops.base import axes_of
from refcomp.spec.dtypes import as_dtype
from refcomp.spec.expr import Var
from refcomp.spec.graph import call, leaves, mapped, resized, trace
from refcomp.spec.ir import Func
from refcomp.spec.scalar import as_dim, surely

_TENSORS = "data x x1 lhs x2 rhs weight bias gamma beta moving_mean moving_var".split()  # noqa: SIM905
_WINDOW = "strides padding dilation groups"
_NARROWED = {"int64": "int32", "float64": "float32"}
_LAYOUTS = "data_layout kernel_layout out_layout out_dtype"


def _relay(name: str, attributes: str = "") -> Callable[..., Any]:
    """Relay's operator. Tensors may be named, and `attributes` is the order of the other arguments, if it matters."""

    def apply(*args: Any, **named: Any) -> Any:
        args += tuple(named.pop(key) for key in _TENSORS if key in named)
        count = sum(isinstance(arg, te.Tensor) for arg in args) if attributes else len(args)
        if len(args) - count > len(attributes.split()):
            raise InvalidProgram(f"{name}: after its tensors it takes only {attributes}; name any other argument")
        return relay_operators[name](
            *args[:count], **dict(zip(attributes.split(), args[count:], strict=False)), **named
        )

    return apply


def const(value: Any, dtype: Any = None) -> Any:
    """A constant tensor. As in TVM, 64-bit numbers become 32-bit unless `dtype` says, and an NDArray stays as it is."""
    data = to_host(value)
    if isinstance(value, NDArray):
        return ops.constant(data)
    return ops.constant(data.astype(as_dtype(dtype or _NARROWED.get(data.dtype.name, data.dtype)).numpy))


def _finite(function: Callable[..., Any], largest: bool = True) -> Callable[..., Any]:
    """A maximum or minimum that starts from the dtype's last finite value, as TVM's do."""

    def bounded(*args: Any, **named: Any) -> Any:
        y = function(*args, **named)
        if not y.dtype.is_float:
            return y
        limit = float(ml_dtypes.finfo(y.dtype.numpy).max)
        return ops.maximum(y, -limit) if largest else ops.minimum(y, limit)

    return bounded


def _of_floats(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """An average. Of integers, TVM's wraps its sum, and may not have the dtype that it declares."""

    def average(*args: Any, **named: Any) -> Any:
        if not (y := function(*args, **named)).dtype.is_float:
            raise InvalidProgram(f"{name}: it takes only floats, so cast the {y.dtype} first; {PAGE}")
        return y

    return average


def _average_pool(name: str, attributes: str) -> Callable[..., Any]:
    """Where a window holds only padding, TVM's average is 0. A pool of refcomp's has none, so it is refused."""

    def pool(data: Any, *args: Any, **named: Any) -> Any:
        y = _relay(name, attributes)(data, *args, **named)
        named |= dict(zip(attributes.split(), args, strict=False))
        space = [at for at, axis in enumerate(named.get("layout") or f"NC{'W' * (y.ndim - 2)}") if axis not in "NC"]
        size, step = (np.broadcast_to(named.get(key, 1), len(space)) for key in ("pool_size", "dilation"))
        pads = np.resize(named.get("padding", 0), (2, len(space))).max(0)
        skips = any(
            n > 1 and pad and not surely(data.shape[at] >= n) for at, n, pad in zip(space, step, pads, strict=True)
        )
        if not named.get("count_include_pad") and (skips or any(pads > (size - 1) * step)):
            raise InvalidProgram(f"{name}: a window may hold only padding; {PAGE}")
        return y

    return pool


def _conv(name: str, attributes: str) -> Callable[..., Any]:
    """A convolution. TVM takes the spatial axes by name for the shape but by position for the values."""

    def conv(*args: Any, **named: Any) -> Any:
        for layout in (value for value in (*args, *named.values()) if isinstance(value, str) and value.isupper()):
            if (space := "".join(axis for axis in layout if axis in "DHW")) and not "DHW".endswith(space):
                raise InvalidProgram(f"{name}: the layout {layout} must have its spatial axes in the order DHW; {PAGE}")
        return _relay(name, attributes)(*args, **named)

    return conv


def _clip(x: Any, low: Any, high: Any) -> Any:
    """TVM lowers first and raises last, which shows when the bounds cross."""
    return ops.maximum(ops.minimum(x, high), low) if surely(low > high) else ops.clip(x, low, high)


def _pad(data: Any, widths: Any, mode: str, value: Any, modes: str) -> Any:
    if mode not in modes.split():
        raise InvalidProgram(f"pad: the mode is one of {modes}, not {mode!r}")
    if mode != "constant" and any(width < 0 for pair in widths for width in pair):
        raise InvalidProgram("pad: only constant padding takes a negative width")
    if mode == "reflect" and not all(
        surely(max(pair) < n) or not max(pair) for pair, n in zip(widths, data.shape, strict=False)
    ):
        raise InvalidProgram(f"pad: a reflection must be narrower than its axis of {data}")
    return ops.pad(data, widths, {"replicate": "edge", "circular": "wrap"}.get(mode, mode), value)


def _layer_norm(
    data: Any, gamma: Any, beta: Any, axes: Any, epsilon: float = 1e-5, center: bool = True, scale: bool = True
) -> Any:
    """Gamma and beta have one axis for each of `axes`, in the order of the data's."""
    axes = sorted(axes_of(axes, data.ndim))
    shape = [n if at in axes else 1 for at, n in enumerate(data.shape)][min(axes, default=0) :]
    for x in (gamma, beta):
        if list(map(str, x.shape)) != [str(data.shape[at]) for at in axes]:
            raise InvalidProgram(f"layer_norm: {x} does not have the shape of the axes {axes} of {data}")
    gamma, beta = ops.reshape(gamma, shape), ops.reshape(beta, shape)
    return ops.layer_norm(data, gamma if scale else 1, beta if center else 0, axes, epsilon)


def _broadcast_to(x: Any, shape: Sequence[Any]) -> Any:
    if list(map(str, (y := ops.expand(x, shape)).shape)) != [str(as_dim(n)) for n in shape]:
        raise InvalidProgram(f"broadcast_to: {x} does not broadcast to {shape}")
    return y


def _strided_slice(
    data: Any, begin: Any, end: Any, strides: Any = None, axes: Any = None, slice_mode: str = "end"
) -> Any:
    if slice_mode not in ("end", "size") or (axes is not None and not len(axes) == len(begin) == len(end)):
        raise InvalidProgram('strided_slice: it needs a begin and an end for each axis, and a mode of "end" or "size"')
    return relay_operators["strided_slice"](data, begin, end, strides or (), slice_mode, axes=axes)


def _flat(x: Any, axis: int | None) -> tuple[Any, int]:
    return (ops.reshape(x, [-1]), 0) if axis is None else (x, axis)


def _extreme(largest: bool) -> Callable[..., Any]:
    def apply(x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
        found = ops.arg_extreme(*_flat(x, axis), keepdims, largest)
        return ops.reshape(found, [1] * x.ndim) if keepdims and axis is None else found

    return apply


def _split(x: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    length, cuts = x.shape[axis], indices_or_sections
    cuts = cuts if isinstance(cuts, Sequence) else [-(-length // cuts) * part for part in range(1, cuts)]
    return tuple(ops.split(x, axis, [min(b, length) - min(a, length) for a, b in pairwise([0, *cuts, length])]))


def _matmul(x1: Any, x2: Any, out_dtype: Any = None) -> Any:
    return ops.matmul(x1, x2, None if out_dtype == "void" else out_dtype)


def _linear(data: Any, weight: Any, bias: Any = None, out_dtype: Any = None) -> Any:
    product = _matmul(data, ops.transpose(weight), out_dtype)
    return product if bias is None else product + bias


def _computed(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of TOPI's operators. Its result is a new tensor even if it changes nothing, so that it can be an output."""

    def compute(*args: Any, **named: Any) -> Any:
        given = leaves([*args, *named.values()], te.Tensor)
        return mapped(function(*args, **named), te.Tensor, lambda y: ops.copy(y) if y in given else y)

    return compute


def _topi_dense(data: Any, weight: Any, bias: Any = None, out_dtype: Any = None) -> Any:
    if weight.ndim != 2:
        raise InvalidProgram(f"dense: the weights {weight} are not a matrix")
    return _linear(data, weight, bias, out_dtype)


def _topi_conv2d(*args: Any, **named: Any) -> Any:
    named |= dict(zip(("strides", "padding", "dilation", "data_layout", "kernel_layout"), args[2:], strict=False))
    layout = named.get("data_layout", "NCHW")
    named["kernel_layout"] = named.get("kernel_layout") or ("OIHW" if layout.find("C") < layout.find("H") else "HWIO")
    return _conv("nn.conv2d", "out_dtype")(*args[:2], *args[7:], **named)


def _batch_norm(*args: Any, training: bool = True, momentum: float = 0.1, **named: Any) -> Any:
    if training:
        raise InvalidProgram(f"batch_norm: only inference is supported, so pass training=False; {PAGE}")
    return _relay("nn.batch_norm", "axis epsilon center scale")(*args, **named)


def call_tir(gvar: Func, args: Any, out_sinfo: Any = None, out_ty: Any = None) -> Any:
    """The results of a func, whose size parameters take the extents of the arguments and of the stated results."""
    if not isinstance(gvar, Func):
        raise InvalidProgram(f"only a func of the module can be called, not {gvar!r}; {PAGE}")
    args, wanted = leaves(args, te.Tensor), leaves([out_sinfo, out_ty], te.Tensor)
    pairs = [zip(p.shape, x.buffer.shape, strict=False) for p, x in zip(gvar.params, args + wanted, strict=False)]
    func = resized(gvar, {size: extent for pair in pairs for size, extent in pair if isinstance(size, Var)})
    results = call(func.with_attr("member", gvar.name), args)
    if repr(list(results)) != repr(wanted):
        raise InvalidProgram(f"{gvar.name} gives {list(results)}, but the call says {wanted}")
    return results if isinstance(out_sinfo or out_ty, Sequence) else results[0]


def linked(mod: Mapping[str, Any]) -> dict[str, Any]:
    """A module whose graphs call its funcs as they are now, which may be after a schedule."""

    def latest(callee: Any, args: Sequence[Any]) -> Any:
        results, name = call(callee, args), dict(getattr(callee, "annotations", ())).get("member", "")
        return call_tir(mod[name].but(name=name), list(args), results) if name in mod else results

    calling = [name for name, x in mod.items() if isinstance(x, Graph) and not x.model and len(mod) > 1]
    return dict(mod) | {name: mod[name].like(*trace(mod[name], latest)) for name in calling}


RELAY: dict[str, Any] = {name: _relay(name) for name in relay_operators} | {
    **{f"nn.conv{n}d": _conv(f"nn.conv{n}d", f"{_WINDOW} channels kernel_size {_LAYOUTS}") for n in "123"},
    **{f"nn.max_pool{n}d": _finite(_relay(f"nn.max_pool{n}d", "pool_size strides")) for n in "123"},
    **{f"nn.avg_pool{n}d": _average_pool(f"nn.avg_pool{n}d", "pool_size strides") for n in "123"},
    **{name: _finite(_relay(name)) for name in ("max", "nn.global_max_pool2d", "nn.adaptive_max_pool2d")},
    "min": _finite(_relay("min"), largest=False),
    "mean": _of_floats("mean", _relay("mean")),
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
SHARED = {name: RELAY[name] for name in _SHARED.split()} | {"sin": ops.sin, "cos": ops.cos, "split": _split}
_POOL = "pool_size strides padding dilation ceil_mode count_include_pad layout out_layout"
RELAX: dict[str, Any] = SHARED | {
    **{f"nn.conv{n}d": _conv(f"nn.conv{n}d", f"{_WINDOW} {_LAYOUTS}") for n in "123"},
    **{f"nn.max_pool{n}d": _finite(_relay(f"nn.max_pool{n}d", _POOL)) for n in "123"},
    **{name: promoting(ops.OPERATORS[name]) for name in _COMPARISONS.split()},
    "nn.avg_pool2d": _of_floats("nn.avg_pool2d", _average_pool("nn.avg_pool2d", _POOL)),
    **dict(astype=ops.astype, permute_dims=ops.transpose, broadcast_to=_broadcast_to, linear=_linear, round=ops.rint),
    **dict(argmax=_extreme(True), argmin=_extreme(False), call_tir=call_tir, square=lambda x: x * x),
    "matmul": _matmul,
    "reshape": lambda x, shape: ops.reshape(x, [x.shape[at] if str(n) == "0" else n for at, n in enumerate(shape)]),
    "flatten": lambda x: ops.reshape(x, [-1]),
    "expand_dims": lambda x, axis: ops.expand_dims(x, axis),
    "concat": lambda tensors, axis=0: ops.concat(tensors, axis),
    "clip": lambda x, min, max: _clip(x, min, max),
    "take": lambda x, indices, axis=None: ops.gather(_flat(x, axis)[0], indices, axis or 0),
    "strided_slice": lambda x, axes, begin, end, strides=None: _strided_slice(x, begin, end, strides, axes),
    "zeros": lambda shape, dtype: ops.full(shape, 0, dtype),
    "ones": lambda shape, dtype: ops.full(shape, 1, dtype),
    "nn.adaptive_avg_pool2d": _of_floats(
        "nn.adaptive_avg_pool2d", _relay("nn.adaptive_avg_pool2d", "output_size layout out_layout")
    ),
    "nn.batch_norm": _batch_norm,
    "nn.layer_norm": _layer_norm,
    "nn.gelu": lambda data: ops.gelu(data),
    "nn.silu": lambda data: data * ops.sigmoid(data),
    "nn.leakyrelu": RELAY["nn.leaky_relu"],
    "nn.pad": lambda data, pad_width, pad_mode="constant", pad_value=0: _pad(
        data, np.reshape(pad_width, (-1, 2)).tolist(), pad_mode, pad_value, "constant reflect replicate circular"
    ),
}
TOPI: dict[str, Any] = SHARED | {
    **{name: promoting(ops.OPERATORS[name]) for name in _BINARY.split()},
    **{name: RELAY[name] for name in ("cast", "transpose", "concatenate")},
    "clip": lambda x, a_min, a_max: RELAY["clip"](x, a_min, a_max),
    "reshape": lambda a, newshape: ops.reshape(a, newshape),
    "matmul": lambda a, b: ops.matmul(a, b),
    "nn.dense": _topi_dense,
    "nn.conv2d": _topi_conv2d,
}
TOPI = {name: _computed(found) for name, found in TOPI.items()}
RELAY, RELAX, TOPI = ({name: operator(found) for name, found in table.items()} for table in (RELAY, RELAX, TOPI))
fill("relay relay.op", **RELAY)
fill("relax.op", **RELAX)
fill("topi", **TOPI)
fill("relay relax", const=operator(const))
fill("relax", call_tir=RELAX["call_tir"], nn=namespace("relax.op.nn"))
