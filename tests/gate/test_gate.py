"""`verify`, `replay` and `match` tell rounding from a change of meaning, and show an input that proves it."""

import re
from pathlib import Path

import numpy as np
import pytest

import refcomp
from refcomp import gate
from tests.support import func

MAP, FOLD = "A: f32[40]; B: f32[40]; C: f32[40]", "A: f32[4, 4096]; C: f32[4]"


def each(value, params=MAP):
    return func(params, f"for i in range(40): C[i] = {value}")


def fold(update, start="0.0", count=4096, params=FOLD):
    return func(params, f"for i in range(4):\n C[i] = {start}\n for k in range({count}): C[i] = {update}")


def argmax(test):
    loop = f"C[i] = 0\n for k in range(9): C[i] = T.Select(A[i, k] {test} A[i, C[i]], k, C[i])"
    return func("A: f32[4, 9]; C: i32[4]", f"for i in range(4):\n {loop}")


def softmax(shift):
    body = f"""
    m = T.alloc_buffer((2,))
    m[0] = A[0]; m[1] = 0.0
    for k in range(8): m[0] = T.max(m[0], A[k])
    for k in range(8): m[1] = m[1] + T.exp(A[k] {shift})
    for k in range(40): C[k] = T.exp(A[k] {shift}) / m[1]
    """
    return func(MAP, body)


SUM, INTS, HALF = "C[i] + A[i, k]", MAP.replace("f32", "i32"), FOLD.replace("f32", "f16")
WIDE = MAP.replace("f32", "f64")
ROUNDS = {
    "reversed sum": (fold(SUM, count=512), fold("C[i] + A[i, 511 - k]", count=512)),
    "reversed f16 sum": (fold(SUM, count=512, params=HALF), fold("C[i] + A[i, 511 - k]", count=512, params=HALF)),
    "contraction": (each("A[i] * B[i] + A[0]"), each("T.fma(A[i], B[i], A[0])")),
    "distribution": (each("(A[i] + B[i]) * A[0]"), each("A[i] * A[0] + B[i] * A[0]")),
    "reciprocal": (each("A[i] / B[i]"), each("A[i] * (1.0 / B[i])")),
    "cancellation": (each("T.max(A[i] * B[i] / B[i], 0.0)"), each("T.max(A[i], 0.0)")),
    "exponents": (each("T.exp(A[i] + B[i])"), each("T.exp(A[i]) * T.exp(B[i])")),
    "softmax": (softmax(""), softmax("- m[0]")),
}
SAME = {
    "commuted": (each("A[i] + B[i]"), each("B[i] + A[i]")),
    "wrapping": (each("(A[i] + B[i]) * 3", INTS), each("A[i] * 3 + B[i] * 3", INTS)),
    "gather": (each("A[B[i]] * 2", INTS), each("A[B[i]] + A[B[i]]", INTS)),
}
DIFFER = {
    "one term of 4096 dropped": (fold(SUM), fold(SUM, count=4095)),
    "one f16 term dropped": (fold(SUM, count=512, params=HALF), fold(SUM, count=511, params=HALF)),
    "a constant off by an ulp": (each("A[i] * 3.0"), each("A[i] * 3.0000002")),
    "a float64 constant off by an ulp": tuple(each(f"A[i] * T.float64({x})", WIDE) for x in (3, 3 + 2**-51)),
    "a maximum from zero": (fold("T.max(C[i], A[i, k])", "A[i, 0]", 64), fold("T.max(C[i], A[i, k])", "0.0", 64)),
    "a clip far out": (each("T.min(A[i], 1000.0)"), each("A[i]")),
    "a strict comparison": (each("T.Select(A[i] < 6.0, 1.0, 2.0)"), each("T.Select(A[i] <= 6.0, 1.0, 2.0)")),
    "one integer": (each("T.Select(A[i] == 12345, 0, A[i])", INTS), each("A[i]", INTS)),
    "ties": (argmax(">"), argmax(">=")),
    "overflow": (each("(A[i] + B[i]) // 2", INTS), each("A[i] + (B[i] - A[i]) // 2", INTS)),
    "truncation": (each("A[i] // 4", INTS), each("T.Div(A[i], 4)", INTS)),
    "another function": (each("T.tanh(A[i])"), each("T.erf(A[i])")),
    "an output that is read": (each("A[i]"), each("C[i] + A[i]")),
    "an input that is changed": (each("A[i]"), func(MAP, "for i in range(40): C[i] = A[i]; B[i] = 0.0")),
}


