"""A call that repeats the one before it skips Python's checks, and must still behave as that one did."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import onnx
import pytest

import refcomp
from refcomp import ops, te
from refcomp.runtime.kernel import Kernel

ROWS = np.arange(24, dtype=np.float32).reshape(4, 6)


@cache
def mirror():
    """C is A + B with each row reversed, through scratch."""
    a, b = (te.placeholder((te.var("n", bound=1 << 14), 6), name=name) for name in "AB")
    total = te.compute(a.shape, lambda i, j: a[i, j] + b[i, j], "S")
    func = te.create_prim_func([a, b, te.compute(a.shape, lambda i, j: total[i, 5 - j], "C")])
    return refcomp.build(refcomp.Schedule(func), "cpu")


def warm(kernel, *args):
    for _ in range(2):
        kernel(*args)
    return kernel


def session(signature, body):
    text = f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{ {body} }}'
    return refcomp.onnx.InferenceSession(onnx.parser.parse_model(text))


@pytest.mark.parametrize("rows", [4, 9000])
def test_a_repeated_call_takes_no_checks_in_python(monkeypatch, rows):
    x, out = np.resize(ROWS, (rows, 6)), np.zeros((rows, 6), np.float32)
    want = 3 * x[:, ::-1]
    for args in ((x, 2 * x), (x, 2 * x, out)):
        warm(mirror(), x, x, *[np.empty_like(x) for _ in args[2:]])
        with monkeypatch.context() as patch:
            patch.delattr(Kernel, "_call")
            first, second = mirror()(*args), mirror()(*args)
        assert np.array_equal(first, want) and np.array_equal(second, want)
        assert (first is out and second is out) if args[2:] else not np.shares_memory(first, second)


@pytest.mark.parametrize(
    "other",
    [ROWS[:3], ROWS.reshape(6, 4), ROWS[..., None], ROWS.astype(np.int32), ROWS.astype(">f4"), ROWS.tolist(), None],
)
def test_a_wrong_argument_is_still_refused(other):
    with pytest.raises(refcomp.Error, match="B"):
        warm(mirror(), ROWS, ROWS)(ROWS, other)


def test_views_overlaps_and_read_only_outputs_still_take_the_long_way():
    kernel, frozen = warm(mirror(), ROWS, ROWS, ROWS.copy()), ROWS.copy()
    frozen.flags.writeable = False
    with pytest.raises(refcomp.Error, match="read-only"):
        kernel(ROWS, ROWS, frozen)
    with pytest.raises(refcomp.Error, match="got 1 argument"):
        kernel(ROWS)
    for strided in (np.asfortranarray(ROWS), np.repeat(ROWS, 2, 1)[:, ::2]):
        assert np.array_equal(kernel(frozen, strided, ROWS.copy()), 2 * ROWS[:, ::-1])
    a = te.placeholder((6,), name="A")
    flip = refcomp.build(refcomp.Schedule(te.create_prim_func([a, te.compute((6,), lambda i: a[5 - i], "B")])))
    for shift in (-5, 0, 5):
        line = np.arange(16, dtype=np.float32)
        warm(flip, line[:6], line[:6].copy())(line[5:11], line[5 + shift : 11 + shift])
        assert line[5 + shift : 11 + shift].tolist() == [10, 9, 8, 7, 6, 5]


def test_an_update_happens_once_with_a_trap_and_a_left_out_output_starts_as_zeros():
    count = refcomp.build(
        refcomp.parse("""
        @T.prim_func
        def count(A: T.Buffer((2,), "int64"), B: T.Buffer((3,), "int64")):
            for i in range(2):
                B[A[i]] = B[A[i]] + 1
        """)
    )
    assert [count(np.array([0, 2])).tolist() for _ in range(4)] == [[1, 0, 1]] * 4
    with pytest.raises(refcomp.Trap):
        count(np.array([0, 3]))
    totals = np.zeros(3, np.int64)
    with pytest.raises(refcomp.Trap):
        warm(count, np.array([0, 1]), totals)(np.array([0, 3]), totals)
    assert totals.tolist() == [3, 2, 0]


def test_graphs_and_sessions_repeat_calls_too(monkeypatch):
    x = te.placeholder((4, 6), name="x")
    graph = warm(refcomp.build(refcomp.Graph.of(x, [-x, ops.reduce_sum(x, 1)])), ROWS)
    model = session("(float[n,6] idle, float[n,6] x, int64[1] at) => (float[1,6] y)", "y = Gather(x, at)")
    model.run(None, feeds := {"at": np.array([1]), "x": ROWS, "idle": -ROWS})
    for wrong, reason in (({"at": np.array([4])}, "out of bounds"), ({"idle": ROWS.T}, "idle"), ({"z": ROWS}, "z")):
        with pytest.raises(refcomp.Error, match=reason):
            model.run(None, feeds | wrong)
    monkeypatch.delattr(Kernel, "_call")
    assert [y.tolist() for y in graph(x=2 * ROWS)] == [(-2 * ROWS).tolist(), (2 * ROWS.sum(1)).tolist()]
    assert np.array_equal(model.run(None, feeds | {"at": np.array([3])})[0], ROWS[3:])


def test_an_input_whose_values_decide_a_shape_is_read_at_every_call():
    model = session("(float[4,6] x, int64[2] shape) => (float[a,b] y)", "y = Reshape(x, shape)")
    for shape in [(2, 12)] * 3 + [(3, 8)] * 3 + [(6, 4)]:
        assert model.run(None, {"x": ROWS, "shape": np.array(shape)})[0].shape == shape


def test_callers_that_overlap_each_have_their_own_scratch():
    def is_right(number):
        x = np.full((5000, 6), number, np.float32)
        return all((mirror()(x, x) == 2 * number).all() for _ in range(20))

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(is_right, range(16)))


def test_calls_and_misses_leak_nothing():
    x, out, kernel = ROWS.copy(), ROWS.copy(), mirror()
    for args in ((x, x), (x, x, out), (x, x, x)):
        warm(kernel, *args)
        gc.collect()
        counts = [sys.getrefcount(x), sys.getrefcount(out)]
        tracemalloc.start()
        for _ in range(2000):
            x.fill(1)
            kernel(*args)
        gc.collect()
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert grown < 8000 and [sys.getrefcount(x), sys.getrefcount(out)] == counts
