"""The documented limits, on every way in, under a cap on memory and time. tests/stress.py has the largest."""

import inspect
import os
import pickle
import re
import sys
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import refcomp
from refcomp import Graph, ops, te
from refcomp.spec import limits
from refcomp.support import pages
from refcomp.tools import cli
from tests.stress_support import as_func, as_graph, in_child, numbers, same

MEMORY = 3 << 30
TERABYTES = (2**20, 2**20)
ENDS = "int64 a = {1}, int64 b = {1000000000000}"


def tensor(*shape):
    return te.placeholder(shape, name="x")


def repeated(count, step):
    """An input, and the tensor whose element is `step(step(... x[i], x[i]), x[i])`."""
    x = tensor(4)
    return [x], te.compute((4,), lambda i: reduce(lambda last, _: step(last, x[i]), range(count), x[i]), "y")


def call(kind, shape, operator, target="cpu"):
    """Runs an operator on a view of ones, which takes no memory."""
    kernel = refcomp.build(kind([x := tensor(*shape)], operator(x)), target)
    return kernel(np.broadcast_to(np.float32(1), shape))


def file(name, text="", size=None):
    Path(name).write_text(text)
    if size:
        os.truncate(name, size)
    return name


def onnxtxt(text):
    return file("model.onnxtxt", f'<ir_version: 8, opset_import: ["" : 18, "own" : 1]>\n{text}')


def unary(shape, body, constants=""):
    return onnxtxt(f"g (float[{shape}] x) => (float[] y) <{constants}> {{ {body} }}")


def functions(depth, body="y = NEXT(x)"):
    head = '<domain: "own", opset_import: ["" : 18, "own" : 1]>'
    texts = [f"{head} f{at} (x) => (y) {{ {body.replace('NEXT', f'own.f{at + 1}')} }}" for at in range(depth)]
    return onnxtxt(
        "\n".join(
            ["g (float[2] x) => (float[2] y) { y = own.f0(x) }", *texts, f"{head} f{depth} (x) => (y) {{ y = Neg(x) }}"]
        )
    )


def branches(depth):
    other = "else_branch = e () => (float[2] y) { y = Neg(x) }"
    opening = f"y = If(c) <{other}, then_branch = t () => (float[2] y) {{"
    return onnxtxt(f"g (bool c, float[2] x) => (float[2] y) {{ {opening * depth} y = Relu(x) {'}>' * depth} }}")


def script(body, shape="(4,)"):
    return f'@T.prim_func\ndef f(x: T.Buffer({shape}, "float32"), y: T.Buffer((4,), "float32")):\n {body}'


def nested_ifs(depth):
    return script("".join(f"if x[0] < {9 + at}:\n  {' ' * at}" for at in range(depth)) + "y[0] = x[1]")


def relay(body, shape="4"):
    return f"def @main(%x: Tensor[({shape}), float32]) {{ {body} }}"


def schedule(length=10):
    return refcomp.Schedule(as_func([x := tensor(length)], te.compute((length,), lambda i: x[i] + 1, "y")))


def command(*words):
    """Raises what the command line reports, once that has given the status of bad input."""
    from contextlib import redirect_stderr
    from io import StringIO

    with redirect_stderr(said := StringIO()):
        assert cli.main(words) == 2
    raise refcomp.Error(said.getvalue())


def huge_script():
    return file("huge.tvmscript", script("y[0] = x[0, 0]", TERABYTES))


def spread(x):
    return ops.expand(x, TERABYTES)


