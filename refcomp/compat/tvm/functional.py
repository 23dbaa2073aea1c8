"""`relax.frontend.nn`'s tensors and its `op`, which are Relax's operators under torch's names and defaults."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial

import numpy as np

from refcomp.compat.tvm.arrays import NDArray, Values, array, from_dlpack
from refcomp.compat.tvm.expressions import emit_te
from refcomp.compat.tvm.graphs import BlockBuilder, declare, tensor_type
from refcomp.compat.tvm.names import SEE_GUIDE, Incomplete, export, export_all
from refcomp.compat.tvm.operators import RELAX, const
from refcomp.spec import tensor
from refcomp.spec.graph import mapped
from refcomp.spec.ir import Func
from refcomp.spec.scalar import Dim
from refcomp.support.errors import Error

NN = "relax.frontend.nn"
DEFAULT_DTYPE = ContextVar("default_dtype", default="float32")
BUILDER = ContextVar[BlockBuilder]("builder")
"""The module that is being exported."""
Expr = tensor.Tensor
Ints = int | Sequence[int]


def _binary(name: str, swapped: bool = False) -> Callable[[Tensor, object], Tensor]:
    def method(self: Tensor, other: object) -> Tensor:
        other = other if isinstance(other, Tensor) else Tensor.from_scalar(getattr(other, "value", other), self.dtype)
        return OP[name](*((other, self) if swapped else (self, other)))

    return method


@export(f"{NN}.Tensor {NN}.core.Tensor")
class Tensor(Incomplete):
    """Holds a Relax expression. Unlike in `te`, a number takes the dtype of the tensor that it meets."""

    shape = property(lambda self: list(self._expr.shape))
    ndim = property(lambda self: self._expr.ndim)
    dtype = property(lambda self: str(self._expr.dtype))

    def __init__(self, *, _expr: object) -> None:
        if not isinstance(_expr, Expr):
            raise Error(f"an nn.Tensor holds one tensor, not {_expr!r:.60}")
        self._expr = _expr

    def __repr__(self) -> str:
        return f'Tensor({self.shape}, "{self.dtype}")'

    @staticmethod
    def from_const(data: Values) -> Tensor:
        return Tensor(_expr=const(data))

    @staticmethod
    def from_scalar(data: object, dtype: str) -> Tensor:
        return Tensor(_expr=const(data, dtype))

    @staticmethod
    def placeholder(shape: Sequence[Dim | str], dtype: str, name: str = "tensor") -> Tensor:
        return Tensor(_expr=declare(name, tensor_type(shape, dtype)))

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "subtract", "multiply", "divide"))
    __radd__, __rsub__, __rmul__ = (_binary(name, True) for name in ("add", "subtract", "multiply"))
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("less", "less_equal", "greater", "greater_equal"))
    maximum, minimum = _binary("maximum"), _binary("minimum")

    def astype(self, dtype: str) -> Tensor:
        return OP["astype"](self, dtype)

    def reshape(self, *shape: Dim) -> Tensor:
        return OP["reshape"](self, shape)

    def permute_dims(self, *axes: int) -> Tensor:
        return OP["permute_dims"](self, axes)

    def repeat(self, repeats: int, axis: int | None = None) -> Tensor:
        return OP["repeat"](self, repeats, axis)


@export(f"{NN}.Parameter {NN}.core.Parameter")
class Parameter(Tensor):
    """A weight. It is an input of each exported function, and `data` is what `jit` passes for it."""

    def __init__(self, shape: Sequence[Dim | str], dtype: str | None = None) -> None:
        super().__init__(_expr=declare("param", tensor_type(shape, dtype or DEFAULT_DTYPE.get())))
        self._data: NDArray | None = None
        self.attrs: dict[str, object] = {}

    @property
    def data(self) -> NDArray | None:
        return self._data

    @data.setter
    def data(self, data: NDArray | np.ndarray | None) -> None:
        given = data if data is None else array(data) if isinstance(data, np.ndarray) else from_dlpack(data)
        if given is not None and (list(given.shape), given.dtype) != (self.shape, self.dtype):
            raise ValueError(f"the parameter is {self}, but the data is {given.dtype} of shape {given.shape}")
        self._data = given

    def to(self, dtype: str | None = None) -> None:
        if dtype is not None and self._data is not None:
            raise ValueError("a parameter that has data cannot change its dtype")
        self._expr = Tensor.placeholder(self.shape, dtype or self.dtype, "param")._expr


def unwrapped(value: object) -> object:
    """Nested tensors as Relax's."""
    return mapped(value, Tensor, lambda x: x._expr)


