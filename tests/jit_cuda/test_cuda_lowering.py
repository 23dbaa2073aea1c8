"""GPU lowering of hand-written funcs. The lowered func runs with every trap on, and must give NumPy's answer."""

import random

import numpy as np
import pytest

import refcomp
from refcomp.spec.ir import Alloc, Barrier, Call, For, statements
from tests.cuda_support import count, func, run, whole_numbers


def buffers(a, b, dtype="float32"):
    return f'A: T.Buffer({a}, "{dtype}"), B: T.Buffer({b}, "{dtype}")'


def build(params, body, **options):
    return refcomp.build(func(params, body), "cuda", check=True, **options)


def bound(kernel):
    loops = (stmt for stmt in statements(kernel.program) if isinstance(stmt, For) and stmt.thread)
    return {loop.thread: loop.extent.value for loop in loops}


def homes(kernel):
    found = [stmt.buffer for stmt in statements(kernel.program) if isinstance(stmt, Alloc)]
    return {b.name: (b.scope, *(n.value for n in b.shape)) for b in (*found, *kernel.program.scratch)}


STAGED = {"A_wide": ("local", 4), "S_wide": ("local", 4)}
"""The registers that a wide copy from A to S passes through."""
SIBLINGS = """
    S = T.sblock_alloc_buffer((3, 40), "float32", scope="local")
    for b in T.thread_binding(3, thread="blockIdx.x"):
        for i in T.thread_binding(40, thread="threadIdx.x"):
            S[b, i] = A[b, i] * T.float32(2)
        for j in T.thread_binding(20, thread="threadIdx.x"):
            B[b, j] = S[b, {}]
"""


def test_a_local_buffer_that_other_threads_read_is_widened():
    kernel, a = build(buffers((3, 40), (3, 20)), SIBLINGS.format("39 - j")), whole_numbers((3, 40))
    np.testing.assert_array_equal(run(kernel, a), 2 * a[:, :19:-1])
    assert homes(kernel) == {"S": ("shared", 1, 40)}
    assert (count(kernel.program, Barrier), bound(kernel)) == (1, {"blockIdx.x": 3, "threadIdx.x": 40})


def test_a_local_buffer_that_each_thread_keeps_stays_in_registers():
    kernel, a = build(buffers((3, 40), (3, 20)), SIBLINGS.format("j")), whole_numbers((3, 40))
    np.testing.assert_array_equal(run(kernel, a), 2 * a[:, :20])
    assert (homes(kernel), count(kernel.program, Barrier)) == ({"S": ("local", 1, 1)}, 0)


def test_scratch_too_large_for_shared_memory_moves_to_global_memory():
    body = """
        S = T.sblock_alloc_buffer((100000,), "float32")
        for b in T.thread_binding(2, thread="blockIdx.x"):
            for i in T.thread_binding(500, thread="threadIdx.x"):
                for k in range(200):
                    S[i * 200 + k] = A[b, i * 200 + k]
            for j in T.thread_binding(500, thread="threadIdx.x"):
                for l in range(200):
                    B[b, l * 500 + j] = S[l * 500 + j]
    """
    kernel, a = build(buffers((2, 100000), (2, 100000)), body), whole_numbers((2, 100000))
    np.testing.assert_array_equal(run(kernel, a), a)
    assert homes(kernel) == {"S": ("global", 2, 100000)}
    with pytest.raises(refcomp.TargetError, match="400000 bytes of shared memory"):
        refcomp.build(
            func(buffers((2, 100000), (2, 100000)), body.replace('"float32")', '"float32", scope="shared")')), "cuda"
        )


STENCIL = """
    S = T.sblock_alloc_buffer((2, 16), "float32")
    for t in range({steps}):
        for b in T.thread_binding(2, thread="blockIdx.x"):
            for i in T.thread_binding(16, thread="threadIdx.x"):
                S[b, i] = A[{row}, (i + 1) % 16]
        for c in T.thread_binding(2, thread="blockIdx.x"):
            for j in T.thread_binding(16, thread="threadIdx.x"):
                A[c, j] = S[c, j] + T.float32(1)
"""


@pytest.mark.parametrize(("steps", "launches"), [(3, 2), (71, 1)])
def test_blocks_under_a_serial_loop_see_each_others_results(steps, launches, monkeypatch):
    monkeypatch.setattr("refcomp.jit_cuda.lowering.launches.MAX_REPEATS", 64)
    kernel = build('A: T.Buffer((2, 16), "float32")', STENCIL.format(steps=steps, row="1 - b"))
    a = whole_numbers((2, 16))
    want = np.roll(a[::-1], -steps, axis=1) + steps
    np.testing.assert_array_equal(run(kernel, a), want)
    assert kernel.source.count("__global__") == launches


