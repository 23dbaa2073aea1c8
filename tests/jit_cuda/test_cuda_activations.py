"""The GPU's forms of GELU and the sigmoid, on every 16-bit operand, against float64."""

import math

import ml_dtypes
import numpy as np
import pytest

import refcomp
from refcomp import Graph, ops, te
from tests.cuda_support import run


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


FUNCTIONS = {
    "gelu": (ops.gelu, lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2),
    "tanh": (lambda x: ops.gelu(x, "tanh"), lambda x: x * logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    "sigmoid": (ops.sigmoid, logistic),
}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_activation_is_within_a_little_over_half_a_step(name, dtype):
    (operator, exact), values = FUNCTIONS[name], np.arange(1 << 16, dtype=np.uint16).view(dtype)
    x = te.placeholder(values.shape, values.dtype, "x")
    kernel = refcomp.build(Graph.of(x, operator(x)), "cuda")
    assert "ex2_approx(" in kernel.source.partition('extern "C"')[2]
    with np.errstate(all="ignore"):
        got, want = run(kernel, values).astype(np.float64), exact(values.astype(np.float64))
    steps = ml_dtypes.finfo(dtype)
    # Below 1e-7 float32's own formula has cancelled to nothing.
    least = max(float(steps.smallest_subnormal) * 0.6, 1e-37 if name == "sigmoid" else 1e-8)
    np.testing.assert_allclose(got, want, rtol=0.6 * float(steps.eps), atol=least)


def test_a_strict_build_keeps_the_exact_functions():
    x = te.placeholder((64,), "float16", "x")
    kernel = refcomp.build(Graph.of(x, ops.gelu(ops.sigmoid(x))), "cuda", strict=True)
    assert "ex2_approx(" not in kernel.source.partition('extern "C"')[2]
