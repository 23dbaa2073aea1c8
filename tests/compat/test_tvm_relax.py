"""Relax as TVM's users write it: sizes, tuples, branches, calls, `nn`, passes, and libraries in files."""

from typing import TypeVar

import numpy as np
import pytest
from onnx import parser
from refcomp.tvm.relax.frontend import nn
from refcomp.tvm.s_tir import dlight as dl
from refcomp.tvm.script import ir as I
from refcomp.tvm.script import relax as R
from refcomp.tvm.script import tirx as T

import refcomp
from refcomp import tvm
from refcomp.tvm import relax, relay, te, tir, topi
from tests.cuda_support import whole_numbers

rows = TypeVar("rows")
X = whole_numbers((3, 4))


def machine(mod, target="interp"):
    return relax.VirtualMachine(tvm.compile(mod, target), tvm.cpu())


def lists(result):
    return [lists(part) for part in result] if isinstance(result, tuple) else result.numpy().tolist()


@I.ir_module
class Program:
    @R.function
    def main(flip: R.Tensor((), "bool"), x: R.Tensor((rows, 4)), pair: R.Tuple(R.Tensor((4,)), R.Tensor((4,)))):
        cls = Program
        if flip:
            both = cls.affine(R.negative(x), pair)
        else:
            moved = R.call_tir(cls.add_number, (x, R.prim_value(rows)), R.Tensor((rows, 4)))
            both = (moved, x)
        return both[0], (R.reshape(both[1], (rows * 2, 2)),)

    @R.function
    def affine(x: R.Tensor(("n", "m")), pair: R.Tuple(R.Tensor(("m",)), R.Tensor(("m",)))):
        scale, shift = pair
        return x * scale + shift, x

    @T.prim_func
    def add_number(A: T.Buffer(("n", 4), "float32"), k: T.int64, B: T.Buffer(("n", 4), "float32")):
        for i, j in T.grid(n, 4):  # noqa: F821
            B[i, j] = A[i, j] + T.Cast("float32", k)


@pytest.mark.parametrize("target", ["interp", "llvm"])
def test_branches_tuples_and_calls(target):
    vm, pair = machine(Program, target), (X[0], X[1])
    assert lists(vm["main"](np.array(True), X, pair)) == [(X[1] - X * X[0]).tolist(), [(-X).reshape(6, 2).tolist()]]
    assert lists(vm["main"](np.array(False), X[:2], pair)) == [(X[:2] + 2).tolist(), [X[:2].reshape(4, 2).tolist()]]


def test_a_func_in_a_branch_is_called_as_it_is_now():
    changed = tvm.IRModule(Program)
    changed["add_number"] = refcomp.parse(Program["add_number"].script().replace(" + ", " - "))
    assert lists(machine(changed)["main"](np.array(False), X, (X[0], X[1])))[0] == (X - 3).tolist()


def test_match_cast_names_sizes_and_checks_them():
    @R.function
    def main(x: R.Tensor(dtype="float32", ndim=2), y: R.Tensor(dtype="float32")):
        n, m = T.int64(), T.int64()
        a = R.match_cast(x, R.Tensor((n, m), "float32"))
        b = R.match_cast(y, R.Tensor(("m",), "float32"))
        return R.reshape(a + b, R.shape([n * m]))

    bb, (n, m) = relax.BlockBuilder(), (T.int64(), T.int64())
    x, y = relax.Var("x", R.Tensor(ndim=2)), relax.Var("y", R.Tensor(ndim=1))
    with bb.function("main", [x, y]):
        total = bb.match_cast(x, R.Tensor((n, m))) + bb.match_cast(y, R.Tensor((m,)))
        bb.emit_func_output(R.reshape(total, (n * m,)))
    for run in (machine(main), machine(bb.get())):
        assert lists(run(X, X[0])) == (X + X[0]).ravel().tolist()
        for other in (X[0, :3], X.ravel()):
            with pytest.raises(refcomp.Trap, match="does not have the shape"):
                run(X, other)