DEEP, NODES, MEMORY_WORDS = "nest more than 150 deep", "more than 1,000,000 nodes", "fit in memory|cannot allocate"
CHARACTERS, CALLS = "more than 4,000,000 characters", "more than 100,000 operators"
PAST = {
    "te: a long sum": (DEEP, lambda: repeated(5000, lambda a, b: a + b)),
    "te: a sum just too long": (DEEP, lambda: as_func(*repeated(145, lambda a, b: a + b))),
    "te: the same in a graph": (DEEP, lambda: refcomp.build(as_graph(*repeated(145, lambda a, b: a + b)))),
    "te: squares": (NODES, lambda: repeated(60, lambda a, _: a * a)),
    "te: conditions": (DEEP, lambda: te.all(*[tensor(1)[0] > at for at in range(3000)])),
    "te: an extent": (DEEP, lambda: tensor(sum([te.var("n")] * 5000))),
    "te: axes": ("33 axes, and the limit is 32", lambda: tensor(*[1] * 33)),
    "te: reduce axes": ("5,000 axes", lambda: te.sum(1.0, [te.reduce_axis((0, 1)) for _ in range(5000)])),
    "te: bytes": (r"2\^62 bytes", lambda: as_func([x := tensor(2**31, 2**31)], x + 1)),
    "ops: a constant": (MEMORY_WORDS, lambda: ops.constant(np.broadcast_to(1, TERABYTES))),
    "ops: a func's result": (MEMORY_WORDS, lambda: call(as_func, (1,), spread)),
    "ops: a graph's result": (MEMORY_WORDS, lambda: call(as_graph, (1,), spread)),
    "ops: past the cap only": (MEMORY_WORDS, lambda: call(as_graph, (1,), lambda x: ops.expand(x, (2**30,)))),
    "ops: scratch": (MEMORY_WORDS, lambda: call(as_func, (1,), lambda x: ops.reduce_sum(spread(x)), "interp")),
    "ops: a func's input": (MEMORY_WORDS, lambda: call(as_func, TERABYTES, ops.reduce_sum, "interp")),
    "ops: a graph's input": (MEMORY_WORDS, lambda: call(as_graph, TERABYTES, ops.reduce_sum, "interp")),
    "script: a long sum": (DEEP, lambda: refcomp.parse(script("y[0] = x[0]" + " + x[0]" * 200_000))),
    "script: brackets": ("too many nested", lambda: refcomp.parse(script("y[0] = " + "(" * 10**6))),
    "script: conditions": ("more than 90 deep", lambda: refcomp.parse(nested_ifs(91))),
    "script: characters": (CHARACTERS, lambda: refcomp.parse("#" * 4_000_001)),
    "script: lines": ("100,000 lines", lambda: refcomp.parse("\n" * 100_001)),
    "script: a large file": ("268,435,456 bytes", lambda: refcomp.load(file("large.tvmscript", size=2**31))),
    "trace: steps": ("at most 10,000 statements", lambda: schedule().run('sch.get_block("y")\n' * 10_001)),
    "trace: a list": ("more than 10,000 items", lambda: schedule().run('sch.split("i", [' + "1, " * 10_001 + "])")),
    "trace: JSON": ("not a refcomp trace", lambda: schedule().run('{"steps": ' + "[" * 10**6)),
    "step: factors": ("Loops nest at most 90 deep", lambda: schedule().split("i", [None] + [1] * 5000)),
    "step: a factor": ("of modest size", lambda: schedule().split("i", [None, 2**40, 2**40])),
    "relay: nesting": ("nest more than 100", lambda: refcomp.parse(relay("abs(" * 5000 + "%x" + ")" * 5000))),
    "relay: elements": ("2,147,483,647 elements", lambda: refcomp.parse(relay("abs(%x)", "65536, 65536"))),
    "tflite: a large file": ("2,147,483,648 bytes", lambda: refcomp.load(file("large.tflite", size=2**40))),
    "onnx: a large file": ("corrupt|memory", lambda: refcomp.load(file("large.onnx", size=2**40))),
    "onnx: characters": (CHARACTERS, lambda: refcomp.load(file("large.onnxtxt", size=2**40))),
    "onnx: branches": ("not ONNX", lambda: refcomp.load(branches(15_000))),
    "onnx: functions": ("more than 40 deep", lambda: refcomp.load(functions(400))),
    "onnx: functions that double": (CALLS, lambda: refcomp.load(functions(38, "t = NEXT(x) y = NEXT(t)"))),
    "onnx: axes": ("the limit is 32", lambda: refcomp.load(unary("1, " * 40 + "1", "y = Neg(x)"))),
    "onnx: a sequence": (
        "more than 100,000 tensors",
        lambda: refcomp.load(unary(10**9, "s = SplitToSequence(x) y = ConcatFromSequence<axis = 0>(s)")),
    ),
    "onnx: a long shape": (
        "more than 1,000,000 of them",
        lambda: refcomp.load(unary(1, "s = Range(a, b, a) y = Reshape(x, s)", ENDS)),
    ),
    "onnx: a shape from a huge tensor": (
        MEMORY_WORDS,
        lambda: refcomp.load(unary(1, "r = Range(a, b, a) s = ReduceMin(r) y = Reshape(x, s)", ENDS)),
    ),
    "cli: an input": (MEMORY_WORDS, lambda: command("run", huge_script())),
    "cli: a size": (MEMORY_WORDS, lambda: command("run", unary("n, n", "y = Neg(x)"), "--size", "n=2000000")),
    "cli: a benchmark": (MEMORY_WORDS, lambda: command("bench", huge_script())),
    "cli: threads": ("from 1 to 1024", lambda: command("run", unary(1, "y = Neg(x)"), "--threads", "1025")),
}