@pytest.mark.parametrize("name", ROUNDS)
def test_rounding_is_no_difference(name):
    verdict = refcomp.verify(*ROUNDS[name])
    assert verdict and not verdict.exact and verdict.witness is None, verdict
    assert re.match(r"equal: .*error bounds", str(verdict))
    assert gate.replay(*ROUNDS[name], False, "a step")
    with pytest.raises(refcomp.CompilerBug, match="a step changed the bits"):
        gate.replay(*ROUNDS[name], True, "a step")


@pytest.mark.parametrize("name", SAME)
def test_the_same_bits(name):
    verdict = refcomp.verify(*SAME[name])
    assert verdict and verdict.exact and "the same bits" in str(verdict)


@pytest.mark.parametrize("name", DIFFER)
def test_a_difference_comes_with_an_input_that_shows_it(name):
    verdict = refcomp.verify(*DIFFER[name])
    assert not verdict and str(verdict).startswith("different"), verdict
    witness, seen = verdict.witness, []
    for program in DIFFER[name]:
        arrays = {name: array.copy() for name, array in witness.inputs.items()}
        refcomp.build(program, "interp")(**arrays)
        seen.append(arrays[witness.buffer][witness.index])
    assert seen[0] != seen[1] and tuple(seen) == witness.values


def test_a_difference_too_small_for_the_floats():
    tiny = each("A[i] * B[i] + A[0]"), each("T.fma(A[i], B[i], A[0]) + T.Select(i == 7, 1e-30, 0.0)")
    assert refcomp.verify(*tiny).witness.index == (7,)


def test_the_first_differing_element_is_named():
    witness = refcomp.verify(each("A[i]"), each("A[T.Select(i < 17, i, 0)]")).witness
    assert (witness.buffer, witness.index, witness.count) == ("C", (17,), 23)


def test_a_trap_in_only_one_is_a_difference():
    for pair in ((each("A[i]"), each("A[i + 1]")), (each("A[i + 1]"), each("A[i]"))):
        verdict = refcomp.verify(*pair)
        assert not verdict and "out-of-bounds read of A[40]" in verdict.witness.trap


def test_a_loop_that_never_ends_is_undecided():
    endless = func("C: f32[1]", "while C[0] == C[0]: C[0] = 1.0")
    assert str(refcomp.verify(endless, endless)).startswith("undecided: the first program may never end")


def test_a_loop_that_ends_only_on_positive_inputs_is_compared():
    def halvings(step):
        return func("A: i32[4]; C: i32[4]", f"for i in range(4):\n while A[i] != 1: A[i] //= 2; C[i] += {step}")

    assert refcomp.verify(halvings(1), halvings(2)).witness.buffer == "C"


def test_sizes_are_tried_at_their_edges():
    def total(extent):
        return func("A: i32[n]; C: i32[1]", f"n = T.int64(bound=300)\nC[0] = 0\nfor k in range({extent}): C[0] += A[k]")

    assert refcomp.verify(total("n"), total("T.min(n, 300)"))
    assert refcomp.verify(total("n"), total("T.min(n, 299)")).witness.sizes == {"n": 300}
    assert refcomp.verify(total("n"), total("T.max(n, 1)")).witness.sizes == {"n": 0}


