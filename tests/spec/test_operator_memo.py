"""A copy of an earlier call is what the operator's definition would have given."""

import numpy as np

from conformance.graphs import graph_of
from conformance.runner import _of_kind
from refcomp import Graph, ops, te
from refcomp.ops.memo import remembered, remembering
from refcomp.ops.summation import ordered
from refcomp.spec.graph import freeze, trace


def stages(graph):
    return freeze(graph.name, *trace(graph), graph.input_names, graph.output_names, ordered)


def test_every_operators_copy_has_its_stages():
    for case in _of_kind("operator"):
        wanted = stages(graph := graph_of(case)[0])
        with remembering():
            trace(graph)
            assert stages(graph) == wanted, case["name"]


def test_calls_that_only_look_alike_are_not_copied():
    def made():
        x, y = (te.placeholder((3,), name=name) for name in "xy")
        two, three = (ops.constant(np.float32(n)) for n in (2, 3))
        alike = [x + x, x + y, y + x, x + 0.0, x + -0.0, ops.power(x, two), ops.power(x, three), x * two, x * three]
        return stages(Graph.of([x, y], alike))

    wanted = made()
    with remembering():
        assert made() == wanted


def test_a_definition_runs_once_for_each_kind_of_call(monkeypatch):
    calls, define = [], ops.softmax.define
    monkeypatch.setattr(ops.softmax, "define", lambda *args: calls.append(args) or define(*args))
    with remembering():
        for length in (4, 4, 5):
            ops.softmax(ops.softmax(te.placeholder((length,))))
    assert len(calls) == 2


def test_weights_of_one_shape_are_of_one_kind_unless_the_definition_reads_them(monkeypatch):
    calls, define = [], ops.transpose.define
    monkeypatch.setattr(ops.transpose, "define", lambda *args: calls.append(args) or define(*args))
    weights = [ops.constant(np.float32([[n, 1]])) for n in (2, 3)]
    first = lambda w: w.constant.array[0, 0]  # noqa: E731
    with remembering():
        assert [ops.transpose(w).stage.inputs for w in weights] == [(w,) for w in weights] and len(calls) == 1
        firsts = [remembered(first, (w,)) for w in weights]
    assert firsts == [2, 3]