def refuse_everything(folder):
    os.chdir(folder)
    for name, (words, attempt) in PAST.items():
        print(name, flush=True)
        with pytest.raises(refcomp.Error, match=words) as caught:
            attempt()
        assert len(str(caught.value)) < 1000


def test_input_past_a_limit_is_refused_under_a_cap(tmp_path):
    assert in_child(refuse_everything, str(tmp_path), memory=MEMORY, seconds=60).splitlines() == list(PAST)


def below(frames, work):
    """Does some work from deep within a stack, as a notebook or a server would."""
    return work() if frames <= 0 else below(frames - 1, work)


def holds_everywhere(program, x, want):
    """It prints and reads back, builds for a GPU, and gives the right values, with 100 frames already on the stack."""

    def work():
        assert refcomp.parse(str(program)) == program
        assert pickle.loads(pickle.dumps(program)) == program
        assert "__global__" in refcomp.build(program, "cuda").source
        for target in ("interp", "cpu"):
            same(refcomp.build(program, target, check=True)(x), want)

    below(100 - len(inspect.stack(0)), work)


@pytest.mark.parametrize("kind", [as_func, as_graph])
def test_the_deepest_expression(kind):
    x = numbers(4)
    holds_everywhere(kind(*repeated(144, lambda a, b: a + b)), x, 145 * x)


def test_the_deepest_statement():
    holds_everywhere(refcomp.parse(nested_ifs(89)), np.float32([1, 7, 0, 0]), np.float32([7, 0, 0, 0]))


def test_the_most_axes():
    a = numbers(2, *[1] * 29, 3, 2)
    holds_everywhere(Graph.of(x := tensor(*a.shape), ops.reduce_sum(ops.transpose(x), 0)), a, a.T.sum(0))


def test_the_deepest_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.float32([1, -2])
    same(refcomp.build(refcomp.load(functions(39)), "interp")(x), -x)
    same(refcomp.build(refcomp.load(branches(30)), "interp")(np.array(True), x), np.maximum(x, 0))
    same(refcomp.build(refcomp.parse(relay("negative(" * 99 + "%x" + ")" * 99, "2")), "interp")(x), -x)


def test_a_stack_that_is_nearly_full_gives_an_error():
    func = as_func(*repeated(140, lambda a, b: a - b))
    with pytest.raises(refcomp.InvalidProgram, match="too deep for Python's stack"):
        below(sys.getrecursionlimit() - 200 - len(inspect.stack(0)), lambda: refcomp.build(func, check=True))


def test_a_containers_memory_counts(tmp_path, monkeypatch):
    (tmp_path / "old").write_text("1073741824\n")
    (tmp_path / "new").write_text("max\n")
    monkeypatch.setattr(pages, "_CONTAINER_LIMITS", [tmp_path / name for name in ("new", "old", "absent")])
    monkeypatch.setattr(pages, "memory_bytes", pages.memory_bytes.__wrapped__)
    with pytest.raises(refcomp.Error, match=r"needs 2\.0 GiB, which does not fit in memory"):
        call(as_func, (1,), lambda x: ops.expand(x, (2**29,)), "interp")


def test_names_do_not_double_with_each_split_and_fuse():
    sch, loop = refcomp.Schedule(schedule(64).func, replay=False), "i"
    for _ in range(14):
        loop = sch.fuse(*sch.split(loop, [None, 2]))
    assert len(str(sch.func)) < 2000


@pytest.mark.parametrize("target", ["interp", "cpu"])
def test_a_reduction_with_no_terms_gives_its_start_to_what_reads_it(target):
    x = tensor(3, te.var("n", bound=64))
    func = te.create_prim_func([x, ops.layer_norm(x), ops.reduce_max(x, 1) - 1, ops.reduce_sum(x, 1) + 2])
    normed, peak, total = refcomp.build(func, target)(np.zeros((3, 0), np.float32))
    assert (normed.shape, peak.tolist(), total.tolist()) == ((3, 0), [-np.inf] * 3, [2] * 3)


def test_the_page_states_each_limit():
    page = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            spelling = re.escape(f"2^{value.bit_length() - 1}" if value > 10**9 else f"{value:,}")
            assert re.search(rf"\| {spelling}\b(?!,\d)", page), name
