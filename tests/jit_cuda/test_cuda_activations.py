"""The GPU's forms of GELU and the sigmoid, against float64. A larger scale takes every 16-bit operand."""

import math
import os

import ml_dtypes
import numpy as np
import pytest

import refcomp
from refcomp import Graph, ops, te
from tests.cuda_support import run

SCALE = int(os.environ.get("REFCOMP_TEST_SCALE", "1"))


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
    (operator, exact), values = (
        FUNCTIONS[name],
        np.arange(0, 1 << 16, 1 if SCALE > 1 else 32, dtype=np.uint16).view(dtype),
    )
    values = values[values.astype(np.float32) > -np.inf]  # the others give NaN, whose bits are any
    x = te.placeholder(values.shape, values.dtype, "x")
    kernel = refcomp.build(Graph.of(x, operator(x)), "cuda")
    assert "_approx" in str(kernel.program)
    with np.errstate(all="ignore"):
        got, want = run(kernel, values).astype(np.float64), exact(values.astype(np.float64))
    steps = ml_dtypes.finfo(dtype)
    # GELU's own formula adds 1 to what is nearly -1, in float32.
    least = max(float(steps.smallest_subnormal) * 0.6, 1e-37 if name == "sigmoid" else 2e-7)
    np.testing.assert_allclose(got, want, rtol=0.6 * float(steps.eps), atol=least)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_activation_joins_a_matmul_and_passes_its_replay(name):
    x, w = te.placeholder((2, 5, 8), "float16", "x"), te.placeholder((8, 8), "float16", "w")
    program = refcomp.lower(Graph.of([x, w], FUNCTIONS[name][0](x @ w)), "cuda", check=True)
    assert len(program.funcs) == 1


def test_a_strict_build_keeps_the_exact_functions():
    x = te.placeholder((64,), "float16", "x")
    kernel = refcomp.build(Graph.of(x, ops.gelu(ops.sigmoid(x))), "cuda", strict=True)
    assert "_approx" not in str(kernel.program)
