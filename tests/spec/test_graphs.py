"""Graphs in Python: making, printing, building, calling and comparing them."""

import numpy as np
import pytest

import refcomp
from refcomp import Error, Graph, InvalidProgram, ops, te
from refcomp.driver import pipeline
from refcomp.runtime import variant

W = np.arange(12, dtype=np.float32).reshape(3, 4) - 5


def layer(rows=2, weight=W):
    x = te.placeholder((rows, 3), name="x")
    return Graph.of(x, {"y": ops.relu(x @ ops.constant(weight) + 1)})


def data(rows):
    return np.arange(rows * 3, dtype=np.float32).reshape(rows, 3) % 7 - 3


@pytest.mark.parametrize("target", ["interp", "cpu"])
def test_a_graph_is_called_by_position_or_name(target):
    kernel = refcomp.build(layer(), target)
    for got in (kernel(data(2)), kernel(x=np.asfortranarray(data(2)))):
        np.testing.assert_array_equal(got, np.maximum(data(2) @ W + 1, 0), strict=True)
    assert (kernel.input_names, kernel.output_names) == (("x",), ("y",))
    assert kernel.report.startswith("matmul") or target == "interp"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), r"the inputs are \(x\), but the call gives none"),
        ((data(3),), r"x must have shape \(2, 3\), but it has \(3, 3\)"),
        ((data(2).astype("int32"),), "x must be float32, but it is int32"),
    ],
)
def test_a_wrong_call_is_refused(args, message):
    with pytest.raises(Error, match=message):
        refcomp.build(layer(), "interp")(*args)


def test_a_wrong_graph_is_refused():
    x, y = te.placeholder((2,), name="x"), te.placeholder((2,), name="x")
    for inputs, outputs, message in [
        (x, x + y, "not among the graph's inputs"),
        ([x, y], x + y, "distinct names"),
        (x, np.ones(2), "outputs must be tensors, not ndarray"),
        (x, [], "needs an output"),
        (x, ops.arange(te.var("n")), "an input that has it"),
    ]:
        with pytest.raises(InvalidProgram, match=message):
            Graph.of(inputs, outputs)


def test_outputs_never_share_memory_with_inputs_constants_or_each_other():
    x, given = te.placeholder((3, 4), name="x"), W.copy()
    double = x * 2
    kernel = refcomp.build(Graph.of(x, [x, ops.reshape(x, [12]), ops.constant(W), double, double]), "cpu")
    for _ in range(2):
        results = kernel(given)
        for result, want in zip(results, [W, W.ravel(), W, W * 2, W * 2], strict=True):
            np.testing.assert_array_equal(result, want)
            result[...] = 0


def test_a_constant_keeps_the_values_that_it_was_given():
    weight = W + 100
    graph = layer(weight=weight)
    weight[...] = 0
    np.testing.assert_array_equal(refcomp.build(graph, "interp")(data(2)), np.maximum(data(2) @ (W + 100) + 1, 0))


def test_te_and_operators_mix():
    x = te.placeholder((2, 3), name="x")
    y = ops.relu(x)
    graph = Graph.of(x, te.compute((2, 3), lambda i, j: y[i, 2 - j] + i, "mirror") * 2)
    assert refcomp.parse(str(graph)) == graph
    want = (np.maximum(data(2), 0)[:, ::-1] + [[0], [1]]) * 2
    np.testing.assert_array_equal(refcomp.build(graph, "cpu")(data(2)), want)


PARTIAL = """
@R.function
def main(x: R.Tensor((4,), "int32")):
    @T.prim_func
    def evens(A: T.Buffer((4,), "int32"), B: T.Buffer((4,), "int32")):
        for i in range(2):
            B[2 * i] = B[2 * i] + A[2 * i]
    a = R.negative(x)
    b = evens(a)
    c = evens(b)
    d = evens(c)
    return d
"""


@pytest.mark.parametrize("target", ["interp", "cpu"])
def test_the_results_of_a_func_start_as_zeros(target):
    assert refcomp.build(refcomp.parse(PARTIAL), target)(np.array([1, 2, 3, 4], np.int32)).tolist() == [-1, 0, -3, 0]


def test_a_size_parameter_compiles_once_for_each_range():
    kernel = refcomp.build(layer(te.var("n", bound=200)), "cpu")
    for rows in (0, 1, 2, 7, 32, 33, 128, 129, 200):
        np.testing.assert_array_equal(kernel(data(rows)), np.maximum(data(rows) @ W + 1, 0))
    assert kernel.compiled == 5
    with pytest.raises(Error, match="the size n is 201, outside its range"):
        kernel(data(201))


def test_a_range_too_large_for_one_arena_is_planned_in_parts(monkeypatch):
    monkeypatch.setattr(variant, "ROOMY_ARENA", 0)
    x = te.placeholder((te.var("n"), 3), name="x")
    kernel = refcomp.build(Graph.of(x, (x @ ops.transpose(x)) @ x), "interp")
    for rows in (33, 40, 41, 128):
        np.testing.assert_array_equal(kernel(data(rows)), data(rows) @ data(rows).T @ data(rows))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_lowered_graph_prints_parses_and_runs_anywhere(target):
    graph = layer(te.var("n", bound=20))
    lowered = refcomp.lower(graph, target)
    assert refcomp.parse(str(lowered)) == lowered
    np.testing.assert_array_equal(refcomp.build(lowered, "interp")(data(5)), np.maximum(data(5) @ W + 1, 0))
    assert refcomp.verify(graph, lowered)


def test_verify_tells_graphs_apart():
    a, b = te.placeholder((3, 3), name="a"), te.placeholder((3, 3), name="b")
    product = Graph.of([a, b], ops.transpose(a @ b))
    assert refcomp.verify(product, Graph.of([a, b], ops.transpose(b) @ ops.transpose(a)))
    assert refcomp.verify(product, Graph.of([a, b], ops.transpose(a) @ ops.transpose(b))).witness
    assert refcomp.verify(layer(), layer(weight=W + np.eye(3, 4, dtype="f"))).witness


def test_a_text_without_its_weights_says_so():
    text = str(layer(weight=np.ones((3, 100), np.float32)))
    digest = text.split('R.constant("')[1][:32]
    with pytest.raises(InvalidProgram, match="only the digest"):
        refcomp.build(refcomp.parse(text.replace(digest, "0" * 32)), "interp")


def test_a_second_build_comes_from_the_cache_and_other_weights_do_not(monkeypatch):
    refcomp.build(layer(5), "cpu")
    other = refcomp.build(layer(5, W * 3), "cpu")
    monkeypatch.setattr(pipeline, "fuse", None)
    np.testing.assert_array_equal(refcomp.build(layer(5), "cpu")(data(5)), np.maximum(data(5) @ W + 1, 0))
    np.testing.assert_array_equal(other(data(5)), np.maximum(data(5) @ W * 3 + 1, 0))


def test_a_long_chain_builds():
    x = y = te.placeholder((2,), "int64", "x")
    for _ in range(1500):
        y = y + 1
    assert refcomp.build(Graph.of(x, y), "interp")(np.array([0, 5])).tolist() == [1500, 1505]
