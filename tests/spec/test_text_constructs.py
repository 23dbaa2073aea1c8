"""What TVMScript has and the IR lacks: jumps, vectors, pointers, calls and atomics. Each is held to plain Python."""

import math
import random
import textwrap

import numpy as np
import pytest

import refcomp
from refcomp import InvalidProgram, parse, tvm
from refcomp.interp import reference
from refcomp.script import ir as I
from refcomp.script import tir as T
from refcomp.spec import ir

X = [3, -1, 4, 0, 5, -9, 2, 6]
PARAMS = 'X: T.Buffer((8,), "int32"), Y: T.Buffer((8,), "int32")'


def program(body, before="", params=PARAMS):
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return f"{textwrap.dedent(before)}\n@T.prim_func\ndef main({params}):\n{body}"


def kernels(func):
    """The func on the interpreter and a CPU, and as it is lowered for a GPU."""
    assert parse(str(func)) == func
    on_gpu = refcomp.lower(func, "cuda -arch=sm_80")
    return [refcomp.build(func, "interp"), refcomp.build(func, "cpu"), refcomp.build(on_gpu, "interp")]


def check(func, want):
    for kernel in kernels(func):
        kernel(np.int32(X), y := np.zeros(8, np.int32))
        assert y.tolist() == want + [0] * (8 - len(want))


def random_jumps(rng, depth, names):
    """Lines that mean the same in Python and in TVMScript."""
    lines = []
    for _ in range(rng.randint(1, 3)):
        at = f"({' + '.join([*names, str(rng.randrange(8))])}) % 8"
        test, name = f"(X[{at}] + Y[0]) % 3 == {rng.randrange(3)}", f"i{depth}"
        kind = rng.choice(["store", "jump", "jump"] + ["if", "for", "for", "while"] * (depth < 3))
        if kind == "store":
            lines += [f"Y[{at} % 4] = (Y[0] * 3 + X[{at}]) % 101", "Y[0] += 1"]
        elif kind == "jump":
            jump = rng.choice(["break", "continue"] * 2 * bool(names) + [f"return Y[0] + {at}"])
            lines += [f"if {test}:", "    Y[1] += 1", f"    {jump}"]
        else:
            inner = [f"    {x}" for x in random_jumps(rng, depth + 1, names if kind == "if" else [*names, name])]
            if kind == "if":
                lines += [f"if {test}:", *inner, "else:", *(f"    {x}" for x in random_jumps(rng, depth + 1, names))]
            elif kind == "for":
                lines += [f"for {name} in range({rng.choice(['4', '5, 0, -2', f'X[{at}]'])}):", *inner]
            else:
                lines += [f"Y[{depth + 5}] = 0", f"while Y[{depth + 5}] < 3 and Y[4] < 40:"]
                lines += [f"    {name} = Y[{depth + 5}]", f"    Y[{depth + 5}] += 1", "    Y[4] += 1", *inner]
    return lines


