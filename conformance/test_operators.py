"""Each graph operator on every back end, against NumPy or values worked out by hand; and the checks that refuse it."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import refcomp
from conformance.graphs import graph_of
from conformance.runner import assert_right, cases

REFERENCES = {"np": np, "ml": ml_dtypes, "math": math, "windows": np.lib.stride_tricks.sliding_window_view}
"""All that `want` may use, besides the case's arrays."""


def listed(results):
    return results if isinstance(results, tuple | list) else [results]


@cases("operator")
def test_operator(case, machine):
    graph, inputs, constants = graph_of(case)
    kernel = machine.build(graph)
    assert refcomp.parse(str(graph)) == graph
    wanted = listed(eval(case["want"], REFERENCES | inputs | constants))
    for name, got, want in zip(graph.output_names, listed(kernel(**inputs)), wanted, strict=True):
        assert_right(name, got, np.asarray(want), case)


@cases("check")
def test_check(case):
    with pytest.raises(refcomp.InvalidProgram, match=rf"\b{re.escape(case['breaks'])}: "):
        graph_of(case)
