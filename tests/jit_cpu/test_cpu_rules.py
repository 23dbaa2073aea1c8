"""The CPU's default rules: which one each workload takes, and that the kernel is right on every kind of CPU."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import refcomp
from refcomp import ops, te
from refcomp.driver.compiler import Compiler
from refcomp.jit_cpu.backend import BACKEND
from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.codegen.entry import emit
from refcomp.jit_cpu.rules import RULES
from refcomp.jit_cpu.target import CpuTarget, host
from refcomp.spec.backend import Plan, Slot, Step
from refcomp.spec.ir import For, If, LoopKind, statements

NARROW = "llvm -mcpu=x86-64" if "sse2" in host().features else "cpu"
AVX512 = CpuTarget(
    "cpu", frozenset({"sse2", "avx", "avx2", "fma", "avx512f", "avx512bw"}), "x86_64-unknown-linux-gnu", "x86-64"
)
NEON = CpuTarget("cpu", frozenset({"neon"}), "aarch64-unknown-linux-gnu")


def einsum(equation):
    return (lambda *xs: ops.einsum(equation, xs)), (lambda *xs: np.einsum(equation, *xs))


def windows(x, kernel, stride, pad, fill=0.0):
    """(n, h, w, c, *kernel) views of an NHWC array."""
    x = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)], constant_values=fill)
    return sliding_window_view(x, kernel, axis=(1, 2))[:, ::stride, ::stride]


def conv(stride=1, pad=0, groups=1):
    def reference(x, w):
        views = windows(x, w.shape[:2], stride, pad)
        views = views.reshape(*views.shape[:3], groups, -1, *w.shape[:2])
        y = np.einsum("nhwgcrs,rscgo->nhwgo", views, w.reshape(*w.shape[:3], groups, -1))
        return y.reshape(*y.shape[:3], -1)

    return (lambda x, w: ops.conv(x, w, [stride] * 2, [(pad, pad)] * 2, groups=groups)), reference


def nchw_conv(x, w):
    c, r, s = (te.reduce_axis((0, n), name) for n, name in zip(w.shape[1:], "crs", strict=True))
    shape = (x.shape[0], w.shape[0], x.shape[2] - w.shape[2] + 1, x.shape[3] - w.shape[3] + 1)
    return te.compute(shape, lambda n, o, i, j: te.sum(x[n, c, i + r, j + s] * w[o, c, r, s], [c, r, s]), "conv")


def matmul(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x, scale):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale


NCHW = nchw_conv, lambda x, w: np.einsum("nchwrs,ocrs->nohw", sliding_window_view(x, w.shape[2:], axis=(2, 3)), w)
DENSE = (lambda a, b, c: ops.maximum(a @ b + c, 0.0)), (lambda a, b, c: np.maximum(a @ b + c, 0))
POOL = (
    (lambda x: ops.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)),
    lambda x: windows(x, (3, 3), 2, 1, -np.inf).max((4, 5)),
)
WORKLOADS = {
    "ragged matmul": ("contraction", matmul, np.matmul, (29, 131), (131, 83)),
    "dense layer": ("contraction", *DENSE, (14, 20), (20, 37), (37,)),
    "transposed left": ("contraction", *einsum("ki,kj->ij"), (17, 25), (17, 40)),
    "transposed right": ("contraction", *einsum("ik,jk->ij"), (50, 12), (35, 12)),
    "batched": ("contraction", *einsum("bik,bjk->bij"), (9, 20, 7), (9, 21, 7)),
    "gram": ("contraction", lambda a: ops.einsum("ik,jk->ij", [a, a]), lambda a: a @ a.T, (41, 9)),
    "three columns": ("contraction", matmul, np.matmul, (70, 5), (5, 3)),
    "vector by matrix": ("contraction", matmul, np.matmul, (1, 33), (33, 150)),
    "matrix by vector": ("transposed tiles", *einsum("ik,k->i"), (21, 150), (150,)),
    "strided conv": ("contraction", *conv(2, 1), (2, 9, 13, 5), (3, 3, 5, 20)),
    "grouped conv": ("contraction", *conv(1, 1, 3), (1, 5, 7, 6), (3, 3, 2, 24)),
    "ragged groups": ("contraction", *conv(1, 0, 2), (1, 3, 12, 4), (1, 2, 2, 86)),
    "depthwise conv": ("channelwise", *conv(1, 1, 19), (1, 6, 7, 19), (3, 3, 1, 19)),
    "NCHW conv": ("contraction", *NCHW, (1, 3, 6, 21), (7, 3, 3, 3)),
    "narrow NCHW conv": ("contraction", *NCHW, (1, 12, 9, 5), (32, 12, 3, 3)),
    "one-channel conv": ("contraction", *NCHW, (2, 1, 4, 20), (1, 1, 3, 1)),
    "max pool": ("channelwise", *POOL, (1, 9, 11, 12)),
    "column sums": ("window", lambda x: ops.reduce_sum(x, 0), lambda x: x.sum(0), (13, 45)),
    "whole sum": ("rows", ops.reduce_sum, np.sum, (37, 61)),
    "softmax": ("rows", ops.softmax, softmax, (2, 5, 77)),
    "layer norm": ("rows", ops.layer_norm, layer_norm, (6, 600), (600,)),
    "chain": ("elementwise", lambda x, y: ops.tanh(x * y) + x, lambda x, y: np.tanh(x * y) + x, (7, 11, 3), (7, 11, 3)),
    "transpose": ("elementwise", lambda x: ops.transpose(x, (1, 0)), np.transpose, (101, 93)),
}  # fmt: skip
every_workload = pytest.mark.parametrize("name", WORKLOADS)


def program(compute, *shapes, dtype="float32"):
    inputs = [te.placeholder(shape, dtype, f"x{at}") for at, shape in enumerate(shapes)]
    return te.create_prim_func([*inputs, compute(*inputs)])


def random(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def workload(name):
    """The rule that it should take, its func, its inputs, and NumPy's answer in float64."""
    rule, compute, reference, *shapes = WORKLOADS[name]
    arrays = random(*shapes)
    return rule, program(compute, *shapes), arrays, reference(*(array.astype(np.float64) for array in arrays))


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * max(np.abs(want).max(initial=0), 1))