@pytest.mark.parametrize("seed", range(20))
def test_jumps_mean_what_pythons_do(seed):
    body = "\n".join([*random_jumps(random.Random(seed), 0, []), "return -1"])
    names, want = {}, [0] * 8
    exec("def main(X, Y):\n" + textwrap.indent(body, "    "), names)
    returned, func = names["main"](X, want), parse(program(body))
    arrays = [np.int32(X), np.zeros(8, np.int32), np.zeros((), np.int32)]
    reference.run(func, arrays, {})
    assert (arrays[1].tolist(), arrays[2]) == (want, returned)
    for kernel in kernels(func) if seed < 4 else ():
        found = kernel(np.int32(X), y := np.zeros(8, np.int32))
        assert (y.tolist(), found[-1] if isinstance(found, tuple) else found) == (want, returned)


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("for i in range(2**31 - 1):\n if X[i] == 0:\n  break\n Y[i] = i + 1", [1, 2, 3]),
        ("for i, j in T.grid(2, 4):\n if j > i:\n  break\n Y[i * 4 + j] = 1", [1, 0, 0, 0, 1, 1]),
        ("for i in T.parallel(8):\n if X[i] < 1:\n  continue\n Y[i] = 1", [1, 0, 1, 0, 1, 0, 1, 1]),
        (
            """
            for b in T.thread_binding(3, "blockIdx.x"):
                for t in T.thread_binding(4, "threadIdx.x"):
                    if b * 4 + t >= 7:
                        return
                    Y[b * 4 + t] = b
            Y[7] = 9
            """,
            [0, 0, 0, 0, 1, 1, 1, 9],
        ),
        ("for i in range(1, 8, X[0]):\n Y[i] = i", [0, 1, 0, 0, 4, 0, 0, 7]),
        ("a, b = 0, 1\nfor i in range(6):\n a, b = b, a + b\n Y[i] = a", [1, 1, 2, 3, 5, 8]),
        ("Y[0] = 1\nY[0], Y[1] = Y[1], Y[0]", [0, 1]),
        ("a = T.bind(Y[0] + 2)\nY[0] = 5\nb = T.int32()\nT.bind(a + Y[0], var=b)\nY[1] = b", [5, 7]),
        (
            """
            A, B = T.decl_buffer((2, 4), "int32", data=X.data), T.decl_buffer((2, 4), "int32", data=Y.data)
            for at in T.grid(*A.shape):
                with T.sblock("B"):
                    i, *rest = T.axis.remap("SS", at)
                    B[at] = A[1 - i, *rest]
            """,
            X[4:] + X[:4],
        ),
        ("Y[T.Ramp(1, 2, 4)] = X[0:4] * T.Broadcast(2, 4)", [0, 6, 0, -2, 0, 8]),
        ("Y[:] = X[:]\nY[1:8] = Y[0:7]", [3, *X[:7]]),
        ("Y[0:4] = X[0:4]\nv = Y[0:4]\nY[0:4] = 7\nY[4:8] = T.max(v, 1)", [7, 7, 7, 7, 3, 1, 4, 1]),
        ("v = T.int32x4(1)\nfor i in range(2):\n v = v + X[i * 4 : i * 4 + 4]\nY[0:4] = v", [9, -9, 7, 7]),
        ("Y[0:4] = T.reinterpret('int16x4', X[4:6])", [5, 0, -9, -1]),
        ("Y[0] = T.reinterpret('int32', X[0:4].astype(f'int{2 * 4}' + 'x4'))", [0x0004FF03]),
        (
            "W = T.decl_buffer(4, 'int64', data=Y.data)\nW[1] = -2\nW[2:4] = W[1] + 2**32 + 3",
            [0, 0, -2, -1, 1, 1, 1, 1],
        ),
        ("F = T.decl_buffer(8, 'float32', data=Y.data)\nF[0] = 1\nF[1] = F[0] * 2", [0x3F800000, 0x40000000]),
        ("t = T.env_thread('threadIdx.x')\nwith T.attr(t, 'thread_extent', 3):\n Y[t] = t", [0, 1, 2]),
        ("t = T.int32()\nT.attr(T.iter_var(t, None, '', 'threadIdx.x'), 'thread_extent', 3)\nY[t] = t", [0, 1, 2]),
        ("Y[T.abs(X[0:4])] = T.Ramp(1, 1, 4)", [4, 2, 0, 1, 3]),
        ("Y[0:3] = T.Shuffle([X[0:2], X[6:8]], [3, 0, 2])\nY[3] = T.Shuffle([X[0:4]], [2])", [6, 3, 2, 4]),
        ("Y[0:4] = X.vload([T.Ramp(6, 1, 4)], predicate=T.Ramp(6, 1, 4) < 8)", [2, 6]),
        ("Y.vstore([T.Ramp(6, 1, 4)], X[0:4], predicate=T.Ramp(6, 1, 4) < 8)", [0] * 6 + [3, -1]),
        (
            "V = T.decl_buffer(4, 'int32x2', data=X.data)\nY[0:2] = V[3]\nY[2:6] = V[T.Ramp(2, -2, 2)]",
            [2, 6, 5, -9, 3, -1],
        ),
        ("V = T.decl_buffer((2, 2), 'int32', data=X.data, strides=(1, 4), elem_offset=1)\nY[0:2] = V[1, :]", [4, 2]),
        ("p = T.address_of(X[Y[0] + 2])\nY[0] = 4\nV = T.decl_buffer(2, 'int32', data=p)\nY[1] = V[0]", [4, 4]),
        ("for i in range(8):\n Y[i] = T.popcount(X[i]) * 100 + T.clz(X[i])", [230, 3200, 129, 32, 229, 3100, 130, 229]),
        (
            "for i in T.thread_binding(8, 'threadIdx.x'):\n Y[i] = T.cuda.atomic_add(T.address_of(X[3]), X[0])",
            [0, 3, 6, 9, 12, 15, 18, 21],
        ),
        ("for i in T.parallel(8):\n T.atomic_max(T.address_of(Y[X[i] % 2]), X[i])", [6, 5]),
        ("for i in T.parallel(4):\n Y[i + 1] = T.cuda.atomic_cas(Y.data, i // 2, i + 1)", [3, 0, 1, 1, 3]),
    ],
)
def test_meaning(body, want):
    check(parse(program(body)), want)


