"""Programs as TVM's users write them, with only the imports changed."""

import importlib
import re
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import refcomp.tvm.testing
from onnx import parser
from refcomp.tvm.contrib import graph_executor, nvcc
from refcomp.tvm.script import ir as I
from refcomp.tvm.script import relax as R
from refcomp.tvm.script import tir as T

import refcomp
from refcomp import tvm
from refcomp.jit_cuda import target as gpus
from refcomp.tvm import relax, relay, te, tir, topi
from tests.cuda_support import needs_gpu, pretend_an_h100, run, whole_numbers

ROOT = Path(__file__).parents[2]
targets = pytest.mark.parametrize("target", ["llvm", "cuda"])


def outputs(built, target, *inputs):
    """What a library returns on its device. With no GPU, what its CUDA kernel's program does in the interpreter."""
    device = tvm.device(target)
    if not device.exist:
        return run(*built.kernels.values(), *inputs)
    result = built(*(tvm.nd.array(x, device) for x in inputs))
    assert result.device == device
    return result.numpy()


def matmul(n=16, m=24, k=8):
    a, b, r = te.placeholder((n, k), name="A"), te.placeholder((k, m), name="B"), te.reduce_axis((0, k), "k")
    return a, b, te.compute((n, m), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r), name="C")


A, B = whole_numbers((16, 8)), whole_numbers((8, 24), seed=1)


def loops(func):
    return re.findall(r"(range|T\.(?:grid|parallel|vectorized|unroll|thread_binding))\(([^)]*)\)", str(func))


@pytest.mark.parametrize(
    "statement",
    [
        "tvm.rpc",
        "tvm.relax.op.nn.nll_loss",
        "from refcomp.tvm import auto_scheduler",
        "from refcomp.tvm.contrib import cublas",
        "import refcomp.tvm.relay.testing.resnet",
        "tvm.nd.empty((1,)).handle",
        "tvm.te.create_schedule([]).rfactor",
        "tvm.build(te.create_prim_func(matmul())).import_module",
    ],
)
def test_a_missing_name_points_to_the_page(statement):
    with pytest.raises((AttributeError, ImportError), match=r"has no '\w+'; see .* \(docs/guides/tvm.md\)"):
        exec(statement)


def test_modules_import_under_old_and_new_names():
    assert importlib.import_module("refcomp.tvm.relax.op.nn").relu is relax.nn.relu
    assert importlib.import_module("refcomp.tvm.s_tir").Schedule is tir.Schedule
    assert issubclass(tir.Schedule, refcomp.Schedule)
    assert not hasattr(tvm, "hexagon")


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=needs_gpu)])
def test_arrays_are_copies(target):
    source, device = np.arange(6, dtype="int8").reshape(2, 3), tvm.device(target)
    x = tvm.nd.array(source.T, device)
    source[:] = x.numpy().T[:] = 0
    assert (x.shape, x.dtype, x.device, x.asnumpy().tolist()) == ((3, 2), "int8", device, [[0, 3], [1, 4], [2, 5]])
    wide = tvm.runtime.empty((3, 2), "float32", device)
    view = tvm.nd.from_dlpack(wide)
    x.copyto(wide)
    assert view.copyto(tvm.cpu()).numpy().tolist() == [[0, 3], [1, 4], [2, 5]] and view.dtype == "float32"
    with pytest.raises(refcomp.Error, match=r"shape \(2,\) into one of shape \(3, 2\)"):
        x.copyfrom([1, 2])


def test_operands_may_have_their_names():
    x = relax.Var("x", R.Tensor((3,), "float32"))
    missing = te.compute((3,), lambda i: te.isnan(x=x[i]))
    below = relax.op.less(x2=relax.const(2.0), x1=x)
    got = refcomp.build(refcomp.Graph.of(x, [missing, below]), "interp")(np.float32([1, np.nan, 3]))
    assert [each.tolist() for each in got] == [[False, True, False], [True, False, False]]


