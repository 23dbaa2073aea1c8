"""The passes that give each loop the shape in which the emitter prints it."""

import numpy as np
import pytest

import refcomp
from refcomp.jit_cpu import lowering
from refcomp.jit_cpu.backend import BACKEND
from refcomp.jit_cpu.target import CpuTarget
from refcomp.spec.ir import For, statements_of

AVX2 = CpuTarget("cpu", frozenset({"sse2", "avx", "avx2"}), "x86_64-unknown-linux-gnu")
AVX512 = CpuTarget("cpu", AVX2.features | {"avx512f", "avx512bw"}, AVX2.triple)
TARGETS = [name for name in ("cpu", "aarch64", "cortex-m7") if not BACKEND.unavailable(BACKEND.target(name))]


def mapping(count, value="A[i] + 1", more="", dtype="float32", lowered=True):
    """A vector loop over all of two buffers but their last element."""
    size = f"{count} + 1" if count == "n" else count + 1
    return refcomp.parse(f"""
@T.prim_func(lowered={lowered})
def main(a: T.handle, b: T.handle):
    n = T.int64()
    A = T.match_buffer(a, ({size},), "{dtype}")
    B = T.match_buffer(b, ({size},), "{dtype}")
    for i in T.vectorized({count}{more}):
        B[i] = {value}
""")


@pytest.mark.parametrize(
    ("count", "value", "target", "loops"),
    [
        (8, "A[i]", AVX2, ["vectorized 8 in 8"]),
        (17, "A[i]", AVX2, ["unroll 2", "vectorized 8 in 8"]),
        (83, "A[i]", AVX2, ["vectorized 10", "vectorized 8 in 8", "vectorized 3 in 3"]),
        (83, "A[i]", AVX512, ["unroll 5", "vectorized 16 in 16", "vectorized 3 in 4"]),
        ("n", "A[i]", AVX2, ["vectorized n // 8", "vectorized 8 in 8", "vectorized n % 8 in 8"]),
        (104, "T.exp(A[i])", AVX2, ["vectorized 3", "vectorized 32 in 32", "vectorized 8 in 8"]),
    ],
)
def test_a_vector_loop_is_cut_into_machine_vectors_once(count, value, target, loops):
    before = mapping(count, value)
    after = lowering.strip_mine(before, target)
    assert [f"{x.kind} {x.extent}" + f" in {x.lanes}" * (x.lanes > 1) for x in statements_of(after, For)] == loops
    assert refcomp.verify(before, after)
    assert lowering.strip_mine(lowering.plan_unrolling(after, target), target) == after


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("claim", [None, 2, 4, 1 << 40, -1, "'many'"])
@pytest.mark.parametrize("count", [3, 37])
def test_a_lowered_func_is_cut_for_the_target_whatever_lanes_it_claims(count, claim, target):
    more = "" if claim is None else f", annotations={{'lanes': {claim}}}"
    a, b = np.arange(count + 1, dtype=np.int32), np.full(count + 1, -1, np.int32)
    refcomp.build(mapping(count, "A[i]", more, "int32"), target)(a, b)
    assert b.tolist() == [*range(count), -1]


def test_a_check_sees_a_lost_tail(monkeypatch):
    real = lowering._strips
    monkeypatch.setattr(lowering, "_strips", lambda *args: real(*args)[:-1])
    with pytest.raises(refcomp.CompilerBug, match="the pass strip_mine changed the bits"):
        refcomp.build(mapping(83, lowered=False), "cpu", check=True)
