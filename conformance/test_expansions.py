"""Each expansion equals the plain definition of its operator over the reals, and stays within its error."""

import numpy as np

import refcomp
from conformance.graphs import graph_of
from conformance.runner import all_cases, cases
from conformance.test_rewrites import assert_close
from refcomp.graph.expansions import EXPANSIONS
from refcomp.graph.fusion import fuse
from refcomp.ops.summation import ordered
from refcomp.spec.graph import freeze, trace


def test_every_expansion_has_a_case():
    found = {case["expansion"] for _, case in all_cases() if "expansion" in case}
    assert found == {operator.name for operator in EXPANSIONS}


@cases("expansion")
def test_expansion(case):
    graph, arrays, _ = graph_of(case)
    assert case["expansion"] in [node.callee for node in graph.nodes]
    plain = freeze(graph.name, *trace(graph), graph.input_names, graph.output_names, ordered)  # a func for each stage
    with np.testing.assert_no_warnings():  # as a replay that is undecided gives
        kernels = fuse(graph, check=True)
    assert_close(refcomp.build(kernels, "interp"), plain, arrays, case)
