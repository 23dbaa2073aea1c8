"""Hopper's rule and its lowering. With no card, the lowered programs run in the interpreter."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import refcomp
from refcomp import ops, te
from refcomp.driver.backends import find_target
from refcomp.gate.harness import Harness
from refcomp.graph.coalescing import coalesce_rows
from refcomp.graph.fusion import fuse
from refcomp.jit_cuda.codegen.emitter import emit
from refcomp.jit_cuda.target import why_absent
from refcomp.lowering.edit import redirect
from refcomp.spec.backend import Decisions, Options
from refcomp.spec.expr import Const
from refcomp.spec.instructions import INSTRUCTIONS
from refcomp.spec.ir import SYNCHRONISING, Arrive, Await, Barrier, Call, Store, Wait, inner, statements
from refcomp.spec.node import rewrite
from tests.cuda_support import func, needs_gpu, needs_no_gpu, on_gpu, run, whole_numbers
from tests.jit_cuda.test_cuda_rules import matmul, noise

HOPPER = "cuda -arch=sm_90a"
BF16 = np.dtype(ml_dtypes.bfloat16)
pytestmark = pytest.mark.skipif(
    not why_absent() and "sm_90a" not in find_target("cuda")[1].features, reason="the card here is no Hopper"
)


def build(program, target=HOPPER, check=False, **knobs):
    """A kernel from the Hopper rule, with some of its knobs set."""

    class Chosen(Decisions):
        def take(self, name, choices):
            wanted = knobs.get(name.rpartition(".")[2].split()[0]) if ".warpgroups." in name else None
            return next(choice for choice in choices if wanted in (None, choice, str(choice)))

    backend, gpu = find_target(target)
    scheduled = backend.schedule(program, gpu, Options(check=check, decisions=Chosen()))
    assert any(line.rule == "warpgroups" and not line.declined for line in scheduled.report), scheduled.report
    return refcomp.build(scheduled.func, target, check=check)


def instructions(kernel):
    return {stmt.instruction.name.split("_")[0] for stmt in statements(kernel.program) if isinstance(stmt, Call)}


@pytest.mark.parametrize("turned", ["", on_gpu("A"), on_gpu("B"), "AB"])
@pytest.mark.parametrize(("operand", "total"), [("float16", "float32"), on_gpu(BF16, "float32")], ids=str)
def test_wgmma_sums_ascending_blocks_of_sixteen(operand, total, turned):
    kernel = build(matmul(72, 40, 136, operand, total, turned))
    a, b = noise((72, 136), operand), noise((136, 40), operand, 1)
    got = run(kernel, a.T.copy() if "A" in turned else a, b.T.copy() if "B" in turned else b)
    np.testing.assert_array_equal(got, refcomp.interp.mma(a, b, np.zeros((72, 40), total), "sm_90", "wgmma"))
    assert instructions(kernel) == {"tma", "wgmma"} and len(kernel.program.body) == 1


@pytest.mark.parametrize("turned", ["", on_gpu("B")])
def test_int8_with_rows_that_the_copy_engine_cannot_take(turned):
    kernel = build(matmul(33, 45, 131, "int8", "int32", turned))
    a, b = noise((33, 131), "int8"), noise((131, 45), "int8", 1)
    np.testing.assert_array_equal(run(kernel, a, b.T.copy() if turned else b), a.astype("int32") @ b)


def nearest_tf32(x):
    bits = x.view("uint32")
    return (bits + 0xFFF + (bits >> 13 & 1) >> 13 << 13).view("float32")


def test_tf32_is_used_only_on_request():
    program, a, b = matmul(40, 24, 64), noise((40, 64), "float32"), noise((64, 24), "float32", 1)
    assert "float32 keeps all its bits" in refcomp.build(program, HOPPER).report
    want = refcomp.interp.mma(nearest_tf32(a), nearest_tf32(b), np.zeros((40, 24), "float32"), "sm_90", "wgmma")
    np.testing.assert_array_equal(run(build(program, HOPPER + " -tf32", check=not why_absent()), a, b), want)


def hard_to_round():
    """Ties and their neighbours, of both signs and at every exponent of a normal float32."""
    random = np.random.default_rng(0)
    kept = random.integers(1 << 10, (255 << 10) - 1, (64, 32)) | random.integers(2, size=(64, 32)) << 18
    return (kept << 13 | random.choice([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF], (64, 32))).astype("u4").view("float32")


def test_tf32_rounds_to_nearest_even_and_keeps_the_largest_float_finite():
    a, kernel = hard_to_round(), build(matmul(64, 32, 32), HOPPER + " -tf32")
    want = nearest_tf32(a)
    a[0, 0], want[0, 0] = np.finfo("float32").max, (2 - 2.0**-10) * 2.0**127
    np.testing.assert_array_equal(run(kernel, a, np.eye(32, dtype="float32")), want)


@needs_gpu
def test_tf32_rounds_as_cublas_does(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    a, eye = torch.from_numpy(np.tile(hard_to_round(), (16, 32))).cuda(), torch.eye(1024, device="cuda")
    kernel = refcomp.build(matmul(1024, 1024, 1024), HOPPER + " -tf32")
    assert kernel(a, eye).equal(a @ eye) and kernel(eye, a).equal(eye @ a)


@needs_gpu
def test_every_step_and_pass_is_replayed_with_sums_in_parts():
    kernel = build(matmul(16, 24, 256, "float16"), check=True, tiling="64x64 tiles, each sum in 2 parts")
    a, b = whole_numbers((16, 256), "float16"), whole_numbers((256, 24), "float16", 1)
    np.testing.assert_array_equal(run(kernel, a, b), a.astype("float32") @ b)
    assert len(kernel.program.body) == 2


@pytest.mark.parametrize("tiling", [on_gpu("64x64 tiles"), on_gpu("128x128 tiles"), "128x256 tiles"])
def test_every_extent_may_be_a_size(tiling):
    rows, depth = te.var("rows", bound=300), te.var("depth", bound=40)
    kernel = build(matmul(rows, 72, depth * 8, "float16"), tiling=tiling)
    for m, k in ((0, 8), (5, 0), (131, 72)):
        a, b = whole_numbers((m, k), "float16"), whole_numbers((k, 72), "float16", 1)
        got = run(kernel, a, b, depth=k // 8)
        np.testing.assert_array_equal(got, a.astype("float32") @ b)


@pytest.mark.parametrize(("channels", "stride"), [(16, 1), on_gpu(64, 2)])
def test_a_convolution_gathers_its_windows_and_keeps_its_epilogue(channels, stride):
    shapes = (2, 9, 7, channels), (3, 3, channels, 24), (24,)
    x, w, bias = (te.placeholder(shape, "float16", name) for shape, name in zip(shapes, "xwb", strict=True))
    y = ops.maximum(ops.conv(x, w, (stride, stride), [(1, 1), (1, 1)]) + bias, 0)
    kernel = build(te.create_prim_func([x, w, bias, y]), tiling="128x64 tiles")
    image, weight, offset = (whole_numbers(shape, "float16", seed) for seed, shape in enumerate(shapes))
    windows = sliding_window_view(np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    want = np.einsum("nhwcrs,rsco->nhwo", windows[:, ::stride, ::stride].astype("float32"), weight) + offset
    np.testing.assert_array_equal(run(kernel, image, weight, offset), np.maximum(want, 0))
    assert len(kernel.program.body) == 1


def without(program, victim):
    """The program without one synchronising statement, and with weaker forms of it."""
    changes = [inner(victim)]
    changes += [(victim.but(pending=victim.pending + 1),)] if isinstance(victim, Wait) else []
    changes += [(victim.but(parity=victim.parity + 1),)] if isinstance(victim, Await) else []
    return [rewrite(program, lambda node, change=change: change if node is victim else None) for change in changes]


def test_every_barrier_fence_and_wait_of_a_pipeline_is_needed(monkeypatch):
    """Two tiles in turn, each of three steps through two stages, so that every stage and tile is used again."""
    monkeypatch.setattr("refcomp.jit_cuda.rules.hopper.MAX_STAGES", 2)
    backend, gpu = find_target(HOPPER)
    options = Options(decisions=Decisions({"C.warpgroups.tiling": "64x64 tiles"}))
    scheduled = backend.schedule(matmul(64, 128, 192, "float16"), replace(gpu, processors=1), options)
    program = refcomp.parse(str(refcomp.lower(scheduled.func, HOPPER)))["main"]
    a, b = whole_numbers((64, 192), "float16"), whole_numbers((192, 128), "float16", 1)
    np.testing.assert_array_equal(refcomp.build(program, "interp")(a, b), a.astype("float32") @ b)
    victims, kinds = [stmt for stmt in statements(program) if isinstance(stmt, SYNCHRONISING)], set()
    for mutant in (mutant for victim in victims for mutant in without(program, victim)):
        with pytest.raises(refcomp.Trap) as trap:
            refcomp.build(mutant, "interp")(a, b)
            pytest.fail(f"this ran:\n{mutant}")
        kinds.add(trap.value.kind)
    assert sum(isinstance(stmt, Arrive) for stmt in victims) == 3 and kinds == {"async", "barrier", "deadlock", "race"}


@needs_gpu
@pytest.mark.parametrize("tiling", ["64x64 tiles", "128x128 tiles", "128x256 tiles"])
@pytest.mark.parametrize("dtype", ["float16", BF16], ids=str)
def test_sums_that_are_rounded_and_widened_again_are_read_after_their_wait(dtype, tiling):
    shapes = (128, 512), (512, 256), (256,)
    a, b, bias = (te.placeholder(shape, dtype, name) for shape, name in zip(shapes, "abc", strict=True))
    kernel = build(te.create_prim_func([a, b, bias, ops.matmul(a, b) + bias]), tiling=tiling)
    a, b, bias = (whole_numbers(shape, dtype, seed) for seed, shape in enumerate(shapes))
    np.testing.assert_array_equal(run(kernel, a, b, bias), (a.astype("float32") @ b).astype(dtype) + bias)


@needs_no_gpu
@pytest.mark.parametrize("arch", ["sm_80", "sm_86"])
def test_older_cards_get_mma_sync(arch):
    kernel = refcomp.build(matmul(2048, 2048, 512, "float16"), f"cuda -arch={arch}")
    assert instructions(kernel) == {"cp", "ldmatrix", "mma"} and dict(kernel.program.annotations)["arch"] == arch


@pytest.mark.parametrize("name", [name for name, record in INSTRUCTIONS.items() if record.feature == "sm_90a"][::4])
def test_hoppers_instructions_compile(name):
    """The conformance suite takes them all, given `--target "cuda -arch=sm_90a"` or such a card."""
    assert name in str(refcomp.build(Harness(INSTRUCTIONS[name], *find_target(HOPPER)).func(), HOPPER).program)


def test_a_schedule_by_hand_for_ldmatrix_and_mma_sync():
    sch = refcomp.Schedule(matmul(32, 16, 64, "float16"), replay=False)
    block = sch.get_block("C")
    copies = [sch.cache_read(block, name, "shared") for name in "AB"]
    loads = [sch.cache_read(block, "A_shared", "mma")]
    loads += [sch.reindex_cache_read(block, "B_shared", "mma", lambda i, j, k: (j, k))]
    write = sch.cache_write(block, 0, "mma")
    rows, column, terms = sch.get_loops(block)
    (tile, row), (step, term) = sch.split(rows, [None, 16]), sch.split(terms, [None, 16])
    sch.reorder(step, row, column, term)
    sch.reverse_compute_at(write, tile)
    for load, name in zip(loads, ("ldmatrix_f16", "ldmatrix_f16_trans"), strict=True):
        sch.compute_at(load, step)
        sch.tensorize(sch.get_loops(load)[-2], name)
    for copy in copies:
        sch.compute_at(copy, tile)
        sch.swizzle(copy, 0)
        sch.bind(sch.split(sch.fuse(*sch.get_loops(copy)[1:]), [None, 32])[1], "threadIdx.x")
    for holders in (write, sch.decompose_reduction(block, step)):
        rows, columns = sch.get_loops(holders)[1:]
        (half, high), (piece, low, pair) = sch.split(rows, [2, 8]), sch.split(columns, [2, 4, 2])
        sch.reorder(high, low, half, piece, pair)
        sch.bind(sch.fuse(high, low), "threadIdx.x")
    sch.tensorize(row, "mma_16x16x16_f16_kk")
    sch.bind(tile, "blockIdx.x")
    kernel = refcomp.build(sch, "cuda")
    a, b = noise((32, 64), "float16"), noise((64, 16), "float16", 1)
    want = refcomp.interp.mma(a, b, np.zeros((32, 16), "float32"), dict(kernel.program.annotations)["arch"], "mma.sync")
    np.testing.assert_array_equal(run(kernel, a, b), want)


FRAGMENT = """
for t in T.thread_binding(32, thread="threadIdx.x"):
    F = T.alloc_buffer((32,), "float32", scope="lanes")
    F[(t + 1) % 32] = A[t]
