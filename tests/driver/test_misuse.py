"""An argument of the wrong kind gets one of refcomp's errors from every public function, and never Python's own."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

import refcomp
from refcomp import Graph, debug, ops, script, te, tuner
from refcomp.onnx import Backend, InferenceSession
from refcomp.spec import instructions
from refcomp.support.signatures import check_arguments
from tests.support import func

FUNC, ARRAY = func("A: f32[4]; B: f32[4]", "for i in range(4):\n    B[i] = A[i] * 2"), np.ones(4, np.float32)
X, HALVES = te.placeholder((4,), name="x"), np.ones((16, 16), np.float16)
MODEL = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["" : 17]> m (float[4] x) => (float[4] y) { y = Relu(x) }'
)
WRONG = (None, -1, 2.5, "junk", b"junk", [None], {"x": "junk"}, {3: 4}, object(), ARRAY)
CALLS = [
    (refcomp.parse, str(FUNC)),
    (refcomp.load, Path(__file__).parents[2] / "examples/edges.relay"),
    (refcomp.load_compiled, "absent.refcomp"),
    (refcomp.build(FUNC, "interp").save, "saved.refcomp"),
    (refcomp.build, FUNC, "interp"),
    (refcomp.lower, FUNC, "interp"),
    (refcomp.verify, FUNC, FUNC),
    (refcomp.tune, FUNC, "no such target"),
    (refcomp.register_instruction, "mine", FUNC),
    (refcomp.Schedule, FUNC),
    (refcomp.interp.mma, HALVES, HALVES, HALVES),
    (tuner.tasks, FUNC),
    (tuner.recorded, FUNC, "cpu", "records"),
    (tuner.Config().define_knob, "knob", [1, 2]),
    (tuner.Config().define_split, "split", 8),
    (debug.watch, FUNC, "B[0]", ARRAY),
    (debug.stop, FUNC, ARRAY),
    (debug.diffs, FUNC),
    (debug.html, FUNC),
    (debug.notebook, FUNC),
    (debug.bisect, FUNC, ARRAY),
    (InferenceSession, MODEL, None, ["CPUExecutionProvider"]),
    (InferenceSession(MODEL, target="interp").run, None, {"x": ARRAY}),
    (Backend.prepare, MODEL),
    (Backend.run_node, MODEL.graph.node[0], [ARRAY]),
    (Backend.supports_device, "CPU"),
    (Graph.of, X, X + 1),
    (Graph.of(X, X + 1).bind, {}),
    (te.var, "n"),
    (te.placeholder, (4,)),
    (te.compute, (4,), lambda i: X[i]),
    (te.create_prim_func, [X, X + 1]),
    (ops.constant, ARRAY),
    (ops.split, X, 0, [1, 3]),
    (script.ir.ir_module, None),
    (script.tir.prim_func, None),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0].__name__)
def test_each_argument_in_turn(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(instructions, "REGISTERED", {})
    function, *good = call
    later = list(inspect.signature(function).parameters.values())[len(good) :]
    names = [param.name for param in later if param.default is not param.empty]
    trials = [([*good[:at], wrong, *good[at + 1 :]], {}) for at in range(len(good)) for wrong in WRONG]
    trials += [(good, {name: wrong}) for name in names for wrong in WRONG]
    accepted = 0
    for args, named in trials:
        with suppress(refcomp.Error), warnings.catch_warnings(action="ignore"):
            function(*args, **named)
            accepted += 1
    assert accepted < len(trials)


def test_the_message_names_the_argument():
    with pytest.raises(refcomp.Error, match=r"^Graph\.bind: arrays must be a dict, not int$"):
        Graph.of(X, X + 1).bind(3)
    with pytest.raises(refcomp.Error, match="sizes must be a dict"):
        debug.html(FUNC, sizes=3)


def test_a_wrong_argument_is_refused_before_the_work_starts():
    @check_arguments
    def work(sizes: "Sequence[tuple[int, ...]] | Mapping[str, int]", *rest: "int", strict: "bool" = False):
        calls.append(sizes)

    calls = []
    work({"n": 1}, "anything", strict=np.True_)
    with pytest.raises(refcomp.Error, match="sizes must be a list or a dict, not str"):
        work("n")
    with pytest.raises(refcomp.Error, match="strict must be True or False, not str"):
        work([], strict="false")
    assert calls == [{"n": 1}]


def test_our_own_type_error_comes_through_as_it_is(monkeypatch):
    def faulty(*args):
        raise TypeError("our own bug")

    monkeypatch.setattr("refcomp.interp.backend.InterpBackend.compile", faulty)
    with pytest.raises(TypeError, match="our own bug"):
        refcomp.build(FUNC, "interp", strict=np.False_)
    with pytest.raises(TypeError, match="missing 1 required positional argument"):
        refcomp.build()
