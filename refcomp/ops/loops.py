"""Operators in which each step needs the one before: running totals, scatters and elimination."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from refcomp.ops import te
from refcomp.ops.base import Shape, axis_of, floats, operator, put, require, store_at, wide
from refcomp.ops.movement import full, wrapped
from refcomp.ops.reductions import arg_extreme
from refcomp.spec.dtypes import HALVES
from refcomp.spec.expr import variables
from refcomp.spec.ir import Body, For, If, Let
from refcomp.spec.scalar import Dim, Local, Scalar, as_expr, scalar_op
from refcomp.spec.tensor import Tensor, block_nest, define, in_order

_COMBINATIONS = ("none", "add", "mul", "min", "max", "mean")
_NEUTRAL = {"add": 0, "mul": 1, "logaddexp": -math.inf}


def _each(name: str, shape: Shape, body: Callable[..., Body], kind: str = "spatial") -> Body:
    """`body` at each index of a shape, in row-major order."""
    ranges = [(Local(f"i{axis}"), kind, as_expr(extent)) for axis, extent in enumerate(shape)]
    return block_nest(name, ranges, body(*(Scalar(var) for var, _, _ in ranges)))


def _assign(target: Tensor, source: Tensor, *prefix: Scalar) -> Body:
    return _each("copy", source.shape, lambda *at: store_at(target, (*prefix, *at), source[at]))


def repeat(name: str, count: Dim, states: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
    """The states after `count` calls of `step(counter, *states)`, as one loop.

    `step` returns new tensors: the next states, and then any to record. Those come back too, stacked by step.
    """
    counter, carried = Local("step"), [Tensor(state.shape, state.dtype, name) for state in states]
    results = step(Scalar(counter), *carried)
    changing = dict.fromkeys(carried)
    body: Body = ()
    # Loop-invariant code motion: a stage that reads neither the counter nor a state stays outside, as an input.
    for stage in in_order(results, lambda tensor: tensor.stage):
        if counter in variables(stage.body) or any(tensor in changing for tensor in stage.inputs):
            changing.update(dict.fromkeys(stage.outputs))
            body += stage.body
    records = [Tensor((count, *result.shape), result.dtype, name) for result in results[len(states) :]]
    for record, result in zip(records, results[len(states) :], strict=True):
        body += _assign(record, result, Scalar(counter))
    start: Body = ()
    for state, first, following in zip(carried, states, results, strict=False):
        start += _assign(state, first)
        body += _assign(state, following)
    define([*changing, *records], (*start, For(counter, as_expr(count), body)))
    return [*carried, *records]


def row(x: Tensor, counter: Scalar) -> Tensor:
    """`x[counter]`, within a step of `repeat`."""
    return te.compute(x.shape[1:], lambda *at: x[(counter, *at)], "row")


def _let(value: Scalar, body: Callable[[Scalar], Body]) -> Body:
    name = Local("term", value.dtype)
    return (Let(name, value.expr, body(Scalar(name))),)


def _add_compensated(total: Scalar, lost: Scalar, term: Scalar, keep: Callable[[Scalar, Scalar], Body]) -> Body:
    """Adds a term to the pair `total + lost`, and hands `keep` the next pair: its rounded value, and the rest.

    The pair has twice a float's digits (Knuth's TwoSum, then Dekker's), so the error does not grow with the count of
    terms. A plain f32 sum of ones stops at 2^24. An infinite sum has no rest, and would make it NaN.
    """

    def with_sum(term: Scalar, rough: Scalar) -> Body:
        taken = rough - total
        error = te.select(te.isfinite(taken), (total - (rough - taken)) + (term - taken) + lost, 0)
        return _let(error, lambda error: with_error(rough, error))

    def with_error(rough: Scalar, error: Scalar) -> Body:
        rounded = te.select(error == 0, rough, rough + error)  # which keeps the sign of a zero
        return _let(rounded, lambda best: keep(best, te.select(te.isfinite(best), error - (best - rough), 0)))

    return _let(term, lambda term: _let(total + term, lambda rough: with_sum(term, rough)))


def _keep(totals: Tensor, here: Shape, lost: Tensor, line: Shape, total: Scalar, rest: Scalar) -> Body:
    return store_at(lost, line, rest) + store_at(totals, here, total)


def _sequential(result: Tensor, lost: Tensor | None, start: Body, shape: Shape, step: Callable[..., Body]) -> Tensor:
    """Defines `result` as `start`, and then a `step` at each index in order. `lost` holds its compensation, from 0."""
    start += _assign(lost, full(lost.shape, 0, lost.dtype)) if lost else ()
    define([result, lost] if lost else [result], start + _each(result.name, shape, step, "opaque"))
    return result


@operator
def accumulate(x: Tensor, axis: int, combine: str = "add", exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running totals along an axis, by "add", "mul" or "logaddexp". An `exclusive` one leaves out the element itself.

    Floats are added with compensation, so a long sum is as accurate as a short one.
    """
    require(combine in _NEUTRAL, "accumulate.1", f"it can add, mul or logaddexp, not {combine!r}")
    require(x.dtype.is_int or x.dtype.is_float, "accumulate.2", "bool has no sum or product")
    axis, y = axis_of(axis, x.ndim), floats(x, combine) if combine == "logaddexp" else wide(x)
    totals, lost = Tensor(y.shape, y.dtype, "accumulate"), Tensor(put(y.shape, axis), y.dtype, "lost")
    compensated = y.dtype.is_float and combine != "mul"

    def step(*at: Scalar) -> Body:
        here = put(at, axis, x.shape[axis] - 1 - at[axis]) if reverse else at
        before, line = put(at, axis, here[axis] + (1 if reverse else -1)), put(at, axis)
        total, term = totals[before], y[before if exclusive else here]
        keep = partial(_keep, totals, here, lost, line)
        if not compensated:
            later = store_at(totals, here, scalar_op(combine, total, term))
        elif combine == "add":
            later = _add_compensated(total, lost[line], term, keep)
        else:  # the larger of the two, and a share of the smaller
            gap = te.select((total == term) & te.isinf(term), 0, total - term + lost[line])
            larger, rest = te.select(gap >= 0, total, term), te.select(gap >= 0, lost[line], 0)
            later = _add_compensated(larger, rest, te.log1p(te.exp(-abs(gap))), keep)
        return (If((at[axis] > 0).expr, later, store_at(totals, here, _NEUTRAL[combine] if exclusive else y[here])),)

    return _sequential(totals, lost if compensated else None, (), y.shape, step).astype(x.dtype)