def test_independent_blocks_move_out_of_the_loops_around_them():
    body = """
        for t in range(100):
            for i in T.thread_binding(8, thread="threadIdx.x"):
                for b in T.thread_binding(5, thread="blockIdx.y"):
                    B[b, i] = T.if_then_else(t == 0, T.float32(0), B[b, i]) + A[b, i]
    """
    kernel, a = build(buffers((5, 8), (5, 8)), body), whole_numbers((5, 8))
    np.testing.assert_array_equal(run(kernel, a), 100 * a)
    assert (bound(kernel), count(kernel.program, Barrier)) == ({"blockIdx.y": 5, "threadIdx.x": 8}, 0)


def test_statements_outside_thread_loops_run_once():
    body = """
        for v in T.thread_binding(2, thread="vthread.x"):
            B[v, 0] = A[v, 0]
            for i in T.thread_binding(7, thread="threadIdx.y"):
                B[v, i + 1] = B[v, 0] + A[v, i + 1]
            B[v, 0] = B[v, 0] + B[v, 7]
    """
    a = whole_numbers((2, 8))
    want = a + a[:, :1]
    want[:, 0] += a[:, 7]
    np.testing.assert_array_equal(run(build(buffers((2, 8), (2, 8)), body), a), want)


def test_a_thread_loop_under_diverging_control_runs_serially():
    body = """
        for i in T.thread_binding(4, thread="threadIdx.y"):
            for z in T.thread_binding(8, thread="threadIdx.x"):
                B[i, z] = A[i, z]
            for k in range(i):
                for j in T.thread_binding(4, thread="threadIdx.x"):
                    B[i, j] = B[i, j] + B[i, 7 - j]
    """
    a = whole_numbers((4, 8))
    want = a.copy()
    want[:, :4] += np.arange(4)[:, None] * a[:, :3:-1]
    np.testing.assert_array_equal(run(build(buffers((4, 8), (4, 8)), body), a), want)


TILED = """
    S = T.sblock_alloc_buffer((5, 32), "float32", scope="shared")
    for y in T.thread_binding(2, thread="threadIdx.y"):
        for x in T.thread_binding(4, thread="threadIdx.x"):
            B[y, x] = T.float32(0)
            for k in T.serial(5, annotations={{"pipeline_stages": {stages}}}):
                for fy in T.thread_binding(2, thread="threadIdx.y"):
                    for fx in T.thread_binding(4, thread="threadIdx.x"):
                        for v in T.vectorized(4):
                            S[k, fy * 16 + fx * 4 + v] = {fetched}
                B[y, x] = B[y, x] + S[k, 31 - y * 4 - x]
"""
FETCHED = "A[k, fy * 16 + fx * 4 + v]"


@pytest.mark.parametrize("stages", [1, 2, 3, 5])
def test_a_cooperative_fetch_is_made_once_and_may_run_ahead(stages):
    kernel, a = build(buffers((5, 32), (2, 4)), TILED.format(stages=stages, fetched=FETCHED)), whole_numbers((5, 32))
    np.testing.assert_array_equal(run(kernel, a), a.sum(0)[:23:-1].reshape(2, 4))
    assert homes(kernel) == {"S": ("shared", *[stages] * (stages > 1), 1, 32)} | (STAGED if stages == 1 else {})
    assert (count(kernel.program, Barrier), count(kernel.program, Call)) == ((1, 2) if stages > 1 else (2, 0))


def test_a_fetch_that_differs_by_thread_gets_a_tile_for_each():
    body = TILED.format(stages=1, fetched=f'{FETCHED} + T.Cast("float32", y)')
    kernel, a = build(buffers((5, 32), (2, 4)), body), whole_numbers((5, 32))
    np.testing.assert_array_equal(run(kernel, a), a.sum(0)[:23:-1].reshape(2, 4) + np.array([[0], [5]]))
    assert homes(kernel) == {"S": ("shared", 2, 1, 32)} | STAGED


@pytest.mark.parametrize(
    ("stages", "fetched", "message"), [(3, "B[y, x]", "memory that it leaves alone"), (0, FETCHED, "number of stages")]
)
def test_a_pipeline_that_cannot_be_proved_is_refused(stages, fetched, message):
    with pytest.raises(refcomp.ScheduleError, match=message):
        build(buffers((5, 32), (2, 4)), TILED.format(stages=stages, fetched=fetched))


