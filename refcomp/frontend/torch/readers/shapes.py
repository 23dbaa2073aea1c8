"""Readers of the operators that make and rearrange elements. A graph has values only, so a view is like its copy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from refcomp import ops
from refcomp.frontend.torch.call import Call, Ints, Operand, Reader, Readers, along, counting, flat, typed, viewed
from refcomp.ops.base import Shape, axes_of, axis_of, is_one, put
from refcomp.spec.dtypes import F64, INDEX
from refcomp.spec.limits import MAX_BYTES
from refcomp.spec.scalar import Dim, as_dim, largest, smallest, surely
from refcomp.spec.tensor import Tensor

reads = Readers()


@reads("alias alias_copy clone detach detach_copy lift_fresh lift_fresh_copy prims.device_put _lazy_clone")
def same(call: Call, x: Tensor, *_: object) -> Tensor:
    return x


@reads("full")
def full(call: Call, _: Shape, value: Operand) -> Tensor:
    return ops.expand(typed(value, call.dtype), call.shape)


def _filled(value: float) -> Reader:
    return lambda call, *_: full(call, (), value)


reads("zeros zeros_like new_zeros zero")(_filled(0))
reads("empty.memory_format empty_like new_empty empty_strided new_empty_strided empty_permuted")(_filled(0))
reads("ones ones_like new_ones")(_filled(1))
reads("full_like new_full fill.Scalar fill.Tensor scalar_tensor")(lambda call, *given: full(call, (), given[-1]))
reads("copy")(lambda call, _, source, *rest: full(call, (), source))


@reads("arange arange.start arange.start_step")
def arange(call: Call, *limits: Operand) -> Tensor:
    start, step = limits[0] if limits[1:] else 0, limits[2] if limits[2:] else 1
    if isinstance(start, Tensor) or isinstance(step, Tensor):
        exact = F64 if call.dtype.is_float else INDEX
        return ops.arange(call.shape[0], dtype=exact) * typed(step, exact) + typed(start, exact)
    whole = (int(x) if isinstance(x, float) and not call.dtype.is_float else x for x in (start, step))
    return ops.arange(call.shape[0], *whole, call.dtype)


@reads("prims.iota")
def iota(call: Call, length: Dim, *, start: Dim, step: Dim) -> Tensor:
    return ops.arange(length, start, step, call.dtype)


@reads("view view_copy _unsafe_view _reshape_alias _reshape_alias_copy _reshape_copy")
def view(call: Call, x: Tensor, shape: Shape, *_: object) -> Tensor:
    return viewed(x, shape)


@reads("unsqueeze unsqueeze_copy")
def unsqueeze(call: Call, x: Tensor, dim: int) -> Tensor:
    axis = axis_of(dim, x.ndim + 1)
    return viewed(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@reads("squeeze squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim squeeze_copy.dims")
def squeeze(call: Call, x: Tensor, *_: object) -> Tensor:
    return viewed(x, call.shape)


@reads("permute permute_copy")
def permute(call: Call, x: Tensor, dims: Ints) -> Tensor:
    return ops.transpose(x, dims)


@reads("t t_copy transpose.int transpose_copy.int")
def transpose(call: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return ops.transpose(x, order)


@reads("expand expand_copy")
def expand(call: Call, x: Tensor, _: Shape, *, implicit: bool) -> Tensor:
    return ops.expand(x, call.shape)


@reads("prims.broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Tensor, shape: Shape, dims: Ints) -> Tensor:
    return ops.expand(ops.expand_dims(x, [axis for axis in range(len(shape)) if axis not in dims]), shape)


@reads("repeat")
def repeat(call: Call, x: Tensor, repeats: Shape) -> Tensor:
    y = viewed(x, (1,) * (len(repeats) - x.ndim) + x.shape)
    spreads = all(is_one(n) or is_one(times) for n, times in zip(y.shape, repeats, strict=True))
    return ops.expand(y, call.shape) if spreads else ops.tile(y, repeats)


@reads("flip")
def flip(call: Call, x: Tensor, dims: Ints) -> Tensor:
    return ops.flip(x, dims) if x.ndim else x


@reads("roll")
def roll(call: Call, x: Tensor, shifts: Shape, dims: Ints) -> Tensor:
    y = x if dims and x.ndim else flat(x)
    for shift, axis in zip(shifts, dims or [0], strict=True):
        moved = as_dim(shift % y.shape[axis])
        y = ops.concat(ops.split(y, axis, [as_dim(y.shape[axis] - moved), moved])[::-1], axis)
    return viewed(y, x.shape)


def _position(at: Dim, extent: Dim) -> Dim:
    """An end of a slice, which may count from the back or lie outside. Torch writes "no end" as 2^63 - 1."""
    at = max(min(at, MAX_BYTES // 2), -MAX_BYTES // 2) if isinstance(at, int) else at
    return at if at >= 0 else largest(at + extent, 0)


@reads("slice.Tensor slice_copy.Tensor")
def slice_of(call: Call, x: Tensor, dim: int, start: Dim | None, _: Dim | None, step: Dim) -> Tensor:
    return ops.take_range(x, dim, 0 if start is None else _position(start, x.shape[dim]), call.shape[dim], int(step))


@reads("narrow_copy")
def narrow(call: Call, x: Tensor, dim: int, start: Dim, length: Dim) -> Tensor:
    return ops.take_range(x, dim, _position(start, x.shape[dim]), length)


@reads("select.int select_copy.int")
def select(call: Call, x: Tensor, dim: int, index: Dim) -> Tensor:
    return ops.take_range(x, dim, index if index >= 0 else index + x.shape[dim], 1)


@reads("split_with_sizes split_with_sizes_copy unsafe_split_with_sizes")
def split_with_sizes(call: Call, x: Tensor, counts: Shape, dim: int) -> list[Tensor]:
    return ops.split(x, dim, counts)


@reads("split.Tensor split_copy.Tensor unsafe_split.Tensor")
def split(call: Call, x: Tensor, count: Dim, dim: int) -> list[Tensor]:
    whole = len(call.step.results) - 1
    return ops.split(x, dim, [*[count] * whole, as_dim(x.shape[dim] - count * whole)])


@reads("unbind.int unbind_copy.int")
def unbind(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return ops.split(x, dim, [1] * len(call.step.results))


@reads("cat")
def cat(call: Call, parts: Sequence[Tensor], dim: int) -> Tensor:
    kept = [x for x in parts if not (x.ndim == 1 and surely(x.shape[0] == 0))]  # such a one fits any others
    return ops.concat([typed(x, call.dtype) for x in kept], dim)


@reads("stack")
def stack(call: Call, parts: Sequence[Tensor], dim: int) -> Tensor:
    return ops.concat([unsqueeze(call, typed(x, call.dtype), dim) for x in parts], dim)


@reads("slice_scatter")
def slice_scatter(
    call: Call, x: Tensor, source: Tensor, dim: int, start: Dim | None, _: Dim | None, step: Dim
) -> Tensor:
    n, count, new = x.shape[dim], source.shape[dim], typed(source, x.dtype)
    if surely(count == 0):
        return x
    first = 0 if start is None else smallest(_position(start, n), n)
    if step == 1:
        before, after = ops.split(x, dim, [first, count, as_dim(n - first - count)])[::2]
        return ops.concat([before, new, after], dim)
    places = ops.arange(n, -first)
    taken = (places >= 0) & (places < count * step) & ops.equal(places % step, 0)
    spread = ops.gather(new, ops.clip(places // step, 0, count - 1), dim)
    return ops.where(ops.reshape(taken, put([1] * x.ndim, dim % x.ndim, n)), spread, x)


def _widths(x: Tensor, pads: Shape) -> list[tuple[Dim, Dim]]:
    """Torch lists the pads from the last axis back."""
    return [(0, 0)] * (x.ndim - len(pads) // 2) + list(zip(pads[::2], pads[1::2], strict=True))[::-1]


@reads("constant_pad_nd")
def constant_pad(call: Call, x: Tensor, pads: Shape, value: Operand) -> Tensor:
    return ops.pad(x, _widths(x, pads), value=typed(value, x.dtype))


def _padding(mode: str) -> Reader:
    def reader(call: Call, x: Tensor, pads: Shape) -> Tensor:  # one end may repeat what the other crops
        grown = ops.pad(x, _widths(x, [largest(n, 0) for n in pads]), mode)
        return ops.pad(grown, _widths(x, [smallest(n, 0) for n in pads]))

    return reader


reads("reflection_pad1d reflection_pad2d reflection_pad3d")(_padding("reflect"))
reads("replication_pad1d replication_pad2d replication_pad3d")(_padding("edge"))
reads("triu")(lambda call, x, diagonal: ops.triangle(x, diagonal, True))
reads("tril")(lambda call, x, diagonal: ops.triangle(x, diagonal, False))


@reads("diagonal diagonal_copy")
def diagonal(call: Call, x: Tensor, offset: int, *dims: int) -> Tensor:
    first, second = axes_of(dims, x.ndim)
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    rows, columns = x.shape[first], x.shape[second]
    matrices = ops.reshape(ops.transpose(x, [*others, first, second]), [*call.shape[:-1], rows * columns])
    return ops.gather(
        matrices, ops.arange(call.shape[-1], offset if offset > 0 else -offset * columns, columns + 1), -1
    )


@reads("diagonal_scatter")
def diagonal_scatter(call: Call, x: Tensor, source: Tensor, offset: int, *dims: int) -> Tensor:
    if surely(source.shape[-1] == 0):
        return x
    first, second = axes_of(dims, x.ndim)
    order = [*(axis for axis in range(x.ndim) if axis not in (first, second)), first, second]
    rows, columns = counting(x.shape[first], 0, 2), ops.arange(x.shape[second])
    spread = ops.gather(typed(source, x.dtype), ops.minimum(ops.minimum(rows, columns), source.shape[-1] - 1), -1)
    y = ops.where(ops.equal(columns - rows, offset), spread, ops.transpose(x, order))
    return ops.transpose(y, [order.index(axis) for axis in range(x.ndim)])


@reads("unfold unfold_copy")
def unfold(call: Call, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    y, axis = along(x, dim)
    starts = ops.arange((y.shape[axis] - size) // step + 1, 0, step)
    return ops.moveaxis(ops.gather(y, ops.expand_dims(starts, 1) + ops.arange(size), axis), axis + 1, -1)


def _addresses(shape: Shape, strides: Shape, offset: Dim) -> Tensor:
    terms = (counting(n, axis, len(shape)) * step for axis, (n, step) in enumerate(zip(shape, strides, strict=True)))
    return reduce(ops.add, terms, typed(offset, INDEX))


@reads("as_strided as_strided_copy")
def as_strided(call: Call, x: Tensor, shape: Shape, strides: Shape, storage: tuple[Ints, Dim]) -> Tensor:
    order, offset = storage
    return ops.gather(flat(ops.transpose(x, order)), _addresses(shape, strides, offset))


@reads("as_strided_scatter")
def as_strided_scatter(
    call: Call, x: Tensor, source: Tensor, shape: Shape, strides: Shape, storage: tuple[Ints, Dim]
) -> Tensor:
    (order, offset), updates = storage, flat(typed(source, x.dtype))
    stored = ops.transpose(x, order)
    y = ops.scatter_elements(flat(stored), flat(_addresses(shape, strides, offset)), updates)
    return ops.transpose(ops.reshape(y, stored.shape), [order.index(axis) for axis in range(x.ndim)])
