"""The CPU emitter, on hand-built lowered funcs."""

import re
from itertools import permutations, product
from textwrap import indent

import numpy as np
import pytest

import refcomp
from conformance.runner import differences
from refcomp.jit_cpu.backend import BACKEND
from refcomp.jit_cpu.codegen import entry, native
from refcomp.jit_cpu.lowering import plan_unrolling, strip_mine
from refcomp.jit_cpu.target import CpuTarget, host
from refcomp.spec import arithmetic
from refcomp.spec.backend import Plan, Slot, Step
from refcomp.spec.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64, DType
from refcomp.spec.expr import CHOICES, COMPARISONS, Buffer, Const, Layout, Op, Var, cast, const, index, op
from refcomp.spec.instructions import x86
from refcomp.spec.ir import Alloc, Assert, Call, For, Func, If, Instruction, Let, LoopKind, Needs, Store, Tile, While
from refcomp.support.errors import InvalidProgram, TargetError, Trap

SPELLINGS = ["cpu", "aarch64", "cortex-m7", *["llvm -mcpu=x86-64"] * ("sse2" in host().features)]
TARGETS = [name for name in SPELLINGS if not BACKEND.unavailable(BACKEND.target(name))]
VECTOR, PARALLEL, UNROLLED = LoopKind.VECTOR, LoopKind.PARALLEL, LoopKind.UNROLLED
i, j, k = Var("i"), Var("j"), Var("k")
n = Var("n", bound=1 << 40)
every_target = pytest.mark.parametrize("target", TARGETS)


def buffer(name, shape, dtype=F32, **more):
    return Buffer(name, tuple(map(index, shape)), dtype, **more)


def loop(var, extent, *body, kind=LoopKind.SERIAL):
    return For(var, index(extent), body, kind)


def put(target, indices, value):
    return Store(target, target[indices].indices, value)


def plan_of(params, *body, target=None):
    target = target or host()
    func = strip_mine(plan_unrolling(Func("f", tuple(params), body, lowered=True), target), target)
    return Plan((Step(func, tuple(Slot("argument", at) for at in range(len(params)))),))


def compiled(params, *body, target="cpu", threads=1):
    target = BACKEND.target(target)
    executable = BACKEND.compile(plan_of(params, *body, target=target), (), target, threads, lambda _, make: make())
    return lambda *arrays, **sizes: executable(arrays, sizes)


def source_of(params, body, target=None, threaded=False):
    return entry.emit(plan_of(params, body, target=target), target or host(), threaded)


def edge_values(dtype):
    rng = np.random.default_rng(dtype.bits)
    if dtype is BOOL:
        return np.array([False, True])
    noise = np.frombuffer(rng.bytes(12 * dtype.bytes), dtype.numpy)
    if dtype.is_int:
        ties = [(1 << power) + (1 << power - 8) + extra for power in (24, 30, 60) for extra in (-1, 0, 1)]
        plain = [0, 1, 2, 3, 7, -1, -2, -7, dtype.bits - 1, dtype.bits, dtype.lowest, dtype.highest, 2049, 65520, *ties]
        plain += [-value for value in ties]
        return np.concatenate([np.array([v for v in plain if dtype.lowest <= v <= dtype.highest], dtype.numpy), noise])
    plain = [0.0, 0.5, 1, 1.5, 2.5, 0.3, 7, 127.5, 128, 255.5, 256, 65504, 65519.99, 65520, 2.0**31, 2.0**32, 2.0**63]
    plain += [2.0**64, np.inf, np.nan, 2.0**-24, 2.0**-25, 2.0**-25 + 2.0**-70, 1e-40, 5e-324, 1e300]
    plain += [1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-8 + 2.0**-40]
    with np.errstate(all="ignore"):
        return np.concatenate([np.array(plain + [-value for value in plain]).astype(dtype.numpy), noise])


def same_bits(got, want):
    return ~differences(got, want)


def operations_on(dtype):
    for name, signature in arithmetic.SIGNATURES.items():
        if dtype not in signature.dtypes:
            continue
        if name == "cast":
            yield from ((name, to) for to in DType if to is not dtype)
        elif name == "bitcast":
            yield from ((name, to) for to in signature.dtypes if to.bits == dtype.bits and to is not dtype)
        else:
            yield name, BOOL if name in COMPARISONS else dtype


