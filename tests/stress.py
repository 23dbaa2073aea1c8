"""The long runs of `tox -e stress`. They need 6 GiB of memory."""

import os
import threading

import numpy as np
import pytest

import refcomp
from refcomp import ops
from refcomp.spec import limits
from tests import large_graphs
from tests import stress_support as stress
from tests.driver import test_limits
from tests.runtime import test_stress
from tests.runtime.test_stress import either_kind, forked
from tests.stress_support import NAMES, as_func, as_graph, in_child, numbers, same


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("turn", range(8))
def test_threads_that_start_in_any_order(turn):
    in_child(test_stress.first_uses, turn)


@pytest.mark.parametrize("target", ["cpu", "interp", "cortex-m7"])
def test_threads_in_a_new_process(target):
    in_child(stress.build_and_call_at_once, target, 4)
    in_child(stress.share_a_session, target)


def build_for_every_target(check):
    """Each thread has a program and a target of its own, and gets the code that it would have got alone."""
    targets = ["cpu", "cortex-m7", "aarch64", "cuda"]

    def build(number):
        program = refcomp.parse(str(stress.layer((as_func, as_graph)[number // 4], 3 + number)))
        kernel = refcomp.build(program, target := targets[number % 4], check=check)
        if target != "cuda":
            stress.check_layer(kernel, 3 + number, 2, seed=number)
        return kernel.source, getattr(kernel, "instructions", None)

    together = stress.at_once(build)
    os.environ["REFCOMP_CACHE_DIR"] += "-alone"
    assert together == [build(number) for number in range(stress.THREADS)]


@pytest.mark.parametrize("check", [False, True])
def test_threads_build_different_programs_from_cold(check):
    in_child(build_for_every_target, check, seconds=240)


def test_two_processes_on_a_full_cache():
    in_child(test_stress.use_a_cache, "full")


def fork_again_and_again():
    """While one thread builds and another calls on the pool's threads. Each child does both."""
    kernel, done, rounds = refcomp.build(stress.layer(as_graph, 300), threads=3), threading.Event(), [0, 0]
    stress.check_layer(kernel, 300, 30)  # a child would wait for ever for a part of NumPy that a thread was importing

    def work(number):
        while number < 2 and not done.is_set():
            test_stress.build_and_call(as_func, 17 + rounds[0]) if number == 0 else stress.check_layer(kernel, 300, 30)
            rounds[number] += 1
        if number == 2:
            try:
                for turn in range(12):
                    assert forked(lambda turn=turn: stress.check_layer(kernel, 300, 30 + turn % 2 * 9))()
            finally:
                done.set()

    stress.at_once(work)
    assert min(rounds) > 0


def test_forks_while_other_threads_build_and_call():
    in_child(fork_again_and_again)


@either_kind
@pytest.mark.parametrize("dtype", ["int16", "float16", "float64"])
@pytest.mark.parametrize("target", ["cpu", "cortex-m7", "aarch64"])
def test_awkward_arrays(target, dtype, kind):
    stress.awkward_arrays(target, np, kind, dtype)


@either_kind
@pytest.mark.parametrize("at", range(len(NAMES)))
def test_each_odd_name_in_every_role(at, kind):
    program = stress.oddly_named(kind, names := NAMES[at : at + 1])
    assert refcomp.parse(str(program)) == program
    assert refcomp.build(program, "cuda").source.isascii()
    stress.check_oddly_named(refcomp.build(program), names)


@pytest.fixture(scope="class")
def matrix():
    return stress.huge_matrix(np)


class TestMoreThanTwoBillionElements:
    @either_kind
    @pytest.mark.parametrize("job", stress.HUGE_JOBS)
    def test_job(self, job, kind, matrix):
        stress.huge_job("cpu", kind, job, np, matrix)


def ten_thousand_nodes(form, way):
    calls, x = getattr(large_graphs, form)(10_000), numbers(3, 3)
    if way == "onnx":
        got = refcomp.onnx.InferenceSession(large_graphs.as_onnx(*calls)).run(None, {"x": x})
    else:
        graph = large_graphs.as_graph(*calls)
        assert len(graph.nodes) == 10_000
        if way == "text":
            assert refcomp.parse(str(graph)) == graph
            return
        if way == "cuda":
            assert "__global__" in refcomp.build(graph, way).source
            return
        got = refcomp.build(graph, way).run({"x": x})
    for ours, theirs in zip(got, large_graphs.in_numpy(*calls, x), strict=True):
        same(ours, theirs)


@pytest.mark.parametrize("way", ["text", "onnx", "interp", "cpu", "cuda"])
@pytest.mark.parametrize("form", [form.__name__ for form in large_graphs.FORMS])
def test_a_graph_of_ten_thousand_nodes(form, way):
    in_child(ten_thousand_nodes, form, way, memory=test_limits.MEMORY)


def most_text():
    stores = "\n ".join([f"y[0] = y[0] + x[1]  # {'.' * 16}"] * (limits.MAX_LINES - 3))
    text = test_limits.script(stores) + "\n#"
    kernel = refcomp.build(refcomp.parse(text.ljust(limits.MAX_CHARACTERS, "#")), "interp")
    assert kernel(np.ones(4, np.float32))[0] == limits.MAX_LINES - 3


def most_nodes():
    func, x = as_func(*test_limits.repeated(18, lambda a, _: a + a)), numbers(4)
    assert limits.measure(func)[0] > 0.75 * limits.MAX_NODES
    same(refcomp.build(func)(x), x * 2**18)


def most_steps():
    (sch := test_limits.schedule()).run('sch.get_block("y")\n' * limits.MAX_STEPS)
    assert len(sch.trace.steps) == limits.MAX_STEPS


def most_operators_in_onnx():
    assert len(refcomp.load(save_onnx(large_graphs.pointwise(limits.MAX_CALLS))).nodes) == limits.MAX_CALLS


def save_onnx(calls):
    import onnx

    onnx.save(large_graphs.as_onnx(*calls), "model.onnx")
    return "model.onnx"


def most_operators_in_relay():
    lines = [f"%{at} = negative(%{at - 1 if at else 'x'});" for at in range(limits.MAX_CALLS - 1)]
    graph = refcomp.parse(test_limits.relay("\n".join([*lines, f"abs(%{len(lines) - 1})"])))
    assert len(graph.nodes) == limits.MAX_CALLS


def many_operators_in_tflite():
    from tests.tflite_models import T, write

    tensors, x = [T((4,), "float32") for _ in range(10_001)], numbers(4)
    graph = refcomp.parse(write([("ADD", [tensors[at], tensors[0]], [tensors[at + 1]]) for at in range(10_000)]))
    same(refcomp.build(graph)(x), 10_001 * x)


def many_inputs():
    inputs = [refcomp.te.placeholder((2,), name=f"x{at}") for at in range(1100)]
    kernel, arrays = refcomp.build(as_graph(inputs, ops.concat(inputs))), numbers(1100, 2)
    for _ in range(3):
        same(kernel(*arrays), arrays.ravel())


def huge_steps():
    def unroll_all(sch):
        for loop in sch.split("i", [None, 64, 64, 64]):
            sch.unroll(loop)

    x = numbers(1 << 22)
    for step in (unroll_all, lambda sch: sch.vectorize("i"), lambda sch: sch.split("i", [None, 2**40])):
        step(sch := test_limits.schedule(x.size))
        assert len(refcomp.build(sch, "cuda").source) < 50_000
        same(refcomp.build(sch)(x), x + 1)


def within(folder, name):
    os.chdir(folder)
    globals()[name]()


INSIDE = [most_text, most_nodes, most_steps, most_operators_in_onnx, most_operators_in_relay, many_operators_in_tflite]


@pytest.mark.parametrize("case", [*INSIDE, many_inputs, huge_steps])
def test_input_just_inside_a_limit_works_under_a_cap(case, tmp_path):
    in_child(within, str(tmp_path), case.__name__, memory=test_limits.MEMORY, seconds=240)
