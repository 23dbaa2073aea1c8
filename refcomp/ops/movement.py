"""Operators that make, rearrange and pick elements."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from refcomp.ops import te
from refcomp.ops.base import (
    Axes,
    Shape,
    axes_of,
    axis_of,
    broadcast,
    clamped,
    flat_index,
    is_one,
    operator,
    put,
    require,
    spread,
    unflatten,
)
from refcomp.spec.dtypes import INDEX, DTypeLike, as_dtype
from refcomp.spec.scalar import Dim, Scalar, as_dim, greatest_of, largest, product, smallest, surely
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import InvalidProgram

_MOST_FOLDS, _MOST_OPEN_PARTS = 3, 16


def _same(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(surely(a == b) for a, b in zip(first, second, strict=True))


@operator
def full(shape: Shape, value: Scalar | float, dtype: DTypeLike = "float32") -> Tensor:
    """One number everywhere."""
    return te.compute(shape, lambda *_: te.const(value, dtype).astype(dtype), "full")


@operator
def arange(count: Dim, start: Scalar | float = 0, step: Scalar | float = 1, dtype: DTypeLike = "int64") -> Tensor:
    """`count` numbers from `start`, `step` apart."""
    exact = "float64" if as_dtype(dtype).is_float else "int64"
    return te.compute((count,), lambda i: (i.astype(exact) * step + start).astype(dtype), "arange")


@operator
def extents(shape: Shape) -> Tensor:
    """A shape as a vector of int64."""

    def element(i: Scalar) -> Scalar:
        value = te.const(0, INDEX)
        for place, extent in enumerate(shape):
            value = te.select(i == place, extent, value)
        return value

    return te.compute((len(shape),), element, "extents")


@operator
def reshape(x: Tensor, shape: Shape) -> Tensor:
    """The same elements in row-major order, in another shape. One extent may be -1. It copies nothing."""
    free = [axis for axis, extent in enumerate(shape) if type(extent) is int and extent == -1]
    others = put(shape, free[0]) if free else shape
    if len(free) == 1 and not surely(product(others) == 0):
        shape = put(shape, free[0], product(x.shape, others))
    fits = not any(surely(extent < 0) for extent in shape) and product(shape) == product(x.shape)
    require(fits, "reshape.1", f"{x} cannot take the shape {tuple(shape)}")
    if _same(shape, x.shape):
        return x
    # Axes of extent 1 are left out, so that adding or dropping them needs no division.
    before, after = ([n for n in extents if not is_one(n)] for extents in (x.shape, shape))

    def element(*at: Scalar) -> Scalar:
        place = [index for index, n in zip(at, shape, strict=True) if not is_one(n)]
        found = iter(place if _same(before, after) else unflatten(flat_index(place, after), before))
        return x[[0 if is_one(n) else next(found) for n in x.shape]]

    return te.compute(shape, element, "reshape")


@operator
def expand_dims(x: Tensor, axes: Axes) -> Tensor:
    """Axes of extent 1, inserted so that they have these places in the result."""
    rank = x.ndim + (len(axes) if isinstance(axes, Sequence) else 1)
    new, old = axes_of(axes, rank), iter(x.shape)
    return reshape(x, [1 if axis in new else next(old) for axis in range(rank)])


@operator
def squeeze(x: Tensor, axes: Axes = None) -> Tensor:
    """Without some axes of extent 1, or without all of them."""
    gone = [axis for axis in range(x.ndim) if x.shape[axis] == 1] if axes is None else axes_of(axes, x.ndim)
    require(all(x.shape[axis] == 1 for axis in gone), "squeeze.1", f"the axes {axes} of {x} are not of extent 1")
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in gone])


@operator
def transpose(x: Tensor, axes: Axes = None) -> Tensor:
    """The axes in another order, reversed by default."""
    order = axes_of(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    require(len(order) == x.ndim, "transpose.1", f"{axes} is not an order of {x.ndim} axes")
    if order == tuple(range(x.ndim)):
        return x
    shape = [x.shape[axis] for axis in order]
    return te.compute(shape, lambda *at: x[[at[order.index(axis)] for axis in range(x.ndim)]], "transpose")


@operator
def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    """One axis moved, and the others in their order."""
    order = list(range(x.ndim))
    order.insert(axis_of(destination, x.ndim), order.pop(axis_of(source, x.ndim)))
    return transpose(x, order)


@operator
def expand(x: Tensor, shape: Shape) -> Tensor:
    """`x` broadcast together with a shape."""
    shape = broadcast([x.shape, shape])
    return x if _same(shape, x.shape) else te.compute(shape, lambda *at: x[spread(x.shape, at)], "expand")


@operator
def tile(x: Tensor, repeats: Shape) -> Tensor:
    """Copies of `x` side by side along each axis."""
    require(len(repeats) == x.ndim, "tile.1", f"{x} needs {x.ndim} repeats, not {len(repeats)}")
    pairs = [extent for pair in zip(repeats, x.shape, strict=True) for extent in pair]
    copies = te.compute(pairs, lambda *at: x[at[1::2]], "tile")
    return reshape(copies, [product(pair) for pair in zip(repeats, x.shape, strict=True)])


@operator
def upsample(x: Tensor, axis: int, times: int) -> Tensor:
    """Each slice along an axis, several `times` in a row."""
    require(type(times) is int and times > 0, "upsample.1", f"a slice cannot be there {times} times")
    axis = axis_of(axis, x.ndim)
    shape = put(x.shape, axis, x.shape[axis] * times)
    return te.compute(shape, lambda *at: x[put(at, axis, at[axis] // times)], "upsample")


@operator
def take_range(x: Tensor, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
    """`count` slices along an axis, from `start` and `step` apart."""
    axis = axis_of(axis, x.ndim)
    first, last = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
    bounds = count >= 0, first >= 0, last < x.shape[axis]
    # Only if they may not hold does it ask about the count, which may be 0 at some sizes and not at others.
    inside = all(map(surely, bounds)) or count == 0 or all(bounds)
    require(inside, "take_range.1", f"{count} slices from {start} do not lie within axis {axis} of {x}")
    if step == 1 and surely(count == x.shape[axis]):
        return x
    return te.compute(put(x.shape, axis, count), lambda *at: x[put(at, axis, at[axis] * step + start)], "slice")


def split(x: Tensor, axis: int, counts: Sequence[Dim]) -> list[Tensor]:
    """Consecutive ranges of an axis, with these numbers of slices."""
    whole = isinstance(counts, list | tuple) and all(isinstance(n, int | np.integer | Scalar) for n in counts)
    if not isinstance(x, Tensor) or not isinstance(axis, int | np.integer) or not whole:
        raise InvalidProgram("split takes a tensor, an axis, and a list of how many slices each part has")
    require(sum(counts) == x.shape[axis_of(axis, x.ndim)], "split.1", f"{counts} do not add up to axis {axis} of {x}")
    return [take_range(x, axis, end - n, n) for n, end in zip(counts, accumulate(counts), strict=True)]


@operator
def flip(x: Tensor, axes: Axes = None) -> Tensor:
    """The elements in reverse order along some axes."""
    ends = {axis: x.shape[axis] - 1 for axis in axes_of(axes, x.ndim)}
    return te.compute(x.shape, lambda *at: x[[ends[n] - i if n in ends else i for n, i in enumerate(at)]], "flip")


@operator
def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Tensors joined along an axis."""
    require(parts, "concat.1", "there is nothing to join")
    first, axis = parts[0], axis_of(axis, parts[0].ndim)
    alike = all(p.ndim == first.ndim and p.dtype is first.dtype for p in parts)
    alike = alike and all(put(part.shape, axis) == put(first.shape, axis) for part in parts)
    require(alike, "concat.2", f"{list(parts)} differ in more than axis {axis}")
    parts = [part for part in parts if not surely(part.shape[axis] == 0)] or [first]
    if len(parts) > _MOST_OPEN_PARTS < len({str(p.shape[axis]) for p in parts if isinstance(p.shape[axis], Scalar)}):
        # Each part starts at the sum of the lengths before it, so n parts have n^2 terms, and a tree n log n.
        each = max(_MOST_OPEN_PARTS, -(-len(parts) // _MOST_OPEN_PARTS))
        parts = [concat(parts[at : at + each], axis) for at in range(0, len(parts), each)]

    def element(at: Sequence[Scalar], start: Dim, some: Sequence[Tensor]) -> Scalar:
        """A binary search for the part, so that the expression nests only as deep as the logarithm of their number."""
        if len(some) == 1:
            return some[0][put(at, axis, at[axis] - start)]
        left, right = some[: len(some) // 2], some[len(some) // 2 :]
        middle = start + sum(part.shape[axis] for part in left)
        return te.if_then_else(at[axis] < middle, element(at, start, left), element(at, middle, right))

    shape = put(first.shape, axis, sum(part.shape[axis] for part in parts))
    return parts[0] if len(parts) == 1 else te.compute(shape, lambda *at: element(at, 0, parts), "concat")


def repeated(index: Scalar, n: Dim, mode: str, reach: Dim | None = None) -> Scalar:
    """Which element NumPy's "wrap", "reflect", "symmetric" or "edge" padding has at an index that may be outside.

    If it is outside by no more than a short `reach`, a few folds take the place of a division, which no vector has.
    """
    fold = max(-greatest_of(-n) - (mode == "reflect"), 1)
    if reach is not None and mode in ("wrap", "reflect") and (folds := -(-greatest_of(reach) // fold)) <= _MOST_FOLDS:
        for _ in range(folds):
            if mode == "wrap":
                index = index + te.select(index < 0, n, te.select(index >= n, -n, te.const(0, INDEX)))
            else:
                index = n - 1 - abs(n - 1 - abs(index))
        return clamped(index, n)
    if mode == "wrap":
        return index % n
    if mode == "reflect":  # a triangle wave of period 2n - 2. For n = 3 it is 0 1 2 1 0 1 2
        index = n - 1 - abs(index % largest(2 * n - 2, 1) - (n - 1))
    elif mode == "symmetric":  # 0 1 2 2 1 0 0 1
        index = te.min(index % (2 * n), (-1 - index) % (2 * n))
    return clamped(index, n)  # which also lets the bounds of the others be proved


@operator
def pad(x: Tensor, widths: Sequence[Sequence[Dim]], mode: str = "constant", value: Tensor | float = 0) -> Tensor:
    """Elements added before and after each axis: a `value`, or by "edge", "reflect" or "wrap". Negative widths crop."""
    require(len(widths) == x.ndim, "pad.1", f"{x} needs {x.ndim} pairs of widths, not {len(widths)}")
    require(mode in ("constant", "edge", "reflect", "wrap"), "pad.2", f"there is no mode {mode!r}")
    shape = [as_dim(n + before + after) for n, (before, after) in zip(x.shape, widths, strict=True)]
    fill = (value[(0,) * value.ndim] if isinstance(value, Tensor) else te.const(value, x.dtype)).astype(x.dtype)
    require(all(n >= 0 for n in shape), "pad.4", f"the widths {widths} crop more than there is of {x}")
    for axis, (before, after) in enumerate(widths):
        n = x.shape[axis]
        kept = largest(n + smallest(before, 0) + smallest(after, 0), 0)  # one end may crop what the other adds
        x = take_range(x, axis, smallest(largest(-before, 0), n), kept)
    added = [(largest(before, 0), largest(after, 0)) for before, after in widths]
    grown = {axis: pair for axis, pair in enumerate(added) if not surely(sum(pair) == 0)}
    require(mode == "constant" or all(x.shape[axis] > 0 for axis in grown), "pad.3", f"{x} has nothing to repeat")

    def element(*at: Scalar) -> Scalar:
        place, inside = list(at), []
        for axis, (before, after) in grown.items():
            i, n = at[axis] - before, x.shape[axis]
            ends = (before, at[axis] >= before), (after, at[axis] < n + before)
            inside += [test for width, test in ends if not surely(width == 0)]
            place[axis] = i if mode == "constant" else repeated(i, n, mode, largest(before, after))
        if mode == "constant":
            return te.if_then_else(te.all(*inside), x[place], fill)
        if x.ndim - 1 not in grown:
            return x[place]
        i = at[-1] - grown[x.ndim - 1][0]  # the interior of a row is a plain copy, and only its border a gather
        return te.if_then_else((i >= 0) & (i < x.shape[-1]), x[(*place[:-1], i)], x[place])

    return te.compute(shape, element, "pad") if grown else x


@operator
def triangle(x: Tensor, k: Dim = 0, upper: bool = True) -> Tensor:
    """Zero below diagonal `k` of the last two axes, or above it."""
    require(x.ndim >= 2, "triangle.1", f"{x} is not a matrix")
    side, k = 1 if upper else -1, max(min(k, 2**62), -(2**62)) if type(k) is int else k  # or the index could wrap
    return te.compute(x.shape, lambda *at: te.select((at[-1] - at[-2] - k) * side >= 0, x[at], 0), "triangle")


def wrapped(index: Scalar, extent: Dim) -> Scalar:
    """An index from a tensor, where a negative one counts from the end. One out of range traps when it is used."""
    require(index.dtype.is_int, "index.1", f"indices must be integers, not {index.dtype}")
    index = index.astype(INDEX)
    return te.select(index < 0, index + extent, index)


@operator
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The slices along an axis that `indices` names."""
    axis = axis_of(axis, x.ndim)
    end = axis + indices.ndim

    def element(*at: Scalar) -> Scalar:
        return x[(*at[:axis], wrapped(indices[spread(indices.shape, at[axis:end])], x.shape[axis]), *at[end:])]

    return te.compute(put(x.shape, axis, *indices.shape), element, "gather")


@operator
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """For each element of `indices`, the element of `x` at its place, but at that index along an axis."""
    require(x.ndim == indices.ndim, "gather_elements.1", f"{x} and {indices} differ in rank")
    axis = axis_of(axis, x.ndim)
    return te.compute(indices.shape, lambda *at: x[put(at, axis, wrapped(indices[at], x.shape[axis]))], "gather")


@operator
def gather_nd(x: Tensor, indices: Tensor, batch: int = 0) -> Tensor:
    """The slices that the rows of `indices` name, after `batch` axes that both share."""
    fits = 0 <= batch < indices.ndim and indices.shape[-1] + batch <= x.ndim
    require(fits, "gather_nd.1", f"the rows of {indices} are not indices of {x}")
    depth, rows = int(indices.shape[-1]), indices.ndim - 1

    def element(*at: Scalar) -> Scalar:
        picked = [wrapped(indices[(*at[:rows], part)], x.shape[batch + part]) for part in range(depth)]
        return x[(*spread(x.shape[:batch], at[:batch]), *picked, *at[rows:])]

    return te.compute((*indices.shape[:-1], *x.shape[batch + depth :]), element, "gather")