def test_shapes_and_numbers_as_arguments_and_sizes_from_the_data():
    @R.function
    def main(x: R.Tensor((3, 4), "float32"), s: R.Shape(["n"]), k: R.Prim(value="m")):
        n, m, count = T.int64(), T.int64(), T.int64()
        kinds = R.match_cast(R.unique(x), R.Tensor((count,), "float32"))
        if n > m:  # noqa: SIM108
            size = R.const(1, "int32")
        else:
            size = R.const(0, "int32")
        return R.arange(m, T.max(n, 4)), R.emit_te(topi.add, kinds, R.ones((count,), "float32")), size, R.shape([n * m])

    got = machine(main)(X, tvm.runtime.ShapeTuple([6]), 2)
    assert lists(got[:3]) == [[2, 3, 4, 5], (np.unique(X) + 1).tolist(), 1] and got[3] == (12,)


def test_a_reshape_that_fits_only_some_sizes_is_checked_at_each_call():
    x = relax.Var("x", R.Tensor(("n",)))
    run = machine(relay.Function([x], R.reshape(x, (-1, 4))))
    assert lists(run(X.ravel())) == X.tolist()
    with pytest.raises(refcomp.Trap, match="does not have the shape"):
        run(X.ravel()[:6])


@pytest.mark.parametrize("bounds", ["n - 1, n, 1", "-2, n, 1", "1, -1, 2", "n - 3, 100, 1", "-1, -100, -2", "n, 0, -1"])
def test_a_slice_of_a_dynamic_axis_is_pythons(bounds):
    n = tir.Var("n", "int64")
    x = relax.Var("x", R.Tensor((n,), "int64"))
    run = machine(relay.Function([x], R.strided_slice(x, [0], *([at] for at in eval(bounds)))))
    for length in (0, 1, 2, 5):
        assert lists(run(np.arange(length))) == list(range(length))[slice(*eval(bounds, {"n": length}))]


TEXT = """
n = TypeVar("n")
@I.ir_module
class Module:
    @T.prim_func(private=True)
    def put(Table: T.Buffer((3, 4)), Row: T.Buffer((4,)), Old: T.Buffer((4,)), at: T.int64):
        for j in range(4):
            Old[j] = Table[at, j]
            Table[at, j] = Row[j]

    @R.function
    def main(table: R.Tensor((3, 4), "float32"), past: R.Tensor((n, 4), "float32")):
        cls = Module
        with R.dataflow():
            types = [R.Tensor((3, 4), "float32"), R.Tensor((4,), "float32")]
            lv = R.call_tir_inplace(cls.put, (table, R.sum(past, 0)), [0, -1], types, tir_vars=R.shape([n]))
            R.output(lv)
        return lv[1]
"""


@pytest.mark.parametrize("target", ["interp", "llvm"])
def test_a_call_in_place_changes_the_callers_array(target):
    table = tvm.nd.array(X)
    assert lists(machine(tvm.script.from_source(TEXT), target)["main"](table, X[:2])) == X[2].tolist()
    assert lists(table) == [*X[:2].tolist(), X[:2].sum(0).tolist()]


def test_what_refcomp_prints_is_read_back():
    assert tvm.script.from_source(Program["affine"].script()) == Program["affine"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return Module.main(x)", "cannot be recursive"),
        ("return Module.other(x)", "has no 'other'"),
        ("if x:\n            y = x\n        return y", "needs an `else`"),
        ("return R.match_cast(x, R.Tensor((3,), 'bool'))", "match_cast"),
        ("return R.function(x)", "not have `R.function`"),
        ("return R.add.__globals__", "does not have"),
        ("return R.emit_te(relax.build, x)", "takes a function of topi"),
        ("return x.stage", "does not have"),
        ("return print(x)", "`print` is not defined"),
    ],
)
def test_a_text_is_refused_with_its_place(body, message):
    with pytest.raises(refcomp.InvalidProgram, match=f"line 4, .*{message}"):
        tvm.script.from_source(
            f"class Module:\n    @R.function\n    def main(x: R.Tensor((), 'bool')):\n        {body}"
        )


def test_a_func_that_is_called_by_name_must_be_in_the_module_by_then():
    x = relax.Var("x", R.Tensor((3, 4)))
    mod = tvm.IRModule({"main": relay.Function([x], relax.call_dps_packed("env.square", [x], R.Tensor((3, 4))))})
    with pytest.raises(refcomp.InvalidProgram, match=r"no func 'env\.square'"):
        machine(mod)
    mod["env.square"] = te.create_prim_func([x, x * x])
    assert lists(machine(mod)["main"](X)) == (X * X).tolist()


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


