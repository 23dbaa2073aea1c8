"""Recurrent layers on a CPU, where the rules schedule the steps of one kernel."""

import numpy as np
import pytest

import refcomp
from refcomp import Graph, ops, te

HIDDEN, FEATURES = 20, 5
GATES = {"rnn": 1, "gru": 3, "gru_reset_after": 3, "lstm": 4, "lstm_coupled": 4}


def random(*shape):
    return np.random.default_rng(shape).uniform(-0.5, 0.5, shape).astype(np.float32)


def weights_of(kind):
    rows = GATES[kind] * HIDDEN
    peepholes = list(random(3, HIDDEN)) if "lstm" in kind else []
    return [random(rows, FEATURES), random(rows), random(rows, HIDDEN), random(rows)[::-1].copy(), *peepholes]


def layer(kind, x, weights, lengths=None, reverse=False):
    states = [ops.full((x.shape[1], HIDDEN), 0.25)] * (2 if "lstm" in kind else 1)
    activations = [["tanh"]] if kind == "rnn" else [["sigmoid"], ["tanh"], ["tanh"]]
    return ops.recurrent(kind, x, weights, states, activations, lengths, reverse=reverse)


def reference(kind, x, weights, lengths, reverse):
    """The formulas of ONNX's operator pages, a sample at a time."""
    w, w_bias, r, r_bias, *p = (each.astype(np.float64) for each in weights)
    history, (hs, cs) = np.zeros((*x.shape[:2], HIDDEN)), np.full((2, x.shape[1], HIDDEN), 0.25)

    def sigmoid(y):
        return 1 / (1 + np.exp(-y))

    for sample, (h, c) in enumerate(zip(hs, cs, strict=True)):
        for time in range(lengths[sample])[:: -1 if reverse else 1]:
            given, kept = (y.reshape(-1, HIDDEN) for y in (w @ x[time, sample] + w_bias, r @ h + r_bias))
            both = given + kept
            if "lstm" in kind:
                admitted = sigmoid(both[0] + p[0] * c)
                c[:] = (sigmoid(both[2] + p[2] * c) if kind == "lstm" else 1 - admitted) * c + admitted * np.tanh(
                    both[3]
                )
                h[:] = sigmoid(both[1] + p[1] * c) * np.tanh(c)
            elif "gru" in kind:
                update, reset = sigmoid(both[:2])
                memory = (r @ (reset * h) + r_bias)[-HIDDEN:] if kind == "gru" else reset * kept[2]
                h[:] = (1 - update) * np.tanh(given[2] + memory) + update * h
            else:
                h[:] = np.tanh(both[0])
            history[time, sample] = h
    return [history, hs, cs][: 3 if "lstm" in kind else 2]


@pytest.mark.parametrize(("kind", "reverse"), list(zip(GATES, [True, False, True, True, False], strict=True)))
def test_one_loop_serves_every_length_with_the_bits_of_the_definition(kind, reverse):
    batch, weights = te.var("batch", bound=8), weights_of(kind)
    x = te.placeholder((te.var("time", bound=32), batch, FEATURES), name="x")
    lengths = te.placeholder((batch,), "int32", "lengths")
    graph = Graph.of([x, lengths], layer(kind, x, weights, lengths, reverse))
    kernel = refcomp.build(graph, "cpu")
    for ends in ([9, 4, 0], [2, 1], [3, 5, 1, 2, 4, 5, 5]):
        given = random(max(ends), len(ends), FEATURES), np.int32(ends)
        for got, want in zip(kernel(*given), reference(kind, given[0], weights, ends, reverse), strict=True):
            np.testing.assert_allclose(got, want, atol=2e-6)
    assert kernel.compiled == 1 and "contraction: tiles" in kernel.report
    defined = refcomp.build(graph, "interp")(*given)
    assert [y.tobytes() for y in kernel(*given)] == [y.tobytes() for y in defined]


@pytest.mark.parametrize("time", [0, 3])
def test_a_layer_within_a_branch_takes_its_weights_as_inputs(time):
    steps, weights = random(time, 2, FEATURES), weights_of("rnn")
    x, *params = (te.placeholder(y.shape, name=f"x{at}") for at, y in enumerate([steps, *weights]))
    flag = te.placeholder((), "bool", "flag")
    results = ops.cond(flag, lambda: layer("rnn", x, params)[1], lambda: ops.full((2, HIDDEN), 0))
    kernel = refcomp.build(Graph.of([flag, x, *params], results), "cpu")
    want = reference("rnn", steps, weights, [time] * 2, False)[1]
    np.testing.assert_allclose(kernel(np.True_, steps, *weights), want, atol=2e-6)


def test_the_weights_of_a_step_are_packed_before_the_loop():
    x, r = te.placeholder((3, 8, FEATURES), name="x"), te.placeholder((4 * HIDDEN, HIDDEN), name="r")
    w, w_bias, r_values, *rest = weights_of("lstm")
    given, stored = (layer("lstm", x, [w, w_bias, each, *rest])[0] for each in (r, r_values))
    kernels = [refcomp.build(Graph.of(*sides), "cpu") for sides in (([x, r], given), (x, stored))]
    assert kernels[0](steps := random(*x.shape), r_values).tobytes() == kernels[1](steps).tobytes()
    assert "packed" in kernels[1].report.partition("recurrent: matmul")[2] and not kernels[1].program.funcs[-1].scratch
