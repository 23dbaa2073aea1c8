"""A reduction with no terms gives its starting value, on every target and after any steps."""

import random

import numpy as np
import pytest

import refcomp
from conformance.random_steps import steps
from refcomp import ops, te
from refcomp.driver.compiler import Compiler

STALE = 77
TARGETS = ["interp", "cpu", "cuda -arch=sm_90", "cortex-m4"]


def built(program, target, **options):
    """A kernel. Code for a card or an Arm core is lowered, and then interpreted."""
    if target in ("interp", "cpu"):
        return refcomp.build(program, target, **options)
    return refcomp.build(refcomp.lower(program, target, **options), "interp")


def integers(*shape, dtype="int32"):
    return np.random.default_rng(0).integers(1, 4, shape).astype(dtype)


def affine(epilogue):
    """`A @ B + D`, and then `- 1`. The sum starts from D, and may have no terms."""
    n = te.var("n", bound=64)
    a, b, d = (te.placeholder(shape, "int32", name) for shape, name in (((6, n), "A"), ((n, 4), "B"), ((6, 4), "D")))
    k = te.reduce_axis((0, n), "k")
    c = te.compute((6, 4), lambda i, j: te.sum(a[i, k] * b[k, j], k, init=d[i, j]), "C")
    return te.create_prim_func([a, b, d, te.compute((6, 4), lambda i, j: c[i, j] - 1, "O") if epilogue else c])


def check_affine(kernel, epilogue):
    for n in (0, 5):
        a, b, d = integers(6, n), integers(n, 4), integers(6, 4)
        assert kernel(a, b, d, np.full((6, 4), STALE, "int32")).tolist() == (a @ b + d - epilogue).tolist()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_each_reducer_gives_its_identity_under_the_default_rules(target, strict):
    x = te.placeholder((3, te.var("n", bound=512)), name="x")
    k = te.reduce_axis((0, x.shape[1]), "k")
    folds = [te.compute((3,), lambda i, fold=fold: fold(x[i, k], k)) for fold in (te.sum, te.prod, te.max, te.min)]
    kernel = built(te.create_prim_func([x, *folds]), target, strict=strict)
    for array in (integers(3, 0, dtype="float32"), integers(3, 5, dtype="float32")):
        want = array.sum(1), array.prod(1), array.max(1, initial=-np.inf), array.min(1, initial=np.inf)
        np.testing.assert_array_equal(kernel(array, *np.full((4, 3), STALE, "float32")), want)


@pytest.mark.parametrize("target", TARGETS)
def test_a_tiled_product_with_an_epilogue(target):
    check_affine(built(affine(epilogue=True), target), epilogue=True)


def test_a_sum_that_may_be_empty_gets_the_rules_of_one_that_is_not():
    def report(length):
        a, b = te.placeholder((128, length), "float16", "a"), te.placeholder((length, 128), "float16", "b")
        return Compiler.create("cuda -arch=sm_80").schedule(te.create_prim_func([a, b, a @ b]))

    assert [(line.stage, line.rule) for line in report(te.var("n", bound=8) * 64).report] == [
        (line.stage, line.rule) for line in report(512).report
    ]


