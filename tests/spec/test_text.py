"""The text form: what TVM prints loads with TVM's meaning, and what refcomp prints loads back equal."""

import json
import math
import textwrap
from pathlib import Path

import numpy as np
import pytest

import refcomp
from refcomp import InvalidProgram, parse
from refcomp.interp import run
from refcomp.spec import ir
from refcomp.spec.dtypes import BF16, F16, F32, F64, I8, I32, U64
from refcomp.spec.expr import Buffer, Const, Layout, Var, const, op
from refcomp.spec.instructions import INSTRUCTIONS
from refcomp.spec.text import Module as Programs

DATA = Path(__file__).parents[1] / "data"
FROM_TVM = [json.loads(line) for line in (DATA / "tvm_printed.jsonl").read_text().splitlines()]

MATMUL = """\
# refcomp text 1
@T.prim_func(s_tir=True)
def main(A: T.Buffer(("n", 4), "float32"), B: T.Buffer((4, 8), "float32"), C: T.Buffer(("n", 8), "float32")):
    n = T.int64(bound=64, least=1)
    for i in T.thread_binding(n, thread="blockIdx.x"):
        for j, k in T.grid(9, 4):
            with T.sblock("C"):
                vj = T.axis.spatial(8, j)
                vi, vk = T.axis.remap("SR", [i, k])
                T.where(j < 8)
                with T.init():
                    C[vi, vj] = T.float32(0.0)
                C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]"""


def program(body, params='X: T.Buffer((8,), "int32"), Y: T.Buffer((8,), "int32")'):
    return f"@T.prim_func\ndef main({params}):\n" + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")


def result(body, x=range(8), given="int32", wanted="int32"):
    func = parse(program(body, f'X: T.Buffer((8,), "{given}"), Y: T.Buffer((8,), "{wanted}")'))
    assert parse(str(func)) == func
    y = np.zeros(8, wanted)
    run(func, [np.array(x, given), y])
    return y.tolist()


def test_prints_as_tvm_does():
    assert str(parse(MATMUL)) == MATMUL


@pytest.mark.parametrize("case", FROM_TVM, ids=lambda case: case["name"])
def test_what_tvm_prints_computes_what_tvm_computes(case):
    func = parse(case["program"])
    assert parse(str(func)) == func
    arrays = [np.array(value, param.dtype.numpy) for value, param in zip(case["args"], func.params, strict=True)]
    run(func, arrays)
    for array, want in zip(arrays, case["want"], strict=True):
        np.testing.assert_allclose(array, np.array(want, array.dtype), rtol=2e-6, atol=1e-6)


def test_what_tvm_has_tensorized_calls_the_same_instructions():
    text = (DATA / "tvm_wmma.tvmscript").read_text()
    func = parse(text)
    assert parse(str(func)) == func and '"wmma_sync_16x16x16_f16f16f16_trans"' in str(func)
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 32, 32)).astype(np.float16)
    run(func, [a, b, c := np.zeros_like(a)])
    assert np.array_equal(c, a @ b.T)
    with pytest.raises(refcomp.Trap, match="varies along j_0"):
        run(parse(text.replace("threadIdx.y", "threadIdx.x")), [a, b, c])
    for old, new in (("T.float32(0.0))", "T.float32(1.0))"), ("A_1.strides[0], ", "16, ")):
        with pytest.raises(refcomp.InvalidProgram, match="only as TVM's 16x16x16"):
            parse(text.replace(old, new))


def test_old_spellings_equal_new_ones():
    old = """
    import tvm
    from tvm.script import tir as T
    @tvm.script.ir_module
    class Module:
        @T.prim_func
        def main(a: T.handle, Y: T.Buffer[(8,), "int32"]) -> None:
            "A docstring."
            n = T.var("int32")
            X = T.match_buffer(a, [n], dtype="int32", offset_factor=1)
            with T.block("root"):
                Z = T.alloc_buffer([8], dtype="int32")
                for i in T.serial(0, 8):
                    with T.block("Z"):
                        v = T.axis.S(8, i)
                        T.reads([X[0:100]])
                        T.block_attr({"key": [1, T.int64(2)], "target": T.target("llvm")})
                        Z[v] = T.if_then_else(v < n, T.cast(X[v], "int32"), 0, dtype="int32")
    """
    new = """
    n = T.int64()
    Z = T.sblock_alloc_buffer((8,), "int32")
    for i in range(8):
        with T.sblock("Z"):
            v = T.axis.spatial(8, i)
            T.sblock_attr({"key": [1, 2]})
            Z[v] = T.if_then_else(v < n, X[v], 0)
    """
    assert parse(old) == parse(program(new, 'X: T.Buffer(("n",), "int32"), Y: T.Buffer((8,), "int32")'))


