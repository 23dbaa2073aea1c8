"""Readers of the operators that make, rearrange and pick elements."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from refcomp import ops
from refcomp.frontend.onnx.context import Ints, Listed, Value
from refcomp.frontend.onnx.protos import dtype_of
from refcomp.frontend.onnx.scope import Scope
from refcomp.ops.base import axes_of, axis_of, put, require
from refcomp.spec.dtypes import F64, INDEX
from refcomp.spec.limits import MAX_BYTES
from refcomp.spec.scalar import Dim, ceil_div, largest, product, smallest, surely
from refcomp.spec.tensor import Tensor


def Identity(scope: Scope, x: Value) -> Value:
    return x


def Constant(scope: Scope, **attributes: object) -> Tensor:
    ((name, value),) = attributes.items()
    require("string" not in name, "constant.1", "the ONNX element type STRING is not supported")
    return value if isinstance(value, Tensor) else ops.constant(value, "int64" if "int" in name else "float32")


def ConstantOfShape(scope: Scope, shape: Tensor, value: Tensor | None = None) -> Tensor:
    fill = ops.constant(0, "float32") if value is None else ops.reshape(value, ())
    return ops.expand(fill, scope.numbers(shape))


def Range(scope: Scope, start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    first, step = map(scope.number, (start, delta))
    if start.dtype.is_float and step:
        # The limit is often a size that was cast, so it stays a tensor until it is a count.
        count = scope.number(ops.ceil((limit.astype(F64) - first) / step).astype(INDEX))
        return ops.arange(largest(count, 0), first, step, start.dtype)
    distance = scope.number(limit) - first
    return ops.arange(_steps(distance if step > 0 else -distance, int(step)), first, int(step), start.dtype)


def _steps(distance: Dim, step: int) -> Dim:
    """How many steps start within a distance, which is measured in their direction."""
    require(step, "step.1", "the step of a range or slice must not be 0")
    return largest(ceil_div(distance, abs(step)), 0)


def _vector(shape: Sequence[Dim]) -> Tensor:
    return ops.constant(shape, "int64") if all(type(extent) is int for extent in shape) else ops.extents(shape)


def Shape(scope: Scope, x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return _vector(x.shape[start:end])


def Size(scope: Scope, x: Tensor) -> Tensor:
    return ops.reshape(_vector([product(x.shape)]), ())


def Reshape(scope: Scope, x: Tensor, shape: Tensor | Ints, allowzero: int = 0) -> Tensor:
    extents = scope.numbers(shape)
    # An extent that is the input's own means the same if it is 0, so there is no need to ask.
    own = {axis for axis, pair in enumerate(zip(extents, x.shape, strict=False)) if surely(pair[0] == pair[1])}
    copied = {axis for axis, n in enumerate(extents) if not allowzero and (surely(n == 0) if axis in own else n == 0)}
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


def Squeeze(scope: Scope, x: Tensor, axes: Listed = None) -> Tensor:
    return ops.squeeze(x, scope.ints(axes) or None)


def Unsqueeze(scope: Scope, x: Tensor, axes: Tensor | Ints) -> Tensor:
    return ops.expand_dims(x, scope.ints(axes))


def Expand(scope: Scope, x: Tensor, shape: Tensor) -> Tensor:
    return ops.expand(x, scope.numbers(shape))


def Tile(scope: Scope, x: Tensor, repeats: Tensor) -> Tensor:
    return ops.tile(x, scope.numbers(repeats))


def Concat(scope: Scope, *inputs: Tensor, axis: int = 1) -> Tensor:
    return ops.concat(inputs, axis)


def Split(
    scope: Scope, x: Tensor, sizes: Listed = None, axis: int = 0, num_outputs: int = 0, split: Listed = None
) -> tuple[Tensor, ...]:
    # Without sizes, the parts are equal but for the last ones, which are short or empty.
    parts, length = len(scope.node.output), x.shape[axis_of(axis, x.ndim)]
    cuts = (smallest(ceil_div(length, parts) * part, length) for part in range(parts + 1))
    counts = scope.numbers(split or sizes) or [end - start for start, end in pairwise(cuts)]
    require(len(counts) == parts == (num_outputs or parts), "split.2", f"it must make its {parts} outputs, and no more")
    return tuple(ops.split(x, axis, counts))


def Slice(
    scope: Scope, x: Tensor, starts: Tensor | Ints, ends: Tensor | Ints, axes: Listed = None, steps: Listed = None
) -> Tensor:
    ranges = list(zip(scope.numbers(starts), scope.numbers(ends), strict=True))
    chosen = axes_of(scope.ints(axes) or range(len(ranges)), x.ndim)
    for axis, (start, end), step in zip(chosen, ranges, scope.ints(steps) or [1] * len(ranges), strict=True):
        n = x.shape[axis]
        start, end = _from_front(start, n), _from_front(end, n)
        first = largest(start, 0)
        highs, lows = ((end, n), (start, 0)) if step > 0 else ((first, n - 1), (end, -1))
        # This is min(highs) - max(lows). In this form `n` cancels where it can: x[-5:] has min(n, 5) elements.
        distance = smallest(*(high - low for high in highs for low in lows))
        x = ops.take_range(x, axis, smallest(first, highs[1]), _steps(distance, step), step)
    return x


def _from_front(at: Dim, extent: Dim) -> Dim:
    """An index that may count from the end. Exporters write "no end" as ±2^63, where a sum with it would wrap."""
    at = max(min(at, MAX_BYTES // 2), -MAX_BYTES // 2) if isinstance(at, int) else at
    return at if at >= 0 else at + extent


def Pad(
    scope: Scope,
    x: Tensor,
    pads: Tensor | Ints,
    value: Tensor | float | None = None,
    axes: Listed = None,
    mode: str = "constant",
) -> Tensor:
    ends, chosen = scope.numbers(pads), axes_of(scope.ints(axes), x.ndim)
    widths = dict(zip(chosen, zip(ends[: len(chosen)], ends[len(chosen) :], strict=True), strict=True))
    return ops.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], mode, 0 if value is None else value)


def CenterCropPad(scope: Scope, x: Tensor, shape: Tensor, axes: Ints | None = None) -> Tensor:
    wanted = dict(zip(axes_of(axes, x.ndim), scope.numbers(shape), strict=True))
    widths = []
    for axis, n in enumerate(x.shape):
        size = wanted.get(axis, n)
        excess = largest(n - size, 0)
        x = ops.take_range(x, axis, excess // 2, n - excess)
        before = largest(size - n, 0) // 2
        widths.append((before, size - x.shape[axis] - before))
    return ops.pad(x, widths)


def Trilu(scope: Scope, x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    return ops.triangle(x, scope.number(0 if k is None else k), bool(upper))


def EyeLike(scope: Scope, x: Tensor, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = map(ops.arange, x.shape)
    return ops.equal(ops.expand_dims(rows, 1) + k, columns).astype(dtype_of(dtype) if dtype else x.dtype)


def OneHot(scope: Scope, indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    count, axis = scope.number(depth.astype(INDEX)), axis_of(axis, indices.ndim + 1)
    chosen = ops.expand_dims(indices.astype("int64"), axis)
    places = ops.reshape(ops.arange(count), put([1] * chosen.ndim, axis, count))
    hot = ops.equal(ops.where(chosen < 0, chosen + count, chosen) if scope.opset >= 11 else chosen, places)
    return ops.where(hot, ops.take_range(values, 0, 1, 1), ops.take_range(values, 0, 0, 1))


def DepthToSpace(scope: Scope, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    parts, order = {"DCR": ((b, b, c // b**2), (3, 4, 1, 5, 2)), "CRD": ((c // b**2, b, b), (1, 4, 2, 5, 3))}[mode]
    return ops.reshape(ops.transpose(ops.reshape(x, (n, *parts, h, w)), (0, *order)), (n, c // b**2, h * b, w * b))


def SpaceToDepth(scope: Scope, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    blocks = ops.reshape(x, (n, c, h // b, b, w // b, b))
    return ops.reshape(ops.transpose(blocks, order), (n, c * b * b, h // b, w // b))