SPLIT = 'k0, k1 = sch.split("k", [None, 4])\n'
SCHEDULES = {
    "split": SPLIT + 'sch.reorder(k0, "j")\nsch.vectorize("j")',
    "split into constants": 'sch.split("k", [8, 8])',
    "decompose": 'sch.decompose_reduction("C", "j")',
    "decompose within the sum": SPLIT + 'sch.reorder(k0, "j")\nsch.decompose_reduction("C", "j")',
    "rfactor of the lanes": SPLIT + "sch.rfactor(k1, 0)",
    "rfactor of the chunks": SPLIT + "sch.rfactor(k0, 0)",
    "cache_write": 'sch.reverse_compute_at(sch.cache_write("C", 0, "local"), "i")',
    "blockize": SPLIT + "sch.blockize(k1)",
    "pad_einsum": 'sch.pad_einsum("C", [4, 4, 4])',
    "across threads": SPLIT + 'sch.bind("i", "blockIdx.x")\nsch.bind(k1, "threadIdx.x")',
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_steps_keep_the_starting_value(name):
    (sch := refcomp.Schedule(affine(epilogue=False), replay=False)).run(SCHEDULES[name])
    for target in TARGETS[:3]:
        check_affine(built(refcomp.parse(str(sch.func)), target), epilogue=False)


def test_random_steps_keep_the_starting_value():
    taken = 0
    for seed in range(16):
        sch, gpu, epilogue = refcomp.Schedule(affine(seed % 2), replay=False, seed=0), seed % 4 > 1, seed % 2
        for line in steps(sch, random.Random(seed), gpu, "chain"):
            try:
                sch.run(line)
            except refcomp.ScheduleError:
                continue
            taken += 1
        check_affine(built(sch, "interp"), epilogue)
    assert taken > 50


def test_a_loop_that_may_be_empty_is_not_fused_with_one_that_picks_the_element():
    sch = refcomp.Schedule(affine(epilogue=False))
    sch.reorder("k", "j")
    with pytest.raises(refcomp.ScheduleError, match='"C" has no terms where n < 1'):
        sch.fuse("k", "j")


def test_what_the_init_reads_is_not_copied_to_a_buffer_that_may_be_empty():
    sch = refcomp.Schedule(affine(epilogue=False))
    with pytest.raises(refcomp.ScheduleError, match="no terms, but its init reads D"):
        sch.reindex_cache_read("C", "D", "global", lambda i, j, k: (i, j, k))
    sch.reindex_cache_read("C", "D", "global", lambda i, j, k: (j, i))
    check_affine(built(sch, "interp"), epilogue=False)


PRODUCT = """
@T.prim_func
def main(A: T.Buffer((4,), "int32"), ends: T.Buffer((5,), "int32"), P: T.Buffer((4,), "int32")):
    for i in range(4):
        for k in range({terms}):
            with T.sblock("P"):
                vi, vk = T.axis.remap("SR", [i, k])
                T.where({guard})
                with T.init():
                    P[vi] = P[vi] - 76
                P[vi] = P[vi] * A[vk]
"""


@pytest.mark.parametrize("target", TARGETS[:3])
@pytest.mark.parametrize(
    ("terms", "guard", "want"),
    [
        ("0", "True", [1, 1, 1, 1]),
        ("i", "True", [1, 2, 6, 30]),
        ("i, 2", "True", [6, 3, 1, 1]),
        ("4", "k < i", [1, 2, 6, 30]),
        ("0", "i < 2", [1, 1, STALE, STALE]),
        ("ends[i], ends[i + 1]", "True", [1, 6, 1, 35]),
    ],
)
def test_an_init_runs_once_whatever_makes_the_terms_run_out(terms, guard, want, target):
    kernel = built(refcomp.parse(PRODUCT.format(terms=terms, guard=guard)), target)
    assert kernel(np.int32([2, 3, 5, 7]), np.int32([0, 0, 2, 2, 4]), np.full(4, STALE, "int32")).tolist() == want


@pytest.mark.parametrize(("guard", "want"), [("k < i", [1, 2, 2, 2]), ("k < 0", [1] * 4), ("k >= 1", [STALE] * 4)])
def test_a_step_that_simplifies_a_guard_keeps_a_limit_on_the_terms(guard, want):
    sch = refcomp.Schedule(refcomp.parse(PRODUCT.format(terms=1, guard=guard)))
    sch.split("i", [None, 2])
    assert (
        built(sch, "interp")(np.int32([2, 3, 5, 7]), np.zeros(5, "int32"), np.full(4, STALE, "int32")).tolist() == want
    )


@pytest.mark.parametrize("target", TARGETS[:2])
def test_a_reduction_over_tuples_and_one_over_a_prefix(target):
    x = te.placeholder((te.var("n", bound=8),), name="x")
    before = te.compute(x.shape, lambda i: te.prod(x[k := te.reduce_axis((0, i))], k))
    k = te.reduce_axis((0, x.shape[0]))
    both = te.comm_reducer(lambda a, b: (a[0] + b[0], a[1] * b[1]), lambda *dtypes: (0, 1))
    kernel = built(te.create_prim_func([x, before, *te.compute((), lambda: both((x[k], x[k]), k))]), target)
    assert [y.tolist() for y in kernel(np.float32([2, 3, 4]))] == [[1, 2, 6], 9, 24]
    assert [y.tolist() for y in kernel(np.float32([]))] == [[], 0, 1]


def test_a_graph_gives_the_identity():
    x = te.placeholder((3, te.var("n", bound=64)), name="x")
    model = refcomp.build(refcomp.Graph.of([x], [ops.reduce_prod(x, 1), ops.reduce_max(x, 1) - 1]))
    assert [y.tolist() for y in model(np.ones((3, 0), "float32"))] == [[1] * 3, [-np.inf] * 3]
