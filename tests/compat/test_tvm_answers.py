"""`refcomp.tvm` gives TVM's answer or an error. The answers were recorded from TVM by `tvm_probes.py`."""

import numpy as np
import pytest
from onnx import parser
from refcomp.tvm.script import ir as I
from refcomp.tvm.script import relax as R
from refcomp.tvm.script import tir as T

import refcomp
from refcomp import ops, tvm
from refcomp.tvm import relax, relay, te, tir, topi
from tests.tvm_probes import Prober, inputs, recorded

PROBER = Prober("refcomp.tvm", "interp")
TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-12}


@pytest.mark.parametrize(("kind", "text", "answer"), recorded(), ids=[f"{kind} {text}" for kind, text, _ in recorded()])
def test_the_answer_is_tvms(kind, text, answer):
    for (dtype, shape, values), want in zip(PROBER.answer(kind, text), answer, strict=True):
        assert [dtype, shape] == want[:2]
        if tolerance := TOLERANCES.get(dtype):
            np.testing.assert_allclose(values, want[2], tolerance, tolerance / 10)
        else:
            assert values == want[2]


VIEW = "for i in range(1, 4):\n    B = T.decl_buffer((2,), 'float32', data=f32.data, {})\n    Y[i] = B[1]"


@pytest.mark.parametrize(("layout", "first"), [("elem_offset=i", 2), ("strides=[i]", 1)])
def test_a_view_may_move_with_a_loop(layout, first):
    ((_, _, values),) = PROBER.answer("statements", VIEW.format(layout))
    assert values[1:4] == inputs("f32")["f32"][first : first + 3].tolist()


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("element", "i32 / 2", "ambiguous"),
        ("element", "8 / (i + 1)", "ambiguous"),
        ("element", "te.const(1.5)", "does not fit int32"),
        ("tensors", "topi.nn.dense(f32_2x2x2, f32b_2x2x2)", "not a matrix"),
        ("graph", "R.mean(u8)", "only floats"),
        ("graph", "R.nn.avg_pool2d(i8_1x1x2x2, 2)", "only floats"),
        ("graph", "R.nn.adaptive_avg_pool2d(i8_1x1x2x2, 1)", "only floats"),
        ("graph", "R.nn.avg_pool2d(f32_1x1x3x3, 2, 1, 2)", "only padding"),
        ("graph", "R.nn.avg_pool2d(f32_1x1x1x1, 2, 1, 1, 2)", "only padding"),
        ("graph", "R.nn.conv2d(f32_1x2x4x4, f32_2x2x2x2, data_layout='NCWH')", "in the order DHW"),
        ("graph", "R.nn.pad(f32_3, [1, 1], 'edge')", "the mode is one of"),
        ("graph", "R.nn.pad(f32_3, [4, 4], 'reflect')", "narrower than its axis"),
        ("graph", "R.nn.pad(f32_4, [2, -2], 'reflect')", "negative width"),
        ("graph", "R.nn.layer_norm(f32_2x4, f32_4, f32b_4, 0)", "shape of the axes"),
        ("graph", "R.broadcast_to(f32_2x3, (2, 1))", "does not broadcast"),
        ("graph", "R.strided_slice(f32_3x4, [0, 1], [1], [2])", "for each axis"),
        ("statements", "with T.attr(0, 'pragma_debug_skip_region', 1):\n    Y[0] = 1", "cannot read the attribute"),
    ],
)
def test_what_would_differ_is_refused(kind, text, message):
    with pytest.raises(refcomp.InvalidProgram, match=message):
        PROBER.answer(kind, text)


@pytest.mark.parametrize(
    ("arguments", "want"),
    [
        ("where=k > 3", lambda x: x[4:].sum()),
        ("k > 3, 5", lambda x: x[4:].sum() + 5),
        ("init=5", lambda x: x.sum() + 5),
    ],
)
def test_a_reduction_honours_what_tvm_documents_and_drops(arguments, want):
    text = f"(lambda k: te.compute((), lambda: te.sum(i32[k], k, {arguments})))(te.reduce_axis((0, 8)))"
    assert PROBER.answer("tensors", text) == [["int32", [], [want(inputs(text)["i32"])]]]


def run(tensors, *arrays):
    return tvm.build(te.create_prim_func(tensors), "interp")(*arrays).numpy()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_index_has_the_type_of_its_size(dtype):
    x = te.placeholder((te.var("n", dtype),), "uint8")
    y = te.compute(topi.nn.relu(x).shape, lambda i: x[i] - i - x.shape[0])
    np.testing.assert_array_equal(run([x, y], np.uint8([1, 9])), np.array([-1, 6], dtype), strict=True)


def test_refcomps_own_rules_stay_apart():
    own, tvms = refcomp.te.placeholder((2,), "float16"), te.placeholder((2,), "float16")
    assert (own[0] * 0.5).dtype == (own * 0.5).dtype == "float16"
    assert (tvms[0] * 0.5).dtype == (tvms * 0.5).dtype == "float32"
    x = np.float16([-1, 2])
    for operator in (ops.sign, ops.gelu, ops.leaky_relu):
        np.testing.assert_array_equal(run([tvms, operator(tvms)], x), run([own, operator(own)], x), strict=True)