@pytest.mark.parametrize("opening", ['n = TypeVar("n")\n@T.prim_func\ndef main(', "@T.prim_func\ndef main[n: int]("])
def test_sizes_as_type_variables(opening):
    assert parse(opening + "A: T.Buffer((n,))):\n    A[0] = 1").sizes == (Var("n", bound=2**31 - 1),)


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("for i in range(2, 5):\n Y[i] = i", [0, 0, 2, 3, 4, 0, 0, 0]),
        ("for i in T.serial(1, 8, step=3):\n Y[i] = i", [0, 1, 0, 0, 4, 0, 0, 7]),
        ("for i in range(6, -1, -1):\n Y[i] = Y[i + 1] + 1", [7, 6, 5, 4, 3, 2, 1, 0]),
        ("for i in range(5, 2):\n Y[i] = 1", [0] * 8),
        ("for i in range(3):\n for j in range(i, 3):\n  Y[i] += j", [3, 3, 2, 0, 0, 0, 0, 0]),
        ("for i in range(4):\n for j in range(X[i], X[2 * i]):\n  Y[i] += j", [0, 1, 5, 12, 0, 0, 0, 0]),
        ("for i in range(2):\n for i in range(i + 1):\n  Y[i] += 1", [2, 1, 0, 0, 0, 0, 0, 0]),
        ("for i in T.grid(*X.shape):\n Y[i] = X.shape[0]", [8] * 8),
        ("s = 0\nfor i in range(8):\n s = s + X[i]\n Y[i] = s", [0, 1, 3, 6, 10, 15, 21, 28]),
        ("for i in range(8):\n Y[i] = 1 if 2 <= i < 4 else X[i] & 4", [0, 0, 1, 1, 4, 4, 4, 4]),
        ("for i in range(2):\n Y[i] = T.Div(i - 7, 2)\n Y[i + 2] = (i - 7) // 2", [-3, -3, -4, -3, 0, 0, 0, 0]),
        ("Y[0] = T.min_value('int32')\nY[1] = T.ceildiv(X[7], 2)", [-(2**31), 4, 0, 0, 0, 0, 0, 0]),
        ("V = X.view(2, 4)\nfor i in range(2):\n Y[i] = V[i, 3]", [3, 7, 0, 0, 0, 0, 0, 0]),
        (
            """
            for k in range(3, 6):
                with T.block("sum"):
                    v = T.axis.remap("R", [k])
                    with T.init():
                        Y[0] = 100
                    Y[0] += X[v]
            """,
            [112, 0, 0, 0, 0, 0, 0, 0],
        ),
        (
            """
            for i in range(2):
                with T.block():
                    i = T.axis.spatial((1, 3), i + 1)
                    T.where(i < 2)
                    S = T.match_buffer(X[3 * i : 3 * i + 2], (2,), "int32")
                    One = T.match_buffer(S[1], (), "int32")
                    Y[i] = S[0] * 10 + One[()]
            """,
            [0, 34, 0, 0, 0, 0, 0, 0],
        ),
    ],
)
def test_meaning(body, want):
    assert result(body) == want


@pytest.mark.parametrize(
    ("value", "given", "wanted", "want"),
    [
        ("X[i] + i", "int8", "int32", 101),
        ("X[i] * 2", "int8", "int32", 200),
        ("X[i] * T.int8(2)", "int8", "int32", -56),
        ("X[i] << 1", "int8", "int32", -56),
        ("X[i] * 0.1", "float16", "float32", 10.0),
        ("X[i] == 100.01", "float16", "int32", 1),
        ("T.max(X[i], 0) * 2", "int8", "int32", 200),
        ("X[i] * (i + 30000000)", "int32", "int64", 3000000100 - 2**32),
        ("X[i] * (i + T.int64(30000000))", "int32", "int64", 3000000100),
        ("X[i] * 0.5 + i", "int32", "float32", 51.0),
        ("X[i] * 0.1", "float64", "float64", 10.0),
        ("T.reinterpret('float32', i + 1065353215)", "int32", "float32", 1.0),
        ("T.min_value('float16')", "int32", "float32", -65504.0),
    ],
)
def test_mixed_types_follow_tvm(value, given, wanted, want):
    assert result(f"for i in range(8):\n Y[i] = {value}", [100] * 8, given, wanted)[1] == want


