"""The tuner's spaces, search, tasks and reports."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import refcomp
from conformance import tuning as campaign
from conformance.tuning import in_process
from refcomp import te
from refcomp.driver.records import WINNERS, Record, Records
from refcomp.driver.tuned import fingerprint
from refcomp.tools import cli
from refcomp.tuner import Config, tasks
from refcomp.tuner.search import Search
from tests.support import func

EXAMPLES = Path(__file__).parents[2] / "examples"


def matmul(rows=7, columns=12, depth=5):
    a, b, k = (
        te.placeholder((rows, depth), name="A"),
        te.placeholder((depth, columns), name="B"),
        te.reduce_axis((0, depth)),
    )
    return te.create_prim_func([a, b, te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")])


def splits(extent, **options):
    (task,) = tasks(matmul(), template=lambda sch, cfg: cfg.define_split("x", extent, **options))
    return [json.loads(text) for text in task.space["x"]]


def test_the_policies_of_a_split():
    assert splits(6) == [[6, 1], [3, 2], [2, 3], [1, 6]]
    assert splits(7, policy="power2") == [[7, 1], [4, 2], [2, 4], [1, 8]]
    assert splits(6, policy="verbose", max_factor=4) == [[6, 1], [3, 2], [2, 3], [2, 4]]
    assert sorted(splits(4, num_outputs=3)) == [[1, 1, 4], [1, 2, 2], [1, 4, 1], [2, 1, 2], [2, 2, 1], [4, 1, 1]]
    assert splits(10, policy="candidate", candidate=[[-1, 4], [2, -1], [4, -1]]) == [[3, 4], [2, 5], [4, 3]]
    assert splits(1) == splits(0) == [[1, 1]] and Config().define_split("x", 8) == [8, 1]


def test_a_filter_that_leaves_nothing_is_named_and_ignored():
    def in_fours(split):
        return split.size[-1] % 4 == 0

    assert splits(8, filter=in_fours) == [[2, 4], [1, 8]]
    with pytest.warns(match="the filter in_fours of 'x' leaves no split of 3"):
        assert splits(3, filter=in_fours) == [[3, 1], [1, 3]]


def test_sampling_steps_are_knobs():
    def template(sch, cfg):
        _, j, k = sch.get_loops("C")
        sch.split(j, sch.sample_perfect_tile(j, 2, 4))
        sch.split(k, [None, sch.sample_categorical([2, 3, 4], [0.5, 0, 0.5])])
        sch.sample_categorical([1, 2], [0.5, 0.5], decision=1)

    (task,) = tasks(matmul(), template=template)
    assert list(map(sorted, task.space.values())) == [["[12, 1]", "[3, 4]", "[4, 3]", "[6, 2]"], ["0", "2"]]
    chosen = task.schedule(dict(zip(task.space, ["[4, 3]", "2"], strict=True)))
    assert [chosen.get(loop).extent.value for loop in chosen.get_loops("C")] == [7, 4, 3, 2, 4]


def test_a_template_is_searched_whole_and_its_winner_is_built(tmp_path):
    def template(sch, cfg):
        i, _, k = sch.get_loops("C")
        if cfg.define_knob("illegal", [False, True]):
            sch.parallel(k)
        sch.unroll(sch.split(i, cfg.define_split("i", i, policy="power2", max_factor=4))[1])

    with in_process():
        tuning = refcomp.tune(matmul(), "cortex-m4", 99, tmp_path, template=template)
    default, *others = tuning.trials
    assert default.decisions == {} and sorted(x.decisions["i"] for x in others) == ["[2, 4]", "[4, 2]", "[7, 1]"]
    a, b = np.arange(35, dtype=np.float32).reshape(7, 5), np.arange(60, dtype=np.float32).reshape(5, 12)
    for kernel in (
        refcomp.build(tuning.best, "cortex-m4"),
        refcomp.build(matmul(), "c -mcpu=cortex-m4", work_dir=tmp_path),
    ):
        assert (kernel(a, b) == a @ b).all() and kernel.instructions == min(x.cost for x in tuning.trials)
    tuning.plot(tmp_path / "plot.svg")
    assert "<svg" in (tmp_path / "plot.svg").read_text() and tuning.history()[0] == default.cost


def test_a_template_that_is_always_refused_leaves_the_default():
    with in_process(), pytest.warns(match="every candidate of the template was refused.*independent iterations"):
        best = refcomp.tune(matmul(), template=lambda sch, cfg: sch.parallel(sch.get_loops("C")[2])).best
    assert refcomp.lower(best) == refcomp.lower(matmul())


def test_an_earlier_winner_of_the_rules_cannot_change_the_order_of_a_sum(tmp_path):
    """It stands for one that an earlier release found. The same steps from a template are the user's own."""
    program, sch = matmul(2, 2, 16), refcomp.Schedule(matmul(2, 2, 16))
    sch.rfactor(sch.split(sch.get_loops("C")[2], [None, 2])[1], factor_axis=0)
    a, b = np.float32([[2**24, 1, -(2**24), 1] * 4] * 2), np.ones((16, 2), np.float32)
    with in_process():
        default = refcomp.tune(program, "cortex-m4", 1, tmp_path).results[0].winner
    earlier = replace(default, trace=str(sch.trace), result=fingerprint(sch.func))

    Records(tmp_path).add(replace(earlier, decisions={"partials": "2"}))
    assert (refcomp.build(program, "cortex-m4", work_dir=tmp_path)(a, b) == 8).all()
    Records(tmp_path).add(replace(earlier, decisions={"C.rows.partials": "2"}))
    with pytest.warns(match="orders a sum otherwise"):
        assert "tuned" not in refcomp.build(program, "cortex-m4", work_dir=tmp_path).report
    with in_process():
        refcomp.tune(program, "cortex-m4", 1, tmp_path)
    assert Records(tmp_path).read(WINNERS)[-1].result == default.result


