"""Watching, stopping, diffs, bisection, and the data behind the page's pictures."""

import json
import re
from dataclasses import replace
from html import unescape
from pathlib import Path

import numpy as np
import pytest

import refcomp
from refcomp import debug
from refcomp.driver.backends import load_backend
from refcomp.spec.backend import Pass
from refcomp.spec.expr import Op
from refcomp.spec.node import rewrite
from tests.support import func

MATMUL = func(
    "A: f32[8, 6]; B: f32[6, 12]; C: f32[8, 12]",
    """
    for i, j, k in T.grid(8, 12, 6):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = 0.0
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
    """,
)
A, B = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((8, 6), (6, 12)))
SUMS = np.cumsum(A[:, None, :] * B.T[None], axis=2, dtype=np.float32)
REVERSE = func(
    "X: i32[8]; Y: i32[8]",
    """
    for b in T.thread_binding(2, thread="blockIdx.x"):
        S = T.alloc_buffer((4,), "int32", scope="shared")
        for t in T.thread_binding(4, thread="threadIdx.x"):
            S[t] = X[b * 4 + t]
            T.tvm_storage_sync("shared")
            other = S[3 - t]
            Y[b * 4 + t] = other * 2
    """,
    lowered=True,
)
X = np.arange(10, 18, dtype=np.int32)


def tiled():
    schedule = refcomp.Schedule(MATMUL)
    schedule.run("j0, j1 = sch.split('j', [None, 4])\nsch.reorder('k', j1)\nsch.contract('C')\nsch.vectorize(j1)")
    return schedule


def test_watch_lists_each_store_with_what_it_read():
    stores = debug.watch(MATMUL, "C[3, 5]", A, B).stores
    assert [store.value for store in stores] == [0, *SUMS[3, 5]]
    assert (stores[3].block, stores[3].loops) == ("C", {"i": 3, "j": 5, "k": 2})
    assert stores[3].reads == {"C[3, 5]": SUMS[3, 5, 1], "A[3, 2]": A[3, 2], "B[2, 5]": B[2, 5]}
    assert debug.watch(tiled(), "C[3, 5]", A, B).stores[3].loops == {"i": 3, "j_0": 1, "k": 2, "j_1": 1}


def test_watch_names_the_thread_and_follows_each_copy_of_scratch():
    assert str(debug.watch(REVERSE, "Y[6]", X)) == "Y[6] = 30 from other = 15  (b=1 t=2, blockIdx.x=1 threadIdx.x=2)"
    assert [store.value for store in debug.watch(REVERSE, "S[1]", X).stores] == [11, 15]


def test_watch_sees_an_instruction_write():
    tensorized = refcomp.load(Path(__file__).parents[1] / "data/tvm_wmma.tvmscript")
    ones = np.ones((32, 32), np.float16)
    watched = debug.watch(tensorized, "C_wmma_accumulator[17, 3]", ones, ones)
    assert [store.value for store in watched.stores] == [0, 16, 32]
    assert "32.0 from wmma_sync_16x16x16_f16f16f16_trans" in str(watched)


def test_watch_keeps_the_stores_before_a_trap():
    watched = debug.watch(func("X: i32[8]; Y: i32[1]", "for i in range(9): Y[0] = X[i]"), "Y[0]", X)
    assert [store.value for store in watched.stores] == list(X) and watched.trap.kind == "bounds"


def test_stop_shows_the_state_that_the_serial_loops_have():
    c = np.full((8, 12), 7, np.float32)
    stopped = debug.stop(MATMUL, A, B, c, block="C", when="vi == 2 and vk == 3", hit=2)
    want = np.where(np.arange(96).reshape(8, 12) < 25, SUMS[..., -1], c)
    want[2, 1] = SUMS[2, 1, 2]
    assert stopped.values == {"vi": 2, "vj": 1, "vk": 3} and np.array_equal(stopped.buffers["C"], want)
    assert (c == 7).all()
    assert debug.stop(MATMUL, A, B, block="C", when="vi > 7") is None


def test_stop_on_data_and_in_a_thread():
    first = np.argwhere(SUMS > 2)[0]
    assert list(debug.stop(MATMUL, A, B, when="C[vi, vj] > 2").loops.values()) == list(first)
    stopped = debug.stop(REVERSE, X, when="blockIdx.x == 1 and threadIdx.x == 2 and other > 0")
    assert stopped.thread == {"blockIdx.x": 1, "threadIdx.x": 2} and list(stopped.buffers["S"]) == [14, 15, 16, 17]


