"""Operators in which each step needs the one before: running totals and scatters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from refcomp.ops import te
from refcomp.ops.base import Shape, axis_of, floats, operator, put, require, store_at, wide
from refcomp.ops.movement import full, wrapped
from refcomp.ops.statements import Code
from refcomp.spec.dtypes import BOOL, F32, F64, HALVES, DType
from refcomp.spec.expr import variables
from refcomp.spec.ir import Body, For
from refcomp.spec.scalar import Dim, Local, Scalar, as_expr, scalar_op
from refcomp.spec.tensor import Tensor, block_nest, define, in_order

_COMBINATIONS = ("none", "add", "mul", "min", "max", "mean")
_NEUTRAL = {"add": 0, "mul": 1, "logaddexp": -math.inf, "max": -math.inf, "min": math.inf}


def _each(name: str, shape: Shape, body: Callable[..., Body], kind: str = "spatial") -> Body:
    """`body` at each index of a shape, in row-major order."""
    ranges = [(Local(f"i{axis}"), kind, as_expr(extent)) for axis, extent in enumerate(shape)]
    return block_nest(name, ranges, body(*(Scalar(var) for var, _, _ in ranges)))


def assignment(target: Tensor, source: Tensor, *prefix: Scalar) -> Body:
    """The loops that copy a tensor, to the part of `target` whose first indices are `prefix`."""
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
        body += assignment(record, result, Scalar(counter))
    start: Body = ()
    for state, first, following in zip(carried, states, results, strict=False):
        start += assignment(state, first)
        body += assignment(state, following)
    define([*changing, *records], (*start, For(counter, as_expr(count), body)))
    return [*carried, *records]


def row(x: Tensor, counter: Scalar) -> Tensor:
    """`x[counter]`, within a step of `repeat`."""
    return te.compute(x.shape[1:], lambda *at: x[(counter, *at)], "row")


def _add_compensated(code: Code, total: Scalar, lost: Scalar, term: Scalar) -> None:
    """Adds a term to the pair `total + lost`, which are a rounded value and the rest.

    The pair has twice a float's digits (Knuth's TwoSum, then Dekker's), so the error does not grow with the count of
    terms. A plain f32 sum of ones stops at 2^24. An infinite sum has no rest, and would make it NaN.
    """
    term = code.let(term, "term")
    rough = code.let(total + term, "rough")
    taken = rough - total
    error = code.let(te.select(te.isfinite(taken), (total - (rough - taken)) + (term - taken) + lost, 0), "error")
    best = code.let(te.select(error == 0, rough, rough + error), "best")  # which keeps the sign of a zero
    code.set(lost, te.select(te.isfinite(best), error - (best - rough), 0))
    code.set(total, best)


def _add_logarithms(code: Code, total: Scalar, lost: Scalar, term: Scalar) -> None:
    """`logaddexp` on such a pair: the larger of the two, and a share of the smaller."""
    gap = code.let(te.select((total == term) & te.isinf(term), 0, total - term + lost), "gap")
    code.set(lost, te.select(gap >= 0, lost, 0))
    code.set(total, te.select(gap >= 0, total, term))
    _add_compensated(code, total, lost, te.log1p(te.exp(-abs(gap))))


class Running:
    """How `accumulate` keeps a total of elements of some dtype: as one or two scalars, which begin as `starts`."""

    def __init__(self, dtype: DType, combine: str, exclusive: bool) -> None:
        adds_floats = combine == "add" and dtype.is_float
        # float64 takes one addition, where a compensated pair has a chain of ten.
        self.combine, self.dtype = combine, F64 if adds_floats else F32 if dtype in HALVES else dtype
        compensated = combine == "logaddexp" or (adds_floats and dtype is F64)
        neutral = -0.0 if adds_floats and not exclusive else _NEUTRAL[combine]  # +0 would turn a first -0 into +0
        self.starts = (min(max(neutral, self.dtype.lowest), self.dtype.highest), 0)[: 1 + compensated]

    def variables(self, code: Code) -> list[Scalar]:
        return [code.variable(te.const(start, self.dtype), "running") for start in self.starts]

    def add(self, code: Code, state: Sequence[Scalar], term: Scalar) -> None:
        (total, *lost), term = state, term.astype(self.dtype)
        if lost:
            (_add_compensated if self.combine == "add" else _add_logarithms)(code, total, lost[0], term)
        else:
            code.set(total, scalar_op(self.combine, total, term))


@operator
def accumulate(x: Tensor, axis: int, combine: str = "add", exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running totals along an axis, by "add", "mul", "max", "min" or "logaddexp".

    An `exclusive` one leaves out the element itself. Floats are added with twice their digits, so a long sum is as
    accurate as a short one.
    """
    require(combine in _NEUTRAL, "accumulate.1", f"it can add, mul, max, min or logaddexp, not {combine!r}")
    require(x.dtype.is_int or x.dtype.is_float, "accumulate.2", "bool has no sum or product")
    axis, y = axis_of(axis, x.ndim), floats(x, combine) if combine == "logaddexp" else wide(x)
    code, totals, running = Code(), Tensor(y.shape, y.dtype, "accumulate"), Running(x.dtype, combine, exclusive)
    states = [Tensor(put(y.shape, axis), running.dtype, name) for name in ("running", "lost")[: len(running.starts)]]
    with code.each(states[0].shape) as line:
        for state, start in zip(states, running.starts, strict=True):
            code.set(state[line], start)
    with code.each(y.shape) as at:
        here = put(at, axis, x.shape[axis] - 1 - at[axis]) if reverse else at
        own = [state[put(at, axis)] for state in states]
        before = code.let(own[0], "before")
        running.add(code, own, y[here])
        code.set(totals[here], (before if exclusive else own[0]).astype(y.dtype))
    return code.define([totals, *states]).astype(x.dtype)