def test_scalars_and_types():
    x = relax.Var("x", R.Tensor((3,), "float32"))
    y = te.compute(x.struct_info.shape, lambda i: tir.Cast("int8", x[i] * tir.FloatImm("float32", 1.5)))
    got = refcomp.build(tvm.IRModule.from_expr(te.create_prim_func([x, y])), "interp")(np.float32([1, 2, 3]))
    assert got.dtype == "int8" and got.tolist() == [1, 3, 4]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("tvm.build(Layers, traget='cuda')", "no option 'traget'"),
        ("relay.var('x', shape=(2,), dtyp='int8')", "no option 'dtyp'"),
        ("relay.var('x', 'float32')", "needs a shape"),
        ("relay.frontend.from_onnx(None, shapes={})", "no option 'shapes'"),
        ("tvm.meta_schedule.tune_tir(Layers, 'llvm', None, 1, stratgy='')", "no option 'stratgy'"),
        ("tvm.meta_schedule.tune_tir(Layers, 'llvm', None, 1, space='union')", "space must be"),
        ("tvm.meta_schedule.tune_tir(te.create_prim_func(matmul()), 'llvm', None, 1)", "work_dir must be"),
        ("relay.build(Layers, 'interp').benchmark(tvm.cpu(), number=0, min_repeat_ms=1)", "at least 1"),
        ("relay.build(Layers, 'interp').set_input(2, A)", "no input '2'"),
        ("tvm.build(te.create_schedule([]))", "with its tensors"),
        ("tvm.nd.array(A, 'cuda')", "a device is"),
        ("relax.Var('x', relax.TensorStructInfo(dtype='int8'))", "needs a shape"),
        ("relax.call_tir(Layers['shift'], [relax.const(A)], R.Tensor((16, 8), 'int8'))", "but the call says"),
        ("relax.nn.batch_norm(relax.const(X), *[relax.const(V)] * 4, axis=1)", "training=False"),
    ],
)
def test_bad_arguments_are_named(statement, message):
    with pytest.raises(refcomp.Error, match=message):
        exec(statement)


def test_targets():
    assert tvm.target.Target("llvm -num-cores 4 -mcpu=native") == "llvm -num-cores=4 -mcpu=native"
    assert tvm.target.Target({"kind": "llvm", "mattr": ["+avx2", "+fma"]}) == "llvm -mattr=+avx2,+fma"
    assert tvm.target.Target('{"kind": "cuda", "arch": "sm_86", "max_num_threads": 1024}') == "cuda -arch=sm_86"
    with tvm.target.Target("nvidia/nvidia-a100", host="llvm"):
        assert tvm.target.Target.current().kind.name == "cuda"
        assert "__global__" in tvm.build(te.create_prim_func(matmul())).imported_modules[0].get_source()
    assert tvm.target.Target.current() is None and tvm.device("cuda:1") == tvm.cuda(1) != tvm.cuda()
    assert nvcc.have_tensorcore("9.0") and not nvcc.have_tensorcore("6.1")
    with pytest.raises(refcomp.TargetError, match=r"no 'vulkan' device.*Coming from TVM"):
        tvm.build(te.create_prim_func(matmul()), target="vulkan")


@pytest.mark.parametrize(
    ("name", "sm"), [("nvidia/nvidia-a100", 80), ("nvidia/nvidia-t4", 75), ("cuda -arch=sm_70", 70)]
)
def test_the_card_that_is_present_replaces_the_one_named_and_says_so(name, sm, monkeypatch, recwarn):
    pretend_an_h100(monkeypatch)
    assert gpus.parse("cuda").sm == gpus.parse("nvidia/nvidia-h100").sm == 90 and not recwarn
    with pytest.warns(UserWarning, match=f"is sm_{sm}, but the GPU here is sm_90"):
        assert gpus.parse(name).sm == 90