class Block(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding("vocabulary", 4)
        self.layers = nn.ModuleList([nn.RMSNorm(4, -1, bias=False), nn.Linear(4, 12, bias=False)])

    def forward(self, tokens, last):
        x = self.layers(self.embed(tokens)) * 0.5
        q, k, v = nn.split(x.reshape(1, x.shape[0], 6, 2), 3, axis=2)
        y = nn.scaled_dot_product_attention(q, k, v, is_causal=True)
        return nn.tensor_expr_op(lambda t, at: te.compute((2, 2), lambda h, d: t[0, at, h, d]), "pick", [y, last])


def test_a_decoder_block_with_packed_parameters():
    spec = {"forward": {"tokens": nn.spec.Tensor(["length"], "int32"), "last": int, "$": {"param_mode": "packed"}}}
    mod, named = Block().export_tvm(spec)
    assert [name for name, _ in named] == ["embed.weight", "layers.0.weight", "layers.1.weight"]
    rng, tokens = np.random.default_rng(0), np.int32([5, 0, 3, 3])
    table, gain, w = weights = [rng.standard_normal(shape, np.float32) for shape in [(7, 4), (4,), (12, 4)]]
    x = table[tokens[:3]]
    q, k, v = np.split((x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * gain @ w.T / 2).reshape(3, 6, 2), 3, 1)
    want = np.einsum("hk,khd->hd", softmax(np.einsum("hd,khd->hk", q[2], k) / 2**0.5), v)
    got = machine(mod)["forward"](tokens, tvm.runtime.ShapeTuple([2]), weights)
    np.testing.assert_allclose(got.numpy(), want, rtol=1e-5)


def test_a_module_changes_its_dtype_and_takes_anothers_data():
    first, second = nn.Linear(4, 3), nn.Linear(4, 3)
    first.to("float16")
    assert (first(nn.Tensor.placeholder((2, 4), "float16")) * 0.5).dtype == "float16"
    with pytest.raises(ValueError, match="the data is float32"):
        first.weight.data = X
    second.weight.data, second.bias.data = X, X[0, :3]
    (third := nn.Linear(4, 3)).load_state_dict(second.state_dict())
    assert lists(third.weight.data) == X.tolist()


def test_a_mutator_sees_the_operators_as_they_were_written():
    @relax.expr_functor.mutator
    class ProductsToSums(relax.PyExprMutator):
        def visit_call_(self, call):
            return relax.Call(tvm.ir.Op.get("relax.add"), call.args) if call.op.name == "relax.multiply" else call

    x = relax.Var("x", R.Tensor((3, 4)))
    shifted = relax.BlockBuilder().emit_te(lambda t: te.compute(t.shape, lambda i, j: t[i, j] - 1), x * x)
    changed = ProductsToSums().visit_expr(relay.Function([x], R.sum(R.square(shifted), axis=1)))
    assert lists(machine(changed)(X)) == ((2 * X - 1) ** 2).sum(1).tolist()
    with pytest.raises(refcomp.Error, match="no `if`"):
        ProductsToSums().visit_expr(Program["main"])


def test_dlight_asks_a_users_rule_and_leaves_the_rest_to_the_default_rules():
    @dl.ScheduleRule.from_callable("Rows")
    def by_rows(func, target, tunable):
        (block,) = dl.normalize_prim_func(sch := tir.Schedule(func))
        sch.bind(block.iters[0].loop_rv, "threadIdx.x")
        return sch if block.is_injective() else None

    x = te.placeholder((3, 4))
    mod = tvm.IRModule({"double": te.create_prim_func([x, x + x]), "total": te.create_prim_func([x, R.sum(x, 1)])})
    with tvm.target.Target("cuda -arch=sm_80") as target:
        mine = dl.ApplyDefaultSchedule(dl.gpu.Matmul(), by_rows, dl.gpu.Fallback())(mod)
        assert "threadIdx.x" in mine["double"].script() and mine["total"] == mod["total"]
        assert dl.ApplyDefaultSchedule(dl.gpu.Fallback(), by_rows)(mod) == mod
        assert "threadIdx" in dl.gpu.Reduction().apply(mod["total"], target, False).mod.script()


def test_a_library_holds_every_function_for_every_size(tmp_path, monkeypatch):
    x = relax.Var("x", R.Tensor((3, 4)))
    mod = tvm.IRModule({"fixed": relay.Function([x], (x + x,)), **{k: Program[k] for k in ("affine", "add_number")}})
    tvm.compile(mod, "llvm").export_library(path := tmp_path / "library.so")
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path / "empty"))
    vm, long = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu()), whole_numbers((700, 4))
    assert lists(vm["fixed"](X)) == [(2 * X).tolist()] and vm.kernels["fixed"].compiled == 0
    assert lists(vm["add_number"](long, 5)) == (long + 5).tolist()
    assert lists(vm["affine"](long, (X[0], X[1])))[0] == (long * X[0] + X[1]).tolist()
    with pytest.raises(refcomp.InvalidProgram, match="is a library"):
        refcomp.load_compiled(path)


