"""No check says more than it knows: rare inputs, sizes and rows, and what happens when nothing can be told."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

import refcomp
from refcomp import Graph, debug, gate, ops, te
from refcomp.driver.backends import load_backend
from refcomp.driver.verify import on_host
from refcomp.graph.checks import replay_change
from refcomp.spec.backend import Pass
from refcomp.spec.expr import Op
from refcomp.spec.graph import call
from refcomp.spec.node import rewrite
from tests.support import func


def each(value, dtype="f32", before=""):
    params = f"A: {dtype}[40]; B: {dtype}[40]; C: {dtype}[40]"
    return func(params, f"for i in range(40):\n{before} C[i] = {value}")


def asserting(condition, value="A[i]"):
    return each(value, before=f" assert {condition}, 'out of range'\n")


def product(last="c", side=8, k="k", start="0.0"):
    """A matmul whose element `c` then becomes `last`."""
    body = (
        f"C[i, j] = {start}\n for k in range({side}): C[i, j] += A[i, {k}] * B[{k}, j]\n c = C[i, j]\n C[i, j] = {last}"
    )
    params = "; ".join(f"{name}: f32[{side}, {side}]" for name in "ABC")
    return func(params, f"for i, j in T.grid({side}, {side}):\n {body}")


def fold(update, dtype, start, guard="k >= 0"):
    loop = f"for k in range(100):\n if {guard}: C[0] = {update}"
    return func(f"A: {dtype}[100]; C: {dtype}[1]", f"C[0] = {start}\n{loop}")


def skipping(*how):
    return fold(*how), fold(*how, "k != 61")


def line(value="A[i]", extent="n"):
    return func("A: f32[n]; C: f32[n]", f"for i in range({extent}): C[i] = {value}")


def plane(value="A[i, j]"):
    return func("A: f32[n, m]; C: f32[n, m]", f"for i, j in T.grid(n, m): C[i, j] = {value}")


def chaotic(sign):
    body = f"for _ in range(4): A[0] = T.sin(A[0] * 1e6 + 1.0)\nA[0] = A[0] * {sign}"
    return func("A: f32[1]", body)


def layer():
    x = te.placeholder((1, 8), name="x")
    return Graph.of(x, ops.tanh(x @ ops.constant(np.eye(8, dtype="f4"))))


@pytest.fixture
def small_budget(monkeypatch):
    """A matmul of 16 by 16 then counts as large."""
    monkeypatch.setattr(gate, "VERIFY", replace(gate.VERIFY, budget=1000))
    monkeypatch.setattr(gate, "REPLAY", replace(gate.REPLAY, budget=1000))


def assert_shows(first, second):
    verdict = refcomp.verify(first, second)
    assert verdict.status == "different" and not verdict, verdict
    witness, seen = verdict.witness, []
    for program in first, second:
        arrays = {name: array.copy() for name, array in witness.inputs.items()}
        refcomp.build(program, "interp")(**arrays)
        seen.append(arrays[witness.buffer][witness.index])
    assert seen[0] != seen[1]
    return verdict


RARE_INPUTS = {
    "a clamp at the largest float16": (each("T.max(A[i], 0.0)"), each("T.min(T.max(A[i], 0.0), 65504.0)")),
    "a clamp near the largest float32": (each("A[i]"), each("T.min(A[i], 1e30)")),
    "a clamp that a sum would absorb": (each("A[i] + B[i] * B[i]"), each("T.min(A[i], 1e9) + B[i] * B[i]")),
    "a rounding constant": (each("T.floor(A[i] + 0.5)"), each("T.floor(A[i] + 0.499)")),
    "a rounding rule": (each("T.round(A[i])"), each("T.floor(A[i] + 0.5)")),
    "a rounding constant after a sum": (product("T.floor(c * 0.3 + 0.5)"), product("T.floor(c * 0.3 + 0.4999)")),
    "a threshold after a sum": tuple(product(f"T.Select(c > {x}, 1.0, 0.0)") for x in (6.3, 6.3001)),
    "a tie after a sum": tuple(product(f"T.Select(c {test} 0.3, 1.0, 0.0)") for test in (">", ">=")),
    "a tie that only rounding makes": tuple(each(f"T.Select(T.exp(A[i]) {x} 3.0, 1.0, 0.0)") for x in (">", ">=")),
    "a narrow window": (each("A[i]"), each("T.Select(A[i] * 3.0 > 51.2 and A[i] * 3.0 < 51.21, 0.0, A[i])")),
    "constants that the field confuses": tuple(each(f"A[i] + B[i] * {2.0**x}") for x in (-100, -69)),
    "an epsilon": tuple(each(f"T.log(T.abs(A[i]) + {x})") for x in (1e-30, 1e-35)),
    "a mask's value": tuple(each(f"T.Select(A[i] > 0.0, A[i], T.float32({x}))") for x in ("'-inf'", -1e30)),
    "saturation": (each("T.trunc(A[i])"), each("T.Cast('float32', T.Cast('int16', A[i]))")),
    "an integer's rounding": (each("A[i] // 100000", "i32"), each("(A[i] + 1) // 100000", "i32")),
    "one term of a maximum": skipping("T.max(C[0], A[k])", "f32", "A[0]"),
    "one term of an integer minimum": skipping("T.min(C[0], A[k])", "i32", "A[0]"),
    "one term of a bitwise and": skipping("C[0] & A[k]", "i32", -1),
    "one term of a product that wraps to 0": skipping("C[0] * A[k]", "u8", 1),
    "one term of a test that all pass": skipping("T.Select(A[k] == 7, C[0], 0)", "i32", 1),
}
RARE_SIZES = {
    "a wrap": (line(), line("A[i % 128]")),
    "a wrap past 4096": (line(), line("A[i % 5000]")),
    "a narrow index": (line(), line("A[T.Cast('int64', T.Cast('uint16', i))]")),
    "one tile": (line(), line("T.Select(i // 64 == 9, 0.0, A[i])")),
    "one remainder": (line(), line(extent="n - T.Select(n % 97 == 13, 1, 0)")),
    "a position as a float": (line(), line("T.Select(T.Cast('float32', i) * 0.01 > 7.0, 0.0, A[i])")),
    "a flat position": (plane(), plane("T.Select(i * m + j == 70000, 0.0, A[i, j])")),
    "a relation of two sizes": (plane(), plane("T.Select(n == 2 * m + 1 and m > 40, 0.0, A[i, j])")),
}
EQUAL = {
    "a relu as a choice": (product("T.max(c, 0.0)"), product("T.Select(c > 0.0, c, 0.0)", k="7 - k")),
    "a clamp in either order": (each("T.min(T.max(A[i], 0.0), 6.0)"), each("T.max(T.min(A[i], 6.0), 0.0)")),
    "a sigmoid by tanh": (each("T.sigmoid(A[i])"), each("0.5 + 0.5 * T.tanh(A[i] * 0.5)")),
    "a logarithm that overflows on the way": (each("T.log(T.exp(A[i]))"), each("A[i]")),
    "an integer's bound": (each("T.Select(A[i] < 5, 1, 0)", "i32"), each("T.Select(A[i] <= 4, 1, 0)", "i32")),
    "a shift": (each("A[i] >> 3", "i32"), each("A[i] // 8", "i32")),
    "the same assertion": (asserting("A[i] > 0.0", "A[i] * 2.0"), asserting("A[i] > 0.0", "A[i] + A[i]")),
    "fused loops": (
        plane(),
        func("A: f32[n, m]; C: f32[n, m]", "for f in range(n * m): C[f // m, f % m] = A[f // m, f % m]"),
    ),
}
UNDECIDED = {
    "have outgrown its values": (chaotic(1.0), chaotic(-1.0)),
    "too large to try": (line(), line("A[T.min(i, 1000000000)]")),
    "both ways": (each("A[i]"), each("T.Select(T.sin(A[i] * 3.0) + T.sin(A[i] * 7.0) > 1.9999, 0.0, A[i])")),
    "swayed a choice": (each("A[i]"), each("T.Select(T.sin(A[i]) * T.cos(B[i]) == 0.123456, 0.0, A[i])")),
    "differ in a constant": tuple(each(f"(A[i] * 1518500249 + {x}) >> 31", "i64") for x in (2**30, 2**30 - 1)),
    "trap on every input": (each("A[i + 1]"), each("B[i + 1]")),
    "traps on every input": (each("A[i + 1]"),) * 2,
    "the second program may never end": (
        each("0", "i32"),
        each("0", "i32", " C[i] = 0\n while C[i] < 5000: C[i] += 1\n"),
    ),
}


@pytest.mark.parametrize("name", RARE_INPUTS)
def test_a_difference_on_rare_inputs_is_found(name):
    assert_shows(*RARE_INPUTS[name])


@pytest.mark.parametrize("name", RARE_SIZES)
def test_a_difference_at_rare_sizes_is_found(name):
    assert_shows(*RARE_SIZES[name])


@pytest.mark.parametrize("name", EQUAL)
def test_equal_programs_are_tested_and_not_proved(name):
    verdict = refcomp.verify(*EQUAL[name])
    assert verdict and verdict.status == "tested", verdict


@pytest.mark.parametrize("reason", UNDECIDED)
def test_a_test_that_could_not_tell_is_undecided(reason):
    verdict = refcomp.verify(*UNDECIDED[reason])
    assert not verdict and (verdict.status, verdict.witness) == ("undecided", None) and reason in str(verdict), verdict


def test_the_same_program_under_other_names_is_proved():
    renamed = func("X: f32[n]; Y: f32[n]", "for j in range(n): Y[j] = X[j]")
    assert refcomp.verify(line(), renamed).status == refcomp.verify(layer(), layer()).status == "proved"
    assert refcomp.verify(each("A[i] - B[i]"), each("B[i] - A[i]")).status == "different"


def test_assertions_that_let_other_inputs_through_differ():
    witness = refcomp.verify(asserting("A[i] < 100.0"), asserting("A[i] <= 100.0")).witness
    assert "the first program traps" in witness.trap and witness.inputs["A"].max() == 100


@pytest.mark.parametrize(
    "wrong",
    [
        {"last": "T.Select(i == 7, T.min(c, 1e5), c)"},
        {"start": "T.Select(i == 7 and j == 3, 1e-9, 0.0)", "k": "15 - k"},
    ],
    ids=["a clamp in one row", "one element, by less than the others round"],
)
def test_a_large_program_runs_whole(wrong, small_budget):
    verdict = assert_shows(product(side=16), product(side=16, **wrong))
    assert verdict.witness.index[0] == 7 and verdict.sampled and "compiled code" in verdict.how


def test_a_large_program_that_only_rounds_is_equal(small_budget):
    verdict = refcomp.verify(product(side=16), product(side=16, k="15 - k"))
    assert verdict.status == "tested" and verdict.sampled and not verdict.exact


def test_ties_in_a_large_graph(small_budget):
    logits = te.placeholder((4, 50), name="logits")
    first, last = (Graph.of(logits, ops.arg_extreme(logits, 1, last=last)) for last in (False, True))
    assert "compiled code" in (verdict := refcomp.verify(first, last)).how and verdict.witness


def test_a_sample_alone_does_not_make_programs_equal(monkeypatch):
    monkeypatch.setattr(gate, "VERIFY", replace(gate.VERIFY, budget=1000, ceiling=1 << 15))
    verdict = gate.verify(product(side=24), product("T.Select(i == 7, 0.0, c)", side=24))
    assert verdict.status == "undecided" and "too large to run whole" in verdict.how


def test_a_replay_that_may_compile_finds_a_row_outside_the_usual_sample(small_budget):
    pair = product(side=16), product("T.Select(i == 7 and j == 3, 0.0, c)", side=16)
    assert gate.replay(*pair, True, "a step").sampled
    with pytest.raises(refcomp.CompilerBug, match=r"C\[7, 3\]"):
        gate.replay(*pair, True, "a step", on_host)


def test_a_replay_sees_a_new_clamp():
    with pytest.raises(refcomp.CompilerBug, match="changed the meaning"):
        gate.replay(*RARE_INPUTS["a clamp at the largest float16"], False, "a step")


def test_an_undecided_replay_warns_every_time():
    huge = [func("A: u8[20000, 20000]", f"for i, j in T.grid(20000, 20000): A[i, j] = {x}") for x in (1, 2)]
    for _ in range(2):
        with pytest.warns(UserWarning, match="the replay of fusion in main is undecided: the buffers are too large"):
            replay_change(*huge, "fusion")


def test_a_checked_build_warns_of_an_undecided_pass(monkeypatch):
    monkeypatch.setattr(gate, "REPLAY", replace(gate.REPLAY, ceiling=8))
    with pytest.warns(UserWarning, match="the replay of .* is undecided") as warned:
        refcomp.lower(each("A[i] + B[i]"), "cpu", check=True)
    assert any("the pass" in str(warning.message) for warning in warned)


SCATTER = """
S = T.alloc_buffer((4,), "float32")
for i in range(4): S[J[i]] = A[i]
for i in range(4): C[i] = S[i]
"""


@pytest.mark.parametrize("form", ["func", "schedule", "graph"])
def test_a_checked_call_traps_a_read_of_unwritten_scratch(form):
    program = func("A: f32[4]; J: i32[4]; C: f32[4]", SCATTER)
    if form == "graph":
        inputs = [te.placeholder((4,), dtype, name) for name, dtype in (("A", "float32"), ("J", "int32"))]
        program = Graph.of(inputs, call(program, inputs))
    with warnings.catch_warnings(action="ignore"):
        kernel = refcomp.build(refcomp.Schedule(program) if form == "schedule" else program, "cpu", check=True)
    a = np.arange(4, dtype="f4")
    assert kernel(a, np.array([3, 2, 1, 0], "i4")).tolist() == [3, 2, 1, 0]
    with pytest.raises(refcomp.Trap, match=r"read of S\[2\], which has not been written"):
        kernel(a, np.array([3, 1, 1, 0], "i4"))


def test_a_call_too_large_to_look_for_unwritten_scratch_warns(monkeypatch):
    monkeypatch.setattr(gate, "VERIFY", replace(gate.VERIFY, ceiling=2))
    with pytest.warns(UserWarning, match="undecided whether main reads S before writing it"):
        gate.trap_unwritten(func("A: f32[4]; J: i32[4]; C: f32[4]", SCATTER), [np.zeros(4)] * 3, {})


def test_bisect_does_not_excuse_a_fault_in_a_step_that_may_round(monkeypatch):
    def subtract(func):
        return rewrite(
            func, lambda x: x.but(name="sub") if isinstance(x, Op) and x.name == "add" and x.dtype.is_float else None
        )

    passes = load_backend("cpu").passes
    monkeypatch.setattr(
        load_backend("cpu"), "passes", lambda target: [Pass("planted", subtract, False), *passes(target)]
    )
    change = debug.bisect(each("A[i] + B[i]"), *[np.ones(40, "f4")] * 2, rounding=False)
    assert change.stage.title == "pass planted" and "not by so much" in str(change)


def test_bisect_does_not_call_a_trap_at_every_stage_unchanged():
    with pytest.raises(refcomp.Trap, match="out of range"):
        debug.bisect(asserting("A[i] < 0.0"), *[np.ones(40, "f4")] * 2)


def test_rounding_in_folded_constants_is_no_difference():
    def graph(divisor):
        x, variance = te.placeholder((4, 6), name="x"), np.linspace(1, 2, 6, dtype=np.float32)
        return refcomp.Graph.of(x, refcomp.ops.erf(refcomp.ops.normalize(x, variance, variance) / divisor))

    assert refcomp.verify(graph(1.4), refcomp.lower(graph(1.4), strict=True)).status == "tested"
    assert refcomp.verify(graph(1.4), refcomp.lower(graph(1.4))).status == "undecided"
    assert refcomp.verify(graph(1.4), refcomp.lower(graph(1.5))).status == "different"
