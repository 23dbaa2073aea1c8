"""Hard use of a target: many threads, awkward arrays, huge tensors and odd names. `xp` is NumPy or CuPy."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import refcomp

THREADS = 8
NAMES = [
    *('say "hi"', "it's", "two\nlines\r", "*/ /* // ;", "back\\slash\\", "nul\0", "%0 @f {x} $y %s ??/", "", "0", "-"),
    *("</script><!--", "int", "for", "T", "self", "threadIdx", "__global__", "main", "NULL", "entry", "None"),
    *("Ωμέγα", "变量", "имя", "שם\u202e", "🙂", "ﬁ", "fi", "line\u2028end", "\ud800", "x" * 3000),
]


def in_child(function, *args, memory=None, seconds=120):
    """What a function of a test module prints in a new process, which has only so many bytes and seconds of CPU."""
    root = Path(__file__).parents[1]
    name = ".".join(Path(function.__code__.co_filename).relative_to(root).with_suffix("").parts)
    script = f"""
import resource, {name} as module
resource.setrlimit(resource.RLIMIT_CPU, ({seconds}, {seconds}))
resource.setrlimit(resource.RLIMIT_AS, ({memory or -1}, {memory or -1}))
module.{function.__name__}(*{args!r})
"""
    settings = {"PYTHONPATH": str(root), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-X", "faulthandler", "-c", script]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=60 + 5 * seconds)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout[-1000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def at_once(work):
    """`work(number)` in each of the threads, which start together and switch often."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def begin(number):
        start.wait()
        return work(number)

    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(begin, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def numbers(*shape, seed=0, dtype="float32"):
    """Small enough that sums of them are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def same(got, want):
    np.testing.assert_array_equal(*(x.get() if hasattr(x, "get") else x for x in (got, want)), strict=True)


def onnx_model(nodes, inputs, outputs, weights=()):
    """Of float tensors. `inputs` and `outputs` give shapes by name."""
    from onnx import TensorProto, helper

    ports = [[helper.make_tensor_value_info(x, TensorProto.FLOAT, side[x]) for x in side] for side in (inputs, outputs)]
    graph = helper.make_graph(nodes, "g", *ports, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def as_func(inputs, output):
    return refcomp.te.create_prim_func([*inputs, output])


def as_graph(inputs, output):
    return refcomp.Graph.of(inputs, output)


def layer(kind, width):
    """relu(x @ w), for up to 40 rows of x."""
    te, ops = refcomp.te, refcomp.ops
    x, w = te.placeholder((te.var("n", bound=40), width), name="x"), te.placeholder((width, 24), name="w")
    return kind([x, w], ops.relu(x @ w))


def check_layer(kernel, width, rows, seed=0):
    x, w = numbers(rows, width, seed=seed), numbers(width, 24, seed=seed + 1)
    same(kernel(x, w), np.maximum(x @ w, 0))


def build_and_call_at_once(target, widths=2):
    """Each thread builds a func or a graph, which some others build too, and then calls everyone's."""
    built = {}

    def work(number):
        width = 16 + number // 2 % widths
        program = refcomp.parse(str(layer((as_func, as_graph)[number % 2], width)))
        built[number] = refcomp.build(program, target, threads=2), width
        for turn in range(12):
            for kernel, width in list(built.values()):
                check_layer(kernel, width, 20 + turn // 4, seed=100 * number + turn)

    at_once(work)


def share_a_session(target, lengths=(1, 5, 40, 0)):
    """Threads meet new shapes while others repeat old ones. Each range of them is compiled once."""
    from onnx import helper

    nodes = [helper.make_node("Relu", ["x"], ["r"]), helper.make_node("ReduceSum", ["r"], ["y"], keepdims=0)]
    session = refcomp.onnx.InferenceSession(onnx_model(nodes, {"x": ["n", 3]}, {"r": None, "y": None}), target=target)

    def work(number):
        for turn in range(60):
            x = numbers(lengths[(number + turn // 3) % len(lengths)], 3, seed=100 * number + turn)
            r, y = session.run(None, {"x": x})
            same(r, np.maximum(x, 0))
            same(y, np.maximum(x, 0).sum())

    at_once(work)
    assert session.kernel.compiled == len(lengths)


def layouts(xp, values):
    """Writable arrays that equal the matrix `values`, by the name of how they lie in memory."""
    (rows, columns), dtype = values.shape, values.dtype
    found = {
        "plain": xp.empty(values.shape, dtype),
        "strided": xp.empty((2 * rows, 3 * columns), dtype)[::2, 1::3],
        "reversed": xp.empty(values.shape, dtype)[::-1, ::-1],
        "column-major": xp.empty((columns, rows), dtype).T,
        "one element in": xp.empty(values.size + 1, dtype)[1:].reshape(values.shape),
    }
    if xp is np:  # CuPy's own kernels cannot touch these
        found["one byte in"] = np.empty(values.nbytes + 1, np.uint8)[1:].view(dtype).reshape(values.shape)
        found["a field"] = np.empty(values.shape, [("tag", "u1"), ("value", dtype)])["value"]
        found["a subclass"] = np.empty(values.shape, dtype).view(np.recarray)
    for array in found.values():
        array[...] = xp.asarray(values)
    return found


def awkward_arrays(target, xp, kind, dtype="float32"):
    """y = x reversed + z. Each awkward call follows two plain ones, so that the fast entry sees it first."""
    te = refcomp.te
    x, z = (te.placeholder((te.var("n", bound=32), 48), dtype, name) for name in "xz")
    y = te.compute(x.shape, lambda i, j: x[x.shape[0] - 1 - i, 47 - j] + z[i, j], "y")
    kernel = refcomp.build(kind([x, z], y), target)
    a, b = numbers(9, 48, dtype=dtype), numbers(9, 48, seed=1, dtype=dtype)
    want, plain = a[::-1, ::-1] + b, [xp.asarray(each) for each in (a, b, np.zeros_like(a))]

    def call(*arrays):
        for _ in range(2):
            same(kernel(*plain[: len(arrays)]), want)
        return kernel(*arrays)

    for array in layouts(xp, a).values():
        same(call(array, plain[1]), want)
        same(kernel(array, array), a[::-1, ::-1] + a)
    same(call(plain[0], xp.broadcast_to(plain[1][0], a.shape)), a[::-1, ::-1] + b[0])
    for _ in range(3):
        same(kernel(plain[0][:0], plain[1][:0]), want[:0])
    frozen = np.frombuffer(a.tobytes(), dtype).reshape(a.shape)
    same(call(frozen, b), want)
    with pytest.raises(refcomp.Error, match=f"x must be {dtype}, but it is >"):
        call(a.astype(a.dtype.newbyteorder()), b)
    if kind is as_graph:
        return
    for array in layouts(xp, np.zeros_like(a)).values():
        assert call(*plain[:2], array) is array
        same(xp.asarray(array), want)
    for shift in (0, 1, 48, a.size - 1):
        room = xp.zeros(2 * a.size, dtype)
        source, result = room[: a.size].reshape(a.shape), room[shift : shift + a.size].reshape(a.shape)
        source[...] = plain[0]
        same(call(source, plain[1], result), want)
    with pytest.raises(refcomp.Error, match="y is an output, but its array is read-only"):
        call(a, b, frozen)
    same(frozen, a)
    for strides in ((0, a.itemsize), (a.itemsize, a.itemsize)):
        with pytest.raises(refcomp.Error, match="y is an output, but its array is broadcast or overlaps itself"):
            call(*plain[:2], xp.lib.stride_tricks.as_strided(xp.zeros_like(plain[0]), a.shape, strides))


ROWS, COLUMNS = 2**16 + 1, 2**15 + 3
_PICKED = np.array([ROWS - 1, 0, ROWS - 2, 2**15, ROWS - 3])
HUGE_JOBS = ["elementwise", "flat", "rows", "columns", "total", "transpose", "gather"]


def huge_matrix(xp):
    """An int8 matrix of more than 2^31 elements, and the vectors u and v of which it is the outer sum."""
    u, v = (np.random.default_rng(n).integers(-50, 51, n).astype("int8") for n in (ROWS, COLUMNS))
    return xp.asarray(u)[:, None] + xp.asarray(v), u, v


def huge_job(target, kind, job, xp, matrix):
    """One operator on a `huge_matrix`. The expected values follow from its two vectors."""
    te, ops, (a, u, v) = refcomp.te, refcomp.ops, matrix
    x, flat = te.placeholder(a.shape, "int8", "x"), te.placeholder((a.size,), "int8", "x")
    wide_u, wide_v = u.astype("int64"), v.astype("int64")

    def run(inputs, output, *arrays):
        return refcomp.build(kind(inputs, output), target)(*arrays)

    def is_outer_sum(y, down, across):
        assert y.shape == (len(down), len(across))
        down, across = xp.asarray(down), xp.asarray(across)
        for start in range(0, len(down), 2048):
            assert bool((y[start : start + 2048] == down[start : start + 2048, None] + across).all()), start

    match job:
        case "elementwise":
            is_outer_sum(run([x], x + 1, a), u + 1, v)
        case "flat":
            is_outer_sum(run([flat], -flat, a.reshape(-1)).reshape(a.shape), -u, -v)
        case "transpose":
            is_outer_sum(run([x], ops.transpose(x), a), v, u)
        case "rows":
            same(run([x], ops.reduce_max(x, 1), a), u + v.max())
        case "columns":
            same(run([x], ops.reduce_sum(x, 0), a), (wide_u.sum() + ROWS * wide_v).astype("int8"))
        case "total":
            total = COLUMNS * wide_u.sum() + ROWS * wide_v.sum()
            same(run([flat], ops.reduce_sum(flat), a.reshape(-1)), total.astype("int8"))
        case "gather":
            at, places = te.placeholder(_PICKED.shape, "int64", "at"), _PICKED * COLUMNS + 7
            is_outer_sum(run([x, at], ops.gather(x, at), a, xp.asarray(_PICKED)), u[_PICKED], v)
            same(run([flat, at], ops.gather(flat, at), a.reshape(-1), xp.asarray(places)), u[_PICKED] + v[7])


def oddly_named(kind, names=NAMES):
    """Row sums of several inputs, looked up. Each name is an input's, and some serve for all else that has one."""
    te, last = refcomp.te, len(names) - 1
    size, at = te.var(names[0], bound=8), te.placeholder((3,), "int64", "at")
    inputs, k = [te.placeholder((size, 4), name=name) for name in names], te.reduce_axis((0, 4), names[min(1, last)])
    rows = te.compute((size,), lambda i: te.sum(sum(x[i, k] for x in inputs), k), names[min(2, last)])
    y = te.compute((3,), lambda *i: rows[at[i]], names[min(3, last)], varargs_names=[names[last]])
    if kind is as_func:
        return te.create_prim_func([at, *inputs, y], name=names[last // 2])
    return refcomp.Graph.of([at, *inputs], {names[0]: y}, names[last // 2])


def check_oddly_named(kernel, names=NAMES):
    arrays = [numbers(5, 4, seed=seed) for seed in range(len(names))]
    same(kernel(np.array([4, 0, 2]), *arrays), sum(arrays).sum(1)[[4, 0, 2]])
    with pytest.raises(refcomp.Trap):
        kernel(np.array([4, 5, 2]), *arrays)