@pytest.mark.parametrize("dtype", DType, ids=str)
@pytest.mark.parametrize(("target", "kind"), [("cpu", LoopKind.SERIAL), *((name, VECTOR) for name in TARGETS)])
def test_every_operation_has_the_interpreters_bits(dtype, target, kind):
    values = edge_values(dtype)
    a, b = (np.resize(grid, -(-grid.size // 64) * 64) for grid in np.meshgrid(values, values))
    c = np.random.default_rng(0).permutation(a)
    inputs = [buffer(name, [a.size], dtype) for name in "abc"] + [buffer("p", [a.size], BOOL)]
    arrays = [a, b, c, np.arange(a.size) % 3 == 0]
    cases = [(name, to) for name, to in operations_on(dtype) if dtype not in (F16, BF16) or name not in ELEMENTARY[1:]]
    outputs = [buffer(f"out{at}", [a.size], to) for at, (_, to) in enumerate(cases)]
    picks = [[3, 0, 1] if name in CHOICES else range(arithmetic.SIGNATURES[name].arity) for name, _ in cases]
    body = [
        loop(i, a.size, put(out, i, Op(name, tuple(inputs[at][i] for at in pick), to)), kind=kind)
        for (name, to), out, pick in zip(cases, outputs, picks, strict=True)
    ]
    results = [np.zeros(a.size, out.dtype.numpy) for out in outputs]
    compiled(inputs + outputs, *body, target=target)(*arrays, *results)
    for (name, to), got, pick in zip(cases, results, picks, strict=True):
        want = arithmetic.apply(name, [arrays[at] for at in pick], to)
        wrong = np.flatnonzero(~same_bits(got, want))
        assert not wrong.size, f"{name} to {to} of {a[wrong[0]]}, {b[wrong[0]]}: {got[wrong[0]]}, not {want[wrong[0]]}"


ELEMENTARY = arithmetic.elementary.NAMES


@every_target
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_16_bit_float_widens_and_every_tie_narrows(dtype, target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    exact = halves.astype(np.float32)
    with np.errstate(all="ignore"):
        ties = (exact.astype(np.float64) / 2 + np.roll(exact, -1) / 2).astype(np.float32)
        near = np.concatenate([ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))])
        want = near.astype(dtype.numpy)
    h, w, f, r = buffer("h", [1 << 16], dtype), buffer("w", [1 << 16]), buffer("f", [n]), buffer("r", [n], dtype)
    widen, narrow = put(w, i, cast(h[i], F32)), put(r, j, cast(f[j], dtype))
    run = compiled([h, w, f, r], loop(i, 1 << 16, widen, kind=VECTOR), loop(j, n, narrow, kind=VECTOR), target=target)
    wide, rounded = np.empty_like(exact), np.empty_like(want)
    run(halves, wide, near, rounded, n=near.size)
    assert same_bits(wide, exact).all() and same_bits(rounded, want).all()


@pytest.mark.parametrize("dtype", [I8, I32, I64, DType.U32], ids=str)
def test_division_by_a_literal(dtype):
    x = edge_values(dtype)
    divisors = [d for d in (0, 1, 3, 8, -1, -4, dtype.highest, dtype.lowest) if d >= dtype.lowest]
    cases = [(name, d) for name in ("div", "mod", "floordiv", "floormod") for d in divisors]
    a, out = buffer("a", [x.size], dtype), buffer("out", [len(cases), x.size], dtype)
    got = np.zeros((len(cases), x.size), dtype.numpy)
    stores = [put(out, (at, i), op(name, a[i], d)) for at, (name, d) in enumerate(cases)]
    compiled([a, out], loop(i, x.size, *stores))(x, got)
    for row, (name, d) in zip(got, cases, strict=True):
        assert np.array_equal(row, arithmetic.apply(name, [x, np.array(d, dtype.numpy)], dtype)), (name, d)


def fenced(values):
    """A copy of `values` that ends, at an odd address, where an unreadable page begins."""
    import ctypes
    import mmap

    size = -(-(values.nbytes + 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - 1 - values.nbytes : size - 1].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@every_target
@pytest.mark.parametrize("count", [1, 2, 7, 16, 17, 64, 203, None])
def test_vector_accesses_stay_within_their_buffers(count, target):
    extent = n if count is None else Const(count)
    a, at, out = buffer("a", [5 * extent]), buffer("at", [extent], I32), buffer("out", [9, 2 * extent])
    end = 5 * extent - 1
    reads = [a[4 * extent + i], a[end - i], a[3 * extent + 1 + 2 * i], a[2 * extent + 2 + 3 * i], a[5 * i + 4], a[end]]
    reads += [a[at[i]], op("if_then_else", i + 3 < extent, a[4 * extent + i + 3], a[i // 3])]
    stores = [put(out, (row, i), read) for row, read in enumerate(reads)] + [put(out, (8, 2 * i + 1), a[i])]
    run = compiled([a, at, out], loop(i, extent, *stores, kind=VECTOR), target=target)
    for size in [count] if count else [0, 1, 15, 16, 33]:
        x, lane = np.arange(5 * size, dtype=np.float32), np.arange(size)
        picks, want = (lane * 7 % max(size, 1)).astype(np.int32), np.full((9, 2 * size), -1, np.float32)
        got = fenced(want)
        run(fenced(x), fenced(picks), got, n=size)
        want[:8, :size] = [
            *(4 * size + lane, 5 * size - 1 - lane, 3 * size + 1 + 2 * lane, 2 * size + 2 + 3 * lane, 5 * lane + 4),
            *(0 * lane + 5 * size - 1, picks, np.where(lane + 3 < size, 4 * size + lane + 3, lane // 3)),
        ]
        want[8, 1::2] = lane
        assert np.array_equal(got, want)


@every_target
def test_control_flow_within_a_vector_loop(target):
    a, out = buffer("a", [5, 37], I32), buffer("out", [4, 37], I32)
    total, left, x = buffer("total", [2], I32), buffer("left", [], I32), Var("x", I32)
    zero, one = const(0, I32), const(1, I32)
    summed = Alloc(
        total,
        (
            put(total, 1, zero),
            loop(k, 5, Let(x, a[k, i], (If(x > 3, (put(total, 1, total[1] + x),), (put(total, 1, total[1] - 1),)),))),
            put(out, (0, i), total[1]),
            If(i > 99, (put(out, (0, i), a[1 << 40, 0]),)),
            If(op("eq", i, 20), (put(out, (3, 0), a[0, i]),)),
        ),
    )
    triangle = loop(k, j % 5, put(out, (1, j), out[1, j] + a[k, j]))
    halve = While(left[()] > 0, (put(left, (), left[()] // 2), put(out, (2, k), out[2, k] + one)))
    body = [loop(i, 37, summed, kind=VECTOR), loop(j, 37, triangle, kind=VECTOR)]
    body.append(loop(k, 37, Alloc(left, (put(left, (), a[0, k]), halve)), kind=VECTOR))
    values, got = np.random.default_rng(1).integers(0, 9, (5, 37), np.int32), np.zeros((4, 37), np.int32)
    compiled([a, out], *body, target=target)(values, got)
    assert got[0].tolist() == np.where(values > 3, values, -1).sum(0).tolist()
    assert got[1].tolist() == [values[: at % 5, at].sum() for at in range(37)]
    assert got[2].tolist() == [int(value).bit_length() for value in values[0]]
    assert got[3].tolist() == [values[0, 20]] + [0] * 36


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("layout", [Layout(), Layout(((0, 32, 8),)), Layout(swizzle=(2, 2, 6))])
@pytest.mark.parametrize("width", [16, 3_000_000, n])
def test_allocations_of_any_size_are_private_to_a_thread(width, layout, threads):
    if width is n and layout.swizzle:
        width = Var("n", bound=5000)
    out, row = buffer("out", [6], I64), buffer("row", [2, width], I64, layout=layout)
    fill = loop(j, width, put(row, (0, j), i + j), put(row, (1, j), i * 1), kind=VECTOR)
    add = loop(k, width, put(out, i, out[i] + row[0, k] + row[1, k]))
    got, size = np.zeros(6, np.int64), width if isinstance(width, int) else 4099
    compiled([out], loop(i, 6, Alloc(row, (fill, add)), kind=PARALLEL), threads=threads)(got, n=size)
    assert got.tolist() == [size * (size - 1) // 2 + 2 * at * size for at in range(6)]


def test_a_register_tile_does_not_touch_the_stack():
    a, b, c, tile = buffer("a", [4, n]), buffer("b", [n, 8]), buffer("c", [4, 8]), buffer("tile", [4, 8])

    def over_tile(store):
        return loop(i, 4, loop(j, 8, store, kind=VECTOR))

    update = over_tile(put(tile, (i, j), tile[i, j] + a[i, k] * b[k, j]))
    body = over_tile(put(tile, (i, j), const(0, F32))), loop(k, n, update), over_tile(put(c, (i, j), tile[i, j]))
    source = source_of([a, b, c], Alloc(tile, body))
    assembly = native.compile_object(source, host(), assembly=True).decode()
    (kernel,) = re.findall(r"kernel\.\d+:(.*?)func_end", assembly, re.DOTALL)
    assert "alloca" in source and "mul" in kernel and "(%rsp" not in kernel and "[sp" not in kernel
    assert "fmadd" not in kernel and "fmla" not in kernel


def test_a_huge_unroll_stays_a_loop():
    out = buffer("out", [1000, 1000], I64)
    body = loop(i, 1000, loop(j, 1000, put(out, (i, j), i * 1000 + j), kind=UNROLLED), kind=UNROLLED)
    got = np.zeros(10**6, np.int64)
    compiled([out], body)(got)
    assert np.array_equal(got, np.arange(10**6))
    assert len(source_of([out], body)) < 10_000


def test_indices_past_32_bits():
    a, out = buffer("a", [3, 1 << 31], I8), buffer("out", [3], I8)
    try:
        big, got = np.zeros((3, 1 << 31), np.int8), np.zeros(3, np.int8)
    except MemoryError:
        pytest.skip("no room for 6 GB of untouched pages")
    big[:, -1] = 5, 6, 7
    compiled([a, out], loop(i, 3, put(out, i, a[i, (1 << 31) - 1]), kind=VECTOR))(big, got)
    assert got.tolist() == [5, 6, 7]


@pytest.mark.parametrize("kind", [LoopKind.SERIAL, VECTOR, PARALLEL])
def test_a_failed_assertion_is_a_trap_and_names_stay_out_of_the_source(kind):
    a = buffer('a"}\n@evil', [21])
    body = loop(i, 21, Assert(a[i] < 5.0, "small"), Assert(a[i] > 0.0, 'not "%positive"'), kind=kind)
    run, values = compiled([a], body, threads=2), np.ones(21, np.float32)
    run(values)
    values[20] = -1
    with pytest.raises(Trap, match='not "%positive"'):
        run(values)
    source = source_of([a], body, threaded=True)
    assert "evil" not in source and "positive" not in source


def instruction(template, feature="", language="llvm"):
    a, c = buffer("A", [2, 4]), buffer("C", [2, 4])
    body = Func("double", (a, c), (loop(i, 2, loop(j, 4, put(c, (i, j), c[i, j] + a[i, j] * 2.0))),))
    return Instruction("double", body, (Needs(), Needs()), ((language, template),), feature)


def calling(record, target="cpu"):
    a, c = buffer("a", [3, 4, 9]), buffer("c", [4, 5])
    tiles = Tile(a, a[2, 2 * k, 5].indices), Tile(c, c[2 * k, 1].indices)
    return compiled([a, c], loop(k, 2, Call(record, tiles)), target=target)


def test_a_template_sees_tiles_as_vectors():
    template = "%v1 = fadd <8 x float> %A, %A  ; exact\r\n\r\n\t%C.out = fadd <8 x float> %C, %v1"
    a, c = np.arange(108, dtype=np.float32).reshape(3, 4, 9), np.ones((4, 5), np.float32)
    calling(instruction(template))(a, c)
    assert np.array_equal(c[:, 1:], 1 + 2 * a[2, :, 5:]) and (c[:, 0] == 1).all()


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("%C.out = fadd <4 x float> %C, %A", "not valid"),
        ("%sum = fadd <8 x float> %C, %A", "undefined value"),
        ("%C.out = call <8 x float> @llvm.nonsense(<8 x float> %A)", "intrinsic"),
        ("%t = call i64 @llvm.readcyclecounter()\n%C.out = fadd <8 x float> %C, %A", "side effects"),
        ("%C.out = load <8 x float>, ptr null", "has the line"),
        ("%q = sdiv i32 1, 0\n%C.out = fadd <8 x float> %C, %A", "has the line"),
        ("%C.out = fadd <8 x float> %C, %A unreachable", "has the line"),
        ('%C.out = call <8 x float> asm "nop", "=x"()', "has the line"),
        ("%C.out = call <8 x float> @abort()", "has the line"),
    ],
)
def test_a_bad_template_is_refused(template, complaint):
    with pytest.raises(InvalidProgram, match=complaint):
        calling(instruction(template))


@pytest.mark.skipif("sse2" not in host().features, reason="names an x86 intrinsic")
def test_an_instruction_that_the_target_lacks():
    template = "%C.out = call <8 x float> @llvm.x86.avx.rcp.ps.256(<8 x float> %A)"
    for record, complaint in [
        (instruction(template, "avx"), "needs avx"),
        (instruction(template), "LLVM cannot compile"),
        (instruction("", language="cuda"), "no llvm template"),
    ]:
        with pytest.raises(TargetError, match=complaint):
            calling(record, "llvm -mcpu=x86-64")


@pytest.mark.skipif("sse2" not in host().features, reason="x86 instructions")
@pytest.mark.parametrize("record", list(x86.records()), ids=lambda record: record.name)
def test_a_built_in_instruction_does_what_its_body_says(record):
    params = record.body.params
    call = Call(record, tuple(Tile(param, (Const(0),) * len(param.shape)) for param in params))
    run = compiled(params, call, target=f"llvm -mcpu=x86-64 -mattr=+{record.feature}")
    if record.feature not in host().features:
        pytest.skip(f"compiled, but this CPU lacks {record.feature}")
    rng = np.random.default_rng(0)
    for _ in range(200):
        a, b, c = (rng.choice(edge_values(param.dtype), [size.value for size in param.shape]) for param in params)
        pairs = (b.astype(np.int64) * a).reshape(len(c), -1, 2).sum(-1)
        want = (c + (pairs.clip(-(2**15), 2**15 - 1) if "saturating" in record.name else pairs).sum(-1)).astype(
            np.int32
        )
        run(a, b, c)
        assert np.array_equal(c, want)


def test_aarch64_code_is_generated_from_any_host():
    arm = CpuTarget("cpu", frozenset({"neon"}), "aarch64-unknown-linux-gnu", "neoverse-n1")
    a, h = buffer("a", [n]), buffer("h", [n], F16)
    body = loop(i, n, put(h, i, cast(op("fma", a[i], a[i], cast(cast(a[i], F64), F32)), F16)), kind=VECTOR)
    assembly = native.compile_object(source_of([a, h], body, arm), arm, assembly=True)
    assert (arm.vector_bytes, arm.registers) == (16, 32) and b"fmla" in assembly and b"fcvtn" in assembly


@pytest.mark.parametrize("loop", ["range", "T.vectorized"])
@pytest.mark.parametrize(("source", "dtype"), [*permutations(["float16", "bfloat16", "float32", "float64"], 2)])
def test_a_choice_between_zero_and_a_converted_float_keeps_the_sign(source, dtype, loop):
    tests, x = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}, f"T.Cast('{dtype}', A[i])"
    forms = list(product(tests, ["A[i]", x], [0.0, -0.0], [1, -1]))
    lines = [
        f"    B[{at}, i] = T.Select({seen} {test} 0, {', '.join([f'T.{dtype}({zero})', x][::order])})"
        for at, (test, seen, zero, order) in enumerate(forms)
    ]
    body = "\n".join([f"for i in {loop}(4):", *lines])
    header = f"def main(A: T.Buffer((4,), '{source}'), B: T.Buffer(({len(forms)}, 4), '{dtype}')):"
    a = np.array([0.0, -0.0, 1, -1])
    got = refcomp.build(refcomp.parse(f"@T.prim_func\n{header}\n{indent(body, '    ')}"))(a.astype(source))
    want = np.array([np.where(tests[test](a, 0), *[zero, a][::order]) for test, _, zero, order in forms])
    assert got.astype(float).tobytes() == want.tobytes()


def test_a_stack_buffer_is_as_aligned_as_its_accesses_claim():
    """LLVM's language reference makes an access that overstates its alignment undefined."""
    a, kept, i, j = buffer("A", (11,), F64), buffer("S", (11,), F64), Var("i"), Var("j")
    body = Alloc(kept, (loop(i, 11, put(kept, i, a[i])), loop(j, 11, put(a, j, kept[10 - j]))))
    source = source_of([a], body, BACKEND.target("cortex-m7"))
    assert "alloca [88 x i8], align 8" in source and re.search(r"load double, ptr %\w+, align 8", source)


def test_no_undefined_lane_reaches_a_division_or_a_mask():
    """Lanes that are off read what was never written. Dividing by that, or masking with it, is undefined in LLVM."""
    a, kept, i, j = buffer("A", (3,), I64), buffer("S", (4,), I64), Var("i"), Var("j")
    divide = If(kept[j] > 1, (put(a, j, op("div", const(12, I64), kept[j])),))
    body = Alloc(kept, (loop(i, 3, put(kept, i, a[i])), loop(j, 3, divide, kind=LoopKind.VECTOR)))
    source = source_of([a], body, BACKEND.target("llvm -mcpu=x86-64-v4" if "sse2" in host().features else "cpu"))
    frozen = re.findall(r"(%\w+) = freeze", source)
    (divisor,) = re.findall(r"sdiv .*, (%\w+)", source)
    assert re.search(rf"{divisor} = select .* (%\w+)$", source, re.M)[1] in frozen
    assert "sse2" not in host().features or re.search(r"= and <4 x i1> <.*>, (%\w+)$", source, re.M)[1] in frozen
    np.testing.assert_array_equal(refcomp.build(Func("main", (a,), (body,)))(np.int64([1, 3, 4])), [1, 4, 3])
