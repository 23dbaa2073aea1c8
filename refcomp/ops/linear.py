"""Matrix products and attention; and the convolutions and pools, which take their channels last."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from refcomp.ops import te
from refcomp.ops.base import (
    Shape,
    broadcast,
    clamped,
    flat_index,
    floats,
    in_lanes,
    is_one,
    operator,
    put,
    reduce_axes,
    require,
    spread,
    wide,
)
from refcomp.ops.elementwise import absolute, equal, power, where
from refcomp.ops.movement import arange, expand_dims, full, moveaxis, pad, reshape, squeeze, transpose
from refcomp.ops.reductions import p_norm, reduce_max, softmax
from refcomp.spec.dtypes import F32, HALVES, I8, I32, U8, DType, DTypeLike
from refcomp.spec.scalar import Dim, Reduction, Scalar, as_dim, ceil_div, largest, product, smallest, surely
from refcomp.spec.tensor import Tensor, constant

Steps = Sequence[int] | None
Pads = Sequence[Sequence[Dim]] | None
_Label = str | int
SMALL_WINDOW = 256
"""A pool adds up to so many elements as one chain, and more an axis at a time."""
EXACT_CHANNELS = 2**31 // (4 * 9 * 255 * 128)
"""Winograd's algorithm on bytes computes four times each sum, which fits in int32 with so many channels."""


def _factors(name: str, x: Tensor, y: Tensor, dtype: DTypeLike | None) -> Callable[[Scalar], Scalar]:
    """Checks the operands of a product, and says how each element reaches the dtype that accumulates."""
    numbers = x.dtype.is_int or x.dtype.is_float
    require(numbers and (dtype or x.dtype is y.dtype), "dtype.4", f"{name} cannot multiply {x.dtype} by {y.dtype}")
    return lambda value: wide(value.astype(dtype or x.dtype))