REDUCTION = """
    for i in T.thread_binding(3, thread="{0}"):
        for ko in T.thread_binding(4, thread="{1}"):
            for ki in T.thread_binding(13, thread="threadIdx.x"):
                with T.sblock("B"):
                    vi = T.axis.spatial(3, i)
                    vk = T.axis.reduce(50, ko * 13 + ki)
                    T.where(ko * 13 + ki < 50)
                    with T.init():
                        B[vi] = T.float32(1)
                    B[vi] = {2}
"""


@pytest.mark.parametrize("axes", [("blockIdx.x", "threadIdx.y"), ("threadIdx.z", "threadIdx.y")])
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("update", ["B[vi] + A[vi, vk]", "T.min(B[vi], A[vi, vk])"])
def test_cross_thread_reductions(axes, update, strict):
    kernel, a = build(buffers((3, 50), (3,)), REDUCTION.format(*axes, update), strict=strict), whole_numbers((3, 50))
    np.testing.assert_array_equal(run(kernel, a), a.sum(1) + 1 if "+" in update else a.min(1, initial=1))
    assert bound(kernel)["threadIdx.x"] == (1 if strict else 13)


@pytest.mark.parametrize(
    ("loops", "message"),
    [
        ({"threadIdx.x": 1025}, "threadIdx.x runs to 1025"),
        ({"threadIdx.z": 65}, "threadIdx.z runs to 65"),
        ({"threadIdx.y": 33, "threadIdx.x": 32}, "1056 threads"),
    ],
)
def test_launch_limits(loops, message):
    lines = [
        f'{" " * at}for i{at} in T.thread_binding({n}, thread="{axis}"):' for at, (axis, n) in enumerate(loops.items())
    ]
    lines.append(f"  B[{', '.join(f'i{at}' for at in range(len(loops)))}] = 1")
    with pytest.raises(refcomp.TargetError, match=message):
        refcomp.build(func(f'B: T.Buffer({tuple(loops.values())}, "int32")', "\n".join(lines)), "cuda")


def test_blocks_take_turns_on_an_axis_that_is_too_short():
    body = """
        S = T.sblock_alloc_buffer((70000, 2), "float32", scope="shared")
        for b in T.thread_binding(70000, thread="blockIdx.y"):
            for i in T.thread_binding(2, thread="threadIdx.x"):
                S[b, i] = A[b, i]
            for j in T.thread_binding(2, thread="threadIdx.x"):
                B[b, j] = S[b, 1 - j]
    """
    kernel, a = build(buffers((70000, 2), (70000, 2)), body), whole_numbers((70000, 2))
    np.testing.assert_array_equal(run(kernel, a), a[:, ::-1])
    assert "gridDim.y" in kernel.source


def random_body(rng, depth, loops, tiles, names):
    """Loops of every kind, tiles and conditions, around stores that mix elements. Those that race are thrown away."""

    def element(buffer, writes=False):
        if buffer in tiles:
            return f"{buffer}[({' + '.join(rng.sample(['0', '1', *loops], 2))}) % 4]"
        digits = [*loops[:3], *rng.choices("0001", k=3)][:3]
        if not writes and rng.random() < 0.4:
            digits[rng.randrange(3)] = rng.choice(["0", f"3 - {digits[2]}", *loops])
        return f"{buffer}[{', '.join(digits)}]"

    def loop(name, extent):
        axis = rng.choice(["threadIdx.x"] * 4 + ["threadIdx.y"] * 3 + ["blockIdx.x", "vthread.x", "", ""])
        return f"for {name} in " + (f'T.thread_binding({extent}, thread="{axis}"):' if axis else f"range({extent}):")

    lines = []
    for _ in range(rng.choice([1, 2, 2])):
        name, roll = f"i{next(names)}", rng.random()
        if depth == 0 or roll < 0.15:
            target = element(rng.choice(["B", "B", "B", "C", "C", *tiles]), writes=True)
            lines.append(f"{target} = {element(rng.choice(['A', 'C', *tiles * 3]))} + {rng.choice([target, '1'])}")
        elif roll < 0.35:
            tile, scope = f"S{name}", rng.choice(["shared", "shared", "local"])
            lines += [f'{tile} = T.alloc_buffer((4,), "int32", scope="{scope}")', loop(name, 4)]
            lines.append(f"    {tile}[{name}] = A[{name}, {rng.choice(['0', '1', *loops])}, 0]")
            tiles = [*tiles, tile]
        else:
            heads = [loop(name, rng.randint(1, 4))] * 12 + [f"for {name} in range({rng.choice(['2', *loops])}):"]
            head = rng.choice([*heads, f"if {element(rng.choice('AC'))} > 0:", f"if {rng.choice(['0', *loops])} < 2:"])
            within = random_body(rng, depth - 1, [*loops, name] if "for" in head else loops, tiles, names)
            lines += [head, *(f"    {line}" for line in within)]
    return lines


