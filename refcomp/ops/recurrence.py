"""Recurrent layers: RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import cache

from refcomp.ops.base import floats, operator, require, wide
from refcomp.ops.elementwise import absolute, clip, expm1, leaky_relu, relu, sigmoid, softplus, tanh, where
from refcomp.ops.linear import matmul
from refcomp.ops.loops import assignment, row
from refcomp.ops.movement import arange, expand_dims, split, take_range, transpose
from refcomp.ops.statements import Code
from refcomp.spec.expr import Load, substitute
from refcomp.spec.nests import Nest
from refcomp.spec.node import Node, rewrite
from refcomp.spec.scalar import Scalar
from refcomp.spec.tensor import Handle, Tensor, in_order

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
Activation = tuple[str, *tuple[float, ...]]
"""A name in `ACTIVATIONS`, and its parameters."""
_GATES = {"rnn": 1, "gru": 3, "gru_reset_after": 3, "lstm": 4, "lstm_coupled": 4}


class _Cell:
    """One step of a recurrent network. Its methods take the input's share of each gate, and give the next states."""

    def __init__(
        self, kind: str, weights: Sequence[Tensor], activations: Sequence[Activation], limit: float | None
    ) -> None:
        self.kind, self.activations, self.limit = kind, activations, limit
        r, bias, *self.peepholes = weights
        self.hidden = r.shape[-1]
        # In a plain GRU, the last gate's product must wait for the reset gate.
        counts = [2 * self.hidden, self.hidden] if kind == "gru" else [r.shape[0]]
        self.products = list(zip(map(transpose, split(r, 0, counts)), split(bias, -1, counts), strict=True))

    def activate(self, which: int, x: Tensor, clipped: bool = True) -> Tensor:
        name, *parameters = self.activations[which]
        return ACTIVATIONS[name](clip(x, -self.limit, self.limit) if clipped and self.limit else x, *parameters)

    def gate(self, x: Tensor, which: int) -> Tensor:
        return take_range(x, -1, which * self.hidden, self.hidden)

    def recurrence(self, h: Tensor, which: int = 0) -> Tensor:
        matrix, bias = self.products[which]
        return matmul(h, matrix, h.dtype) + bias

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.activate(0, x + self.recurrence(h))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        kept = self.recurrence(h)
        update, reset = (self.activate(0, self.gate(x, at) + self.gate(kept, at)) for at in (0, 1))
        memory = self.recurrence(reset * h, 1) if self.kind == "gru" else reset * self.gate(kept, 2)
        return [(1 - update) * self.activate(1, self.gate(x, 2) + memory) + update * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        total = x + self.recurrence(h)
        *gates, candidate = (self.gate(total, at) for at in range(4))  # in ONNX's order: input, output, forget

        def gate_of(gate: int, cell: Tensor) -> Tensor:
            return self.activate(0, gates[gate] + self.peepholes[gate] * cell if self.peepholes else gates[gate])

        admitted = gate_of(0, c)
        c = (gate_of(2, c) if self.kind == "lstm" else 1 - admitted) * c + admitted * self.activate(1, candidate)
        return [gate_of(1, c) * self.activate(2, c, clipped=False), c]


def _inlined(code: Code, loose: Container[Tensor]) -> Callable[[Scalar], Scalar]:
    """Rewrites an element without the elementwise tensors that are `loose`. Each of their elements gets one `let`."""

    @cache
    def element(node: Node) -> Node | None:
        if not (isinstance(node, Load) and isinstance(node.buffer, Handle) and node.buffer.tensor in loose):
            return None
        nest = Nest.of(node.buffer.tensor.op.body[0])
        assert nest
        value = substitute(nest.store.value, {loop.var: at for loop, at in zip(nest.loops, node.indices, strict=True)})
        return code.let(Scalar(rewrite(value, element)), node.buffer.name).expr

    return lambda value: Scalar(rewrite(value.expr, element))


def _scan(
    step: Callable[..., Sequence[Tensor]], states: Sequence[Tensor], xs: Sequence[Tensor], reverse: bool
) -> list[Tensor]:
    """A step is its products, and then one nest for all the gates, which updates the states in place."""
    code, length = Code(), xs[0].shape[0]
    carried = [Tensor(state.shape, state.dtype, "state") for state in states]
    history, stored = Tensor((length, *states[0].shape), states[0].dtype, "recurrent"), list[Tensor]()

    def assign(targets: Callable[..., Sequence[Scalar]], values: Sequence[Tensor]) -> None:
        with code.each(values[0].shape) as at:
            new = list(map(_inlined(code, loose), (value[at] for value in values)))
            for target, value in zip(targets(*at), new, strict=True):
                code.set(target, value)

    with code.loop(length, "step") as counter:
        time = length - 1 - counter if reverse else counter
        rows = [row(x, time) for x in xs]
        results, loose = step(*carried, *rows), set(rows)
        # A stage that reads neither a row nor a state stays outside the loop, as an input.
        for stage in in_order(results, lambda tensor: tensor.stage):
            if not {*carried, *stored, *loose}.isdisjoint(stage.inputs):
                if not stage.reduce_axis:
                    loose.update(stage.outputs)
                    continue
                for x in filter(loose.__contains__, stage.inputs):  # a product needs its operand whole
                    assign(lambda *at, x=x: [x[at]], [x])
                    loose.remove(x)
                    stored.append(x)
                code.extend(stage.body)
                stored += stage.outputs
        assign(lambda *at: [*(state[at] for state in carried), history[(time, *at)]], results)
    start = tuple(stmt for state, first in zip(carried, states, strict=True) for stmt in assignment(state, first))
    code.define([history, *carried, *stored], start)
    return [*carried, history]


@operator
def recurrent(
    kind: str,
    x: Tensor,
    weights: Sequence[Tensor],
    states: Sequence[Tensor],
    activations: Sequence[Activation],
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
    hidden = weights[2].shape[-1]
    fits = x.ndim == 3 and weights[2].shape == (_GATES[kind] * hidden, hidden)
    fits = fits and all(state.shape == (x.shape[1], hidden) for state in states)
    require(fits, "recurrent.2", f"the weights {list(weights)} and states {list(states)} do not fit an {kind} over {x}")
    w, w_bias, _, *rest = (floats(weight, "recurrent") for weight in weights)
    factors = (x, weights[0]) if x.dtype is weights[0].dtype else (wide(x), w)  # tensor cores take 16 bits as they are
    advance = getattr(_Cell(kind, [weights[2], *rest], activations, limit), kind.partition("_")[0])
    # The input's share of the gates is one product for all time steps, outside the loop.
    xs = [matmul(factors[0], transpose(factors[1]), w.dtype) + w_bias]
    if lengths is not None:
        xs.append(expand_dims(arange(x.shape[0]), (1, 2)) < expand_dims(lengths.astype("int64"), 1))

    def step(*tensors: Tensor) -> list[Tensor]:
        old, (given, *live) = tensors[: len(states)], tensors[len(states) :]
        new = advance(given, *old)
        if not live:
            return [*new, new[0]]
        return [*(where(*live, a, b) for a, b in zip(new, old, strict=True)), where(*live, new[0], 0)]

    *finals, history = _scan(step, list(map(wide, states)), xs, reverse)
    return tuple(y.astype(x.dtype) for y in (history, *finals))
