"""Operators in which each step needs the one before: running totals, scatters, elimination and recurrent networks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from refcomp.ops import te
from refcomp.ops.base import Shape, axis_of, floats, operator, put, require, store_at, wide
from refcomp.ops.elementwise import absolute, clip, expm1, leaky_relu, relu, sigmoid, softplus, tanh, where
from refcomp.ops.linear import matmul
from refcomp.ops.movement import arange, expand_dims, flip, full, split, transpose, wrapped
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
    """The states after `count` calls of `step(turn, *states)`, as one loop.

    `step` returns new tensors: the next states, and then any to record. Those come back too, stacked by turn.
    """
    turn, carried = Local("turn"), [Tensor(state.shape, state.dtype, name) for state in states]
    results = step(Scalar(turn), *carried)
    changing = dict.fromkeys(carried)
    body: Body = ()
    for stage in in_order(results, lambda tensor: tensor.stage):
        if turn in variables(stage.body) or any(tensor in changing for tensor in stage.inputs):
            changing.update(dict.fromkeys(stage.outputs))
            body += stage.body
    records = [Tensor((count, *result.shape), result.dtype, name) for result in results[len(states) :]]
    for record, result in zip(records, results[len(states) :], strict=True):
        body += _assign(record, result, Scalar(turn))
    start: Body = ()
    for state, first, following in zip(carried, states, results, strict=False):
        start += _assign(state, first)
        body += _assign(state, following)
    define([*changing, *records], (*start, For(turn, as_expr(count), body)))
    return [*carried, *records]


def row(x: Tensor, turn: Scalar) -> Tensor:
    """`x[turn]`, within a step of `repeat`."""
    return te.compute(x.shape[1:], lambda *at: x[(turn, *at)], "row")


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

        def keep(value: Scalar, rest: Scalar) -> Body:
            return store_at(lost, line, rest) + store_at(totals, here, value)

        if not compensated:
            later = store_at(totals, here, scalar_op(combine, total, term))
        elif combine == "add":
            later = _add_compensated(total, lost[line], term, keep)
        else:  # the larger of the two, and a share of the smaller
            gap = te.select((total == term) & te.isinf(term), 0, total - term + lost[line])
            larger, rest = te.select(gap >= 0, total, term), te.select(gap >= 0, lost[line], 0)
            later = _add_compensated(larger, rest, te.log1p(te.exp(-abs(gap))), keep)
        return (If((at[axis] > 0).expr, later, store_at(totals, here, _NEUTRAL[combine] if exclusive else y[here])),)

    start = _assign(lost, full(lost.shape, 0, y.dtype)) if compensated else ()
    define([totals, lost] if compensated else [totals], start + _each("accumulate", y.shape, step, "opaque"))
    return totals.astype(x.dtype)


def _scatter_sum(x: Tensor, updates: Tensor, place: Callable[..., Sequence[Scalar]]) -> Tensor:
    """`_scatter` that adds floats, with compensation: any number of updates may fall on one element."""
    result, lost = Tensor(x.shape, x.dtype, "scatter"), Tensor(x.shape, x.dtype, "lost")

    def step(*at: Scalar) -> Body:
        def keep(value: Scalar, rest: Scalar) -> Body:
            return store_at(lost, place(*at), rest) + store_at(result, place(*at), value)

        return _add_compensated(result[place(*at)], lost[place(*at)], updates[at], keep)

    start = _assign(result, x) + _assign(lost, full(x.shape, 0, x.dtype))
    define([result, lost], start + _each("scatter", updates.shape, step, "opaque"))
    return result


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
    if combine == "add" and x.dtype.is_float:
        return _scatter_sum(x, updates, place)
    result, update = Tensor(x.shape, x.dtype, "scatter"), Local("update", x.dtype)
    if not (x.dtype.is_int or x.dtype.is_float):
        combine = {"add": "or", "mul": "and"}.get(combine, combine)

    def step(*at: Scalar) -> Body:
        value = update if combine == "none" else scalar_op(combine, result[place(*at)], update)
        return (Let(update, updates[at].expr, store_at(result, place(*at), value)),)

    define([result], _assign(result, x) + _each("scatter", updates.shape, step, "opaque"))
    return result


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


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": relu,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "softplus": softplus,
    "softsign": lambda x: x / (absolute(x) + 1),
    "leakyrelu": leaky_relu,
    "thresholdedrelu": lambda x, alpha: where(x > alpha, x, 0),
    "elu": lambda x, alpha: where(x < 0, expm1(x) * alpha, x),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "scaledtanh": lambda x, alpha, beta: tanh(x * beta) * alpha,
    "hardsigmoid": lambda x, alpha, beta: clip(x * alpha + beta, 0, 1),
}
_GATES = {"rnn": 1, "gru": 3, "gru_reset_after": 3, "lstm": 4, "lstm_coupled": 4}


class _Cell:
    """One step of a recurrent network. Its methods take the input's share of each gate, and give the next states."""

    def __init__(self, kind: str, weights: Sequence[Tensor], activations: Sequence[Sequence[Any]], limit: Any) -> None:
        self.kind, self.activations, self.limit = kind, activations, limit
        self.r, self.bias, *self.peepholes = weights

    def activate(self, which: int, x: Tensor, clipped: bool = True) -> Tensor:
        name, *parameters = self.activations[which]
        return ACTIVATIONS[name](clip(x, -self.limit, self.limit) if clipped and self.limit else x, *parameters)

    def gates(self, x: Tensor) -> list[Tensor]:
        return split(x, -1, [self.r.shape[-1]] * _GATES[self.kind])

    def recurrence(self, h: Tensor) -> Tensor:
        return matmul(h, transpose(self.r)) + self.bias

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.activate(0, x + self.recurrence(h))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        given, kept = self.gates(x), self.gates(self.recurrence(h))
        update, reset = (self.activate(0, given[gate] + kept[gate]) for gate in (0, 1))
        if self.kind == "gru":
            memory = matmul(reset * h, self.gates(transpose(self.r))[2]) + self.gates(self.bias)[2]
        else:
            memory = reset * kept[2]
        return [(1 - update) * self.activate(1, given[2] + memory) + update * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        *gates, candidate = self.gates(x + self.recurrence(h))

        def opening(gate: int, cell: Tensor) -> Tensor:
            return self.activate(0, gates[gate] + self.peepholes[gate] * cell if self.peepholes else gates[gate])

        entering = opening(0, c)
        c = (opening(2, c) if self.kind == "lstm" else 1 - entering) * c + entering * self.activate(1, candidate)
        return [opening(1, c) * self.activate(2, c, clipped=False), c]


@operator
def recurrent(
    kind: str,
    x: Tensor,
    weights: Sequence[Tensor],
    states: Sequence[Tensor],
    activations: Sequence[Sequence[Any]],
    lengths: Tensor | None = None,
    limit: float | None = None,
    reverse: bool = False,
) -> tuple[Tensor, ...]:
    """An "rnn", "gru", "gru_reset_after", "lstm" or "lstm_coupled" over `x` (time, batch, features), as in ONNX.

    `weights` are W, its bias, R, its bias, and any three peepholes. Each activation is a name and its parameters, and
    `limit` clips its operand. The results are the hidden state at each time, 0 past `lengths`, and the last states.
    """
    known = kind in _GATES and all(name in ACTIVATIONS for name, *_ in activations)
    require(known, "recurrent.1", f"the cell {kind!r} with the activations {activations} is not supported")
    w, w_bias, *rest = (floats(weight, "recurrent") for weight in weights)
    hidden = rest[0].shape[-1]
    fits = x.ndim == 3 and rest[0].shape == (_GATES[kind] * hidden, hidden)
    fits = fits and all(state.shape == (x.shape[1], hidden) for state in states)
    require(fits, "recurrent.2", f"the weights {list(weights)} and states {list(states)} do not fit an {kind} over {x}")
    advance = getattr(_Cell(kind, rest, activations, limit), kind.partition("_")[0])
    given, last = matmul(wide(x), transpose(w)) + w_bias, x.shape[0] - 1
    times = expand_dims(arange(x.shape[0]), (1, 2))
    running = None if lengths is None else times < expand_dims(lengths.astype("int64"), 1)

    def step(turn: Scalar, *old: Tensor) -> list[Tensor]:
        time = last - turn if reverse else turn
        new = advance(row(given, time), *old)
        if running is None:
            return [*new, new[0]]
        live = row(running, time)
        return [*(where(live, a, b) for a, b in zip(new, old, strict=True)), where(live, new[0], 0)]

    *finals, history = repeat(kind, x.shape[0], list(map(wide, states)), step)
    return tuple(y.astype(x.dtype) for y in (flip(history, 0) if reverse else history, *finals))
