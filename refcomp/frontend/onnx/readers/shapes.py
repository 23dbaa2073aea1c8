"""Readers of the operators that make, rearrange and pick elements."""

from __future__ import annotations

import math
from typing import Any

from refcomp import ops
from refcomp.frontend.onnx.protos import dtype_of
from refcomp.frontend.onnx.scope import Scope
from refcomp.ops.base import axes_of, axis_of, put, require
from refcomp.spec.scalar import Dim, as_dim, product, surely
from refcomp.spec.tensor import Tensor


def Identity(scope: Scope, x: Any) -> Any:
    return x


def Constant(scope: Scope, **attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    require("string" not in name, "constant.1", "the ONNX element type STRING is not supported")
    return value if isinstance(value, Tensor) else ops.constant(value, "int64" if "int" in name else "float32")


def ConstantOfShape(scope: Scope, shape: Tensor, value: Any = None) -> Tensor:
    fill = ops.constant(0, "float32") if value is None else ops.reshape(value, ())
    return ops.expand(fill, scope.numbers(shape))


def Range(scope: Scope, start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    first, last, step = map(scope.number, (start, limit, delta))
    if start.dtype.is_float:
        return ops.arange(max(math.ceil((last - first) / step), 0), first, step, start.dtype)
    return ops.arange(_steps(first, last, int(step)), first, int(step), start.dtype)


def _steps(start: Dim, stop: Dim, step: int) -> Dim:
    require(step, "step.1", "the step of a range or slice must not be 0")
    distance = as_dim(stop - start if step > 0 else start - stop)
    return as_dim((distance + abs(step) - 1) // abs(step)) if distance >= 0 else 0


def _vector(shape: Any) -> Tensor:
    return ops.constant(shape, "int64") if all(type(extent) is int for extent in shape) else ops.extents(shape)


def Shape(scope: Scope, x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return _vector(x.shape[start:end])


def Size(scope: Scope, x: Tensor) -> Tensor:
    return ops.reshape(_vector([product(x.shape)]), ())


def Reshape(scope: Scope, x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    extents = scope.numbers(shape)
    copied = {axis for axis, n in enumerate(extents) if not allowzero and n == 0}
    wanted = [x.shape[axis] if axis in copied else n for axis, n in enumerate(extents)]
    free = [axis for axis, n in enumerate(wanted) if type(n) is int and n == -1]
    if len(free) == 1 and any(surely(x.shape[axis] == 0) for axis in copied):
        # An empty axis that is copied is on both sides, so the other axes still decide what -1 stands for.
        before = [n for axis, n in enumerate(x.shape) if axis not in copied]
        after = [n for axis, n in enumerate(wanted) if axis not in (*copied, *free)]
        wanted[free[0]] = product(before, after)
    return ops.reshape(x, wanted)


def Flatten(scope: Scope, x: Tensor, axis: int = 1) -> Tensor:
    require(-x.ndim <= axis <= x.ndim, "axis.1", f"{axis} is not an axis of a rank-{x.ndim} tensor")
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


def Squeeze(scope: Scope, x: Tensor, axes: Any = None) -> Tensor:
    return ops.squeeze(x, scope.ints(axes) or None)


def Unsqueeze(scope: Scope, x: Tensor, axes: Any) -> Tensor:
    return ops.expand_dims(x, scope.ints(axes))


def Transpose(scope: Scope, x: Tensor, perm: Any = None) -> Tensor:
    return ops.transpose(x, range(x.ndim)[::-1] if perm is None else perm)


def Expand(scope: Scope, x: Tensor, shape: Tensor) -> Tensor:
    return ops.expand(x, scope.numbers(shape))


def Tile(scope: Scope, x: Tensor, repeats: Tensor) -> Tensor:
    return ops.tile(x, scope.numbers(repeats))


def Concat(scope: Scope, *inputs: Tensor, axis: int = 1) -> Tensor:
    return ops.concat(inputs, axis)


def Split(
    scope: Scope, x: Tensor, sizes: Any = None, axis: int = 0, num_outputs: int = 0, split: Any = None
) -> tuple[Tensor, ...]:
    parts, length = len(scope.node.output), x.shape[axis_of(axis, x.ndim)]
    each = as_dim((length + parts - 1) // parts)
    counts = scope.numbers(split or sizes) or [max(min(each, length - each * n), 0) for n in range(parts)]
    require(len(counts) == parts == (num_outputs or parts), "split.2", f"it must make its {parts} outputs, and no more")
    return tuple(ops.split(x, axis, counts))


def Slice(scope: Scope, x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends = scope.numbers(starts), scope.numbers(ends)
    axes = axes_of(scope.ints(axes) or range(len(starts)), x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, scope.ints(steps) or [1] * len(starts), strict=True):
        n, back = x.shape[axis], int(step < 0)
        start, end = (_clamped(at, n, low, n - back) for at, low in ((start, 0), (end, -back)))
        x = ops.take_range(x, axis, start, _steps(start, end, step), step)
    return x


def _clamped(at: Dim, extent: Dim, low: int, high: Dim) -> Dim:
    if at >= 0:
        return at if at <= high else high
    return min(at + extent if at >= low - extent else low, high)


def Pad(scope: Scope, x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Tensor:
    pads, chosen = scope.numbers(pads), axes_of(scope.ints(axes), x.ndim)
    widths = dict(zip(chosen, zip(pads[: len(chosen)], pads[len(chosen) :], strict=True), strict=True))
    return ops.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], mode, 0 if value is None else value)


def CenterCropPad(scope: Scope, x: Tensor, shape: Tensor, axes: Any = None) -> Tensor:
    wanted = dict(zip(axes_of(axes, x.ndim), scope.numbers(shape), strict=True))
    growths = [as_dim(wanted.get(axis, n) - n) for axis, n in enumerate(x.shape)]
    befores = [as_dim(more // 2 if more >= 0 else -(-more // 2)) for more in growths]
    return ops.pad(x, [(before, more - before) for before, more in zip(befores, growths, strict=True)])


def Trilu(scope: Scope, x: Tensor, k: Any = 0, upper: int = 1) -> Tensor:
    return ops.triangle(x, scope.number(0 if k is None else k), bool(upper))


def EyeLike(scope: Scope, x: Tensor, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = map(ops.arange, x.shape)
    return ops.equal(ops.expand_dims(rows, 1) + k, columns).astype(dtype_of(dtype) if dtype else x.dtype)


def OneHot(scope: Scope, indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    count, axis = int(scope.number(depth)), axis_of(axis, indices.ndim + 1)
    chosen = ops.expand_dims(indices.astype("int64"), axis)
    places = ops.reshape(ops.arange(count), put([1] * chosen.ndim, axis, count))
    hot = ops.equal(ops.where(chosen < 0, chosen + count, chosen) if scope.opset >= 11 else chosen, places)
    return ops.where(hot, ops.take_range(values, 0, 1, 1), ops.take_range(values, 0, 0, 1))


def Gather(scope: Scope, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return ops.gather(x, indices, axis)


def GatherElements(scope: Scope, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return ops.gather_elements(x, indices, axis)


def GatherND(scope: Scope, x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    return ops.gather_nd(x, indices, batch_dims)


def DepthToSpace(scope: Scope, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    parts, order = {"DCR": ((b, b, c // b**2), (3, 4, 1, 5, 2)), "CRD": ((c // b**2, b, b), (1, 4, 2, 5, 3))}[mode]
    return ops.reshape(ops.transpose(ops.reshape(x, (n, *parts, h, w)), (0, *order)), (n, c // b**2, h * b, w * b))


def SpaceToDepth(scope: Scope, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    return ops.reshape(
        ops.transpose(ops.reshape(x, (n, c, h // b, b, w // b, b)), order), (n, c * b * b, h // b, w // b)
    )