@pytest.mark.parametrize(("extent", "size"), [("T.min(n, 128)", 129), ("n - T.Select(n % 16 == 0, 1, 0)", 64)])
def test_sizes_are_tried_at_whole_tiles_and_past_constants(extent, size):
    copies = [func("A: i32[n]; B: i32[n]", f"for i in range({each}): B[i] = A[i]") for each in ("n", extent)]
    assert refcomp.verify(*copies).witness.sizes == {"n": size}


def test_a_large_program_is_sampled_and_says_so():
    def matmul(depth):
        body = f"for i, j in T.grid(512, 512):\n C[i, j] = 0\n for k in range({depth}): C[i, j] += A[i, k] * A[k, j]"
        return func("A: i32[512, 512]; C: i32[512, 512]", body)

    assert "sampled" in str(verdict := gate.replay(matmul(512), matmul("T.min(512, 600 + i)"), True, "a step"))
    assert verdict.sampled
    with pytest.raises(refcomp.CompilerBug, match=r"C\[511, 0\]"):
        gate.replay(matmul(512), matmul("512 - i // 511"), True, "a step")


def test_a_failed_replay_leaves_a_reproducer():
    with pytest.raises(refcomp.CompilerBug, match=r"(?s)-.*A\[i\].*\+.*B\[i\]") as caught:
        gate.replay(each("A[i]"), each("B[i]"), False, "a step")
    paths = str(caught.value).split()[-2:]
    assert [refcomp.load(path) for path in paths] == [each("A[i]"), each("B[i]")]


def test_a_func_that_names_no_gpu_is_compared_on_the_other_one():
    anywhere = refcomp.load(Path(__file__).parents[1] / "data/tvm_wmma.tvmscript")
    old, new = (anywhere.but(annotations=(("arch", arch),)) for arch in ("sm_80", "sm_90"))
    assert refcomp.verify(anywhere, old).exact and refcomp.verify(new, anywhere).exact
    assert (verdict := refcomp.verify(old, new)) and not verdict.exact


def test_match_sees_one_bit():
    a, zeros = np.arange(40, dtype=np.float32), np.zeros(40, np.float32)
    a[3] = np.nan
    assert gate.match(each("-A[i]"), [a, a, zeros], [a, a, np.where(a == a, -a, np.nan)])
    assert gate.match(each("-A[i]"), [a, a, zeros], [a, a, 0 - a]).witness.index == (0,)
    assert gate.match(each("-A[i]"), [a, a, zeros], [a, zeros, -a]).witness.buffer == "B"


def test_a_sampled_match_sees_the_last_element():
    body = "for i, j in T.grid(400, 400):\n C[i, j] = 0\n for k in range(400): C[i, j] += A[i, k] * A[k, j]"
    square, a = func("A: i32[400, 400]; C: i32[400, 400]", body), np.eye(400, k=-1, dtype=np.int32) + 1
    verdict = gate.match(square, [a, a * 0], [a, c := a @ a])
    assert verdict and verdict.sampled
    c[-1, -1] += 1
    assert gate.match(square, [a, a * 0], [a, c]).witness.index == (399, 399)


def test_a_graph_against_a_func(tmp_path):
    path = tmp_path / "model.onnxtxt"
    path.write_text("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[40] A, float[40] B) => (float[40] C) <float[1] k = {3}> { s = Add(A, B) C = Mul(s, k) }""")
    assert refcomp.verify(refcomp.load(path), each("A[i] * 3.0 + B[i] * 3.0"))
    assert refcomp.verify(each("A[i] * 3.0 + B[i]"), refcomp.load(path)).witness


@pytest.mark.parametrize(
    ("second", "message"),
    [(each("A[i]", INTS), "A is float32 .* and int32"), (fold(SUM), "3 and 2 parameters"), ("text", "not str")],
)
def test_programs_that_cannot_be_compared(second, message):
    with pytest.raises(refcomp.Error, match=message):
        refcomp.verify(each("A[i]"), second)