def test_random_programs_keep_their_serial_meaning(seeds=range(150)):
    params = ", ".join(f'{name}: T.Buffer((4, 4, 4), "int32")' for name in "ABC")
    valid = barriers = 0
    for seed in seeds:
        body = random_body(random.Random(seed), 3, [], [], iter(range(1000)))
        program = func(params, "\n ".join(['for one in T.thread_binding(1, thread="blockIdx.z"):', *body]))
        want = list(whole_numbers((3, 4, 4, 4), "int32", seed))
        got = [array.copy() for array in want]
        try:
            refcomp.build(program, "interp")(*want)
            lowered = refcomp.lower(program, "cuda")
        except (refcomp.Trap, refcomp.InvalidProgram):
            continue
        refcomp.build(lowered, "interp")(*got)
        np.testing.assert_array_equal(got, want, err_msg=str(program))
        valid, barriers = valid + 1, barriers + bool(count(lowered, Barrier))
    assert valid > 50 and barriers > 15


def test_an_instructions_shared_operand_cannot_span_launches():
    body = """
        S = T.sblock_alloc_buffer((4,), "float32", scope="shared")
        T.call_instruction("cp_async_4xfloat32", A[0], S[0])
        T.ptx_commit_group()
        T.ptx_wait_group(0)
        for b in T.thread_binding(4, thread="blockIdx.x"):
            B[b] = S[b]
    """
    with pytest.raises(refcomp.TargetError, match="needs S in shared, but more than one block or launch uses it"):
        refcomp.lower(func(buffers((4,), (4,)), body), "cuda")


@pytest.mark.parametrize("claim", ["", ', annotations={"lanes": 4}'])
@pytest.mark.parametrize(("start", "widths"), [(4, [4]), (2, [2, 4]), (1, [4])])
def test_only_aligned_accesses_are_wide_whatever_a_lowered_func_claims(start, widths, claim):
    text = f"""
@T.prim_func(lowered=True)
def main({buffers((16,), (8,))}):
    for t in T.thread_binding(2, thread="threadIdx.x"):
        for i in T.vectorized(4{claim}):
            B[4 * t + i] = A[4 * t + i + {start}]
"""
    kernel, a = refcomp.build(refcomp.parse(text), "cuda", check=True), whole_numbers((16,))
    np.testing.assert_array_equal(run(kernel, a), a[start : start + 8])
    assert sorted({x.lanes for x in statements(kernel.program) if isinstance(x, For)} - {1}) == widths
    assert (">*)&A_[" in kernel.source) == (start % 2 == 0)
    assert refcomp.lower(kernel.program, "cuda") == kernel.program


def test_scratch_that_may_be_read_unwritten_is_zeroed_by_many_threads():
    body = """
        S = T.sblock_alloc_buffer((3, 1, 100), "int32")
        S[At[0], 0, 99] = 5
        for i, j in T.grid(3, 100):
            B[i, j] = S[i, 0, j]
    """
    kernel = refcomp.build(func('At: T.Buffer((1,), "int32"), B: T.Buffer((3, 100), "int32")', body), "cuda")
    np.testing.assert_array_equal(run(kernel, np.int32([2])).ravel(), [0] * 299 + [5])
    assert [loop.extent.value for loop in statements(kernel.program.body[:1]) if isinstance(loop, For)] == [2, 256]


def test_a_choice_between_an_input_and_what_the_kernel_writes_is_no_read_only_load():
    """NVVM would load either through the read-only cache, and so move that load above the store before it."""
    params = 'A: T.Buffer((9,), "int32"), C: T.Buffer((9,), "int32"), B: T.Buffer((10,), "int32")'
    body = (
        'for _ in T.thread_binding(1, "threadIdx.x"):\n  for i in range(9):\n    B[i + 1] = A[i] if C[i] > 0 else B[i]'
    )
    kernel = refcomp.build(func(params, body), "cuda")
    assert "__restrict__" not in kernel.source
    given = np.arange(1, 10, dtype=np.int32), np.int32([0, 1, 0, 0, 1, 1, 0, 0, 0])
    np.testing.assert_array_equal(run(kernel, *given), [0, 0, 2, 2, 2, 5, 6, 6, 6, 6])
