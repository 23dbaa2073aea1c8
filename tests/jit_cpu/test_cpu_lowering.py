"""The passes that give each loop the shape in which the emitter prints it."""

import numpy as np
import pytest

import refcomp
from refcomp import Graph, ops, te
from refcomp.jit_cpu import lowering
from refcomp.jit_cpu.backend import BACKEND
from refcomp.jit_cpu.target import CpuTarget
from refcomp.spec.ir import For, If, statements_of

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


@pytest.mark.parametrize("step", [1, 3])
def test_a_loop_is_split_where_its_branch_changes_sides(step):
    before = refcomp.parse(f"""
@T.prim_func(lowered=True)
def main(a: T.handle, B: T.Buffer((3,), "float32")):
    n = T.int64(bound=1000)
    A = T.match_buffer(a, (n,), "float32")
    for block, i in T.grid(3, 20):
        if (block * 20 + i) * {step} < n:
            B[block] = B[block] + A[(block * 20 + i) * {step}]
        else:
            B[block] = B[block] + T.float32(0)
""")
    after = lowering.split_loops(before)
    assert not statements_of(after, If)
    kernel = refcomp.build(after, "cpu")
    for n in (0, 1, 19, 20, 21, 58, 61, 200):
        a, b = np.arange(n, dtype=np.float32), np.full(3, -0.0, np.float32)
        kernel(a, b)
        assert b.tobytes() == np.float32([a[::step][at : at + 20].sum() for at in (0, 20, 40)]).tobytes()


@pytest.mark.parametrize("value", ["A[i] + 1", "A[i] + B[i]"])
def test_a_last_vector_overlaps_only_where_that_changes_nothing(value):
    func = refcomp.parse(str(mapping("n", value)).replace("T.int64()", "T.int64(bound=64, least=16)"))
    kernel = refcomp.build(func, "cpu")
    for n in (16, 17, 23):
        a, b = np.arange(n + 1, dtype=np.float32), np.ones(n + 1, np.float32)
        kernel(a, b)
        assert b.tolist() == [*range(1, n + 1), 1]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_an_image_of_three_channels_is_padded_in_whole_vectors(dtype, target):
    x, widths = te.placeholder((5, 50, 3), dtype, "x"), [(1, 2), (13, 7), (0, 0)]
    image = np.random.default_rng(0).integers(1, 200, x.shape).astype(dtype)
    kernel = refcomp.build(Graph.of(x, ops.pad(x, widths, value=7)), target)
    assert np.array_equal(kernel(image), np.pad(image, widths, constant_values=7))
    assert "fused" in str(kernel.report)


@pytest.mark.parametrize("target", TARGETS[:2])
def test_a_vector_of_remainders_is_exact(target):
    random, (x, y) = np.random.default_rng(0), (te.placeholder((4096,), name=name) for name in "xy")
    b = np.ldexp(random.uniform(-1, 1, 4096), random.integers(-140, 90, 4096)).astype(np.float32)
    a = (b * np.rint(2 ** np.linspace(-1, 33, 4096))).astype(np.float32)  # near multiples, where a quotient may round
    a[:40:8], b[:40:8] = [-0.0, np.inf, 3, -3, -6], [1, 1, 0, np.inf, 2]
    got = refcomp.build(Graph.of([x, y], ops.fmod(x, y)), target)(a, b)
    with np.errstate(invalid="ignore"):
        want = np.fmod(a, b)
    np.testing.assert_array_equal(got, want)
    assert np.array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))