def test_a_scalar_parameter_is_a_0d_buffer_and_may_be_a_size():
    body = "A = T.match_buffer(a, (n,))\nfor i in range(n):\n A[i] = A[i] * scale"
    func = parse(program(body, "a: T.handle, scale: T.float32, n: T.int32"))
    assert parse(str(func)) == func
    data = np.array([1, 2], "float32")
    run(func, [data, np.array(3, "float32"), np.array(2, "int32")])
    assert data.tolist() == [3, 6]
    with pytest.raises(refcomp.Trap, match="n disagrees"):
        run(func, [data, np.array(3, "float32"), np.array(5, "int32")])


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64])
def test_float_literals_keep_their_bits(dtype):
    buffer = Buffer("A", (), dtype)
    with np.errstate(invalid="ignore"):
        patterns = np.frombuffer(np.random.default_rng(0).bytes(300 * dtype.bytes), dtype.numpy).astype(float).tolist()
    values = [*patterns, 0.1, -0.0, math.inf, -math.inf, math.nan, 1e-45, 1e-320]
    func = ir.Func("f", (buffer,), tuple(ir.Store(buffer, (), const(value, dtype)) for value in values))
    assert parse(str(func)) == func


def test_literals_are_not_folded_or_retyped():
    values = [op("sub", 1, -2), op("neg", const(-3)), op("max", const(1, I32), 2), const(2**64 - 1, U64)]
    values += [op("select", True, const(1, I8), 2), op("lt", 1, 2), op("abs", const(-(2**31), I32)), const(-(2**63))]
    func = ir.Func("f", (), tuple(ir.Let(Var("x", value.dtype), value, ()) for value in values))
    assert parse(str(func)) == func


@pytest.mark.parametrize("name", ["root", "", 'a"b\\', "line\nbreak", "<b>&", "é\u2028\0\ud800", "# refcomp text 9"])
def test_odd_block_names_and_messages(name):
    block = ir.Block(name, (), (ir.Assert(op("lt", 1, 2), name),), annotations=((name, (name, 1.5, (True, math.inf))),))
    func = ir.Func("f", (), (block,))
    assert parse(str(func)) == func


def test_a_lowered_func_with_every_kind_of_statement():
    copy = next(record for record in INSTRUCTIONS.values() if record.queue == "copy")
    dtype, thread = copy.body.params[0].dtype, Var("t")
    source = Buffer("t", (Const(8), Const(64)), dtype)
    shared = Buffer("S", source.shape, dtype, "shared", Layout(((0, 16, 8),), (2, 3, 6)))
    tiles = [ir.Tile(shared if "shared" in needs.scopes else source, (thread, Const(0))) for needs in copy.needs]
    code = (ir.Call(copy, tuple(tiles)), ir.Commit(), ir.Wait(1), ir.Barrier(), ir.While(thread < 0, ()))
    launch = ir.Alloc(shared, (ir.For(thread, Const(8), code, ir.LoopKind.BOUND, "threadIdx.x"),))
    func = ir.Func("f", (source,), (launch,), lowered=True, annotations=(("arch", "sm_90"),))
    assert parse(str(func)) == func


def test_instruction_bodies_load_back():
    assert all(parse(str(record.body)) == record.body for record in INSTRUCTIONS.values())


