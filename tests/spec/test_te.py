"""`te`, called as TVM's users call it."""

import re
from pathlib import Path

import numpy as np
import pytest

import refcomp
from refcomp import InvalidProgram, te

RNG = np.random.default_rng(0)


def run(tensors, *arrays):
    return refcomp.build(te.create_prim_func(tensors), "interp")(*arrays)


def integers(*shape, dtype="float32"):
    return RNG.integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize(("left", "right"), [("int8", "float32"), ("float16", "float32"), ("int8", "int32")])
def test_a_dot_brings_its_operands_to_one_type(left, right):
    a, b, k = te.placeholder((5,), left, "a"), te.placeholder((5,), right, "b"), te.reduce_axis((0, 5), "k")
    mixed, halved = te.compute((), lambda: te.dot(a[k], b[k], k)), te.compute((), lambda: te.dot(0.5, b[k], k))
    x, y = integers(5, dtype=left), integers(5, dtype=right)
    total, half = run([a, b, mixed, halved], x, y)
    assert (total.dtype, total, half) == (right, x.astype(right) @ y, y.sum() / 2)


def test_a_reduction_is_the_func_that_tvm_prints():
    a = te.placeholder((2, 3), name="A")
    k = te.reduce_axis((0, 3), "k")
    b = te.compute((2,), lambda i: te.sum(a[i, k], axis=k), name="B")
    printed = """
        @T.prim_func(s_tir=True)
        def main(A: T.Buffer((2, 3), "float32"), B: T.Buffer((2,), "float32")):
            for i, k in T.grid(2, 3):
                with T.sblock("B"):
                    v_i, v_k = T.axis.remap("SR", [i, k])
                    with T.init():
                        B[v_i] = T.float32(0.0)
                    B[v_i] = B[v_i] + A[v_i, v_k]
    """
    assert te.create_prim_func([a, b], "int64") == refcomp.parse(printed)


def test_a_padded_convolution_with_size_parameters():
    n = te.var("n")
    a, w = te.placeholder((n,), "int8", "A"), te.placeholder((3,), "int8", "W")
    padded = te.compute((n + 2,), lambda i: te.if_then_else(te.all(i >= 1, i <= n), a[i - 1], te.const(0, "int8")))
    r = te.reduce_axis((-1, 2), name="r")
    b = te.compute(a.shape, lambda i: te.sum(padded(i + r.var + 1).astype("int32") * w[r + 1], axis=[r]))
    x, y = integers(7, dtype="int8") * 13, integers(3, dtype="int8") * 11
    want = np.correlate(x.astype("int32"), y.astype("int32"), "same")
    np.testing.assert_array_equal(run([n, a, w, b], x, y), want, strict=True)


def test_a_range_that_depends_on_the_element_may_be_empty():
    a = te.placeholder((5,))

    def before(i):
        k = te.reduce_axis((0, i))
        return te.max(a[k], axis=k)

    x = integers(5)
    np.testing.assert_array_equal(run([a, te.compute((5,), before)], x), [-np.inf, *np.maximum.accumulate(x)[:-1]])


def test_where_and_init():
    a, k = te.placeholder((4, 6)), te.reduce_axis((0, 6))
    b = te.compute((4,), lambda i: te.sum(a[i, k], axis=k, where=k % 2 == 0, init=a[i, 1]))
    x = integers(4, 6)
    np.testing.assert_array_equal(run([a, b], x), x[:, ::2].sum(1) + x[:, 1])


def test_reducers_of_ones_own():
    def better(x, y):
        return tuple(te.if_then_else(x[1] >= y[1], *pair) for pair in zip(x, y, strict=True))

    argmax = te.comm_reducer(better, lambda t0, t1: (te.const(-1, t0), te.min_value(t1)), name="argmax")
    product = te.comm_reducer(lambda x, y: x * y, lambda t: te.const(1, dtype=t))
    a, k = te.placeholder((4, 6)), te.reduce_axis((0, 6))
    place, top = te.compute((4,), lambda i: argmax((k.var, a[i, k]), axis=k), name="T")
    x = integers(4, 6)
    got = run([a, place, top, te.compute((4,), lambda i: product(a[i, k], axis=k))], x)
    for result, want in zip(got, (x.argmax(1), x.max(1), x.prod(1)), strict=True):
        np.testing.assert_array_equal(result, want, strict=True)