@export(f"{NN}.wrap_nested {NN}.core.wrap_nested {NN}.op.wrap_nested")
def wrap_nested(expr: object, name: str = "") -> object:
    """Relax's nested tensors as `nn`'s."""
    return mapped(expr, Expr, lambda x: Tensor(_expr=x))


def _lifted(operator: Callable[..., object]) -> Callable[..., Tensor]:
    def apply(*args: object, name: str = "", **named: object) -> Tensor:
        result = operator(*map(unwrapped, args), **{key: unwrapped(x) for key, x in named.items()})
        return mapped(result, Expr, lambda x: Tensor(_expr=x))

    return apply


def _conv(
    rank: int, x: Expr, weight: Expr, bias: Expr | None = None, stride: Ints = 1, padding: Ints = 0, dilation: Ints = 1,
    groups: int = 1, data_layout: str = "",
) -> object:  # fmt: skip
    layout = data_layout or "NC" + "DHW"[-rank:]
    window = dict(strides=stride, padding=padding, dilation=dilation, groups=groups, data_layout=layout)
    return _biased(RELAX[f"nn.conv{rank}d"](x, weight, **window), bias, layout)


def _conv1d_transpose(
    x: Expr, weight: Expr, bias: Expr | None = None, stride: Ints = 1, padding: Ints = 0, output_padding: Ints = 0,
    dilation: Ints = 1, groups: int = 1,
) -> object:  # fmt: skip
    y = RELAX["nn.conv1d_transpose"](x, weight, stride, padding, output_padding, dilation, groups)
    return _biased(y, bias, "NCW")


def _biased(y: object, bias: Expr | None, layout: str) -> object:
    return y if bias is None else RELAX["add"](y, RELAX["reshape"](bias, [-1 if axis == "C" else 1 for axis in layout]))


def _layer_norm(
    x: Expr, normalized_shape: Ints, weight: Expr | None = None, bias: Expr | None = None, eps: float = 1e-5
) -> object:
    shape = [normalized_shape] if isinstance(normalized_shape, int) else list(normalized_shape)
    gamma, beta = weight or const(np.ones(shape), x.dtype), bias or const(np.zeros(shape), x.dtype)
    return RELAX["nn.layer_norm"](x, gamma, beta, axes=list(range(-len(shape), 0)), epsilon=eps)


def _group_norm(
    x: Expr, num_groups: int, weight: Expr | None, bias: Expr | None, eps: float = 1e-5, channel_axis: int = 1,
    axes: Ints | None = None,
) -> object:  # fmt: skip
    gamma, beta = (
        given or RELAX[fill]([x.shape[channel_axis]], x.dtype) for given, fill in [(weight, "ones"), (bias, "zeros")]
    )
    axes = list(range(2, x.ndim)) if axes is None else axes
    return RELAX["nn.group_norm"](x, gamma, beta, num_groups, channel_axis, axes, eps)