HELPERS = """
def clamp(x, low=0, *, high=4):
    return T.min(T.max(x, low), high)

def horner(x, *terms):
    total = 0
    for term in terms:
        total = total * x + term
    return total

def sign(x):
    if x < 0:
        return -1, 0
    return 1, 0

def twice(f):
    return lambda x: f(f(x))

@T.inline
def swap(A, i, j):
    held = A[i]
    A[i] = A[j]
    A[j] = held

@T.inline
def find(A, wanted):
    for i in range(A.shape[0]):
        if A[i] == wanted:
            return i
    return -1

@T.inline
def bump(count):
    count = count + 1

@T.prim_func
def total(a: T.handle, scale: T.int32) -> T.int32:
    n = T.int32()
    X = T.match_buffer(a, (n,), "int32")
    Y = T.alloc_buffer((1,), "int32")
    Y[0] = 0
    for i in range(n):
        Y[0] += X[i] * scale
    return Y[0]

@T.prim_func
def fill(data: T.handle("int32"), n: T.int32, value: T.int32):
    X = T.decl_buffer((n,), "int32", data=data)
    for i in range(n):
        X[i] = X[i] + value + i

@T.prim_func
def copy(Y: T.Buffer((8,), "int32"), X: T.Buffer((8,), "int32")):
    for i in range(8):
        with T.sblock("copy"):
            vi = T.axis.remap("S", [i])
            X[vi] = Y[vi]
"""


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("for i in range(8):\n Y[i] = clamp(X[i], high=5)", [3, 0, 4, 0, 5, 0, 2, 5]),
        ("Y[0] = horner(X[0], 1, 2, 3)\nY[1] = twice(lambda x: x * X[2])(2)\nY[2], Y[3] = sign(-2)", [18, 32, -1]),
        ("copy(X, Y)\nfor i in range(4):\n held = 7 - i\n swap(Y, i, held)", X[::-1]),
        ("for i in range(4):\n Y[i] = find(X, i + 2) * 10 + find(X, 0)", [63, 3, 23, 43]),
        ("n = 0\nn += 1\nbump(n)\nbump(n)\nY[0] = n", [3]),
        (
            "for i in range(2):\n S = T.match_buffer(X[i : i + 3], (3,), 'int32')\n Y[i] = total(S, 2) + total(X, i)",
            [12, 16],
        ),
        ("Y[1] = 5\nfill(T.address_of(Y[1]), 3, Y[1])", [0, 10, 6, 7]),
    ],
)
def test_calls(body, want):
    check(parse(program(body, HELPERS))["main"], want)