def kinds(func):
    return {stmt.kind for stmt in statements(func) if isinstance(stmt, For)}


def assembly_of(func, target):
    plan = Plan((Step(func, tuple(Slot("argument", at) for at in range(len(func.params) + len(func.scratch)))),))
    return native.compile_object(emit(plan, target, False), target, assembly=True).decode()


def taken(report):
    return {line.split(": ")[-2] for line in str(report).splitlines() if "declined" not in line and ": " in line}


@every_workload
def test_a_workload_takes_its_rule(name):
    rule, func, arrays, want = workload(name)
    kernel = refcomp.build(func, "cpu", check=name in ("dense layer", "narrow NCHW conv", "softmax"))
    assert rule in taken(kernel.report) and LoopKind.VECTOR in kinds(kernel.program), kernel.report
    assert_close(kernel(*arrays), want)


@every_workload
def test_strict_keeps_the_bits_at_another_vector_width(name):
    _, func, arrays, _ = workload(name)
    want = refcomp.build(func, "interp")(*arrays)
    assert refcomp.build(func, NARROW, strict=True)(*arrays).tobytes() == want.tobytes()


@pytest.mark.parametrize("target", [AVX512, NEON], ids=["avx512", "neon"])
@pytest.mark.parametrize("name", ["ragged matmul", "strided conv", "depthwise conv", "softmax", "chain"])
def test_schedules_for_other_cpus_compile_for_them_and_are_right_here(name, target):
    rule, func, arrays, want = workload(name)
    lowered = Compiler(BACKEND, target).lower(func)
    assembly = assembly_of(lowered.func, target)
    assert rule in taken("\n".join(map(str, lowered.report))) and ("zmm" if target is AVX512 else ".4s") in assembly
    assert_close(refcomp.build(lowered.func, "cpu")(*arrays), want)