def _attention(
    query: Expr,
    key: Expr,
    value: Expr,
    attn_mask: Expr | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> object:
    if attn_mask is not None:
        raise Error(f"scaled_dot_product_attention takes no mask, as in TVM; {SEE_GUIDE}")
    return RELAX["nn.attention"](query, key, value, scale=scale, causal_mask="TopLeft" if is_causal else None)


def _interpolate(
    x: Expr, size: Ints | None = None, scale_factor: float | Sequence[float] = 1, mode: str = "nearest",
    align_corners: bool | None = None, data_layout: str = "NCHW",
) -> object:  # fmt: skip
    factors = zip("HW", np.broadcast_to(scale_factor, 2).tolist(), strict=True)
    size = [int(x.shape[data_layout.index(axis)] * factor) for axis, factor in factors] if size is None else size
    if mode.startswith("nearest"):
        return RELAX["image.resize2d"](x, size, None, data_layout, "nearest_neighbor", "asymmetric")
    places = "align_corners" if align_corners else "half_pixel"
    return RELAX["image.resize2d"](x, size, None, data_layout, mode.removeprefix("bi"), places)


def _added(func: Func, name_hint: str) -> object:
    if (builder := BUILDER.get(None)) is None:
        raise Error("a func can be called only while a module is exported")
    return builder.add_func(func, name_hint)


_SAME = (
    "sum max min broadcast_to permute_dims reshape repeat take astype sigmoid tanh exp log floor negative square sqrt "
    "maximum minimum cumsum sort argsort topk nn.relu nn.relu6 nn.silu nn.softmax nn.softplus nn.prelu nn.rms_norm"
)
_BINARY = "add subtract multiply divide less less_equal greater greater_equal equal not_equal"
_OPERATORS: dict[str, Callable[..., object]] = {
    **{name.removeprefix("nn."): RELAX[name] for name in _SAME.split()},
    **{name: partial(lambda name, a, b: RELAX[name](a, b), name) for name in _BINARY.split()},
    **{f"conv{rank}d": partial(_conv, rank) for rank in (1, 2, 3)},
    **dict(layer_norm=_layer_norm, group_norm=_group_norm, conv1d_transpose=_conv1d_transpose),
    "scaled_dot_product_attention": _attention,
    "matmul": lambda a, b, out_dtype=None: RELAX["matmul"](a, b, out_dtype=out_dtype),
    "interpolate": _interpolate,
    "permute": RELAX["permute_dims"],
    "unsqueeze": lambda x, dim: RELAX["expand_dims"](x, dim),
    "squeeze": lambda x, axis=-1: RELAX["squeeze"](x, axis),
    "concat": lambda x, dim: RELAX["concat"](x, dim),
    "chunk": lambda x, chunks, dim=0: RELAX["split"](x, chunks, dim),
    "split": lambda ary, indices_or_sections, axis=0: RELAX["split"](ary, indices_or_sections, axis),
    "gelu": lambda x, approximate=None: RELAX["nn.gelu_tanh" if approximate == "tanh" else "nn.gelu"](x),
    "arange": lambda start, end=None, step=1, dtype="float32": RELAX["arange"](start, end, step, dtype),
    "triu": lambda x, diagonal=0: RELAX["triu"](x, diagonal),
    "full": lambda shape, fill_value, dtype="float32": RELAX["full"](shape, fill_value, dtype),
    "zeros": lambda shape, dtype="float32": RELAX["zeros"](shape, dtype),
    "ones": lambda shape, dtype="float32": RELAX["ones"](shape, dtype),
    "pad": lambda x, pad, mode="constant", value=0.0: RELAX["nn.pad"](x, pad, mode, value),
    "where": lambda condition, x1, x2: RELAX["where"](RELAX["astype"](condition, "bool"), x1, x2),
    "tensor_expr_op": lambda tensor_expr_func, name_hint, args, attrs=None: emit_te(tensor_expr_func, *args),
    "tensor_ir_op": lambda func, name_hint, args, out: RELAX["call_tir"](_added(func, name_hint), args, out_ty=out),
    "tensor_ir_inplace_op": lambda func, name_hint, args, inplace_indices, out: RELAX["call_tir_inplace"](
        _added(func, name_hint), args, inplace_indices, out_ty=out
    ),
}
OP = {name: _lifted(operator) for name, operator in _OPERATORS.items()}
OP["extern"] = lambda name, args, out: _lifted(RELAX["call_dps_packed"])(name, args, out_ty=out)
export_all(f"{NN} {NN}.op", **OP)
export_all(f"{NN} {NN}.core", get_default_dtype=DEFAULT_DTYPE.get, set_default_dtype=DEFAULT_DTYPE.set)