def test_python_functions_are_read_and_never_run():
    calls, scale, kind = [], 2, "unroll"

    def shifted(x, by=scale):
        return x + by if x > 0 else x * scale

    def loud(x):
        calls.append(x)
        return x

    scale, square = 3, (lambda x: -x, lambda x: x * x)[1]

    @T.inline
    def put(A, i, f):
        A[i] = f(A[i])

    @I.ir_module
    class Module:
        @T.prim_func
        def main(X: T.Buffer((8,), "int32"), Y: T.Buffer((8,), "int32")):
            cls = Module
            for i in getattr(T, kind)(2):
                Y[i] = cls.later(shifted(X[i]))
                put(Y, i, square)

        @T.prim_func
        def later(x: T.int32) -> T.int32:
            return x + 1

    check(Module["main"], [36, 4])
    with pytest.raises(InvalidProgram, match=r"in loud, line \d+: `calls.append` is not a function"):

        @T.prim_func
        def main(X: T.Buffer((8,), "int32")):
            X[0] = loud(1)

    assert not calls


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("break", "line 3, column 5: this break is in no loop"),
        ("for i in T.parallel(8):\n if X[i] > 0:\n  break", "line 3, column 5: nothing can jump out of the parallel"),
        ("for i in T.thread_binding(8, 'threadIdx.x'):\n return X[i]", "a GPU thread cannot return a value"),
        (
            "for b in T.thread_binding(2, 'blockIdx.x'):\n"
            " for t in T.thread_binding(2, 'threadIdx.x'):\n  return\n Y[b] = 1",
            "only from the last statement",
        ),
        ("if X[0]:\n return 1\nreturn 0.5", "an earlier return gives int32"),
        ("Y[0] = X[0:4]", "4 lanes does not fit in one element"),
        ("Y[0:2] = X[0:4]", "mixes vectors of 2 and 4"),
        ("if X[0:4] > 0:\n Y[0] = 1", "line 3, column 5: expected a scalar, but this is a vector"),
        ("Y[0 : X[0]] = 1", "the length of a slice must be a constant"),
        ("Y[0] = T.atomic_add(X.data, 1) if X[1] > 0 else 0", "give its result a name first"),
        ("while T.atomic_add(X.data, 1) < 4:\n pass", "give its result a name first"),
        ("main(X, Y)", "cannot be recursive"),
        ("def f(x):\n return f(x)\nY[0] = f(1)", "nest more than 16"),
        ("def f(x):\n return x\nY[0] = f()", "f needs its `x`"),
        ("def f(x):\n return x + q\nY[0] = f(1)", "line 5, column 12: in f, line 4: `q` is not defined"),
        ("def f(n):\n return f(n - 1) + f(n - 1) + f(n - 1) if n else 1\nY[0] = f(15)", "expand to more than"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(InvalidProgram) as caught:
        parse(program(body).lstrip())
    assert message in str(caught.value)


def test_tvms_call_gives_the_returned_number():
    kernel = tvm.compile(parse(program("Y[0] = 1\nreturn X[2] * 0.5")), target="llvm")
    found = kernel(np.int32(X), np.zeros(8, np.int32))
    assert type(found) is float and found == 2


def test_a_buffer_of_vectors_has_its_lanes_as_a_last_axis():
    params = 'A: T.Buffer((3,), "float32x4"), B: T.Buffer((3,), "float16x4")'
    func = parse(program('for i in range(3):\n B[i] = T.Cast("float16x4", A[i] + 0.5)', params=params))
    assert any(loop.kind is ir.LoopKind.VECTOR for loop in ir.statements_of(func, ir.For))
    a = np.arange(12, dtype=np.float32).reshape(3, 4)
    assert all(np.array_equal(kernel(a), a + 0.5) for kernel in kernels(func))


def test_sizes_come_in_tuples_and_from_scalars():
    body = """
    p, q = T.int32(), T.int32()
    width = T.meta_var(4)
    rounded = (n + 3) // width * width
    A, B = T.match_buffer(a, (p, q), "int32"), T.match_buffer(b, (rounded,) * 1, "int32")
    S = T.alloc_buffer((m,), "int32")
    for i in range(m):
        S[i] = i
    for i in range(n):
        B[i] = S[m - 1] + p * q
    """
    kernel = refcomp.build(parse(program(body, params="a: T.handle, n: T.int32, m: T.int64, b: T.handle")), "cpu")
    for n, m in (3, 2), (5, 4), (2, 9):
        assert kernel(np.zeros((2, 3), np.int32), n, m).tolist() == [m + 5] * n + [0] * (-n % 4)


@pytest.mark.parametrize("shift", [-9, 0, 2])
def test_q_multiply_shift_rounds_halves_up(shift):
    factor = 3 << 29
    body = f"""
    for i in range(4):
        Y[i] = T.q_multiply_shift(X[i] * 1024 + 2, {factor}, 31, {shift})
        Y[i + 4] = T.q_multiply_shift(X[i] * 1024 + 2, {factor}, 31, X[3] + {shift})
    """
    check(parse(program(body)), [math.floor((x * 1024 + 2) * 0.75 * 2.0**shift + 0.5) for x in X[:4]] * 2)


def test_atan2_at_every_sign_zero_and_infinity():
    values = np.float32([0, 1e-30, 0.3, 1, 7, 1e30, np.inf, np.nan])
    y, x = (side.ravel() for side in np.meshgrid(*[np.concatenate([values, -values])] * 2))
    params = ", ".join(f"{name}: T.Buffer(256)" for name in "YXZ")
    found = refcomp.build(parse(program("for i in range(256):\n Z[i] = T.atan2(Y[i], X[i])", params=params)), "interp")
    np.testing.assert_allclose(found(y, x), np.arctan2(y, x), rtol=3e-7)
    assert np.array_equal(np.signbit(found(y, x))[x == x][y[x == x] == 0], np.signbit(y[(x == x) & (y == 0)]))


def test_wmma_by_the_numbers_of_fragments():
    body = """
    a = T.alloc_buffer((32, 16), "float16", scope="wmma.matrix_a")
    b = T.alloc_buffer((16, 32), "float16", scope="wmma.matrix_b")
    c = T.alloc_buffer((32, 32), "float32", scope="wmma.accumulator")
    for i in range(2):
        T.tvm_load_matrix_sync(a.data, 16, 16, 16, i, A.access_ptr("r", offset=i * 256), 16, "row_major")
        T.tvm_load_matrix_sync(b.data, 16, 16, 16, i, T.address_of(B[0, i * 16]), B.strides[0], "row_major")
    for i, j in T.grid(2, 2):
        T.evaluate(T.tvm_fill_fragment(c.data, 16, 16, 16, i * 2 + j, T.float32(0), dtype="handle"))
        T.tvm_mma_sync(c.data, i * 2 + j, a.data, i, b.data, j, c.data, i * 2 + j)
        to = T.tvm_access_ptr(T.type_annotation("float32"), C.data, i * 512 + j * 16, 512, 2)
        T.tvm_store_matrix_sync(c.data, 16, 16, 16, i * 2 + j, to, 32, "row_major")
    """
    params = 'A: T.Buffer((32, 16), "float16"), B: T.Buffer((16, 32), "float16"), C: T.Buffer((32, 32))'
    body = "for block in T.thread_binding(1, 'blockIdx.x'):" + body
    func, rng = parse(program(body, params=params)), np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((32, 16), (16, 32)))
    for each in func, refcomp.lower(func, "cuda -arch=sm_80"):
        assert np.array_equal(refcomp.build(each, "interp")(a, b), a @ b)


def test_atomics_into_a_row_of_its_own_leave_a_loop_concurrent():
    body = """
    Rows = T.alloc_buffer((2, 3), "int32")
    for b in T.thread_binding(2, "blockIdx.x"):
        S = T.alloc_buffer((3,), "int32", scope="shared")
        for t in T.thread_binding(3, "threadIdx.x"):
            S[t], Rows[b, t] = 0, 0
        for t in T.thread_binding(4, "threadIdx.x"):
            T.atomic_add(T.address_of(S[X[b * 4 + t] % 3]), 1)
        for t in T.thread_binding(3, "threadIdx.x"):
            T.atomic_add(T.address_of(Rows[b, t]), S[t])
    for b in T.thread_binding(2, "blockIdx.x"):
        for t in T.thread_binding(3, "threadIdx.x"):
            T.atomic_add(T.address_of(Y[t]), Rows[b, t])
    """
    func = parse(program(body))
    assert [loop.concurrent for loop in ir.statements_of(func, ir.For)] == [True, True, False, True, False, True]
    check(func, np.bincount(np.int32(X) % 3).tolist())
