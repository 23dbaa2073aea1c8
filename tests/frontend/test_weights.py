"""Where a model's weights are kept, and that they survive what happens to its file."""

import gc
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import refcomp
from refcomp.frontend.onnx.wire import split_weights
from refcomp.support import pages


def dense(seed):
    random = np.random.default_rng(seed)
    weight, bias = (random.integers(-4, 5, shape).astype(np.float32) for shape in ((768, 768), (768,)))
    ends = [[helper.make_tensor_value_info(name, 1, ["n", 768])] for name in "xy"]
    stored = [numpy_helper.from_array(bias, "b"), numpy_helper.from_array(weight, "w")]
    graph = helper.make_graph([helper.make_node("Gemm", ["x", "w", "b"], ["y"], transB=1)], "dense", *ends, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), weight, bias


@pytest.mark.parametrize("folder", ["", "missing"])
def test_a_new_size_compiles_after_the_file_is_overwritten(tmp_path, monkeypatch, folder):
    monkeypatch.setattr(pages, "WORTH_A_FILE", 1)
    monkeypatch.setenv("TMPDIR", str(tmp_path / folder))
    model, weight, bias = dense(len(folder))
    onnx.save(model, path := tmp_path / "dense.onnx")
    session = refcomp.onnx.InferenceSession(path)
    for rows in (3, 40, 3):
        x = np.arange(rows * 768, dtype=np.float32).reshape(rows, 768) % 7
        assert np.array_equal(session.run(None, {"x": x})[0], x @ weight.T + bias)
        path.write_bytes(b"")
    assert list(tmp_path.iterdir()) == [path]


def test_giving_an_array_back_leaves_its_neighbours_alone():
    arrays = pages.zeros([((size,), np.dtype(np.uint8)) for size in (1000, 3 << 20, 0, 77)])
    assert not any(array.any() or array.ctypes.data % 64 for array in arrays)
    for array in arrays:
        array.fill(7)
    pages.release(arrays, arrays[1:3])
    assert (arrays[0] == 7).all() and (arrays[3] == 7).all()


def test_raw_data_is_taken_out_as_protobuf_would_read_it():
    model, weight, _ = dense(0)
    twice = model.SerializeToString() * 2  # messages end to end are merged
    rest, raw = split_weights(memoryview(twice))
    assert list(raw) == [1, 3] and all(bytes(data) == weight.tobytes() for data in raw.values())
    whole = onnx.ModelProto.FromString(twice)
    for at in raw:
        whole.graph.initializer[at].ClearField("raw_data")
    assert onnx.ModelProto.FromString(rest) == whole


def test_damaged_weights_are_refused():
    model = dense(0)[0]
    with pytest.raises(refcomp.InvalidProgram, match="truncated"):
        refcomp.onnx.InferenceSession(model.SerializeToString()[:100_000])
    model.graph.initializer[1].raw_data = model.graph.initializer[1].raw_data[:-4]
    with pytest.raises(refcomp.InvalidProgram, match="'w' is truncated"):
        refcomp.onnx.InferenceSession(model.SerializeToString())


def chain(path, weight, constant):
    """y = x * weight + 40 * constant. The constant is a node's, and may lie beside the model."""
    nodes = [helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(np.float32([constant])))]
    nodes += [helper.make_node("Mul", ["x", "w"], ["t0"])]
    nodes += [helper.make_node("Add", [f"t{at}", "c"], [f"t{at + 1}"]) for at in range(40)]
    ends = [[helper.make_tensor_value_info(name, 1, ["n"])] for name in ("x", "t40")]
    graph = helper.make_graph(nodes, "chain", *ends, [numpy_helper.from_array(np.float32([weight]), "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    (data := path.with_suffix(".data")).unlink(missing_ok=True)
    outside = {"location": data.name, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=path.stem == "outside", **outside)
    return refcomp.onnx.InferenceSession(path, target="interp")


@pytest.mark.parametrize("name", ["inside", "outside"])
def test_a_cached_trace_serves_only_the_same_model(tmp_path, monkeypatch, name):
    path = tmp_path / f"{name}.onnx"
    for weight, constant, size in ((2, 1, 3), (3, 1, 3), (3, 2, 3), (3, 2, 50)):
        (y,) = chain(path, weight, constant).run(None, {"x": np.ones(size, np.float32)})
        assert y.tolist() == [weight + 40 * constant] * size
    if name == "inside":
        monkeypatch.delattr("refcomp.frontend.onnx.segments.Segment.specialize")
        assert chain(path, 2, 1).run(None, {"x": np.float32([0, 1, 2])})[0].tolist() == [40, 42, 44]


@pytest.mark.parametrize("external", [False, True])
def test_a_file_rewritten_in_place_is_packed_again(tmp_path, monkeypatch, external):
    monkeypatch.setattr(pages, "WORTH_A_FILE", 1)
    model, weight, bias = dense(20 + external)
    onnx.save(model, path := tmp_path / "dense.onnx", save_as_external_data=external, location="dense.data")
    file, x = path.with_suffix(".data") if external else path, np.ones((3, 768), np.float32)
    status, place = file.stat(), file.read_bytes().index(weight.tobytes())
    for first in (5, 6, 5):
        weight[0, 0] = first
        with file.open("r+b") as stream:
            stream.seek(place)
            stream.write(weight.tobytes())
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        gc.collect()  # so that the third load maps what the first stored
        assert np.array_equal(refcomp.onnx.InferenceSession(path).run(None, {"x": x})[0], x @ weight.T + bias)


def test_a_model_loads_after_the_main_thread_has_ended(tmp_path):
    onnx.save(dense(0)[0], path := tmp_path / "dense.onnx")
    script = """if True:
        import sys, threading
        from refcomp.frontend.onnx import model, protos
        protos.WORTH_A_FILE = 1
        load = lambda: threading.main_thread().join() or print(*model.Model(sys.argv[1]).weights)
        threading.Thread(target=load).start()
    """
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True, timeout=60) == "b w\n"
