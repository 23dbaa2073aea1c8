"""MetaSchedule and AutoTVM, as TVM's users call them."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from refcomp.tvm.contrib import graph_executor
from refcomp.tvm.meta_schedule.testing import te_workload

import refcomp
from conformance.tuning import in_process
from refcomp import tvm
from refcomp.tvm import autotvm, relax, relay, te
from refcomp.tvm import meta_schedule as ms
from tests.cuda_support import needs_gpu, on_gpu, run, whole_numbers

PAIRS = [("float16", "float32"), ("float16", "float16"), ("int8", "int32")]


def tuned(tensors, target, folder, **options):
    func = te.create_prim_func(tensors)
    database = ms.tune_tir(mod=func, target=target, work_dir=folder, max_trials_global=2, **options)
    shutil.rmtree(folder)
    assert ms.tir_integration.compile_tir(database, te.create_prim_func(te_workload.matmul(1, 2, 3)), target) is None
    return ms.tir_integration.compile_tir(database, func, target)


def convolved(x, weight, pad=0):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0,), (pad,), (pad,), (0,)]), (3, 3), (1, 2))
    return np.einsum("nhwcyx,yxco->nhwo", windows.astype("int32"), weight.astype("int32"))


@pytest.mark.parametrize(
    ("target", "dtypes"), [("llvm", PAIRS[2]), *(on_gpu("nvidia/nvidia-h100", pair) for pair in PAIRS)]
)
def test_a_tuned_matmul_is_right_and_on_a_gpu_uses_tensor_cores(target, dtypes, tmp_path):
    n = 8 if target == "llvm" else 64
    sch = tuned(te_workload.matmul(n, n, n, *dtypes), target, tmp_path, strategy="replay-trace")
    a, b, device = whole_numbers((n, n), dtypes[0]), whole_numbers((n, n), dtypes[0], 1), tvm.device(target)
    built, c = tvm.build(sch.mod["main"], [], target), tvm.nd.empty((n, n), dtypes[1], device)
    built(tvm.nd.array(a, device), tvm.nd.array(b, device), c)
    assert (c.numpy() == a.astype("int32") @ b.astype("int32")).all()
    assert ("mma" in built.get_source()) == (target != "llvm")


@needs_gpu
def test_a_tuned_int8_convolution_uses_tensor_cores(tmp_path):
    tensors = te_workload.conv2d_nhwc(1, 16, 16, 32, 32, 3, 1, 1, in_dtype="int8", out_dtype="int32")
    built = tvm.build(tuned(tensors, "cuda", tmp_path).mod, target="cuda")
    x, weight = (whole_numbers(tensor.shape, "int8") for tensor in tensors[:2])
    assert "mma" in built.get_source() and (built(x, weight).numpy() == convolved(x, weight, 1)).all()


@pytest.mark.parametrize("dtypes", [*map(on_gpu, PAIRS[:2]), PAIRS[2]])
def test_a_matmul_task_for_a_gpu_starts_on_tensor_cores(dtypes):
    (task,) = autotvm.task.extract_from_program(
        te.create_prim_func(te_workload.matmul(64, 64, 64, *dtypes)), {}, "cuda"
    )
    (kernel,) = tvm.build(task.task.schedule().mod, target="cuda").kernels.values()
    a = whole_numbers((64, 64), dtypes[0])
    assert "mma" in kernel.source and (run(kernel, a, a) == a.astype("int32") @ a.astype("int32")).all()


def test_a_space_of_sampling_steps(tmp_path):
    drawn = set()

    def space(sch):
        i, _, _ = sch.get_loops(sch.get_block("C"))
        assert sch.get(i).kind == tvm.tir.ForKind.SERIAL
        sch.split(i, factors := sch.sample_perfect_tile(i, n=2))
        drawn.add(tuple(factors))

    tuned(te_workload.matmul(8, 8, 8), "llvm", tmp_path, space=ms.space_generator.ScheduleFn(space), seed=1)
    assert len(drawn) > 1 and drawn <= {(8, 1), (4, 2), (2, 4), (1, 8)}


def test_a_space_of_several_designs(tmp_path):
    def space(sch):
        designs = [sch.copy(), sch.copy()]
        for design, factor in zip(designs, (2, 4), strict=True):
            design.split(design.get_loops("C")[0], [None, factor])
        return designs

    (tmp_path / "link").symlink_to("nowhere")
    with in_process():
        ms.tune_tir(te.create_prim_func(te_workload.matmul(8, 2, 2)), "llvm", tmp_path, 9, space=space)
    with closing(sqlite3.connect(tmp_path / "records.sqlite")) as database:
        bodies = str(database.execute("SELECT body FROM records").fetchall())
    assert "[None, 2]" in bodies and "[None, 4]" in bodies


def test_a_relax_model_is_built_from_its_records(tmp_path):
    bb, weight = relax.BlockBuilder(), whole_numbers((4, 4))
    x, w = (relax.Var(name, relax.TensorStructInfo((4, 4))) for name in "xw")
    with bb.function("main", [x, w]):
        bb.emit_func_output(relax.nn.relu(relax.op.matmul(x, w)))
    ms.relax_integration.tune_relax(bb.get(), {"w": weight}, "llvm", tmp_path, 2)
    database = ms.database.JSONDatabase(tmp_path / "workloads.json", tmp_path / "records.json")
    built = ms.relax_integration.compile_relax(database, bb.get(), "llvm", {"w": weight})
    assert (built["main"](weight).numpy() == (weight @ weight).clip(0)).all()
    assert "tuned" in built.kernels["main"].report


@autotvm.template("tests/matmul")
def matmul(n):
    a, b, c = te_workload.matmul(n, n, n)
    s, cfg = te.create_schedule(c.op), autotvm.get_config()
    (y, x), (k,) = s[c].op.axis, s[c].op.reduce_axis
    cfg.define_split("tile_y", y, num_outputs=3, filter=lambda split: split.size[-1] > 1)
    cfg.define_knob("tile_x", [2, 4])
    *outer, yi = cfg["tile_y"].apply(s, c, y)
    xo, xi = s[c].split(x, cfg["tile_x"].val)
    s[c].reorder(*outer, xo, k, yi, xi)
    return s, [a, b, c]


def test_a_template_is_tuned_and_then_called_with_its_log(tmp_path):
    task, logs = autotvm.task.create("tests/matmul", args=(4,), target="llvm"), [tmp_path / "a.tmp", tmp_path / "a.log"]
    assert len(task.config_space) == len([(2, 1, 2), (1, 2, 2), (1, 1, 4)]) * 2
    measure = autotvm.measure_option(builder="local", runner=autotvm.LocalRunner(number=5))
    callbacks = [autotvm.callback.progress_bar(3), autotvm.callback.log_to_file(logs[0])]
    autotvm.tuner.RandomTuner(task).tune(n_trial=2, measure_option=measure, callbacks=callbacks)
    autotvm.record.pick_best(*logs)
    logs[0].unlink()
    with autotvm.apply_history_best(logs[1]), tvm.target.Target("llvm"):
        s, tensors = matmul(4)
    assert tvm.lower(s, tensors) == refcomp.tuner.recorded(task.task, "llvm", f"{logs[0]}.records").func
    a = whole_numbers((4, 4))
    for scheduled in [(s, tensors), matmul(4)]:
        assert (tvm.build(*scheduled)(a, a).numpy() == a @ a).all()
    logs[0].write_text('{"input": ["llvm", "matmul"], "version": 0.2}\n')
    with pytest.raises(refcomp.Error, match="not a log that refcomp's tuner wrote"):
        autotvm.apply_history_best(logs[0])
    with pytest.raises(refcomp.Error, match=r"must include .*log_to_file"):
        autotvm.tuner.XGBTuner(task).tune(3, measure)


def test_a_one_channel_convolution_for_a_cortex_m_has_a_space(tmp_path):
    image, weight = whole_numbers((1, 10, 10, 1), "int8"), whole_numbers((3, 3, 6, 1), "int8")
    x, log, target = (
        relay.var("x", shape=image.shape, dtype="int8"),
        tmp_path / "log",
        "c -keys=arm_cpu -mcpu=cortex-m7",
    )
    y = relay.nn.conv2d(x, relay.const(weight), data_layout="NHWC", kernel_layout="HWOI", out_dtype="int32")
    mod = tvm.IRModule.from_expr(relay.Function([x], y))
    (task,) = autotvm.task.extract_from_program(mod["main"], params={}, target=target)
    assert len(task.config_space) > 1
    autotvm.tuner.GATuner(task).tune(n_trial=2, callbacks=[autotvm.callback.log_to_file(log)])
    with autotvm.apply_history_best(log):
        executor = graph_executor.GraphModule(relay.build(mod, target)["default"](tvm.cpu()))
    executor.run(x=image)
    assert (executor.get_output(0).numpy() == convolved(image, weight.swapaxes(2, 3))).all()
    assert "tuned" in executor.kernel.report