@targets
def test_vector_add_with_a_te_schedule(target):
    n = te.size_var("n")
    a, b = te.placeholder((n,), name="A"), te.placeholder((n,), name="B")
    c = te.compute(a.shape, lambda i: a[i] + b[i], name="C")
    s = te.create_schedule(c.op)
    outer, inner = s[c].split(c.op.axis[0], factor=64)
    if target == "cuda":
        s[c].bind(outer, te.thread_axis("blockIdx.x"))
        s[c].bind(inner, te.thread_axis((0, 64), "threadIdx.x"))
    else:
        s[c].parallel(outer)
        s[c].vectorize(inner)
    assert loops(tvm.lower(s, [a, b, c], simple_mode=True))[1][1].startswith("64")
    x = whole_numbers(1000)
    assert (outputs(tvm.build(s, [a, b, c], target, name="add"), target, x, x) == 2 * x).all()


def test_a_blocked_matmul_with_packing_and_a_write_cache():
    a, b, k = te.placeholder((16, 8), name="A"), te.placeholder((8, 24), name="B"), te.reduce_axis((0, 8), "k")
    packed = te.compute((24 / 8, 8, 8), lambda x, y, z: b[y, x * 8 + z], name="packed")
    twice = te.compute(a.shape, lambda *at: a(*at) * 2, name="twice")
    c = te.compute((16, 24), lambda m, n: te.sum(twice[m, k] * packed[n // 8, k, tir.indexmod(n, 8)], axis=k), name="C")
    s = te.create_schedule(c.op)
    cache = s.cache_write(c, "global")
    mo, no, _, _ = s[c].tile(*c.op.axis, 4, 8)
    s[cache].compute_at(s[c], no)
    mc, nc = s[cache].op.axis
    ko, ki = s[cache].split(s[cache].op.reduce_axis[0], nparts=4)
    s[cache].reorder(ko, mc, ki, nc)
    s[cache].vectorize(nc)
    s[cache].unroll(ki)
    s[c].parallel(mo)
    s[packed].parallel(s[packed].fuse(*packed.op.axis[:2]))
    s[twice].compute_inline()
    found = loops(func := tvm.lower(s, [a, b, c]))
    assert "twice" not in str(func) and found == [
        *[("T.parallel", "24"), ("range", "8"), ("T.parallel", "4")],
        *[("range", "3"), ("T.grid", "4, 4"), ("T.unroll", "2"), ("T.vectorized", "8"), ("T.grid", "4, 8")],
    ]
    built, result = tvm.build(s, [a, b, c], target="llvm", name="mmult"), tvm.nd.empty((16, 24))
    timing = built.time_evaluator(built.entry_name, tvm.cpu(), number=2, repeat=3)(
        tvm.nd.array(A), tvm.nd.array(B), result
    )
    tvm.testing.assert_allclose(result.numpy(), 2 * A @ B)
    assert len(timing.results) == 3 and 0 < timing.min <= timing.mean <= timing.max


def test_a_gpu_matmul_with_cooperative_fetches():
    a, b, c = matmul()
    s = te.create_schedule(c.op)
    shared = [s.cache_read(x, "shared", [c]) for x in (a, b)]
    local = s.cache_read(shared[0], "local", [c])
    total = s.cache_write(c, "local")
    axes = s[c].tile(*c.op.axis, 4, 4)
    for axis, name in zip(axes, ("blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"), strict=True):
        s[c].bind(axis, te.thread_axis(name))
    s[total].compute_at(s[c], axes[-1])
    ko, ki = s[total].split(total.op.reduce_axis[0], 4)
    s[local].compute_at(s[total], ki)
    for cache in shared:
        s[cache].compute_at(s[total], ko)
        s[cache].bind(cache.op.axis[0], te.thread_axis("threadIdx.y"))
        s[cache].bind(cache.op.axis[1], te.thread_axis("threadIdx.x"))
    built = tvm.build(s, [a, b, c], "cuda")
    assert "__syncthreads" in built.get_source() and (outputs(built, "cuda", A, B) == A @ B).all()


def test_te_schedules_are_gated():
    a, b, c = matmul()
    s = te.create_schedule(c.op)
    s[c].parallel(c.op.reduce_axis[0])
    with pytest.raises(tir.ScheduleError, match="independent iterations"):
        tvm.build(s, [a, b, c])
    s = te.create_schedule(c.op)
    s[c].unroll(matmul()[2].op.axis[0])
    with pytest.raises(tir.ScheduleError, match="not one of C's"):
        tvm.build(s, [a, b, c])
    with pytest.raises(tir.ScheduleError, match="C is scheduled, but is not computed"):
        tvm.build(s, matmul())


def test_a_module_of_several_funcs():
    a, b, c = matmul()
    total = topi.sum(topi.nn.relu(a), axis=1)
    mod = tvm.IRModule({"mm": te.create_prim_func([a, b, c]), "rows": te.create_prim_func([a, total])})
    sch = tir.Schedule(mod=mod)
    sch.work_on("rows")
    sch.work_on("mm")
    i, _, _ = sch.get_loops(sch.get_block("C", func_name="mm"))
    sch.parallel(i)
    assert sch.trace.as_python()[-1] == "sch.parallel(i)" and sch.mod.script().count("T.parallel") == 1
    assert re.findall(r"def (\w+)", sch.mod.script()) == ["mm", "rows"]
    tvm.ir.assert_structural_equal(tvm.script.from_source(sch.mod.script()), sch.mod)
    with pytest.raises(ValueError, match="differ"):
        tvm.ir.assert_structural_equal(mod, sch.mod)
    built = tvm.compile(sch.mod, "llvm")
    assert (built["mm"](A, B).numpy() == A @ B).all() and (built["rows"](A).numpy() == A.clip(0).sum(1)).all()
    named = tvm.IRModule({"main": mod["mm"].with_attr("global_symbol", "product")})
    assert (tvm.build(named, target="llvm")["product"](A, B).numpy() == A @ B).all()


@targets
def test_a_convolution_with_unit_extents_from_a_block_builder(target):
    bb = relax.BlockBuilder()
    x, w = (relax.Var(n, relax.TensorStructInfo(s, "float32")) for n, s in [("x", (3, 1, 5, 10)), ("w", (1, 1, 3, 1))])
    with bb.function("conv", [x, w]):
        bb.emit_func_output(bb.emit(relax.op.nn.conv2d(x, w, strides=[1, 1], padding=[0, 0], groups=1)))
    image, taps = whole_numbers((3, 1, 5, 10)), np.float32([2, -1, 3])
    got = outputs(relax.build(bb.get(), target=target), target, image, taps.reshape(1, 1, 3, 1))
    assert (got == sum(image[:, :, at : at + 3] * tap for at, tap in enumerate(taps))).all()


def test_a_block_builder_with_te_sizes_passes_and_a_tuple():
    bb, n = relax.BlockBuilder(), tir.Var("n", "int64")
    x, w = relax.Var("x", R.Tensor((n, 8), "float32")), relax.Var("w", relax.TensorType([24, 8]))
    with bb.function("main", [x, w]):
        with bb.dataflow():
            y = bb.emit_te(topi.nn.dense, x, w)
            y = bb.emit_te(lambda t, by: te.compute(t.shape, lambda i, j: t[i, j] + by), y, by=3)
            y = bb.emit_output(y * relax.const(2.0))
        bb.emit_func_output((y,))
    passes = [relax.transform.BindParams("main", {"w": tvm.nd.array(B.T)}), relax.transform.LegalizeOps()]
    with tvm.transform.PassContext(opt_level=3):
        mod = relax.get_pipeline("zero")(tvm.transform.Sequential(passes)(bb.get()))
    vm = relax.VirtualMachine(tvm.compile(mod, target="llvm"), tvm.cpu())
    (got,) = vm["main"](tvm.nd.array(A))
    assert (got.numpy() == (A @ B + 3) * 2).all()
    with pytest.raises(refcomp.InvalidProgram, match=r"no input 'w' of float32\[8, 24\]"):
        relax.build(bb.get(), "llvm", params={"w": B})
    with pytest.raises(refcomp.InvalidProgram, match="without emit_func_output"), bb.function("other", [x]):
        pass
    with pytest.raises(refcomp.Error, match=r"no pipeline 'mine'.*Coming from TVM"):
        relax.get_pipeline("mine")


@I.ir_module
class Layers:
    @R.function
    def main(x: R.Tensor(("rows", 8), dtype="float32"), w: R.Tensor((8, 24), "float32")) -> R.Tensor(("rows", 24)):
        rows = T.int64()
        cls = Layers
        with R.dataflow():
            y: R.Tensor((rows, 24), "float32") = R.matmul(x, w, out_dtype="void")
            z = R.call_tir(cls.shift, (y,), out_sinfo=R.Tensor((rows, 24), "float32"))
            halves = R.split(R.nn.relu(z) + R.const(1, "float32"), 2, axis=-1)
            result = R.concat((halves[1], halves[0]), axis=1)
            R.output(result)
        return result

    @T.prim_func
    def shift(X: T.Buffer(("n", "m"), "float32"), Y: T.Buffer(("n", "m"), "float32")):
        for i, j in T.grid(n, m):  # noqa: F821
            with T.block("Y"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = X[vi, vj] - T.float32(2)


def test_a_script_with_relax_calls_its_funcs_as_they_are_now():
    vm = relax.VirtualMachine(relax.build(Layers, "llvm"), tvm.cpu())
    assert (vm["main"](A, B).numpy() == np.roll((A @ B - 2).clip(0) + 1, 12, 1)).all()
    changed = tvm.IRModule(Layers)
    changed["shift"] = refcomp.parse(Layers["shift"].script().replace("2.0", "5.0"))
    assert (relax.build(changed, "llvm")["main"](A, B).numpy() == np.roll((A @ B - 5).clip(0) + 1, 12, 1)).all()


def test_a_script_names_what_it_cannot_read():
    def branches(x: R.Tensor((2,), "bool")):
        if x:
            return x

    def unknown(x: R.Tensor((2,), "float32")):
        return R.nn.selu(x)

    def misfit(x: R.Tensor((2, 3), "float32")):
        return R.matmul(x, x)

    for python, message in {branches: "only assign", unknown: "not have `R.nn.selu`", misfit: "inner extents"}.items():
        with pytest.raises(refcomp.InvalidProgram, match=message) as error:
            R.function(python)
        assert str(python.__code__.co_firstlineno + 1) in str(error.value)


def test_relay_from_python_in_a_graph_executor():
    x, w = relay.var("x", shape=(16, 8)), relay.var("w", relay.TensorType((24, 8)))
    y = relay.nn.relu(relay.nn.dense(weight=w, data=x, units=24) + relay.const(1.0))
    assert relay.analysis.free_vars(y) == [x, w]
    mod = tvm.IRModule.from_expr(relay.Function([x, w], relay.Tuple([y, relay.sum(y, axis=1)])))
    lib = relay.build(mod, "llvm", params={"w": B.T})
    first, second = (graph_executor.GraphModule(lib["default"](tvm.cpu())) for _ in range(2))
    first.set_input("x", A)
    first.set_input(w=B.T)
    second.run(x=-A)
    with pytest.raises(refcomp.Error, match="no output 0"):
        first.get_output(0)
    first.run()
    assert first.get_num_outputs() == 2 and (first.get_output(0).numpy() == (A @ B + 1).clip(0)).all()
    assert (second.get_output(1, tvm.nd.empty((16,))).numpy() == (1 - A @ B).clip(0).sum(1)).all()
    with pytest.raises(refcomp.Error, match="no input 'y'; the inputs are x"):
        first.set_input("y", A)


def test_models_from_onnx_and_from_relay_text():
    text = "g (float[n, 2] x) => (float[n, 2] y) <float[2] b = {1, 2}> { y = Add(x, b) }"
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    mod, params = relay.frontend.from_onnx(model, shape={"x": (3, 2)})
    assert (
        'R.Tensor((3, 2), "float32")' in mod.script() and model.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    )
    parsed = tvm.parser.parse("def @main(%x: Tensor[(3, 2), float32]) { add(%x, 1f) }")
    for program, want in [(mod, [1, 2]), (parsed, [1, 1])]:
        executor = graph_executor.GraphModule(relay.build(program, target="llvm", params=params)["default"](tvm.cpu()))
        executor.run(x=np.zeros((3, 2), "float32"))
        assert executor.get_output(0).numpy().tolist() == [want] * 3
    assert "R.Tensor((4, 3, 2)" in relax.frontend.onnx.from_onnx(model, {"x": np.array([4, 3, 2])}).script()
    mod, _ = relax.frontend.detach_params(relax.frontend.onnx.from_onnx(model))
    assert relax.build(mod, "llvm")["main"](np.ones((1, 2), "float32")).numpy().tolist() == [[2, 3]]


X, V = np.float32([[3, -1, 2], [0, 5, -4]]), np.float32([0.5, 1.5, 2.5])
IMAGE = np.arange(1, 17, dtype="float32").reshape(1, 1, 4, 4)
CENTRED = (X - X.mean(1, keepdims=True)) / np.sqrt(X.var(1, keepdims=True) + 1e-5)
OPERATORS = {
    "op.linear(x, x, op.sum(x, 1))": X @ X.T + X.sum(1),
    "op.argmax(x)": np.int64(4),
    "op.argmin(x, keepdims=True)": np.int64([[5]]),
    "op.argmax(x, 1)": np.int64([0, 1]),
    "op.round(v)": np.float32([0, 2, 2]),
    "op.reshape(image, (0, 0, -1))": IMAGE.reshape(1, 1, 16),
    "op.squeeze(image, 0)": IMAGE[0],
    "op.expand_dims(op.flatten(x), [0, -1])": X.reshape(1, 6, 1),
    "op.take(x, relax.const([4, 0]))": np.float32([5, 3]),
    "op.strided_slice(x, [1], [2], [0], [-1])": X[:, 2:0:-1],
    "op.split(x, 2, axis=1)[1]": X[:, 2:],
    "op.split(x, [1, 9], axis=1)[1]": X[:, 1:],
    "op.clip(op.square(x), min=1, max=9)": (X * X).clip(1, 9),
    "op.ones((2,), 'int8') + op.zeros((2,), 'int8')": np.int8([1, 1]),
    "op.nn.pad(x, [1, 0, 0, 2], 'replicate')": np.pad(X, [(1, 0), (0, 2)], "edge"),
    "op.cumsum(x, 1, exclusive=True)": np.cumsum(X, 1) - X,
    "op.std(x, 0, True) + op.prod(x, 0)": X.std(0, keepdims=True) + X.prod(0),
    "op.repeat(op.tile(v, [2, 1]), 2, -1)": np.tile(V, [2, 1]).repeat(2, -1),
    "op.stack([op.tril(x), op.flip(x, 1)], -1)": np.stack([np.tril(X), X[:, ::-1]], -1),
    "op.topk(x, 2, ret_type='indices')": np.int32([[0, 2], [1, 0]]),
    "op.sort(x, 0, descending=True)": -np.sort(-X, 0),
    "op.nonzero(x)": np.array(X.nonzero()),
    "op.unique(op.sign(x), return_inverse=True)[1]": np.sign(X).astype("int64") + 1,
    "op.take(v, op.arange(-1, 5, 2), mode='wrap')": V[[2, 1, 0]],
    "op.one_hot(relax.const([1, 0]), 2.0, 0.5, 3, 0)": np.float64([[0.5, 2], [2, 0.5], [0.5, 0.5]]),
    "op.floor_mod(x, op.full_like(x, 3)) - op.mod(x, op.full((), 3.0))": X % 3 - np.fmod(X, 3),
    "op.nn.softplus(x, 2, 5)": np.where(X > 2.5, X, np.log1p(np.exp(2 * X)) / 2),
    "op.nn.group_norm(op.reshape(x, (2, 3, 1)), v, v, 1, 1, [2])": (CENTRED * V + V)[..., None],
    "op.nn.conv1d_transpose(op.reshape(v, (1, 1, 3)), op.reshape(v, (1, 1, 3)), 1, 1)": [[np.convolve(V, V)[1:-1]]],
    "op.image.resize2d(image, 2)": IMAGE.reshape(1, 1, 2, 2, 2, 2).mean((3, 5)),
    "op.image.resize2d(image, (8, 4), method='nearest_neighbor')": IMAGE.repeat(2, 2),
    "op.nn.silu(x)": X / (1 + np.exp(-X)),
    "op.nn.leakyrelu(x)": np.maximum(X, X / 100),
    "op.nn.layer_norm(x, v, v, -1)": CENTRED * V + V,
    "op.nn.layer_norm(x, v, v, -1, center=False, scale=False)": CENTRED,
    "relay.nn.leaky_relu(x)": np.maximum(X, X / 100),
    "topi.nn.conv2d(op.reshape(x, (1, 1, 2, 3)), op.reshape(v, (1, 1, 3, 1)), 1, 0, 1, 'NHWC')": [[X @ V[:, None]]],
    "op.nn.batch_norm(x, v, v, v, v, 1, 0.5, training=False)[0]": (X - V) / np.sqrt(V + 0.5) * V + V,
    "op.nn.max_pool2d(image, 2, 2)": IMAGE[..., 1::2, 1::2],
    "op.nn.avg_pool2d(image, 2, 4, 1, count_include_pad=True)": np.float32([[[[1, 4], [13, 16]]]]) / 4,
    "op.nn.adaptive_avg_pool2d(image)": IMAGE,
    "relay.nn.global_max_pool2d(image)": IMAGE[..., 3:, 3:],
    "relay.nn.pad(x, [(0, 0), (1, 0)], 7)": np.pad(X, [(0, 0), (1, 0)], constant_values=7),
    "topi.nn.conv2d(image, op.ones((1, 1, 2, 2), 'float32'), 2, 0, 1)": np.float32([[[[14, 22], [46, 54]]]]),
}


@pytest.mark.parametrize("text", OPERATORS)
def test_operators_take_tvms_arguments(text):
    given = {"x": relax.const(X), "v": relax.const(V), "image": relax.const(IMAGE), "op": relax.op}
    got = tvm.build(relay.Function([], eval(text, globals() | given)), "interp")().numpy()
    np.testing.assert_allclose(got, OPERATORS[text], rtol=1e-5, strict=True)


def test_every_name_on_the_page_exists():
    table = (ROOT / "docs/guides/tvm.md").read_text("utf-8").partition("| module | names |")[2].partition("\n\n")[0]
    rows = [[re.findall(r"`([\w.]+)`", cell) for cell in row.split("|")[1:3]] for row in table.splitlines()[2:]]
    assert len(rows) > 15
    for modules, names in rows:
        found = [tvm if module == "tvm" else importlib.import_module(f"refcomp.tvm.{module}") for module in modules]
        for name in names:
            assert any(reduce(lambda x, part: getattr(x, part, None), name.split("."), x) for x in found), name