def is_composed(dtype: DType, combine: str) -> bool:
    """Whether a scatter is made of scatters in a wider dtype."""
    return combine == "mean" or (combine in ("add", "mul") and dtype in HALVES)


def is_compensated(dtype: DType, combine: str) -> bool:
    """Whether a scatter keeps what each addition loses, since any number of updates may fall on one element."""
    return combine == "add" and dtype.is_float


def update(code: Code, element: Scalar, lost: Scalar | None, value: Scalar, combine: str) -> None:
    """Combines an element of a scatter's result with one update."""
    if lost is not None:
        return _add_compensated(code, element, lost, value)
    if not (element.dtype.is_int or element.dtype.is_float):
        combine = {"add": "or", "mul": "and"}.get(combine, combine)
    return code.set(element, value if combine == "none" else scalar_op(combine, element, value))


def _scatter(
    x: Tensor, updates: Tensor, combine: str, place: Callable[..., Sequence[Scalar]], again: Callable[..., Tensor]
) -> Tensor:
    """A copy of `x` in which each update, in row-major order, is combined with the element at its `place`.

    `again(x, updates, combine)` is the same operator, with the same indices.
    """
    require(combine in _COMBINATIONS, "scatter.1", f"updates combine by one of {_COMBINATIONS}, not by {combine!r}")
    require(x.dtype is updates.dtype, "scatter.2", f"{x} and its updates {updates} differ in dtype")
    if combine == "mean":
        exact = "float64" if x.dtype.is_float else "int64"
        total = again(x.astype(exact), updates.astype(exact), "add")
        count = again(full(x.shape, 1, exact), full(updates.shape, 1, exact), "add")
        return (total / count if x.dtype.is_float else total // count).astype(x.dtype)
    if is_composed(x.dtype, combine):
        return again(wide(x), wide(updates), combine).astype(x.dtype)
    code, result = Code(), Tensor(x.shape, x.dtype, "scatter")
    lost = Tensor(x.shape, x.dtype, "lost") if is_compensated(x.dtype, combine) else None
    if lost:  # only where an update falls, which may be a small part of `x`
        with code.each(updates.shape) as at:
            code.set(lost[place(*at)], 0)
    with code.each(updates.shape) as at:
        here = place(*at)
        update(code, result[here], lost[here] if lost else None, code.let(updates[at], "update"), combine)
    return code.define([result, lost] if lost else [result], assignment(result, x))


@operator
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, combine: str = "none") -> Tensor:
    """`x`, updated where `gather_elements` would read. The last wins, or they combine by add, mul, min, max or mean."""
    fits = x.ndim == indices.ndim and indices.shape == updates.shape
    require(fits, "scatter_elements.1", f"{indices} and {updates} need one shape, of the rank of {x}")
    axis = axis_of(axis, x.ndim)

    def place(*at: Scalar) -> Sequence[Scalar]:
        return put(at, axis, wrapped(indices[at], x.shape[axis]))

    return _scatter(x, updates, combine, place, lambda x, given, how: scatter_elements(x, indices, given, axis, how))


@operator
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, combine: str = "none") -> Tensor:
    """`x`, updated where `gather_nd` would read. The last wins, or they combine by add, mul, min, max or mean."""
    depth, rows = int(indices.shape[-1]) if indices.ndim else x.ndim + 1, indices.ndim - 1
    fits = depth <= x.ndim and updates.shape == (*indices.shape[:-1], *x.shape[depth:])
    require(fits, "scatter_nd.1", f"{updates} is not the slices of {x} that the rows of {indices} name")

    def place(*at: Scalar) -> list[Scalar]:
        return [*(wrapped(indices[(*at[:rows], part)], x.shape[part]) for part in range(depth)), *at[rows:]]

    return _scatter(x, updates, combine, place, lambda x, given, how: scatter_nd(x, indices, given, how))


@operator
def checked(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """`x` itself. The call traps with the message unless every element of the condition is true."""
    fits = condition.dtype is BOOL and isinstance(message, str)
    require(fits, "checked.1", f"it takes a condition of bools and a text, not {condition} and {message!r:.40}")
    code, result = Code(), Tensor(x.shape, x.dtype, "checked")
    with code.each(condition.shape) as at:
        code.require(condition[at], message)
    return code.define([result], assignment(result, x))
