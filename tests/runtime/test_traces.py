"""A model's traces come from the cache, on both sides of a graph break, for any call that their guards accept."""

import numpy as np
import onnx
import pytest

from refcomp.frontend.onnx import model
from refcomp.frontend.onnx.segments import Segment
from refcomp.onnx import InferenceSession

HEAD = '<ir_version: 10, opset_import: ["": 21]>'
RANGE = """g (float[n] x) => (float[?] y) <int64 zero = {0}, int64 one = {1}> {
    total = ReduceSum <keepdims = 0> (x)
    count = Cast <to = 7> (total)
    steps = Range (zero, count, one)
    floats = Cast <to = 1> (steps)
    y = Concat <axis = 0> (floats, x)
}"""
GROWING = """g (float[n] x) => (float[?] y) <int64 three = {3}> {
    y = Loop (three, "", x) <body = b (int64 i, bool go, float[?] old) => (bool again, float[?] new) {
        again = Identity (go)
        new = Concat <axis = 0> (old, old)
    }>
}"""


@pytest.mark.parametrize(
    ("text", "wanted", "like"),
    [(RANGE, lambda x: [*range(int(x.sum())), *x], (2, 1, 4)), (GROWING, lambda x: [*x] * 8, (5, 6))],
)
def test_a_warm_start_traces_only_what_is_new(tmp_path, monkeypatch, text, wanted, like):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(model, "_WORTH_CACHING", 0)
    traced, specialize = [], Segment.specialize
    monkeypatch.setattr(Segment, "specialize", lambda *args: traced.append(args) or specialize(*args))

    def traces(*x):
        traced.clear()
        session = InferenceSession(onnx.parser.parse_model(HEAD + text), target="interp")
        assert session.run(None, {"x": (x := np.float32(x))})[0].tolist() == wanted(x)
        return len(traced)

    assert traces(1, 2) > 1, "the graph breaks"
    assert traces(1, 2) == traces(*like) == 0
    assert traces(*range(20)) > 1, "the part before the break is traced again, to get what follows it"
    assert traces(*range(20)) == traces(1, 2) == 0