@operator
def matmul(x: Tensor, y: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """The matrix product, as NumPy's, in the operands' dtype or in a wider `dtype`."""
    require(x.ndim and y.ndim, "matmul.1", "a scalar is not a matrix")
    if x.ndim == 1:
        return squeeze(matmul(expand_dims(x, 0), y, dtype), -min(y.ndim, 2))
    if y.ndim == 1:
        return squeeze(matmul(x, expand_dims(y, 1), dtype), -1)
    require(x.shape[-1] == y.shape[-2], "matmul.2", f"the inner extents of {x} and {y} differ")
    widen, k = _factors("matmul", x, y, dtype), te.reduce_axis((0, x.shape[-1]), "k")

    def element(*at: Scalar) -> Reduction:
        left, right = (spread(operand.shape[:-2], at[:-2]) for operand in (x, y))
        return te.dot(widen(x[(*left, at[-2], k)]), widen(y[(*right, k, at[-1])]), k)

    shape = (*broadcast([x.shape[:-2], y.shape[:-2]]), x.shape[-2], y.shape[-1])
    return te.compute(shape, element, "matmul").astype(dtype or x.dtype)


def _subscripts(equation: str, operands: Sequence[Tensor]) -> tuple[list[list[_Label]], list[_Label]]:
    """The labels of each operand's axes and of the result's. The axes of an ellipsis are numbered from its end."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(operands), "einsum.1", f"{equation!r} does not have {len(operands)} operands")

    def labels(term: str, hidden: int) -> list[_Label]:
        before, dots, after = term.partition("...")
        return [*before, *range(-hidden if dots else 0, 0), *after]

    inputs = [labels(term, x.ndim - len(term) + 3) for term, x in zip(terms, operands, strict=True)]
    every = [label for term in inputs for label in term]
    once = "".join(sorted(label for label in every if isinstance(label, str) and every.count(label) == 1))
    output = labels(right if arrow else f"...{once}", -min([0, *(n for n in every if isinstance(n, int))]))
    fits = [len(term) for term in inputs] == [x.ndim for x in operands] and "." not in every
    fits = fits and set(output) <= set(every) and len(set(output)) == len(output)
    require(fits, "einsum.2", f"{equation!r} does not fit {list(operands)}")
    return inputs, output


@operator
def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """A sum of products in Einstein's notation, as NumPy's. Operands are multiplied from the left."""
    terms, output = _subscripts(equation, operands)

    def contract(pairs: Sequence[tuple[list[_Label], Tensor]], kept: list[_Label]) -> Tensor:
        sizes: dict[_Label, Dim] = {}
        for label, extent in (pair for term, x in pairs for pair in zip(term, x.shape, strict=True)):
            (sizes[label],) = broadcast([(sizes.get(label, 1),), (extent,)])
        summed = [label for label in sizes if label not in kept]
        inner = reduce_axes(sizes[label] for label in summed)
        widen = _factors("einsum", pairs[0][1], pairs[-1][1], None)

        def element(*at: Scalar) -> Scalar | Reduction:
            place = dict(zip([*kept, *summed], [*at, *inner], strict=True))
            values = [widen(x[spread(x.shape, [place[label] for label in term])]) for term, x in pairs]
            if not inner:
                return values[0] * values[1] if values[1:] else values[0]
            return te.dot(values[0], values[1], inner) if values[1:] else te.sum(values[0], inner)

        y = te.compute([sizes[label] for label in kept], element, "einsum")
        return (y if pairs[1:] else in_lanes(y)).astype(operands[0].dtype)

    pending = list(zip(terms, operands, strict=True))
    while len(pending) > 2:  # a label is summed as soon as no later operand has it
        needed = {*output, *(label for term, _ in pending[2:] for label in term)}
        kept = [label for label in dict.fromkeys(pending[0][0] + pending[1][0]) if label in needed]
        pending[:2] = [(kept, contract(pending[:2], kept))]
    return contract(pending, output)


def attention_scale(query: Tensor, scale: Tensor | float | None) -> Tensor:
    """The `scale` of `attention`, as a tensor."""
    return scale if isinstance(scale, Tensor) else constant(query.shape[-1] ** -0.5 if scale is None else scale, F32)


@operator
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: Tensor | float | None = None,
    mask: Tensor | None = None,
    reach: Dim | None = None,
    guard: str = "",
    packed: Sequence[bool] = (False,) * 4,
    tile: Sequence[int] = (128, 128, 64),
    processors: int = 0,
) -> Tensor:
    """`softmax(scale * query @ key.T + mask) @ value` in f16 or bf16. A key that is masked with -inf has no say.

    The default `scale` is one over the root of the head size. With `reach`, query `i` sees the keys up to `i + reach`,
    so 0 is causal. A row whose keys are all masked is NaN; the `guard` "masked" makes that 0, and "nan" any row whose
    softmax is NaN. Operands and result are (batch..., token, feature), or (..., token, head, feature) where `packed`.
    A build [expands](../guides/graphs.md#expansions) it to FlashAttention, in a `tile` of queries, keys and features.
    A fourth number there is the most queries that one matrix product takes.
    If its blocks of queries are too few for so many `processors`, they share out the keys.
    """
    operands, rank = (query, key, value), query.ndim
    fits = query.dtype in HALVES and rank >= 2 + any(packed)
    fits = fits and all(x.dtype is query.dtype and x.ndim == rank and type(x.shape[-1]) is int for x in operands)
    require(fits, "attention.1", f"{operands} need one rank, a constant last extent, and all float16 or all bfloat16")
    q, k, v = (moveaxis(x, -3, -2) if own else x for x, own in zip(operands, packed, strict=False))
    agree = q.shape[-1] == k.shape[-1] > 0 and v.shape[-1] > 0 and k.shape[-2] == v.shape[-2]
    require(agree, "attention.2", f"{key} needs the features of {query} and the tokens of {value}")
    whole, scale = (*broadcast([x.shape[:-2] for x in (q, k, v)]), q.shape[-2], k.shape[-2]), attention_scale(q, scale)
    fits = mask is None or (mask.dtype.is_float and mask.ndim <= rank and broadcast([whole, mask.shape]) == whole)
    fits = fits and scale.dtype is F32 and not scale.ndim
    require(fits, "attention.3", f"it needs a float32 scalar for a scale, and a float mask that broadcasts to {whole}")
    guards, tiled = (
        ("", "masked", "nan"),
        [type(n) is int and n > 0 and n % 8 == 0 for n in tile] in ([True] * 3, [True] * 4),
    )
    fits = (reach is None or surely(reach >= 0)) and guard in guards and tiled and type(processors) is int
    require(fits, "attention.4", f"it needs no negative reach, a guard of {guards}, and a tile in multiples of 8")

    scores = matmul(q, moveaxis(k, -2, -1), F32) * scale
    if mask is not None:
        scores = where(equal(mask.astype(F32), -math.inf), -math.inf, scores + mask.astype(F32))
    if reach is not None:
        scores = where(arange(whole[-1]) > expand_dims(arange(whole[-2], reach), 1), -math.inf, scores)
    y = matmul(softmax(scores), v, F32)
    if guard:
        peak = reduce_max(scores, -1, True)
        y = where(equal(peak, -math.inf) if guard == "masked" else ~(absolute(peak) < math.inf), 0, y)
    return (moveaxis(y, -3, -2) if packed[3] else y).astype(query.dtype)


def _steps(
    kernel: Shape, rank: int, strides: Steps, pads: Pads, dilations: Steps
) -> tuple[Sequence[int], Sequence[Shape], Sequence[int]]:
    """The strides, pads and dilations of a window, checked and with their defaults."""
    strides, pads, dilations = strides or (1,) * rank, pads or [(0, 0)] * rank, dilations or (1,) * rank
    fits = len(kernel) == len(strides) == len(dilations) == len(pads) == rank
    require(fits, "window.1", f"the kernel, strides, pads and dilations must each have {rank} spatial axes")
    positive = all(n > 0 for n in (*kernel, *strides, *dilations))
    require(positive, "window.2", "kernel extents, strides and dilations must be positive")
    return strides, pads, dilations


def same_pads(space: Shape, kernel: Shape, strides: Sequence[int], dilations: Sequence[int]) -> list[tuple[Dim, Dim]]:
    """The least padding with which a window starts at every stride of each axis. An odd element goes last."""
    axes = zip(space, kernel, strides, dilations, strict=True)
    # The end of the last window, less `n`. Written so, `n` cancels out of the padded extent.
    ends = [(n - 1) // max(stride, 1) * stride + (size - 1) * dilation + 1 - n for n, size, stride, dilation in axes]
    totals = [largest(end, 0) for end in ends]
    return [(as_dim(total // 2), as_dim(total - total // 2)) for total in totals]


class SlidingWindow:
    """A kernel that slides over the axes between the batch and the channels."""

    def __init__(self, x: Tensor, kernel: Shape, strides: Steps, pads: Pads, dilations: Steps, ceil: bool = False):
        self.strides, self.pads, self.dilations = _steps(kernel, x.ndim - 2, strides, pads, dilations)
        self.shape: list[Dim] = []
        self.overhang: list[tuple[Dim, Dim]] = []
        axes = zip(x.shape[1:-1], kernel, self.strides, self.dilations, self.pads, strict=True)
        for n, size, stride, dilation, (before, after) in axes:
            room = n + before + after - (size - 1) * dilation - 1
            count = as_dim((room + (stride - 1 if ceil else 0)) // stride + 1)
            require(count >= 0, "window.3", f"the kernel {tuple(kernel)} is larger than the padded {x}")
            if ceil:  # the last window is dropped if it would start in the end padding
                count = largest(count - 1, smallest(count, ceil_div(n + before, stride)))
            self.shape.append(count)
            self.overhang.append((0, largest((count - 1) * stride - room, 0) if ceil else 0))
        self.kernel = kernel

    def padded(self, x: Tensor, value: float = 0, overhang: float | None = None) -> Tensor:
        """`x` with `value` in the padding, and `overhang` where the last window reaches past that."""
        x = pad(x, [(0, 0), *self.pads, (0, 0)], value=value)
        return pad(x, [(0, 0), *self.overhang, (0, 0)], value=value if overhang is None else overhang)

    def place(self, at: Sequence[Scalar], offsets: Sequence[Scalar]) -> list[Scalar]:
        """Where an offset within the window of the output `at` lies in the padded input."""
        return [i * s + r * d for i, s, r, d in zip(at[1:-1], self.strides, offsets, self.dilations, strict=True)]

    def fold(self, name: str, combine: Callable[..., Reduction], x: Tensor) -> Tensor:
        """Combine each window of a padded tensor."""
        offsets = reduce_axes(self.kernel, "r")
        shape = (x.shape[0], *self.shape, x.shape[-1])
        return te.compute(shape, lambda *at: combine(x[(at[0], *self.place(at, offsets), at[-1])], offsets), name)

    def total(self, name: str, x: Tensor) -> Tensor:
        """The sum of each window of a padded tensor."""
        if surely(product(self.kernel) <= SMALL_WINDOW):
            return self.fold(name, te.sum, x)

        def along(y: Tensor, axis: int) -> Tensor:
            offset = te.reduce_axis((0, self.kernel[axis - 1]), "r")

            def element(*at: Scalar) -> Reduction:
                return te.sum(y[put(at, axis, self.place(at, [offset] * len(self.kernel))[axis - 1])], offset)

            return in_lanes(te.compute(put(y.shape, axis, self.shape[axis - 1]), element, name))

        return reduce(along, range(1, x.ndim - 1), x)

    def count(self, x: Tensor, dtype: DType, with_padding: bool) -> Tensor | Dim:
        """How many elements of `x`, or of it and its padding, each window holds."""
        ones = full((1, *x.shape[1:-1], 1), 1, dtype)
        counted = self.padded(ones, int(with_padding), 0)
        return product(self.kernel) if counted is ones else self.total("count", counted)


def _channel(output: Scalar, each: Dim, depth: Dim, within: Scalar) -> Scalar:
    """An input channel of an output's group, where a group has `each` outputs and `depth` inputs."""
    return (output if is_one(each) else output // each) * depth + within


@operator
def conv(
    x: Tensor,
    weight: Tensor,
    strides: Steps = None,
    pads: Pads = None,
    dilations: Steps = None,
    groups: int = 1,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Cross-correlation of `x` (batch, *space, channels) with `weight` (*kernel, channels / groups, outputs)."""
    window = SlidingWindow(x, weight.shape[:-2], strides, pads, dilations)
    fits = weight.ndim == x.ndim and groups > 0 and x.shape[-1] == weight.shape[-2] * groups
    fits = fits and weight.shape[-1] % groups == 0
    require(fits, "conv.1", f"the channels of {x} and {weight} are not in {groups} groups")
    *kernel, depth, outputs = weight.shape
    widen, padded = _factors("conv", x, weight, dtype), window.padded(x)
    offsets, c = reduce_axes(kernel, "r"), te.reduce_axis((0, depth), "c")

    def element(*at: Scalar) -> Reduction:
        channel = c if groups == 1 else _channel(at[-1], outputs // groups, depth, c)
        value = padded[(at[0], *window.place(at, offsets), channel)]
        return te.dot(widen(value), widen(weight[(*offsets, c, at[-1])]), [*offsets, c])

    return te.compute((x.shape[0], *window.shape, outputs), element, "conv").astype(dtype or x.dtype)


def has_pixels(given: Shape, result: Shape) -> bool:
    """Whether an image is never empty, and the result of a window over it not always."""
    return all(surely(n > 0) for n in given) and not any(surely(n == 0) for n in result)


@operator
def winograd_conv(x: Tensor, weight: Tensor, pads: Pads = None, tile: int = 4, limit: float = 0) -> Tensor:
    """`conv` of a float32 image with a 3x3 `weight`; or of bytes, in int32, which a `tile` of 2 gives exactly.

    A build [expands](../guides/graphs.md#expansions) it to F(`tile` x `tile`, 3 x 3), for a `tile` of 2 or 4.
    That adds pixels, which may overflow or cancel infinities. So with a `limit`, a window that holds a larger value
    takes the direct sum.
    """
    fits = x.ndim == 4 and weight.shape[:-1] == (3, 3, x.shape[-1])
    exact = weight.dtype is I8 and x.dtype in (I8, U8) and (tile, limit) == (2, 0)
    fits = fits and (surely(x.shape[-1] <= EXACT_CHANNELS) if exact else x.dtype is weight.dtype is F32)
    fits = fits and type(tile) is int and tile in (2, 4) and isinstance(limit, int | float)
    require(fits, "winograd_conv.1", f"no tile of {tile} takes the 3x3 weights {weight} over {x}")
    y = conv(x, weight, pads=pads, dtype=I32 if exact else None)
    require(has_pixels(x.shape[1:3], y.shape[1:3]), "winograd_conv.2", f"{x} or its result has no pixels")
    return y


@operator
def overlap_add(
    patches: Tensor, space: Shape, strides: Steps = None, pads: Pads = None, dilations: Steps = None
) -> Tensor:
    """The image (batch, *space, channels) that sums `patches` (batch, *places, *kernel, channels) at their windows."""
    rank, y = len(space), wide(patches)
    fits = y.ndim == 2 * rank + 2 and (y.dtype.is_int or y.dtype.is_float)
    require(fits, "overlap_add.1", f"{patches} is not numbers with {rank} axes of places and of a kernel")
    places, kernel = y.shape[1 : rank + 1], y.shape[rank + 1 : -1]
    strides, pads, dilations = _steps(kernel, rank, strides, pads, dilations)
    # Each pixel gathers from the windows that cover it. Without dilation, those are at every `stride`th offset.
    leaps = [stride if dilation == 1 else 1 for stride, dilation in zip(strides, dilations, strict=True)]
    taps = reduce_axes(map(ceil_div, kernel, leaps), "r")

    def window(axis: int, pixel: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """Along one axis: the place of a tap's window, the pixel's offset in that, and whether there is such a one."""
        stride, n, size, i = strides[axis], places[axis], kernel[axis], pixel + pads[axis][0]
        if dilations[axis] == 1:
            place, offset = i // stride - taps[axis], i % stride + taps[axis] * stride
            hits = offset < size
        else:
            start, offset = i - taps[axis] * dilations[axis], taps[axis] + 0
            place, hits = start // stride, start % stride == 0
        return clamped(place, n), te.min(offset, size - 1), hits & (place >= 0) & (place < n)

    def element(*at: Scalar) -> Reduction:
        found = [window(axis, pixel) for axis, pixel in enumerate(at[1:-1])]
        value = y[(at[0], *(place for place, _, _ in found), *(offset for _, offset, _ in found), at[-1])]
        return te.sum(value, taps, te.all(*(hits for _, _, hits in found)))

    return te.compute((y.shape[0], *space, y.shape[-1]), element, "overlap_add").astype(patches.dtype)


def transposed_filters(weight: Tensor, groups: int) -> Tensor:
    """The weights of `conv_transpose` with the axes of `conv`'s: (*kernel, channels / groups, outputs)."""
    *kernel, each, channels = weight.shape
    depth, rank = channels // groups, len(kernel)
    grouped = transpose(reshape(weight, (*kernel, each, groups, depth)), (*range(rank), rank + 2, rank + 1, rank))
    return reshape(grouped, (*kernel, depth, groups * each))


@operator
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    strides: Steps = None,
    pads: Pads = None,
    dilations: Steps = None,
    groups: int = 1,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The transpose of `conv` with this `weight`, which is (*kernel, outputs / groups, channels). Pads crop."""
    strides, pads, dilations = _steps(weight.shape[:-2], x.ndim - 2, strides, pads, dilations)
    *kernel, each, channels = weight.shape
    fits = groups > 0 and x.shape[-1] == channels and channels % groups == 0 and x.dtype is weight.dtype
    require(fits, "conv_transpose.1", f"{x} and {weight} do not have one dtype and {groups} groups of channels")
    # col2im: a 1x1 convolution turns each pixel into a patch, and the patches are added where they overlap.
    filters, total = transposed_filters(weight, groups), wide(x.astype(dtype or x.dtype)).dtype
    if groups == 1:
        matrix = reshape(moveaxis(filters, -2, 0), (*[1] * len(kernel), channels, product(kernel) * each))
        patches = reshape(conv(x, matrix, dtype=total), (*x.shape[:-1], *kernel, each))
    else:  # as a convolution, its outputs would lie group by group, and the patches would need a transpose
        widen, c, cut = _factors("conv", x, weight, total), te.reduce_axis((0, filters.shape[-2]), "c"), x.ndim - 1

        def element(*at: Scalar) -> Reduction:
            value = x[(*at[:cut], _channel(at[-1], each, filters.shape[-2], c))]
            return te.dot(widen(value), widen(filters[(*at[cut:-1], c, at[-1])]), c)

        patches = te.compute((*x.shape[:-1], *kernel, groups * each), element, "patches")
    axes = zip(x.shape[1:-1], kernel, strides, dilations, pads, strict=True)
    space = [(n - 1) * stride + (width - 1) * dilation + 1 - sum(ends) for n, width, stride, dilation, ends in axes]
    return overlap_add(patches, space, strides, pads, dilations).astype(dtype or x.dtype)


@operator
def max_pool(
    x: Tensor, kernel: Shape, strides: Steps = None, pads: Pads = None, dilations: Steps = None, ceil: bool = False
) -> Tensor:
    """The maximum of each window. With `ceil`, the last one may reach past the padding."""
    window = SlidingWindow(x, kernel, strides, pads, dilations, ceil)
    if sum(not is_one(n) for n in kernel) > 1 and surely(product(kernel) > 3 * product(window.strides) + sum(kernel)):
        # The windows overlap a lot, so it pays to take the maximum along one axis at a time.
        for axis, size in enumerate(kernel):
            own = (size, window.strides[axis], window.pads[axis], window.dilations[axis])
            steps = (put([other] * len(kernel), axis, part) for part, other in zip(own, (1, 1, (0, 0), 1), strict=True))
            x = max_pool(x, *steps, ceil)
        return x
    return window.fold("max_pool", te.max, window.padded(x, x.dtype.lowest))


@operator
def max_pool_indices(
    x: Tensor, kernel: Shape, strides: Steps = None, pads: Pads = None, dilations: Steps = None, ceil: bool = False
) -> Tensor:
    """Where each window's first maximum is, as a row-major position among the spatial axes."""
    window, offsets = SlidingWindow(x, kernel, strides, pads, dilations, ceil), reduce_axes(kernel, "r")
    best, space = max_pool(x, kernel, strides, pads, dilations, ceil), x.shape[1:-1]

    def element(*at: Scalar) -> Reduction:
        place = [i - before for i, (before, _) in zip(window.place(at, offsets), window.pads, strict=True)]
        value = x[(at[0], *place, at[-1])]
        inside = te.all(*((i >= 0) & (i < n) for i, n in zip(place, space, strict=True)))
        found = te.if_then_else(inside, (value == best[at]) | te.isnan(value), False)
        return te.min(flat_index(place, space), offsets, where=found)

    return te.compute(best.shape, element, "max_pool_indices")


@operator
def average_pool(
    x: Tensor,
    kernel: Shape,
    strides: Steps = None,
    pads: Pads = None,
    dilations: Steps = None,
    ceil: bool = False,
    count_padding: bool = False,
) -> Tensor:
    """The mean of each window, over the elements of `x` in it, or over those and the padding."""
    window, y = SlidingWindow(x, kernel, strides, pads, dilations, ceil), floats(x, "average_pool")
    axes = zip(window.dilations, window.overhang, strict=True)
    disputed = count_padding and any(dilation > 1 and more > 0 for dilation, (_, more) in axes)
    reason = "onnx and onnxruntime disagree on the count of a dilated window that reaches past counted padding"
    require(not disputed, "average_pool.1", f"{reason}, so that is not supported")
    count = window.count(y, y.dtype, count_padding)
    return (window.total("sum_pool", window.padded(y)) / count).astype(x.dtype)


@operator
def norm_pool(
    x: Tensor,
    kernel: Shape,
    strides: Steps = None,
    pads: Pads = None,
    dilations: Steps = None,
    ceil: bool = False,
    p: float = 2,
) -> Tensor:
    """The `p`-norm of each window."""
    window = SlidingWindow(x, kernel, strides, pads, dilations, ceil)
    return p_norm(x, p, lambda powers: window.total("sum_pool", window.padded(powers)))


@operator
def local_response_norm(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    """`x / (bias + alpha * m) ^ beta`, where `m` is the mean square of the `size` nearest channels."""
    y = floats(x, "local_response_norm")
    rows = reshape(y * y, (product(x.shape[:-1]), x.shape[-1], 1))  # the channels as an axis to pool along
    mean = average_pool(rows, (size,), pads=[((size - 1) // 2, size // 2)], count_padding=True)
    return (y / power(reshape(mean, x.shape) * alpha + bias, beta)).astype(x.dtype)
