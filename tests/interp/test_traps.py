"""Each trap says what happened and where, and the nearest program that has a meaning does not trap."""

import textwrap

import numpy as np
import pytest

import refcomp
from conformance.agreement import agreed
from tests.support import func

PARAMS = "A: i32[64]; B: i32[64]; H: f32[64, 64]"


def threads(body, count=64):
    launch = f"""
for b in T.thread_binding(1, thread="blockIdx.x"):
    S = T.alloc_buffer((64,), "int32", scope="shared")
    for t in T.thread_binding({count}, thread="threadIdx.x"):
        F = T.alloc_buffer((16, 16), "float32", scope="wmma.accumulator")
"""
    return launch + textwrap.indent(body, " " * 8)


SYNC, COMMIT = 'T.tvm_storage_sync("shared")', "T.ptx_commit_group()"
COPY = 'T.call_instruction("cp_async_1xint32", A[t], S[t])'
FILL = 'T.call_instruction("wmma_fill_16x16x16_f32", F[0, 0])'
STORE = 'T.call_instruction("wmma_store_16x16x16_f32_global", F[0, 0], H[{}])'
WARPS = f"""
F = T.alloc_buffer((4, 16, 16), "float32", scope="wmma.accumulator")
for i in T.thread_binding(4, thread="threadIdx.@"):
    {FILL.replace("F[", "F[i, ")}
    {STORE.replace("F[", "F[i, ").format("i * 16, 0")}
"""
SUMS = """
for t in T.thread_binding(4, thread="threadIdx.x"):
    B[1] = B[1] + A[t]
    if @:
        B[0] = B[0] + A[t]
    if t == 1:
        A[63] = B[0]
"""
# name: the body, what stands for @ in the faulty and in the sound program, the trap's kind, and its message
CASES = {
    "own sum": (SUMS, "t < 2", "t == 1", "race", r"the reduction writes B\[0\], which t=1 reads"),
    "shared sum": (SUMS.replace("@", "t == 1").replace("= B[0]\n", "= B[@]\n"), "1", "0", "race", r"writes B\[1\]"),
    "read": ("for i in range(64): B[i] = A[i @]", "- 1", "", "bounds", r"read of A\[-1\], whose shape is \(64,\).*i=0"),
    "write": ("for i, j in T.grid(8, 8): B[i * @ + j] = 1", "9", "8", "bounds", r"write of B\[64\].*i=7, j=1"),
    "axis": ("for i in range(64): H[0, i + @] = 1.0", "1", "0", "bounds", r"H\[0, 64\].*i=63"),
    "gather": ("for i in range(64): B[i] = A[A[i] + @]", "24", "0", "bounds", r"A\[64\].*i=40"),
    "unwritten": (
        'S = T.alloc_buffer((64,), "int32")\nfor i in range(@): S[i] = 1\nfor j in range(64): B[j] = S[j]',
        *("63", "64", "unwritten", r"read of S\[63\], which has not been written.*j=63"),
    ),
    "fresh each time": (
        'for i in range(2):\n S = T.alloc_buffer((1,), "int32")\n if i < @: S[0] = 1\n B[i] = S[0]',
        *("1", "2", "unwritten", r"S\[0\].*i=1"),
    ),
    "assert": ("for i in range(64): assert A[i] < @, 'big'", "50", "64", "assert", "assertion failed: big.*i=50"),
    "parallel": ("for i in T.@(64): B[i // 2] = i", "parallel", "serial", "race", r"i=0 and i=1 both write B\[0\]"),
    "lanes": (
        "for i in T.vectorized(32): B[i] = B[i + @]",
        *("31", "32", "race", r"vectorized loop i: i=31 writes B\[31\], which i=0 reads"),
    ),
    "blocks": (
        'for i in T.thread_binding(2, thread="@"): B[0] = B[0] + A[i]',
        *("blockIdx.x", "threadIdx.x", "race", r"blockIdx.x loop i: .*B\[0\]"),
    ),
    "threads": (
        'for i in T.thread_binding(4, thread="threadIdx.y"): B[0] = B[0] @ A[i]',
        *("-", "^", "race", r"threadIdx.y loop i: .*B\[0\]"),
    ),
    "a private tile in flight": (
        f"""S = T.alloc_buffer((64,), "int32", scope="shared")
for i in T.parallel(4):
 for t in range(64): {COPY}
 {COMMIT}; T.ptx_wait_group(@); B[i] = S[i]""",
        *("1", "0", "async", r"read of S\[0\] before the wait"),
    ),
    "a copy from the trip before": (
        f"""S = T.alloc_buffer((64,), "int32", scope="shared")
for i in range(2):
 for t in range(64): {COPY}
 {COMMIT}; T.ptx_wait_group(@)""",
        *("1", "0", "async", r"write of S\[0\] before the wait.*i=1"),
    ),
    "a misaligned parameter": (
        f"""F = T.alloc_buffer((16, 16), "float32", scope="wmma.accumulator")\n{FILL}\n{STORE.format("0, @")}""",
        *("4", "8", "alignment", r"H\[0, 4\] is misaligned: .* multiple of 32"),
    ),
    "an index that wraps": (
        "for i, j in T.grid(2, 2): B[0] = B[0] + A[(i + 4) * 4611686018427387904 - i * 4611686018427387904 * @ + j]",
        *("2", "5", "bounds", r"A\[-4611686018427387904\].*i=1, j=0"),
    ),
    "a product that wraps": (
        "for i in range(5): B[0] = B[0] + A[i // 4 * @ * 4611686018427387904]\n"
        "for j in range(5):\n if j == 4: B[0] = B[0] + A[j * 4611686018427387904]",
        *("1", "4", "bounds", r"A\[4611686018427387904\].*i=4"),
    ),
    "scratch that carries": (
        'S = T.alloc_buffer((1,), "int32")\nfor i in T.parallel(4):\n if i < @: S[0] = A[i]\n B[i] = S[0]',
        *("3", "4", "race", r"parallel loop i: .*S\[0\]"),
    ),
    "missing barrier": (
        threads("S[t] = A[t]\n@\nB[t] = S[63 - t]"),
        *("pass", SYNC, "race", r"thread 63 writes S\[63\], which thread 0 reads, with no barrier"),
    ),
    "missing second barrier": (
        threads(f"for k in range(2):\n S[t] = A[t] + k\n {SYNC}\n B[t] = S[63 - t]\n @"),
        *("pass", SYNC, "race", r"writes S\[\d+\], which thread \d+ reads, with no barrier"),
    ),
    "divergent barrier": (threads(f"if t < @: {SYNC}"), "40", "64", "barrier", "thread 40 does not reach it"),
    "barrier in a ragged loop": (
        threads(f"for k in range(1 + t // @): {SYNC}"),
        *("32", "64", "barrier", "thread 0 does not reach it.*k=1"),
    ),
    "lanes disagree": (
        threads(f"{FILL}\n{STORE.format('t // @ * 16, 0')}"),
        *("16", "32", "warp", r"operand H\[16, 0\] differs among them.*t=16"),
    ),
    "half a warp": (threads(f"if t < @: {FILL}"), "48", "32", "warp", "not all of them are active.*t=48"),
    "too few threads": (threads(FILL, "@"), "16", "32", "warp", "fewer than 32"),
    "warps race": (
        threads(f"{FILL}\n{STORE.format('t // @ * 16, 0')}"),
        *("64", "32", "race", r"warp 0 and warp 1 both write H\[0, 0\]"),
    ),
    "tiles across lanes": (WARPS, "x", "y", "warp", r"F\[1, 0, 0\] varies along i, which is bound to threadIdx.x"),
    "misaligned": (
        threads(f"{FILL}\n{STORE.format('0, @')}", 32),
        *("4", "8", "alignment", r"H\[0, 4\] is misaligned: .* multiple of 32"),
    ),
    "read before the wait": (
        threads(f"{COPY}\n{COMMIT}\nT.ptx_wait_group(@)\nB[t] = S[t]"),
        *("1", "0", "async", r"read of S\[0\] before the wait"),
    ),
    "wait without a commit": (
        threads(f"{COPY}\n@\nT.ptx_wait_group(0)\nB[t] = S[t]"),
        *("pass", COMMIT, "async", "before the wait"),
    ),
    "barrier before the wait": (
        threads(f"{COPY}\n{COMMIT}\n{SYNC}\nT.ptx_wait_group(0)\n@\nB[t] = S[63 - t]"),
        *("pass", SYNC, "race", "no barrier in between"),
    ),
    "source changed in flight": (
        threads(f"{COPY}\n{COMMIT}\nT.ptx_wait_group(@)\nA[t] = 0"),
        *("1", "0", "async", r"write of A\[0\] before the wait"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_trap(name):
    body, faulty, sound, kind, message = CASES[name]

    def run(choice):
        program = func(PARAMS, body.replace("@", choice), lowered="for b in" in body)
        arrays = np.arange(64, dtype=np.int32), np.zeros(64, np.int32), np.zeros((64, 64), np.float32)
        if not program.lowered:
            assert getattr(agreed(program, arrays, {}), "kind", None) == (kind if choice == faulty else None)
        refcomp.build(program, "interp")(*arrays)

    run(sound)
    with pytest.raises(refcomp.Trap, match=f"(?s){message}") as caught:
        run(faulty)
    assert caught.value.kind == kind


def test_rows_that_are_misaligned():
    body = threads(f"{FILL}\n{STORE.format('0, 0')}", 32)
    assert not refcomp.build(func("H: f32[16, 20]", body, lowered=True), "interp")().any()
    with pytest.raises(refcomp.Trap, match=r"rows whose distance in bytes is 72, but .* multiple of 16"):
        refcomp.build(func("H: f32[16, 18]", body, lowered=True), "interp")()
