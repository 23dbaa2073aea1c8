"""A user's own instruction: registered, checked against its body, used by `tensorize`, printed and cached."""

import numpy as np
import pytest

import refcomp
from refcomp.driver.backends import find_target
from refcomp.spec import instructions

WIDEN = """
@T.prim_func
def main(A: T.Buffer((8,), "int8"), B: T.Buffer((8,), "int8"), C: T.Buffer((8,), "int8")):
    with T.sblock("root"):
        for i in range(8):
            with T.sblock("C"):
                vi = T.axis.spatial(8, i)
                C[vi] = T.Cast("int8", T.min(T.max(T.Cast("int32", A[vi]) + T.Cast("int32", B[vi]), -128), 127))
"""
SATURATE = "%C.out = call <8 x i8> @llvm.sadd.sat.v8i8(<8 x i8> %A, <8 x i8> %B)"
CALLS = """
@T.prim_func
def main(X: T.Buffer((4, 8), "int8"), Y: T.Buffer((4, 8), "int8"), Z: T.Buffer((4, 8), "int8")):
    for i in range(4):
        T.call_instruction("mine", X[i, 0], Y[i, 0], Z[i, 0])
"""
X, Y = np.random.default_rng(0).integers(-128, 128, (2, 4, 8), np.int8)
CLIPPED = np.clip(X.astype(int) + Y, -128, 127)


@pytest.fixture(autouse=True)
def empty_registry():
    yield
    instructions.REGISTERED.clear()


def test_tensorize_uses_it():
    refcomp.register_instruction("mine", refcomp.parse(WIDEN), llvm=SATURATE)
    schedule = refcomp.Schedule(refcomp.parse(WIDEN.replace("(8", "(32")))
    _, inner = schedule.split(schedule.get_loops(schedule.get_block("C"))[0], [None, 8])
    schedule.tensorize(inner, "mine")
    assert refcomp.parse(str(schedule.func)) == schedule.func
    kernel = refcomp.build(schedule, check=True)
    assert "llvm.sadd.sat" in kernel.source and "mine: gave the bits of its body" in kernel.report
    assert np.array_equal(kernel(X.ravel(), Y.ravel()), CLIPPED.ravel())
    again = refcomp.Schedule(schedule.trace.start)
    again.run(schedule.trace.to_json())
    assert again.func == schedule.func


def test_code_that_disagrees_is_refused_with_its_operands():
    with pytest.raises(
        refcomp.InvalidProgram, match=r"(?s)disagrees with its body on cpu.*makes C\[\d\].*A = \[.*B = \["
    ):
        refcomp.register_instruction("mine", refcomp.parse(WIDEN), llvm="%C.out = add <8 x i8> %A, %B")
    with pytest.raises(refcomp.InvalidProgram, match="unknown instruction 'mine'"):
        refcomp.parse(CALLS)


def test_a_disagreement_on_one_pair_of_operands_is_found():
    body = refcomp.parse("""
        @T.prim_func
        def main(A: T.Buffer((4,), "int32"), B: T.Buffer((4,), "int32"), C: T.Buffer((4,), "int32")):
            for i in range(4):
                C[i] = T.Select(A[i] == -2147483648 and B[i] == 2147483647, 0, A[i] + B[i])
    """)
    with pytest.raises(refcomp.InvalidProgram, match="-1, and the body 0"):
        refcomp.register_instruction("mine", body, llvm="%C.out = add <4 x i32> %A, %B")


def test_contraction_is_a_disagreement():
    text = """
        @T.prim_func
        def main(A: T.Buffer((4,), "float32"), C: T.Buffer((4,), "float32")):
            for i in range(4):
                C[i] = A[i] * A[i] + C[i]
    """
    code = "%C.out = call <4 x float> @llvm.fma.v4f32(<4 x float> %A, <4 x float> %A, <4 x float> %C)"
    with pytest.raises(refcomp.InvalidProgram, match="disagrees"):
        refcomp.register_instruction("mine", refcomp.parse(text), llvm=code)
    fused = refcomp.parse(text.replace("A[i] * A[i] + C[i]", "T.fma(A[i], A[i], C[i])"))
    assert refcomp.register_instruction("mine", fused, llvm=code).body == fused


def test_a_record_that_was_never_registered_is_checked_when_built():
    record = refcomp.register_instruction("mine", refcomp.parse(WIDEN), llvm=SATURATE)
    func = refcomp.parse(CALLS)
    (loop,) = func.body
    forged = loop.body[0].but(instruction=record.but(emit=(("llvm", "%C.out = add <8 x i8> %A, %B"),)))
    with pytest.raises(refcomp.InvalidProgram, match="disagrees"):
        refcomp.build(func.but(body=(loop.but(body=(forged,)),)))


def test_a_name_that_is_registered_again_never_finds_stale_code():
    refcomp.register_instruction("mine", refcomp.parse(WIDEN), llvm=SATURATE)
    old = refcomp.parse(CALLS)
    assert np.array_equal(refcomp.build(old)(X, Y), CLIPPED)
    refcomp.register_instruction(
        "mine", refcomp.parse(WIDEN.replace(" + ", " - ")), llvm=SATURATE.replace("sadd", "ssub")
    )
    assert np.array_equal(refcomp.build(refcomp.parse(CALLS))(X, Y), np.clip(X.astype(int) - Y, -128, 127))
    assert np.array_equal(refcomp.build(old)(X, Y), CLIPPED)


def test_cuda_code_is_compiled_at_once_and_checked_where_it_can_run():
    body, code = refcomp.parse(WIDEN), "for (int i = 0; i < 8; i++) $C[i] = min(max($A[i] + $B[i], -128), 127);"
    with pytest.raises(refcomp.InvalidProgram, match="does not compile"):
        refcomp.register_instruction("mine", body, cuda=code.replace("min", "least"))
    refcomp.register_instruction("mine", body, cuda=code)
    backend, target = find_target("cuda")
    report = refcomp.build(refcomp.parse(CALLS), "cuda").report
    assert ("not yet checked" if backend.unavailable(target) else "gave the bits") in report
    if not backend.unavailable(target):
        with pytest.raises(refcomp.InvalidProgram, match="disagrees"):
            refcomp.register_instruction("other", body, cuda=code.replace("127", "126"))
    assert np.array_equal(refcomp.build(refcomp.parse(CALLS), "interp")(X, Y), CLIPPED)
    with pytest.raises(refcomp.TargetError, match="mine"):
        refcomp.build(refcomp.parse(CALLS), "cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "dot_4x2_sse2"}, "built-in"),
        ({"name": "a */ b"}, "letters"),
        ({"body": WIDEN}, "is a func"),
        ({"body": refcomp.parse(WIDEN.replace("A[vi]", "A[vi + 1]"))}, "traps: out-of-bounds"),
        ({"body": refcomp.parse(WIDEN.replace("((8,)", '(("n",)'))}, "constant shapes"),
        ({"issuer": "block"}, "issuer"),
        ({"needs": {"D": {}}}, "needs must be"),
        ({"needs": {"A": {"scopes": "shared"}}}, "needs must be"),
        ({"needs": {"A": {"align": 3}}}, "power of two"),
        ({"llvm": "store i8 0, ptr null"}, "llvm template"),
        ({"llvm": "%C.out = add <4 x i8> %A, %B"}, "llvm template"),
    ],
)
def test_bad_records(changes, message):
    with pytest.raises(refcomp.InvalidProgram, match=message):
        refcomp.register_instruction(**{"name": "mine", "body": refcomp.parse(WIDEN), "llvm": SATURATE} | changes)
    assert not instructions.REGISTERED