"""


def test_a_thread_cannot_use_anothers_registers():
    program = func('A: T.Buffer((32,), "float32")', FRAGMENT, lowered=True)
    with pytest.raises(refcomp.Trap, match=r"thread 0 uses F\[1\], which is in the registers of thread 1"):
        refcomp.build(program, "interp")(np.zeros(32, "float32"))
    with pytest.raises(refcomp.TargetError, match="may be in the registers of a thread other than its user"):
        refcomp.build(program, "cuda")


def test_a_producer_cannot_fetch_what_its_block_writes():
    x = te.placeholder((4, 8), "float32", "x")
    doubled = te.compute((4, 8), lambda i, j: x[i, j] * 2, "doubled")
    sch = refcomp.Schedule(te.create_prim_func([x, doubled, te.compute((4, 8), lambda i, j: doubled[i, j] + 1, "y")]))
    block, step = sch.split(sch.get_loops("y")[0], [2, 2])
    sch.read_at(step, "y", 0, "shared")
    sch.compute_at("doubled", block)
    sch.bind(block, "blockIdx.x")
    sch.pipeline(step, 2)
    with pytest.raises(refcomp.ScheduleError, match="the producer would read doubled, which its GPU block writes"):
        sch.pipeline(step, 2, producer=True)


def doubled_by_tiles():
    """A schedule that doubles 64 rows at a time, its block that fetches them, and the loop over them."""
    x = te.placeholder((192, 64), "float32", "x")
    sch = refcomp.Schedule(te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, j] * 2, "y")]), replay=False)
    block, step, row = sch.split(sch.get_loops("y")[0], [1, None, 64])
    fetch = sch.read_at(step, "y", 0, "shared")
    sch.bind(block, "blockIdx.x")
    sch.bind(row, "threadIdx.x")
    return sch, fetch, step


def engine_loops(sch, fetch):
    sch.swizzle(fetch, 0)
    rows, columns = sch.get_loops(fetch)[-2:]
    panel, _ = sch.split(columns, [None, 32])
    sch.reorder(panel, rows)
    return panel, rows


def test_several_threads_of_a_producer_may_each_ask_for_a_tile():
    sch, fetch, step = doubled_by_tiles()
    panel, rows = engine_loops(sch, fetch)
    sch.tensorize(rows, "tma_load_float32")
    sch.bind(panel, "threadIdx.x")
    sch.pipeline(step, 2, producer=True)
    x = whole_numbers((192, 64))
    np.testing.assert_array_equal(run(refcomp.build(sch, HOPPER), x), x * 2)


def test_the_copy_engine_takes_no_padded_rows():
    sch, fetch, _ = doubled_by_tiles()
    sch.storage_align(sch.cache_read(fetch, 0, "global"), 0, 0, 8, 4)
    with pytest.raises(refcomp.ScheduleError, match="must be stored plainly"):
        sch.tensorize(engine_loops(sch, fetch)[1], "tma_load_float32")


SHIFTED = """
S = T.alloc_buffer((64, 32), "float32", scope="shared")
for r, c in T.grid(64, 32):
    with T.sblock("S"):
        vr, vc = T.axis.remap("SS", [r, c])
        S[vr, vc] = T.float32(1)
