"""The operators of Relay, Relax and TOPI, with their own arguments, as calls of refcomp's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from refcomp import Graph, InvalidProgram, ops, te
from refcomp.frontend.relay import relay_operators
from refcomp.spec.expr import Var
from refcomp.spec.graph import call, leaves, resized, trace
from refcomp.spec.ir import Func
from refcomp.tvm.arrays import to_host
from refcomp.tvm.names import PAGE, fill, namespace

_TENSORS = "data x x1 lhs x2 rhs weight bias gamma beta moving_mean moving_var".split()  # noqa: SIM905
_WINDOW, _POOLS = "strides padding dilation groups", ("max", "avg")
_LAYOUTS = "data_layout kernel_layout out_layout out_dtype"


def _relay(name: str, attributes: str = "") -> Callable[..., Any]:
    """Relay's operator. Tensors may be named, and `attributes` is the order of the other arguments, if it matters."""

    def operator(*args: Any, **named: Any) -> Any:
        args += tuple(named.pop(key) for key in _TENSORS if key in named)
        count = sum(isinstance(arg, te.Tensor) for arg in args) if attributes else len(args)
        if len(args) - count > len(attributes.split()):
            raise InvalidProgram(f"{name}: after its tensors it takes only {attributes}; name any other argument")
        return relay_operators[name](
            *args[:count], **dict(zip(attributes.split(), args[count:], strict=False)), **named
        )

    return operator


def const(value: Any, dtype: Any = None) -> Any:
    """A constant tensor. Python's numbers are 32 bits wide, as in TVM."""
    data, is_array = to_host(value), hasattr(value, "dtype")
    return ops.constant(data, dtype or (None if is_array else {"f": "float32", "i": "int32"}.get(data.dtype.kind)))


def _flat(x: Any, axis: int | None) -> tuple[Any, int]:
    return (ops.reshape(x, [-1]), 0) if axis is None else (x, axis)


