"""Readers of the operators that change a type, to and from the storage formats too."""

from __future__ import annotations

from refcomp import ops
from refcomp.frontend.onnx.protos import STORAGE, dtype_of
from refcomp.frontend.onnx.readers.networks import per_element
from refcomp.frontend.onnx.scope import Scope
from refcomp.ops.base import as_float, require, wide
from refcomp.ops.packed import Format
from refcomp.spec.dtypes import U8
from refcomp.spec.tensor import Tensor


def _value(scope: Scope, place: int, x: Tensor) -> Tensor:
    """The node's input at a place. If it holds codes, the numbers that they stand for."""
    format = scope.context.formats.get(scope.node.input[place])
    return ops.decode(x, format.name) if format else x


def _target(scope: Scope) -> Format | None:
    """The format of the node's output, if that must hold codes."""
    return scope.context.formats.get(scope.node.output[0])


def Cast(scope: Scope, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return CastLike(scope, x, x, saturate, round_mode) if _target(scope) else _value(scope, 0, x).astype(dtype_of(to))


def CastLike(scope: Scope, x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    x = _value(scope, 0, x)
    if format := _target(scope):
        return ops.encode(x, format.name, bool(saturate) and "float" in format.name, round_mode)
    return x.astype(like.dtype)


def BitCast(scope: Scope, x: Tensor, *, to: int) -> Tensor:
    return ops.bitcast(x, dtype_of(to))


def QuantizeLinear(
    scope: Scope,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    format, x, scale = _target(scope), _value(scope, 0, x), _value(scope, 1, scale)
    stated = U8 if format or not output_dtype else dtype_of(output_dtype)
    if zero is None:
        zero = ops.full(scale.shape, 0, stated)
    elif output_dtype:
        fits = zero.dtype is stated and scope.context.formats.get(scope.node.input[2]) == STORAGE.get(output_dtype)
        require(fits, "quantize.2", f"output_dtype is not that of the zero point {zero}")
    scale = scale.astype(dtype_of(precision)) if precision else as_float(scale)
    scale, zero = (per_element(param, x, axis, block_size) for param in (scale, zero))
    if format is None:
        return ops.quantize(x, scale, zero)
    zero = ops.decode(zero, format.name)
    if zero.dtype.is_int:
        return ops.encode(ops.quantize(x, scale, zero), format.name)
    steps = wide(x.astype(scale.dtype) / scale)
    return ops.encode(steps + zero.astype(steps.dtype), format.name, bool(saturate))


def DequantizeLinear(
    scope: Scope,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    x, scale = _value(scope, 0, x), _value(scope, 1, scale)
    zero = ops.full(() if block_size else scale.shape, 0, x.dtype) if zero is None else _value(scope, 2, zero)
    if block_size:  # a scale for each element would be far larger than packed weights
        y = ops.dequantize_blocks(x, wide(scale), zero, axis, block_size)
    else:
        y = ops.dequantize(x, *(per_element(param, x, axis) for param in (wide(scale), zero)))
    return y.astype(dtype_of(output_dtype) if output_dtype else scale.dtype)