def test_stop_masks_what_is_unwritten():
    program = func("X: i32[8]; Y: i32[8]", 'S = T.alloc_buffer((3,), "int32")\nfor i in range(3): S[i] = X[i]')
    stopped = debug.stop(program, X, X.copy(), when="S[1] == 11")
    assert stopped.buffers["S"].tolist() == [10, 11, None] and re.search(r"S = \[ +10 +11 +--\]", str(stopped))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: debug.watch(MATMUL, "C[8, 0]", A, B), r"outside C, whose shape is \(8, 12\)"),
        (lambda: debug.watch(MATMUL, "D[0]", A, B), "`D` is not a buffer"),
        (lambda: debug.watch(MATMUL, "C[0]", A, B), "rank 2"),
        (lambda: debug.watch(MATMUL, "C[0, 0]", B, A), "must have shape"),
        (lambda: debug.watch("text", "C[0, 0]"), "a func or a Schedule"),
        (lambda: debug.stop(MATMUL, A, B, block="D"), "the blocks are 'C'"),
        (lambda: debug.stop(MATMUL, A, B, when="nobody > 1"), "`nobody` is not defined"),
        (lambda: debug.stop(MATMUL, A, B, when="__import__('os')"), "no function"),
        (lambda: debug.stop(MATMUL, A, B, hit=0), "counts from 1"),
        (lambda: debug.html(MATMUL, sizes={"n": 3}), "no size n"),
        (lambda: debug.html(MATMUL, "tpu"), "unknown target"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(refcomp.Error, match=message):
        call()


def test_diffs_are_coloured():
    diffs = debug.diffs(tiled())
    coloured = {span.style: diffs[2].plain[span.start : span.end].strip() for span in diffs[2].spans}
    assert len(diffs) == 5 and coloured["bold"] == "2. sch.reorder(k, j_1)"
    assert coloured["red"].endswith("for i, j_0, j_1, k in T.grid(8, 3, 4, 6):")
    assert coloured["green"].endswith("for i, j_0, k, j_1 in T.grid(8, 3, 6, 4):")


def test_the_steps_of_the_default_rules_are_shown_and_so_is_a_refusal():
    titles = [diff.plain.splitlines()[0] for diff in debug.diffs(MATMUL, "cpu")]
    assert any("sch.vectorize" in title for title in titles) and " pass " in titles[-1]
    racy = func("X: i32[8]", "for i in T.parallel(7): X[i] = X[i + 1]")
    assert "InvalidProgram" in debug.diffs(racy, "cpu")[-1].plain


def test_bisect_finds_the_step_that_rounds():
    change = debug.bisect(tiled(), A, B)
    assert (change.position, change.stage.title) == (3, "sch.contract(b_C)") and "may round" in str(change)
    assert debug.bisect(tiled(), A, B, rounding=False) is None
    assert debug.bisect(MATMUL, A, B, strict=True) is None


def test_bisect_finds_a_faulty_pass_and_faulty_code(monkeypatch):
    def negate(node):
        return node.but(args=(-node.args[0], *node.args[1:])) if isinstance(node, Op) and node.name == "fma" else None

    backend = load_backend("cpu")
    passes, compile = backend.passes, backend.compile
    with monkeypatch.context() as patch:
        patch.setattr(
            backend, "passes", lambda target: [Pass("planted", lambda f: rewrite(f, negate)), *passes(target)]
        )
        assert debug.bisect(tiled(), A, B, rounding=False).stage.title == "pass planted"

    def miscompile(plan, *rest):
        return compile(replace(plan, steps=tuple(replace(s, func=rewrite(s.func, negate)) for s in plan.steps)), *rest)

    monkeypatch.setattr(backend, "compile", miscompile)
    assert "the code generated for cpu\n  C[0, 0] was" in str(debug.bisect(tiled(), A, B, rounding=False))


def test_the_picture_says_who_touches_what():
    page = debug.html(tiled())
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    panels = {(panel["name"], panel["writes"]): panel for panel in data["steps"][-1]["panels"]}

    def who(name, writes, loop):
        table = data["tables"][dict(panels[name, writes]["who"])[loop]]
        return [table["sets"][cell] for cell in table["cells"]]

    assert who("C", True, "j_0") == [[column // 4] * 2 for _ in range(8) for column in range(12)]
    assert who("B", False, "k") == [[row, row] for row in range(6) for _ in range(12)]
    assert who("A", False, "j_1") == [[0, 3]] * 48
    assert not re.search(r"https?:|\bsrc=|\bhref=", page)
    assert page in unescape(tiled()._repr_html_())


def test_a_large_output_that_is_left_out_starts_as_zeros():
    copy = func("A: f32[8192]; B: f32[8192]", "for i in range(8192):\n    B[i] = A[i]")
    for _ in range(4):
        np.full(8192 + 16, 7, np.float32)  # what memory that is allocated next would hold
        assert debug.stop(copy, np.ones(8192, np.float32)).buffers["B"].sum() == 1