@pytest.mark.parametrize(
    ("element", "want"),
    [
        (lambda x: te.if_then_else(x > 0, 1, 0), lambda x: (x > 0).astype("int32")),
        (lambda x: 7, lambda x: np.full(x.shape, 7, "int32")),
        (lambda x: te.const(1) + x.astype("int8"), lambda x: x.astype("int32") + 1),
        (lambda x: te.max(x, 0), lambda x: np.maximum(x, 0)),
        (lambda x: te.min(x, 3.0, -x), lambda x: -abs(x)),
        (lambda x: x.equal(2), lambda x: x == 2),
        (lambda x: x**2 / np.float32(4), lambda x: x * x / 4),
        (lambda x: x.astype("int32") // 4 % 3, lambda x: x.astype("int32") // 4 % 3),
        (lambda x: te.truncdiv(x.astype("int32"), 4), lambda x: (x / 4).astype("int32")),
        (lambda x: te.logaddexp(x * 50, x), lambda x: np.logaddexp(x * 50, x)),
        (lambda x: te.any(te.isnan(x / x), te.isinf(1 / (x - 1))), lambda x: (x == 0) | (x == 1)),
    ],
)
def test_expressions_have_tvms_types_and_values(element, want):
    a, x = te.placeholder((19,)), np.arange(-9, 10, dtype="float32")
    got = run([a, te.compute(a.shape, lambda *at: element(a[at]), varargs_names=["p"])], x)
    np.testing.assert_allclose(got, want(x), rtol=1e-6, strict=True)


def test_a_question_about_a_small_size_is_settled_by_trying_each():
    n = te.var("n", bound=100)
    assert n // 2 * 2 <= n
    with pytest.raises(InvalidProgram, match="do not settle"):
        bool(n // 2 * 2 == n)


def test_the_docs_list_the_public_names():
    page = (Path(__file__).parents[2] / "docs/reference/operators.md").read_text("utf-8")
    table = page.partition("| kind | names |")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) == set(dir(te))


A, K = te.placeholder((4, 6), name="A"), te.reduce_axis((0, 6), "k")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: te.compute((4,), lambda i: A[i]), "2 axes, but is given 1"),
        (lambda: te.compute((4,), lambda i, j: A[i, j]), "takes 2 indices"),
        (lambda: te.compute((4,), lambda i: A[i, 0] if A[i, 1] > 0 else 0), "te.if_then_else"),
        (lambda: te.compute((4,), lambda i: te.sum(A[i, K], K) + 1), "whole body"),
        (lambda: te.compute((4,), lambda i: A[i, 0] * te.sum(A[i, K], K)), "whole body"),
        (lambda: te.compute((4,), lambda i: te.sum(A[i, K], [i])), "te.reduce_axis"),
        (lambda: te.compute((4,), lambda i: A[i, A[i, 0]]), "must be an integer"),
        (lambda: te.create_prim_func([te.compute((4,), lambda i: A[i, 0])]), "placeholder A"),
        (lambda: te.create_prim_func([A, te.compute((4,), lambda i: A[i, K])]), "variable k"),
        (lambda: te.placeholder((-1,)), "negative"),
        (lambda: te.placeholder((1,), "float8"), "unknown dtype"),
        (lambda: te.reduce_axis(6), r"\(start, stop\)"),
        (lambda: te.reduce_axis((0, "n")), "not a str"),
        (lambda: te.reinterpret("int32", None), "not a NoneType"),
        (lambda: te.var("x", "float32"), "integer dtype"),
        (lambda: te.exp(), "no operand"),
        (lambda: te.sum([], K), "takes an expression"),
        (lambda: te.dot("a", None, K), "not a str"),
        (lambda: te.stages([A, None]), "takes a tensor"),
        (lambda: refcomp.ops.constant([[1], [1, 2]]), "rectangular"),
        (lambda: refcomp.ops.constant(300, "int8"), "fit its dtype"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(InvalidProgram, match=words):
        mistake()