def test_an_extent_of_refcomps_own_schedule_is_a_number_too():
    x = refcomp.te.placeholder((96, refcomp.te.var("n")))
    sch = refcomp.Schedule(refcomp.te.create_prim_func([x, x + 1]))
    extent, size = (sch.get(loop).extent for loop in sch.get_loops("add"))
    assert extent == 96 and extent % 8 == 0 and extent % 5 and -extent < 0 and extent in {96} and int(extent // 5) == 19
    assert size != 96 and isinstance(size, tir.Var) and not isinstance(size, tir.IntImm)
    with pytest.raises(TypeError, match="no truth value"):
        bool(size > 64)


def scaled(factor="2.0", source="A", names="A B i"):
    a, b, i = names.split()
    read = {"A": a, "B": b}[source]
    return refcomp.parse(f"""
@T.prim_func
def main({a}: T.Buffer((4,), "float32"), {b}: T.Buffer((4,), "float32")):
    for {i} in range(4):
        with T.sblock("{b}"):
            v{i} = T.axis.spatial(4, {i})
            {b}[v{i}] = {read}[v{i}] * {factor}
""")


def test_structural_equality_passes_over_names_only():
    tvm.ir.assert_structural_equal(scaled(), scaled(names="B A j"))
    assert not tvm.ir.structural_equal(scaled(), scaled("3.0"))
    assert not tvm.ir.structural_equal(scaled("0.0"), scaled("-0.0"))
    assert not tvm.ir.structural_equal(scaled(), scaled(source="B"))
    x, y, p, q = (relay.var(name, shape=(2,)) for name in "xypq")
    assert tvm.ir.structural_equal(relay.Function([x, y], x - y), relay.Function([p, q], p - q))
    assert not tvm.ir.structural_equal(relay.Function([x, y], x - y), relay.Function([p, q], q - p))


X = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("relay.squeeze(relay.reshape(x, (1, 6)), [])", X.reshape(1, 6)),
        ("relay.strided_slice(x, [1], [3], [1], [1])", X[:, 1:]),
        ("relay.clip(x, 5, 2)", np.full((2, 3), 5, "float32")),
        ("relay.const(np.arange(2))", np.int32([0, 1])),
    ],
)
def test_relays_arguments(text, want):
    y = eval(text, globals() | {"x": relay.const(X)})
    np.testing.assert_array_equal(tvm.build(relay.Function([], y, y), "interp")().numpy(), want, strict=True)


def difference():
    x, w = relay.var("x", shape=(2, 3)), relay.var("w", shape=(2, 3))
    return tvm.IRModule.from_expr(relay.Function([x, w], x - w))


def test_a_pipeline_that_is_given_is_run():
    built = tvm.compile(difference(), "interp", relax_pipeline=relax.transform.BindParams("main", {"x": X}))
    assert (built["main"](2 * X).numpy() == -X).all()


def test_an_executors_functions_by_name():
    executor = relay.build(difference(), "interp", params={"w": X})["default"](tvm.cpu())
    executor["set_input"]("x", 3 * X)
    executor["run"]()
    assert (executor["get_output"](0).numpy() == 2 * X).all()


MODEL = parser.parse_model('<ir_version: 8, opset_import: ["" : 17]> g (float[2] x) => (float[2] y) { y = Neg(x) }')


def test_options_that_change_nothing_are_taken():
    with tvm.transform.PassContext(3, config={"tir.disable_vectorize": True, "relay.backend.use_auto_scheduler": True}):
        mod = relax.frontend.onnx.from_onnx(MODEL, None, {"x": "float32"}, 17)
    assert tvm.build(mod, tvm.target.Target("interp", host="llvm"))(X[0, :2]).numpy().tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("tvm.transform.PassContext(config={'tir.add_lower_pass': [(1, print)]})", "no option 'tir.add_lower_pass'"),
        ("tvm.transform.PassContext(instruments=[print])", "no option 'instruments'"),
        ("relax.transform.LegalizeOps({'relax.add': print})", "rules of your own"),
        ("tvm.compile(difference(), 'llvm', relax_pipeline='mine')", "no pipeline 'mine'"),
        ("tvm.target.Target('cuda -use_fast_math')", "no option 'use_fast_math'"),
        ("tvm.target.Target('cuda', host='llvm -mtriple=riscv32-unknown-elf')", "not riscv32"),
        ("tvm.build(difference(), 'llvm', target_host='llvm -mtriple=riscv32-unknown-elf')", "not riscv32"),
        ("tvm.target.Target.current(allow_none=False)", "no Target"),
        ("relax.frontend.onnx.from_onnx(MODEL, opset=11)", "its own opset"),
        ("relax.frontend.onnx.from_onnx(MODEL, dtype_dict={'x': 'int8'})", "cannot be made int8"),
        ("relay.Function([], relay.const(X), relay.TensorType((3, 2)))", "its type says"),
        ("relay.build(difference(), 'interp', params={'w': X}).set_input('w', X)", "is a constant"),
        ("relay.build(difference(), 'interp')['load_params']", "no function 'load_params'"),
        ("tvm.autotvm.task.extract_from_program(difference(), {}, 'llvm', ops=())", "chosen by `ops`"),
        ("te.var('n', 'int8')", "int32 or int64"),
    ],
)
def test_an_option_that_would_matter_is_refused(statement, message):
    with pytest.raises(refcomp.Error, match=message):
        exec(statement)


def test_a_func_of_another_module_is_not_taken_for_its_namesake():
    with pytest.raises(refcomp.InvalidProgram, match="not one of Other"):

        @I.ir_module
        class Module:
            @T.prim_func
            def fill(Y: T.Buffer((1,), "float32")):
                Y[0] = 1

            @R.function
            def main():
                return R.call_tir(Other.fill, (), R.Tensor((1,), "float32"))  # noqa: F821


def test_assert_allclose_compares_shapes():
    tvm.testing.assert_allclose(X, X + 0.1, 0, 0.2)
    with pytest.raises(AssertionError, match="shapes differ"):
        tvm.testing.assert_allclose(np.ones(3), 1)
