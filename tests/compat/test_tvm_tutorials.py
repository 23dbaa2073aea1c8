"""The steps that TVM's tutorials teach, one test a tutorial. Those that need torch are in `tests/torch_tvm.py`."""

import math
import tempfile

import numpy as np
from refcomp.tvm.relax.expr_functor import PyExprMutator, mutator
from refcomp.tvm.relax.frontend import nn
from refcomp.tvm.s_tir import dlight as dl
from refcomp.tvm.s_tir.meta_schedule.relax_integration import extract_tasks
from refcomp.tvm.script import ir as I
from refcomp.tvm.script import relax as R
from refcomp.tvm.script import tirx as T

from refcomp import tvm
from refcomp.tvm import relax, te, topi
from tests.cuda_support import whole_numbers

X, W1, B1, W2 = (whole_numbers(shape, seed=at) for at, shape in enumerate([(3, 6), (8, 6), (8,), (2, 8)]))
WANT = np.maximum(X @ W1.T + B1, 0) @ W2.T


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.act, self.head = nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2, bias=False)

    def forward(self, x):
        return self.head(self.act(self.hidden(x)))


def exported(model, batch="n"):
    return model.export_tvm(spec={"forward": {"x": nn.spec.Tensor((batch, 6), "float32")}})[0]


def forward(mod, target="interp"):
    vm = relax.VirtualMachine(tvm.compile(mod, tvm.target.Target(target)), tvm.cpu())
    return vm["forward"](*(tvm.runtime.tensor(x, device=tvm.cpu()) for x in (X, W1, B1, W2))).numpy()


def test_quick_start(capsys):
    mod, named = Net().export_tvm(spec={"forward": {"x": nn.spec.Tensor((3, 6), "float32")}})
    mod.show()
    assert "def forward(x: R.Tensor((3, 6)" in capsys.readouterr().out
    assert [(name, param.shape) for name, param in named][1:] == [("hidden.bias", [8]), ("head.weight", [2, 8])]
    assert (forward(relax.get_pipeline("zero")(mod), "llvm") == WANT).all()


@T.prim_func(s_tir=True)
def project(x: T.handle, w: T.handle, y: T.handle):
    m = T.int64()
    n = T.int64()
    k = T.int64()
    A = T.match_buffer(x, (m, k))
    B = T.match_buffer(w, (n, k))
    C = T.match_buffer(y, (m, n))
    for i, j, r in T.grid(m, n, k):
        with T.sblock("C"):
            vi, vj, vr = T.axis.remap("SSR", [i, j, r])
            with T.init():
                C[vi, vj] = T.float32(0)
            C[vi, vj] += A[vi, vr] * B[vj, vr]


@I.ir_module
class Script:
    @R.function
    def forward(x: R.Tensor(("n", 6)), w1: R.Tensor((8, 6)), b1: R.Tensor((8,)), w2: R.Tensor((2, 8))):
        R.func_attr({"num_input": 1})
        with R.dataflow():
            hidden = R.nn.relu(R.matmul(x, R.permute_dims(w1, axes=None), out_dtype=None) + b1)
            y = relax.op.matmul(hidden, R.permute_dims(w2))
            R.output(y)
        return y


def test_irmodule():
    (gv,) = Script.get_global_vars()
    assert gv.name_hint == "forward" and Script[gv] == Script["forward"]
    mod = relax.transform.LegalizeOps()(Script)
    with tvm.target.Target("cuda"):
        mod = dl.ApplyDefaultSchedule(dl.gpu.Matmul(), dl.gpu.Fallback())(mod)
    assert (forward(mod) == WANT).all()


def test_relax_creation():
    class Mixed(Net):
        def forward(self, x):
            hidden = nn.tensor_expr_op(topi.nn.relu, "relu", [self.hidden(x)])
            out = nn.Tensor.placeholder((x.shape[0], 2), "float32")
            return nn.tensor_ir_op(project, "project", [hidden, self.head.weight], out=out)

    bb, n = relax.BlockBuilder(), T.int64()
    shapes = {"x": (n, 6), "w1": (8, 6), "b1": (8,), "w2": (2, 8)}
    x, w1, b1, w2 = params = [relax.Var(name, R.Tensor(shape, "float32")) for name, shape in shapes.items()]
    with bb.function("forward", params):
        with bb.dataflow():
            hidden = bb.emit_te(topi.nn.relu, bb.emit(relax.op.linear(x, w1) + b1))
            y = relax.call_tir(bb.add_func(project, "project"), [hidden, w2], out_ty=relax.TensorType((n, 2)))
        bb.emit_func_output(bb.emit_output(y))
    for mod in (exported(Mixed()), bb.get()):
        assert set(mod.functions) == {"project", "forward"} and (forward(mod) == WANT).all()


def test_relax_transformation():
    @mutator
    class Smoother(PyExprMutator):
        def visit_call_(self, call: relax.Call) -> relax.Expr:
            return relax.op.nn.gelu(call.args[0]) if call.op.name == "relax.nn.relu" else super().visit_call_(call)

    @tvm.transform.module_pass(opt_level=0, name="Smooth")
    class Smooth:
        def transform_module(self, mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
            smoother = Smoother(mod)
            for gv, func in mod.functions_items():
                if isinstance(func, relax.Function):
                    smoother.builder_.update_func(gv, smoother.visit_expr(func))
            return smoother.builder_.get()

    passes = tvm.ir.transform.Sequential([Smooth(), relax.transform.LegalizeOps(), relax.transform.FuseOps()])
    mod, hidden = exported(Net()), X @ W1.T + B1
    want = hidden * (1 + np.vectorize(math.erf)(hidden / 2**0.5)) / 2 @ W2.T
    np.testing.assert_allclose(forward(passes(mod)), want, rtol=1e-5, atol=1e-5)
    assert (forward(mod) == WANT).all()


def test_tensor_ir_creation_and_transformation():
    m, n, k = te.var("m"), te.var("n"), te.var("k")
    a, b, r = te.placeholder((m, k), name="A"), te.placeholder((n, k), name="B"), te.reduce_axis((0, k), "r")
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[j, r], axis=r), name="C")
    from_te = te.create_prim_func([a, b, c]).with_attr({"global_symbol": "main"})
    for func in (project, from_te):
        sch = tvm.s_tir.Schedule(tvm.IRModule({"main": func}))
        _, j, reduction = sch.get_loops(block := sch.get_sblock("C"))
        outer, inner = sch.split(j, factors=[None, 4])
        sch.reorder(outer, reduction, inner)
        sch.decompose_reduction(block, reduction)
        y = tvm.runtime.empty((3, 8))
        tvm.tirx.build(sch.mod, target="interp")(tvm.runtime.tensor(X), tvm.runtime.tensor(W1), y)
        assert (y.numpy() == X @ W1.T).all()


def test_tuning_passes():
    mod = exported(Net(), 3)
    with tvm.target.Target.from_device(tvm.cpu()) as target, tempfile.TemporaryDirectory() as folder:
        assert [task.weight for task in extract_tasks(mod, target)][-1] == 1
        tune = relax.transform.MetaScheduleTuneTIR(work_dir=folder, max_trials_global=2)
        mod = tvm.transform.Sequential([tune, relax.transform.MetaScheduleApplyDatabase(work_dir=folder)])(mod)
    assert mod.database and (forward(mod, "llvm") == WANT).all()