def _scatter(x: Tensor, updates: Tensor, combine: str, place: Callable[..., Sequence[Scalar]]) -> Tensor:
    """A copy of `x` in which each update, in row-major order, is combined with the element at its `place`."""
    require(combine in _COMBINATIONS, "scatter.1", f"updates combine by one of {_COMBINATIONS}, not by {combine!r}")
    require(x.dtype is updates.dtype, "scatter.2", f"{x} and its updates {updates} differ in dtype")
    if combine == "mean":
        exact = "float64" if x.dtype.is_float else "int64"
        total = _scatter(x.astype(exact), updates.astype(exact), "add", place)
        count = _scatter(full(x.shape, 1, exact), full(updates.shape, 1, exact), "add", place)
        return (total / count if x.dtype.is_float else total // count).astype(x.dtype)
    if combine in ("add", "mul") and x.dtype in HALVES:
        return _scatter(wide(x), wide(updates), combine, place).astype(x.dtype)
    result, lost = Tensor(x.shape, x.dtype, "scatter"), Tensor(x.shape, x.dtype, "lost")
    compensated = combine == "add" and x.dtype.is_float  # any number of updates may fall on one element
    if not (x.dtype.is_int or x.dtype.is_float):
        combine = {"add": "or", "mul": "and"}.get(combine, combine)

    def step(*at: Scalar) -> Body:
        here, update = place(*at), Local("update", x.dtype)
        if compensated:
            return _add_compensated(result[here], lost[here], updates[at], partial(_keep, result, here, lost, here))
        value = update if combine == "none" else scalar_op(combine, result[here], update)
        return (Let(update, updates[at].expr, store_at(result, here, value)),)

    return _sequential(result, lost if compensated else None, _assign(result, x), updates.shape, step)


@operator
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, combine: str = "none") -> Tensor:
    """`x`, updated where `gather_elements` would read. The last wins, or they combine by add, mul, min, max or mean."""
    fits = x.ndim == indices.ndim and indices.shape == updates.shape
    require(fits, "scatter_elements.1", f"{indices} and {updates} need one shape, of the rank of {x}")
    axis = axis_of(axis, x.ndim)
    return _scatter(x, updates, combine, lambda *at: put(at, axis, wrapped(indices[at], x.shape[axis])))


@operator
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, combine: str = "none") -> Tensor:
    """`x`, updated where `gather_nd` would read. The last wins, or they combine by add, mul, min, max or mean."""
    depth, rows = int(indices.shape[-1]) if indices.ndim else x.ndim + 1, indices.ndim - 1
    fits = depth <= x.ndim and updates.shape == (*indices.shape[:-1], *x.shape[depth:])
    require(fits, "scatter_nd.1", f"{updates} is not the slices of {x} that the rows of {indices} name")

    def place(*at: Scalar) -> list[Scalar]:
        return [*(wrapped(indices[(*at[:rows], part)], x.shape[part]) for part in range(depth)), *at[rows:]]

    return _scatter(x, updates, combine, place)


@operator
def determinant(x: Tensor) -> Tensor:
    """The determinant of each matrix, by elimination with partial pivoting."""
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], "determinant.1", f"{x} does not hold square matrices")
    y = floats(x, "determinant")

    def eliminate(k: Scalar, total: Tensor, a: Tensor) -> list[Tensor]:
        """Clears column `k`. Rows above `k` are never read again, so they need not be spared."""
        sizes = te.compute(a.shape[:-1], lambda *at: te.select(at[-1] < k, -1, abs(a[(*at, k)])), "sizes")
        best = arg_extreme(sizes, -1)

        def swapped(*at: Scalar) -> Scalar:
            other = best[at[:-2]]
            return a[put(at, a.ndim - 2, te.select(at[-2] == k, other, te.select(at[-2] == other, k, at[-2])))]

        b = te.compute(a.shape, swapped, "swapped")
        pivot = te.compute(total.shape, lambda *at: b[(*at, k, k)], "pivot")

        def reduced(*at: Scalar) -> Scalar:
            ratio = te.select(pivot[at[:-2]] == 0, 0, b[(*at[:-1], k)] / pivot[at[:-2]])
            return b[at] - ratio * b[(*at[:-2], k, at[-1])]

        signed = te.compute(total.shape, lambda *at: te.select(best[at] == k, pivot[at], -pivot[at]), "signed")
        return [total * signed, te.compute(a.shape, reduced, "reduced")]

    return repeat("determinant", x.shape[-1], [full(x.shape[:-2], 1, y.dtype), y], eliminate)[0].astype(x.dtype)