def test_modules():
    func = parse(MATMUL)
    assert parse(str(Programs(main=func)))["main"] == func
    module = parse(str(Programs(main=func, other=func.but(name="other"))))
    assert list(module) == ["main", "other"]
    assert parse(str(module)) == module
    with pytest.raises(InvalidProgram, match="no 'third'; it has main, other"):
        module["third"]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("def", "\x1b[1;32mdef\x1b[0m").encode(),
        lambda text: f"# café\n{text}".encode("cp1252"),
        lambda text: text.replace("\n", " \r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: text.replace("        ", "\t").encode(),
        lambda text: text.replace("    ", "\xa0" * 4).encode(),
        lambda text: textwrap.indent(text, "\t  ").encode(),
        lambda text: textwrap.indent(text.partition("\n")[2], "    ").strip().encode(),
        lambda text: f"```python\nfrom tvm.script import tirx as T\n{text}\n```\n".encode(),
    ],
)
def test_files_as_people_save_them(save, tmp_path):
    path = tmp_path / "program.py"
    path.write_bytes(save(MATMUL))
    assert refcomp.load(path) == parse(MATMUL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1, column 1: there is no function"),
        (MATMUL.replace("text 1", "text 3"), "line 1, column 1: this is version 3"),
        (program("Y[0] = (1"), "line 3, column 12: '(' was never closed"),
        (program("Y[0] = X[é] + é"), "line 3, column 14: `é` is not defined"),
        (program("é = 1; Y[0] = Z[0]"), "line 3, column 19: `Z` is not a buffer"),
        (textwrap.indent(program("Y[0] = q"), "\t\t"), "line 3, column 14: `q` is not defined"),
        (program("Y[0] = X[0, 0]"), "line 3, column 12: `X` has rank 1"),
        (program("Y[0.5] = 1"), "line 3, column 7: expected an integer"),
        (program("Y[0] = X[0] / 2"), "line 3, column 12: `/` on integers is ambiguous"),
        (program("Y[0] = T.exp(X[0])"), "line 3, column 12: exp is not defined on int32"),
        (program("Y[0] = 2**40"), "line 3, column 5: the constant 1099511627776 does not fit int32"),
        (program("Y[0] = 9**9**9"), "line 3, column 12: this constant has no value"),
        (program("s = 0\ns += 0.5"), "line 4, column 5: `s` is int32"),
        (program("for i in range(2):\n  i = 1"), "line 4, column 7: `i` is already defined"),
        (program("for i in range(2):\n  pass\nY[i] = 1"), "line 5, column 7: `i` is not defined"),
        (program("T.where(X[0] < 1)"), "line 3, column 5: this belongs directly within"),
        (program("Y[0] = 1\nT.tvm_storage_sync('shared')"), "line 4, column 5: a barrier needs"),
        (program("T.call_instruction('nothing')"), "line 3, column 5: unknown instruction 'nothing'"),
        (program("S = T.match_buffer(X[0:3], (4,), 'int32')"), "line 3, column 24: the region does not have"),
        (program("pass", "A: T.Buffer((2, 2), strides=(4, 1))"), "line 2, column 38: this buffer must be row-major"),
        (program("pass", "A: T.Buffer((2,), 'float8')"), "line 2, column 28: unknown dtype 'float8'"),
        (program("pass", "a: T.handle"), "line 2, column 13: no T.match_buffer gives `a` a shape"),
        (program("if X[0]:\n    if X[1]:\n        pass\n    Y[0] = 1") + "\n\tY[1] = 1", "how wide a tab is"),
    ],
)
def test_errors_name_the_place_and_the_cause(text, message):
    with pytest.raises(InvalidProgram) as caught:
        parse(text)
    assert message in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 3


def test_text_is_never_executed(tmp_path):
    attempt = f"open({str(tmp_path / 'made')!r}, 'w')"
    for text in (attempt, f"x = {attempt}", program(attempt), program("pass", f"A: T.Buffer(({attempt!r},))")):
        with pytest.raises(InvalidProgram):
            parse(text)
    assert not list(tmp_path.iterdir())


def test_unreadable_files(tmp_path):
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    for name, message in [("absent", "No such file"), ("", "directory"), ("binary", "binary, line 1, column 1")]:
        with pytest.raises(InvalidProgram, match=message):
            refcomp.load(tmp_path / name)


def test_a_web_pages_spaces_are_spaces_but_in_a_string():
    text = '@T.prim_func\ndef main(A: T.Buffer((2,), "int8")):\n    assert A[0] > 0, "it\'s\xa0low"\n    A[1] = A[0]\n'
    pasted = refcomp.parse(text.replace(" ", "\xa0"))
    assert pasted == refcomp.parse(text) != refcomp.parse(text.replace("\xa0", " "))