def test_the_learned_search_beats_random_replay():
    knobs = {name: [str(1 << n) for n in range(8)] for name in "abcd"}

    def best(evolves, seed):
        search = Search(evolves, True, seed)
        search.offer(knobs)
        for _ in range(8):
            for wanted in search.propose(4):
                cost = 1 + sum(
                    abs(math.log2(int(wanted[name])) - aim) for name, aim in zip("abcd", (1, 6, 3, 4), strict=True)
                )
                search.observe(record := Record("", "", "", cost=cost, decisions=wanted, offered=knobs))
                search.trials.append(record)
        assert len({str(trial.decisions) for trial in search.trials}) == 32
        return min(trial.cost for trial in search.trials)

    assert sum(best(True, seed) for seed in range(3)) < sum(best(False, seed) for seed in range(3))


MODEL = """<ir_version: 8, opset_import: ["": 17]>
g (float[n, 24] x) => (float[n, 2] y) { a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, w) }"""


def test_a_model_is_cut_into_tasks_and_the_trials_go_where_the_time_is(tmp_path):
    model, rng = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    x, u, v, w = (rng.integers(-2, 3, shape).astype(np.float32) for shape in ((6, 24), (24, 24), (24, 24), (24, 2)))
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (u, v, w), "uvw"))
    onnx.save(model, tmp_path / "m.onnx")
    with in_process():
        tuning = refcomp.tune(refcomp.load(tmp_path / "m.onnx"), "aarch64", 5, tmp_path, sizes={"n": 6})
    large, small = tuning.results
    assert (large.task.calls, small.task.calls) == (2, 1) and len(large.trials) > len(small.trials) > 0
    session = refcomp.onnx.InferenceSession(tmp_path / "m.onnx", target="aarch64", work_dir=tmp_path)
    assert (session.run(None, {"x": x})[0] == x @ u @ v @ w).all() and session.kernel.report.count("tuned: ") == 2
    with pytest.raises(refcomp.Error, match="there are 2 tasks"):
        _ = tuning.best