for i, j in T.grid(64, 32):
    with T.sblock("C"):
        vi, vj = T.axis.remap("SS", [i, j])
        if vi >= 8:
            C[vi - 8, vj] = S[vi, vj]
"""


def test_the_copy_engine_stores_no_tile_that_starts_before_its_buffer():
    sch = refcomp.Schedule(func('C: T.Buffer((56, 32), "float32")', SHIFTED))
    sch.swizzle("S", 0)
    with pytest.raises(refcomp.ScheduleError, match="cannot start before the first row or column of C"):
        sch.tensorize(sch.get_loops("C")[0], "tma_store_float32")
    program = Harness(INSTRUCTIONS["tma_store_float32"], *find_target(HOPPER)).func()
    (call,) = (stmt for stmt in statements(program) if isinstance(stmt, Call))
    trial, row, column = call.tiles[1].indices
    moved = call.but(tiles=(call.tiles[0], call.tiles[1].but(indices=(trial, row - 8, column))))
    arrays = [np.zeros([n.value for n in param.shape], "float32") for param in program.params]
    with pytest.raises(refcomp.Trap, match=r"cannot store a tile from \w+\[0, -8, 0\]"):
        refcomp.build(rewrite(program, lambda node: moved if node is call else None), "interp")(*arrays)


def test_a_shuffle_of_rows_takes_a_whole_fragment():
    program = Harness(INSTRUCTIONS["shuffle_rows_1_float32"], *find_target(HOPPER)).func()
    (call,) = (stmt for stmt in statements(program) if isinstance(stmt, Call))
    narrow = call.tiles[0].buffer
    program = rewrite(program, lambda node: () if isinstance(node, Store) else None)
    with pytest.raises(refcomp.TargetError, match="exactly 4 columns"):
        emit(redirect(program, narrow, narrow.but(shape=(narrow.shape[0], Const(8)))), find_target(HOPPER)[1])


def test_consumers_hand_over_global_memory_at_a_barrier_of_their_own():
    x, k = te.placeholder((48, 64), "float32", "x"), te.reduce_axis((0, 48), "k")
    sch = refcomp.Schedule(te.create_prim_func([x, te.compute((64,), lambda j: te.sum(x[k, j], axis=k), "y")]))
    columns, terms = sch.get_loops("y")
    (block, column), (step, _) = sch.split(columns, [2, 32]), sch.split(terms, [None, 16])
    sch.reorder(step, column)
    sch.read_at(step, "y", "x", "shared")
    sch.decompose_reduction("y", step)  # one thread starts all the sums
    sch.bind(column, "threadIdx.x")
    sch.bind(block, "blockIdx.x")
    sch.pipeline(step, 2, producer=True)
    kernel, x = refcomp.build(sch, HOPPER), whole_numbers((48, 64))
    np.testing.assert_array_equal(run(kernel, x), x.sum(0))
    racy = rewrite(kernel.program, lambda node: () if isinstance(node, Barrier) and node.threads == 128 else None)
    with pytest.raises(refcomp.Trap, match=r"y\[\d+\], which thread 0 writes"):
        refcomp.build(racy, "interp")(x)


def test_the_copy_engine_takes_rows_with_no_bound():
    kernel = build(matmul(te.var("rows"), 64, 64, "float16"))
    a, b = whole_numbers((3, 64), "float16"), whole_numbers((64, 64), "float16", 1)
    np.testing.assert_array_equal(run(kernel, a, b), a.astype("float32") @ b)
    assert instructions(kernel) == {"tma", "wgmma"}


def test_the_copy_engine_takes_no_buffer_that_may_be_empty():
    rows = te.var("rows", bound=64)
    x = te.placeholder((rows, 32), "float32", "x")
    padded = te.compute((64, 32), lambda i, j: te.if_then_else(i < rows, x[i, j], 0.0), "padded")
    sch = refcomp.Schedule(te.create_prim_func([x, te.compute((64, 32), lambda i, j: padded[i, j] * 2, "y")]))
    sch.set_scope("padded", 0, "shared")
    sch.swizzle("padded", 0)
    with pytest.raises(refcomp.ScheduleError, match="no empty buffer, and x may be one"):
        sch.tensorize(sch.get_loops("padded")[0], "tma_load_float32")


@pytest.mark.parametrize("tiling", ["192x192 tiles", "128x192 tiles", "192x64 tiles"])
def test_ragged_tiles_with_a_residual_are_right_in_both_versions(tiling):
    x, w, r = (te.placeholder(shape, "float16") for shape in ((203, 64), (64, 200), (203, 200)))
    kernel = build(te.create_prim_func([x, w, r, x @ w + r]), tiling=tiling)
    a, b, c = (whole_numbers(each.shape, "float16", seed) for seed, each in enumerate((x, w, r)))
    np.testing.assert_array_equal(run(kernel, a, b, c), (a.astype(float) @ b).astype(np.float16) + c)


@pytest.mark.parametrize("sliding", [False, True])
def test_a_graph_coalesces_the_rows_of_a_product_for_the_copy_engine(sliding):
    x, r, w = (te.placeholder(shape, "float16") for shape in ((3, 5, 7, 64), (3, 5, 7, 32), (64, 32)))
    y = ops.conv(x, ops.reshape(w, (1, 1, 64, 32))) if sliding else x @ w
    kernel = refcomp.build(graph := refcomp.Graph.of({"x": x, "r": r, "w": w}, y + r), HOPPER)
    (replayed,) = coalesce_rows(fuse(graph), (), check=True).funcs
    assert len(replayed.params[0].shape) == 2
    assert "stages by TMA" in kernel.report
    a, c, b = (whole_numbers(each.shape, "float16", seed) for seed, each in enumerate((x, r, w)))
    np.testing.assert_array_equal(run(kernel, a, c, b), (a.astype(float) @ b).astype(np.float16) + c)


def test_rows_are_not_coalesced_where_an_operand_follows_only_one_of_them():
    x, r, w = (te.placeholder(shape, "float16") for shape in ((3, 5, 64), (5, 40), (64, 40)))
    kernel = refcomp.build(refcomp.Graph.of({"x": x, "r": r, "w": w}, x @ w + r), HOPPER)
    a, c, b = (whole_numbers(each.shape, "float16", seed) for seed, each in enumerate((x, r, w)))
    np.testing.assert_array_equal(run(kernel, a, c, b), (a.astype(float) @ b).astype(np.float16) + c)