def test_onnx_and_relay_modules_are_exported_too(tmp_path):
    text = "g (float[n, 4] x) => (float[n, 4] y) <float[4] b = {1, 2, 3, 4}> { y = Add(x, b) }"
    model, path = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}'), tmp_path / "library.so"
    built = tvm.compile(relax.frontend.onnx.from_onnx(model), "llvm")
    for sizes in (None, {"n": 3}):
        built.export_library(path, sizes=sizes)
        loaded, want = tvm.runtime.load_module(path), (X + np.arange(1, 5)).tolist()
        assert lists(loaded["main"](X)) == want and loaded.kernels["main"].compiled == (not sizes)
    relay.build(relay.frontend.from_onnx(model, shape={"x": (3, 4)})[0], "llvm").export_library(path)
    executor = tvm.contrib.graph_executor.GraphModule(tvm.runtime.load_module(path)["default"](tvm.cpu()))
    executor.run(x=X)
    assert lists(executor.get_output(0)) == want


def adding(n, step=1, loop="range"):
    return refcomp.parse(f"""
@T.prim_func
def main(A: T.Buffer(({n},), "int32"), B: T.Buffer(({n},), "int32")):
    for i in {loop}({n}):
        with T.sblock("B"):
            vi = T.axis.spatial({n}, i)
            B[vi] = A[vi] + {step}
""")


def test_an_intrinsic_puts_its_implementation_in_place_of_its_description():
    with pytest.raises(refcomp.InvalidProgram, match="is not its description"):
        tir.TensorIntrin.register("add_one_8", adding(8), adding(8, 2))
    tir.TensorIntrin.register("add_one_8", adding(8), adding(8, 1, "T.vectorized"), override=True)
    sch = tir.Schedule(adding(32))
    sch.tensorize(sch.split(sch.get_loops("B")[0], [None, 8])[1], "add_one_8")
    built = tvm.build(sch.mod, "llvm")
    assert "<8 x i32>" in built.get_source() and lists(built(np.arange(32, dtype="int32"))) == list(range(1, 33))


def test_relays_executor():
    x, w = relay.var("x", shape=(3, 4)), relay.var("w", shape=(4,))
    function = relay.Function([x, w], x * w)
    executor = relay.create_executor("graph", tvm.IRModule.from_expr(function), tvm.cpu(), "interp", {"w": X[0]})
    assert lists(executor.evaluate()(x=X)) == (X * X[0]).tolist()
    executor = relay.create_executor(target="interp")
    assert lists(executor.evaluate(function)(X, w=tvm.nd.array(X[1]))) == (X * X[1]).tolist()
    assert lists(executor.evaluate(relay.const(X) + relay.const(1.0))) == (X + 1).tolist()


def test_an_assertion_traps_only_where_it_is_reached():
    @R.function
    def main(x: R.Tensor(("n",)), careful: R.Tensor((), "bool")):
        if careful:
            R.assert_op(R.prim_value(x.shape[0] % 2 == 0), format="the length is odd")
            y = x
        else:
            y = -x
        return y

    run = machine(main)
    assert lists(run(X[0], np.array(True))) == X[0].tolist() and lists(run(X[:, 0], False)) == (-X[:, 0]).tolist()
    with pytest.raises(refcomp.Trap, match="the length is odd"):
        run(X[:, 0], True)


def test_a_machine_keeps_arguments_and_results():
    x, y = relax.Var("x", R.Tensor((3, 4))), relax.Var("y", R.Tensor((3, 4)))
    vm = machine(relay.Function([x, y], x - y))
    with pytest.raises(refcomp.Error, match="call set_input first"):
        vm.invoke_stateful("main")
    vm.set_input("main", tvm.nd.array(3 * X), y=tvm.nd.array(X))
    vm.time_evaluator("invoke_stateful", tvm.cpu(), number=1)("main")
    vm.save_function("main", "none", X, X)
    assert lists(vm.get_outputs("main")) == (2 * X).tolist() and not vm["none"]().numpy().any()