def _extreme(largest: bool) -> Callable[..., Any]:
    def operator(x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
        found = ops.arg_extreme(*_flat(x, axis), keepdims, largest)
        return ops.reshape(found, [1] * x.ndim) if keepdims and axis is None else found

    return operator


def _split(x: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    length, cuts = x.shape[axis], indices_or_sections
    cuts = cuts if isinstance(cuts, Sequence) else [-(-length // cuts) * part for part in range(1, cuts)]
    return tuple(ops.split(x, axis, [min(b, length) - min(a, length) for a, b in pairwise([0, *cuts, length])]))


def _matmul(x1: Any, x2: Any, out_dtype: Any = None) -> Any:
    return ops.matmul(x1, x2, None if out_dtype == "void" else out_dtype)


def _linear(data: Any, weight: Any, bias: Any = None, out_dtype: Any = None) -> Any:
    product = _matmul(data, ops.transpose(weight), out_dtype)
    return product if bias is None else product + bias


def _topi_conv2d(*args: Any, **named: Any) -> Any:
    named |= dict(zip(("strides", "padding", "dilation", "data_layout", "kernel_layout"), args[2:], strict=False))
    named["kernel_layout"] = named.get("kernel_layout") or ("HWIO" if named.get("data_layout") == "NHWC" else "OIHW")
    return _relay("nn.conv2d", "out_dtype")(*args[:2], *args[7:], **named)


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
        results, name = call(callee, args), dict(getattr(callee, "notes", ())).get("member", "")
        return call_tir(mod[name].but(name=name), list(args), results) if name in mod else results

    calling = [name for name, x in mod.items() if isinstance(x, Graph) and not x.model and len(mod) > 1]
    return dict(mod) | {name: mod[name].like(*trace(mod[name], latest)) for name in calling}


RELAY: dict[str, Any] = {name: _relay(name) for name in relay_operators} | {
    **{f"nn.conv{n}d": _relay(f"nn.conv{n}d", f"{_WINDOW} channels kernel_size {_LAYOUTS}") for n in "123"},
    **{f"nn.{kind}_pool{n}d": _relay(f"nn.{kind}_pool{n}d", "pool_size strides") for kind in _POOLS for n in "123"},
    "nn.leaky_relu": lambda data, alpha=0.01: ops.leaky_relu(data, alpha),
    "nn.dense": _relay("nn.dense", "units out_dtype"),
    "nn.batch_norm": _relay("nn.batch_norm", "axis epsilon center scale"),
    "nn.dropout": lambda data, rate=0.5: data,
    "nn.pad": lambda data, pad_width, pad_value=0, pad_mode="constant": ops.pad(data, pad_width, pad_mode, pad_value),
}
_SHARED = (
    "add subtract multiply divide floor_divide maximum minimum power negative abs exp log sqrt rsqrt erf tanh sigmoid "
    "floor ceil sign where equal not_equal less less_equal greater greater_equal left_shift right_shift bitwise_and "
    "bitwise_or bitwise_xor bitwise_not sum mean max min squeeze nn.relu nn.softmax nn.log_softmax nn.prelu"
)
SHARED = {name: RELAY[name] for name in _SHARED.split()} | {"sin": ops.sin, "cos": ops.cos, "split": _split}
_POOL = "pool_size strides padding dilation ceil_mode count_include_pad layout out_layout"
RELAX: dict[str, Any] = SHARED | {
    **{f"nn.conv{n}d": _relay(f"nn.conv{n}d", f"{_WINDOW} {_LAYOUTS}") for n in "123"},
    **{name: _relay(name, _POOL) for name in ("nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d", "nn.avg_pool2d")},
    **dict(astype=ops.astype, permute_dims=ops.transpose, broadcast_to=ops.expand, linear=_linear, round=ops.rint),
    **dict(argmax=_extreme(True), argmin=_extreme(False), call_tir=call_tir, square=lambda x: x * x),
    "matmul": _matmul,
    "reshape": lambda x, shape: ops.reshape(x, [x.shape[at] if str(n) == "0" else n for at, n in enumerate(shape)]),
    "flatten": lambda x: ops.reshape(x, [-1]),
    "expand_dims": lambda x, axis: ops.expand_dims(x, axis),
    "concat": lambda tensors, axis=0: ops.concat(tensors, axis),
    "clip": lambda x, min, max: ops.clip(x, min, max),
    "take": lambda x, indices, axis=None: ops.gather(_flat(x, axis)[0], indices, axis or 0),
    "strided_slice": lambda x, axes, begin, end, strides=None: RELAY["strided_slice"](
        x, begin, end, strides or (), axes=axes
    ),
    "zeros": lambda shape, dtype: ops.full(shape, 0, dtype),
    "ones": lambda shape, dtype: ops.full(shape, 1, dtype),
    "nn.adaptive_avg_pool2d": _relay("nn.adaptive_avg_pool2d", "output_size layout out_layout"),
    "nn.batch_norm": _batch_norm,
    "nn.layer_norm": lambda data, gamma, beta, axes, epsilon=1e-5, center=True, scale=True: ops.layer_norm(
        data, gamma if scale else 1, beta if center else 0, axes, epsilon
    ),
    "nn.gelu": lambda data: ops.gelu(data),
    "nn.silu": lambda data: data * ops.sigmoid(data),
    "nn.leakyrelu": RELAY["nn.leaky_relu"],
    "nn.pad": lambda data, pad_width, pad_mode="constant", pad_value=0: ops.pad(
        data, np.reshape(pad_width, (-1, 2)).tolist(), pad_mode.replace("replicate", "edge"), pad_value
    ),
}
fill("relay relay.op", **RELAY)
fill("relax.op", **RELAX)
fill("topi", **SHARED, **{name: RELAY[name] for name in ("cast", "clip", "reshape", "transpose", "concatenate")})
fill("topi", matmul=lambda a, b: ops.matmul(a, b), **{"nn.dense": _linear, "nn.conv2d": _topi_conv2d})
fill("relay relax", const=const)
fill("relax", call_tir=call_tir, nn=namespace("relax.op.nn"))