@pytest.mark.parametrize("strict", [False, True])
def test_one_matmul_kernel_serves_every_row_count(strict):
    kernel = refcomp.build(program(matmul, (te.var("n", bound=70), 150), (150, 75)), "cpu", 2, strict=strict)
    a, b = random((70, 150), (150, 75))
    whole = kernel(a, b)
    assert_close(whole, a.astype(np.float64) @ b)
    for rows in range(71):
        out = np.full((71, 75), 7, np.float32)
        kernel(a[:rows], b, out[:rows])
        assert (out[:rows] == whole[:rows]).all() and (out[rows:] == 7).all()


@pytest.mark.parametrize("name", ["ragged matmul", "transposed right", "softmax", "column sums", "transpose"])
def test_every_extent_may_be_a_size_parameter(name):
    rule, compute, reference, *shapes = WORKLOADS[name]
    sizes = {n: te.var(f"n{n}", bound=512) for shape in shapes for n in shape}
    kernel = refcomp.build(program(compute, *([sizes[n] for n in shape] for shape in shapes)), "cpu", 2)
    assert rule in taken(kernel.report) and LoopKind.VECTOR in kinds(kernel.program)
    for shrink in (1, 3, 1000):
        arrays = random(*([-(-n // shrink) for n in shape] for shape in shapes))
        assert_close(kernel(*arrays), reference(*(array.astype(np.float64) for array in arrays)))


@pytest.mark.parametrize(
    ("equation", "shapes", "packed"),
    [
        ("ik,kj->ij", [(100, 70), (70, 1100)], 1),
        ("ik,kj->ij", [(101, 307), (307, 70)], 1),
        ("ik,kj->ij", [(3, 301), (301, 1300)], 0),
        ("ki,kj->ij", [(90, 253), (90, 75)], 2),
        ("ki,jk->ij", [(150, 101), (75, 150)], 2),
        ("bik,bjk->bij", [(9, 30, 200), (9, 50, 200)], 1),
    ],
)
def test_blocks_and_slabs_keep_the_order_of_each_sum(equation, shapes, packed):
    """Small caches make small matrices take every level of blocking."""
    func, arrays = program(einsum(equation)[0], *shapes), random(*shapes)
    lowered = Compiler(BACKEND, replace(host(), l1_bytes=1 << 10, l2_bytes=16 << 10), strict=True).lower(func)
    assert lowered.report[-1].detail.count("packed") == packed and LoopKind.PARALLEL in kinds(lowered.func)
    want = refcomp.build(func, "interp")(*arrays)
    for threads in (1, 3):
        assert refcomp.build(lowered.func, "cpu", threads)(*arrays).tobytes() == want.tobytes()


@pytest.mark.parametrize(("dtype", "wide"), [("int8", "int32"), ("float16", "float32"), ("float64", "float64")])
def test_other_dtypes_are_tiled_too(dtype, wide):
    shapes = (15, 40), (40, 27)
    kernel = refcomp.build(program(lambda a, b: ops.matmul(a, b, wide), *shapes, dtype=dtype), "cpu")
    a, b = (np.rint(array * 30).astype(dtype) for array in random(*shapes))
    assert "contraction" in taken(kernel.report) and (kernel(a, b) == a.astype(wide) @ b.astype(wide)).all()


def test_a_tiny_func_is_left_alone():
    kernel = refcomp.build(program(matmul, (2, 3), (3, 4)), "cpu")
    a, b = random((2, 3), (3, 4))
    assert kinds(kernel.program) == {LoopKind.SERIAL}
    assert_close(kernel(a, b), a @ b)


def test_a_long_expression_gets_a_small_tile():
    def total(x):
        k = te.reduce_axis((0, 9), "k")
        return te.compute((30, 64), lambda i, j: te.sum(te.tanh(te.exp(x[i, k, j])), k), "total")

    kernel, (x,) = refcomp.build(program(total, (30, 9, 64)), "cpu"), random((30, 9, 64))
    assert kernel.source.count("@exp.") <= 5
    assert_close(kernel(x), np.tanh(np.exp(x.astype(np.float64))).sum(1))


def small_caches(func):
    """A func lowered as for a machine on which small arrays are large."""
    return Compiler(BACKEND, replace(host(), l1_bytes=1 << 10, l2_bytes=16 << 10)).lower(func)


@pytest.mark.parametrize("rows", [36, 41, te.var("n", bound=41)])
def test_threads_share_a_matrix_by_vector_several_rows_at_a_time(rows):
    lowered = small_caches(program(einsum("ik,k->i")[0], (rows, 12003), (12003,)))
    (nest,) = lowered.func.body
    assert "6 rows at a time" in lowered.report[-1].detail and nest.kind is LoopKind.PARALLEL
    a, x = random((rows if isinstance(rows, int) else 38, 12003), (12003,))
    assert_close(refcomp.build(lowered.func, "cpu", 2)(a, x), a.astype(np.float64) @ x)


@pytest.mark.parametrize("name", ["softmax", "layer norm"])
def test_the_next_row_is_prefetched(name):
    _, compute, reference, *shapes = WORKLOADS[name]
    shapes = [(9, 300), (300,)][: len(shapes)]
    kernel, arrays = refcomp.build(small_caches(program(compute, *shapes)).func, "cpu"), random(*shapes)
    assert "@llvm.prefetch" in kernel.source
    assert_close(kernel(*arrays), reference(*(array.astype(np.float64) for array in arrays)))


@pytest.mark.parametrize("target", [host(), AVX512, NEON], ids=["host", "avx512", "neon"])
@pytest.mark.parametrize("rows", [1, 100])
def test_weights_are_prefetched_or_read_in_streams(rows, target):
    shapes = (rows, 96), (96, 384)
    lowered = Compiler(BACKEND, target).lower(program(matmul, *shapes), frozenset({"x1"}))
    notes = {key for stmt in statements(lowered.func) if isinstance(stmt, For) for key, _ in stmt.annotations}
    (packed,) = (buffer for buffer in lowered.func.scratch if buffer.name.startswith("x1"))
    assert "prefetch" in notes if rows > 1 else packed.shape[-1].value * 4 == target.vector_bytes
    a, b = random(*shapes)
    assert_close(refcomp.build(lowered.func, "cpu")(a, b), a.astype(np.float64) @ b)


@pytest.mark.parametrize("name", ["softmax", "layer norm"])
def test_short_rows_go_through_their_stages_together(name):
    _, compute, reference, *shapes = WORKLOADS[name]
    shapes = [(67, 77), (77,)][: len(shapes)]
    kernel, arrays = refcomp.build(program(compute, *shapes), "cpu", check=True), random(*shapes)
    assert "4 rows at a time" in kernel.report
    assert_close(kernel(*arrays), reference(*(array.astype(np.float64) for array in arrays)))


def test_a_last_panel_of_any_width_is_padded():
    kernel = refcomp.build(program(einsum("ik,jk->ij")[0], (30, 12), (te.var("n", bound=70), 12)), "cpu", check=True)
    assert "x1_pad" in str(kernel.program)
    for columns in (1, 16, 37, 70):
        a, b = random((30, 12), (columns, 12))
        assert_close(kernel(a, b), a.astype(np.float64) @ b.T)


def test_an_elementary_function_has_the_same_bits_in_every_part_of_a_loop():
    func = program(ops.exp, (te.var("n", bound=200),))
    kernel, (x,) = refcomp.build(func, "cpu"), random((200,))
    want = refcomp.build(func, "interp")(x)
    assert all(kernel(x[:n]).tobytes() == want[:n].tobytes() for n in range(201))


@pytest.mark.parametrize("rows", [1, 7])
def test_a_sum_that_is_ragged_in_every_loop_has_no_masks(rows):
    shapes = (rows, 67), (67, 1031)
    lowered, (a, b) = small_caches(program(matmul, *shapes)), random(*shapes)
    vectors = [loop for loop in statements(lowered.func) if isinstance(loop, For) and loop.kind is LoopKind.VECTOR]
    assert not any(isinstance(stmt, If) for loop in vectors for stmt in loop.body if "fma" in str(stmt))
    assert_close(refcomp.build(lowered.func, "cpu", 2)(a, b), a.astype(np.float64) @ b)


@pytest.mark.parametrize("target", [AVX512, NEON], ids=["avx512", "neon"])
@pytest.mark.parametrize("rows", [128, 198])
def test_a_tile_stays_in_registers(rows, target):
    lowered = Compiler(BACKEND, target).lower(program(matmul, (rows, 384), (384, 384)), frozenset({"x1"}))
    blocks = re.split(r"\n\.LBB\w+:|\t(?:b\.\w+|jne|jb|cbnz)\t", assembly_of(lowered.func, target))
    hottest = max(blocks, key=lambda block: len(re.findall("fmla|vfmadd", block)))
    assert len(re.findall("fmla|vfmadd", hottest)) >= 32 and not re.search(r"\[sp|%rsp", hottest)


@pytest.mark.parametrize("columns", [12, 41, te.var("n", bound=41)], ids=str)
@pytest.mark.parametrize("terms", [100, 8191])
def test_a_ragged_tile_is_not_summed_in_memory(terms, columns):
    func = program(lambda a, b: -(a @ b), (33, terms), (terms, columns))
    blocks = re.split(r"\n\.LBB\w+:|\tj\w+\t", assembly_of(Compiler(BACKEND, AVX512).lower(func).func, AVX512))
    hottest = max(blocks, key=lambda block: block.count("vfmadd"))
    assert hottest.count("vfmadd") >= 8 * max(len(re.findall(r"%[xyz]mm\d+, -?\d*\(", hottest)), 1)  # stores
    a, b = random((33, terms), (terms, columns if isinstance(columns, int) else 37))
    assert_close(-refcomp.build(func)(a, b), a.astype(np.float64) @ b)


def test_two_sums_that_meet_in_one_epilogue_are_both_tiled():
    shapes = (20, 9), (9, 40), (9, 40)
    kernel, (x, gate, up) = refcomp.build(program(lambda x, g, u: (x @ g) * (x @ u), *shapes)), random(*shapes)
    assert kernel.report.count("contraction: tiles") == 2
    assert_close(kernel(x, gate, up), (x.astype(np.float64) @ gate) * (x.astype(np.float64) @ up))


def test_a_sum_that_may_be_empty_is_tiled_with_its_epilogue():
    k, n = te.var("k", bound=20), te.var("n", bound=50)
    kernel = refcomp.build(program(lambda a, b: ops.tanh(ops.einsum("ik,jk->ij", [a, b])), (33, k), (n, k)))
    a, b = random((33, 7), (37, 7))
    assert "contraction: tiles" in kernel.report
    assert_close(kernel(a, b), np.tanh(a.astype(np.float64) @ b.T))


def test_columns_that_vary_in_whole_panels_need_no_padding():
    func = program(einsum("ik,jk->ij")[0], (30, 12), (te.var("n", bound=3) * 192, 12))
    kernel, (a, b) = refcomp.build(func), random((30, 12), (384, 12))
    assert "contraction" in taken(kernel.report) and "x1_pad" not in str(kernel.program)
    assert_close(kernel(a, b, n=2), a.astype(np.float64) @ b.T)


@pytest.mark.parametrize(("target", "instruction"), [(NARROW, "dot_4x"), ("cortex-m4", "smlad")])
def test_two_integer_products_that_meet_in_one_epilogue_both_get_the_instruction(target, instruction):
    shapes = (17, 6), (6, 5), (6, 5)
    func = program(lambda x, g, u: ops.matmul(x, g, "int32") - ops.matmul(x, u, "int32"), *shapes, dtype="int8")
    kernel, (x, gate, up) = refcomp.build(func, target), ((array * 30).astype("int8") for array in random(*shapes))
    assert kernel.report.count(instruction) == 2
    assert (kernel(x, gate, up) == x.astype(int) @ gate - x.astype(int) @ up).all()


def test_every_rule_has_its_row_in_the_docs():
    docs = Path(__file__).parents[2] / "docs"
    text = "".join((docs / page).read_text("utf-8") for page in ("internals/cpu.md", "guides/arm.md"))
    assert [rule.__name__ for rule in RULES if f"\n| {rule.__name__.replace('_', ' ')} |" not in text] == []