def test_an_int8_convolution_with_one_channel_has_a_space():
    text = """def @main(%x: Tensor[(1, 12, 12, 1), int8], %w: Tensor[(3, 3, 4, 1), int8]) {
      nn.conv2d(%x, %w, data_layout="NHWC", kernel_layout="HWOI", out_dtype="int32") }"""
    (task,) = tasks(refcomp.parse(text), "cortex-m7")
    assert task.size > 1 and "tensorize" in str(task.schedule().trace)


def test_indices_are_drawn_in_range_and_outputs_that_are_read_keep_their_contents():
    scatter = func("I: i32[200]; B: f32[5]", "for i in range(200):\n    B[I[i]] = B[I[i]] + T.float32(1)")
    with in_process():
        assert refcomp.tune(scatter, trials=1).trials[0].status == "ok"
        with pytest.raises(refcomp.Error, match="out of bounds"), pytest.warns(match="the default schedule"):
            refcomp.tune(scatter, inputs={"I": np.full(200, 5, np.int32)})


@pytest.mark.parametrize(("target", "seed"), [("cpu", 2), ("cpu", 3), ("cuda", 5)])
def test_a_sample_of_the_campaign(target, seed):
    assert campaign.judge(seed, target)[0] != "failed"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"trials": -1}, "trials must be"),
        ({"strategy": "grid"}, "strategy must be"),
        ({"timeout": math.nan}, "timeout must be"),
        ({"workers": 0}, "workers must be"),
        ({"workers": 1.5}, "workers must be"),
        ({"workers": "-1"}, "workers must be"),
        ({"x": tasks(matmul()), "strict": True}, "carry their template, strict"),
        ({"template": lambda sch, cfg: cfg.define_split("k", 8, candidate=[[0, -1]])}, "positive factors"),
        ({"hardware": "H100"}, "among a cluster's workers"),
        ({"work_dir": 3}, "work_dir must be"),
        ({"sizes": {"n": 3}}, "sizes are: none"),
        ({"inputs": {"A": np.zeros((7, 5))}}, "A must be float32"),
        ({"template": "tiles"}, "a template is a function"),
        ({"template": lambda sch, cfg: cfg.define_knob("k", [])}, "'k' has no choices"),
        ({"x": "model.onnx"}, "expected a func, a graph or a model, got str"),
        ({"x": func("A: f32[4]", "for i in T.parallel(4):\n    A[i] = A[i]")}, "scheduled already"),
    ],
)
def test_bad_arguments(arguments, words):
    with in_process(), pytest.raises(refcomp.Error, match=words):
        refcomp.tune(**{"x": matmul()} | arguments)


def test_only_a_func_or_a_task_has_a_record(tmp_path):
    with pytest.raises(refcomp.Error, match="a func or a task, got str"):
        refcomp.tuner.recorded("model.onnx", "cpu", tmp_path)


def test_what_a_target_lacks_is_a_target_error():
    doubles = func("A: f64[4]", "for i in range(4):\n    A[i] = A[i] * A[i]")
    with in_process(), pytest.raises(refcomp.TargetError, match="float64"), pytest.warns(match="default schedule"):
        refcomp.tune(doubles, "cortex-m4")


def test_the_command(tmp_path, capsys):
    common = [str(EXAMPLES / "matmul.tvmscript"), "--work-dir", str(tmp_path)]
    with in_process():
        assert cli.main(["tune", *common, "--trials", "2", "--json"]) == 0
    (task,) = json.loads(capsys.readouterr().out)["tasks"]
    assert task["best"] <= task["default"] and set(task["trials"]) == {"ok"}
    assert cli.main(["show", *common, "--stage", "report"]) == 0 and "tuned: " in capsys.readouterr().out
    assert cli.main(["tune", common[0]]) == 2 and "--work-dir" in capsys.readouterr().err


def test_a_kernel_whose_size_data_decides_is_no_task(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
    g (float[6, 8] x, bool[6] keep) => (float[?, 8] y) { a = Exp(x) b = Compress<axis = 0>(a, keep) y = Softmax(b) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    found = refcomp.tuner.tasks(refcomp.load(tmp_path / "m.onnx"), "aarch64")
    assert found and not any("softmax" in task.name or task.func.sizes for task in found)
